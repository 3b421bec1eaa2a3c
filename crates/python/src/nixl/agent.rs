//! `NixlAgent`: an agent, and its exchange of metadata.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList};
use tensorweir_nixl::{self as nixl, Exchange, Form, Kind, Operation, Result, raw};

use super::descs::{Descs, Rows, kind};
use super::handles::{Prepared, Request};
use super::{Any, brief, name, octets, sized, slow};
use crate::arguments;
use crate::indices::Indices;

#[pyclass(frozen, name = "NixlAgent", module = "tensorweir._native")]
pub(super) struct Agent {
    agent: nixl::Agent,
    exchange: Exchange,
}

/// By NIXL's number.
fn operation(code: u8) -> Operation {
    if code == 0 { Operation::Read } else { Operation::Write }
}

#[pymethods]
impl Agent {
    #[new]
    #[pyo3(signature = (agent_name, secret, host, transports, nics, timeout))]
    fn new(
        agent_name: Any,
        secret: &[u8],
        host: Option<String>,
        transports: Option<Any>,
        nics: Option<Any>,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let options = arguments::engine_options(host, transports, nics, timeout)?;
        let (py, name) = (agent_name.py(), name(agent_name)?);
        let agent = slow(py, || nixl::Agent::new(&name, options))?;
        Ok(Self { exchange: Exchange::new(&agent, secret), agent })
    }

    #[allow(unsafe_code)]
    fn register(&self, py: Python<'_>, descs: &Descs) -> PyResult<()> {
        let nixl::Descs { kind, rows, .. } = &descs.0;
        // SAFETY: NIXL's contract is that the program keeps memory until it has deregistered it.
        let borrow = |&desc| Ok((desc, unsafe { raw::borrow(*kind, desc) }?));
        slow(py, || {
            self.agent.register(*kind, &rows.iter().map(borrow).collect::<Result<Vec<_>>>()?)
        })
    }

    fn deregister(&self, py: Python<'_>, descs: &Descs) -> PyResult<()> {
        slow(py, || self.agent.deregister(descs.0.kind, &descs.0.rows))
    }

    fn metadata(&self, py: Python<'_>, only: Option<&Descs>, connects: bool) -> PyResult<Vec<u8>> {
        slow(py, || self.agent.metadata(only.map(|only| &only.0), connects))
    }

    fn add_remote(&self, py: Python<'_>, metadata: Any) -> PyResult<Vec<u8>> {
        let metadata = octets("metadata", metadata)?;
        slow(py, || self.agent.add_remote(&metadata, None)).map(String::into_bytes)
    }

    fn remove_remote(&self, py: Python<'_>, agent: Any) -> PyResult<()> {
        let name = name(agent)?;
        slow(py, || self.agent.remove_remote(&name))
    }

    fn knows(&self, py: Python<'_>, agent: Any, descs: Option<&Descs>) -> PyResult<bool> {
        let name = name(agent)?;
        let (kind, rows) = descs.map_or((Kind::Dram, &[][..]), |it| (it.0.kind, &it.0.rows));
        sized(py, rows.len(), || Ok(self.agent.knows(&name, kind, rows)))
    }

    fn connect(&self, py: Python<'_>, agent: Any) -> PyResult<()> {
        let name = name(agent)?;
        slow(py, || self.agent.connect(&name))
    }

    /// Takes a list, or an array of three or five columns in memory of this type.
    fn prepare(&self, agent: Option<Any>, descs: Any, memory_type: usize) -> PyResult<Prepared> {
        let (py, name, kind) = (descs.py(), agent.map(name).transpose()?, kind(memory_type)?);
        let name = name.as_deref();
        let prepare =
            |kind, rows: &[_]| sized(py, rows.len(), || self.agent.prepare(name, kind, rows));
        let prepared = if let Ok(list) = descs.cast::<Descs>() {
            let list = &list.try_borrow()?.0;
            prepare(list.kind, &list.rows)
        } else if descs.getattr("shape")?.get_item(-1)?.eq(5)? {
            let rows = Rows::new(descs)?;
            sized(py, rows.get().len(), || self.agent.prepare_strided(name, kind, rows.get()))
        } else {
            prepare(kind, Rows::new(descs)?.get())
        };
        prepared.map(Prepared::new)
    }

    #[expect(clippy::too_many_arguments, reason = "they are NIXL's")]
    fn select(
        &self,
        code: u8,
        local: &Prepared,
        own: Any,
        remote: &Prepared,
        theirs: Any,
        message: Any,
        joins: bool,
    ) -> PyResult<Request> {
        let (py, message) = (own.py(), octets("a notification", message)?);
        let own = Indices::new("local_indices", own)?;
        let theirs = Indices::new("remote_indices", theirs)?;
        let (own, theirs) = (own.as_ref(), theirs.as_ref());
        let request = sized(py, own.len(), || {
            let (local, remote) = (local.get()?, remote.get()?);
            self.agent.select(operation(code), (&local, own), (&remote, theirs), &message, joins)
        })?;
        Ok(Request { request, descs: own.len() })
    }

    fn describe(
        &self,
        code: u8,
        local: &Descs,
        remote: &Descs,
        agent: Any,
        message: Any,
    ) -> PyResult<Request> {
        let (name, message) = (name(agent)?, octets("a notification", message)?);
        if (local.0.form, remote.0.form) != (Form::Transfer, Form::Transfer) {
            return Err(PyTypeError::new_err("a transfer takes two lists of type nixlXferDList"));
        }
        let descs = local.0.rows.len();
        let request = sized(agent.py(), descs, || {
            self.agent.describe(operation(code), &local.0, (&remote.0, &name), &message)
        })?;
        Ok(Request { request, descs })
    }

    fn notify(&self, py: Python<'_>, agent: Any, message: Any) -> PyResult<()> {
        let (name, message) = (name(agent)?, octets("a notification", message)?);
        slow(py, || self.agent.notify(&name, &message))
    }

    /// Appends what has arrived to the lists in `into`, by sender, and returns that.
    fn notifications<'py>(&self, into: Bound<'py, PyDict>) -> PyResult<Bound<'py, PyDict>> {
        let (py, mut result) = (into.py(), Ok(()));
        let add = |name: &str, message: &[u8]| match into.get_item(name)? {
            Some(known) => known.cast::<PyList>()?.append(PyBytes::new(py, message)),
            None => into.set_item(name, PyList::new(py, [PyBytes::new(py, message)])?),
        };
        let take =
            |name: &str, message: &[u8]| add(name, message).unwrap_or_else(|it| result = Err(it));
        brief(py, || self.agent.notifications(take))?;
        result.map(|()| into)
    }

    fn listen(&self, py: Python<'_>, host: Option<&str>, port: u16) -> PyResult<u16> {
        slow(py, || self.exchange.listen(host, port))
    }

    fn send(&self, py: Python<'_>, host: &str, port: u16, metadata: &[u8]) -> PyResult<()> {
        slow(py, || self.exchange.send(host, port, metadata))
    }

    fn fetch(&self, py: Python<'_>, host: &str, port: u16, agent: Any) -> PyResult<()> {
        let name = name(agent)?;
        slow(py, || self.exchange.fetch(host, port, &name))
    }

    fn invalidate(&self, py: Python<'_>, host: &str, port: u16) -> PyResult<()> {
        slow(py, || self.exchange.invalidate(host, port))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        slow(py, || {
            self.exchange.close();
            self.agent.close()
        })
    }
}
