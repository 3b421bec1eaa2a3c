//! Living with the GIL, which no runtime thread ever takes.
//!
//! What needs it, releasing a tensor or logging, becomes a *chore*. Chores are done when one of our
//! calls returns, or else by the main thread as a pending call. They are never done in place, where
//! a `__del__` could run under one of the engine's locks.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::fmt::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use tensorweir_memory::fork::PerProcess;
use tensorweir_memory::{Lock, wait};
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::errors::OrRaise;

/// Messages beyond this, with no chance to log them, are dropped.
const MAX_WARNINGS: usize = 1024;

#[derive(Default)]
struct Chores {
    garbage: Vec<Box<dyn Send>>,
    warnings: Vec<String>,
    is_scheduled: bool,
}

static HAS_CHORES: AtomicBool = AtomicBool::new(false);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IN_CALL: Cell<bool> = const { Cell::new(false) };
    static INTERRUPT: Cell<Option<PyErr>> = const { Cell::new(None) };
}

fn chores() -> &'static Lock<Chores> {
    static CHORES: PerProcess<Lock<Chores>> = PerProcess::new();
    CHORES.get_or_init(Lock::default)
}

#[allow(unsafe_code)]
fn add_chore(add: impl FnOnce(&mut Chores)) {
    extern "C" fn pending(_: *mut c_void) -> c_int {
        chores().lock().is_scheduled = false;
        Python::try_attach(do_chores);
        0
    }
    let mut chores = chores().lock();
    add(&mut chores);
    HAS_CHORES.store(true, Relaxed);
    if !IN_CALL.get() && !chores.is_scheduled && !IS_EXITING.load(Relaxed) {
        // SAFETY: this call needs no GIL, only a live interpreter. `at_exit` runs before the
        // interpreter is torn down, and takes the lock that we hold.
        chores.is_scheduled =
            unsafe { pyo3::ffi::Py_AddPendingCall(Some(pending), std::ptr::null_mut()) } == 0;
    }
}

/// Releases the tensors that the engine has let go of, and logs its warnings.
pub(crate) fn do_chores(py: Python<'_>) {
    if !HAS_CHORES.swap(false, Relaxed) {
        return;
    }
    let mut chores = chores().lock();
    let (garbage, warnings) =
        (std::mem::take(&mut chores.garbage), std::mem::take(&mut chores.warnings));
    drop(chores);
    drop(garbage);
    for warning in warnings {
        let logger = py
            .import("logging")
            .and_then(|logging| logging.call_method1("getLogger", ("tensorweir",)));
        if let Err(failure) =
            logger.and_then(|logger| logger.call_method1("warning", ("%s", warning)))
        {
            failure.write_unraisable(py, None);
        }
    }
}

/// A value that may be dropped on any thread, and is really dropped under the GIL.
pub(crate) struct Deferred<T: Send + 'static>(Option<Box<T>>);

impl<T: Send> Deferred<T> {
    pub(crate) fn new(value: Box<T>) -> Self {
        Self(Some(value))
    }

    pub(crate) fn get(&self) -> &T {
        self.0.as_ref().expect("it is taken only on drop")
    }
}

impl<T: Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            add_chore(|chores| chores.garbage.push(value));
        }
    }
}

/// Runs the body of a call from Python, and then the chores.
pub(crate) fn call<R>(py: Python<'_>, body: impl FnOnce() -> R) -> R {
    let outer = IN_CALL.replace(true);
    let result = body();
    IN_CALL.set(outer);
    do_chores(py);
    result
}

/// Runs a call that may wait: without the GIL, and answering signals such as Ctrl-C.
pub(crate) fn blocking<R: Send>(
    py: Python<'_>,
    body: impl FnOnce() -> tensorweir::Result<R> + Send,
) -> PyResult<R> {
    fn interrupted() -> bool {
        // Chores run Python code, which would take a pending signal and have nobody to raise it to.
        let check = |py: Python<'_>| py.check_signals().map(|()| do_chores(py)).err();
        Python::try_attach(check).flatten().map(|raised| INTERRUPT.set(Some(raised))).is_some()
    }
    let result = call(py, || py.detach(|| wait::interruptible(interrupted, body)));
    INTERRUPT.take().map_or_else(|| result.or_raise(py), Err)
}

#[pyfunction]
fn at_exit(py: Python<'_>) {
    let chores = chores().lock();
    IS_EXITING.store(true, Relaxed);
    drop(chores);
    do_chores(py);
}

pub(crate) fn install(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let _ = tracing::subscriber::set_global_default(ToLogging);
    module
        .py()
        .import("atexit")?
        .call_method1("register", (wrap_pyfunction!(at_exit, module)?,))?;
    Ok(())
}

/// Passes warnings to the logger `tensorweir`.
struct ToLogging;

impl Subscriber for ToLogging {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = String::new();
        event.record(&mut |_: &tracing::field::Field, value: &dyn fmt::Debug| {
            let _ = write!(message, "{value:?}");
        });
        add_chore(|chores| {
            if chores.warnings.len() < MAX_WARNINGS {
                chores.warnings.push(message);
            }
        });
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
