//! A mutex that ignores poisoning.
//!
//! We live in someone else's process, where one panic must not turn every later call into another.
//! The standard mutex is a bare futex, so unlike `parking_lot` it keeps no table that a fork
//! could catch locked.

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

/// A mutex whose `lock` cannot fail.
#[derive(Debug, Default)]
pub struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    /// An unlocked mutex.
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// Waits for the lock.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the lock if it is free.
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}
