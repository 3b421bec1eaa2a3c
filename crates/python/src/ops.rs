//! `Read` and `Write`, and the batch in which they reach the engine.

use pyo3::prelude::*;
use tensorweir::{Op, Selection};

use crate::arguments::{Any, wrong_type};
use crate::export::{Watched, export};
use crate::handle::Handle;
use crate::region::Region;
use crate::selection::selection;

/// The arguments of a read or write. The tensors are borrowed only when it is submitted.
pub(crate) struct Request {
    is_read: bool,
    handle: tensorweir::Handle,
    local: Py<PyAny>,
    selection: Selection,
}

/// Operations that are ready for the engine.
#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) ops: Vec<Op>,
    /// How many spans they have, which is what planning costs.
    pub(crate) spans: usize,
    /// Each operation's local side, and whether it is written.
    locals: Vec<(Local, bool)>,
}

enum Local {
    Region(Py<Region>),
    Tensors(Watched),
}

impl Request {
    pub(crate) fn new(
        is_read: bool,
        handle: &Handle,
        local: Any,
        chosen: Option<Any>,
    ) -> PyResult<Self> {
        Ok(Self {
            is_read,
            handle: handle.0.clone(),
            local: local.clone().unbind(),
            selection: selection(chosen)?,
        })
    }

    pub(crate) fn of<'a>(op: Any<'a, '_>) -> PyResult<&'a Self> {
        let read = op.cast::<Read>().map(|read| &read.get().0);
        let either = read.or_else(|_| op.cast::<Write>().map(|write| &write.get().0));
        either.map_err(|_| wrong_type("an operation", "a Read or a Write", op))
    }
}

impl Batch {
    pub(crate) fn add(&mut self, py: Python<'_>, request: &Request) -> PyResult<()> {
        let Request { is_read, handle, local, selection } = request;
        let (tensors, local) = match local.bind(py).cast::<Region>() {
            Ok(region) => {
                region.get().watched.recheck(py)?;
                let tensors = region.get().watched.order(py, (&region.get().region).into())?;
                (tensors, Local::Region(region.clone().unbind()))
            }
            Err(_) => {
                let (tensors, watched) = export(local.bind(py))?;
                (watched.order(py, tensors)?, Local::Tensors(watched))
            }
        };
        let op = if *is_read { Op::read(handle, tensors) } else { Op::write(handle, tensors) };
        self.ops.push(op.select(selection.clone()));
        self.locals.push((local, *is_read));
        self.spans = self.spans.saturating_add(selection.pieces().saturating_mul(handle.len()));
        Ok(())
    }

    /// Keeps unregistered torch tensors in place until the transfer is over.
    pub(crate) fn anchor(&self, py: Python<'_>) -> PyResult<()> {
        self.locals.iter().try_for_each(|(local, _)| match local {
            Local::Region(_) => Ok(()),
            Local::Tensors(watched) => watched.anchor(py, false),
        })
    }

    /// Tells autograd of the tensors that are being written. The operations must still be alive.
    pub(crate) fn bump_versions(&self, py: Python<'_>) -> PyResult<()> {
        self.locals.iter().filter(|(_, is_written)| *is_written).try_for_each(|(local, _)| {
            match local {
                Local::Region(region) => region.get().watched.bump_versions(py),
                Local::Tensors(watched) => watched.bump_versions(py),
            }
        })
    }
}

/// One read of a batch.
#[pyclass(frozen, module = "tensorweir")]
pub(crate) struct Read(Request);

#[pymethods]
impl Read {
    #[new]
    #[pyo3(signature = (handle, local, selection = None))]
    fn new(handle: &Handle, local: Any, selection: Option<Any>) -> PyResult<Self> {
        Request::new(true, handle, local, selection).map(Self)
    }
}

/// One write of a batch.
#[pyclass(frozen, module = "tensorweir")]
pub(crate) struct Write(Request);

#[pymethods]
impl Write {
    #[new]
    #[pyo3(signature = (handle, local, selection = None))]
    fn new(handle: &Handle, local: Any, selection: Option<Any>) -> PyResult<Self> {
        Request::new(false, handle, local, selection).map(Self)
    }
}
