//! Claims that all of a user's processes on a host count together, since they share its NICs.
//!
//! Each process keeps its balance of an account in a file, which it holds locked. A file that is not
//! locked belongs to a process that has died, so its claims have lapsed. Nobody ever waits for a lock:
//! a process publishes a claim first and reads the others' then, so of two that race for the last of
//! something, at least one is refused.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::Resource;
use crate::fork::Descriptor;

/// Every file is this long, and is replaced by one write.
const RECORD_BYTES: usize = 512;
const MAX_NAME_CHARS: usize = 32;

/// What another process holds.
pub(super) struct Share {
    pub(super) pid: u32,
    pub(super) used: u64,
    pub(super) holders: Vec<(String, u64)>,
}

/// This process's file for one account.
#[derive(Debug)]
pub(super) struct Record {
    file: Descriptor<File>,
    folder: PathBuf,
    name: String,
}

fn folder_path() -> PathBuf {
    format!("/dev/shm/tensorweir-{}", rustix::process::geteuid().as_raw()).into()
}

/// This user's folder, which nobody else may have made or may enter.
fn folder() -> io::Result<PathBuf> {
    let (path, user) = (folder_path(), rustix::process::geteuid().as_raw());
    let made = DirBuilder::new().mode(0o700).create(&path);
    let found = fs::symlink_metadata(&path).map_err(|cause| made.err().unwrap_or(cause))?;
    if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
        return Err(io::Error::other(format!("{} is not this user's alone", path.display())));
    }
    Ok(path)
}

fn prefix(resource: Resource, device: &str) -> String {
    let device: String = device.bytes().map(|byte| format!("{byte:02x}")).collect();
    format!("{}.{device}.", resource.name())
}

/// The account that a file's name stands for.
fn account_of(name: &str) -> Option<(Resource, String)> {
    let mut parts = name.split('.');
    let (resource, digits) = (parts.next()?.parse().ok()?, parts.next()?);
    let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
    let device = (0..digits.len()).step_by(2).map(byte).collect::<Option<_>>()?;
    Some((resource, String::from_utf8(device).ok()?))
}

impl Record {
    pub(super) fn new(resource: Resource, device: &str) -> io::Result<Self> {
        let (folder, prefix) = (folder()?, prefix(resource, device));
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let name = format!("{prefix}{:x}", u64::from_ne_bytes(random));
        // Locked before it has a name that others look at.
        let unnamed = folder.join(format!(".{name}"));
        let file = Descriptor::open(|| File::create_new(&unnamed))?;
        let named = file.lock().and_then(|()| fs::rename(&unnamed, folder.join(&name)));
        named.inspect_err(|_| drop(fs::remove_file(&unnamed)))?;
        Ok(Self { file, folder, name })
    }

    /// Replaces what the others see of this process.
    pub(super) fn publish(&self, used: u64, holders: &[(String, u64)]) -> io::Result<()> {
        let mut record = used.to_ne_bytes().to_vec();
        let mut text = std::process::id().to_string();
        for (name, held) in holders.iter().take(3) {
            let name: String = name.chars().filter(|&it| it != '\0').take(MAX_NAME_CHARS).collect();
            let _ = write!(text, "\0{held} {name}");
        }
        record.extend(text.as_bytes());
        record.resize(RECORD_BYTES, 0);
        self.file.write_all_at(&record, 0)
    }
}

/// What the other processes that live hold. The files of the dead are removed.
pub(super) fn others(
    resource: Resource,
    device: &str,
    own: Option<&Record>,
) -> io::Result<Vec<Share>> {
    let (mut shares, prefix) = (Vec::new(), prefix(resource, device));
    for entry in fs::read_dir(folder()?)? {
        let entry = entry?;
        let is_other =
            |name: &str| name.starts_with(&prefix) && own.is_none_or(|own| own.name != name);
        if !entry.file_name().to_str().is_some_and(is_other) {
            continue;
        }
        shares.extend(read(&entry.path())?);
    }
    Ok(shares)
}

/// The share in a file, unless its process has died. The file is then removed.
fn read(path: &Path) -> io::Result<Option<Share>> {
    let file = match File::open(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    if file.try_lock_shared().is_ok() {
        let _ = fs::remove_file(path);
        return Ok(None);
    }
    let mut record = Vec::with_capacity(RECORD_BYTES);
    file.take(RECORD_BYTES as u64).read_to_end(&mut record)?;
    Ok(parse(&record))
}

/// What some processes hold of one resource on one NIC.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostTotal {
    /// Their sum.
    pub used: u64,
    /// How many they are.
    pub processes: usize,
}

/// The totals that claims on NICs are checked against. The files of the dead are removed.
pub fn host_totals() -> io::Result<BTreeMap<(Resource, String), HostTotal>> {
    let mut totals = BTreeMap::<_, HostTotal>::new();
    if !folder_path().exists() {
        return Ok(totals);
    }
    for entry in fs::read_dir(folder()?)? {
        let entry = entry?;
        if let Some(account) = entry.file_name().to_str().and_then(account_of)
            && let Some(share) = read(&entry.path())?
        {
            let total = totals.entry(account).or_default();
            total.used = total.used.saturating_add(share.used);
            total.processes += 1;
        }
    }
    Ok(totals)
}

/// Tries what it takes to count a NIC across processes, and returns the folder for it.
pub fn check_sharing() -> io::Result<PathBuf> {
    let record = Record::new(Resource::NicEntries, "")?;
    record.publish(0, &[]).map(|()| record.folder.clone())
}

/// The names may be torn by a write, and only ever explain a refusal.
fn parse(record: &[u8]) -> Option<Share> {
    let (used, text) = record.split_first_chunk()?;
    let text = String::from_utf8_lossy(text);
    let mut fields = text.split('\0');
    let pid = fields.next()?.parse().unwrap_or(0);
    let holder = |field: &str| {
        let (held, name) = field.split_once(' ')?;
        Some((name.to_owned(), held.parse().ok()?))
    };
    Some(Share {
        pid,
        used: u64::from_ne_bytes(*used),
        holders: fields.filter_map(holder).collect(),
    })
}

impl Drop for Record {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.folder.join(&self.name));
    }
}
