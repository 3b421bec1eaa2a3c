//! [`DiskFile`]: reading and writing any range, through the page cache or past it.
//!
//! Direct I/O needs the address, the offset and the length aligned. What is aligned moves straight;
//! the rest goes through a buffer, as an aligned superset.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tensorweir_memory::Memory;
use tensorweir_memory::fork::Descriptor;

pub(super) const SECTOR_BYTES: usize = 4096;
/// Shorter blocks and parts use the page cache: a disk takes as long for them as for this much.
pub(super) const MIN_DIRECT_BYTES: usize = 64 << 10;
const BUFFER_BYTES: usize = 1 << 20;
/// What stays in a core's own cache between being read and being converted.
const HOT_BYTES: usize = 128 << 10;

/// Lends the calling thread's aligned buffer, which has a sector to spare at each end.
fn with_buffer<R>(body: impl FnOnce(&mut [u8]) -> R) -> R {
    thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
    BUFFER.with_borrow_mut(|buffer| {
        buffer.resize(BUFFER_BYTES + 3 * SECTOR_BYTES, 0);
        let skipped = buffer.as_ptr().align_offset(SECTOR_BYTES);
        body(&mut buffer[skipped..])
    })
}

#[derive(Debug)]
pub(super) struct DiskFile {
    file: Descriptor<File>,
    is_writable: bool,
    /// The same file, opened when direct I/O is first asked for. `None` if it cannot be.
    direct: OnceLock<Option<Descriptor<File>>>,
    refuses_direct: AtomicBool,
}

impl DiskFile {
    pub(super) fn new(file: File, is_writable: bool) -> io::Result<Self> {
        let file = Descriptor::open(|| Ok(file))?;
        Ok(Self { file, is_writable, direct: OnceLock::new(), refuses_direct: false.into() })
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    /// Runs `io` on the direct descriptor if that is wanted and works, and else on the plain one.
    fn attempt(
        &self,
        is_direct: bool,
        mut io: impl FnMut(&File, bool) -> io::Result<()>,
    ) -> io::Result<()> {
        let open = || {
            let path = format!("/proc/self/fd/{}", self.file.as_fd().as_raw_fd());
            let mut options = File::options();
            options.read(true).write(self.is_writable).custom_flags(libc::O_DIRECT);
            options.open(path).and_then(|file| Descriptor::open(|| Ok(file))).ok()
        };
        if is_direct
            && !self.refuses_direct.load(Relaxed)
            && let Some(direct) = self.direct.get_or_init(open)
        {
            match io(direct, true) {
                // The file system needs a coarser alignment, or cannot reach this kind of memory.
                Err(cause) if matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::EFAULT)) => {
                    self.refuses_direct.store(true, Relaxed);
                }
                result => return result,
            }
        }
        io(&self.file, false)
    }

    /// Fills a memory.
    pub(super) fn read(&self, offset: u64, into: &Memory, is_direct: bool) -> io::Result<()> {
        let len_bytes = into.len_bytes();
        self.attempt(is_direct, |file, is_direct| {
            let head = straight_part(into, offset, is_direct);
            head.read_file(file.as_fd(), offset)?;
            let done = head.len_bytes();
            let take = |at, bytes: &[u8]| into.write(done + at, bytes);
            read_pieces(file, is_direct, offset + done as u64, len_bytes - done, take)
        })
    }

    /// Hands a range to `take` piece by piece, each with its place in the range. Every piece but
    /// the last is whole sectors long.
    pub(super) fn read_with(
        &self,
        offset: u64,
        len_bytes: usize,
        is_direct: bool,
        mut take: impl FnMut(usize, &[u8]),
    ) -> io::Result<()> {
        self.attempt(is_direct, |file, is_direct| {
            read_pieces(file, is_direct, offset, len_bytes, &mut take)
        })
    }

    /// With `is_direct`, the offset must be aligned and the rest of the last sector unused.
    pub(super) fn write(&self, offset: u64, from: &Memory, is_direct: bool) -> io::Result<()> {
        let len_bytes = from.len_bytes();
        self.attempt(is_direct, |file, is_direct| {
            let head = straight_part(from, offset, is_direct);
            head.write_file(file.as_fd(), offset)?;
            (head.len_bytes()..len_bytes).step_by(BUFFER_BYTES).try_for_each(|at| {
                with_buffer(|buffer| {
                    let len = BUFFER_BYTES.min(len_bytes - at);
                    from.read(at, &mut buffer[..len]);
                    let sectors = &buffer[..len.next_multiple_of(SECTOR_BYTES)];
                    file.write_all_at(sectors, offset + at as u64)
                })
            })
        })
    }
}

/// The front of a memory that can move with no buffer.
fn straight_part(memory: &Memory, offset: u64, is_direct: bool) -> Memory {
    let is_aligned = (memory.as_ptr() as usize | offset as usize).is_multiple_of(SECTOR_BYTES);
    let len_bytes = match (is_direct, is_aligned) {
        (false, _) => memory.len_bytes(),
        (true, true) => memory.len_bytes() / SECTOR_BYTES * SECTOR_BYTES,
        (true, false) => 0,
    };
    memory.slice(0..len_bytes).expect("the range is inside")
}

fn read_pieces(
    file: &File,
    is_direct: bool,
    offset: u64,
    len_bytes: usize,
    mut take: impl FnMut(usize, &[u8]),
) -> io::Result<()> {
    let (step, align) = if is_direct { (BUFFER_BYTES, SECTOR_BYTES) } else { (HOT_BYTES, 1) };
    (0..len_bytes).step_by(step).try_for_each(|at| {
        with_buffer(|buffer| {
            let lead = ((offset + at as u64) % align as u64) as usize;
            let (start, needed) =
                (offset + at as u64 - lead as u64, lead + step.min(len_bytes - at));
            let mut done = 0;
            // The superset may reach past the end of the file.
            while done < needed {
                let room = &mut buffer[done..needed.next_multiple_of(align)];
                match file.read_at(room, start + done as u64) {
                    Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                    Ok(moved) => done += moved,
                    Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                    Err(cause) => return Err(cause),
                }
            }
            take(at, &buffer[lead..needed]);
            Ok(())
        })
    })
}
