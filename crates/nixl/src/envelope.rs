//! Values as bytes that travel by the program's own means: a label, the value, and a checksum.

use serde::{Deserialize, Serialize};

use crate::{Result, Status};

const CHECKSUM_BYTES: usize = 8;

pub(crate) struct Envelope {
    /// Ends with the version of the format.
    pub(crate) label: &'static [u8],
    pub(crate) what: &'static str,
    pub(crate) most_bytes: usize,
}

impl Envelope {
    pub(crate) fn seal(&self, value: &impl Serialize) -> Vec<u8> {
        let mut bytes =
            postcard::to_extend(value, self.label.to_vec()).expect("plain data always encodes");
        let checksum = blake3::hash(&bytes);
        bytes.extend(&checksum.as_bytes()[..CHECKSUM_BYTES]);
        bytes
    }

    pub(crate) fn open<'a, T: Deserialize<'a>>(&self, bytes: &'a [u8]) -> Result<T> {
        if bytes.len() > self.most_bytes {
            return Err(self.refuse(format_args!("it has more than {} bytes", self.most_bytes)));
        }
        let body = bytes.strip_prefix(self.label).ok_or_else(|| {
            self.refuse("it is not from this version of Tensorweir, which both ends must use")
        })?;
        let checksum = blake3::hash(&bytes[..bytes.len().saturating_sub(CHECKSUM_BYTES)]);
        let body = body
            .strip_suffix(&checksum.as_bytes()[..CHECKSUM_BYTES])
            .ok_or_else(|| self.refuse("it was cut or changed on its way"))?;
        postcard::from_bytes(body).map_err(|cause| self.refuse(cause))
    }

    pub(crate) fn refuse(&self, cause: impl std::fmt::Display) -> crate::Error {
        Status::Mismatch.error(format_args!("cannot read {}: {cause}", self.what))
    }
}
