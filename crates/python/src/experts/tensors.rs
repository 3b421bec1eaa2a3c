//! torch's tensors, into a call and out of it.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tensorweir::{DType, Device, Error, ErrorKind, Memory, Tensor};

use crate::errors::{OrRaise, about};
use crate::export::{Watched, export_one};
use crate::memory::PoolBuffer;

const HELPERS: &str = "tensorweir.torch._results";

/// An exception of Python code that Rust has called, kept until the call from Python returns.
#[derive(Default)]
pub(super) struct Raised(Option<PyErr>);

impl Raised {
    pub(super) fn catch<R>(
        &mut self,
        body: impl FnOnce(Python<'_>) -> PyResult<R>,
    ) -> tensorweir::Result<R> {
        let result = Python::try_attach(|py| body(py).map_err(|raised| self.0 = Some(raised)));
        result
            .and_then(Result::ok)
            .ok_or_else(|| Error::new(ErrorKind::System, "Python has raised"))
    }

    pub(super) fn or<R>(self, result: PyResult<R>) -> PyResult<R> {
        self.0.map_or(result, Err)
    }
}

/// The tensors of one call, which it holds until the call returns.
#[derive(Default)]
pub(super) struct Tensors {
    held: Vec<Tensor>,
    /// Results on a GPU.
    made: Vec<(Tensor, Py<PyAny>)>,
}

impl Tensors {
    /// An argument, copied if it is not contiguous.
    pub(super) fn borrow(&mut self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        static PLAIN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let (py, watched) = (value.py(), &mut Watched::default());
        let exported = export_one(value, watched).or_else(|_| {
            export_one(&PLAIN.import(py, HELPERS, "plain")?.call1((value,))?, watched)
        });
        let tensor = exported.map_err(|error| about(py, name, &error))?;
        if tensor.memory().device().is_host() {
            return Ok(tensor);
        }
        if !value.hasattr(pyo3::intern!(py, "record_stream"))? {
            return Err(PyValueError::new_err(format!("{name} is on a GPU, and is not torch's")));
        }
        self.as_torch_would(tensor).or_raise(py)
    }

    /// Lets go of a GPU tensor when the call returns, so that torch can reuse it for later work.
    #[allow(unsafe_code)]
    fn as_torch_would(&mut self, tensor: Tensor) -> tensorweir::Result<Tensor> {
        let memory = tensor.memory();
        let (device, address, len_bytes) = (memory.device(), memory.as_ptr(), memory.len_bytes());
        // SAFETY: it is held during the call, which uses it on torch's current stream alone. torch
        // keeps memory valid for the work on that stream, as it does for its own operators.
        let memory = unsafe { Memory::from_raw_on(device, address, len_bytes, true, Arc::new(())) };
        let unheld = Tensor::new(memory, tensor.shape(), tensor.dtype().clone());
        self.held.push(tensor);
        unheld
    }

    /// Room for a result: from the pool on the host, and from torch's allocator on a GPU.
    pub(super) fn allocate(
        &mut self,
        raised: &mut Raised,
        device: Device,
        (shape, dtype): (&[usize], &DType),
    ) -> tensorweir::Result<Tensor> {
        static ON_GPU: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let Device::Cuda(ordinal) = device else {
            return Tensor::empty(shape, dtype.clone(), "expert rows");
        };
        let made = raised.catch(|py| {
            let made =
                ON_GPU.import(py, HELPERS, "on_gpu")?.call1((shape, dtype.name(), ordinal))?;
            let tensor = self.borrow("the result", &made)?;
            self.made.push((tensor.clone(), made.unbind()));
            Ok(tensor)
        });
        // This is what the other ranks raise.
        made.map_err(|_| {
            Error::new(
                ErrorKind::Resource,
                format_args!("torch cannot allocate {shape:?} on {device}"),
            )
        })
    }

    /// A result from [`allocate`](Self::allocate), as torch's.
    pub(super) fn give(&mut self, py: Python<'_>, result: Tensor) -> PyResult<Py<PyAny>> {
        static ON_POOL: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        // Empty tensors share an address.
        let key = |it: &Tensor| (it.memory().as_ptr(), it.shape().to_vec(), it.dtype().clone());
        if let Some(place) = self.made.iter().position(|(made, _)| key(made) == key(&result)) {
            return Ok(self.made.remove(place).1);
        }
        let arguments =
            (PoolBuffer::from(result.memory().clone()), result.shape(), result.dtype().name());
        Ok(ON_POOL.import(py, HELPERS, "on_pool")?.call1(arguments)?.unbind())
    }
}
