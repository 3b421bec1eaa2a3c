//! `Transfer`.

use std::pin::Pin;
use std::task::Context;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use crate::arguments;
use crate::bell::Bell;
use crate::engine::Engine;
use crate::errors::OrRaise;
use crate::interpreter::{blocking, call};

/// A transfer that has started. One that is dropped runs on, and logs a failure.
#[pyclass(frozen, weakref, module = "tensorweir")]
pub(crate) struct Transfer {
    pub(crate) transfer: tensorweir::Transfer,
    /// An engine that is collected closes, and would cancel this.
    pub(crate) _engine: Py<Engine>,
}

#[pymethods]
impl Transfer {
    /// Waits until it is over, and raises if it failed. A timeout or Ctrl-C cancels it.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        // However this raises, the caller may then reuse its memory.
        let timeout =
            timeout.map(|seconds| seconds.extract()).transpose().and_then(arguments::timeout);
        let timeout = timeout.inspect_err(|_| py.detach(|| self.transfer.cancel()))?;
        if self.transfer.is_done() {
            return call(py, || self.transfer.wait().or_raise(py));
        }
        blocking(py, || self.transfer.wait_timeout(timeout))
    }

    /// Whether it is over, well or badly; `wait` then tells which.
    fn done(&self, py: Python<'_>) -> bool {
        call(py, || self.transfer.is_done())
    }

    /// Stops it, and returns once it no longer touches this process's memory.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || {
            self.transfer.cancel();
            Ok(())
        })
    }

    /// "cuda-ipc", "shm", "rdma" or "tcp": the slowest that it took, and None until the peer answers.
    #[getter]
    fn path(&self) -> Option<&'static str> {
        self.transfer.path().map(|path| path.name())
    }

    /// Every path that it has taken.
    #[getter]
    fn paths(&self) -> Vec<&'static str> {
        self.transfer.paths().into_iter().map(|path| path.name()).collect()
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.transfer.len_bytes()
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        static FINISH: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = this.py();
        if this.get().transfer.is_done() {
            this.get().wait(py, None)?;
            return Ok(PyTuple::empty(py).try_iter()?.into_any());
        }
        let finish = FINISH.import(py, "tensorweir._asyncio", "finish")?.call1((this,))?;
        finish.call_method0(intern!(py, "__await__"))
    }

    /// True if it is over; otherwise the bell will ring when it is.
    fn _poll(&self, bell: &Bell, token: u64) -> bool {
        Pin::new(&mut &self.transfer).poll(&mut Context::from_waker(&bell.waker(token))).is_ready()
    }

    fn __repr__(&self) -> String {
        let state = if self.transfer.is_done() { "over" } else { "running" };
        format!(
            "Transfer({} bytes, {state}, path={:?})",
            self.nbytes(),
            self.path().unwrap_or("not yet known")
        )
    }
}
