//! Lists and arrays of indices. The usual forms skip numpy, whose conversion costs microseconds.

use pyo3::buffer::{PyBuffer, PyUntypedBuffer};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyInt, PyList};
use tensorweir::limits::{self, MAX_SELECTED};

use crate::arguments::wrong_type;
use crate::errors::OrRaise;

/// Integers, of which negative ones look huge until [`check`](Self::check) refuses them.
pub(crate) enum Indices {
    /// Contiguous, so that it is copied only once, by the selection.
    Array(PyBuffer<i64>),
    List(Vec<u64>),
}

impl Indices {
    pub(crate) fn new(what: &str, value: &Bound<'_, PyAny>) -> PyResult<Self> {
        static AS_INT64: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = value.py();
        let count =
            value.len().map_err(|_| wrong_type(what, "a list or an array of integers", value))?;
        limits::check(count, MAX_SELECTED, format_args!("entries in {what}")).or_raise(py)?;
        match Self::usual(value) {
            Some(indices) => Ok(indices),
            None => {
                let array =
                    AS_INT64.import(py, "tensorweir._indices", "as_int64")?.call1((what, value))?;
                Self::usual(&array).ok_or_else(|| wrong_type(what, "integers", value))
            }
        }
    }

    pub(crate) fn check(&self, what: &str) -> PyResult<&Self> {
        let signed = || self.as_ref().iter().map(|index| index.cast_signed());
        if signed().fold(0, |bits, index| bits | index) < 0
            && let Some((at, index)) = signed().enumerate().find(|(_, index)| *index < 0)
        {
            return Err(PyValueError::new_err(format!("{what}[{at}] is negative: {index}")));
        }
        Ok(self)
    }

    /// 0, 1, 2 and so on, as many as there are here.
    pub(crate) fn in_order(&self) -> Self {
        Self::List((0..self.as_ref().len() as u64).collect())
    }

    fn usual(value: &Bound<'_, PyAny>) -> Option<Self> {
        if let Ok(list) = value.cast::<PyList>() {
            let item = |item: Bound<'_, PyAny>| {
                item.cast_exact::<PyInt>().ok()?.extract().ok().map(i64::cast_unsigned)
            };
            return list.iter().map(item).collect::<Option<_>>().map(Self::List);
        }
        let buffer = PyUntypedBuffer::get(value).ok()?;
        let is_native = matches!(buffer.format().to_bytes(), b"l" | b"q");
        let is_flat = buffer.dimensions() == 1 && buffer.is_c_contiguous();
        (is_native && is_flat).then(|| buffer.into_typed().ok().map(Self::Array))?
    }
}

impl AsRef<[u64]> for Indices {
    #[allow(unsafe_code)]
    fn as_ref(&self) -> &[u64] {
        match self {
            Self::List(list) => list,
            Self::Array(array) if array.item_count() == 0 => &[],
            // SAFETY: the export keeps this many aligned, contiguous 64-bit integers in place. No
            // Python code runs while the slice is in use, and only a copy of it is relied on.
            Self::Array(array) => unsafe {
                std::slice::from_raw_parts(array.buf_ptr().cast(), array.item_count())
            },
        }
    }
}
