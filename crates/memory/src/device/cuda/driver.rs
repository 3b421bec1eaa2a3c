//! Loading the CUDA driver, and the one way to call it.
//!
//! cudarc panics on a missing library or symbol, so both are probed first, and only probed calls can
//! be imported from here. Every call runs inside a [`Scope`], which keeps it from starting once the
//! process exits, and from breaking another thread's capture of a graph.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fmt::Display;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUcontext, CUresult, CUstreamCaptureMode};

use crate::fork::PerProcess;
use crate::{Error, ErrorKind, Result};

macro_rules! calls {
    ($($name:ident)*) => {
        pub(super) use cudarc::driver::sys::{$($name),*};
        const CALLS: &[&str] = &[$(stringify!($name)),*];
    };
}

calls! {
    cuInit cuDriverGetVersion cuGetErrorName cuGetErrorString cuThreadExchangeStreamCaptureMode
    cuDeviceGetCount cuDeviceGet cuDeviceGetAttribute cuDeviceGetUuid_v2 cuDeviceGetPCIBusId
    cuDevicePrimaryCtxRetain cuDevicePrimaryCtxGetState
    cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxEnablePeerAccess cuCtxGetStreamPriorityRange
    cuMemAlloc_v2 cuMemFree_v2 cuMemGetInfo_v2 cuMemHostAlloc cuMemFreeHost
    cuMemHostRegister_v2 cuMemHostUnregister cuPointerGetAttributes
    cuIpcGetMemHandle cuIpcOpenMemHandle_v2 cuIpcCloseMemHandle
    cuPointerSetAttribute cuMemGetHandleForAddressRange
    cuStreamCreateWithPriority cuStreamDestroy_v2 cuStreamQuery cuStreamWaitEvent cuStreamIsCapturing
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery
    cuMemcpyAsync cuMemsetD8Async cuModuleLoadData cuModuleGetFunction cuLaunchKernel
}

const OLDEST_VERSION: i32 = 12_000;
/// How long exit waits for calls that have begun. One can be waiting for a kernel that never ends.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

static IS_EXITING: AtomicBool = AtomicBool::new(false);

pub(super) fn is_exiting() -> bool {
    IS_EXITING.load(SeqCst)
}

fn calls_running() -> &'static AtomicUsize {
    static RUNNING: PerProcess<AtomicUsize> = PerProcess::new();
    RUNNING.get_or_init(AtomicUsize::default)
}

extern "C" fn at_exit() {
    IS_EXITING.store(true, SeqCst);
    let since = Instant::now();
    while calls_running().load(SeqCst) > 0 && since.elapsed() < EXIT_PATIENCE {
        std::thread::sleep(Duration::from_micros(100));
    }
}

pub(super) fn unusable(cause: impl Display) -> Error {
    Error::new(ErrorKind::Device, format_args!("cannot use cuda: {cause}"))
}

/// Whether something in this process has loaded the driver.
pub(super) fn is_loaded() -> bool {
    // SAFETY: this loads nothing. The reference that it may add is never given back.
    !unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
        .is_null()
}

/// Finds the library and each of our calls in it, without starting the driver.
pub(super) fn load() -> Result<()> {
    static LOADED: PerProcess<Result<()>> = PerProcess::new();
    let probe = || {
        // SAFETY: this is NVIDIA's library, whose initialisers do no harm.
        if !unsafe { sys::is_culib_present() } {
            return Err(unusable("there is no NVIDIA driver on this machine (libcuda.so.1)"));
        }
        // SAFETY: the library is present, and no symbol is used through this look-up.
        let is_missing = |name: &&&str| unsafe { sys::culib().get::<*const ()>(**name) }.is_err();
        let mut version = 0;
        // SAFETY: every call exists, and this one needs no initialisation.
        let is_old = |version: &mut i32| unsafe {
            cuDriverGetVersion(version) == CUresult::CUDA_SUCCESS && *version < OLDEST_VERSION
        };
        match CALLS.iter().find(is_missing) {
            Some(name) => Err(unusable(format_args!("the driver lacks {name}; it needs CUDA 12"))),
            None if is_old(&mut version) => Err(unusable("the driver is older than CUDA 12")),
            None => Ok(()),
        }
    };
    LOADED.get_or_init(probe).clone()
}

/// Starts the driver.
pub(super) fn start() -> Result<()> {
    static STARTED: PerProcess<Result<()>> = PerProcess::new();
    let start = || {
        load()?;
        // SAFETY: the call was probed.
        match unsafe { cuInit(0) } {
            CUresult::CUDA_ERROR_NOT_INITIALIZED => Err(unusable(
                "this process was forked from one that had started it; use the spawn method",
            )),
            code => check("start cuda", code),
        }?;
        // Handlers run last first, so ours runs before any that the driver has registered.
        // SAFETY: the handler is a plain function that lives as long as the process.
        unsafe { libc::atexit(at_exit) };
        Ok(())
    };
    STARTED.get_or_init(start).clone()
}

pub(super) fn check(action: impl Display, code: CUresult) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let text = |call: unsafe fn(CUresult, *mut *const std::ffi::c_char) -> CUresult| {
        let mut text = c"unknown".as_ptr();
        // SAFETY: the driver gives a static C string, or null for a code that it does not know.
        unsafe {
            call(code, &mut text);
            text.as_ref().map_or("unknown".into(), |_| CStr::from_ptr(text).to_string_lossy())
        }
    };
    let is_full = code == CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    Err(Error::new(
        if is_full { ErrorKind::Resource } else { ErrorKind::Device },
        format_args!("cannot {action}: {} ({})", text(cuGetErrorString), text(cuGetErrorName)),
    ))
}

/// While it lives, the calling thread may call the driver, in a context if one was given.
pub(super) struct Scope {
    outer_mode: CUstreamCaptureMode,
    has_context: bool,
    /// It is undone on the thread that made it.
    _not_send: std::marker::PhantomData<*const ()>,
}

impl Scope {
    /// The driver must have been loaded.
    pub(super) fn enter(context: Option<CUcontext>) -> Result<Self> {
        calls_running().fetch_add(1, SeqCst);
        if is_exiting() {
            calls_running().fetch_sub(1, SeqCst);
            return Err(unusable("the process is exiting"));
        }
        let mut scope = Self {
            outer_mode: CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
            has_context: false,
            _not_send: std::marker::PhantomData,
        };
        // SAFETY: this swaps a setting of the calling thread, and drop swaps it back.
        unsafe { cuThreadExchangeStreamCaptureMode(&mut scope.outer_mode) };
        if let Some(context) = context {
            // SAFETY: contexts are retained for the life of the process.
            check("enter the GPU's context", unsafe { cuCtxPushCurrent_v2(context) })?;
            scope.has_context = true;
        }
        Ok(scope)
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        // SAFETY: these undo what `enter` did on this thread.
        unsafe {
            if self.has_context {
                cuCtxPopCurrent_v2(&mut ptr::null_mut());
            }
            cuThreadExchangeStreamCaptureMode(&mut self.outer_mode);
        }
        calls_running().fetch_sub(1, SeqCst);
    }
}
