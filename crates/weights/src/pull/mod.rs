//! [`Puller`] and [`Pull`]: a worker's side.

mod run;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use run::{Progress, Run};
use tensorweir_memory::fork::ForkGuard;
use tensorweir_memory::wait::{Deadline, GaveUp};
use tensorweir_memory::{Error, ErrorKind, Event, Lock, Result};
use tensorweir_transfer::{Engine, Path};

use crate::layout::Layout;
use crate::plan::Plan;
use crate::{Manifest, Weight};

/// How to pull.
#[derive(Clone, Debug, Default)]
pub struct PullOptions {
    /// Waits for this version or a later one.
    pub min_version: u64,
    /// How long to wait and try again when there is no whole version. By default, the engine's.
    pub timeout: Option<Duration>,
    /// What must have passed before the target is touched.
    pub after: Vec<Event>,
}

/// Pulls from the ranks of one trainer. It keeps its last plan, so keep it from step to step.
pub struct Puller {
    manifests: Vec<Manifest>,
    last: Lock<Option<(Layout, Arc<Plan>)>>,
}

impl Puller {
    /// Takes the manifest of every rank. Errors number the trainers in this order.
    pub fn new(manifests: impl IntoIterator<Item = Manifest>) -> Result<Self> {
        let manifests: Vec<_> = manifests.into_iter().collect();
        if manifests.is_empty() {
            return Err(Error::invalid("a pull needs at least one manifest"));
        }
        Ok(Self { manifests, last: Lock::default() })
    }

    /// Starts to fill the target, in place. What is published and not in the target is left out.
    ///
    /// An error here means that nothing has moved, and lists every weight that does not match.
    pub fn pull(&self, engine: &Engine, target: &[Weight], options: PullOptions) -> Result<Pull> {
        let engine = engine.borrowed()?;
        let (layout, tensors) = Layout::of(target)?;
        layout.check_writable(&tensors)?;
        let plan = self.plan(layout)?;
        let progress = Run::start(engine, &self.manifests, plan.batches(&tensors), options)?;
        Ok(Pull {
            progress: ForkGuard::new(progress),
            len_bytes: plan.len_bytes,
            seen: false.into(),
        })
    }

    fn plan(&self, target: Layout) -> Result<Arc<Plan>> {
        if let Some((_, plan)) = self.last.lock().as_ref().filter(|(known, _)| *known == target) {
            return Ok(plan.clone());
        }
        let plan = Arc::new(Plan::new(&self.manifests, &target)?);
        *self.last.lock() = Some((target, plan.clone()));
        Ok(plan)
    }
}

impl fmt::Debug for Puller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Puller({} manifests)", self.manifests.len())
    }
}

/// A pull that has started. Wait for it, or await it, to learn the version that the target has.
///
/// Dropping it does not stop it: it runs on, holds its memory, and logs a failure.
#[must_use = "a pull can fail; wait for it or await it"]
pub struct Pull {
    progress: ForkGuard<Arc<Progress>>,
    len_bytes: u64,
    /// Whether the caller knows how it ended, or ended it.
    seen: AtomicBool,
}

impl Pull {
    fn progress(&self) -> Result<&Progress> {
        self.progress.get().map(Arc::as_ref).ok_or_else(|| Error::forked("this pull"))
    }

    /// Whether it is over, well or badly. Waiting then tells which, at once.
    pub fn is_done(&self) -> bool {
        self.progress.get().is_none_or(|progress| progress.completion.has_fired())
    }

    /// The version that the target has, if the pull has succeeded.
    pub fn version(&self) -> Option<u64> {
        self.progress.get()?.outcome()?.ok()
    }

    /// Waits until it is over. An error says whether the target is partly overwritten.
    pub fn wait(&self) -> Result<u64> {
        self.wait_timeout(None)
    }

    /// Waits until it is over, and cancels it when the time is up.
    pub fn wait_timeout(&self, timeout: impl Into<Option<Duration>>) -> Result<u64> {
        let (progress, timeout) = (self.progress()?, timeout.into());
        self.seen.store(true, Relaxed);
        match progress.wait(&mut Deadline::after(timeout)) {
            Ok(()) => {}
            Err(GaveUp::Interrupted) => self.cancel(),
            Err(GaveUp::TimedOut) => {
                let message = format!("the pull timed out after {:?}", timeout.unwrap_or_default());
                progress.stop(Error::new(ErrorKind::TimedOut, message));
            }
        }
        progress.outcome().expect("the pull is over")
    }

    /// Stops it, and returns once it no longer touches the target.
    pub fn cancel(&self) {
        if let Some(progress) = self.progress.get() {
            self.seen.store(true, Relaxed);
            progress.stop(Error::new(ErrorKind::Cancelled, "the pull was cancelled"));
        }
    }

    /// Whether it has begun to write the target, and has not succeeded.
    pub fn is_partly_overwritten(&self) -> bool {
        self.version().is_none() && self.progress.get().is_some_and(|it| it.has_written())
    }

    /// The paths that the weights have taken, the most preferred first.
    pub fn paths(&self) -> Vec<Path> {
        self.progress.get().map_or_else(Vec::new, |progress| progress.paths())
    }

    /// The bytes that it moves, if no update overtakes it.
    pub fn len_bytes(&self) -> u64 {
        self.len_bytes
    }
}

impl Future for &Pull {
    type Output = Result<u64>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<u64>> {
        let progress = self.progress()?;
        progress.completion.wake_when_fired(context.waker());
        let Some(outcome) = progress.outcome() else { return Poll::Pending };
        self.seen.store(true, Relaxed);
        Poll::Ready(outcome)
    }
}

impl Future for Pull {
    type Output = Result<u64>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<u64>> {
        Pin::new(&mut &*self).poll(context)
    }
}

impl Drop for Pull {
    fn drop(&mut self) {
        if let Some(progress) = self.progress.get()
            && !self.seen.load(Relaxed)
        {
            progress.forget();
        }
    }
}

impl fmt::Debug for Pull {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = self.progress.get().and_then(|progress| progress.outcome());
        write!(f, "Pull({} bytes, {outcome:?})", self.len_bytes)
    }
}
