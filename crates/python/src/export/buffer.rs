//! Tensors with the buffer protocol: numpy, bytearray, mmap. An export stops them from resizing.

use std::ffi::CStr;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyMemoryView, PyType};
use pyo3::{ffi, intern};
use tensorweir::{DType, Memory, Tensor};

use super::{dtype_of, not_contiguous};
use crate::errors::OrRaise;
use crate::interpreter::Deferred;

/// Boxed from the start, since an exporter may point into it.
struct View(ffi::Py_buffer);

// SAFETY: other threads only keep it alive; `Deferred` has it released under the GIL.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: this runs under the GIL, and a view that was never filled has no object to release.
        unsafe { ffi::PyBuffer_Release(&mut self.0) };
    }
}

pub(super) fn is_exporter(value: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the pointer is to a live object, and we hold the GIL.
    unsafe { ffi::PyObject_CheckBuffer(value.as_ptr()) != 0 }
}

pub(super) fn is_ndarray(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    value.is_instance(NDARRAY.import(value.py(), "numpy", "ndarray")?)
}

pub(super) fn export(value: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let (py, is_ndarray) = (value.py(), is_ndarray(value)?);
    // numpy has dtypes that no format string can name, so it is asked for its dtype instead.
    let flags = if is_ndarray { ffi::PyBUF_STRIDES } else { ffi::PyBUF_RECORDS_RO };
    let mut view = Box::new(View(ffi::Py_buffer::new()));
    // SAFETY: the object is live, the view is empty, and we hold the GIL.
    if unsafe { ffi::PyObject_GetBuffer(value.as_ptr(), &mut view.0, flags) } != 0 {
        return Err(PyErr::fetch(py));
    }
    let raw = &view.0;
    // SAFETY: the view was just filled.
    if unsafe { ffi::PyBuffer_IsContiguous(raw, b'C' as _) } == 0 {
        return Err(not_contiguous());
    }
    // SAFETY: a format that is not null is a C string that lives as long as the view.
    let is_bytes = raw.format.is_null() || unsafe { CStr::from_ptr(raw.format) } == c"B";
    let dtype = if is_ndarray {
        dtype_of(&value.getattr(intern!(py, "dtype"))?)?
    } else if is_bytes {
        DType::U8
    } else {
        let array = py.import("numpy")?.call_method1("asarray", (PyMemoryView::from(value)?,))?;
        dtype_of(&array.getattr("dtype")?)?
    };
    // SAFETY: strides were asked for, so `shape` has `ndim` entries.
    let shape: Vec<_> =
        (0..raw.ndim as usize).map(|axis| unsafe { *raw.shape.add(axis) } as usize).collect();
    let (address, len_bytes, writable) = (raw.buf.cast(), raw.len as usize, raw.readonly == 0);
    // SAFETY: the exporter keeps these contiguous bytes in place until the view is released.
    let memory =
        unsafe { Memory::from_raw(address, len_bytes, writable, Arc::new(Deferred::new(view))) };
    Tensor::new(memory, shape, dtype).or_raise(py)
}
