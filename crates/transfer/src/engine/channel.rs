//! [`Channel`]: the calls that send and receive notifications.

use std::time::Duration;

use tensorweir_memory::{Error, Result};

use super::Engine;
use crate::flight::{Flight, Note};
use crate::inbox::Queues;
use crate::limits::{self, MAX_NOTIFICATION_BYTES};
use crate::plan::Plan;
use crate::{Handle, Notification, Op, Peer, Transfer};

/// Whom to notify: a peer, or the owner of a handle.
#[derive(Clone, Copy, Debug)]
pub enum Target<'a> {
    /// A peer that has notified us, or that we have connected to.
    Peer(&'a Peer),
    /// The owner of this handle, which must be open.
    Owner(&'a Handle),
}

impl<'a> From<&'a Peer> for Target<'a> {
    fn from(peer: &'a Peer) -> Self {
        Self::Peer(peer)
    }
}

impl<'a> From<&'a Handle> for Target<'a> {
    fn from(handle: &'a Handle) -> Self {
        Self::Owner(handle)
    }
}

/// An engine, with notifications that no other channel sees. Its calls are those of [`Engine`].
#[derive(Clone, Copy, Debug)]
pub struct Channel<'a> {
    engine: &'a Engine,
    id: u64,
}

impl<'e> Channel<'e> {
    pub(super) fn new(engine: &'e Engine, id: u64) -> Self {
        Self { engine, id }
    }

    fn note(self, payload: &[u8]) -> Result<Note> {
        limits::check(payload.len(), MAX_NOTIFICATION_BYTES, "bytes in a notification")?;
        Ok(Note { channel: self.id, payload: payload.to_vec() })
    }

    /// See [`Engine::submit`].
    pub fn submit(
        self,
        ops: impl IntoIterator<Item = Op>,
        notify: Option<&[u8]>,
    ) -> Result<Transfer> {
        self.engine.core()?;
        let (note, plan) = (notify.map(|payload| self.note(payload)).transpose()?, Plan::new(ops)?);
        if note.is_some() && plan.segments.is_empty() {
            return Err(Error::invalid("an empty batch has no owner to notify"));
        }
        self.engine.start(plan, note)
    }

    /// See [`Engine::notify`].
    pub fn notify<'a>(self, to: impl Into<Target<'a>>, payload: &[u8]) -> Result<Transfer> {
        let (core, note) = (self.engine.core()?, self.note(payload)?);
        core.peers.check_open()?;
        let found = match to.into() {
            Target::Owner(handle) => {
                core.peers.link_to(core, handle).map(|link| (link, Some(handle.clone())))
            }
            Target::Peer(peer) => core.peers.link_to_notify(core, peer).map(|link| {
                let first_handle = || link.peer.get()?.handle().cloned();
                let via = if link.is_trusted() {
                    None
                } else {
                    peer.handle().cloned().or_else(first_handle)
                };
                (link, via)
            }),
        };
        let starting = Flight::new(Plan::default(), Some(note), &core.load)?;
        let flight = starting.flight.clone();
        starting.finish(found.map(|(link, via)| flight.add_recipient(&link, via.as_ref())));
        Ok(Transfer::new(flight))
    }

    /// See [`Engine::notifications`].
    pub fn notifications(self, timeout: impl Into<Option<Duration>>) -> Result<Vec<Notification>> {
        self.engine.core()?.inbox.wait(timeout.into(), |queues| queues.take_notifications(self.id))
    }

    /// See [`Engine::notifications_async`].
    pub async fn notifications_async(self) -> Result<Vec<Notification>> {
        let inbox = &self.engine.core()?.inbox;
        let take = |queues: &mut Queues| queues.take_notifications(self.id);
        std::future::poll_fn(|context| inbox.poll(Some(context), take)).await
    }
}
