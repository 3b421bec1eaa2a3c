//! A server in a second process on this host, which lives no longer than this one.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::token;
use crate::cli::output;
use crate::{EngineOptions, Error, ErrorKind, Handle, Result};

/// An interpreter on a cold network file system can be very slow to start.
const START_PATIENCE: Duration = Duration::from_secs(120);

/// Ends the process on drop. If this one is killed instead, the other sees its input close.
struct Running {
    child: Child,
    /// Passes on what it writes to standard error.
    relay: Option<JoinHandle<()>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        self.relay.take().map(JoinHandle::join);
        // This removes the files of its claims on NICs.
        let _ = tensorweir_memory::ledger::host_totals();
    }
}

pub(in crate::cli) struct Partner {
    pub(in crate::cli) door: Handle,
    running: Running,
}

impl Partner {
    /// With the transports, NICs and timeout of `options`.
    pub(super) fn start(program: &[OsString], options: &EngineOptions) -> Result<Self> {
        let mut command = Self::command(program)?;
        command.args(options.transports.iter().map(|path| format!("--transport={path}")));
        command.args(options.nics.iter().flatten().map(|nic| format!("--nic={nic}")));
        command.arg(format!("--timeout={}", options.timeout.as_secs_f64()));
        Self::spawn(command)
    }

    /// What starts one with a default engine.
    pub(in crate::cli) fn command(program: &[OsString]) -> Result<Command> {
        let unknown = || Error::invalid("the command was not told how to start itself");
        let (executable, arguments) = program.split_first().ok_or_else(unknown)?;
        let mut command = Command::new(executable);
        // In a group of its own it does not get Ctrl-C, of which an interpreter would complain.
        command.args(arguments).args(["bench", "--partner"]).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(command)
    }

    pub(in crate::cli) fn spawn(mut command: Command) -> Result<Self> {
        let failed = |cause| Error::system("start a second process", cause);
        let mut running = Running { child: command.spawn().map_err(failed)?, relay: None };
        let said = BufReader::new(running.child.stdout.take().expect("it is piped"));
        let complaints = BufReader::new(running.child.stderr.take().expect("it is piped"));
        let relay = || {
            for line in complaints.lines().map_while(Result::ok) {
                let line = line.trim_start_matches("warning: ");
                output::warn(format!("the second process: {line}"));
            }
        };
        running.relay = Some(thread::Builder::new().spawn(relay).map_err(failed)?);
        let (found, door) = mpsc::sync_channel(1);
        let listen = move || {
            let mut lines = said.lines().map_while(Result::ok);
            lines.find_map(|line| token::decode(&line).ok()).map(|door| found.send(door))
        };
        thread::Builder::new().spawn(listen).map_err(failed)?;
        let door = door.recv_timeout(START_PATIENCE).map_err(|cause| {
            let how = match cause {
                mpsc::RecvTimeoutError::Timeout => format!("took over {START_PATIENCE:?} to start"),
                mpsc::RecvTimeoutError::Disconnected => "ended before it could serve".to_owned(),
            };
            Error::new(ErrorKind::System, format_args!("the second process {how}"))
        })?;
        Ok(Self { door, running })
    }

    pub(in crate::cli) fn pid(&self) -> u32 {
        self.running.child.id()
    }
}
