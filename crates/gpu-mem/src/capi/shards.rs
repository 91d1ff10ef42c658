//! A ledger's live blocks, in a shard for each thread that allocates, so that threads share no lock.
//!
//! The peak of live bytes is exact, and yet needs no shared counter. Each shard has an allowance,
//! and these add up to no more than the peak. Only a shard that passes its own looks at the others.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

use gpu_core::internal::driver::types::Handle;
use gpu_core::internal::order::Timeline;
use gpu_core::internal::support::lock;
use rustc_hash::FxHashMap;

use super::address_map::AddressMap;
use super::streams::{StreamId, User};
use crate::lock::{Guard, ShortLock};
use crate::pool::PooledBlock;

/// Threads take the shards in turn, so more than this many share them.
const SHARDS: usize = 32;

thread_local! {
    static OWN: Cell<usize> = const { Cell::new(SHARDS) };
    /// Where this thread last found a block that another had allocated.
    static LAST_FOUND: Cell<usize> = const { Cell::new(0) };
}

/// Small, since the hot path moves it in and out of a map.
pub(super) struct Live {
    pub block: PooledBlock,
    pub handle: Handle,
    pub home: StreamId,
    /// Other streams that use it.
    #[allow(clippy::box_collection)]
    pub users: Option<Box<Vec<User>>>,
}

impl Live {
    /// An equal handle may be a newer stream's. Then the block stays with the old one, which
    /// never allocates again, until the device is synchronised.
    #[inline]
    pub(super) fn is_home(&self, stream: Handle) -> bool {
        stream == self.handle && stream != Handle::PER_THREAD_STREAM
    }
}

#[derive(Default)]
pub(super) struct Shard {
    pub live: AddressMap<Live>,
    /// Streams that may allocate on the hot path. Each timeline keeps its index from being reused.
    ready: FxHashMap<StreamId, Timeline>,
    /// The last of those that was asked for, and its index.
    recent: Option<(StreamId, usize)>,
    pub live_allocations: usize,
    live_bytes: usize,
    allowance: usize,
}

impl Shard {
    #[inline]
    pub(super) fn ready_index(&mut self, id: StreamId) -> Option<usize> {
        if self.recent.is_none_or(|(recent, _)| recent != id) {
            self.recent = self.ready.get(&id).map(|timeline| (id, timeline.index()));
        }
        self.recent.map(|(_, index)| index)
    }

    pub(super) fn set_ready(&mut self, id: StreamId, timeline: Option<Timeline>) {
        self.recent = None;
        match timeline {
            Some(timeline) => self.ready.insert(id, timeline),
            None => self.ready.remove(&id),
        };
    }

    #[inline]
    fn count_free(&mut self, live: Option<Live>) -> Option<Live> {
        let size = live.as_ref()?.block.size;
        self.live_allocations -= 1;
        self.live_bytes -= size;
        live
    }

    /// Removes a block, if that is quick and the block is used only on `stream`.
    #[inline]
    pub(super) fn remove_quickly(&mut self, address: u64, stream: Handle) -> Option<Live> {
        let live = self.live.remove_quickly(address, |it| it.is_home(stream) && it.users.is_none());
        self.count_free(live)
    }

    pub(super) fn remove(&mut self, address: u64) -> Option<Live> {
        let live = self.live.remove(address);
        self.count_free(live)
    }
}

/// Aligned so that two shards share no cache line.
#[derive(Default)]
#[repr(align(128))]
struct Locked(ShortLock<Shard>);

#[derive(Default)]
pub(super) struct Shards {
    shards: [OnceLock<Box<Locked>>; SHARDS],
    /// It is held by whoever locks several shards.
    peak_live_bytes: Mutex<usize>,
}

impl Shards {
    /// This thread's. No driver call is made under its lock.
    #[inline]
    pub(super) fn own(&self) -> Guard<'_, Shard> {
        match self.shards.get(OWN.get()).and_then(OnceLock::get) {
            Some(own) => own.0.lock(),
            None => self.make_own().0.lock(),
        }
    }

    #[cold]
    fn make_own(&self) -> &Locked {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        if OWN.get() == SHARDS {
            OWN.set(THREADS.fetch_add(1, Ordering::Relaxed) % SHARDS);
        }
        self.shards[OWN.get()].get_or_init(Box::default)
    }

    /// Each in turn.
    pub(super) fn iter(&self) -> impl Iterator<Item = Guard<'_, Shard>> {
        self.shards.iter().filter_map(|shard| Some(shard.get()?.0.lock()))
    }

    /// The first answer of `look`, which sees the likeliest shards first.
    pub(super) fn find<T>(&self, mut look: impl FnMut(&mut Shard) -> Option<T>) -> Option<T> {
        let mut look_in = |index: usize| look(&mut self.shards.get(index)?.get()?.0.lock());
        look_in(OWN.get()).or_else(|| {
            let mut others = (0..SHARDS).map(|turn| (LAST_FOUND.get() + turn) % SHARDS);
            others.find_map(|index| look_in(index).inspect(|_| LAST_FOUND.set(index)))
        })
    }

    /// Adds a block to `shard`, which is one of these, and gives its address.
    #[inline]
    pub(super) fn add(
        &self,
        mut shard: Guard<'_, Shard>,
        block: PooledBlock,
        handle: Handle,
        home: StreamId,
    ) -> u64 {
        let address = block.address;
        shard.live_allocations += 1;
        shard.live_bytes += block.size;
        shard.live.insert(address, || Live { block, handle, home, users: None });
        if shard.live_bytes > shard.allowance {
            drop(shard);
            self.tally();
        }
        address
    }

    /// The live bytes and their peak. It shares out what lies between them as allowances.
    #[cold]
    pub(super) fn tally(&self) -> (usize, usize) {
        let mut peak = lock(&self.peak_live_bytes);
        let mut shards = Vec::from_iter(self.iter());
        let live: usize = shards.iter().map(|shard| shard.live_bytes).sum();
        *peak = live.max(*peak);
        let share = (*peak - live) / shards.len().max(1);
        shards.iter_mut().for_each(|shard| shard.allowance = shard.live_bytes + share);
        (live, *peak)
    }
}
