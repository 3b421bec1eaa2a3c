//! `Puller` and `Pull`.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use pyo3::prelude::*;
use tensorweir::weights::{self, PullOptions};

use super::manifest::Manifest;
use super::{Given, borrow};
use crate::arguments;
use crate::bell::Bell;
use crate::engine::Engine;
use crate::errors::OrRaise;
use crate::interpreter::{blocking, call};

#[pyclass(frozen, module = "tensorweir._native")]
pub(super) struct Puller(weights::Puller);

#[pymethods]
impl Puller {
    #[new]
    fn new(py: Python<'_>, manifests: Vec<Bound<'_, Manifest>>) -> PyResult<Self> {
        weights::Puller::new(manifests.iter().map(|it| it.get().0.clone())).map(Self).or_raise(py)
    }

    fn pull(
        &self,
        engine: Bound<'_, Engine>,
        target: Vec<Given<'_>>,
        min_version: u64,
        timeout: Option<f64>,
    ) -> PyResult<Pull> {
        let (py, own) = (engine.py(), &engine.get().0);
        let limit = arguments::timeout(timeout)?;
        let timeout = timeout.map(|_| limit.unwrap_or(Duration::MAX));
        call(py, || {
            let (target, watched) = borrow(target)?;
            let options = PullOptions { min_version, timeout, after: watched.events(py)? };
            watched.anchor(py, false)?;
            let pull = py.detach(|| self.0.pull(own, &target, options)).or_raise(py)?;
            // A caller who gets an exception has no way to cancel.
            watched.bump_versions(py).inspect_err(|_| py.detach(|| pull.cancel()))?;
            Ok(Pull { pull, _engine: engine.clone().unbind() })
        })
    }
}

#[pyclass(frozen, module = "tensorweir._native")]
pub(super) struct Pull {
    pull: weights::Pull,
    /// An engine that is collected closes, and would cancel this.
    _engine: Py<Engine>,
}

#[pymethods]
impl Pull {
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<u64> {
        let timeout = arguments::timeout(timeout)?;
        blocking(py, || self.pull.wait_timeout(timeout))
    }

    fn done(&self, py: Python<'_>) -> bool {
        call(py, || self.pull.is_done())
    }

    fn cancel(&self, py: Python<'_>) {
        call(py, || py.detach(|| self.pull.cancel()));
    }

    /// True if it is over; otherwise the bell will ring when it is.
    fn poll(&self, bell: &Bell, token: u64) -> bool {
        Pin::new(&mut &self.pull).poll(&mut Context::from_waker(&bell.waker(token))).is_ready()
    }

    #[getter]
    fn version(&self) -> Option<u64> {
        self.pull.version()
    }

    #[getter]
    fn partly_overwritten(&self) -> bool {
        self.pull.is_partly_overwritten()
    }

    #[getter]
    fn paths(&self) -> Vec<&'static str> {
        self.pull.paths().into_iter().map(|path| path.name()).collect()
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.pull.len_bytes()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.pull)
    }
}
