//! Lending a block's memory as a numpy array or a torch tensor, which holds its pin until it dies.

#![allow(unsafe_code)]

use std::ffi::CStr;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::{ffi, intern};
use tensorweir::{Device, Memory};

use super::block::{Block, Strided};
use crate::export::dlpack::{CPU, CUDA, Raw};
use crate::memory::PoolBuffer;

const CAPSULE: &CStr = c"dltensor";

/// `DLManagedTensor`, followed by what it points to.
#[repr(C)]
struct Managed {
    tensor: Raw,
    context: usize,
    deleter: unsafe extern "C" fn(*mut Managed),
    _lists: Vec<i64>,
    _memory: Memory,
}

/// Needs no GIL, so torch may call it on any thread.
unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: it came from `Box::into_raw`, and DLPack calls a deleter once.
    drop(unsafe { Box::from_raw(managed) });
}

unsafe extern "C" fn delete_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule, which its consumer renames when it takes the tensor over.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, CAPSULE.as_ptr()) != 0 {
            delete(ffi::PyCapsule_GetPointer(capsule, CAPSULE.as_ptr()).cast());
        }
    }
}

fn capsule<'py>(py: Python<'py>, memory: Memory, form: &Strided) -> PyResult<Bound<'py, PyAny>> {
    let lists = [&form.shape[..], &form.strides].concat();
    let (device_type, device_id) = match memory.device() {
        Device::Cuda(ordinal) => (CUDA, ordinal as i32),
        _ => (CPU, 0),
    };
    let tensor = Raw {
        data: memory.as_ptr().wrapping_add(form.offset_bytes),
        device_type,
        device_id,
        ndim: form.shape.len() as i32,
        code: form.code,
        bits: form.bits,
        lanes: 1,
        shape: lists.as_ptr(),
        strides: lists.as_ptr().wrapping_add(form.shape.len()),
        byte_offset: 0,
    };
    let managed = Box::into_raw(Box::new(Managed {
        tensor,
        context: 0,
        deleter: delete,
        _lists: lists,
        _memory: memory,
    }));
    // SAFETY: the name is static, and the capsule owns the tensor from here unless it is not made.
    unsafe {
        let made = ffi::PyCapsule_New(managed.cast(), CAPSULE.as_ptr(), Some(delete_if_unused));
        if made.is_null() {
            delete(managed);
        }
        Bound::from_owned_ptr_or_err(py, made)
    }
}

/// `memory` must be that of the block, inside which its form was checked to lie.
pub(super) fn tensor<'py>(
    py: Python<'py>,
    block: &Block,
    memory: Memory,
) -> PyResult<Bound<'py, PyAny>> {
    static NDARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static FROM_DLPACK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let form = block.form.get();
    assert!(form.end_bytes <= memory.len_bytes(), "the memory is another block's");
    let Some(strided) = &form.strided else {
        let arguments = (&form.shape, &form.dtype, PoolBuffer::from(memory));
        return NDARRAY.import(py, "numpy", "ndarray")?.call1(arguments);
    };
    let from_dlpack = FROM_DLPACK.import(py, "torch._C", "_from_dlpack")?;
    let tensor = from_dlpack.call1((capsule(py, memory, strided)?,))?;
    if strided.is_disguised {
        tensor.call_method1(intern!(py, "view"), (&form.dtype,))
    } else {
        Ok(tensor)
    }
}
