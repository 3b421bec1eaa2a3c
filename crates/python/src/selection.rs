//! `Blocks` and `Spans`: which bytes of each tensor move.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use tensorweir::Selection;

use crate::arguments::{Any, size, wrong_type};
use crate::errors::OrRaise;
use crate::indices::Indices;

/// Equal blocks, chosen by index on each side. Block `n` starts at `n * stride + offset` bytes.
#[pyclass(frozen, module = "tensorweir")]
pub(crate) struct Blocks(Selection);

#[pymethods]
impl Blocks {
    #[new]
    #[pyo3(signature = (size, remote = None, local = None, *, remote_stride = None, local_stride = None, remote_offset = None, local_offset = None))]
    fn new(
        size: Any,
        remote: Option<Any>,
        local: Option<Any>,
        remote_stride: Option<Any>,
        local_stride: Option<Any>,
        remote_offset: Option<Any>,
        local_offset: Option<Any>,
    ) -> PyResult<Self> {
        let (py, size_bytes) = (size.py(), self::size("size", size)?);
        let given =
            |what, value: Option<Any>| value.map(|value| Indices::new(what, value)).transpose();
        let (remote, local) = (given("remote", remote)?, given("local", local)?);
        let in_order = match (&remote, &local) {
            (Some(_), Some(_)) => Indices::List(Vec::new()),
            (Some(one), None) | (None, Some(one)) => one.in_order(),
            (None, None) => {
                return Err(PyTypeError::new_err("Blocks needs remote or local indices"));
            }
        };
        let [remote, local] = [&remote, &local].map(|side| side.as_ref().unwrap_or(&in_order));
        let or = |what, value: Option<Any>, default| {
            value.map_or(Ok(default), |value| self::size(what, value))
        };
        let blocks = tensorweir::Blocks::new(size_bytes, remote, local)
            .or_raise(py)?
            .remote_layout(
                or("remote_stride", remote_stride, size_bytes)?,
                or("remote_offset", remote_offset, 0)?,
            )
            .local_layout(
                or("local_stride", local_stride, size_bytes)?,
                or("local_offset", local_offset, 0)?,
            );
        if blocks.largest_index().is_some_and(|index| index.cast_signed() < 0) {
            remote.check("remote").and_then(|_| local.check("local"))?;
        }
        Ok(Self(blocks.into()))
    }

    fn __len__(&self) -> usize {
        self.0.pieces()
    }
}

/// Ranges of any length, chosen by byte offset on each side.
#[pyclass(frozen, module = "tensorweir")]
pub(crate) struct Spans(Selection);

#[pymethods]
impl Spans {
    #[new]
    fn new(py: Python<'_>, remote: Any, local: Any, lengths: Any) -> PyResult<Self> {
        let spans = tensorweir::Spans::new(
            Indices::new("remote", remote)?.check("remote")?,
            Indices::new("local", local)?.check("local")?,
            Indices::new("lengths", lengths)?.check("lengths")?,
        );
        Ok(Self(spans.or_raise(py)?.into()))
    }

    fn __len__(&self) -> usize {
        self.0.pieces()
    }
}

/// Either of those, or `None` for all bytes.
pub(crate) fn selection(value: Option<Any>) -> PyResult<Selection> {
    let Some(value) = value else { return Ok(Selection::Whole) };
    let blocks = value.cast::<Blocks>().map(|blocks| blocks.get().0.clone());
    let either = blocks.or_else(|_| value.cast::<Spans>().map(|spans| spans.get().0.clone()));
    either.map_err(|_| wrong_type("the selection", "Blocks, Spans or None", value))
}
