//! Waking an asyncio loop from a thread that may not take the GIL.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};
use tensorweir_memory::Lock;

struct Shared {
    event: OwnedFd,
    /// One entry for each waker that has woken and not been collected.
    rung: Lock<Vec<u64>>,
}

/// Weak, so that a waker that is never woken does not keep a finished loop's descriptor.
struct Ring(Weak<Shared>, u64);

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        let Some(shared) = self.0.upgrade() else { return };
        let mut rung = shared.rung.lock();
        rung.push(self.1);
        if rung.len() == 1 {
            let _ = rustix::io::write(&shared.event, &1u64.to_ne_bytes());
        }
    }
}

/// A descriptor that is readable while there are tokens to take.
#[pyclass(frozen, module = "tensorweir._native")]
pub(crate) struct Bell(Arc<Shared>);

impl Bell {
    pub(crate) fn waker(&self, token: u64) -> Waker {
        Arc::new(Ring(Arc::downgrade(&self.0), token)).into()
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Shared { event, rung: Lock::default() })))
    }

    fn fileno(&self) -> i32 {
        self.0.event.as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        let mut rung = self.0.rung.lock();
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
        std::mem::take(&mut rung)
    }
}
