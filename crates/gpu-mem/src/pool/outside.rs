//! What a pool does for code outside these crates, which gets its blocks as bare addresses.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::Shared;

pub(super) struct Outside {
    cap: AtomicU64,
    is_open_to_peers: AtomicBool,
}

impl Default for Outside {
    fn default() -> Self {
        Self { cap: u64::MAX.into(), is_open_to_peers: false.into() }
    }
}

impl Outside {
    /// The pool does not grow past this. Unlike its maximum size it can change, also to less than
    /// the pool holds.
    pub(super) fn cap(&self) -> u64 {
        self.cap.load(Ordering::Relaxed)
    }

    pub(super) fn cap_if_set(&self) -> Option<usize> {
        Some(self.cap()).filter(|cap| *cap != u64::MAX).map(|cap| cap as usize)
    }
}

impl Shared {
    /// Gives every peer device access to the pool's memory, including what it maps later.
    pub(super) fn open_to_peers(&self) {
        if !self.outside.is_open_to_peers.load(Ordering::Acquire) {
            crate::peers::grant_all(&self.device, |peer| self.grant(peer));
            self.outside.is_open_to_peers.store(true, Ordering::Release);
        }
    }
}

#[cfg(feature = "capi")]
impl super::Pool {
    pub(crate) fn set_cap(&self, bytes: usize) {
        /// A cap that ends inside a page would waste the rest of that page, even after it is
        /// raised.
        const PAGE: u64 = 2 << 20;
        self.shared.outside.cap.store(bytes as u64 / PAGE * PAGE, Ordering::Relaxed);
    }

    pub(crate) fn grant(&self, peer: &gpu_core::Device) -> gpu_core::Result<()> {
        self.shared.grant(peer)
    }

    /// The free bytes of the arena with this index.
    pub(crate) fn free_bytes_of(&self, index: usize) -> usize {
        self.shared.arenas.get(index).map_or(0, |arena| arena.lock().free_bytes() as usize)
    }

    /// Has the next miss look at the arena with this index.
    pub(crate) fn offer(&self, index: usize) {
        self.shared.arenas.get(index).inspect(|arena| arena.offer(&mut arena.lock()));
    }
}
