//! Tensors in checkpoint files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tensorweir::residency::{Checkpoint, Part, Stored};

use crate::errors::OrRaise;
use crate::export::{Watched, export_one};
use crate::interpreter::blocking;

/// A tensor in a safetensors file.
#[pyclass(frozen, module = "tensorweir._native")]
pub(super) struct StoredTensor(Arc<Stored>);

#[pymethods]
impl StoredTensor {
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn path(&self) -> &Path {
        self.0.path()
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    #[getter]
    fn dtype(&self) -> String {
        self.0.dtype()
    }
}

/// A tensor, and the start and the end of a range of its elements.
pub(super) type Elements = (Py<StoredTensor>, u64, u64);

pub(super) fn parts(py: Python<'_>, elements: &[Elements], dtype: &str) -> PyResult<Vec<Part>> {
    let part = |(tensor, start, end): &Elements| tensor.get().0.part(*start..*end, dtype);
    elements.iter().map(part).collect::<Result<_, _>>().or_raise(py)
}

#[pyfunction]
pub(super) fn open_checkpoint(py: Python<'_>, paths: Vec<PathBuf>) -> PyResult<Vec<StoredTensor>> {
    let checkpoint = blocking(py, || Checkpoint::open(paths))?;
    Ok(checkpoint.tensors().cloned().map(StoredTensor).collect())
}

/// Fills a host tensor with these elements, as `dtype`.
#[pyfunction]
pub(super) fn read_parts(
    elements: Vec<Elements>,
    dtype: &str,
    into: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let (py, parts) = (into.py(), parts(into.py(), &elements, dtype)?);
    blocking(py, {
        let into = export_one(into, &mut Watched::default())?;
        move || Part::read_into(&parts, into.memory())
    })
}
