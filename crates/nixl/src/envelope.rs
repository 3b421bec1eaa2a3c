//! Values as bytes that travel by the program's own means: a label, the value, and a checksum.

use serde::{Deserialize, Serialize};
use tensorweir_transfer::checksum;

use crate::{Result, Status};

pub(crate) struct Envelope {
    /// Ends with the version of the format.
    pub(crate) label: &'static [u8],
    pub(crate) what: &'static str,
    pub(crate) most_bytes: usize,
}

impl Envelope {
    pub(crate) fn seal(&self, value: &impl Serialize) -> Vec<u8> {
        let bytes = postcard::to_extend(value, self.label.to_vec());
        checksum::append(bytes.expect("plain data always encodes"))
    }

    pub(crate) fn open<'a, T: Deserialize<'a>>(&self, bytes: &'a [u8]) -> Result<T> {
        if bytes.len() > self.most_bytes {
            return Err(self.refuse(format_args!("it has more than {} bytes", self.most_bytes)));
        }
        if !bytes.starts_with(self.label) {
            return Err(
                self.refuse("it is not from this version of Tensorweir, which both ends must use")
            );
        }
        let body = checksum::strip(bytes).and_then(|checked| checked.strip_prefix(self.label));
        let body = body.ok_or_else(|| self.refuse(checksum::WRONG))?;
        postcard::from_bytes(body).map_err(|cause| self.refuse(cause))
    }

    pub(crate) fn refuse(&self, cause: impl std::fmt::Display) -> crate::Error {
        Status::Mismatch.error(format_args!("cannot read {}: {cause}", self.what))
    }
}
