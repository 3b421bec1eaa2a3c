//! CUDA's streams and events, and launching our kernels on them.

#![allow(unsafe_code)]

use std::any::Any;
use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr;

use cudarc::driver::sys::{
    CUevent_flags, CUfunction, CUmodule, CUresult, CUstream, CUstream_flags, CUstreamCaptureStatus,
};

use super::Gpu;
use super::driver::{
    cuCtxGetStreamPriorityRange, cuEventCreate, cuEventDestroy_v2, cuEventQuery, cuEventRecord,
    cuLaunchKernel, cuMemcpyAsync, cuMemsetD8Async, cuModuleGetFunction, cuModuleLoadData,
    cuStreamCreateWithPriority, cuStreamDestroy_v2, cuStreamIsCapturing, cuStreamQuery,
    cuStreamWaitEvent,
};
use super::memory::Undo;
use crate::device::backend::{Kernel, Mark, Queue};
use crate::{Error, Lock, Result};

const MAX_ARGUMENTS: usize = 32;

/// Modules by the address of their PTX, and functions by that of their kernel. None is unloaded.
#[derive(Default)]
pub(super) struct Loaded {
    modules: Lock<HashMap<usize, usize>>,
    functions: Lock<HashMap<usize, usize>>,
}

impl Gpu {
    pub(super) fn is_loaded(&self, kernel: &'static Kernel) -> bool {
        self.kernels.functions.lock().contains_key(&ptr::from_ref(kernel).addr())
    }

    /// The first use of a module compiles it, and waits for the kernels that are queued.
    pub(super) fn function(&self, kernel: &'static Kernel) -> Result<CUfunction> {
        let (module_key, key) = (kernel.ptx.as_ptr().addr(), ptr::from_ref(kernel).addr());
        if let Some(&function) = self.kernels.functions.lock().get(&key) {
            return Ok(function as CUfunction);
        }
        let mut modules = self.kernels.modules.lock();
        let mut module = modules.get(&module_key).copied().unwrap_or(0) as CUmodule;
        if module.is_null() {
            let ptx = CString::new(kernel.ptx).expect("PTX is text");
            // SAFETY: the image is a C string of PTX.
            let load = || unsafe { cuModuleLoadData(&mut module, ptx.as_ptr().cast()) };
            self.call("load Tensorweir's kernels", load)?;
            modules.insert(module_key, module as usize);
        }
        let mut function = ptr::null_mut();
        // SAFETY: the module is loaded, and the name is a C string.
        let find = || unsafe { cuModuleGetFunction(&mut function, module, kernel.name.as_ptr()) };
        self.call("find a kernel", find)?;
        self.kernels.functions.lock().insert(key, function as usize);
        Ok(function)
    }

    /// Waits, without holding up other threads, for what the program has on the default stream. A
    /// release would wait for it too, and keep every other call out meanwhile: for ever, if that work
    /// is a collective with the peer whose death is the reason for the release.
    pub(super) fn let_program_catch_up(&'static self) {
        // SAFETY: the default stream always exists.
        let queue = unsafe { CudaQueue::borrow(self, 0) };
        if let Ok(Some(mark)) =
            queue.and_then(|queue| if queue.is_idle()? { Ok(None) } else { queue.record() })
        {
            let _ = crate::Event::new(mark, Vec::new()).wait();
        }
    }

    /// Asks whether work has run.
    fn query(&self, query: impl FnOnce() -> CUresult) -> Result<bool> {
        let mut has_run = true;
        self.call("finish work", || match query() {
            CUresult::CUDA_ERROR_NOT_READY => {
                has_run = false;
                CUresult::CUDA_SUCCESS
            }
            code => code,
        })?;
        Ok(has_run)
    }
}

pub(super) struct CudaQueue {
    gpu: &'static Gpu,
    raw: usize,
    _own: Option<Undo>,
}

impl CudaQueue {
    pub(super) fn new(gpu: &'static Gpu, is_urgent: bool) -> Result<Self> {
        let (mut usual, mut urgent, mut stream) = (0, 0, ptr::null_mut());
        // SAFETY: the pointers are to locals.
        let ask = || unsafe { cuCtxGetStreamPriorityRange(&mut usual, &mut urgent) };
        gpu.call("make a stream", ask)?;
        let (flags, priority) =
            (CUstream_flags::CU_STREAM_NON_BLOCKING as u32, if is_urgent { urgent } else { usual });
        // SAFETY: the pointer is to a local.
        let make = || unsafe { cuStreamCreateWithPriority(&mut stream, flags, priority) };
        gpu.call("make a stream", make)?;
        // SAFETY: it is destroyed once, by its only owner. Its work runs on.
        let call = |stream| unsafe { cuStreamDestroy_v2(stream as CUstream) };
        let raw = stream as usize;
        Ok(Self { gpu, raw, _own: Some(Undo { gpu, what: raw, call }) })
    }

    /// # Safety
    /// `raw` must be a stream of this GPU that outlives the result.
    pub(super) unsafe fn borrow(gpu: &'static Gpu, raw: usize) -> Result<Self> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the caller's promise.
        gpu.call("use the stream", || unsafe { cuStreamIsCapturing(raw as _, &mut status) })?;
        if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            return Err(Error::invalid(
                "the current stream is being captured into a CUDA graph, which cannot replay this call",
            ));
        }
        Ok(Self { gpu, raw, _own: None })
    }

    fn stream(&self) -> CUstream {
        self.raw as CUstream
    }
}

impl Queue for CudaQueue {
    unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.gpu.call("copy", || unsafe { cuMemcpyAsync(to as _, from as _, len, self.stream()) })
    }

    unsafe fn fill(&self, to: usize, byte: u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.gpu.call("fill", || unsafe { cuMemsetD8Async(to as _, byte, len, self.stream()) })
    }

    unsafe fn launch(&self, kernel: &'static Kernel, blocks: u32, arguments: &[u64]) -> Result<()> {
        let (function, threads, stream) =
            (self.gpu.function(kernel)?, kernel.threads, self.stream());
        let mut places = [ptr::null_mut::<c_void>(); MAX_ARGUMENTS];
        for (place, argument) in places[..arguments.len()].iter_mut().zip(arguments) {
            *place = ptr::from_ref(argument).cast_mut().cast();
        }
        let (places, extra) = (places.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the driver only reads the arguments, before it returns; the rest is the caller's
        // promise.
        self.gpu.call("launch a kernel", || unsafe {
            cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, places, extra)
        })
    }

    fn record(&self) -> Result<Option<Box<dyn Mark>>> {
        let (gpu, mut event) = (self.gpu, ptr::null_mut());
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the pointer is to a local.
        gpu.call("make an event", || unsafe { cuEventCreate(&mut event, flags) })?;
        // SAFETY: it is destroyed once, by its only owner. Waits for it stay in force.
        let call = |event| unsafe { cuEventDestroy_v2(event as _) };
        let mark = CudaMark(Undo { gpu, what: event as usize, call });
        // SAFETY: both are alive, and of this context.
        gpu.call("record an event", || unsafe { cuEventRecord(event, self.stream()) })?;
        Ok(Some(Box::new(mark)))
    }

    fn wait(&self, mark: &dyn Mark) -> Result<bool> {
        let Some(CudaMark(event)) = (mark as &dyn Any).downcast_ref() else { return Ok(false) };
        // SAFETY: both are alive.
        let wait = || unsafe { cuStreamWaitEvent(self.stream(), event.what as _, 0) };
        self.gpu.call("order two streams", wait).map(|()| true)
    }

    fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        self.gpu.query(|| unsafe { cuStreamQuery(self.stream()) })
    }

    fn raw(&self) -> usize {
        self.raw
    }
}

struct CudaMark(Undo);

impl Mark for CudaMark {
    fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        let passed = self.0.gpu.query(|| unsafe { cuEventQuery(self.0.what as _) });
        // The work may still be running, though nobody may ask any more.
        if passed.is_err() && super::driver::is_exiting() { Ok(false) } else { passed }
    }
}
