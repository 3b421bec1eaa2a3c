//! Errors as Python sees them. The classes are in `tensorweir/_errors.py`.

use std::fmt::Display;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorweir::{Error, ErrorKind};

fn to_python(py: Python<'_>, error: &Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Invalid => return PyValueError::new_err(error.to_string()),
        ErrorKind::Access => "AccessError",
        ErrorKind::PeerLost => "PeerLostError",
        ErrorKind::PeerSilent => "PeerSilentError",
        ErrorKind::TimedOut => "TimeoutError",
        ErrorKind::Cancelled => "CancelledError",
        ErrorKind::Resource => "ResourceError",
        ErrorKind::Mismatch => "MismatchError",
        ErrorKind::Device => "DeviceError",
        _ => "Error",
    };
    let make = || {
        let exception =
            py.import("tensorweir._errors")?.getattr(class)?.call1((error.to_string(),))?;
        exception.setattr("may_still_land", error.may_still_land())?;
        Ok(PyErr::from_value(exception))
    };
    make().unwrap_or_else(|failure| failure)
}

/// The same exception, saying first which tensor or argument it is about.
pub(crate) fn about(py: Python<'_>, what: impl Display, error: &PyErr) -> PyErr {
    PyErr::from_type(error.get_type(py), format!("{what}: {}", error.value(py)))
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for tensorweir::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| to_python(py, &error))
    }
}
