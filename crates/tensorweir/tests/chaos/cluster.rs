//! Two hosts made of network namespaces, the workers on them, and the faults that they suffer.
//!
//! Any thread may strike. Only the main thread mends, since a worker dies with the thread that
//! started it.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process};

use crate::history::{ADDRESSES, Counts, Fault, Harm, SEATS, SURVIVORS, Who, now};
use crate::script::{Line, Request};

/// Whatever takes this long has hung.
pub const PATIENCE: Duration = Duration::from_secs(40);
const MACS: [&str; 2] = ["02:00:00:00:00:01", "02:00:00:00:00:02"];
const NOBODYS_MAC: &str = "02:00:00:00:00:03";

/// An `ip` that stays, to hold its namespace and to change it at once.
struct Host(Child);

impl Host {
    fn new(launcher: &[&str]) -> Self {
        let mut command = Command::new(launcher[0]);
        command.args(&launcher[1..]).args(["-oneline", "-batch", "-"]);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut host = Self(child.expect("iproute2 is installed"));
        host.ip("link set lo up");
        host
    }

    fn ip(&mut self, command: &str) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{command}\nlink show lo").unwrap();
        let shown = BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut String::new());
        assert!(shown.unwrap() > 0, "`ip {command}` failed");
    }
}

struct Process {
    child: Child,
    address: SocketAddr,
    /// When to go on after a stop, or to give up on a death.
    due: f64,
}

impl Process {
    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

pub struct Cluster {
    hosts: [Host; 2],
    processes: Vec<Process>,
    started: usize,
    partition_due: f64,
    /// Those that hold have no end yet.
    pub faults: Vec<Fault>,
}

impl Cluster {
    /// The caller's namespace is the first host, and must be new.
    pub fn new() -> Self {
        let mut hosts = [Host::new(&["ip"]), Host::new(&["unshare", "--net", "ip"])];
        let ([near, far], pid) = (MACS, hosts[1].0.id());
        hosts[0].ip(&format!(
            "link add wire address {near} type veth peer wire address {far} netns {pid}"
        ));
        for (host, address) in hosts.iter_mut().zip(ADDRESSES) {
            host.ip(&format!("address add {address}/24 dev wire"));
        }
        let mut cluster =
            Self { hosts, processes: vec![], started: 0, partition_due: 0.0, faults: vec![] };
        cluster.join_hosts();
        cluster.processes = (0..SEATS.len()).map(|seat| cluster.start(seat)).collect();
        cluster
    }

    /// Has a host send what is for the other to this address.
    fn direct(&mut self, host: usize, mac: &str) {
        let other = ADDRESSES[1 - host];
        self.hosts[host].ip(&format!("neighbour replace {other} lladdr {mac} dev wire"));
    }

    fn join_hosts(&mut self) {
        for host in 0..2 {
            self.hosts[host].ip("link set wire up");
            self.direct(host, MACS[1 - host]);
        }
    }

    fn start(&mut self, seat: usize) -> Process {
        self.started += 1;
        let address = SocketAddr::from_abstract_name(format!("chaos-{}", self.started)).unwrap();
        let listener = OwnedFd::from(UnixListener::bind_addr(&address).unwrap());
        let mut nsenter = Command::new("nsenter");
        nsenter.arg("--net").arg(format!("--target={}", self.hosts[SEATS[seat].host].0.id()));
        let mut command = crate::again(nsenter, &format!("worker {seat}"));
        let child = command.stdin(listener).stdout(Stdio::null()).spawn().unwrap();
        Process { child, address, due: 0.0 }
    }

    pub fn who(&self, seat: usize) -> Who {
        Who { seat, pid: self.processes[seat].child.id() }
    }

    pub fn dial(&self, seat: usize) -> io::Result<Line> {
        let socket = UnixStream::connect_addr(&self.processes[seat].address)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(Line(socket))
    }

    fn holds(&self, harm: Harm) -> bool {
        self.faults.iter().any(|fault| fault.harm == harm && fault.to.is_infinite())
    }

    fn end(&mut self, harm: Harm) {
        let held = self.faults.iter_mut().filter(|it| it.harm == harm && it.to.is_infinite());
        held.for_each(|fault| fault.to = now());
    }

    fn is_dying(&self, who: Who) -> bool {
        self.holds(Harm::Kill(who)) || self.holds(Harm::Restart(who))
    }

    pub fn is_running(&self, seat: usize) -> bool {
        !self.is_dying(self.who(seat)) && !self.holds(Harm::Stop(self.who(seat)))
    }

    pub fn is_whole(&self) -> bool {
        self.faults.iter().all(|fault| fault.to.is_finite())
    }

    /// Does harm for a while, unless it cannot be done now.
    pub fn strike(&mut self, harm: Harm, time_s: f64, rng: &mut Rng) -> bool {
        let from = now();
        match harm {
            Harm::Kill(who) | Harm::Restart(who) | Harm::Stop(who) => {
                let is_stop = harm == Harm::Stop(who);
                if who != self.who(who.seat)
                    || self.is_dying(who)
                    || (who.seat < SURVIVORS && !is_stop)
                    || (self.holds(Harm::Stop(who)) && harm != Harm::Kill(who))
                {
                    return false;
                }
                match harm {
                    Harm::Restart(_) => self.dial(who.seat).unwrap().send(&Request::Exit).unwrap(),
                    Harm::Stop(_) => self.processes[who.seat].signal(Signal::STOP),
                    _ => self.processes[who.seat].signal(Signal::KILL),
                }
                let time_s = if is_stop { time_s } else { PATIENCE.as_secs_f64() };
                self.processes[who.seat].due = from + time_s;
            }
            Harm::Partition if !self.holds(harm) => {
                // Packets vanish one way or both, or one host knows that it has no link.
                match rng.usize(..6) {
                    host @ ..2 => self.direct(host, NOBODYS_MAC),
                    host @ ..4 => self.hosts[host % 2].ip("link set wire down"),
                    _ => (0..2).for_each(|host| self.direct(host, NOBODYS_MAC)),
                }
                self.partition_due = from + time_s;
            }
            Harm::Partition | Harm::Stall => return false,
        }
        self.faults.push(Fault { harm, from, to: f64::INFINITY });
        true
    }

    /// Has every worker exit, which none may fail to do.
    pub fn dismiss(&mut self) {
        (0..SEATS.len()).for_each(|seat| self.dial(seat).unwrap().send(&Request::Exit).unwrap());
        let due = now() + PATIENCE.as_secs_f64();
        for Process { child, .. } in &mut self.processes {
            while child.try_wait().unwrap().is_none() {
                assert!(now() < due, "worker {} hangs at its exit", child.id());
                std::thread::sleep(Duration::from_millis(5));
            }
            assert!(child.wait().unwrap().success(), "worker {} crashed at its exit", child.id());
        }
    }

    /// Ends the faults that are due, and replaces the dead.
    pub fn mend(&mut self) {
        if self.holds(Harm::Partition) && now() > self.partition_due {
            self.join_hosts();
            self.end(Harm::Partition);
        }
        for seat in 0..SEATS.len() {
            let (who, is_due) = (self.who(seat), now() > self.processes[seat].due);
            if let Some(status) = self.processes[seat].child.try_wait().unwrap() {
                let was_killed = self.holds(Harm::Kill(who)) && status.code().is_none();
                let has_left = self.holds(Harm::Restart(who)) && status.success();
                assert!(was_killed || has_left, "{who:?} crashed: {status}");
                [Harm::Kill, Harm::Restart, Harm::Stop].iter().for_each(|it| self.end(it(who)));
                self.processes[seat] = self.start(seat);
            } else if is_due && !self.is_running(seat) {
                assert!(!self.is_dying(who), "{who:?} hangs at its exit");
                self.processes[seat].signal(Signal::CONT);
                self.end(Harm::Stop(who));
            }
        }
    }
}

fn entries(who: Who, folder: &str) -> impl Iterator<Item = std::path::PathBuf> {
    fs::read_dir(format!("/proc/{}/{folder}", who.pid)).unwrap().flatten().map(|it| it.path())
}

/// For each thread, a number that changes if it runs or wakes.
pub fn activity(who: Who) -> Counts {
    let of_thread = |task: std::path::PathBuf| {
        let [name, times] = ["comm", "schedstat"].map(|it| fs::read_to_string(task.join(it)).ok());
        let sum = times?.split_whitespace().map(|it| it.parse::<u64>().unwrap()).sum();
        Some((format!("{} {}", name?.trim(), task.display()), sum))
    };
    entries(who, "task").filter_map(of_thread).collect()
}

/// What the kernel says that a worker holds.
pub fn footprint(who: Who) -> Counts {
    let maps = fs::read_to_string(format!("/proc/{}/maps", who.pid)).unwrap();
    let counts = [
        ("descriptors", entries(who, "fd").count()),
        ("threads", entries(who, "task").count()),
        ("shared mappings", maps.matches("memfd:").count()),
    ];
    counts.map(|(name, count)| (name.to_owned(), count as u64)).into()
}
