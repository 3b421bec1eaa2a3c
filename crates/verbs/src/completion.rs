//! Completion queues, and the channel on which a thread sleeps until one has an entry.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{fmt, io, ptr};

use crate::Device;
use crate::library::{Raw, check, loaded, never_block, text};
use crate::sys::*;

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault(u32);

impl Fault {
    /// The queue pair had failed before this request's turn.
    pub const FLUSHED: Self = Self(IBV_WC_WR_FLUSH_ERR);
    /// The other end refused the key, the range or the rights.
    pub const REFUSED: Self = Self(IBV_WC_REM_ACCESS_ERR);
    /// The other end did not answer.
    pub const UNANSWERED: Self = Self(IBV_WC_RETRY_EXC_ERR);
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match crate::library::load() {
            // SAFETY: the call gives a static C string for any number.
            Ok(library) => f.write_str(&unsafe { text((library.ibv_wc_status_str)(self.0)) }),
            Err(_) => write!(f, "status {}", self.0),
        }
    }
}

/// The end of a request, and of those posted before it on its queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    /// What the request was posted with.
    pub id: u64,
    /// `None` if it succeeded.
    pub fault: Option<Fault>,
}

/// A descriptor that becomes readable when an armed queue gets an entry.
pub struct Channel {
    raw: Raw<ibv_comp_channel>,
    device: Arc<Device>,
}

impl Channel {
    /// A channel for queues of this device.
    pub fn new(device: &Arc<Device>) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = Raw::new(unsafe { (loaded().ibv_create_comp_channel)(device.context()) })?;
        let channel = Arc::new(Self { raw, device: device.clone() });
        never_block(std::os::fd::AsRawFd::as_raw_fd(&channel.as_fd())).map(|()| channel)
    }

    /// Takes every event, so that it is not readable any more. Fails once the device has been removed.
    pub fn clear(&self) -> io::Result<()> {
        let (library, mut queue, mut id) = (loaded(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and a queue is not destroyed before its event is acknowledged.
        unsafe {
            while (library.ibv_get_cq_event)(self.raw.get(), &mut queue, &mut id) == 0 {
                (library.ibv_ack_cq_events)(queue, 1);
            }
        }
        let cause = io::Error::last_os_error();
        if cause.raw_os_error() == Some(libc::EIO) { Err(cause) } else { Ok(()) }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its queues hold it, and so have been destroyed.
        unsafe { (loaded().ibv_destroy_comp_channel)(self.raw.get()) };
    }
}

/// Where queue pairs report the ends of their requests.
pub struct CompletionQueue {
    pub(crate) raw: Raw<ibv_cq>,
    channel: Arc<Channel>,
}

impl CompletionQueue {
    /// A queue with room for at least this many entries. Events name it by `id`.
    pub fn new(channel: &Arc<Channel>, entries: u32, id: u64) -> io::Result<Arc<Self>> {
        let context = channel.device.context();
        // SAFETY: the context and the channel are live, and the id is never used as a pointer.
        let raw = Raw::new(unsafe {
            let vector = id % (*context).num_comp_vectors.max(1) as u64;
            let (id, channel) = (id as *mut _, channel.raw.get());
            (loaded().ibv_create_cq)(context, entries as i32, id, channel, vector as i32)
        })?;
        Ok(Arc::new(Self { raw, channel: channel.clone() }))
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        &self.channel.device
    }

    /// Takes up to `N` entries, and says how many.
    pub fn poll<const N: usize>(&self, into: &mut [Completion; N]) -> io::Result<usize> {
        let poll = self.device().calls().poll_cq.expect("every provider has it");
        let mut entries = [const { MaybeUninit::<ibv_wc>::uninit() }; N];
        // SAFETY: the queue is live, and there is room for `N`.
        let count = unsafe { poll(self.raw.get(), N as i32, entries.as_mut_ptr().cast()) };
        let count = usize::try_from(count).map_err(|_| io::Error::other("it cannot be polled"))?;
        for (completion, entry) in into.iter_mut().zip(&entries[..count]) {
            // SAFETY: these two fields are set in every entry, failed ones too.
            let (id, status) = unsafe { ((*entry.as_ptr()).wr_id, (*entry.as_ptr()).status) };
            *completion =
                Completion { id, fault: (status != IBV_WC_SUCCESS).then_some(Fault(status)) };
        }
        Ok(count)
    }

    /// Has the next entry that arrives make the channel readable.
    pub fn arm(&self) -> io::Result<()> {
        let arm = self.device().calls().req_notify_cq.expect("every provider has it");
        // SAFETY: the queue is live.
        check(unsafe { arm(self.raw.get(), 0) })
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold it, and so have been destroyed.
        unsafe { (loaded().ibv_destroy_cq)(self.raw.get()) };
    }
}
