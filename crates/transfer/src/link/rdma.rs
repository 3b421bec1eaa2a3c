//! A TCP link as the control connection of RDMA.

use std::sync::Arc;

use tensorweir_memory::Error;

use super::{Broken, Link, Live};
use crate::Handle;
use crate::protocol::wire::{Message, Token, violation};
use crate::rdma::wire::{Answer, Ask};
use crate::rdma::{Client, Host};

/// A link's part in RDMA, made on first use.
pub(super) enum Role {
    Client(Arc<Client>),
    Host(Arc<Host>),
}

impl Link {
    /// The client that takes this link's legs, if both engines may have NICs and share no memory.
    pub(crate) fn rdma_client(&self, handle: &Handle) -> Option<&Arc<Client>> {
        if !(self.core.origin.rdma && handle.origin().rdma) || self.is_extra_lane() {
            return None;
        }
        if self.rdma.get().is_none() {
            // Under the lock, so that a link that closes closes its client too.
            self.change(|live| {
                if let (None, Some(peer)) = (&live.session.shared.bridge, self.peer.get()) {
                    let make = || Client::new(self.me.clone(), self.core.clone(), peer.clone());
                    self.rdma.get_or_init(|| Role::Client(make()));
                }
                Ok(())
            });
        }
        if let Role::Client(client) = self.rdma.get()? { Some(client) } else { None }
    }

    pub(crate) fn ask(&self, ask: Ask) {
        self.change(|live| {
            live.session.aside.ask(ask);
            Ok(())
        });
    }

    pub(crate) fn answer(&self, answer: Answer) {
        self.change(|live| {
            live.session.aside.answer(answer);
            Ok(())
        });
    }

    /// Hands on what the peer has said of RDMA.
    pub(super) fn deliver(&self, Live { session, .. }: &mut Live) -> Result<(), Broken> {
        for message in session.aside.heard.drain(..) {
            let peer = self.peer.get().filter(|_| self.core.origin.rdma);
            let peer = peer.ok_or_else(|| Broken::Failed(violation("rdma with no NIC")))?;
            let host = || Role::Host(Host::new(self.me.clone(), self.core.clone(), peer.clone()));
            match (message, self.rdma.get_or_init(host)) {
                (Message::Answer(answer), Role::Client(client)) => client.receive(answer),
                (Message::Ask(ask), Role::Host(host)) => {
                    let lending = match ask {
                        Ask::Expose { token, .. } | Ask::Relay { token, .. } => {
                            session.server.lending(token)
                        }
                        _ => None,
                    };
                    host.receive(ask, lending);
                }
                _ => unreachable!("the session lets only its own role's messages through"),
            }
        }
        Ok(())
    }

    pub(super) fn revoke_rdma(&self, token: Token) {
        if let Some(Role::Host(host)) = self.rdma.get() {
            host.revoke(token);
        }
    }

    /// Under the link's lock, and before its grants forget it.
    pub(super) fn close_rdma(&self, error: &Error, peer_ended: bool) {
        match self.rdma.get() {
            Some(Role::Client(client)) => client.close(error, peer_ended),
            Some(Role::Host(host)) => host.close(),
            None => {}
        }
    }
}
