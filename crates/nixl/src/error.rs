//! Errors, sorted as NIXL sorts them, since programs choose how to recover by the class.

use std::fmt::{self, Display};

use tensorweir_memory::ErrorKind;

/// The result of any fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// NIXL's class of a failure. In Python each is `nixl<Name>Error`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The request has never been started.
    NotPosted,
    /// An argument is wrong.
    InvalidParam,
    /// The engine, a device or the system refused.
    Backend,
    /// An agent or a registration is not known, or no longer.
    NotFound,
    /// Bytes from a peer cannot be understood.
    Mismatch,
    /// The call would be unsafe.
    NotAllowed,
    /// The request is still running.
    RepostActive,
    /// The peer died, closed or went silent.
    RemoteDisconnect,
    /// The transfer was stopped.
    Cancelled,
}

/// A failure, with a message that names its cause.
#[derive(Clone, Debug)]
pub struct Error {
    /// Its class.
    pub status: Status,
    message: String,
}

impl Status {
    /// An error of this class.
    pub fn error(self, message: impl Display) -> Error {
        Error { status: self, message: message.to_string() }
    }
}

impl From<tensorweir_memory::Error> for Error {
    fn from(error: tensorweir_memory::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid => Status::InvalidParam,
            ErrorKind::Access => Status::NotFound,
            ErrorKind::PeerLost | ErrorKind::PeerSilent => Status::RemoteDisconnect,
            ErrorKind::Cancelled => Status::Cancelled,
            ErrorKind::Mismatch => Status::Mismatch,
            _ => Status::Backend,
        };
        status.error(error)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

pub(crate) fn forked() -> Error {
    Status::Backend.error(tensorweir_memory::Error::forked("this agent"))
}
