//! Memory that counts against a pool's maximum size, but is mapped by its owner.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use gpu_core::Result;
use gpu_core::internal::support::lock;

use super::central::Locked;
use super::ranges::len;
use super::{Pool, Shared};

/// The pool gives back only whole pages, so it is asked for this much more than is lacking.
const ROUNDING: u64 = 32 << 20;

/// A pool's list of its [`Charge`]s.
#[derive(Default)]
pub(super) struct Charges {
    next_id: AtomicU64,
    bytes: AtomicU64,
    ranges: Mutex<BTreeMap<u64, Range<u64>>>,
}

impl Charges {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    pub(super) fn ranges(&self) -> Vec<Range<u64>> {
        lock(&self.ranges).values().cloned().collect()
    }
}

/// Bytes that a pool counts as live, though it did not allocate them, until this is dropped.
pub(crate) struct Charge {
    pool: Arc<Shared>,
    id: u64,
}

impl Pool {
    /// Counts the bytes at `range` as live, and gives back free pages if its size requires that.
    pub(crate) fn charge(&self, range: Range<u64>) -> Result<Charge> {
        let (pool, bytes) = (&self.shared, len(&range));
        let mut locked = pool.lock()?;
        locked.make_room(bytes)?;
        pool.reserved.fetch_add(bytes, Ordering::Relaxed);
        pool.peak_reserved.fetch_max(pool.reserved_bytes(), Ordering::Relaxed);
        pool.charges.bytes.fetch_add(bytes, Ordering::Relaxed);
        let id = pool.charges.next_id.fetch_add(1, Ordering::Relaxed);
        lock(&pool.charges.ranges).insert(id, range);
        Ok(Charge { pool: pool.clone(), id })
    }

    /// Fails at once if charges of `bytes` in all could not be made.
    pub(crate) fn make_room(&self, bytes: u64) -> Result<()> {
        self.shared.lock()?.make_room(bytes)
    }
}

impl Locked<'_> {
    fn make_room(&mut self, bytes: u64) -> Result<()> {
        let pool = self.pool;
        // The initial size is meant to cover charges too, and may be nearly all of the device, so
        // free pages within it make way.
        let initial = pool.initial_size();
        if initial > 0 && pool.reserved_bytes() < initial + ROUNDING {
            self.release_ready(initial.saturating_sub(bytes))?;
        }
        if bytes > pool.room() && bytes <= pool.limit.saturating_sub(pool.live_bytes()) {
            self.reclaim(true)?;
            self.release_ready((pool.limit - bytes).saturating_sub(ROUNDING))?;
            if bytes > pool.room() {
                self.release_ready(0)?;
            }
        }
        if bytes > pool.room() {
            return Err(self.out_of_memory(bytes as usize, pool.at_limit()));
        }
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        // Locking fails only if this thread has the lock already.
        let _locked = self.pool.lock();
        let bytes = lock(&self.pool.charges.ranges).remove(&self.id).as_ref().map_or(0, len);
        self.pool.reserved.fetch_sub(bytes, Ordering::Relaxed);
        self.pool.charges.bytes.fetch_sub(bytes, Ordering::Relaxed);
    }
}
