//! Sizes, timeouts, payloads and index arrays, as Python callers give them.

use std::time::Duration;

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyMemoryView, PyString};
use tensorweir::limits::{self, MAX_NOTIFICATION_BYTES, MAX_SELECTED};

use crate::errors::OrRaise;

pub(crate) fn wrong_type(what: &str, expected: &str, value: &Bound<'_, PyAny>) -> PyErr {
    let found = value.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    PyTypeError::new_err(format!("{what} must be {expected}, not {found}"))
}

/// An int, or a string such as "6GiB".
pub(crate) fn size(what: &str, value: &Bound<'_, PyAny>) -> PyResult<u64> {
    let py = value.py();
    if let Ok(text) = value.cast::<PyString>() {
        return tensorweir::parse_size(text.to_str()?).or_raise(py);
    }
    match value.extract() {
        Ok(size) if !value.is_instance_of::<PyBool>() => Ok(size),
        Err(error) if PyErr::is_instance_of::<PyOverflowError>(&error, py) => {
            Err(PyValueError::new_err(format!(
                "{what} must not be negative or overflow 64 bits, but it is {value}"
            )))
        }
        _ => Err(wrong_type(what, "an int or a string such as \"16KiB\"", value)),
    }
}

/// Seconds; `None` and infinity mean no limit.
pub(crate) fn timeout(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds.is_nan() || seconds < 0.0 => Err(PyValueError::new_err(format!(
            "timeout must be a number of seconds that is not negative, not {seconds}"
        ))),
        _ => Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.abs()).ok())),
    }
}

/// Anything with the buffer protocol, of at most `most_bytes`.
pub(crate) fn bytes<'py>(
    what: &str,
    value: &Bound<'py, PyAny>,
    most_bytes: usize,
) -> PyResult<Bound<'py, PyBytes>> {
    if let Ok(bytes) = value.cast::<PyBytes>() {
        return Ok(bytes.clone());
    }
    let view = PyMemoryView::from(value).map_err(|_| wrong_type(what, "bytes", value))?;
    limits::check(view.getattr("nbytes")?.extract()?, most_bytes, &format!("bytes in {what}"))
        .or_raise(value.py())?;
    Ok(view.call_method0("tobytes")?.cast_into()?)
}

pub(crate) fn payload<'py>(value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    bytes("a notification", value, MAX_NOTIFICATION_BYTES)
}

/// A list or an array of integers, none of them negative.
pub(crate) fn indices(what: &str, value: &Bound<'_, PyAny>) -> PyResult<Vec<u64>> {
    static AS_INT64: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = value.py();
    let count =
        value.len().map_err(|_| wrong_type(what, "a list or an array of integers", value))?;
    limits::check(count, MAX_SELECTED, &format!("entries in {what}")).or_raise(py)?;
    let array = AS_INT64.import(py, "tensorweir._indices", "as_int64")?.call1((what, value))?;
    let indices = PyBuffer::<i64>::get(&array)?.to_vec(py)?;
    if indices.iter().fold(0, |bits, index| bits | index) < 0 {
        let (at, index) =
            indices.iter().enumerate().find(|(_, index)| **index < 0).expect("one is");
        return Err(PyValueError::new_err(format!("{what}[{at}] is negative: {index}")));
    }
    Ok(indices.into_iter().map(i64::cast_unsigned).collect())
}
