//! What a forked child inherits.
//!
//! A child has none of our threads, and any of our locks may have been held at the fork. So it
//! abandons everything: each [`PerProcess`] starts afresh, and an object whose epoch is not
//! current takes no lock and frees nothing. Before `fork` returns in the child, slabs are remapped
//! as private, so that its writes stay its own, and our descriptors are closed, so that peers still
//! see the parent die.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use crate::Lock;

/// A slab's mapping.
struct Mapped {
    addresses: Range<usize>,
    on_reserved_pages: bool,
}

/// Our descriptors, each with its mapping if it is a slab.
type Registry = BTreeMap<RawFd, Option<Mapped>>;

/// A private view of reserved huge pages needs a free one for each that is written, and the kernel
/// kills a child that finds none. So such slabs are copied instead, as far as a fork can afford.
const MAX_COPIED_BYTES: usize = 256 << 20;

static REGISTRY: Lock<Registry> = Lock::new(BTreeMap::new());
static EPOCH: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static HELD_ACROSS_FORK: Cell<Option<MutexGuard<'static, Registry>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    HELD_ACROSS_FORK.set(Some(REGISTRY.lock()));
}

extern "C" fn in_parent() {
    HELD_ACROSS_FORK.take();
}

extern "C" fn in_child() {
    EPOCH.fetch_add(1, Relaxed);
    let Some(mut registry) = HELD_ACROSS_FORK.take() else { return };
    let mut copy_budget = MAX_COPIED_BYTES;
    for (&fd, mapped) in registry.iter() {
        if let Some(Mapped { addresses, on_reserved_pages }) = mapped {
            let copies = *on_reserved_pages && addresses.len() <= copy_budget;
            copy_budget -= if copies { addresses.len() } else { 0 };
            // SAFETY: the addresses are our shared mapping of this file, and no other thread exists.
            unsafe { make_private(fd, addresses, copies) };
        }
        // SAFETY: the descriptor is ours, and its `Descriptor` is now stale, so it is closed once.
        unsafe { libc::close(fd) };
    }
    std::mem::forget(std::mem::take(&mut *registry));
}

/// Leaves the same bytes at the same addresses, as private memory.
///
/// # Safety
/// `fd` must be mapped at `addresses`, and no other thread may be using them.
unsafe fn make_private(fd: RawFd, addresses: &Range<usize>, copies: bool) {
    let (start, len) = (addresses.start as *mut libc::c_void, addresses.len());
    let (access, private) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE);
    // SAFETY: the copy is fresh memory of the same length, and only `addresses` are replaced.
    unsafe {
        if copies {
            let copy =
                libc::mmap(std::ptr::null_mut(), len, access, private | libc::MAP_ANONYMOUS, -1, 0);
            if copy != libc::MAP_FAILED {
                copy.cast::<u8>().copy_from_nonoverlapping(start.cast(), len);
                let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
                if libc::mremap(copy, len, len, flags, start) == start {
                    return;
                }
            }
        }
        libc::mmap(start, len, access, private | libc::MAP_FIXED | libc::MAP_NORESERVE, fd, 0);
    }
}

/// Which process, in a line of forks, made an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Epoch(u32);

impl Epoch {
    /// This process's epoch. Forks are noticed from the first call on.
    pub(crate) fn current() -> Self {
        static HANDLERS: std::sync::Once = std::sync::Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers are plain functions that live as long as the process.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(EPOCH.load(Relaxed))
    }

    /// False in a child of the process that took this epoch.
    pub(crate) fn is_current(self) -> bool {
        self.0 == EPOCH.load(Relaxed)
    }
}

/// Something that is done once in each process, a forked child included.
#[derive(Debug, Default)]
pub struct Once(AtomicU32);

impl Once {
    /// Not yet done.
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    /// True for the first caller.
    pub fn is_first(&self) -> bool {
        let now = Epoch::current().0 + 1;
        self.0.swap(now, Relaxed) != now
    }
}

/// A value that a forked child can tell is not its own, and never drops.
#[derive(Debug)]
pub struct ForkGuard<T> {
    value: ManuallyDrop<T>,
    epoch: Epoch,
}

impl<T> ForkGuard<T> {
    /// Ties the value to this process.
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), epoch: Epoch::current() }
    }

    /// The value, unless this is a forked child.
    pub fn get(&self) -> Option<&T> {
        self.epoch.is_current().then_some(&self.value)
    }
}

impl<T> Drop for ForkGuard<T> {
    fn drop(&mut self) {
        if self.epoch.is_current() {
            // SAFETY: this is the only place that drops the value.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

/// A global that is made on first use, and again on first use in a forked child.
pub struct PerProcess<T: 'static>(AtomicPtr<(Epoch, T)>, PhantomData<T>);

impl<T: Send + Sync> PerProcess<T> {
    /// Not yet made.
    #[expect(clippy::new_without_default, reason = "only ever a static")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    /// This process's value. Threads that race may each run `make`; all get the same result.
    pub fn get_or_init(&self, make: impl Fn() -> T) -> &'static T {
        loop {
            let seen = self.0.load(Acquire);
            // SAFETY: a published pointer came from `Box::into_raw` and is never freed.
            if let Some((epoch, value)) = unsafe { seen.as_ref() }
                && epoch.is_current()
            {
                return value;
            }
            let made = Box::into_raw(Box::new((Epoch::current(), make())));
            if self.0.compare_exchange(seen, made, AcqRel, Acquire).is_err() {
                // SAFETY: `made` was never published.
                drop(unsafe { Box::from_raw(made) });
            }
        }
    }
}

/// A socket or file that is closed in a forked child.
#[derive(Debug)]
pub struct Descriptor<T: AsFd> {
    inner: ManuallyDrop<T>,
    epoch: Epoch,
}

impl<T: AsFd> Descriptor<T> {
    /// Runs `open`, which must not block, while no fork can start.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let epoch = Epoch::current();
        let mut registry = REGISTRY.lock();
        let inner = open()?;
        registry.insert(inner.as_fd().as_raw_fd(), None);
        Ok(Self { inner: ManuallyDrop::new(inner), epoch })
    }

    /// Has a forked child remap these addresses as a private view of this file.
    ///
    /// # Safety
    /// The file must be mapped there from its start, for as long as this descriptor lives.
    pub(crate) unsafe fn remap_in_child(&self, addresses: Range<usize>, on_reserved_pages: bool) {
        let mapped = Mapped { addresses, on_reserved_pages };
        REGISTRY.lock().insert(self.as_fd().as_raw_fd(), Some(mapped));
    }
}

impl<T: AsFd> Deref for Descriptor<T> {
    type Target = T;

    fn deref(&self) -> &T {
        assert!(self.epoch.is_current(), "a descriptor was used after fork");
        &self.inner
    }
}

impl<T: AsFd> AsFd for Descriptor<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        (**self).as_fd()
    }
}

impl<T: AsFd> Drop for Descriptor<T> {
    fn drop(&mut self) {
        if self.epoch.is_current() {
            let mut registry = REGISTRY.lock();
            registry.remove(&self.as_fd().as_raw_fd());
            // SAFETY: this is the only place that drops the value.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}
