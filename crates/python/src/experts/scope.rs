//! `Scope`.

use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes};
use tensorweir::experts::{self, Geometry, ScopeOptions};

use super::Lingering;
use super::exchange::Exchange;
use super::tensors::Raised;
use crate::arguments::{self, Any, wrong_type};
use crate::errors::OrRaise;
use crate::export::dtype_of;
use crate::interpreter::blocking;

/// One model's place among the ranks.
#[pyclass(frozen, module = "tensorweir._native")]
pub(super) struct Scope(Lingering<experts::Scope>);

fn count(field: &str, value: Any) -> PyResult<usize> {
    let is_int = value.hasattr("__index__")? && !value.is_instance_of::<PyBool>();
    if !is_int {
        return Err(wrong_type(field, "an int", value));
    }
    value.extract().map_err(|_| PyValueError::new_err(format!("{field} cannot be {value}")))
}

#[pymethods]
impl Scope {
    #[new]
    #[pyo3(signature = (all_gather, *, timeout, host, transports, nics, interface, landmark, job_rank))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        all_gather: Any,
        timeout: Option<f64>,
        host: Option<String>,
        transports: Option<Any>,
        nics: Option<Any>,
        interface: Option<String>,
        landmark: Option<String>,
        job_rank: Option<usize>,
    ) -> PyResult<Self> {
        let timeout = arguments::timeout(timeout)?.unwrap_or(Duration::MAX);
        let mut engine = arguments::engine_options(host, transports, nics, None)?;
        engine.timeout = ScopeOptions::default().engine.timeout.max(timeout);
        let options = ScopeOptions { timeout, engine, interface, landmark, job_rank };
        let (py, all_gather, mut raised) =
            (all_gather.py(), all_gather.as_unbound(), Raised::default());
        let gather = |own: &[u8]| {
            raised.catch(|py| all_gather.bind(py).call1((PyBytes::new(py, own),))?.extract())
        };
        let scope = blocking(py, || experts::Scope::new(gather, options));
        Ok(Self(raised.or(scope)?.into()))
    }

    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    #[getter]
    fn ranks(&self) -> usize {
        self.0.ranks()
    }

    fn copy(&self, py: Python<'_>) -> PyResult<Self> {
        Ok(Self(blocking(py, || self.0.copy())?.into()))
    }

    fn exchange(
        &self,
        experts: Any,
        top_k: Any,
        hidden: Any,
        dtype: Any,
        capacity: Option<Any>,
    ) -> PyResult<Exchange> {
        let (experts, top_k) = (count("experts", experts)?, count("top_k", top_k)?);
        let mut geometry =
            Geometry::new(experts, top_k, count("hidden", hidden)?, dtype_of(dtype)?);
        geometry.capacity = capacity.map(|tokens| count("capacity", tokens)).transpose()?;
        Ok(Exchange(self.0.exchange(geometry).or_raise(dtype.py())?.into()))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}
