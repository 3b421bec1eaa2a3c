//! The bindings of `tensorweir_nixl`. `tensorweir.integrations.nixl` gives them NIXL's signatures.

mod agent;
mod descs;
mod handles;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tensorweir_nixl::{Error, Result};

use crate::arguments::{Any, wrong_type};
use crate::interpreter::{blocking, call};

/// Fewer descriptors than this are dealt with sooner than another thread would give the GIL back.
const DESCS_UNDER_GIL: usize = 16_384;

fn to_python(py: Python<'_>, error: &Error) -> PyErr {
    let make = || {
        let class = format!("nixl{:?}Error", error.status);
        py.import("tensorweir.integrations.nixl._errors")?.call_method1(class, (error.to_string(),))
    };
    make().map_or_else(|failure| failure, PyErr::from_value)
}

/// Runs a call that is over at once.
fn brief<R>(py: Python<'_>, body: impl FnOnce() -> Result<R>) -> PyResult<R> {
    call(py, body).map_err(|error| to_python(py, &error))
}

/// Runs a call that may wait, without the GIL.
fn slow<R: Send>(py: Python<'_>, body: impl FnOnce() -> Result<R> + Send) -> PyResult<R> {
    blocking(py, || Ok(body()))?.map_err(|error| to_python(py, &error))
}

/// Runs a call whose time grows with this many descriptors.
fn sized<R: Send>(
    py: Python<'_>,
    descs: usize,
    body: impl FnOnce() -> Result<R> + Send,
) -> PyResult<R> {
    if descs < DESCS_UNDER_GIL { brief(py, body) } else { slow(py, body) }
}

/// NIXL takes a string and bytes alike, wherever it takes either.
fn octets<'a>(what: &str, value: Any<'a, '_>) -> PyResult<std::borrow::Cow<'a, [u8]>> {
    if let Ok(bytes) = value.cast::<PyBytes>() {
        return Ok(bytes.as_bytes().into());
    }
    if let Ok(text) = value.cast::<pyo3::types::PyString>() {
        return Ok(text.to_str()?.as_bytes().into());
    }
    let bytes = value.cast::<pyo3::types::PyByteArray>();
    Ok(bytes.map_err(|_| wrong_type(what, "bytes or a string", value))?.to_vec().into())
}

fn name(value: Any) -> PyResult<String> {
    Ok(String::from_utf8_lossy(&octets("an agent's name", value)?).into_owned())
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<agent::Agent>()?;
    module.add_class::<descs::Descs>()?;
    module.add_class::<handles::Prepared>()?;
    module.add_class::<handles::Request>()
}
