//! torch's tensors, which DLPack does not keep alive.
//!
//! `set_` and `.data =` free a tensor's memory under a DLPack export, so we hold its storage. Memory
//! that is still in use when our call returns is also given an [`Anchor`], if it is the host's. On a
//! GPU an anchor would hide the allocation from `record_stream`, and corrupt correct programs.

use std::sync::{Arc, OnceLock};

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tensorweir::{Device, Memory, Tensor};

use super::anchor::Anchor;
use super::{Watched, dtype_of, not_contiguous, unsupported};
use crate::device::{Producer, has_torch, is_rocm};
use crate::errors::OrRaise;
use crate::interpreter::Deferred;

pub(super) struct Held {
    pub(super) tensor: Py<PyAny>,
    pub(super) storage: Py<PyAny>,
    pub(super) address: usize,
    pub(super) is_on_host: bool,
    pub(super) anchor: OnceLock<Arc<Anchor>>,
}

/// Never imports torch: if nothing has, this is no tensor of its.
pub(super) fn is_tensor(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = value.py();
    if CLASS.get(py).is_none() && !has_torch(py)? {
        return Ok(false);
    }
    value.is_instance(CLASS.import(py, "torch", "Tensor")?)
}

fn device_of(tensor: &Bound<'_, PyAny>) -> PyResult<Device> {
    let py = tensor.py();
    if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        return Ok(Device::Cpu);
    }
    if !tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
        return Err(unsupported(tensor.getattr("device")?));
    }
    if is_rocm(py)? {
        return Err(unsupported(format_args!("{} of ROCm", tensor.getattr("device")?)));
    }
    Ok(Device::Cuda(tensor.call_method0(intern!(py, "get_device"))?.extract()?))
}

pub(super) fn export(tensor: &Bound<'_, PyAny>, watched: &mut Watched) -> PyResult<Tensor> {
    let py = tensor.py();
    let ask = |object: &Bound<'_, PyAny>, name| object.call_method0(name)?.extract::<usize>();
    let device = device_of(tensor)?;
    let locate = || -> PyResult<_> {
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let start = ask(&storage, intern!(py, "data_ptr"))?;
        let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
        Ok((
            start..start + ask(&storage, intern!(py, "nbytes"))?,
            ask(tensor, intern!(py, "data_ptr"))?,
            shape,
            storage,
        ))
    };
    let (stored, address, shape, storage) = locate().map_err(|cause| {
        PyValueError::new_err(format!("the tensor has no plain memory of its own (is it sparse, nested or distributed?): {cause}"))
    })?;
    if ask(tensor, intern!(py, "is_contiguous"))? == 0 {
        return Err(not_contiguous());
    }
    if ask(tensor, intern!(py, "is_neg"))? + ask(tensor, intern!(py, "is_conj"))? != 0 {
        return Err(PyValueError::new_err(
            "the tensor is a negated or conjugated view, whose bytes are not its values; call \
             resolve_neg() and resolve_conj() first",
        ));
    }
    let dtype = dtype_of(&tensor.getattr(intern!(py, "dtype"))?)?;
    let len_bytes = shape.iter().fold(dtype.size_bytes(), |len, &axis| len.saturating_mul(axis));
    if len_bytes > 0
        && (stored.start == 0
            || address < stored.start
            || address.saturating_add(len_bytes) > stored.end)
    {
        return Err(PyValueError::new_err("the tensor's storage has been freed or shrunk"));
    }
    let held = Held {
        tensor: tensor.clone().unbind(),
        storage: storage.unbind(),
        address,
        is_on_host: device.is_host(),
        anchor: OnceLock::new(),
    };
    let owner = Arc::new(Deferred::new(Box::new(held)));
    watched.torch.push(Arc::downgrade(&owner));
    if !device.is_host() {
        watched.add_producer(Producer::Torch(device));
    }
    // SAFETY: the bytes lie inside the storage, which the owner holds, and anchors before the
    // program can run on. On a GPU only `resize_` can free them, which the manual forbids.
    let memory = unsafe { Memory::from_raw_on(device, address as _, len_bytes, true, owner) };
    Tensor::new(memory, shape, dtype).or_raise(py)
}
