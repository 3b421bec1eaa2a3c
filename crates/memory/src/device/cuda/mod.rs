//! NVIDIA GPUs, through the driver alone and in the primary context, which torch uses too.

#![allow(unsafe_code)]

mod driver;
mod memory;
mod queue;

use std::collections::HashMap;
use std::ptr;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute, CUresult, CUuuid};
use driver::{
    Scope, check, cuCtxEnablePeerAccess, cuDeviceGet, cuDeviceGetAttribute, cuDeviceGetCount,
    cuDeviceGetPCIBusId, cuDeviceGetUuid_v2, cuDevicePrimaryCtxGetState, cuDevicePrimaryCtxRetain,
    unusable,
};

use super::backend::Queue;
use super::{Lane, watcher};
use crate::fork::{Epoch, PerProcess};
use crate::{Error, ErrorKind, Locality, Lock, Result};

const MAX_GPUS: usize = 128;

/// One GPU. It lives, and keeps its context, as long as the process.
pub(super) struct Gpu {
    ordinal: u32,
    /// A `CUcontext`.
    context: usize,
    identity: [u8; 16],
    processors: u32,
    locality: Locality,
    epoch: Epoch,
    lanes: [OnceLock<Arc<dyn Queue>>; Lane::ALL.len()],
    kernels: queue::Loaded,
    /// Whether its kernels reach each other GPU that has been asked about.
    peers: Lock<HashMap<u32, bool>>,
}

fn count() -> Result<u32> {
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    check("count GPUs", unsafe { cuDeviceGetCount(&mut count) })?;
    Ok(count as u32)
}

/// How many GPUs this process sees. This starts the driver.
pub(super) fn visible() -> Result<u32> {
    driver::start()?;
    let _scope = Scope::enter(None)?;
    Ok(count()?.min(MAX_GPUS as u32))
}

fn identify(ordinal: u32) -> Result<(CUdevice, [u8; 16])> {
    let (mut device, mut uuid) = (0, CUuuid { bytes: [0; 16] });
    // SAFETY: the pointers are to locals.
    unsafe {
        check("find a GPU", cuDeviceGet(&mut device, ordinal as i32))?;
        check("identify a GPU", cuDeviceGetUuid_v2(&mut uuid, device))?;
    }
    Ok((device, uuid.bytes.map(|byte| byte.to_ne_bytes()[0])))
}

fn locate(device: CUdevice) -> Option<Locality> {
    let mut name = [0u8; 32];
    // SAFETY: the buffer has the length that is given.
    check("locate a GPU", unsafe { cuDeviceGetPCIBusId(name.as_mut_ptr().cast(), 32, device) })
        .ok()?;
    let name = std::ffi::CStr::from_bytes_until_nul(&name).ok()?.to_str().ok()?.to_lowercase();
    Some(Locality::of_device(&std::path::Path::new("/sys/bus/pci/devices").join(name)))
}

/// The GPU with this identity, if something in this process has made its context.
pub(super) fn in_use(identity: [u8; 16]) -> Option<u32> {
    driver::is_loaded().then(driver::load)?.ok()?;
    let _scope = Scope::enter(None).ok()?;
    (0..count().ok()?).find(|&ordinal| {
        identify(ordinal).is_ok_and(|(device, its)| {
            let (mut flags, mut is_active) = (0, 0);
            // SAFETY: the pointers are to locals.
            unsafe { cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active) };
            its == identity && is_active != 0
        })
    })
}

impl Gpu {
    pub(super) fn get(ordinal: u32) -> Result<&'static Self> {
        static GPUS: PerProcess<Vec<OnceLock<Box<Gpu>>>> = PerProcess::new();
        let gpus = GPUS.get_or_init(|| (0..MAX_GPUS).map(|_| OnceLock::new()).collect());
        if let Some(gpu) = gpus.get(ordinal as usize).and_then(OnceLock::get) {
            return Ok(gpu);
        }
        let made = Self::new(ordinal)?;
        Ok(gpus[ordinal as usize].get_or_init(|| Box::new(made)))
    }

    fn new(ordinal: u32) -> Result<Self> {
        let (count, _scope) = (visible()?, Scope::enter(None)?);
        if ordinal >= count {
            return Err(Error::new(
                ErrorKind::Device,
                format_args!("there is no cuda:{ordinal}: this process sees {count} GPU(s)"),
            ));
        }
        watcher::start()?;
        let (device, identity) = identify(ordinal)?;
        let (mut context, mut processors) = (ptr::null_mut(), 0);
        let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        let action = format_args!("start cuda:{ordinal}");
        // SAFETY: the pointers are to locals.
        unsafe {
            check(action, cuDeviceGetAttribute(&mut processors, attribute, device))?;
            check(action, cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Self {
            ordinal,
            context: context as usize,
            identity,
            processors: processors as u32,
            locality: locate(device).unwrap_or_default(),
            epoch: Epoch::current(),
            lanes: Default::default(),
            kernels: queue::Loaded::default(),
            peers: Lock::default(),
        })
    }

    fn enter(&self) -> Result<Scope> {
        if !self.epoch.is_current() {
            return Err(unusable("this belongs to the process that called fork"));
        }
        Scope::enter(Some(self.context as CUcontext))
    }

    /// Makes one call of the driver in this GPU's context.
    fn call(&self, action: impl std::fmt::Display, call: impl FnOnce() -> CUresult) -> Result<()> {
        let _scope = self.enter()?;
        check(format_args!("{action} on cuda:{}", self.ordinal), call())
    }

    /// Lets this GPU's kernels reach another's memory, if the hardware can.
    fn enable_peer(&self, ordinal: u32) -> bool {
        *self.peers.lock().entry(ordinal).or_insert_with(|| {
            let (Ok(peer), Ok(_scope)) = (Self::get(ordinal), self.enter()) else { return false };
            // SAFETY: contexts are retained for the life of the process.
            let code = unsafe { cuCtxEnablePeerAccess(peer.context as CUcontext, 0) };
            matches!(
                code,
                CUresult::CUDA_SUCCESS | CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
            )
        })
    }
}
