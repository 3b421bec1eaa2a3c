//! The pool, the ledger and the settings.

use std::ffi::c_int;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use tensorweir::Memory;

use crate::arguments;
use crate::errors::OrRaise;
use crate::interpreter::blocking;

/// Bytes from the pool, given back with the last reference.
#[pyclass(frozen, module = "tensorweir._native")]
pub(crate) struct PoolBuffer(Memory);

#[pymethods]
#[allow(unsafe_code)]
impl PoolBuffer {
    #[new]
    fn new(py: Python<'_>, nbytes: &Bound<'_, PyAny>, name: &str) -> PyResult<Self> {
        let len_bytes = arguments::size("the size", nbytes)? as usize;
        blocking(py, || tensorweir_memory::pool::allocate(len_bytes, name)).map(Self)
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let memory = &this.get().0;
        let (address, len) = (memory.as_ptr().cast(), memory.len_bytes() as ffi::Py_ssize_t);
        // SAFETY: Python passes a view to fill, and the view holds `this` and so the memory.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), address, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// One resource on one device.
#[pyclass(frozen, module = "tensorweir")]
pub(crate) struct UsageRow(tensorweir::UsageRow);

#[pymethods]
impl UsageRow {
    #[getter]
    fn resource(&self) -> &'static str {
        self.0.resource.name()
    }

    #[getter]
    fn device(&self) -> &str {
        &self.0.device
    }

    #[getter]
    fn used(&self) -> u64 {
        self.0.used
    }

    #[getter]
    fn peak(&self) -> u64 {
        self.0.peak
    }

    #[getter]
    fn limit(&self) -> Option<u64> {
        self.0.limit
    }

    /// Who holds how much, the largest first.
    #[getter]
    fn holders<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.0.holders.iter().into_py_dict(py)
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

/// The ledger's rows, and the table that they print as.
#[pyfunction]
pub(crate) fn usage(py: Python<'_>) -> PyResult<(Vec<UsageRow>, String)> {
    // Tensors that the engine has let go of are released first.
    crate::interpreter::call(py, || ());
    let usage = tensorweir::usage().or_raise(py)?;
    let table = usage.to_string();
    Ok((usage.rows.into_iter().map(UsageRow).collect(), table))
}

/// Limits a resource on each device; `None` lifts the limit.
#[pyfunction]
pub(crate) fn set_limit(
    py: Python<'_>,
    resource: &str,
    limit: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    let limit = limit.map(|limit| arguments::size("the limit", limit)).transpose()?;
    tensorweir::set_limit(resource.parse().or_raise(py)?, limit);
    Ok(())
}

/// Changes process-wide settings. If one is wrong, none changes.
#[pyfunction]
#[pyo3(signature = (**settings))]
pub(crate) fn configure(py: Python<'_>, settings: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
    let pairs = settings.into_iter().flat_map(|settings| settings.iter());
    let texts: Vec<_> = pairs.map(|(name, value)| (name.to_string(), value.to_string())).collect();
    tensorweir::configure(texts.iter().map(|(name, value)| (&**name, &**value))).or_raise(py)
}

/// Returns the pool's wholly free slabs to the system now.
#[pyfunction]
pub(crate) fn trim(py: Python<'_>) {
    crate::interpreter::call(py, || ());
    py.detach(tensorweir::trim);
}
