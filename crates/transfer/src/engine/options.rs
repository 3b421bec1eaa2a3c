//! [`EngineOptions`], and which of them go together.

use std::time::Duration;

use tensorweir_memory::{Error, Result};

use crate::Path;

/// How to make an engine.
#[derive(Clone, Debug)]
pub struct EngineOptions {
    /// The address or name to listen on; `0.0.0.0` or `::` for all. By default, loopback.
    pub host: Option<String>,
    /// The TCP port. By default, any free one.
    pub port: u16,
    /// The paths that it may use, as owner and as caller. By default, all.
    pub transports: Vec<Path>,
    /// The NICs that it may use for RDMA, each as `mlx5_0` or with a port as `mlx5_0:1`. By default, all.
    pub nics: Option<Vec<String>>,
    /// How long a peer may make no progress before its transfers fail. By default, 30 s.
    pub timeout: Duration,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            host: None,
            port: 0,
            transports: Path::ALL.to_vec(),
            nics: None,
            timeout: Duration::from_secs(30),
        }
    }
}

impl EngineOptions {
    fn allows(&self, path: Path) -> bool {
        self.transports.contains(&path)
    }

    pub(super) fn needs_unix_socket(&self) -> bool {
        self.allows(Path::Shm) || self.allows(Path::CudaIpc)
    }

    /// RDMA is set up over TCP.
    pub(super) fn needs_tcp(&self) -> bool {
        self.allows(Path::Tcp) || self.allows(Path::Rdma)
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.transports.is_empty() {
            return Err(Error::invalid("transports must name at least one transport"));
        }
        if !self.needs_tcp() && (self.host.is_some() || self.port != 0) {
            return Err(Error::invalid("host and port need \"tcp\" among the transports"));
        }
        if self.timeout.is_zero() {
            return Err(Error::invalid("an engine's timeout must be more than zero"));
        }
        if !self.allows(Path::Rdma) && self.nics.as_ref().is_some_and(|nics| !nics.is_empty()) {
            return Err(Error::invalid("nics needs \"rdma\" among the transports"));
        }
        Ok(())
    }
}
