//! What the director asks of workers. Each episode has a [`Line`] of its own to each of them.

use std::fmt;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Each says what it is answered with.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The handle's `Bytes`.
    Share { deal: u64, share: Share },
    /// `()` as it starts, and then an `Outcome` with the local bytes of each read.
    Transfer { deal: u64, handles: Vec<Bytes>, order: Order },
    /// An `Outcome` for each notification. They are numbered from 1.
    Notify { deal: u64, handle: Bytes, count: u32 },
    /// Every `Look` since the last request, this one's last.
    Look,
    /// The same, after closing the grant or region.
    Close,
    /// The same, with the numbers of the notifications that came, after waiting for these.
    Finish { awaited: Vec<u32> },
    /// Whether every transfer's local memory was left alone, but for the reads themselves.
    Release,
    /// `Ok(Bytes)` for each gather, which is given `Vec<Bytes>`, and then `Err(Outcome)`.
    Join(Shape),
    /// `()`, and then an `Outcome` with the rows and their counts.
    Dispatch(Batch),
    /// `()`, and then an `Outcome` with the sums. Expert `e` multiplies by `e + 1`.
    Combine,
    /// An `Outcome` with each block's bytes.
    Spill(Chores),
    /// `Accounts`.
    Account,
    /// Nothing.
    Exit,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Bytes(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

/// Random bytes. Their period is a prime, so that no likely misplacement hides in it.
pub fn noise(seed: u32, len_bytes: usize) -> Vec<u8> {
    const PERIOD: usize = 65_521;
    static TWO_PERIODS: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut period = vec![0; PERIOD];
        fastrand::Rng::with_seed(0).fill(&mut period);
        period.repeat(2)
    });
    let period = &TWO_PERIODS[seed as usize % PERIOD..][..PERIOD];
    let mut bytes = Vec::with_capacity(len_bytes);
    while bytes.len() < len_bytes {
        bytes.extend_from_slice(&period[..PERIOD.min(len_bytes - bytes.len())]);
    }
    bytes
}

/// Tensors of one length in one allocation of noise, with a gap before and after each.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Layout {
    pub is_pooled: bool,
    pub tensors: usize,
    pub len_bytes: usize,
    pub seed: u32,
}

impl Layout {
    pub fn start(&self, tensor: usize) -> usize {
        const GAP_BYTES: usize = 72;
        GAP_BYTES + tensor * (self.len_bytes + GAP_BYTES)
    }

    /// What it holds after it has been refilled so many times.
    pub fn contents(&self, refills: u32) -> Vec<u8> {
        noise(self.seed.wrapping_add(refills), self.start(self.tensors))
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Share {
    pub layout: Layout,
    pub is_writable: bool,
    /// Whether the handle is a grant's, of a region that is writable.
    pub is_granted: bool,
    /// Whether the owner drops its tensors once they are registered, and allocates others.
    pub drops: bool,
}

/// One transfer, with an operation on each of the deal's shares.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    pub ending: Ending,
    /// Whether it has a notification, whose number is 0.
    pub notifies: bool,
    /// Whether the caller drops its sources once it has started, and allocates others.
    pub drops: bool,
    /// How often it is made again, while it succeeds and leaves the same local bytes. Only the last
    /// time is reported.
    pub repeats: u32,
    pub ops: Vec<Op>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Wait,
    CancelAfter(f64),
    TimeOutAfter(f64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Op {
    pub writes: bool,
    pub local: Layout,
    pub pick: Pick,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Pick {
    All,
    Blocks { size: u64, stride: u64, offset: u64, remote: Vec<u64>, local: Vec<u64> },
    Spans { remote: Vec<u64>, local: Vec<u64>, lengths: Vec<u64> },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shape {
    pub experts: usize,
    pub top_k: usize,
    pub hidden: usize,
}

/// A rank's tokens. All numbers are small and whole, so sums are exact in any order.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub tokens: usize,
    pub seed: u32,
}

impl Batch {
    pub fn rows(&self, shape: Shape) -> Vec<f32> {
        noise(self.seed, self.tokens * shape.hidden).into_iter().map(f32::from).collect()
    }

    /// Each slot's expert or -1, and its weight.
    pub fn slots(&self, shape: Shape) -> Vec<(i64, f32)> {
        let rng = &mut fastrand::Rng::with_seed(self.seed.into());
        let slot = |_| (rng.i64(-1..shape.experts as i64), rng.u8(..4).into());
        (0..self.tokens * shape.top_k).map(slot).collect()
    }
}

/// Blocks of noise for a cache, and tasks that each copy `(block, offset)` to `(block, offset)`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chores {
    pub blocks: Vec<(u32, usize)>,
    pub copies: Vec<([(usize, usize); 2], usize)>,
}

pub struct Line(pub UnixStream);

impl Line {
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let mut frame = postcard::to_extend(message, vec![0; 8]).unwrap();
        let len_bytes = frame.len() as u64 - 8;
        frame[..8].copy_from_slice(&len_bytes.to_ne_bytes());
        (&self.0).write_all(&frame)
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        let mut len_bytes = [0; 8];
        (&self.0).read_exact(&mut len_bytes)?;
        let mut frame = vec![0; u64::from_ne_bytes(len_bytes) as usize];
        (&self.0).read_exact(&mut frame)?;
        Ok(postcard::from_bytes(&frame).unwrap())
    }
}
