//! `Published`, which like a region stays open until it or its engine is closed.

use pyo3::prelude::*;
use tensorweir::weights::{self, Update};
use tensorweir_memory::Lock;

use super::manifest::Manifest;
use super::{Given, borrow};
use crate::engine::Engine;
use crate::errors::OrRaise;
use crate::export::Watched;
use crate::interpreter::{blocking, call};

#[pyclass(frozen, module = "tensorweir._native")]
pub(super) struct Published {
    published: weights::Published,
    update: Lock<Option<Update>>,
    watched: Watched,
    _engine: Py<Engine>,
}

#[pymethods]
impl Published {
    #[new]
    fn new(engine: Bound<'_, Engine>, given: Vec<Given<'_>>, version: u64) -> PyResult<Self> {
        let py = engine.py();
        call(py, || {
            let (weights, watched) = borrow(given)?;
            let published =
                weights::Published::after(&engine.get().0, &weights, version, watched.events(py)?);
            let published = published.or_raise(py)?;
            watched.anchor(py, true)?;
            let (published, update) = (published.leave_open(), Lock::default());
            Ok(Self { published, update, watched, _engine: engine.unbind() })
        })
    }

    #[getter]
    fn manifest(&self) -> Manifest {
        Manifest(self.published.manifest().clone())
    }

    #[getter]
    fn version(&self, py: Python<'_>) -> PyResult<u64> {
        self.published.version().or_raise(py)
    }

    fn begin(&self, py: Python<'_>, version: u64) -> PyResult<()> {
        let update = self.published.update(version).or_raise(py)?;
        *self.update.lock() = Some(update);
        Ok(())
    }

    /// The new version is served once the work on the current streams has run.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let events = call(py, || self.watched.recheck(py).and_then(|()| self.watched.events(py)))?;
        self.update
            .lock()
            .take()
            .into_iter()
            .for_each(|update| update.finish_after(events.clone()));
        Ok(())
    }

    /// Ends an update that was not finished.
    fn fail(&self) {
        self.update.lock().take();
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.published.close())
    }
}
