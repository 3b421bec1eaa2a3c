//! The thread of a pull: statuses, weights, statuses, until both readings are the same.
//!
//! It lets go of the target before it says that the pull is over.

use std::sync::atomic::{AtomicBool, Ordering::AcqRel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tensorweir_memory::wait::{Deadline, GaveUp};
use tensorweir_memory::{Completion, Device, Error, ErrorKind, Lock, Memory, Result, warn};
use tensorweir_transfer::{Engine, Op, Path, Tensor, Tensors, Transfer};

use crate::version::{Obstacle, STATUS_BYTES, agreed};
use crate::{Manifest, PullOptions};

/// Statuses are read again after an eighth of the time waited so far, within these bounds.
const PAUSES: (Duration, Duration) = (Duration::from_micros(200), Duration::from_millis(20));

#[derive(Default)]
struct State {
    stopped: Option<Error>,
    transfer: Option<Arc<Transfer>>,
    has_written: bool,
    paths: Vec<Path>,
}

/// What a pull's thread shares with its caller.
pub(super) struct Progress {
    pub(super) completion: Completion,
    version: OnceLock<u64>,
    state: Lock<State>,
    /// Set by whichever comes first: the end, or the caller's letting go without having looked.
    half_forgotten: AtomicBool,
}

impl Progress {
    pub(super) fn outcome(&self) -> Option<Result<u64>> {
        Some(self.completion.outcome()?.map(|()| *self.version.wait()))
    }

    pub(super) fn wait(&self, deadline: &mut Deadline) -> Result<(), GaveUp> {
        self.completion.signal().sleep(deadline, || self.completion.has_fired())
    }

    /// Has it fail with `reason` unless it succeeds anyway, and waits for its end.
    pub(super) fn stop(&self, reason: Error) {
        let mut state = self.state.lock();
        state.stopped.get_or_insert(reason);
        let transfer = state.transfer.clone();
        drop(state);
        transfer.inspect(|transfer| transfer.cancel());
        self.completion.signal().notify_all();
        let _ = self.wait(&mut Deadline::at(None));
    }

    fn stopped(&self) -> Option<Error> {
        self.state.lock().stopped.clone()
    }

    pub(super) fn has_written(&self) -> bool {
        self.state.lock().has_written
    }

    pub(super) fn paths(&self) -> Vec<Path> {
        let state = self.state.lock();
        Path::ALL.iter().copied().filter(|path| state.paths.contains(path)).collect()
    }

    pub(super) fn forget(&self) {
        if self.half_forgotten.swap(true, AcqRel)
            && let Some(Err(error)) = self.outcome()
        {
            warn(format_args!("a pull that nobody waited for failed: {error}"));
        }
    }
}

pub(super) struct Run {
    progress: Arc<Progress>,
    engine: Engine,
    /// Where the ranks' statuses are read to, and the reads.
    statuses: (Memory, Vec<Op>),
    batches: Vec<Vec<Op>>,
    min_version: u64,
    timeout: Duration,
    /// The last thing that was in the way.
    obstacle: Option<Obstacle>,
}

impl Run {
    pub(super) fn start(
        engine: Engine,
        manifests: &[Manifest],
        batches: Vec<Vec<Op>>,
        PullOptions { min_version, timeout, after }: PullOptions,
    ) -> Result<Arc<Progress>> {
        let memory = Device::Cpu.allocate(manifests.len() * STATUS_BYTES, "pulled weights")?;
        let read = |(rank, manifest): (usize, &Manifest)| {
            let slot = memory.slice(rank * STATUS_BYTES..(rank + 1) * STATUS_BYTES);
            let slot = Tensors::from(Tensor::from(slot.expect("each rank has one")));
            // The weights are read after the statuses, so they too wait for the events.
            let events = after.iter().filter(|_| rank == 0).cloned();
            Op::read(manifest.status(), events.fold(slot, Tensors::after))
        };
        let reads = manifests.iter().enumerate().map(read).collect();
        let progress = Arc::new(Progress {
            completion: Completion::new(1),
            version: OnceLock::new(),
            state: Lock::default(),
            half_forgotten: false.into(),
        });
        let timeout = timeout.map_or_else(|| engine.timeout(), Ok)?;
        let run = Self {
            progress: progress.clone(),
            engine,
            statuses: (memory, reads),
            batches,
            min_version,
            timeout,
            obstacle: None,
        };
        let thread = std::thread::Builder::new().name("tw-pull".to_owned()).spawn(|| run.run());
        thread.map(|_| progress).map_err(|cause| Error::system("start a thread", cause))
    }

    fn run(mut self) {
        let (outcome, progress) = (self.pull(), self.progress.clone());
        match outcome {
            Ok(version) => drop(progress.version.set(version)),
            Err(cause) => progress.completion.fail(self.explain(&cause)),
        }
        drop(self);
        progress.completion.fire(|| ());
        progress.forget();
    }

    fn explain(&self, cause: &Error) -> Error {
        let is_late = matches!(cause.kind(), ErrorKind::TimedOut | ErrorKind::Mismatch);
        let why = self.obstacle.as_ref().filter(|_| is_late).map(|it| format!(": {it}"));
        let target = match self.progress.has_written() {
            true => "the target is partly overwritten, and must be pulled again before it is used",
            false => "the target is as it was, not partly overwritten",
        };
        Error::new(cause.kind(), format_args!("{cause}{}; {target}", why.unwrap_or_default()))
    }

    fn pull(&mut self) -> Result<u64> {
        let (mut before, mut hindered_since, mut overtaken) = (self.read_statuses()?, None, 0);
        loop {
            let obstacle = match agreed(&before, self.min_version) {
                Ok(version) => {
                    self.obstacle.take_if(|_| overtaken == 0);
                    self.batches.iter().try_for_each(|batch| self.transfer(batch, true))?;
                    if self.read_statuses()? == before {
                        return Ok(version);
                    }
                    overtaken += 1;
                    Obstacle::Pending(format!(
                        "{overtaken} attempts were overtaken by updates, which leave too little \
                         time between them"
                    ))
                }
                Err(obstacle) => obstacle,
            };
            let waited = hindered_since.get_or_insert_with(Instant::now).elapsed();
            let kind = match self.obstacle.insert(obstacle) {
                Obstacle::Failure(_) => {
                    return Err(Error::new(ErrorKind::Mismatch, "there is no version to pull"));
                }
                Obstacle::Disagreement(_) => ErrorKind::Mismatch,
                Obstacle::Pending(_) => ErrorKind::TimedOut,
            };
            if waited >= self.timeout {
                let message = format!("no version could be pulled in {:?}", self.timeout);
                return Err(Error::new(kind, message));
            }
            let pause =
                &mut Deadline::at(Some(Instant::now() + (waited / 8).clamp(PAUSES.0, PAUSES.1)));
            let _ = self
                .progress
                .completion
                .signal()
                .sleep(pause, || self.progress.stopped().is_some());
            before = self.read_statuses()?;
        }
    }

    fn read_statuses(&self) -> Result<Vec<u8>> {
        let (memory, reads) = &self.statuses;
        self.transfer(reads, false).map(|()| memory.to_vec())
    }

    fn transfer(&self, reads: &[Op], is_of_weights: bool) -> Result<()> {
        self.progress.stopped().map_or(Ok(()), Err)?;
        let transfer = Arc::new(self.engine.submit(reads.iter().cloned(), None)?);
        let mut state = self.progress.state.lock();
        state.transfer = Some(transfer.clone());
        state.has_written |= is_of_weights;
        let is_stopped = state.stopped.is_some();
        drop(state);
        if is_stopped {
            transfer.cancel();
        }
        let outcome = transfer.wait();
        let mut state = self.progress.state.lock();
        state.transfer = None;
        for path in transfer.paths().into_iter().filter(|_| is_of_weights) {
            if !state.paths.contains(&path) {
                state.paths.push(path);
            }
        }
        outcome.map_err(|cause| state.stopped.clone().unwrap_or(cause))
    }
}
