//! `Handle`.

use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};

use crate::arguments;
use crate::errors::OrRaise;

/// What a peer needs to reach a region. Whoever has it has its rights.
#[pyclass(frozen, eq, hash, sequence, module = "tensorweir")]
#[derive(PartialEq, Hash)]
pub(crate) struct Handle(pub(crate) tensorweir::Handle);

fn differs(what: &str) -> PyErr {
    PyValueError::new_err(format!(
        "the handle's tensors have no common {what}; use handle[i].{what}"
    ))
}

#[pymethods]
impl Handle {
    /// Reads what `bytes(handle)` wrote.
    #[classmethod]
    fn from_bytes(class: &Bound<'_, PyType>, data: &Bound<'_, PyAny>) -> PyResult<Self> {
        let data = arguments::bytes("a handle", data, tensorweir::limits::MAX_HANDLE_BYTES)?;
        tensorweir::Handle::from_bytes(data.as_bytes()).map(Self).or_raise(class.py())
    }

    fn __bytes__(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, (Vec<u8>,))> {
        Ok((py.get_type::<Self>().getattr("from_bytes")?, (self.0.to_bytes(),)))
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape().ok_or_else(|| differs("shape"))?)
    }

    #[getter]
    fn dtype(&self) -> PyResult<&str> {
        Ok(self.0.dtype().ok_or_else(|| differs("dtype"))?.name())
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.len_bytes()
    }

    #[getter]
    fn writable(&self) -> bool {
        self.0.is_writable()
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __getitem__(&self, index: isize) -> PyResult<Self> {
        let count = self.0.len();
        let position =
            if index < 0 { count.checked_add_signed(index) } else { Some(index as usize) };
        let out_of_range = || PyIndexError::new_err(format!("no tensor {index} among {count}"));
        position.and_then(|position| self.0.get(position)).map(Self).ok_or_else(out_of_range)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
