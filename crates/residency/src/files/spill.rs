//! Spill files. They have no name, so nobody else can open them and they vanish with the process.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{FallocateFlags, fallocate, fstatfs};
use tensorweir_memory::space::Space;
use tensorweir_memory::{Bytes, Error, Lock, Memory, Result, warn_once};

use super::disk::{DiskFile, MIN_DIRECT_BYTES, SECTOR_BYTES};
use super::{Chunk, cut};

const TMPFS_MAGIC: u64 = 0x0102_1994;

struct SpillFile {
    disk: DiskFile,
    folder: PathBuf,
    space: Lock<Space>,
    /// How far it has been written.
    len_bytes: AtomicU64,
}

/// A cache's two files: short blocks are packed in one, and share no page with direct I/O.
pub(crate) struct Spill([Arc<SpillFile>; 2]);

/// Decided for a whole block, so that a short last chunk mixes no cached page into direct I/O.
fn is_long(len_bytes: usize) -> bool {
    len_bytes >= MIN_DIRECT_BYTES
}

/// `/tmp` is often memory, which would defeat the purpose.
fn default_folder() -> PathBuf {
    let (var, is_chosen) = (Path::new("/var/tmp"), std::env::var_os("TMPDIR").is_some());
    let is_usable = rustix::fs::access(var, rustix::fs::Access::WRITE_OK).is_ok();
    if is_usable && !is_chosen { var.into() } else { std::env::temp_dir() }
}

impl Spill {
    pub(crate) fn new(folder: Option<&Path>) -> Result<Self> {
        let folder = folder.map_or_else(default_folder, Path::to_owned);
        let open = || -> std::io::Result<_> {
            std::fs::create_dir_all(&folder)?;
            let file = tempfile::tempfile_in(&folder)?;
            // Some file systems have no modes.
            let _ = file.set_permissions(Permissions::from_mode(0o600));
            let (disk, space) = (DiskFile::new(file, true)?, Lock::new(Space::new(1 << 62)));
            Ok(Arc::new(SpillFile {
                disk,
                folder: folder.clone(),
                space,
                len_bytes: AtomicU64::new(0),
            }))
        };
        let files = open().and_then(|short| Ok([short, open()?]));
        let action = format_args!("make a spill file in {folder:?}");
        files.map(Self).map_err(|cause| Error::system(action, cause))
    }

    /// A range for a block.
    pub(crate) fn take(&self, len_bytes: usize) -> Arc<Spilled> {
        let is_long = is_long(len_bytes);
        let file = self.0[usize::from(is_long)].clone();
        // Space packs whole pages from its low end, so a short block's byte counts as one there.
        let (units, unit_bytes) =
            if is_long { (len_bytes.div_ceil(SECTOR_BYTES), SECTOR_BYTES) } else { (len_bytes, 1) };
        let key = file.space.lock().take((units.max(1) * SECTOR_BYTES) as u64, 0);
        let key = key.expect("no disk is that large");
        if key == 0
            && fstatfs(file.disk.file()).is_ok_and(|found| found.f_type as u64 == TMPFS_MAGIC)
        {
            warn_once!(
                "{:?} is a tmpfs, so blocks spilled there still take memory; give the cache a \
                 spill_dir on a disk",
                file.folder
            );
        }
        Arc::new(Spilled { file, key, offset: key / SECTOR_BYTES as u64 * unit_bytes as u64 })
    }
}

/// A block's range of a spill file, which is used again after this is dropped.
pub(crate) struct Spilled {
    file: Arc<SpillFile>,
    key: u64,
    offset: u64,
}

impl Drop for Spilled {
    fn drop(&mut self) {
        self.file.space.lock().give_back(self.key);
    }
}

impl Spilled {
    fn chunks(
        self: &Arc<Self>,
        memory: &Memory,
        verb: &'static str,
        io: impl Fn(&DiskFile, u64, &Memory) -> std::io::Result<()> + Copy + Send + 'static,
    ) -> Vec<Chunk> {
        let size = Bytes(memory.len_bytes() as u64);
        let chunk = |(at, part)| -> Chunk {
            let this = self.clone();
            Box::new(move || {
                io(&this.file.disk, this.offset + at as u64, &part).map_err(|cause| {
                    let folder = &this.file.folder;
                    Error::system(format_args!("{verb} a block of {size} in {folder:?}"), cause)
                })
            })
        };
        cut(memory).map(chunk).collect()
    }

    pub(crate) fn read(self: &Arc<Self>, into: &Memory, is_direct: bool) -> Vec<Chunk> {
        let is_direct = is_direct && is_long(into.len_bytes());
        self.chunks(into, "read back", move |disk, at, part| disk.read(at, part, is_direct))
    }

    pub(crate) fn write(self: &Arc<Self>, from: &Memory, is_direct: bool) -> Vec<Chunk> {
        let is_direct = is_direct && is_long(from.len_bytes());
        let end = self.offset + from.len_bytes() as u64;
        let is_new = self.file.len_bytes.fetch_max(end, Relaxed) < end;
        self.chunks(from, "spill", move |disk, at, part| {
            if is_new && part.len_bytes() >= MIN_DIRECT_BYTES {
                // Writes that lengthen a file take turns. Any error is the write's to report.
                let _ =
                    fallocate(disk.file(), FallocateFlags::empty(), at, part.len_bytes() as u64);
            }
            disk.write(at, part, is_direct)
        })
    }
}
