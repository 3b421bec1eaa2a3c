//! The end that starts transfers, with a buffer here and one as long at the server.

use std::time::{Duration, Instant};

use serde::Serialize;
use tensorweir_transfer::random;

use super::server::{LOOK_PERIOD, Reply, Request, decode, encode};
use super::{Buffer, Place};
use crate::{Engine, Error, ErrorKind, Handle, Op, Peer, Region, RegionOptions, Result, Tensor};

/// A server gets this long for each byte that it must allocate, fill or check, beside the timeout.
const SECONDS_PER_BYTE: f64 = 1e-8;
const LEAVE_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub(in crate::cli) enum Direction {
    Read,
    Write,
}

impl Direction {
    pub(in crate::cli) fn name(self) -> &'static str {
        if self == Self::Read { "read" } else { "write" }
    }
}

/// The way to a server's attention.
struct Line {
    engine: Engine,
    door: Handle,
    server: Peer,
    patience: Duration,
}

impl Line {
    fn ask(&self, request: &Request) -> Result<Option<Handle>> {
        let (Self { engine, server, .. }, asked) = (self, Instant::now());
        engine.notify(&self.door, &encode(request))?.wait()?;
        loop {
            if let Some(note) = engine.notifications(LOOK_PERIOD)?.first() {
                let failed = |cause| Error::new(ErrorKind::System, format!("the server: {cause}"));
                return decode::<Reply>(&note.payload)?.map_err(failed);
            }
            if engine.lost_peers(Duration::ZERO)?.contains(server) {
                let message = format_args!("the server, {server}, was lost");
                return Err(Error::new(ErrorKind::PeerLost, message));
            }
            if asked.elapsed() > self.patience {
                let message = format!("the server, {server}, did not answer within --timeout");
                return Err(Error::new(ErrorKind::PeerSilent, message));
            }
        }
    }

    fn leave(&self, has_passed: bool) {
        let sent = self.engine.notify(&self.server, &encode(&Request::Leave { has_passed }));
        let _ = sent.and_then(|sent| sent.wait_timeout(LEAVE_PATIENCE));
    }
}

pub(in crate::cli) struct Client {
    region: Region,
    line: Line,
    local: Buffer,
    remote: Handle,
}

impl Client {
    /// Has the server behind `door` make a buffer as long as `local`.
    pub(in crate::cli) fn open(
        engine: Engine,
        timeout: Duration,
        door: Handle,
        local: Buffer,
        remote_place: Place,
    ) -> Result<Self> {
        let (tensor, len_bytes) = (Tensor::from(local.memory.clone()), local.memory.len_bytes());
        let region = engine.register(tensor, RegionOptions::read_only("tensorweir bench"))?;
        let patience = timeout + Duration::from_secs_f64(len_bytes as f64 * SECONDS_PER_BYTE);
        let line = Line { server: engine.connect(&door)?, engine, door, patience };
        let reply = line.ask(&Request::Open { place: remote_place.to_string(), len_bytes });
        let no_handle = || Error::new(ErrorKind::Mismatch, "the server sent no handle");
        let remote = reply.and_then(|handle| handle.ok_or_else(no_handle));
        Ok(Self { remote: remote.inspect_err(|_| line.leave(false))?, region, line, local })
    }

    pub(in crate::cli) fn engine(&self) -> &Engine {
        &self.line.engine
    }

    pub(super) fn server(&self) -> &Peer {
        &self.line.server
    }

    /// An operation on the whole of both buffers.
    pub(in crate::cli) fn op(&self, direction: Direction) -> Op {
        match direction {
            Direction::Read => Op::read(&self.remote, &self.region),
            Direction::Write => Op::write(&self.remote, &self.region),
        }
    }

    /// Gives the source's first bytes a new pattern, and looks for it at the destination once `run`
    /// has moved them.
    pub(in crate::cli) fn checked<T>(
        &self,
        direction: Direction,
        len_bytes: usize,
        run: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let seed = u64::from_ne_bytes(random());
        match direction {
            Direction::Read => drop(self.line.ask(&Request::Fill { seed, len_bytes })?),
            Direction::Write => self.local.fill(seed, len_bytes)?,
        }
        let result = run()?;
        match direction {
            Direction::Read => self.local.check(seed, len_bytes)?,
            Direction::Write => drop(self.line.ask(&Request::Check { seed, len_bytes })?),
        }
        Ok(result)
    }

    /// Does the work, and tells the server how it went.
    pub(in crate::cli) fn finish<T, E>(
        self,
        work: impl FnOnce(&Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let result = work(&self);
        self.line.leave(result.is_ok());
        result
    }
}
