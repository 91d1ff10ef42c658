//! What a pool holds, as data.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::ops::Range;

use gpu_core::{DevicePtr, Error, ErrorKind};

use super::backing::address_of;
use super::central::Locked;
use super::class::Class;
use super::heap::UNIT;
use super::ranges::{RangeSet, join, len};
use crate::align::Bytes;

/// A list of every block of a pool, from [`Pool::snapshot`](super::Pool::snapshot).
///
/// ```
/// use gpu_mem::{BlockState, Pool, Resource};
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let pool = Pool::new(&device)?;
/// let allocation = pool.allocate(1000, &stream)?;
/// let blocks = pool.snapshot()?.blocks;
/// let live = blocks.iter().find(|block| block.state == BlockState::Live).unwrap();
/// assert_eq!((live.ptr, live.size), (allocation.ptr(), 1024));
/// assert_eq!(blocks.iter().map(|block| block.size).sum::<usize>(), pool.pool_size());
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The blocks, in order of address. Their sizes add up to the pool's size.
    pub blocks: Vec<Block>,
}

/// One live or free range of a pool's memory, in a [`Snapshot`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// The address of its first byte.
    pub ptr: DevicePtr,
    /// Its size in bytes, a multiple of 256.
    pub size: usize,
    /// Whether it is live, pending or free.
    pub state: BlockState,
    /// A number that is the same for blocks of one stream, or `None` for memory of no stream.
    pub stream: Option<u64>,
}

/// Whether a [`Block`] is live, pending or free.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BlockState {
    /// A buffer or a graph holds it.
    Live,
    /// It was dropped while another stream was using it.
    Pending,
    /// It can be allocated.
    Free,
}

/// The details of a pool's [`OutOfMemory`](ErrorKind::OutOfMemory) error, from [`Error::details`].
///
/// All sizes are in bytes. The pool stays usable after the error.
///
/// ```
/// use gpu_mem::{OutOfMemory, Pool, Resource};
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let pool = Pool::builder(&device).max_size(4 << 20).build()?;
/// let _held = pool.allocate(3 << 20, &stream)?;
/// let error = pool.allocate(2 << 20, &stream).unwrap_err();
/// let details = error.details::<OutOfMemory>().unwrap();
/// assert_eq!((details.requested, details.live_bytes), (2 << 20, 3 << 20));
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[derive(Debug, thiserror::Error)]
#[error(
    "out of memory: asked for {} with {} live, {} reserved, largest free block {}, \
     maximum size {}, free on the device {} ({cause})",
    Bytes(self.requested),
    Bytes(self.live_bytes),
    Bytes(self.pool_size),
    Bytes(self.largest_free_block),
    bytes_or(self.max_size, "none"),
    bytes_or(self.device_free, "unknown")
)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The size that was asked for.
    pub requested: usize,
    /// The bytes that buffers and graphs hold.
    pub live_bytes: usize,
    /// The pool's size.
    pub pool_size: usize,
    /// The size of the longest free range.
    pub largest_free_block: usize,
    /// The pool's maximum size, or the lower cap that a framework has set, if there is either.
    pub max_size: Option<usize>,
    /// The device's free memory, if the driver could tell.
    pub device_free: Option<usize>,
    cause: Error,
}

fn bytes_or(bytes: Option<usize>, text: &str) -> String {
    bytes.map_or(text.into(), |it| Bytes(it).to_string())
}

impl Locked<'_> {
    pub(super) fn snapshot(&self) -> Snapshot {
        let block = |range: &Range<u64>, state, stream| Block {
            ptr: DevicePtr::new(address_of(range.start)),
            size: len(range) as usize,
            state,
            stream,
        };
        let ready = self.central.ready.0.iter().flat_map(RangeSet::longest_first);
        let mut blocks = Vec::from_iter(ready.map(|range| block(&range, BlockState::Free, None)));
        for (_, batch) in self.central.busy.iter() {
            let state =
                if batch.elsewhere.is_empty() { BlockState::Free } else { BlockState::Pending };
            let stream = batch.owner.as_ref().map(|owner| owner.id());
            blocks.extend(batch.pieces.iter().map(|(_, range)| block(range, state, stream)));
        }
        for arena in self.pool.arenas.iter() {
            let mut arena = arena.lock();
            let stream = arena.timeline.as_ref().map(|timeline| timeline.id());
            for class in Class::BOTH {
                arena.heaps[class].merge_recent();
                let heap = &arena.heaps[class];
                // The heap counts deferred and stitched blocks as live. The parts of a stitched
                // block are left out.
                let mut states = HashMap::new();
                for deferred in arena.deferred.iter().filter(|it| it.class == class) {
                    states
                        .extend(deferred.blocks.iter().map(|id| (*id, Some(BlockState::Pending))));
                }
                for stitched in arena.stitched.values().filter(|_| class == Class::Large) {
                    states.extend(stitched.parts.iter().map(|id| (*id, None)));
                    let size: u64 = stitched.parts.iter().map(|id| len(&heap.range(*id))).sum();
                    let range = stitched.address..stitched.address + size;
                    blocks.push(block(&range, BlockState::Live, stream));
                }
                blocks.extend(heap.blocks().filter_map(|(id, is_free)| {
                    let usual = if is_free { BlockState::Free } else { BlockState::Live };
                    Some(block(
                        &heap.range(id),
                        *states.get(&id).unwrap_or(&Some(usual)).as_ref()?,
                        stream,
                    ))
                }));
            }
        }
        let charged = self.pool.charges.ranges();
        blocks.extend(charged.iter().map(|range| block(range, BlockState::Live, None)));
        blocks.sort_unstable_by_key(|block| block.ptr);
        Snapshot { blocks }
    }

    pub(super) fn out_of_memory(&self, requested: usize, cause: Error) -> Error {
        let mut free =
            Vec::from_iter(self.central.ready.0.iter().flat_map(RangeSet::longest_first));
        for (_, batch) in self.central.busy.iter().filter(|(_, it)| it.elsewhere.is_empty()) {
            free.extend(batch.pieces.iter().map(|(_, range)| range.clone()));
        }
        for arena in self.pool.arenas.iter() {
            for heap in &mut arena.lock().heaps.0 {
                heap.merge_recent();
                free.extend(heap.free_blocks(UNIT).map(|block| heap.range(block)));
            }
        }
        let details = OutOfMemory {
            requested,
            live_bytes: self.pool.live_bytes() as usize,
            pool_size: self.pool.reserved_bytes() as usize,
            largest_free_block: join(free).iter().map(len).max().unwrap_or(0) as usize,
            max_size: self.pool.max_size.into_iter().chain(self.pool.outside.cap_if_set()).min(),
            device_free: self.pool.device.memory_info().ok().map(|info| info.free),
            cause,
        };
        Error::new(ErrorKind::OutOfMemory, details)
    }
}
