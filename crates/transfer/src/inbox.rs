//! What peers have told an engine, until its user asks: notifications, and that they are gone.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tensorweir_memory::wait::{Deadline, GaveUp, Signal};
use tensorweir_memory::{Error, Lock, Result};

use crate::Peer;
use crate::engine::closed;
use crate::limits::{MAX_LOST_PEERS, MAX_QUEUED_NOTIFICATION_BYTES, MAX_QUEUED_NOTIFICATIONS};

/// Futures that were dropped leave their wakers behind; at this many, all are woken and forgotten.
const MAX_WAKERS: usize = 4096;

/// A message from a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notification {
    /// Who sent it, and can be answered with [`Engine::notify`](crate::Engine::notify).
    pub peer: Peer,
    /// What it sent.
    pub payload: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Queues {
    channels: HashMap<u64, Vec<Notification>>,
    /// Notifications on all channels, and their bytes.
    count: usize,
    len_bytes: usize,
    lost: VecDeque<Peer>,
    wakers: Vec<Waker>,
    closed: bool,
}

impl Queues {
    pub(crate) fn take_notifications(&mut self, channel: u64) -> Vec<Notification> {
        let taken = self.channels.remove(&channel).unwrap_or_default();
        self.count -= taken.len();
        self.len_bytes -= taken.iter().map(|note| note.payload.len()).sum::<usize>();
        taken
    }

    pub(crate) fn take_lost(&mut self) -> Vec<Peer> {
        std::mem::take(&mut self.lost).into()
    }
}

#[derive(Default)]
pub(crate) struct Inbox {
    queues: Lock<Queues>,
    changes: AtomicU64,
    signal: Signal,
}

impl Inbox {
    /// Queues a notification if there is room. Nobody is woken before [`wake`](Self::wake).
    pub(crate) fn push(&self, channel: u64, notification: Notification) -> bool {
        let mut queues = self.queues.lock();
        let len_bytes = queues.len_bytes + notification.payload.len();
        let fits =
            queues.count < MAX_QUEUED_NOTIFICATIONS && len_bytes <= MAX_QUEUED_NOTIFICATION_BYTES;
        if fits {
            (queues.count, queues.len_bytes) = (queues.count + 1, len_bytes);
            queues.channels.entry(channel).or_default().push(notification);
        }
        fits
    }

    pub(crate) fn report_lost(&self, peer: Peer) {
        let mut queues = self.queues.lock();
        if queues.lost.len() == MAX_LOST_PEERS {
            queues.lost.pop_front();
        }
        queues.lost.push_back(peer);
        drop(queues);
        self.wake();
    }

    pub(crate) fn close(&self) {
        self.queues.lock().closed = true;
        self.wake();
    }

    pub(crate) fn wake(&self) {
        self.changes.fetch_add(1, Release);
        self.signal.notify_all();
        let wakers = std::mem::take(&mut self.queues.lock().wakers);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Ready with what `take` finds, as soon as that is anything.
    pub(crate) fn poll<T>(
        &self,
        context: Option<&Context<'_>>,
        take: impl Fn(&mut Queues) -> Vec<T>,
    ) -> Poll<Result<Vec<T>>> {
        let mut queues = self.queues.lock();
        let found = take(&mut queues);
        if !found.is_empty() {
            return Poll::Ready(Ok(found));
        }
        if queues.closed {
            return Poll::Ready(Err(closed()));
        }
        if let Some(waker) = context.map(Context::waker)
            && !queues.wakers.iter().any(|known| known.will_wake(waker))
        {
            queues.wakers.push(waker.clone());
            if queues.wakers.len() > MAX_WAKERS {
                drop(queues);
                self.wake();
            }
        }
        Poll::Pending
    }

    /// Waits until `take` finds anything. When the time is up, that is an empty list.
    pub(crate) fn wait<T>(
        &self,
        timeout: Option<Duration>,
        take: impl Fn(&mut Queues) -> Vec<T>,
    ) -> Result<Vec<T>> {
        let deadline = &mut Deadline::after(timeout);
        loop {
            let seen = self.changes.load(Acquire);
            if let Poll::Ready(found) = self.poll(None, &take) {
                return found;
            }
            let waited = deadline.check(std::time::Instant::now());
            match waited
                .and_then(|_| self.signal.wait(deadline, || self.changes.load(Acquire) != seen))
            {
                Ok(()) => {}
                Err(GaveUp::TimedOut) => return Ok(Vec::new()),
                Err(GaveUp::Interrupted) => return Err(Error::interrupted()),
            }
        }
    }
}
