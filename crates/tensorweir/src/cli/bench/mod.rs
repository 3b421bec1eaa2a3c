//! `tensorweir bench`: a sweep over sizes, between a client that times and a server that owns.

mod buffer;
mod client;
mod partner;
mod server;
mod sweep;
mod token;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::time::Duration;

pub(super) use buffer::{Buffer, Place};
pub(super) use client::{Client, Direction};
pub(super) use partner::Partner;

use super::output::Outcome;
use super::units;
use crate::{EngineOptions, Error, Path, Result};

const EXAMPLES: &str = "\
Examples:
  tensorweir bench                               two processes on this host
  tensorweir bench -t tcp --sizes 4k,1m          the same over loopback TCP
  tensorweir bench --sizes 4k --blocks 16384     scattered blocks, as of a KV cache
  tensorweir bench --listen 10.0.0.5             on one host: prints a token
  tensorweir bench --connect TOKEN               on the other";

/// Measure transfers of many sizes, on this host or between two, and check their bytes
///
/// For each size it times transfers one at a time, for latency, and then several at once, for
/// bandwidth. Both are given fresh bytes, which are compared at the destination afterwards.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Options {
    #[command(flatten, next_help_heading = "Sweep")]
    sweep: sweep::Options,

    /// Allow only these paths: cuda-ipc, shm, rdma, tcp [default: the best that works]
    #[arg(short, long, help_heading = "Engine", value_name = "PATHS", value_delimiter = ',')]
    #[arg(alias = "transports")]
    transport: Vec<Path>,
    /// Use only these NICs, such as mlx5_0 or mlx5_0:1 [default: all]
    #[arg(long, help_heading = "Engine", value_name = "NICS", value_delimiter = ',')]
    #[arg(alias = "nics")]
    nic: Vec<String>,
    /// How long the other end may make no progress
    #[arg(long, help_heading = "Engine", value_name = "TIME", default_value = "30s")]
    #[arg(value_parser = units::duration)]
    timeout: Duration,

    /// Serve a client on this address, with or without a port; 0.0.0.0 is all. Prints a token
    #[arg(long, help_heading = "Two hosts", value_name = "ADDRESS", conflicts_with = "sweep")]
    listen: Option<String>,
    /// With --listen, go on serving after the first client
    #[arg(long, help_heading = "Two hosts", requires = "listen", conflicts_with = "sweep")]
    keep: bool,
    /// Measure against the server that printed this token; `-` reads it from standard input, where
    /// other users cannot see it
    #[arg(long, help_heading = "Two hosts", value_name = "TOKEN")]
    #[arg(conflicts_with_all = ["listen", "keep"])]
    connect: Option<String>,
    /// Serve the command that started this one, until it closes our standard input
    #[arg(long, hide = true, conflicts_with_all = ["listen", "connect"])]
    partner: bool,
}

/// A host and its port, which may be left out.
fn split_address(address: &str) -> Result<(String, u16)> {
    let address = address.trim();
    if let Ok(socket) = address.parse::<SocketAddr>() {
        return Ok((socket.ip().to_string(), socket.port()));
    }
    let wrong = |what: &str| {
        Error::invalid(format_args!(
            "--listen {address:?} has {what}; write it like 10.0.0.5, 0.0.0.0:7000 or [::1]:7000"
        ))
    };
    // More colons than one are an IPv6 address's own.
    let parts = address.split_once(':').filter(|(_, port)| !port.contains(':'));
    let (host, port) = parts.unwrap_or((address, "0"));
    if host.is_empty() || host.parse::<u16>().is_ok() {
        return Err(wrong("no host"));
    }
    Ok((host.to_owned(), port.parse().map_err(|_| wrong("a wrong port"))?))
}

impl Options {
    fn engine(&self) -> EngineOptions {
        let transports = if self.transport.is_empty() { Path::ALL } else { &self.transport };
        EngineOptions {
            transports: transports.to_vec(),
            nics: (!self.nic.is_empty()).then(|| self.nic.clone()),
            timeout: self.timeout,
            ..EngineOptions::default()
        }
    }
}

pub(super) fn run(program: &[OsString], options: &Options, json: bool) -> Outcome {
    let engine = options.engine();
    if options.partner {
        return server::serve(engine, server::Until::InputEnds, false);
    }
    if let Some(address) = &options.listen {
        let (host, port) = split_address(address)?;
        let until = if options.keep { server::Until::Killed } else { server::Until::FirstClient };
        return server::serve(EngineOptions { host: Some(host), port, ..engine }, until, json);
    }
    // What can be refused here is refused before a server that waits for one client hears of us.
    let sweep = sweep::Sweep::new(&options.sweep)?;
    let door = options.connect.as_deref().map(token::read).transpose()?;
    let (own, local) = (crate::Engine::with_options(engine.clone())?, sweep.buffer()?);
    let (door, _partner) = match door {
        Some(door) => (door, None),
        None => {
            let partner = Partner::start(program, &engine)?;
            (partner.door.clone(), Some(partner))
        }
    };
    let client = Client::open(own, engine.timeout, door, local, sweep.remote_place())?;
    client.finish(|client| sweep.run(client, json))
}
