//! Memory that is filled with a pattern at one end, and checked against it at the other.

use std::fmt::{self, Display};
use std::ops::Range;
use std::str::FromStr;

use crate::{Bytes, Device, Error, ErrorKind, Memory, Result};

/// Small enough to stay in a core's cache between being made and being copied.
const PIECE_BYTES: usize = 256 << 10;
const HOLDER: &str = "tensorweir bench";

/// A kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cli) enum Place {
    Pool,
    /// From the program's own allocator, as numpy's and torch's tensors are.
    Plain,
    Gpu(Device),
}

impl FromStr for Place {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match (name.trim().to_lowercase().as_str(), name.parse::<Device>()) {
            ("pool", _) => Ok(Self::Pool),
            ("plain", _) => Ok(Self::Plain),
            (_, Ok(device)) if !device.is_host() => Ok(Self::Gpu(device)),
            _ => Err(Error::invalid("the kinds of memory are pool, plain, cuda and cuda:N")),
        }
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pool => f.write_str("pool"),
            Self::Plain => f.write_str("plain"),
            Self::Gpu(device) => device.fmt(f),
        }
    }
}

/// The bytes of a range that starts at a whole word. Every word depends on its place and the seed.
fn pattern(seed: u64, range: &Range<usize>) -> Vec<u8> {
    let mix = |number: u64| {
        let spread = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        spread ^ spread >> 29
    };
    let (mut bytes, first) = (vec![0; range.len().next_multiple_of(8)], range.start as u64 / 8);
    let first = first.wrapping_add(mix(seed));
    for (index, word) in bytes.chunks_exact_mut(8).enumerate() {
        word.copy_from_slice(&mix(first.wrapping_add(index as u64)).to_le_bytes());
    }
    bytes.truncate(range.len());
    bytes
}

pub(in crate::cli) struct Buffer {
    pub(in crate::cli) memory: Memory,
}

impl Buffer {
    /// With every page committed.
    pub(in crate::cli) fn new(place: Place, len_bytes: usize) -> Result<Self> {
        let memory = match place {
            Place::Pool => Device::Cpu.allocate(len_bytes, HOLDER)?,
            Place::Gpu(device) => device.allocate(len_bytes, HOLDER)?,
            Place::Plain => {
                let (wanted, free) = (Bytes(len_bytes as u64), Bytes(Device::Cpu.free_bytes()?));
                let mut bytes = Vec::new();
                if wanted.0 > free.0 || bytes.try_reserve_exact(len_bytes).is_err() {
                    let message =
                        format!("cannot allocate {wanted}: {free} of memory is available");
                    return Err(Error::new(ErrorKind::Resource, message));
                }
                bytes.resize(len_bytes, 1);
                bytes.into()
            }
        };
        Ok(Self { memory })
    }

    /// Calls `visit` with each piece of the first bytes, its offset, and its pattern.
    fn each_piece(
        &self,
        seed: u64,
        len_bytes: usize,
        mut visit: impl FnMut(&Memory, usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        (0..len_bytes).step_by(PIECE_BYTES).try_for_each(|start| {
            let range = start..len_bytes.min(start + PIECE_BYTES);
            let piece = self.memory.slice(range.clone());
            let piece = piece.ok_or_else(|| Error::invalid("the range is beyond the buffer"))?;
            visit(&piece, start, &pattern(seed, &range))
        })
    }

    pub(in crate::cli) fn fill(&self, seed: u64, len_bytes: usize) -> Result<()> {
        let mut stream = self.memory.device().stream()?;
        self.each_piece(seed, len_bytes, |piece, _, bytes| {
            if piece.device().is_host() {
                piece.write(0, bytes);
                return Ok(());
            }
            stream.upload(piece, bytes).and_then(|()| stream.finish())
        })
    }

    /// Fails at the first byte that is not as `fill` would have made it.
    pub(in crate::cli) fn check(&self, seed: u64, len_bytes: usize) -> Result<()> {
        let mut stream = self.memory.device().stream()?;
        self.each_piece(seed, len_bytes, |piece, start, sent| {
            let is_host = piece.device().is_host();
            let found = if is_host { piece.to_vec() } else { stream.download(piece)? };
            if found == sent {
                return Ok(());
            }
            let at = found.iter().zip(sent).take_while(|(found, sent)| found == sent).count();
            Err(Error::new(
                ErrorKind::Mismatch,
                format_args!(
                    "wrong bytes arrived: at offset {} there is {:#04x}, and {:#04x} was sent",
                    start + at,
                    found[at],
                    sent[at]
                ),
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_finds_a_changed_byte_a_stale_pattern_and_a_misplaced_block() {
        let len_bytes = PIECE_BYTES + 13;
        for place in [Place::Pool, Place::Plain, Place::Gpu(Device::Simulated(0))] {
            let buffer = Buffer::new(place, len_bytes).unwrap();
            let mut stream = buffer.memory.device().stream().unwrap();
            let mut spoil = |at: usize, bytes: &[u8]| {
                buffer.fill(7, len_bytes).unwrap();
                buffer.check(7, len_bytes).unwrap();
                stream.upload(&buffer.memory.slice(at..at + bytes.len()).unwrap(), bytes).unwrap();
                stream.finish().unwrap();
                let error = buffer.check(7, len_bytes).unwrap_err().to_string();
                assert!(error.contains(&format!("offset {at} ")), "{error}");
            };
            spoil(len_bytes - 1, &[!pattern(7, &(0..len_bytes))[len_bytes - 1]]);
            spoil(64, &pattern(6, &(64..128)));
            spoil(4096, &pattern(7, &(8192..12288)));
        }
    }
}
