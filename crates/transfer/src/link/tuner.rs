//! Choosing how a ring is written, by measuring.
//!
//! Between cores that share a cache, ordinary stores are the faster. Between chiplets or sockets
//! each line must be fetched from the other core and back, and streaming through memory is nearly
//! twice as fast. The scheduler or a hypervisor can change which case holds at any time, so the
//! sender times the way that it uses, and now and then tries the other.

use std::time::{Duration, Instant};

use tensorweir_memory::Stores;

/// The bytes over which a speed is measured.
const SAMPLE_BYTES: usize = 2 << 20;
/// A longer pause between two pieces is the end of a transfer, and says nothing about the ring.
const PAUSE: Duration = Duration::from_micros(200);
/// The most samples between two trials of the slower way.
const MAX_PATIENCE: u32 = 64;

pub(super) struct Tuner {
    /// Until this much has gone after a pause or a change, the ring's own room hides the reader.
    settle_bytes: usize,
    streaming: bool,
    /// The time of the last sample of ordinary and of streaming stores, for each MiB.
    cost: [Duration; 2],
    /// The way that the last comparison favoured, and how many more samples until the next trial.
    favourite: bool,
    patience: u32,
    until_trial: u32,
    last_piece: Instant,
    unsettled_bytes: usize,
    sample: (usize, Duration),
}

impl Tuner {
    pub(super) fn new(ring_bytes: usize) -> Self {
        Self {
            settle_bytes: ring_bytes,
            streaming: true,
            cost: [Duration::MAX; 2],
            favourite: true,
            patience: 1,
            until_trial: 0,
            last_piece: Instant::now(),
            unsettled_bytes: ring_bytes,
            sample: Default::default(),
        }
    }

    pub(super) fn stores(&self) -> Stores {
        if self.streaming { Stores::Streaming } else { Stores::Cached }
    }

    /// Counts a piece that has just been sent.
    pub(super) fn record(&mut self, len_bytes: usize, now: Instant) {
        let elapsed = now - std::mem::replace(&mut self.last_piece, now);
        if elapsed > PAUSE {
            self.unsettled_bytes = self.settle_bytes;
        }
        if self.unsettled_bytes > 0 {
            self.unsettled_bytes = self.unsettled_bytes.saturating_sub(len_bytes);
            return;
        }
        self.sample = (self.sample.0 + len_bytes, self.sample.1 + elapsed);
        if self.sample.0 < SAMPLE_BYTES {
            return;
        }
        let (bytes, time) = std::mem::take(&mut self.sample);
        self.cost[usize::from(self.streaming)] = time.mul_f64((1 << 20) as f64 / bytes as f64);
        let best = self.cost[1] < self.cost[0];
        // A change of mind may be noise, so it is checked again soon.
        if std::mem::replace(&mut self.favourite, best) != best {
            (self.patience, self.until_trial) = (2, 2);
        }
        let is_trial = self.until_trial == 0;
        if is_trial {
            self.patience = (self.patience * 4).min(MAX_PATIENCE);
            self.until_trial = self.patience;
        }
        self.until_trial -= 1;
        if std::mem::replace(&mut self.streaming, best ^ is_trial) != self.streaming {
            self.unsettled_bytes = self.settle_bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_whichever_way_is_faster() {
        let (mut tuner, mut now) = (Tuner::new(1 << 20), Instant::now());
        for faster in [Stores::Cached, Stores::Streaming, Stores::Cached] {
            let mut right = 0;
            for _ in 0..100_000 {
                let is_right = tuner.stores() == faster;
                now += Duration::from_micros(if is_right { 6 } else { 12 });
                tuner.record(64 << 10, now);
                right += usize::from(is_right);
            }
            assert!(right > 95_000, "{faster:?}: {right}");
        }
    }
}
