//! [`Turns`]: the order in which a transport pulls from its legs.
//!
//! Legs take turns, so that no transfer waits for the whole of another. While all are of one flight
//! there is nobody to be fair to, and each runs to its end, which keeps the copy in one tensor.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::Leg;

pub(crate) struct Turns<T> {
    queue: VecDeque<T>,
    /// The address of the only flight that has joined since the queue was empty.
    sole: Option<usize>,
}

impl<T> Turns<T> {
    /// Adds the item that `make` gives for a new leg.
    pub(crate) fn join(&mut self, leg: Leg, make: impl FnOnce(Leg) -> T) {
        let flight = Some(Arc::as_ptr(&leg.flight).addr());
        self.sole = flight.filter(|_| self.queue.is_empty() || self.sole == flight);
        self.queue.push_back(make(leg));
    }

    /// Takes back the item that was just at the front, whose leg has more.
    pub(crate) fn again(&mut self, item: T) {
        if self.sole.is_some() { self.queue.push_front(item) } else { self.queue.push_back(item) }
    }
}

impl<T> Default for Turns<T> {
    fn default() -> Self {
        Self { queue: VecDeque::new(), sole: None }
    }
}

impl<T> Deref for Turns<T> {
    type Target = VecDeque<T>;

    fn deref(&self) -> &VecDeque<T> {
        &self.queue
    }
}

impl<T> DerefMut for Turns<T> {
    fn deref_mut(&mut self) -> &mut VecDeque<T> {
        &mut self.queue
    }
}
