//! The counters, Prometheus text, and the command.

use std::ffi::OsString;

use pyo3::prelude::*;
use tensorweir::Path;

use crate::errors::OrRaise;
use crate::interpreter::{call, do_chores};

/// What this process has done in one role on one path.
#[pyclass(frozen, get_all, module = "tensorweir")]
struct CounterRow {
    /// `caller`, or `owner` for what it has served.
    role: &'static str,
    /// `None` for what failed before it had a path.
    path: Option<&'static str>,
    /// Transfers that moved bytes and succeeded; for an owner, requests.
    transfers: u64,
    /// Failures; for an owner, refusals.
    errors: u64,
    cancelled: u64,
    /// From owner to caller.
    bytes_read: u64,
    /// From caller to owner.
    bytes_written: u64,
    _line: String,
}

#[pymethods]
impl CounterRow {
    fn __repr__(&self) -> &str {
        &self._line
    }
}

/// The counters' rows, and the table that they print as.
#[pyfunction]
fn counters() -> (Vec<CounterRow>, String) {
    let counters = tensorweir::counters();
    let convert = |row: &tensorweir::CounterRow| CounterRow {
        role: row.role.name(),
        path: row.path.map(Path::name),
        transfers: row.transfers,
        errors: row.errors,
        cancelled: row.cancelled,
        bytes_read: row.bytes_read,
        bytes_written: row.bytes_written,
        _line: row.to_string(),
    };
    (counters.rows.iter().map(convert).collect(), counters.to_string())
}

/// This process's ledger and counters, as Prometheus text. With `all_processes`, those of every
/// process of this user, labelled by `pid`, and the totals of each NIC.
#[pyfunction]
#[pyo3(signature = (*, all_processes = false))]
fn metrics(py: Python<'_>, all_processes: bool) -> PyResult<String> {
    let encode = if all_processes { tensorweir::host_metrics } else { tensorweir::metrics };
    do_chores(py);
    call(py, || py.detach(encode)).or_raise(py)
}

/// Runs the command, and returns its exit status. `program` starts it again.
#[pyfunction]
fn run_command(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| tensorweir::cli::run(&program, arguments))
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<CounterRow>()?;
    module.add_function(wrap_pyfunction!(counters, module)?)?;
    module.add_function(wrap_pyfunction!(metrics, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)
}
