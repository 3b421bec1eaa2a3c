//! `Manifest`.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyType};
use tensorweir::weights::{self, MAX_MANIFEST_BYTES};

use crate::arguments;
use crate::errors::OrRaise;

/// What a worker needs to pull from one trainer rank. Whoever has it can read the weights.
#[pyclass(frozen, eq, hash, module = "tensorweir._native")]
#[derive(PartialEq, Hash)]
pub(super) struct Manifest(pub(super) weights::Manifest);

#[pymethods]
impl Manifest {
    /// Reads what `bytes(manifest)` wrote.
    #[classmethod]
    fn from_bytes(class: &Bound<'_, PyType>, data: &Bound<'_, PyAny>) -> PyResult<Self> {
        let data = arguments::bytes("a manifest", data, MAX_MANIFEST_BYTES)?;
        weights::Manifest::from_bytes(data.as_bytes()).map(Self).or_raise(class.py())
    }

    fn __bytes__(&self) -> &[u8] {
        self.0.as_bytes()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, (&[u8],))> {
        Ok((py.get_type::<Self>().getattr("from_bytes")?, (self.0.as_bytes(),)))
    }

    /// Each name's whole shape, if the trainer gave it, and dtype.
    #[getter]
    fn weights<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let found = PyDict::new(py);
        for (name, dtype, shape) in self.0.weights() {
            let shape = shape.map(|shape| PyTuple::new(py, shape)).transpose()?;
            found.set_item(name, (shape, dtype.name()))?;
        }
        Ok(found)
    }

    /// The size of what this rank holds, with tied weights counted once.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.len_bytes()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
