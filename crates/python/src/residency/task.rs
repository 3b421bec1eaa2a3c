//! Tasks, and the loop that runs them.

use std::sync::Arc;

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};
use tensorweir::ErrorKind;
use tensorweir::residency::{self, Cache, Lease};

use super::block::{Block, blocks, inners};
use super::lend;
use crate::arguments::wrong_type;
use crate::device::{gpu_stream, torch_stream};
use crate::errors::OrRaise;
use crate::interpreter::blocking;

/// A call of `fn` with the blocks as tensors, those for reading first, and then `args`.
#[pyclass(frozen, module = "tensorweir")]
pub(super) struct Task {
    #[pyo3(get, name = "fn")]
    function: Py<PyAny>,
    #[pyo3(get)]
    read: Vec<Py<Block>>,
    #[pyo3(get)]
    write: Vec<Py<Block>>,
    #[pyo3(get)]
    args: Py<PyTuple>,
}

#[pymethods]
impl Task {
    #[new]
    #[pyo3(signature = (r#fn, read=None, write=None, args=None))]
    fn new(
        r#fn: Bound<'_, PyAny>,
        read: Option<&Bound<'_, PyAny>>,
        write: Option<&Bound<'_, PyAny>>,
        args: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        if !r#fn.is_callable() {
            return Err(wrong_type("fn", "callable", &r#fn));
        }
        let args = match args.map(|args| (args, args.cast::<PyTuple>(), args.cast::<PyList>())) {
            None => PyTuple::empty(r#fn.py()),
            Some((_, Ok(tuple), _)) => tuple.clone(),
            Some((_, _, Ok(list))) => list.to_tuple(),
            Some((other, ..)) => return Err(wrong_type("args", "a tuple, such as (x,)", other)),
        };
        let (read, write) = (blocks("read", read)?, blocks("write", write)?);
        Ok(Self { function: r#fn.unbind(), read, write, args: args.unbind() })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.function)?;
        visit.call(&self.args)
    }
}

/// About how much memory a task's argument or function holds: tensors and strings, also inside the
/// usual containers.
fn carried_bytes(value: &Bound<'_, PyAny>, depth: u8) -> u64 {
    const MAX_ITEMS: usize = 8;
    let py = value.py();
    if depth == 0 || value.is_instance_of::<PyInt>() || value.is_instance_of::<PyFloat>() {
        return 0;
    }
    let len = || value.len().unwrap_or(0) as u64;
    let items = |items: &mut dyn Iterator<Item = Bound<'_, PyAny>>| {
        let sample: u64 =
            items.take(MAX_ITEMS).map(|item| 8 + carried_bytes(&item, depth - 1)).sum();
        sample.saturating_mul(len().div_ceil(MAX_ITEMS as u64))
    };
    if let Ok(tuple) = value.cast::<PyTuple>() {
        items(&mut tuple.iter())
    } else if let Ok(list) = value.cast::<PyList>() {
        items(&mut list.iter())
    } else if let Ok(dict) = value.cast::<PyDict>() {
        items(&mut dict.iter().map(|(_, item)| item))
    } else if value.is_instance_of::<PyBytes>()
        || value.is_instance_of::<PyByteArray>()
        || value.is_instance_of::<PyString>()
    {
        len()
    } else if value.is_instance_of::<Block>() {
        0
    } else if value.is_callable() {
        // A function's defaults, or else a partial's arguments. A missing name is slow to find.
        let held = |name| Some(carried_bytes(&value.getattr_opt(name).ok()??, depth - 1));
        let bound = || Some(held(intern!(py, "args"))? + held(intern!(py, "keywords"))?);
        held(intern!(py, "__defaults__")).or_else(bound).unwrap_or(0)
    } else {
        let nbytes = value.getattr_opt(intern!(py, "nbytes"));
        nbytes.ok().flatten().and_then(|it| it.extract().ok()).unwrap_or(0)
    }
}

/// The tasks of an iterable, which end at its first error.
struct Source<'py> {
    items: Option<Bound<'py, pyo3::types::PyIterator>>,
    error: Option<PyErr>,
    /// What is the same from task to task costs nothing more to hold.
    last: Option<Bound<'py, Task>>,
}

impl<'py> Source<'py> {
    fn convert(&mut self, item: Bound<'py, PyAny>) -> PyResult<residency::Task<Py<Task>>> {
        let py = item.py();
        let bound = item.cast::<Task>().map_err(|_| wrong_type("each task", "a Task", &item))?;
        let (task, last) = (bound.get(), self.last.replace(bound.clone()));
        let last = last.as_ref().map(Bound::get);
        let mut carried = 0u64;
        if !last.is_some_and(|last| last.function.is(&task.function)) {
            carried = carried_bytes(task.function.bind(py), 4);
        }
        for (index, argument) in task.args.bind(py).iter().enumerate() {
            let earlier = last.and_then(|last| last.args.bind(py).iter().nth(index));
            if !earlier.is_some_and(|it| it.is(&argument)) {
                carried = carried.saturating_add(carried_bytes(&argument, 3));
            }
        }
        let (read, write) = (inners(&task.read), inners(&task.write));
        Ok(residency::Task { read, write, data: bound.clone().unbind(), carried_bytes: carried })
    }
}

impl Iterator for Source<'_> {
    type Item = residency::Task<Py<Task>>;

    fn next(&mut self) -> Option<Self::Item> {
        let item = self.items.as_mut()?.next();
        let task = item.and_then(|item| {
            item.and_then(|item| self.convert(item)).map_err(|error| self.error = Some(error)).ok()
        });
        if task.is_none() {
            (self.items, self.last) = (None, None);
        }
        task
    }
}

/// Calling it lets torch's current stream use a task's tensors.
#[pyclass(frozen, module = "tensorweir._native")]
struct Share(std::sync::Weak<Lease>, tensorweir::Device);

#[pymethods]
impl Share {
    fn __call__(&self, py: Python<'_>) -> PyResult<()> {
        let stream = torch_stream(py, self.1)?;
        self.0.upgrade().map_or(Ok(()), |lease| lease.share(&stream)).or_raise(py)
    }
}

/// On a GPU, `call` is given each function, its arguments and a [`Share`].
pub(super) fn run<'py>(
    cache: &Cache,
    tasks: &Bound<'py, PyAny>,
    call: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyList>> {
    let (py, device) = (tasks.py(), cache.device());
    let items = tasks.try_iter().map_err(|_| wrong_type("tasks", "an iterable of Task", tasks))?;
    let mut source = Source { items: Some(items), error: None, last: None };
    let (mut queue, results) = (cache.queue().or_raise(py)?, PyList::empty(py));
    loop {
        queue.fill(&mut source);
        // The tasks before an error in the iterable still run, as in a plain loop. Ctrl-C cannot wait.
        if let Some(error) = source.error.take_if(|it| !it.is_instance_of::<PyException>(py)) {
            return Err(error);
        }
        py.check_signals()?;
        let stream = gpu_stream(py, device)?;
        let mut next = blocking(py, || Ok(queue.next(stream.as_ref())))?;
        if next.as_ref().is_err_and(|it| it.kind() == ErrorKind::Resource)
            && cache.stats().is_ok_and(|it| it.pinned_bytes > 0)
        {
            // Tensors in a dead cycle of references hold their pins until it is collected.
            py.import("gc")?.call_method0("collect")?;
            next = blocking(py, || Ok(queue.next(stream.as_ref())))?;
        }
        let Some((task, lease)) = next.or_raise(py)? else {
            return source.error.map_or(Ok(results), Err);
        };
        let (task, lease) = (task.get(), Arc::new(lease));
        let lent = task.read.iter().chain(&task.write).zip(lease.iter());
        let mut arguments = Vec::with_capacity(lease.len() + task.args.bind(py).len());
        for (block, memory) in lent {
            arguments.push(lend::tensor(py, block.get(), memory.clone())?);
        }
        arguments.extend(task.args.bind(py));
        let (function, arguments) = (task.function.bind(py), PyTuple::new(py, arguments)?);
        let result = match call {
            Some(call) => call.call1((function, &arguments, Share(Arc::downgrade(&lease), device))),
            None => function.call1(&arguments),
        };
        let unwritten = check_unwritten(cache, task, &arguments);
        results.append(result?)?;
        unwritten?;
    }
}

/// torch has no read-only tensors, so a write to one is noticed afterwards, by its version.
fn check_unwritten(cache: &Cache, task: &Task, tensors: &Bound<'_, PyTuple>) -> PyResult<()> {
    let py = tensors.py();
    let mut first = None;
    for (index, (block, tensor)) in task.read.iter().map(Py::get).zip(tensors).enumerate() {
        let version = || tensor.getattr(intern!(py, "_version"))?.is_truthy();
        if block.form.get().strided.is_some() && version().unwrap_or(false) {
            // The change is kept, or it would come and go with eviction.
            let written = std::slice::from_ref(&block.inner);
            blocking(py, || cache.acquire_unordered(&[], written, None).map(drop))?;
            first.get_or_insert(index);
        }
    }
    first.map_or(Ok(()), |index| {
        Err(PyValueError::new_err(format!(
            "a task changed block {index} of its `read` in place; name it in `write`"
        )))
    })
}
