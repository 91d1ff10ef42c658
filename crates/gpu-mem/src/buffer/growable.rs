//! A buffer that grows and shrinks in place.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use gpu_core::internal::support::{lock, report};
use gpu_core::{DeviceCopy, Result, Stream, fail};

use super::methods::{readable, writable};
use crate::address_space::{AddressSpace, ChargedPage, check_pool};
use crate::align::size_of_elements;
use crate::allocation::AllocationExt;
use crate::{Allocation, Buffer, Pool, Slice};

const MAX_CAPACITY: usize = 1 << 40;
/// Larger pages map faster, but cannot be given back in part. So a page is at most this fraction of
/// the bytes before it, and at most `LARGEST_PAGE`.
const PAGE_FRACTION: u64 = 32;
const LARGEST_PAGE: u64 = 32 << 20;

/// A device buffer that grows and shrinks without copying or changing its address, as a KV cache
/// needs.
///
/// It reserves addresses for its capacity, and maps pages there as it grows. Only those pages take
/// memory, and they count as its pool's live bytes. Kernels and copies take it as they take a
/// [`Buffer`].
///
/// ```
/// # use gpu_mem::{GrowableBuffer, Pool, gpu_core::Device};
/// # let Ok(device) = Device::new(0) else { return Ok(()) };
/// let (pool, stream) = (Pool::new(&device)?, device.new_stream()?);
/// let mut cache = GrowableBuffer::<u32>::with_capacity_in(1 << 30, &pool, &stream)?;
/// cache.resize(2, 7, &stream)?;
/// let address = cache.ptr();
/// cache.resize(1 << 20, 9, &stream)?;
/// assert_eq!((cache.ptr(), pool.live_bytes()), (address, 4 << 20));
/// assert_eq!(cache.slice(..3)?.to_host(&stream)?, [7, 7, 9]);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// # Graphs
/// A graph that is given the whole buffer, and not a part of it, counts as using its whole
/// capacity. So a captured kernel that reads the length from device memory may use elements that
/// are added later, and is ordered with other work on them. A captured fill or copy keeps the
/// length that it was captured with.
///
/// # Blocking
/// Dropping it, or the last graph that uses it, blocks until the work on it is done.
/// [`resize`](Self::resize) may block when it maps or unmaps a page.
#[doc(alias = "expandable", alias = "vector")]
pub struct GrowableBuffer<T> {
    /// Covers the present elements only, and keeps `pages` alive for a graph that outlives the
    /// buffer.
    allocation: Allocation,
    pages: Arc<Mutex<Pages>>,
    capacity: usize,
    _elements: PhantomData<T>,
}

/// The pages that are mapped, in a row from `start`.
struct Pages {
    space: Arc<AddressSpace>,
    start: u64,
    /// Each with its offset.
    mapped: Vec<(u64, ChargedPage)>,
    bytes: u64,
}

impl<T: DeviceCopy> GrowableBuffer<T> {
    /// Reserves addresses for `capacity` elements, and returns an empty buffer that takes no memory
    /// yet.
    ///
    /// The pages that it maps later count toward `pool`'s size and its maximum. They come from the
    /// driver, even if the pool has an upstream resource.
    ///
    /// # Errors
    /// `Unsupported` if the device has no [virtual memory](gpu_core::Capability::VirtualMemory).
    /// `InvalidInput` past 1 TiB, or if the pool is not of device memory. `Overflow`; `WrongDevice`.
    pub fn with_capacity_in(capacity: usize, pool: &Pool, stream: &Stream) -> Result<Self> {
        let bytes = size_of_elements::<T>(capacity)?;
        if bytes > MAX_CAPACITY {
            fail!(InvalidInput, "a growable buffer's capacity is at most 1 TiB, not {bytes} bytes");
        }
        check_pool(pool, "a growable buffer")?;
        let space = AddressSpace::new(pool, stream)?;
        let start = space.reserve((bytes.max(1) as u64).next_multiple_of(space.granularity))?;
        let pages = Pages { space: space.clone(), start, mapped: Vec::new(), bytes: 0 };
        let pages = Arc::new(Mutex::new(pages));
        // SAFETY: the addresses are new, and `resize` maps their pages before the allocation covers
        // them.
        let allocation = unsafe { space.allocation(start, 0, pages.clone(), stream) };
        let allocation = allocation.with_capacity(bytes);
        Ok(Self { allocation, pages, capacity, _elements: PhantomData })
    }

    /// The largest length that it can be resized to.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Borrows all the present elements.
    #[inline]
    pub fn as_slice(&self) -> Slice<'_, T> {
        Slice::whole(&self.allocation)
    }

    /// Changes the length in place, and sets any new elements to `value`.
    ///
    /// Growing past the last mapped page maps more, which may block: the driver's mapping calls are
    /// synchronous. Shrinking gives back the pages past the new end, and first blocks until the
    /// work on them is done. Pages that a live graph may use stay mapped, until a `resize` that
    /// does not grow the buffer is called after that graph's drop.
    ///
    /// # Errors
    /// `OutOfBounds` past its capacity; `OutOfMemory`; `Capturing` if `stream` is being captured.
    /// Its length and elements are then unchanged.
    pub fn resize(&mut self, len: usize, value: T, stream: &Stream) -> Result<()> {
        if len > self.capacity {
            fail!(OutOfBounds, "{len} elements pass the buffer's capacity of {}", self.capacity);
        }
        if stream.submit(|submission| Ok(submission.is_capturing()))? {
            fail!(Capturing, "a growable buffer cannot be resized under capture; do it beforehand");
        }
        let (old_len, size) = (self.len(), len * size_of::<T>());
        if len <= old_len {
            self.unmap_past(size)?;
            return self.allocation.narrow(0, size);
        }
        let mapped = lock(&self.pages).map_up_to(size as u64, stream);
        let filled = mapped.and_then(|()| {
            // SAFETY: those bytes are mapped, and they are filled here or left out again below.
            unsafe { self.allocation.set_size(size) };
            self.slice_mut(old_len..)?.fill(value, stream)
        });
        if filled.is_err() {
            self.allocation.narrow(0, old_len * size_of::<T>())?;
            report("undoing a failed growth", self.unmap_past(self.size_in_bytes()));
        }
        filled
    }

    /// Turns it into a [`Buffer`] of its present length, with no copy.
    ///
    /// Dropping that buffer [blocks](Self#blocking) too.
    pub fn into_buffer(self) -> Buffer<T> {
        Buffer::initialized(self.allocation)
    }

    /// Gives back the pages that neither the first `size` bytes nor a graph needs.
    fn unmap_past(&mut self, size: usize) -> Result<()> {
        let needed = size.max(self.allocation.tracker().end_in_graphs()) as u64;
        let pages = &mut *lock(&self.pages);
        let kept = pages.mapped.partition_point(|(offset, _)| *offset < needed);
        if let Some((first, _)) = pages.mapped.get(kept) {
            self.allocation.synchronize(*first as usize..pages.bytes as usize)?;
            // The elements there are lost from here on, so a page that fails only stays mapped.
            report("shrinking a buffer", pages.truncate(kept));
        }
        Ok(())
    }
}

impl Pages {
    fn map_up_to(&mut self, size: u64, stream: &Stream) -> Result<()> {
        let granularity = self.space.granularity;
        let end = size.next_multiple_of(granularity);
        if end > self.bytes {
            self.space.make_room(end - self.bytes, stream)?;
        }
        while self.bytes < end {
            let largest = (self.bytes / PAGE_FRACTION).min(LARGEST_PAGE);
            let size = (largest / granularity * granularity).clamp(granularity, end - self.bytes);
            let start = self.start + self.bytes;
            let page = self.space.create(start..start + size, stream)?;
            self.space.map(start, &page)?;
            self.mapped.push((self.bytes, page));
            self.bytes += size;
        }
        Ok(())
    }

    /// Keeps only `count` pages. No work uses the others.
    fn truncate(&mut self, count: usize) -> Result<()> {
        while let Some(&(offset, _)) = self.mapped[count..].last() {
            self.space.unmap(self.start + offset)?;
            self.mapped.pop();
            self.bytes = offset;
        }
        Ok(())
    }
}

readable!([T: DeviceCopy] GrowableBuffer<T>, '_);
writable!([T: DeviceCopy] GrowableBuffer<T>);
