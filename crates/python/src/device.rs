//! The streams on which a program has queued its own work.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tensorweir::{Device, Event, Stream};

use crate::errors::OrRaise;

/// CUDA's default stream, as DLPack numbers it.
pub(crate) const DEFAULT_STREAM: usize = 1;

#[allow(unsafe_code)]
fn borrow(py: Python<'_>, device: Device, raw: usize) -> PyResult<Stream> {
    // SAFETY: the default stream always exists, and torch destroys none of its own. A program that
    // gave torch an external one keeps it while it is current, as torch requires too.
    unsafe { Stream::from_raw(device, raw) }.or_raise(py)
}

/// torch's current stream on a device.
pub(crate) fn torch_stream(py: Python<'_>, device: Device) -> PyResult<Stream> {
    static CURRENT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Device::Cuda(ordinal) = device else { return device.stream().or_raise(py) };
    let current = CURRENT.import(py, "torch._C", "_cuda_getCurrentRawStream")?;
    borrow(py, device, current.call1((ordinal,))?.extract()?)
}

/// The same, unless the device is the host, whose work is never left queued.
pub(crate) fn gpu_stream(py: Python<'_>, device: Device) -> PyResult<Option<Stream>> {
    (!device.is_host()).then(|| torch_stream(py, device)).transpose()
}

/// Whether anything has imported torch, which we never do first.
pub(crate) fn has_torch(py: Python<'_>) -> PyResult<bool> {
    py.import("sys")?.getattr("modules")?.contains("torch")
}

/// torch calls AMD's GPUs cuda too.
pub(crate) fn is_rocm(py: Python<'_>) -> PyResult<bool> {
    static HIP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    Ok(!HIP.import(py, "torch.version", "hip")?.is_none())
}

/// torch's current GPU, if torch has been imported and has started CUDA.
pub(crate) fn torch_device(py: Python<'_>) -> PyResult<Option<Device>> {
    static CUDA: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if CUDA.get(py).is_none() && !has_torch(py)? {
        return Ok(None);
    }
    let cuda = CUDA.import(py, "torch", "cuda")?;
    if !cuda.call_method0(intern!(py, "is_initialized"))?.is_truthy()? || is_rocm(py)? {
        return Ok(None);
    }
    Ok(Some(Device::Cuda(cuda.call_method0(intern!(py, "current_device"))?.extract()?)))
}

/// Whose stream a tensor's contents wait for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Producer {
    Torch(Device),
    /// Another framework, which was asked to order the default stream after its own.
    Other(Device),
}

impl Producer {
    /// Passes when the work that is queued now has run.
    pub(crate) fn event(self, py: Python<'_>) -> PyResult<Event> {
        let mut stream = match self {
            Self::Torch(device) => torch_stream(py, device)?,
            Self::Other(device) => borrow(py, device, DEFAULT_STREAM)?,
        };
        let device = stream.device();
        if !device.is_warm() {
            py.detach(|| device.warm_up()).or_raise(py)?;
        }
        stream.record_if_busy().or_raise(py)
    }
}
