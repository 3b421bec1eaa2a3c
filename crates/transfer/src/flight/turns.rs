//! [`Turns`]: the order in which a transport pulls from its legs.
//!
//! Flights take turns, a chunk each, so that none waits for the whole of another, however many legs
//! that has. Within a flight each leg runs to its end, which keeps the copy in one tensor.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Chunk, Flight, Leg};

/// A flight's legs join one after another, so it is looked for only this far from the back. One that
/// is missed just gets a further turn.
const SEARCHED: usize = 8;

/// Legs of one flight, never none, each with what its transport knows about it.
type Line<T> = VecDeque<(Leg, T)>;

fn is_of<T>(line: &Line<T>, flight: &Arc<Flight>) -> bool {
    Arc::ptr_eq(&line[0].0.flight, flight)
}

pub(crate) struct Turns<T> {
    lines: VecDeque<Line<T>>,
    legs: usize,
}

impl<T: Clone> Turns<T> {
    /// Its legs, among them those that have ended and not yet had their turn.
    pub(crate) fn len(&self) -> usize {
        self.legs
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.legs == 0
    }

    pub(crate) fn join(&mut self, leg: Leg, known: T) {
        self.legs += 1;
        match self.lines.iter_mut().rev().take(SEARCHED).find(|line| is_of(line, &leg.flight)) {
            Some(line) => line.push_back((leg, known)),
            None => self.lines.push_back([(leg, known)].into()),
        }
    }

    /// A chunk of the leg whose turn it is, if that leg is `wanted`.
    pub(crate) fn pull(
        &mut self,
        most_bytes: usize,
        wanted: impl Fn(&T) -> bool,
    ) -> Option<(Chunk, T)> {
        loop {
            let line = self.lines.front_mut().filter(|line| wanted(&line[0].1))?;
            let pulled = line[0].0.pull(most_bytes).map(|chunk| (chunk, line[0].1.clone()));
            if pulled.as_ref().is_none_or(|(chunk, _)| chunk.is_last) {
                line.pop_front();
                self.legs -= 1;
            }
            if line.is_empty() {
                self.lines.pop_front();
            } else if pulled.is_some() {
                self.lines.rotate_left(1);
            }
            if pulled.is_some() {
                return pulled;
            }
        }
    }

    /// Forgets the legs of a flight that is about to fail.
    pub(crate) fn remove(&mut self, flight: &Arc<Flight>) {
        self.lines.retain(|line| !is_of(line, flight));
        self.legs = self.lines.iter().map(Line::len).sum();
    }

    pub(crate) fn take_all(&mut self) -> impl Iterator<Item = Leg> + use<T> {
        std::mem::take(self).lines.into_iter().flatten().map(|(leg, _)| leg)
    }
}

impl<T> Default for Turns<T> {
    fn default() -> Self {
        Self { lines: VecDeque::new(), legs: 0 }
    }
}
