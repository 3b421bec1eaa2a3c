//! Moving bytes between host [`Memory`] and files, with no copy in between.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::Memory;

/// Repeats `call`, which is given how much has moved, until all has.
fn move_all(len_bytes: usize, mut call: impl FnMut(usize) -> isize) -> io::Result<()> {
    let mut done = 0;
    while done < len_bytes {
        match usize::try_from(call(done)).map_err(|_| io::Error::last_os_error()) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(moved) => done += moved,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}

impl Memory {
    /// Fills all of it from a file, from `offset` there on.
    ///
    /// # Panics
    /// If the memory is read-only or on a device.
    pub fn read_file(&self, file: BorrowedFd<'_>, offset: u64) -> io::Result<()> {
        let (len, fd) = (self.len_bytes(), file.as_raw_fd());
        let to = self.expect_inside(0, len, true);
        // SAFETY: the range is the rest of this memory, which was checked to be writable.
        move_all(len, |done| unsafe {
            libc::pread64(fd, to.add(done).cast(), len - done, (offset + done as u64) as _)
        })
    }

    /// Writes all of it to a file, from `offset` there on.
    ///
    /// # Panics
    /// If the memory is on a device.
    pub fn write_file(&self, file: BorrowedFd<'_>, offset: u64) -> io::Result<()> {
        let (len, fd) = (self.len_bytes(), file.as_raw_fd());
        let from = self.expect_inside(0, len, false);
        // SAFETY: the range is the rest of this memory.
        move_all(len, |done| unsafe {
            libc::pwrite64(fd, from.add(done).cast(), len - done, (offset + done as u64) as _)
        })
    }
}
