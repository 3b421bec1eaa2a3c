//! The cache, in bytes and forms. `tensorweir.Cache` puts tensors on top.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyList;
use tensorweir::residency::{Cache, Options};
use tensorweir::{Memory, Stream};

use super::block::{Block, Form, blocks, inners};
use super::checkpoint::{Elements, parts};
use super::stats::CacheStats;
use super::{lend, task};
use crate::arguments;
use crate::device::gpu_stream;
use crate::errors::OrRaise;
use crate::export::{Watched, export_one};
use crate::interpreter::blocking;

#[pyclass(frozen, module = "tensorweir._native")]
pub(super) struct BlockCache(Cache);

/// Runs a call on a tensor's memory, with the stream that its contents wait for.
fn with_memory<R: Send>(
    tensor: &Bound<'_, PyAny>,
    body: impl FnOnce(&Memory, Option<&Stream>) -> tensorweir::Result<R> + Send,
) -> PyResult<R> {
    let exported = export_one(tensor, &mut Watched::default())?;
    let stream = gpu_stream(tensor.py(), exported.memory().device())?;
    blocking(tensor.py(), move || body(exported.memory(), stream.as_ref()))
}

#[pymethods]
impl BlockCache {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "each is an option of the cache")]
    fn new(
        budget: &Bound<'_, PyAny>,
        device: &Bound<'_, PyAny>,
        spill_dir: Option<PathBuf>,
        host_budget: Option<&Bound<'_, PyAny>>,
        watermarks: Option<&str>,
        lookahead: bool,
        direct_io: Option<bool>,
        name: String,
    ) -> PyResult<Self> {
        let (py, mut options) = (budget.py(), Options::new(arguments::size("budget", budget)?));
        options.device = arguments::device(device)?;
        options.host_budget_bytes =
            host_budget.map(|it| arguments::size("host_budget", it)).transpose()?;
        options.watermarks = watermarks.map(str::parse).transpose().or_raise(py)?;
        (options.spill_dir, options.name) = (spill_dir, name);
        (options.lookahead, options.direct_io) = (lookahead, direct_io);
        blocking(py, || Cache::new(options)).map(Self)
    }

    #[getter]
    fn device(&self) -> String {
        self.0.device().to_string()
    }

    #[getter]
    fn budget(&self) -> u64 {
        self.0.budget_bytes()
    }

    fn zeros(&self, py: Python<'_>, form: Py<Form>) -> PyResult<Block> {
        Block::new(self.0.zeros(form.get().end_bytes).or_raise(py)?, form)
    }

    fn put(&self, tensor: &Bound<'_, PyAny>, form: Py<Form>) -> PyResult<Block> {
        Block::new(with_memory(tensor, |from, stream| self.0.put(from, stream))?, form)
    }

    fn stream(
        &self,
        py: Python<'_>,
        elements: Vec<Elements>,
        dtype: &str,
        form: Py<Form>,
    ) -> PyResult<Block> {
        Block::new(self.0.stream(parts(py, &elements, dtype)?).or_raise(py)?, form)
    }

    fn get(&self, block: &Block, into: &Bound<'_, PyAny>) -> PyResult<()> {
        with_memory(into, |into, stream| self.0.get(&block.inner, into, stream))
    }

    fn run<'py>(
        &self,
        tasks: &Bound<'py, PyAny>,
        call: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyList>> {
        task::run(&self.0, tasks, call)
    }

    /// Tensors for one operation on the current stream. The task lasts as long as any of them.
    #[pyo3(signature = (read, write=None, is_ordered=true))]
    fn lend<'py>(
        &self,
        read: &Bound<'py, PyAny>,
        write: Option<&Bound<'py, PyAny>>,
        is_ordered: bool,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (py, read, write) = (read.py(), blocks("read", Some(read))?, blocks("write", write)?);
        let (reads, writes, stream) =
            (inners(&read), inners(&write), gpu_stream(py, self.0.device())?);
        let acquire = if is_ordered { Cache::acquire } else { Cache::acquire_unordered };
        let lease = Arc::new(blocking(py, || acquire(&self.0, &reads, &writes, stream.as_ref()))?);
        let lend = |(block, memory): (&Py<Block>, &Memory)| {
            lend::tensor(py, block.get(), memory.clone().lend(true, lease.clone()))
        };
        read.iter().chain(&write).zip(lease.iter()).map(lend).collect()
    }

    fn prefetch(&self, wanted: &Bound<'_, PyAny>) -> PyResult<()> {
        self.0.prefetch(&inners(&blocks("blocks", Some(wanted))?)).or_raise(wanted.py())
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.flush())
    }

    fn stats(&self, py: Python<'_>) -> PyResult<CacheStats> {
        CacheStats::new(py, self.0.stats().or_raise(py)?)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.close())
    }
}

/// What a block of this length takes of a budget on a device.
#[pyfunction]
pub(super) fn slot_bytes(device: &Bound<'_, PyAny>, nbytes: usize) -> PyResult<u64> {
    Ok(Options::slot_bytes(arguments::device(device)?, nbytes))
}

/// An int, or a string such as "6GiB", in bytes.
#[pyfunction]
pub(super) fn size_bytes(what: &str, size: &Bound<'_, PyAny>) -> PyResult<u64> {
    arguments::size(what, size)
}

/// The bytes that could be allocated on a device now. Fails if the device cannot be used.
#[pyfunction]
pub(super) fn available_bytes(device: &Bound<'_, PyAny>) -> PyResult<u64> {
    arguments::device(device)?.free_bytes().or_raise(device.py())
}
