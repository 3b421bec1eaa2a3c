//! [`Watched`]: what must be asked of a program's tensors again at each call that uses them.

use std::sync::{Arc, Weak};

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use tensorweir::{Event, Tensors};

use super::anchor::Anchor;
use super::dlpack;
use super::torch::Held;
use crate::device::{Producer, torch_device};
use crate::interpreter::Deferred;

/// The framework's objects behind some memory, for as long as the engine holds that memory.
#[derive(Default)]
pub(crate) struct Watched {
    pub(super) torch: Vec<Weak<Deferred<Held>>>,
    /// One GPU tensor of another framework, for each of its types and devices.
    pub(super) others: Vec<(usize, Producer, Weak<Deferred<dlpack::Held>>)>,
    producers: Vec<Producer>,
}

impl Watched {
    fn held(&self) -> impl Iterator<Item = Arc<Deferred<Held>>> {
        self.torch.iter().filter_map(Weak::upgrade)
    }

    pub(super) fn add_producer(&mut self, producer: Producer) {
        self.producers.extend((!self.producers.contains(&producer)).then_some(producer));
    }

    /// Events that pass when the work now queued on the tensors' current streams has run.
    pub(crate) fn events(&self, py: Python<'_>) -> PyResult<Vec<Event>> {
        for held in self.others.iter().filter_map(|(.., held)| held.upgrade()) {
            held.get().order_default_stream(py)?;
        }
        let copier = self.copier(py)?.filter(|copier| !self.producers.contains(copier));
        self.producers.iter().chain(&copier).map(|producer| producer.event(py)).collect()
    }

    /// Whose queued copies may still touch a host tensor. Pool memory can be pinned at any time.
    fn copier(&self, py: Python<'_>) -> PyResult<Option<Producer>> {
        if self.torch.is_empty() {
            return Ok(None);
        }
        let Some(device) = torch_device(py)? else { return Ok(None) };
        for held in self.held().filter(|held| held.get().is_on_host) {
            if held.get().tensor.bind(py).call_method0(intern!(py, "is_pinned"))?.is_truthy()? {
                return Ok(Some(Producer::Torch(device)));
            }
        }
        Ok(None)
    }

    /// Has the engine leave the tensors alone until that work has run.
    pub(crate) fn order(&self, py: Python<'_>, tensors: Tensors) -> PyResult<Tensors> {
        Ok(self.events(py)?.into_iter().fold(tensors, Tensors::after))
    }

    /// Keeps their bytes in place for as long as the engine holds them.
    pub(crate) fn anchor(&self, py: Python<'_>, for_good: bool) -> PyResult<()> {
        for held in self.held().filter(|held| held.get().is_on_host) {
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
                    "a tensor has moved to other memory while in use (by set_, .data =, resize_ or \
                     share_memory_); if it is registered, close its region and register it again",
                ));
            }
        }
        Ok(())
    }

    /// Tells autograd that they are being written.
    pub(crate) fn bump_versions(&self, py: Python<'_>) -> PyResult<()> {
        static INCREMENT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if self.torch.is_empty() {
            return Ok(());
        }
        let tensors: Vec<_> = self.held().map(|held| held.get().tensor.clone_ref(py)).collect();
        let increment = INCREMENT.import(py, "tensorweir.torch._memory", "_increment_version")?;
        increment.call1((PyTuple::new(py, tensors)?,)).map(drop)
    }
}
