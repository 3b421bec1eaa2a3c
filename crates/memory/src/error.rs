//! The one error type: a kind to match on, and a message that names the cause.

use std::fmt::{self, Display};
use std::io;
use std::sync::{Arc, OnceLock};

/// The result of any fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong. Nothing has moved.
    Invalid,
    /// The key is wrong, the handle is read-only, or the thing is closed.
    Access,
    /// The peer died, closed or cannot be reached.
    PeerLost,
    /// The peer made no progress for the engine's timeout.
    PeerSilent,
    /// The caller's own time limit passed.
    TimedOut,
    /// The caller cancelled, or was interrupted.
    Cancelled,
    /// A limit, ours or the system's, would be passed.
    Resource,
    /// The two ends disagree, as on the protocol version.
    Mismatch,
    /// The object belongs to the process that this one was forked from.
    Forked,
    /// A GPU or its driver is missing, or has failed.
    Device,
    /// The operating system refused for another reason.
    System,
}

/// A failure, cheap to clone since one cause can fail many transfers.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    may_still_land: bool,
}

impl Error {
    /// An error of this kind.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string().into(), may_still_land: false }
    }

    /// A wrong argument.
    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// A name that is none of the `known` ones of its kind, such as a setting or a transport.
    #[doc(hidden)]
    pub fn unknown<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let known: Vec<_> = known.into_iter().collect();
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        Self::invalid(format_args!("there is no {what} {name:?}; there are: {known}"))
    }

    /// A use of something that has been closed.
    #[doc(hidden)]
    pub fn closed(what: impl Display) -> Self {
        Self::new(ErrorKind::Access, format_args!("{what} is closed"))
    }

    /// A use, in a forked child, of something that its parent made.
    #[doc(hidden)]
    pub fn forked(what: &str) -> Self {
        Self::new(ErrorKind::Forked, format_args!("{what} belongs to the process that called fork"))
    }

    /// A wait that gave up on an interrupt, such as Ctrl-C.
    #[doc(hidden)]
    pub fn interrupted() -> Self {
        Self::new(ErrorKind::Cancelled, "the wait was interrupted")
    }

    /// A system call that failed while trying to do `action`.
    pub fn system(action: impl Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let (kind, remedy) = match cause.raw_os_error() {
            Some(libc::EMFILE) => (ErrorKind::Resource, "; raise the limit with `ulimit -n`"),
            Some(libc::ENFILE | libc::ENOMEM | libc::ENOSPC | libc::EAGAIN) => {
                (ErrorKind::Resource, "")
            }
            _ => (ErrorKind::System, ""),
        };
        Self::new(kind, format_args!("cannot {action}: {cause}{remedy}"))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether a peer never confirmed the end of a write, so that its bytes may yet arrive.
    pub fn may_still_land(&self) -> bool {
        self.may_still_land
    }

    /// Marks this as the failure of a write whose target did not answer.
    #[must_use]
    pub fn unconfirmed(self) -> Self {
        Self { may_still_land: true, ..self }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if self.may_still_land {
            f.write_str("; the peer did not answer, so the write may still be applied")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}

static DIVERTED: OnceLock<fn(String)> = OnceLock::new();

/// Sends every later warning to `sink`. It is for the command, which owns its process.
pub fn divert_warnings(sink: fn(String)) {
    let _ = DIVERTED.set(sink);
}

/// Warns through `tracing`, or on standard error in a program that has no subscriber.
pub fn warn(message: impl Display) {
    if let Some(sink) = DIVERTED.get() {
        return sink(message.to_string());
    }
    if tracing::dispatcher::get_default(|current| current.is::<tracing::subscriber::NoSubscriber>())
    {
        use io::Write;
        let _ = writeln!(io::stderr(), "tensorweir: {message}");
    } else {
        tracing::warn!("{message}");
    }
}

/// Warns the first time that this line runs in a process.
#[macro_export]
macro_rules! warn_once {
    ($($message:tt)*) => {{
        static WARNED: $crate::fork::Once = $crate::fork::Once::new();
        if WARNED.is_first() {
            $crate::warn(format_args!($($message)*));
        }
    }};
}
