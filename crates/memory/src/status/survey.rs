//! Finding the boards of this user's processes.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::board::{Board, LABEL};
use crate::{Error, Result};

/// A process that uses Tensorweir.
#[derive(Debug)]
pub struct Process {
    /// Its id, as this process's `/proc` has it.
    pub pid: u32,
    /// Tells it from an earlier process with that id.
    pub serial: u64,
    /// The short name that `ps` shows.
    pub name: String,
    /// Its arguments, with spaces between them.
    pub command: String,
    /// Whether a signal or a debugger has stopped it.
    pub is_stopped: bool,
    /// Its figures, unless its version of Tensorweir lays them out in another way.
    pub board: Option<Board>,
}

/// This user's processes that have made an engine or claimed anything, by pid.
pub fn processes() -> Result<Vec<Process>> {
    let listing = fs::read_link("/proc/self").and_then(|_| fs::read_dir("/proc"));
    let listing = listing.map_err(|cause| Error::system("list the processes in /proc", cause))?;
    let pids = listing.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut found: Vec<_> = pids.filter_map(Process::find).collect();
    found.sort_by_key(|process| process.pid);
    Ok(found)
}

fn is_board(link: &Path) -> bool {
    let is_named = |target: &str| target.strip_prefix("/memfd:") == Some(LABEL);
    fs::read_link(link)
        .is_ok_and(|target| is_named(target.to_string_lossy().trim_end_matches(" (deleted)")))
}

/// The descriptor may stand for anything by now, such as a device that minds being opened. So it is
/// first held without being opened, and looked at again.
fn open_board(link: &Path) -> Option<File> {
    let held = rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let link = PathBuf::from(format!("/proc/self/fd/{}", held.as_raw_fd()));
    is_board(&link).then(|| File::options().read(true).write(true).open(link).ok())?
}

impl Process {
    /// The process with this id, if it is this user's and has a board.
    pub fn find(pid: u32) -> Option<Self> {
        let (folder, user) = (PathBuf::from(format!("/proc/{pid}")), rustix::process::geteuid());
        let own = |found: fs::Metadata| (found.uid() == user.as_raw()).then_some(found);
        own(fs::metadata(&folder).ok()?)?;
        let text =
            |name| Some(String::from_utf8_lossy(&fs::read(folder.join(name)).ok()?).into_owned());
        let links = fs::read_dir(folder.join("fd")).ok()?.flatten().map(|entry| entry.path());
        links.filter(|link| is_board(link)).find_map(|link| {
            let file = open_board(&link)?;
            let serial = own(file.metadata().ok()?)?.ino();
            let (maker, board) = Board::open(&file)?;
            let status = text("status")?;
            let field = |key| status.lines().find_map(|line| line.strip_prefix(key));
            // A child that is about to exec, or another reader, has the descriptor too.
            let inner_pid = field("NSpid:").or(field("Pid:"))?.split_whitespace().last()?;
            (inner_pid.parse() == Ok(maker)).then_some(())?;
            Some(Self {
                pid,
                serial,
                name: text("comm")?.trim_end().to_owned(),
                command: text("cmdline")?.replace('\0', " ").trim_end().to_owned(),
                is_stopped: field("State:")?.trim_start().starts_with(['T', 't']),
                board,
            })
        })
    }
}
