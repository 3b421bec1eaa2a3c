//! `Region` and `Grant`.
//!
//! Both stay open until they are closed, however they are dropped: a handle that was sent to a peer
//! must not stop working when the garbage collector runs.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::engine::Engine;
use crate::errors::OrRaise;
use crate::export::Watched;
use crate::handle::Handle;
use crate::interpreter::blocking;

/// Registered tensors. Their memory is held until the region, or its engine, is closed.
#[pyclass(frozen, weakref, module = "tensorweir")]
pub(crate) struct Region {
    pub(crate) region: tensorweir::Region,
    pub(crate) watched: Watched,
    pub(crate) engine: Py<Engine>,
}

#[pymethods]
impl Region {
    #[getter]
    fn handle(&self) -> Handle {
        Handle(self.region.handle().clone())
    }

    /// A further handle, which can be closed alone. Cheap enough to make for each request.
    #[pyo3(signature = (writable = false))]
    fn grant(&self, py: Python<'_>, writable: bool) -> PyResult<Grant> {
        self.watched.recheck(py)?;
        let grant =
            self.region.grant_after(writable, self.watched.events(py)?).or_raise(py)?.leave_open();
        Ok(Grant { grant, _engine: self.engine.clone_ref(py) })
    }

    /// Ends every transfer through the region and its grants. Afterwards no write lands.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.region.close())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_raised))]
    fn __exit__(&self, py: Python<'_>, _raised: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.region)
    }
}

/// One more handle to a region, with rights and a lifetime of its own.
#[pyclass(frozen, weakref, module = "tensorweir")]
pub(crate) struct Grant {
    grant: tensorweir::Grant,
    _engine: Py<Engine>,
}

#[pymethods]
impl Grant {
    #[getter]
    fn handle(&self) -> Handle {
        Handle(self.grant.handle().clone())
    }

    /// Ends the transfers through this grant and no others. Afterwards none of their writes lands.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.grant.close())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_raised))]
    fn __exit__(&self, py: Python<'_>, _raised: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.grant)
    }
}
