//! A GPU as a backend: allocating, pinning and sharing memory.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUipcMemHandle, CUmemorytype, CUpointer_attribute, CUresult};

use super::Gpu;
use super::driver::{
    cuIpcCloseMemHandle, cuIpcGetMemHandle, cuIpcOpenMemHandle_v2, cuMemAlloc_v2, cuMemFree_v2,
    cuMemFreeHost, cuMemGetHandleForAddressRange, cuMemGetInfo_v2, cuMemHostAlloc,
    cuMemHostRegister_v2, cuMemHostUnregister, cuPointerGetAttributes, cuPointerSetAttribute,
};
use super::queue::CudaQueue;
use crate::device::backend::{Allocation, Backend, Held, Kernel, Queue};
use crate::device::{Device, DmaBuf, Lane, Ticket};
use crate::{Bytes, Error, ErrorKind, Locality, Memory, Result};

/// Undoes a call of the driver when it is dropped.
pub(super) struct Undo {
    pub(super) gpu: &'static Gpu,
    pub(super) what: usize,
    pub(super) call: fn(usize) -> CUresult,
}

impl Drop for Undo {
    fn drop(&mut self) {
        // It fails only if the device has, or the process is exiting; the driver then frees all.
        let _ = self.gpu.call("release", || (self.call)(self.what));
    }
}

/// An undoing that waits for every kernel of the process.
struct Release(Undo);

impl Drop for Release {
    fn drop(&mut self) {
        if crate::workers::is_runtime_thread() {
            self.0.gpu.let_program_catch_up();
        }
    }
}

/// What the driver knows of an address. All zeros if nothing.
#[derive(Default)]
struct Attributes {
    memory_type: u32,
    device_address: u64,
    range_address: u64,
    range_bytes: usize,
    id: u64,
    is_shareable: u32,
}

impl Gpu {
    fn held(&'static self, address: usize, call: fn(usize) -> CUresult) -> Held {
        Held { address, _release: Box::new(Release(Undo { gpu: self, what: address, call })) }
    }

    fn attributes(&self, address: usize) -> Result<Attributes> {
        use CUpointer_attribute::*;
        let mut found = Attributes::default();
        let mut names = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        ];
        let mut places: [*mut c_void; 6] = [
            (&raw mut found.memory_type).cast(),
            (&raw mut found.device_address).cast(),
            (&raw mut found.range_address).cast(),
            (&raw mut found.range_bytes).cast(),
            (&raw mut found.id).cast(),
            (&raw mut found.is_shareable).cast(),
        ];
        // SAFETY: each place has the type of its attribute.
        self.call("look up an address", || unsafe {
            cuPointerGetAttributes(6, names.as_mut_ptr(), places.as_mut_ptr(), address as u64)
        })?;
        Ok(found)
    }

    /// A driver's bare "out of memory", with the figures.
    fn explain(&self, cause: Error) -> Error {
        match (cause.kind(), self.free_bytes()) {
            (ErrorKind::Resource, Ok(free)) => Error::new(
                ErrorKind::Resource,
                format_args!(
                    "{cause}; {} of device_bytes is free\n  free some device tensors, or have torch \
                     give back its cache with torch.cuda.empty_cache()",
                    Bytes(free)
                ),
            ),
            _ => cause,
        }
    }
}

impl Backend for Gpu {
    fn allocate(&'static self, len_bytes: usize) -> Result<Held> {
        let (mut address, size) = (0, Bytes(len_bytes as u64));
        // SAFETY: the pointer is to a local.
        let allocate = || unsafe { cuMemAlloc_v2(&mut address, len_bytes) };
        self.call(format_args!("allocate {size}"), allocate)
            .map_err(|cause| self.explain(cause))?;
        // SAFETY: it is freed once, by its only owner.
        Ok(self.held(address as usize, |address| unsafe { cuMemFree_v2(address as u64) }))
    }

    fn free_bytes(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        self.call("ask for the free memory", || unsafe { cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok(free as u64)
    }

    fn allocate_host(&'static self, len_bytes: usize) -> Result<Held> {
        let (mut address, size) = (ptr::null_mut(), Bytes(len_bytes as u64));
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the pointer is to a local.
        let allocate = || unsafe { cuMemHostAlloc(&mut address, len_bytes, flags) };
        self.call(format_args!("allocate {size} of pinned host memory"), allocate)?;
        // SAFETY: it is freed once, by its only owner.
        Ok(self.held(address as usize, |address| unsafe { cuMemFreeHost(address as _) }))
    }

    unsafe fn pin(&'static self, address: usize, len_bytes: usize) -> Result<Held> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller's promise.
        self.call("pin memory", || unsafe {
            cuMemHostRegister_v2(address as _, len_bytes, flags)
        })?;
        // SAFETY: it is unpinned once, by its only owner.
        Ok(self.held(address, |address| unsafe { cuMemHostUnregister(address as _) }))
    }

    fn reach(&self, memory: &Memory) -> Option<usize> {
        let address = memory.as_ptr() as usize;
        match memory.device() {
            Device::Cuda(ordinal) if ordinal == self.ordinal => Some(address),
            Device::Cuda(ordinal) => {
                // Memory that its owner maps page by page is not opened to a peer by this.
                let is_open = self.enable_peer(ordinal);
                (is_open && self.attributes(address).ok()?.is_shareable != 0).then_some(address)
            }
            Device::Cpu => {
                let found = self.attributes(address).ok()?;
                let is_pinned = found.memory_type == CUmemorytype::CU_MEMORYTYPE_HOST as u32;
                let last = address + memory.len_bytes().saturating_sub(1);
                let is_whole = || self.attributes(last).is_ok_and(|its| its.id == found.id);
                (is_pinned && found.device_address != 0 && is_whole())
                    .then_some(found.device_address as usize)
            }
            #[cfg(feature = "simulated")]
            Device::Simulated(_) => None,
        }
    }

    fn holds(&self, address: usize) -> bool {
        let (mut ordinal, mut name) =
            (u32::MAX, CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
        let mut place = (&raw mut ordinal).cast();
        // SAFETY: the place has the size of its attribute.
        let ask = || unsafe { cuPointerGetAttributes(1, &mut name, &mut place, address as u64) };
        let elsewhere = [0, CUmemorytype::CU_MEMORYTYPE_HOST as u32];
        self.call("look up an address", ask).is_ok()
            && ordinal == self.ordinal
            && self.attributes(address).is_ok_and(|found| !elsewhere.contains(&found.memory_type))
    }

    fn new_queue(&'static self) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(CudaQueue::new(self, false)?))
    }

    fn lane(&'static self, lane: Lane) -> Result<Arc<dyn Queue>> {
        let slot = &self.lanes[lane as usize];
        if let Some(queue) = slot.get() {
            return Ok(queue.clone());
        }
        let made = CudaQueue::new(self, true)?;
        Ok(slot.get_or_init(|| Arc::new(made)).clone())
    }

    unsafe fn borrow_queue(&'static self, raw: usize) -> Result<Arc<dyn Queue>> {
        // SAFETY: the caller's promise.
        Ok(Arc::new(unsafe { CudaQueue::borrow(self, raw) }?))
    }

    fn processors(&self) -> u32 {
        self.processors
    }

    fn allocation(&self, memory: &Memory) -> Result<Allocation> {
        let found = self.attributes(memory.as_ptr() as usize)?;
        let (address, len_bytes) = (found.range_address as usize, found.range_bytes);
        let is_inside = memory.as_ptr() as usize + memory.len_bytes() <= address + len_bytes;
        if found.is_shareable == 0 || !is_inside {
            return Err(Error::new(
                ErrorKind::Device,
                "its allocator's memory cannot be shared through CUDA IPC (as with torch's \
                 expandable_segments or cudaMallocAsync)",
            ));
        }
        Ok(Allocation { id: found.id, address, len_bytes })
    }

    fn export(&self, allocation: &Allocation) -> Result<Ticket> {
        let (mut handle, address) = (CUipcMemHandle { reserved: [0; 64] }, allocation.address);
        // SAFETY: the pointer is to a local.
        self.call("share memory", || unsafe { cuIpcGetMemHandle(&mut handle, address as u64) })?;
        let handle = handle.reserved.map(|byte| byte.to_ne_bytes()[0]).to_vec();
        Ok(Ticket { device: self.identity, len_bytes: allocation.len_bytes, handle })
    }

    fn open_to_nic(&self, memory: &Memory) -> Result<Option<DmaBuf>> {
        let (address, page) = (memory.as_ptr() as u64, crate::pages::base_bytes() as u64);
        let (on, attribute) = (1u32, CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
        // Has the driver finish a synchronous copy before it returns, since a NIC does not wait for
        // one. Memory that is mapped page by page refuses.
        // SAFETY: the value has the attribute's type.
        let set = || unsafe { cuPointerSetAttribute((&raw const on).cast(), attribute, address) };
        let _ = self.call("open memory to a NIC", set);
        let start = address / page * page;
        let len = ((address + memory.len_bytes() as u64).next_multiple_of(page) - start) as usize;
        let (mut fd, kind) = (-1, sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
        // SAFETY: this kind of handle is an int.
        let make =
            || unsafe { cuMemGetHandleForAddressRange((&raw mut fd).cast(), start, len, kind, 0) };
        if self.call("make a dma-buf", make).is_err() {
            return Ok(None);
        }
        // SAFETY: the descriptor is new, and ours.
        let file = unsafe { OwnedFd::from_raw_fd(fd) };
        Ok(Some(DmaBuf { file, offset: address - start }))
    }

    fn has_loaded(&self, kernel: &'static Kernel, load: bool) -> Result<bool> {
        if load { self.function(kernel).map(|_| true) } else { Ok(self.is_loaded(kernel)) }
    }

    fn locality(&self) -> Locality {
        self.locality.clone()
    }

    fn import(&'static self, ticket: &Ticket) -> Result<Held> {
        let wrong = || Error::new(ErrorKind::Device, "the peer's memory is not as it describes it");
        let bytes: [u8; 64] = ticket.handle[..].try_into().map_err(|_| wrong())?;
        let handle = CUipcMemHandle { reserved: bytes.map(|byte| byte as _) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut address = 0;
        // SAFETY: the pointer is to a local, and the driver checks the handle.
        let open = || unsafe { cuIpcOpenMemHandle_v2(&mut address, handle, flags) };
        self.call("map a peer's memory", open)?;
        // SAFETY: the driver counts openings, and this one is closed once, by its only owner.
        let held = self.held(address as usize, |at| unsafe { cuIpcCloseMemHandle(at as u64) });
        let found = self.attributes(held.address)?;
        let end = found.range_address as usize + found.range_bytes;
        (ticket.len_bytes <= end.saturating_sub(held.address)).then_some(held).ok_or_else(wrong)
    }
}
