//! Repeating a claim with no lock, and with no write to a cache line that another stream uses.
//!
//! A pass says that one thread may repeat one claim on one stream with no wait. The thread takes
//! the pass while it queues the work, and leaves the work's epoch in it. A claim that conflicts
//! *recalls* the pass, under the history's lock, and so learns that epoch.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use super::claims::{Access, Claim};
use crate::sync::{AtomicBool, AtomicU64};

// The values of `taken_by` that are not a thread's number.
const FREE: u64 = 0;
const RECALLED: u64 = u64::MAX;

/// A memory's passes, as a tree that branches on the bits of a claim's hash. Nodes are reused but
/// never removed, so it can be searched while it grows.
#[derive(Default)]
pub(super) struct Passes([OnceLock<Arc<Pass>>; 4]);

pub(super) struct Pass {
    /// The hash of its claim, or 0 once it has been recalled.
    hash: AtomicU64,
    below: Passes,
    own: OwnLine,
}

/// The fields that the pass's thread writes. They have a cache line of their own, apart from the
/// fields that other threads read as they search the tree.
#[repr(align(128))]
struct OwnLine {
    taken_by: AtomicU64,
    epoch: AtomicU64,
    is_valid: AtomicBool,
    claim: [AtomicU64; 5],
}

#[inline]
fn words(Claim { key, access }: &Claim) -> [u64; 5] {
    [key.start as u64, key.end as u64, key.timeline, key.thread, *access as u64]
}

#[inline]
fn hash([start, end, timeline, thread, access]: [u64; 5]) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    // Under loom, whose runs must repeat, the numbers that differ between runs are left out.
    let who = if cfg!(test) { access } else { timeline ^ (thread << 24) ^ (access << 48) };
    let mixed = (start ^ end.rotate_left(32)).wrapping_mul(ODD) ^ who;
    (mixed ^ (mixed >> 32)).wrapping_mul(ODD) | 1
}

impl Passes {
    #[inline]
    fn branch(&self, path: &mut u64) -> &OnceLock<Arc<Pass>> {
        *path = path.rotate_left(2);
        &self.0[*path as usize % 4]
    }

    /// Takes the pass for `claim`, if there is one. [`Pass::give_back`] must follow.
    #[inline]
    pub(super) fn take(&self, claim: &Claim) -> Option<&Pass> {
        let words = words(claim);
        let hash = hash(words);
        let mut path = hash;
        let mut pass = self.branch(&mut path).get()?;
        while pass.hash.load(Relaxed) != hash {
            pass = pass.below.branch(&mut path).get()?;
        }
        let own = &pass.own;
        own.taken_by.compare_exchange(FREE, claim.key.thread, Acquire, Relaxed).ok()?;
        // The node may have gone to another claim since its hash was read.
        if own.is_valid.load(Relaxed)
            && own.claim.iter().zip(words).all(|(it, word)| it.load(Relaxed) == word)
        {
            return Some(pass);
        }
        own.taken_by.store(FREE, Release);
        None
    }

    /// Makes a pass for `claim`. The caller holds the history's lock.
    pub(super) fn grant(&self, claim: &Claim) -> Arc<Pass> {
        let words = words(claim);
        let hash = hash(words);
        let (mut path, mut level) = (hash, self);
        let pass = loop {
            let pass = level.branch(&mut path).get_or_init(Pass::recalled);
            if pass.hash.load(Relaxed) == 0 {
                break pass;
            }
            level = &pass.below;
        };
        pass.own.claim.iter().zip(words).for_each(|(field, word)| field.store(word, Relaxed));
        pass.own.epoch.store(0, Relaxed);
        pass.own.is_valid.store(true, Relaxed);
        pass.own.taken_by.store(FREE, Release);
        pass.hash.store(hash, Relaxed);
        pass.clone()
    }
}

impl Pass {
    fn recalled() -> Arc<Self> {
        let zero = || AtomicU64::new(0);
        let own = OwnLine {
            taken_by: AtomicU64::new(RECALLED),
            epoch: zero(),
            is_valid: AtomicBool::new(false),
            claim: std::array::from_fn(|_| zero()),
        };
        Arc::new(Self { hash: zero(), below: Passes::default(), own })
    }

    /// Whether nobody has tried to recall it.
    #[inline]
    pub(super) fn is_valid(&self) -> bool {
        self.own.is_valid.load(Relaxed)
    }

    /// The range and the access that it allows.
    pub(super) fn claimed(&self) -> (Range<usize>, Access) {
        let [start, end, _, _, access] =
            self.own.claim.each_ref().map(|it| it.load(Relaxed) as usize);
        (start..end, Access::ALL[access])
    }

    /// Ends the claim, whose work was queued in `epoch`.
    #[inline]
    pub(super) fn give_back(&self, epoch: u64) {
        self.own.epoch.store(epoch, Release);
        self.own.taken_by.store(FREE, Release);
    }

    /// The epoch in which it was last used.
    pub(super) fn epoch(&self) -> u64 {
        self.own.epoch.load(Acquire)
    }

    /// Ends the pass and returns its last epoch. The error is the thread that is using it now.
    /// Either way it cannot be taken again. The caller holds the history's lock.
    pub(super) fn recall(&self) -> Result<u64, u64> {
        self.own.is_valid.store(false, Relaxed);
        self.own.taken_by.compare_exchange(FREE, RECALLED, Acquire, Relaxed)?;
        self.hash.store(0, Relaxed);
        Ok(self.epoch())
    }
}
