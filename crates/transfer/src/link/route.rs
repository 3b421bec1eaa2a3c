//! Choosing how a leg travels: through a mapping if both of its ends can be reached from here, and
//! otherwise by RDMA or as payload on the connection.

use std::sync::Arc;

use tensorweir_memory::{Device, Error, ErrorKind, warn_once};

use super::{Link, Live};
use crate::crews::REGISTERING;
use crate::flight::Leg;
use crate::mapped::{Mapping, Reach, View, reach};
use crate::plan::Segment;
use crate::protocol::Opened;
use crate::{Handle, Path, Peer};

/// What the calling thread may do for a leg.
#[derive(Clone, Copy, PartialEq)]
enum Effort {
    None,
    SmallCopy,
    Any,
}

impl Link {
    /// Takes a leg, opening its handle first if need be. False if the link is closed.
    pub(crate) fn route(&self, leg: &Leg, handle: &Handle) -> bool {
        let opened = self.opened.lock().get(handle).cloned();
        if let Some(opened) = opened {
            self.launch(leg.clone(), &opened, true);
            return true;
        }
        leg.flight.enlist(&self.arc());
        self.change(|Live { session, .. }| {
            session.asker.open(&mut session.shared, handle, Some(leg.clone()));
            Ok(())
        })
    }

    /// Starts a leg whose handle is open. With `may_copy`, a small one may be done on this thread.
    pub(super) fn launch(&self, leg: Leg, opened: &Arc<Opened>, may_copy: bool) {
        self.choose(leg, opened, if may_copy { Effort::SmallCopy } else { Effort::None });
    }

    fn allows(&self, path: Path) -> bool {
        self.core.paths.contains(&path)
    }

    /// The path of a mapping, if this engine may take it.
    fn path_of(&self, mapping: &Mapping) -> Option<Path> {
        let path = if mapping.on_host.is_some() { Path::Shm } else { Path::CudaIpc };
        self.allows(path).then_some(path)
    }

    fn choose(&self, leg: Leg, opened: &Arc<Opened>, effort: Effort) {
        let Some(segment) = leg.segment() else { return };
        let mapped = opened.mapping.as_ref().and_then(|it| Some((it, self.path_of(it)?)));
        if let Some((mapping, path)) = mapped {
            if segment.len_bytes == 0 || (mapping.on_host.is_some() && segment.device.is_none()) {
                drop(segment);
                leg.flight.record_path(path);
                return self.by_host.start(leg, opened, effort != Effort::None);
            }
            if let Some(device) = segment.device.or_else(|| mapping.owners_device(&segment.handle))
            {
                let may_wait = effort == Effort::Any;
                let remote = match reach(device, &segment.local.memories, may_wait) {
                    Reach::Now(()) => mapping.for_device(&segment.handle, device, may_wait),
                    Reach::Later => Reach::Later,
                    Reach::Never => {
                        warn_if_mixed(&segment, path);
                        Reach::Never
                    }
                };
                match remote {
                    Reach::Now(remote) => {
                        let is_own = mapping.owners_device(&segment.handle) == Some(device);
                        drop(segment);
                        leg.flight.record_path(path);
                        return self.by_device.start(
                            leg,
                            path,
                            (device, is_own),
                            remote,
                            mapping.gate.clone(),
                        );
                    }
                    Reach::Later => {
                        let (link, opened) = (self.arc(), opened.clone());
                        if let Err(error) = REGISTERING.start() {
                            drop(segment);
                            return leg.fail(&error);
                        }
                        return REGISTERING.post(move || link.choose(leg, &opened, Effort::Any));
                    }
                    Reach::Never => {}
                }
            }
        } else if opened.is_unshareable && segment.device.is_some() && self.allows(Path::CudaIpc) {
            warn_once!(
                "the GPU memory of {} is staged through the host, not mapped by cuda-ipc: either \
                 its allocator cannot share it (as with torch's expandable_segments), or its region \
                 has host tensors that are not from the pool",
                Peer::owner_of(&segment.handle)
            );
        }
        let client = self.rdma_client(&segment.handle);
        drop(segment);
        match client {
            Some(client) => client.dispatch(leg, opened.clone()),
            None => self.stream(&leg, opened, None),
        }
    }

    /// Sends a leg as payload. An empty one that has found another path is shown as having taken that.
    pub(crate) fn stream(&self, leg: &Leg, opened: &Opened, shown: Option<Path>) {
        let Some(segment) = leg.segment() else { return };
        let (handle, is_empty) = (segment.handle.clone(), segment.len_bytes == 0);
        drop(segment);
        leg.flight.enlist(&self.arc());
        let (mut route, mut forbidden) = (None, None);
        let taken = self.change(|live| {
            let path = live.pipeline.traits.path;
            if !(is_empty || self.allows(path)) {
                forbidden = Some(path);
                return Ok(());
            }
            leg.flight.record_path(shown.unwrap_or(path));
            live.session.asker.stream(leg.clone(), opened.token);
            if let Some(dial) = &mut live.dial {
                route = dial.route();
                if let Some(cause) = dial.fallback.take() {
                    warn_once!("a peer on this host is reached by tcp, not shared memory: {cause}");
                }
            }
            Ok(())
        });
        if let (false, Some(error)) = (taken, self.closed()) {
            leg.fail(error);
        }
        if let Some(path) = forbidden {
            let peer = Peer::owner_of(&handle);
            leg.fail(&Error::new(
                ErrorKind::Access,
                format_args!(
                    "these tensors of {peer} can be reached only by {path}, which is not among this \
                     engine's transports"
                ),
            ));
        }
        route.into_iter().for_each(|route| self.stripe(leg, &handle, route));
    }

    /// An open handle's tensors as `device` reaches them, if it can and may.
    pub(crate) fn view(&self, handle: &Handle, device: Device) -> Option<View> {
        let opened = self.opened.lock().get(handle).cloned()?;
        let mapping = opened.mapping.as_ref().filter(|mapping| self.path_of(mapping).is_some())?;
        let Reach::Now(memories) = mapping.for_device(handle, device, true) else { return None };
        let (gate, link) = (mapping.gate.clone(), self.me.clone());
        Some(View { memories, gate, link, handle: handle.clone() })
    }
}

/// Plain host memory alone is expected to go through the ring. Beside GPU tensors it slows those too.
fn warn_if_mixed(segment: &Segment, path: Path) {
    if segment.device.is_some() {
        warn_once!(
            "a list of tensors is staged through the host, not copied once by {path}, since one GPU \
             cannot reach all of them; give plain host tensors an operation of their own"
        );
    }
}
