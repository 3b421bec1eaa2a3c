//! torch's tensors, which DLPack does not keep alive.
//!
//! `set_` and `.data =` free a tensor's memory under a DLPack export, so we hold its storage. Memory
//! that is still in use when our call returns is also given an [`Anchor`].

use std::sync::{Arc, OnceLock, Weak};

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use tensorweir::{Memory, Tensor};

use super::anchor::Anchor;
use super::{dtype_of, not_contiguous, not_on_host};
use crate::errors::OrRaise;
use crate::interpreter::Deferred;

struct Held {
    tensor: Py<PyAny>,
    storage: Py<PyAny>,
    address: usize,
    anchor: OnceLock<Arc<Anchor>>,
}

/// The torch tensors behind some memory, for as long as the engine holds that memory.
#[derive(Default)]
pub(crate) struct Watched(Vec<Weak<Deferred<Held>>>);

impl Watched {
    fn held(&self) -> impl Iterator<Item = Arc<Deferred<Held>>> {
        self.0.iter().filter_map(Weak::upgrade)
    }

    /// Keeps their bytes in place for as long as the engine holds them.
    pub(crate) fn anchor(&self, py: Python<'_>, for_good: bool) -> PyResult<()> {
        for held in self.held() {
            let Held { tensor, storage, anchor, .. } = held.get();
            let made = Anchor::of(tensor.bind(py), storage.bind(py))?;
            if for_good {
                made.lock_for_good(py)?;
            }
            let _ = anchor.set(made);
        }
        // Another thread may have run since the addresses were read.
        self.recheck(py)
    }

    /// Refuses tensors that are no longer where they were.
    pub(crate) fn recheck(&self, py: Python<'_>) -> PyResult<()> {
        for held in self.held() {
            let Held { tensor, address, .. } = held.get();
            if tensor.bind(py).call_method0(intern!(py, "data_ptr"))?.extract::<usize>()?
                != *address
            {
                return Err(PyValueError::new_err(
                    "a tensor has moved to other memory while in use (by set_, .data = or \
                     share_memory_); if it is registered, close its region and register it again",
                ));
            }
        }
        Ok(())
    }

    /// Tells autograd that they are being written.
    pub(crate) fn bump_versions(&self, py: Python<'_>) -> PyResult<()> {
        static INCREMENT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if self.0.is_empty() {
            return Ok(());
        }
        let tensors: Vec<_> = self.held().map(|held| held.get().tensor.clone_ref(py)).collect();
        let increment = INCREMENT.import(py, "tensorweir.torch._memory", "_increment_version")?;
        increment.call1((PyTuple::new(py, tensors)?,)).map(drop)
    }
}

/// Never imports torch: if nothing has, this is no tensor of its.
pub(super) fn is_tensor(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = value.py();
    if CLASS.get(py).is_none()
        && !py.import("sys")?.getattr("modules")?.cast::<PyDict>()?.contains("torch")?
    {
        return Ok(false);
    }
    value.is_instance(CLASS.import(py, "torch", "Tensor")?)
}

pub(super) fn export(tensor: &Bound<'_, PyAny>, watched: &mut Watched) -> PyResult<Tensor> {
    let py = tensor.py();
    let ask = |object: &Bound<'_, PyAny>, name| object.call_method0(name)?.extract::<usize>();
    if !tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        return Err(not_on_host(tensor.getattr("device")?));
    }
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
        anchor: OnceLock::new(),
    };
    let owner = Arc::new(Deferred::new(Box::new(held)));
    watched.0.push(Arc::downgrade(&owner));
    // SAFETY: the bytes lie inside the storage, which the owner holds, and anchors before the
    // program can run on.
    let memory = unsafe { Memory::from_raw(address as _, len_bytes, true, owner) };
    Tensor::new(memory, shape, dtype).or_raise(py)
}
