//! Sizes, timeouts and payloads, as Python callers give them.

use std::time::Duration;

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use pyo3::types::{PyBool, PyBytes, PyMemoryView, PyString};
use tensorweir::EngineOptions;
use tensorweir::limits::{self, MAX_NOTIFICATION_BYTES};

use crate::errors::OrRaise;

pub(crate) type Any<'a, 'py> = &'a Bound<'py, PyAny>;

pub(crate) fn wrong_type(what: &str, expected: &str, value: Any) -> PyErr {
    let found = value.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    PyTypeError::new_err(format!("{what} must be {expected}, not {found}"))
}

/// An int, or a string such as "6GiB".
pub(crate) fn size(what: &str, value: Any) -> PyResult<u64> {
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

/// A name such as "cuda:1", or a torch.device. Plain "cuda" is torch's current GPU, if it has one.
pub(crate) fn device(value: Any) -> PyResult<tensorweir::Device> {
    let (py, name) = (value.py(), value.str()?);
    let name = name.to_str()?;
    let named: tensorweir::Device = name.parse().or_raise(py)?;
    let is_current = !(named.is_host() || name.contains(':'));
    Ok(if is_current { crate::device::torch_device(py)? } else { None }.unwrap_or(named))
}

/// A list of the names of paths.
fn transports(value: Any) -> PyResult<Vec<tensorweir::Path>> {
    names("transports", "tcp", value)?
        .iter()
        .map(|name| name.parse().or_raise(value.py()))
        .collect()
}

/// An engine's options, with the default for each that is left out.
pub(crate) fn engine_options(
    host: Option<String>,
    paths: Option<Any>,
    nics: Option<Any>,
    seconds: Option<f64>,
) -> PyResult<EngineOptions> {
    let mut options = EngineOptions { host, ..EngineOptions::default() };
    if let Some(paths) = paths {
        options.transports = transports(paths)?;
    }
    options.nics = nics.map(|nics| names("nics", "mlx5_0", nics)).transpose()?;
    if seconds.is_some() {
        options.timeout = timeout(seconds)?.unwrap_or(Duration::MAX);
    }
    Ok(options)
}

/// Any iterable of strings but a string itself.
fn names(what: &str, example: &str, value: Any) -> PyResult<Vec<String>> {
    if value.is_instance_of::<PyString>() {
        return Err(wrong_type(what, &format!("a list of names such as [{example:?}]"), value));
    }
    value.try_iter()?.map(|name| name?.extract()).collect()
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
    value: Any<'_, 'py>,
    most_bytes: usize,
) -> PyResult<Bound<'py, PyBytes>> {
    if let Ok(bytes) = value.cast::<PyBytes>() {
        return Ok(bytes.clone());
    }
    let view = PyMemoryView::from(value).map_err(|_| wrong_type(what, "bytes", value))?;
    limits::check(view.getattr("nbytes")?.extract()?, most_bytes, format_args!("bytes in {what}"))
        .or_raise(value.py())?;
    Ok(view.call_method0("tobytes")?.cast_into()?)
}

pub(crate) fn payload<'py>(value: Any<'_, 'py>) -> PyResult<Bound<'py, PyBytes>> {
    bytes("a notification", value, MAX_NOTIFICATION_BYTES)
}
