//! Which path two real processes get, for each kind of memory and on each port.

use std::ffi::OsString;
use std::time::Duration;

use serde_json::json;
use tensorweir_memory::status::Process;

use super::report::{Finding, Report};
use crate::cli::bench::{Buffer, Client, Direction, Partner, Place};
use crate::cli::output::Outcome;
use crate::{Device, Engine, EngineOptions, ErrorKind, Path, Result};

const CHECK: &str = "path";
const TRIAL_BYTES: usize = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);
const SHORTAGE_REMEDY: &str = "raise the limit that it names, or free what holds it";

/// What the other checks have found.
pub(super) struct Machine {
    pub(super) wrong_variables: Vec<String>,
    pub(super) has_huge_pages: bool,
    pub(super) ports: Vec<String>,
    pub(super) gpus: Vec<Device>,
}

struct Trial {
    what: String,
    place: Place,
    /// The path that it should get, and whether the others are forbidden.
    wanted: (Path, bool),
    port: Option<String>,
}

fn remedy(path: Path, place: Place) -> &'static str {
    match (path, place) {
        (Path::Rdma, Place::Gpu(_)) => {
            "for GPUDirect, use NVIDIA's open kernel module with Linux 5.12, or load nvidia-peermem"
        }
        (Path::Rdma, _) => {
            "see whether `ib_write_bw` works on this port; check `ulimit -l`, TENSORWEIR_GID_INDEX \
             and the switch"
        }
        (Path::CudaIpc, _) => {
            "let processes share the GPU: no exclusive mode, and one IPC namespace"
        }
        (Path::Tcp, _) => "bring loopback up (`ip link set lo up`), and let the firewall pass it",
        _ => "let this user's processes use abstract Unix sockets, memfd_create and loopback",
    }
}

fn trials(Machine { ports, gpus, .. }: &Machine) -> Vec<Trial> {
    let free = |place: Place, path| Trial {
        what: format!("{place} memory"),
        place,
        wanted: (path, false),
        port: None,
    };
    let forced =
        |what: String, place, path, port| Trial { what, place, wanted: (path, true), port };
    let mut trials = vec![free(Place::Pool, Path::Shm), free(Place::Plain, Path::Shm)];
    trials.extend(gpus.iter().map(|&gpu| free(Place::Gpu(gpu), Path::CudaIpc)));
    trials.push(forced("sockets alone".into(), Place::Pool, Path::Tcp, None));
    for port in ports {
        trials.push(forced(format!("{port} alone"), Place::Pool, Path::Rdma, Some(port.clone())));
    }
    if let Some(&gpu) = gpus.first().filter(|_| !ports.is_empty()) {
        trials.push(forced(format!("{gpu} memory and NICs"), Place::Gpu(gpu), Path::Rdma, None));
    }
    trials
}

impl Trial {
    /// Reads and writes, and returns the path that the write took.
    fn run(&self, partner: &Partner) -> Result<Option<Path>> {
        let (path, is_forced) = self.wanted;
        let engine = Engine::with_options(EngineOptions {
            transports: if is_forced { vec![path] } else { Path::ALL.to_vec() },
            nics: self.port.clone().map(|port| vec![port]),
            timeout: TIMEOUT,
            ..EngineOptions::default()
        })?;
        let local = Buffer::new(self.place, TRIAL_BYTES)?;
        Client::open(engine, TIMEOUT, partner.door.clone(), local, self.place)?.finish(|client| {
            [Direction::Read, Direction::Write].into_iter().try_fold(None, |_, direction| {
                client.checked(direction, TRIAL_BYTES, || {
                    let transfer = client.engine().submit([client.op(direction)], None)?;
                    transfer.wait().map(|()| transfer.path())
                })
            })
        })
    }

    fn judge(&self, outcome: &Result<Option<Path>>) -> Finding {
        let (Self { what, place, wanted: (wanted, _), .. }, path) = (self, outcome.as_ref().ok());
        let (path, remedy) = (path.and_then(|path| path.map(Path::name)), remedy(*wanted, *place));
        let seen = format!("with {what}, two processes get {}", path.unwrap_or("no path"));
        let finding = match outcome {
            Ok(path) if *path == Some(*wanted) => Finding::ok(seen),
            Ok(_) => Finding::warning(format_args!("{seen}, not {wanted}"), remedy),
            Err(error) => {
                let is_short = error.kind() == ErrorKind::Resource;
                let remedy = if is_short { SHORTAGE_REMEDY } else { remedy };
                Finding::problem(format_args!("{seen}: {error}"), remedy)
            }
        };
        let (memory, port) = (place.to_string(), &self.port);
        finding
            .with(json!({ "memory": memory, "port": port, "wanted": wanted.name(), "path": path }))
    }
}

fn start_partner(program: &[OsString], machine: &Machine) -> Result<Partner> {
    let mut command = Partner::command(program)?;
    // What has been reported once need not be met again.
    for variable in &machine.wrong_variables {
        command.env_remove(variable);
    }
    if !machine.has_huge_pages {
        command.env("TENSORWEIR_HUGE_PAGES", "0");
    }
    Partner::spawn(command)
}

fn other_hosts(has_rdma: bool) -> Finding {
    let found = if_addrs::get_if_addrs().unwrap_or_default();
    let usable = found.iter().filter(|it| !it.is_loopback() && !it.is_link_local());
    let addresses: Vec<_> = usable.map(|it| it.ip().to_string()).collect();
    let path = if has_rdma { "rdma if it has a working port, and else tcp" } else { "tcp" };
    let finding = match addresses.is_empty() {
        true => Finding::note("there is no address but loopback, so no other host can connect"),
        false => Finding::note(format_args!(
            "another host would get {path}, given an engine with host= one of {}\n\
             that was not tried; `tensorweir bench --listen ADDRESS` does",
            addresses.join(", ")
        )),
    };
    finding.with(json!({ "addresses": addresses }))
}

pub(super) fn check(report: &mut Report, program: &[OsString], machine: &Machine) -> Outcome {
    let general = remedy(Path::Shm, Place::Pool);
    let partner = match start_partner(program, machine) {
        Ok(partner) => partner,
        Err(error) => {
            let causes: String = crate::cli::output::take_warnings().join("\n");
            return report.add(CHECK, Finding::problem(format!("{error}\n{causes}"), general));
        }
    };
    let mut has_rdma = false;
    for trial in trials(machine) {
        let outcome = trial.run(&partner);
        has_rdma |= matches!(outcome, Ok(Some(Path::Rdma)));
        report.add(CHECK, trial.judge(&outcome))?;
        report.add_warnings(CHECK, remedy(trial.wanted.0, trial.place))?;
    }
    let watched = match Process::find(partner.pid()) {
        Some(_) => Finding::ok("it can read another process of this user"),
        None => Finding::warning(
            "it cannot read another process of this user",
            "mount /proc for this pid namespace, and let this user open /proc/PID/fd of its own",
        ),
    };
    drop(partner);
    report.add_warnings(CHECK, general)?;
    report.add("other hosts", other_hosts(has_rdma))?;
    report.add("top", watched)
}
