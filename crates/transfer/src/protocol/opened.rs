//! [`Opened`]: what a connection has learnt of a handle, for every transport to use.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tensorweir_memory::Lock;

use super::wire::Token;
use crate::Handle;
use crate::mapped::Mapping;
use crate::rdma::Exposures;
use crate::rdma::wire::Spot;

/// A handle that its owner has accepted on this connection.
pub(crate) struct Opened {
    pub(crate) token: Token,
    /// Present if its tensors are mapped into this process.
    pub(crate) mapping: Option<Mapping>,
    /// Whether it has device memory on this host that cannot be mapped.
    pub(crate) is_unshareable: bool,
    /// Whether its owner has closed it since.
    pub(crate) is_recalled: AtomicBool,
    pub(crate) exposures: Exposures,
    /// Where its tensors are in their owner's machine.
    pub(crate) place: Spot,
}

impl Opened {
    pub(crate) fn new(token: Token) -> Self {
        Self {
            token,
            mapping: None,
            is_unshareable: false,
            is_recalled: false.into(),
            exposures: Exposures::default(),
            place: Spot::default(),
        }
    }
}

/// Has a lock of its own, so that mapped transfers never wait for the connection's.
pub(crate) type OpenedHandles = Lock<HashMap<Handle, Arc<Opened>>>;
