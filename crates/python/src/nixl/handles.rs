//! The handles of prepared lists and of transfers.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;
use tensorweir_memory::Lock;
use tensorweir_nixl::{self as nixl, Status};

use super::{Any, brief, octets, sized, slow};

/// A descriptor list whose addresses have been resolved.
#[pyclass(frozen, name = "nixl_prepped_dlist_handle", module = "tensorweir.integrations.nixl")]
pub(super) struct Prepared(Lock<Option<Arc<nixl::Prepared>>>);

impl Prepared {
    pub(super) fn new(prepared: nixl::Prepared) -> Self {
        Self(Lock::new(Some(Arc::new(prepared))))
    }

    pub(super) fn get(&self) -> nixl::Result<Arc<nixl::Prepared>> {
        let released = || Status::InvalidParam.error("the list's handle has been released");
        self.0.lock().clone().ok_or_else(released)
    }
}

#[pymethods]
impl Prepared {
    /// Frees it. Transfers that were made from it stay good.
    fn release(&self) {
        self.0.lock().take();
    }
}

/// A transfer that can be started again and again. One that is dropped runs on.
#[pyclass(frozen, name = "nixl_xfer_handle", module = "tensorweir.integrations.nixl")]
pub(super) struct Request {
    pub(super) request: nixl::Request,
    pub(super) descs: usize,
}

fn state(py: Python<'_>, is_done: bool) -> Bound<'_, PyString> {
    if is_done { intern!(py, "DONE") } else { intern!(py, "PROC") }.clone()
}

#[pymethods]
impl Request {
    fn _post<'py>(&self, py: Python<'py>, message: Any) -> PyResult<Bound<'py, PyString>> {
        let message = octets("a notification", message)?;
        Ok(state(py, sized(py, self.descs, || self.request.post(&message))?))
    }

    fn _poll<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyString>> {
        Ok(state(py, brief(py, || self.request.poll(|work| py.detach(work)))?))
    }

    /// The start and two durations in microseconds, the bytes, and the descriptors.
    fn _telemetry(&self, py: Python<'_>) -> PyResult<(u128, u128, u128, u64, usize)> {
        let nixl::Telemetry { start, post, transfer, len_bytes, descs } =
            brief(py, || self.request.telemetry())?;
        Ok((start.as_micros(), post.as_micros(), transfer.as_micros(), len_bytes, descs))
    }

    /// "cuda-ipc", "shm", "rdma" or "tcp": the slowest that it took, and None until the peer answers.
    #[getter]
    fn path(&self) -> Option<&'static str> {
        self.request.path().map(|path| path.name())
    }

    /// Gives it up, and returns once its transfer no longer touches this process's memory.
    fn release(&self, py: Python<'_>) -> PyResult<()> {
        let release = || self.request.release();
        if self.request.is_running() { slow(py, release) } else { brief(py, release) }
    }
}
