//! The stream-ordered pool.
//!
//! Free memory is in one of three places:
//!
//! | Where | Who may use it |
//! |---|---|
//! | A stream's `arena`, in a `heap` for each `class` of sizes | That stream, with no shared lock |
//! | A `busy` batch, which `collect` took from an arena | That stream; others once its fences are done |
//! | The ready ranges, under the `central` lock | Any stream |
//!
//! A request that the stream's arena cannot serve is a *miss*. It goes to `refill`, which holds the
//! policy. That asks `place` to find room among the `holes`, to `stitch` some together, or to get
//! more from the `backing`.

mod ahead;
mod arena;
mod backing;
mod builder;
mod busy;
mod central;
mod charge;
mod class;
mod collect;
mod graphs;
mod heap;
mod holes;
mod outside;
mod place;
mod ranges;
mod receipt;
mod refill;
mod snapshot;
mod stitch;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::ThreadId;

pub use ahead::grow_ahead;
use arena::{ArenaTable, Offers};
pub use builder::PoolBuilder;
use central::Central;
pub(crate) use charge::Charge;
use gpu_core::internal::idle::Holder;
use gpu_core::internal::order::Fence;
use gpu_core::internal::streams::StreamExt;
use gpu_core::internal::support::report;
use gpu_core::{Device, Result, Stream};
pub use graphs::GraphMemory;
pub(crate) use graphs::{FirstWrite, allocate_in_capture};
pub(crate) use receipt::{PooledBlock, Receipt};
pub(crate) use refill::Requester;
pub use snapshot::{Block, BlockState, OutOfMemory, Snapshot};

use crate::lock::ShortLock;
use crate::{ALIGNMENT, Allocation, MemoryKind, Resource};

/// A stream-ordered memory pool for one device. Clones share it.
///
/// Buffers come from the device's [default pool](crate::default_pool) unless you choose otherwise.
/// Make your own to cap its size, or to count some memory apart. The [guide](crate::guide::pool)
/// shows how.
///
/// Each stream has free blocks of its own. If one of them fits, allocating takes constant time,
/// makes no driver call and shares no lock with other streams. Freeing a block that only its own
/// stream has used makes no driver call either. If no block fits, the pool tries these in order:
///
/// 1. **It reuses** memory that needs no wait: what was freed on this stream, and any whose work is
///    done. If no hole is long enough, it maps the free pages of several in a row.
/// 2. **It grows**, so that independent streams each get memory of their own.
/// 3. **The stream waits** for memory that other work still uses, if the pool cannot grow, if it is
///    past its [`wait_threshold`](PoolBuilder::wait_threshold), or if the host runs so far ahead of
///    the device that the pool would grow without bound.
///
/// Blocks of up to 1 MiB get pages of their own, so that a small block does not keep a large one's
/// page from being reused. The two share a page only within the initial size, or when memory is
/// short. Where the device has [GPUDirect RDMA](gpu_core::Capability::GpuDirectRdma), pooled memory
/// can be registered for it.
///
/// The pool keeps its free pages until [`trim`](Self::trim), unless something else needs the
/// memory. If an allocation, a module, a graph or a launch finds the device full, the device's
/// pools give back those beyond their [`initial_size`](PoolBuilder::initial_size), and that call is
/// tried once more. A pool also gives back free pages to make room for its
/// [`GrowableBuffer`](crate::GrowableBuffer)s and [`GraphMemory`].
///
/// It stands in for RMM's pool, arena, binning and fixed-size resources.
///
/// ```
/// use gpu_mem::{Pool, Resource};
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// let (pool, stream) = (Pool::new(&device)?, device.new_stream()?);
/// drop(pool.allocate(8 << 20, &stream)?);
/// let _half = pool.allocate(4 << 20, &stream)?;
/// assert_eq!((pool.live_bytes(), pool.pool_size()), (4 << 20, 8 << 20));
/// assert_eq!(pool.trim()?, 4 << 20);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// # Blocking
/// - An allocation that finds no free block may map or unmap pages. The driver's calls for that are
///   synchronous, so it may block.
/// - Before it reports [`OutOfMemory`], an allocation that the free memory could cover waits for
///   the work on that memory. So does a call for which pools give pages back.
/// - Once a pool's handles and buffers are all dropped, the last drop waits for the work on them.
#[derive(Clone)]
#[doc(
    alias = "pool_memory_resource",
    alias = "PoolMemoryResource",
    alias = "arena_memory_resource"
)]
#[doc(alias = "binning_memory_resource", alias = "fixed_size_memory_resource")]
pub struct Pool {
    shared: Arc<Shared>,
    _handles: Arc<Handles>,
}

struct Shared {
    arenas: ArenaTable,
    offers: Offers,
    central: Mutex<Central>,
    /// The thread that holds `central`, so that re-entry is an error instead of a deadlock.
    holder: ShortLock<Option<ThreadId>>,
    device: Device,
    kind: MemoryKind,
    /// The initial size that it was built with, rounded up to whole pages.
    initial_size: AtomicU64,
    max_size: Option<usize>,
    /// The most that `reserved` may reach.
    limit: u64,
    /// Whether `limit` comes from `max_size`, and not from the size of the device.
    is_capped: bool,
    outside: outside::Outside,
    wait_threshold: u64,
    /// Whether it may unmap anything unasked. If not, a graph may still use its freed blocks.
    gives_back: bool,
    reserved: AtomicU64,
    peak_reserved: AtomicU64,
    charges: charge::Charges,
}

/// Dropped with the last [`Pool`] handle.
struct Handles(Arc<Shared>);

impl Pool {
    /// Makes an empty pool that can grow until the device is full.
    pub fn new(device: &Device) -> Result<Self> {
        Self::builder(device).build()
    }

    /// The device that it serves.
    pub fn device(&self) -> Device {
        self.shared.device
    }

    /// The bytes that the pool holds from the driver or its upstream, live or free.
    #[doc(alias = "memory_reserved")]
    pub fn pool_size(&self) -> usize {
        self.shared.reserved.load(Ordering::Relaxed) as usize
    }

    /// The most that [`pool_size`](Self::pool_size) has been.
    #[doc(alias = "max_memory_reserved")]
    pub fn peak_pool_size(&self) -> usize {
        self.shared.peak_reserved.load(Ordering::Relaxed) as usize
    }

    /// The [maximum size](PoolBuilder::max_size) that it was built with, if any.
    pub fn max_size(&self) -> Option<usize> {
        self.shared.max_size
    }

    /// The bytes that buffers and graphs hold, with each block rounded up to 256.
    #[doc(alias = "memory_allocated")]
    pub fn live_bytes(&self) -> usize {
        self.shared.live_bytes() as usize
    }

    /// Gives every page with no live block back to the driver, and returns how many bytes that was.
    ///
    /// Blocks until the work on free memory is done.
    #[doc(alias = "empty_cache", alias = "free_all_blocks")]
    pub fn trim(&self) -> Result<usize> {
        let mut locked = self.shared.lock_reclaimed()?;
        locked.central.credit = Default::default();
        Ok(locked.release_ready(0)? as usize)
    }

    /// Lists every block of the pool with its address, size and state.
    ///
    /// It takes time in proportion to their number. [`Snapshot`] has an example.
    pub fn snapshot(&self) -> Result<Snapshot> {
        Ok(self.shared.lock()?.snapshot())
    }

    /// Allocates for a timeline, which need not be a stream's. `bytes` is not 0.
    pub(crate) fn allocate_block(
        &self,
        bytes: usize,
        requester: Requester<'_>,
    ) -> Result<PooledBlock> {
        match self.try_allocate(bytes, requester.timeline.index()) {
            Some(block) => Ok(block),
            None => refill::allocate(&self.shared, requester, bytes),
        }
    }

    /// Its result goes through `out` so that the hot path keeps its own in registers.
    #[cold]
    fn allocate_slowly(
        &self,
        bytes: usize,
        stream: &Stream,
        out: &mut Option<PooledBlock>,
    ) -> Result<()> {
        if bytes > 0 {
            let is_capturing = stream.submit(|submission| Ok(submission.is_capturing()))?;
            let requester =
                Requester { timeline: stream.timeline(), stream: Some(stream), is_capturing };
            *out = Some(refill::allocate(&self.shared, requester, bytes)?);
        }
        Ok(())
    }

    /// The hot path: a block from the arena of the timeline with this index, if one fits.
    #[inline(always)]
    pub(crate) fn try_allocate(&self, bytes: usize, index: usize) -> Option<PooledBlock> {
        if !(1..=builder::LARGEST_POOL).contains(&bytes) {
            return None;
        }
        let units = ((bytes - 1) / ALIGNMENT + 1) as heap::Units;
        self.shared.arenas.get(index)?.try_allocate(bytes, units)
    }
}

// SAFETY: an arena hands a block out once, and takes memory from another stream only after
// that stream's fence.
unsafe impl Resource for Pool {
    #[inline]
    fn allocate(&self, bytes: usize, stream: &Stream) -> Result<Allocation> {
        if let Some(block) = self.try_allocate(bytes, stream.index()) {
            return Ok(Allocation::pooled(block));
        }
        let mut block = None;
        self.allocate_slowly(bytes, stream, &mut block)?;
        Ok(block.map_or_else(|| Allocation::empty(&stream.device()), Allocation::pooled))
    }

    fn kind(&self) -> MemoryKind {
        self.shared.kind
    }
}

impl Holder for Shared {
    fn idle_bytes(&self) -> usize {
        self.reserved_bytes().saturating_sub(self.live_bytes().max(self.initial_size())) as usize
    }

    fn give_back(&self) -> Result<()> {
        self.lock_reclaimed()?.release_ready(self.initial_size()).map(drop)
    }
}

impl Drop for Handles {
    /// From here on nothing is allocated, and the live blocks keep the pool alive.
    fn drop(&mut self) {
        for arena in self.0.arenas.iter() {
            let mut state = arena.lock();
            state.keep_alive = (state.live_bytes > 0).then(|| self.0.clone());
            state.set_alarm(0);
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let central = self.central.get_mut().unwrap_or_else(PoisonError::into_inner);
        let busy = central.busy.iter().flat_map(|(_, batch)| batch.fences());
        let mut fences: Vec<_> = busy.cloned().collect();
        for arena in self.arenas.iter() {
            let timeline = arena.lock().timeline.take();
            fences.extend(timeline.map(|timeline| timeline.fence_unless_idle()));
            fences.extend(arena.lock().deferred.drain(..).flat_map(|deferred| deferred.fences));
        }
        if report("waiting for a pool's work", fences.iter().try_for_each(Fence::synchronize))
            .is_none()
        {
            // Work may still be using the memory, so it has to stay.
            central.backing.leak();
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("device", &self.device())
            .field("pool_size", &self.pool_size())
            .field("max_size", &self.max_size())
            .finish_non_exhaustive()
    }
}
