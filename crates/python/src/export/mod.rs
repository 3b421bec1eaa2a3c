//! Borrowing the memory of Python's tensors.
//!
//! Each kind of tensor yields a [`Tensor`] whose owner holds whatever keeps its bytes in place.
//! Only contiguous memory is accepted, so that bytes always move in their logical order.

#![allow(unsafe_code)]

mod anchor;
mod buffer;
pub(crate) mod dlpack;
mod torch;
mod watched;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyTuple};
use tensorweir::limits::{self, MAX_TENSORS};
use tensorweir::{DType, Tensor, Tensors};
pub(crate) use watched::Watched;

use crate::arguments::wrong_type;
use crate::errors::{OrRaise, about};

/// The memory of a tensor or of a list of them, and the torch tensors among them.
pub(crate) fn export(value: &Bound<'_, PyAny>) -> PyResult<(Tensors, Watched)> {
    let (py, mut watched) = (value.py(), Watched::default());
    if !(value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>()) {
        return Ok((export_one(value, &mut watched)?.into(), watched));
    }
    limits::check(value.len()?, MAX_TENSORS, "tensors").or_raise(py)?;
    let item = |(index, item): (usize, PyResult<Bound<'_, PyAny>>)| {
        export_one(&item?, &mut watched)
            .map_err(|error| about(py, format_args!("tensor {index}"), &error))
    };
    let tensors = value.try_iter()?.enumerate().map(item).collect::<PyResult<Vec<_>>>()?;
    Ok((tensors.into(), watched))
}

pub(crate) fn export_one(value: &Bound<'_, PyAny>, watched: &mut Watched) -> PyResult<Tensor> {
    if buffer::is_exporter(value) {
        match buffer::export(value) {
            // Some frameworks offer a buffer only for the dtypes that it can name.
            Err(_) if !buffer::is_ndarray(value)? && value.hasattr("__dlpack__")? => {
                dlpack::export(value, watched)
            }
            result => result,
        }
    } else if torch::is_tensor(value)? {
        torch::export(value, watched)
    } else if value.hasattr("__dlpack__")? {
        dlpack::export(value, watched)
    } else {
        Err(wrong_type("a tensor", "an object with DLPack or the buffer protocol", value))
    }
}

fn not_contiguous() -> PyErr {
    PyValueError::new_err(
        "the tensor is not contiguous; make a contiguous copy, or pass the tensor that it is a view \
         of and select its bytes with Blocks or Spans",
    )
}

fn unsupported(device: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(format!(
        "the tensor is on device {device}, and only CPU and CUDA memory are supported"
    ))
}

#[pyclass(frozen)]
struct KnownDType(DType);

/// A numpy or torch dtype. Printing one is slow, so each is done once.
pub(crate) fn dtype_of(dtype: &Bound<'_, PyAny>) -> PyResult<DType> {
    static KNOWN: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    const MAX_KNOWN: usize = 256;
    let py = dtype.py();
    let known = KNOWN.get_or_init(py, || PyDict::new(py).unbind()).bind(py);
    if let Some(found) = known.get_item(dtype)? {
        return Ok(found.cast::<KnownDType>()?.get().0.clone());
    }
    if dtype.getattr_opt("hasobject")?.map_or(Ok(false), |flag| flag.is_truthy())? {
        return Err(PyTypeError::new_err(format!(
            "a tensor of dtype {dtype} holds pointers to Python objects, which cannot be moved"
        )));
    }
    let name = dtype.str()?.to_str()?.trim_start_matches("torch.").to_owned();
    let found = DType::new(name, dtype.getattr("itemsize")?.extract()?);
    if known.len() < MAX_KNOWN {
        known.set_item(dtype, KnownDType(found.clone()))?;
    }
    Ok(found)
}
