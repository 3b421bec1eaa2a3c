//! The pool, the ledger and the settings.

use std::ffi::c_int;

use pyo3::exceptions::{PyAttributeError, PyBufferError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use tensorweir::{Device, Memory};

use crate::arguments;
use crate::errors::OrRaise;
use crate::interpreter::{blocking, do_chores};

/// Bytes that the ledger counts, given back with the last reference.
#[pyclass(frozen, module = "tensorweir._native")]
pub(crate) struct PoolBuffer(Memory);

impl From<Memory> for PoolBuffer {
    fn from(memory: Memory) -> Self {
        Self(memory)
    }
}

#[pymethods]
#[allow(unsafe_code)]
impl PoolBuffer {
    /// On `device`; or with `pinned`, on the host and within that device's reach.
    #[new]
    #[pyo3(signature = (nbytes, name, device = None, pinned = false))]
    fn new(
        nbytes: &Bound<'_, PyAny>,
        name: &str,
        device: Option<&Bound<'_, PyAny>>,
        pinned: bool,
    ) -> PyResult<Self> {
        let len_bytes = arguments::size("the size", nbytes)? as usize;
        let device = device.map_or(Ok(Device::Cpu), arguments::device)?;
        let allocate = if pinned { Device::allocate_pinned } else { Device::allocate };
        blocking(nbytes.py(), || allocate(device, len_bytes, name)).map(Self)
    }

    #[getter]
    fn device(&self) -> String {
        self.0.device().to_string()
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        if self.0.device().is_host() {
            return Err(PyAttributeError::new_err("the memory is on the host"));
        }
        let fields = PyDict::new(py);
        fields.set_item("version", 2)?;
        fields.set_item("typestr", "|u1")?;
        fields.set_item("shape", (self.0.len_bytes(),))?;
        fields.set_item("data", (self.0.as_ptr() as usize, false))?;
        Ok(fields)
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let memory = &this.get().0;
        if !memory.device().is_host() {
            return Err(PyBufferError::new_err(format!("the memory is on {}", memory.device())));
        }
        let (address, len) = (memory.as_ptr().cast(), memory.len_bytes() as ffi::Py_ssize_t);
        let readonly = c_int::from(!memory.is_writable());
        // SAFETY: Python passes a view to fill, and the view holds `this` and so the memory.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), address, len, readonly, flags) }
        {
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
    do_chores(py);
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

/// Returns spare staging memory and the pool's wholly free slabs to the system now.
#[pyfunction]
pub(crate) fn trim(py: Python<'_>) {
    do_chores(py);
    py.detach(tensorweir::trim);
}
