//! Tensors of any other framework, through DLPack.
//!
//! The capsule is held and never marked as used, so its own destructor releases the tensor.

use std::sync::Arc;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};
use tensorweir::limits::MAX_DIMENSIONS;
use tensorweir::{DType, Memory, Tensor};

use super::{not_contiguous, not_on_host};
use crate::errors::OrRaise;
use crate::interpreter::Deferred;

const CPU: i32 = 1;
const PINNED_CPU: i32 = 3;
const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

/// `DLTensor`, which is also how a `DLManagedTensor` starts.
#[repr(C)]
struct Raw {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context_and_deleter: [usize; 2],
    flags: u64,
    tensor: Raw,
}

fn dtype(Raw { code, bits, lanes, .. }: &Raw) -> PyResult<DType> {
    let name = match (code, lanes) {
        (0, 1) => format!("int{bits}"),
        (1, 1) => format!("uint{bits}"),
        (2, 1) => format!("float{bits}"),
        (4, 1) => format!("bfloat{bits}"),
        (5, 1) => format!("complex{bits}"),
        (6, 1) => "bool".to_owned(),
        (10, 1) => "float8_e4m3fn".to_owned(),
        (11, 1) => "float8_e4m3fnuz".to_owned(),
        (12, 1) => "float8_e5m2".to_owned(),
        (13, 1) => "float8_e5m2fnuz".to_owned(),
        (14, 1) => "float8_e8m0fnu".to_owned(),
        _ => format!("dlpack{code}_{bits}x{lanes}"),
    };
    match usize::from(*bits) * usize::from(*lanes) {
        bits if bits % 8 == 0 => Ok(DType::new(name, bits / 8)),
        _ => Err(PyValueError::new_err(format!(
            "{name} is not whole bytes; view the tensor as uint8"
        ))),
    }
}

pub(super) fn export(value: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let py = value.py();
    let newest = [("max_version", (1, 0))].into_py_dict(py)?;
    let capsule = match value.call_method("__dlpack__", (), Some(&newest)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => value.call_method0("__dlpack__"),
        result => result,
    };
    let capsule = capsule.map_err(|cause| {
        PyValueError::new_err(format!("the tensor cannot be exported: {cause}"))
    })?;
    let capsule = capsule.cast_into::<PyCapsule>()?;
    let (raw, flags) = match capsule.pointer_checked(Some(c"dltensor_versioned")) {
        Ok(pointer) => {
            // SAFETY: in every version, a capsule of this name starts with its version.
            if unsafe { pointer.cast::<u32>().read() } != 1 {
                return Err(PyValueError::new_err("the tensor needs a DLPack newer than 1"));
            }
            // SAFETY: version 1 has this layout, and it lives as long as the capsule.
            let versioned = unsafe { pointer.cast::<Versioned>().as_ref() };
            (&versioned.tensor, versioned.flags)
        }
        Err(_) => {
            let pointer = capsule.pointer_checked(Some(c"dltensor"))?;
            // SAFETY: a capsule of this name has this layout, and it lives as long as the capsule.
            (unsafe { pointer.cast::<Raw>().as_ref() }, 0)
        }
    };
    if ![CPU, PINNED_CPU].contains(&raw.device_type) {
        return Err(not_on_host(format_args!(
            "{} of DLPack type {}",
            raw.device_id, raw.device_type
        )));
    }
    if flags & IS_COPY != 0 || !(0..=MAX_DIMENSIONS as i32).contains(&raw.ndim) {
        return Err(PyValueError::new_err("the tensor does not export its own memory"));
    }
    let entries = |list: *const i64| {
        // SAFETY: `shape`, and `strides` unless it is null, have `ndim` entries.
        (0..raw.ndim as usize).map(move |axis| unsafe { *list.add(axis) } as usize)
    };
    let (dtype, shape) = (dtype(raw)?, entries(raw.shape).collect::<Vec<_>>());
    let mut elements = 1usize;
    let mut contiguous = true;
    for (axis, &len) in shape.iter().enumerate().rev() {
        contiguous &=
            raw.strides.is_null() || len == 1 || entries(raw.strides).nth(axis) == Some(elements);
        elements = elements.saturating_mul(len);
    }
    if !contiguous && elements > 0 {
        return Err(not_contiguous());
    }
    let (address, len_bytes) = (
        raw.data.wrapping_add(raw.byte_offset as usize),
        elements.saturating_mul(dtype.size_bytes()),
    );
    let owner = Arc::new(Deferred::new(Box::new(capsule.clone().unbind())));
    // SAFETY: the producer keeps these contiguous bytes in place until the capsule is destroyed.
    let memory = unsafe { Memory::from_raw(address, len_bytes, flags & READ_ONLY == 0, owner) };
    Tensor::new(memory, shape, dtype).or_raise(py)
}
