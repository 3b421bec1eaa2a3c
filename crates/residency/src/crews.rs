//! The threads that load and store blocks.
//!
//! A crew's tasks may wait for those of [`FILES`], whose own wait for no other, so none can
//! deadlock. A queue holds only parts of transfers in flight, which each cache's policy bounds.

use tensorweir_memory::Crew;

/// Two copies in flight each way keep a link busy.
const COPY_THREADS: usize = 2;

/// Reads and writes files.
pub(crate) static FILES: Crew = Crew::new("tw-file", 4);
/// Brings blocks to a device.
pub(crate) static INWARD: Crew = Crew::new("tw-load", COPY_THREADS);
/// Takes blocks from a device. They wait for kernels, so they must not hold up loads.
pub(crate) static OUTWARD: Crew = Crew::new("tw-store", COPY_THREADS);
