//! The chaos run: processes on two hosts transfer, exchange and spill while they are killed, stopped,
//! restarted and partitioned. `docs/faults.md` says how to run it.
//!
//! ```text
//! director -> episodes -+-> players -> script -> worker (the only user of Tensorweir)
//!                       `-> stage -+-> cluster (hosts, processes, faults)
//!                                  `-> history -> check
//! ```

mod check;
mod cluster;
mod director;
mod episodes;
mod history;
mod players;
mod script;
mod stage;
mod worker;

use std::process::Command;

use rustix::process::{Signal, geteuid, set_parent_process_death_signal};

const ROLE: &str = "CHAOS_ROLE";

/// Runs the test below in another process, in a role, by way of `launcher`.
fn again(mut launcher: Command, role: &str) -> Command {
    launcher.arg(std::env::current_exe().unwrap()).env(ROLE, role);
    launcher.args(["--exact", "promises_hold_under_faults", "--nocapture", "--test-threads=1"]);
    launcher
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

#[test]
fn promises_hold_under_faults() {
    let Ok(role) = std::env::var(ROLE) else {
        let mut unshare = Command::new("unshare");
        unshare.arg("--net").args((!geteuid().is_root()).then_some("--map-root-user"));
        // Fresh pages for each large buffer would cost more than all the transfers.
        unshare.envs(["MMAP", "TRIM"].map(|it| (format!("MALLOC_{it}_THRESHOLD_"), "33554432")));
        let status = again(unshare, "director").status().unwrap();
        return assert!(status.success(), "the chaos run failed: {status}");
    };
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let (seed, print) = (setting("CHAOS_SEED", 1), std::panic::take_hook());
    let name = format!("{role} (pid {}) with CHAOS_SEED={seed}", std::process::id());
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        eprintln!("in {name}");
        std::process::exit(1);
    }));
    match role.strip_prefix("worker ") {
        Some(seat) => worker::run(&history::SEATS[seat.parse::<usize>().unwrap()]),
        None => director::run(seed, setting("CHAOS_FAULTS", 100) as usize),
    }
}
