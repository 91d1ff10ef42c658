//! Whether an upload fills its pinned chunks through the processor's cache or past it.
//!
//! The bus reads fastest from the cache that the cores share, then from memory, and slowest from a
//! core's own. Whether the ring stays in the shared cache depends on the host and on its other load,
//! and each way beats the other by a fifth on some host. So large uploads time both.

use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use gpu_core::internal::support::lock;

use super::memmove::copy_shared;
use super::streaming;

/// A chunk of this size overflows a core's own cache, into the shared one.
pub(super) const OVERFLOWS_A_CORE: usize = 2 << 20;
/// A smaller upload hardly uses a chunk twice, so the cache has little to give it.
const SMALLEST_TIMED_UPLOAD: usize = 128 << 20;
/// What the other way is credited with at each upload, so that it is tried again now and then.
const BENEFIT_OF_THE_DOUBT: f64 = 1.02;

static SPEEDS: Mutex<Speeds> = Mutex::new(Speeds::UNTRIED);

/// The bytes a second that each way is expected to reach: past the cache, and through it.
struct Speeds([f64; 2]);

impl Speeds {
    const UNTRIED: Self = Self([f64::INFINITY; 2]);

    fn favour_the_cache(&self) -> bool {
        self.0[1] > self.0[0]
    }

    fn note(&mut self, used_the_cache: bool, speed: f64) {
        self.0[usize::from(used_the_cache)] = speed;
        self.0[usize::from(!used_the_cache)] *= BENEFIT_OF_THE_DOUBT;
    }
}

/// Fills the chunks of one upload.
pub(super) struct Stores {
    bytes: usize,
    uses_the_cache: bool,
    /// Set by the first chunk, so that the wait for earlier work is not timed.
    start: OnceLock<Instant>,
}

impl Stores {
    pub(super) fn for_upload_of(bytes: usize) -> Self {
        let uses_the_cache = bytes >= SMALLEST_TIMED_UPLOAD && lock(&SPEEDS).favour_the_cache();
        Self { bytes, uses_the_cache, start: OnceLock::new() }
    }

    /// How to copy into a chunk of `len` bytes. Its safety conditions are those of [`streaming::copy`].
    pub(super) fn copier(&self, len: usize) -> unsafe fn(*mut u8, *const u8, usize) {
        self.start.get_or_init(Instant::now);
        if self.uses_the_cache && len >= OVERFLOWS_A_CORE { copy_shared } else { streaming::copy }
    }

    /// Says that the whole upload has arrived.
    pub(super) fn finish(self) {
        if let Some(start) = self.start.get().filter(|_| self.bytes >= SMALLEST_TIMED_UPLOAD) {
            let speed = self.bytes as f64 / start.elapsed().as_secs_f64();
            lock(&SPEEDS).note(self.uses_the_cache, speed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_faster_way_is_mostly_taken_also_after_the_host_changes() {
        let mut speeds = Speeds::UNTRIED;
        for truth in [[40.0, 50.0], [40.0, 30.0], [20.0, 50.0]] {
            let mut upload = || {
                let way = speeds.favour_the_cache();
                speeds.note(way, truth[usize::from(way)]);
                way == (truth[1] > truth[0])
            };
            let right = (0..100).filter(|_| upload()).count();
            assert!(right >= 85, "{right} of 100 with {truth:?}");
        }
    }
}
