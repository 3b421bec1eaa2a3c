//! What to move: `Blocks`, `Spans`, `Read` and `Write`.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use tensorweir::{Op, Selection};

use crate::arguments::{size, wrong_type};
use crate::errors::OrRaise;
use crate::export::{Watched, export};
use crate::handle::Handle;
use crate::indices::Indices;
use crate::region::Region;

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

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

fn selection(value: Option<Any>) -> PyResult<Selection> {
    let Some(value) = value else { return Ok(Selection::Whole) };
    let blocks = value.cast::<Blocks>().map(|blocks| blocks.get().0.clone());
    let either = blocks.or_else(|_| value.cast::<Spans>().map(|spans| spans.get().0.clone()));
    either.map_err(|_| wrong_type("the selection", "Blocks, Spans or None", value))
}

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
