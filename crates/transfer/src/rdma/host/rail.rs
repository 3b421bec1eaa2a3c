//! An owner's end of a rail, and the windows or registrations that open tensors to it.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tensorweir_memory::ledger::{self, Claim, Resource};
use tensorweir_memory::settings::MEMORY_WINDOWS;
use tensorweir_memory::{Lock, Memory, Result};
use tensorweir_verbs::{Rights, Window};

use crate::rdma::nic::Nic;
use crate::rdma::pair::{End, Pair};
use crate::rdma::poller::Ids;
use crate::rdma::registration::{Keys, Registrations};
use crate::rdma::sender::CHAIN;
use crate::rdma::wire::Key;

/// Binding takes microseconds.
const BIND_PATIENCE: Duration = Duration::from_secs(5);

/// What lets one rail reach some tensors, until it is dropped.
pub(super) struct Opening {
    pub(super) keys: Vec<Key>,
    _windows: Vec<Window>,
    _rest: (Arc<Keys>, Option<Claim>),
}

pub(super) struct Rail {
    pub(super) nic: Arc<Nic>,
    pub(super) end: End,
    next_tag: AtomicU8,
    pub(super) mailbox: Lock<Option<(Opening, Memory)>>,
}

impl Rail {
    pub(super) fn new(nic: Arc<Nic>, end: End) -> Self {
        Self { nic, end, next_tag: AtomicU8::new(0), mailbox: Lock::default() }
    }

    /// The kernel pins the pages under a window for writing, and allows none on a dma-buf.
    pub(super) fn uses_windows(&self, local: &Registrations, memories: &[Memory]) -> bool {
        let is_wanted = MEMORY_WINDOWS.get().is_ok_and(|is_on| is_on != 0);
        let can_have_one = |memory: &Memory| {
            memory.is_writable()
                && memory.device().is_host()
                && memory.len_bytes() <= Window::MAX_BYTES
        };
        is_wanted
            && self.nic.device.limits().has_windows
            && !local.shun_windows.load(Relaxed)
            && memories.iter().all(can_have_one)
    }

    /// Opens tensors to this rail, with windows on the first registrations or else by the second.
    pub(super) fn open(
        &self,
        [local, remote]: [&Registrations; 2],
        first: usize,
        memories: &[Memory],
        is_writable: bool,
    ) -> Result<Opening> {
        let uses_windows = self.uses_windows(local, memories);
        let registered =
            if uses_windows { local } else { remote }.register(&self.nic, first, memories)?;
        let (mut keys, mut windows, mut claim) = (registered.local.clone(), Vec::new(), None);
        let tensors = keys.iter_mut().zip(memories).zip(&registered.regions);
        let tensors: Vec<_> =
            tensors.filter_map(|((key, it), region)| Some((key, it, region.as_ref()?))).collect();
        if !uses_windows {
            tensors.into_iter().for_each(|(key, _, region)| key.key = region.remote_key());
        } else if let Some(Pair(pair)) = self.end.sender.queue() {
            let count = tensors.len() as u64;
            claim = Some(ledger::claim(
                Resource::MemoryRegions,
                &self.nic.name,
                local.holder(),
                count,
            )?);
            let rights = if is_writable { Rights::RemoteWrite } else { Rights::RemoteRead };
            let tag = self.next_tag.fetch_add(1, Relaxed);
            for (key, memory, region) in tensors {
                let addresses = key.address..key.address + memory.len_bytes() as u64;
                let window =
                    Window::new(&pair, region, addresses, rights, tag).map_err(|cause| {
                        self.nic.explain("make a window", Resource::MemoryRegions, &cause)
                    })?;
                key.key = window.key();
                windows.push(window);
            }
            windows.chunks(CHAIN).for_each(|windows| self.bind(windows));
            local
                .shun_windows
                .fetch_or(self.end.sender.failure().is_some_and(|it| it.is_rejection), Relaxed);
        }
        Ok(Opening { keys, _windows: windows, _rest: (registered, claim) })
    }

    /// Returns when the windows are open, or the rail has failed.
    fn bind(&self, windows: &[Window]) {
        let (sender, (done, is_done), since) =
            (&self.end.sender, mpsc::sync_channel(1), Instant::now());
        let post = |Pair(pair): &Pair, ids: Ids| pair.bind(windows, |it| ids.at(it));
        sender.errand(windows.len(), post, move || _ = done.send(()));
        while is_done.recv_timeout(Duration::from_millis(1)).is_err() && sender.failure().is_none()
        {
            if since.elapsed() > BIND_PATIENCE {
                sender.fail("a window was never bound");
            }
        }
    }
}
