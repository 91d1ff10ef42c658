//! The locks and threads of our cross-thread protocols: std's, or in unit tests loom's, which runs
//! every interleaving.

use std::sync::PoisonError;
#[cfg(not(test))]
pub(crate) use std::sync::{Condvar, Mutex, MutexGuard};
#[cfg(not(test))]
pub(crate) use std::thread;
use std::time::Duration;

#[cfg(test)]
pub(crate) use loom::sync::{Condvar, Mutex, MutexGuard};
#[cfg(test)]
pub(crate) use loom::thread;

#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits until `is_unready` is false, or for `patience` at most.
#[cfg(not(test))]
pub(crate) fn wait_while<'a, T>(
    signal: &Condvar,
    guard: MutexGuard<'a, T>,
    patience: Duration,
    is_unready: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    signal.wait_timeout_while(guard, patience, is_unready).unwrap_or_else(PoisonError::into_inner).0
}

/// Under loom it never times out, so a lost wake-up shows as a deadlock.
#[cfg(test)]
pub(crate) fn wait_while<'a, T>(
    signal: &Condvar,
    mut guard: MutexGuard<'a, T>,
    _patience: Duration,
    mut is_unready: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    while is_unready(&mut guard) {
        guard = signal.wait(guard).unwrap();
    }
    guard
}

/// As `wait_while`, where the timeout is the usual end. Under loom it ends at once.
pub(crate) fn pause_while<'a, T>(
    signal: &Condvar,
    mutex: &'a Mutex<T>,
    pause: Duration,
    is_unready: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    if cfg!(test) {
        thread::yield_now();
        return lock(mutex);
    }
    wait_while(signal, lock(mutex), pause, is_unready)
}
