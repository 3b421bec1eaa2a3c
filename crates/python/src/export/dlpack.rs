//! Tensors of any other framework, through DLPack.
//!
//! The capsule is held and never marked as used, so its own destructor releases the tensor.

use std::sync::Arc;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use tensorweir::limits::MAX_DIMENSIONS;
use tensorweir::{DType, Device, Memory, Tensor};

use super::{Watched, not_contiguous, unsupported};
use crate::device::{DEFAULT_STREAM, Producer};
use crate::errors::OrRaise;
use crate::interpreter::Deferred;

pub(crate) const CPU: i32 = 1;
pub(crate) const CUDA: i32 = 2;
const PINNED_CPU: i32 = 3;
const ROCM: i32 = 10;
const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

/// `DLTensor`, which is also how a `DLManagedTensor` starts.
#[repr(C)]
pub(crate) struct Raw {
    pub(crate) data: *mut u8,
    pub(crate) device_type: i32,
    pub(crate) device_id: i32,
    pub(crate) ndim: i32,
    pub(crate) code: u8,
    pub(crate) bits: u8,
    pub(crate) lanes: u16,
    pub(crate) shape: *const i64,
    pub(crate) strides: *const i64,
    pub(crate) byte_offset: u64,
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

/// The exporter, and the capsule that keeps its memory.
pub(super) struct Held(Py<PyAny>, #[expect(dead_code, reason = "it is only held")] Py<PyCapsule>);

impl Held {
    /// DLPack names no stream of the producer's. Exporting again has it order ours after its own.
    pub(super) fn order_default_stream(&self, py: Python<'_>) -> PyResult<()> {
        capsule(self.0.bind(py), true).map(drop)
    }
}

fn capsule<'py>(value: &Bound<'py, PyAny>, is_on_gpu: bool) -> PyResult<Bound<'py, PyCapsule>> {
    let (py, options) = (value.py(), PyDict::new(value.py()));
    if is_on_gpu {
        options.set_item("stream", DEFAULT_STREAM)?;
    }
    options.set_item("max_version", (1, 0))?;
    let capsule = match value.call_method("__dlpack__", (), Some(&options)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item("max_version")?;
            value.call_method("__dlpack__", (), Some(&options))
        }
        result => result,
    };
    let refused = |cause| PyValueError::new_err(format!("the tensor cannot be exported: {cause}"));
    Ok(capsule.map_err(refused)?.cast_into()?)
}

pub(super) fn export(value: &Bound<'_, PyAny>, watched: &mut Watched) -> PyResult<Tensor> {
    let py = value.py();
    let capsule = capsule(value, false)?;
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
    let device = match (raw.device_type, raw.device_id) {
        (CPU | PINNED_CPU, _) => Device::Cpu,
        (CUDA, ordinal @ 0..) => Device::Cuda(ordinal as u32),
        (ROCM, ordinal) => return Err(unsupported(format_args!("{ordinal} of ROCm"))),
        (kind, ordinal) => {
            return Err(unsupported(format_args!("{ordinal} of DLPack type {kind}")));
        }
    };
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
    let held = Held(value.clone().unbind(), capsule.clone().unbind());
    let owner = Arc::new(Deferred::new(Box::new(held)));
    let (class, producer) = (value.get_type().as_ptr() as usize, Producer::Other(device));
    let is_known = watched.others.iter().any(|(its, by, _)| (*its, *by) == (class, producer));
    if !(device.is_host() || is_known) {
        watched.others.push((class, producer, Arc::downgrade(&owner)));
        watched.add_producer(producer);
    }
    let writable = flags & READ_ONLY == 0;
    // SAFETY: the producer keeps these contiguous bytes in place until the capsule is destroyed.
    let memory = unsafe { Memory::from_raw_on(device, address, len_bytes, writable, owner) };
    Tensor::new(memory, shape, dtype).or_raise(py)
}
