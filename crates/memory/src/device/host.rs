//! The host as a device. Its queue runs each piece of work in the call that gives it.

#![allow(unsafe_code)]

use std::sync::Arc;

use super::backend::{Allocation, Backend, Held, Kernel, Mark, Queue};
use super::{DmaBuf, Lane, Ticket};
use crate::kernel::{self, Ahead};
use crate::{Error, Memory, Result, Stores, system};

pub(super) struct Host;

fn not_a_device<T>() -> Result<T> {
    Err(Error::invalid("this needs a device other than the cpu"))
}

impl Backend for Host {
    fn allocate(&self, _: usize) -> Result<Held> {
        not_a_device()
    }

    fn free_bytes(&self) -> Result<u64> {
        Ok(system::available_bytes())
    }

    fn allocate_host(&self, _: usize) -> Result<Held> {
        not_a_device()
    }

    unsafe fn pin(&self, _: usize, _: usize) -> Result<Held> {
        not_a_device()
    }

    fn reach(&self, memory: &Memory) -> Option<usize> {
        memory.device().is_host().then(|| memory.as_ptr() as usize)
    }

    fn new_queue(&self) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(Self))
    }

    fn lane(&self, _: Lane) -> Result<Arc<dyn Queue>> {
        Self.new_queue()
    }

    unsafe fn borrow_queue(&self, _: usize) -> Result<Arc<dyn Queue>> {
        Self.new_queue()
    }

    fn processors(&self) -> u32 {
        1
    }

    fn allocation(&self, _: &Memory) -> Result<Allocation> {
        not_a_device()
    }

    fn export(&self, _: &Allocation) -> Result<Ticket> {
        not_a_device()
    }

    fn open_to_nic(&self, _: &Memory) -> Result<Option<DmaBuf>> {
        Ok(None)
    }

    fn import(&self, _: &Ticket) -> Result<Held> {
        not_a_device()
    }
}

impl Queue for Host {
    unsafe fn copy(&self, to: usize, from: usize, len_bytes: usize) -> Result<()> {
        let stores = Stores::for_transfer(len_bytes as u64);
        // SAFETY: the caller's promise.
        unsafe { kernel::copy(to as _, from as _, len_bytes, Ahead { address: from }, stores) };
        kernel::finish(stores);
        Ok(())
    }

    unsafe fn fill(&self, to: usize, byte: u8, len_bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { (to as *mut u8).write_bytes(byte, len_bytes) };
        Ok(())
    }

    unsafe fn launch(&self, kernel: &'static Kernel, _: u32, arguments: &[u64]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { (kernel.on_host)(arguments) };
        Ok(())
    }

    fn record(&self) -> Result<Option<Box<dyn Mark>>> {
        Ok(None)
    }

    fn wait(&self, _: &dyn Mark) -> Result<bool> {
        Ok(false)
    }

    fn is_idle(&self) -> Result<bool> {
        Ok(true)
    }

    fn raw(&self) -> usize {
        0
    }
}
