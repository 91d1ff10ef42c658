//! Owned, untyped memory: what a resource gives, and what every buffer is built on.

mod order;
mod owner;

use std::fmt;

use gpu_core::internal::order::{Fence, SubmissionExt, Timeline, Tracker};
use gpu_core::internal::streams::StreamExt;
use gpu_core::{Device, DevicePtr, Result, Stream, fail};
pub use order::AllocationExt;
use owner::{Custom, Notice, Owner, Watched};

use crate::pool::{PooledBlock, Receipt};

/// The kind of memory that a resource gives: device, managed or pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Memory of one device.
    Device,
    /// Managed memory, which the driver migrates to whichever processor uses it.
    Managed,
    /// Page-locked host memory, which every device can reach.
    Pinned,
}

/// Owned, untyped bytes from a [`Resource`](crate::Resource), which are freed on drop.
///
/// They start uninitialised, and suit a kernel's workspace. For elements that you copy or read
/// back, use a [`Buffer`](crate::Buffer). An allocation may be used on any stream and dropped at
/// any time: its memory is not reused before all work that was given it is done.
///
/// ```
/// use gpu_mem::{ALIGNMENT, MemoryKind};
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let workspace = gpu_mem::allocate(1000, &stream)?;
/// assert_eq!((workspace.size_in_bytes(), workspace.kind()), (1000, MemoryKind::Device));
/// assert_eq!(workspace.ptr().address() % ALIGNMENT as u64, 0);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[doc(alias = "device_buffer", alias = "DevicePtrWrapper")]
pub struct Allocation {
    address: u64,
    size: usize,
    tracker: Tracker,
    owner: Owner,
}

/// The work that may still be using memory whose [`Allocation`] has been dropped.
///
/// The `release` function of [`Allocation::from_raw_parts`] receives it.
#[derive(Debug)]
pub struct PendingWork {
    pub(crate) home: Timeline,
    pub(crate) elsewhere: Vec<Fence>,
}

impl PendingWork {
    /// Blocks until the work is done.
    pub fn synchronize(&self) -> Result<()> {
        self.fences().try_for_each(|fence| fence.synchronize())
    }

    /// Makes everything that is queued on `stream` from now on wait for the work. Does not block.
    pub fn order_before(&self, stream: &Stream) -> Result<()> {
        // Taken first, since a stream with a submission open never counts as idle.
        let mut fences = self.fences();
        stream.submit(|submission| fences.try_for_each(|fence| submission.wait(&fence)))
    }
}

impl Allocation {
    /// An allocation of no bytes, which makes no driver call, now or on drop.
    #[inline]
    pub fn empty(device: &Device) -> Self {
        Self::new(0, 0, Owner::Nobody(*device))
    }

    /// Wraps memory that you allocated yourself, for a [`Resource`](crate::Resource) of your own.
    ///
    /// `release` runs once the allocation is dropped and no graph holds it, on any thread. It must
    /// let the [`PendingWork`] finish before the memory is freed or reused.
    ///
    /// ```
    /// use gpu_mem::{Allocation, MemoryKind, PendingWork};
    ///
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let stream = device.new_stream()?;
    /// # let theirs = gpu_mem::allocate(1024, &stream)?;
    /// // `theirs` is 1,024 bytes from another allocator, which frees them on drop.
    /// let ptr = theirs.ptr();
    /// let release = move |pending: PendingWork| match pending.synchronize() {
    ///     Ok(()) => drop(theirs),
    ///     Err(_) => std::mem::forget(theirs), // Work may still be using it.
    /// };
    /// // SAFETY: nothing else uses the bytes, and only `release` frees them.
    /// let ours =
    ///     unsafe { Allocation::from_raw_parts(ptr, 1024, MemoryKind::Device, &stream, release) };
    /// assert_eq!((ours.ptr(), ours.device()), (ptr, device));
    /// # Ok::<(), gpu_mem::Error>(())
    /// ```
    ///
    /// # Safety
    /// - `ptr` points to `size` bytes of that `kind` on `stream`'s device, which its enabled peers
    ///   can reach. If a resource gives them out, it is aligned to [`ALIGNMENT`](crate::ALIGNMENT).
    /// - Work queued on `stream` from now on may use the bytes, and nothing else does.
    /// - They stay valid until `release` has run and its pending work is done.
    pub unsafe fn from_raw_parts(
        ptr: DevicePtr,
        size: usize,
        kind: MemoryKind,
        stream: &Stream,
        release: impl FnOnce(PendingWork) + Send + Sync + 'static,
    ) -> Self {
        let custom = Custom {
            home: stream.timeline().clone(),
            kind,
            elsewhere: Vec::new(),
            release: Some(Box::new(release)),
            grant: None,
            capacity: 0,
            on_drop: None,
        };
        Self::new(ptr.address(), size, Owner::Custom(Box::new(custom)))
    }

    #[inline]
    pub(crate) fn pooled(PooledBlock { address, size, receipt }: PooledBlock) -> Self {
        Self::new(address, size, Owner::Pool(receipt))
    }

    #[inline]
    fn new(address: u64, size: usize, owner: Owner) -> Self {
        Self { address, size, tracker: Tracker::new(), owner }
    }

    /// Adds a callback that runs just before the memory is freed, for an adaptor's bookkeeping.
    ///
    /// [`Resource`](crate::Resource) has an example.
    #[must_use]
    pub fn on_free(mut self, notify: impl FnOnce() + Send + Sync + 'static) -> Self {
        let owner = self.take_owner();
        let notice = Notice(Some(Box::new(notify)));
        self.owner = Owner::Watched(Box::new(Watched { _notice: notice, owner }));
        self
    }

    /// Shrinks it to `size` bytes from `offset`. The whole block is still freed on drop.
    pub(crate) fn narrow(&mut self, offset: usize, size: usize) -> Result<()> {
        if offset.checked_add(size).is_none_or(|end| end > self.size) {
            fail!(
                OutOfBounds,
                "a resource gave {} bytes, not {size} at offset {offset}",
                self.size
            );
        }
        self.address += offset as u64;
        self.size = size;
        Ok(())
    }

    /// For memory from `from_raw_parts` that can grow in place to `capacity` bytes. A graph that is
    /// given the whole allocation claims that many bytes.
    pub(crate) fn with_capacity(mut self, capacity: usize) -> Self {
        if let Owner::Custom(custom) = &mut self.owner {
            custom.capacity = capacity;
        }
        self
    }

    /// For memory from `from_raw_parts` that a graph uses: calls `notify` as soon as it is dropped.
    pub(crate) fn on_drop(mut self, notify: impl FnOnce(&Tracker) + Send + Sync + 'static) -> Self {
        if let Owner::Custom(custom) = &mut self.owner {
            custom.on_drop = Some(Box::new(notify));
        }
        self
    }

    /// Its block in a pool, if it came from one.
    pub(crate) fn receipt(&self) -> Option<&Receipt> {
        self.owner.receipt()
    }

    /// # Safety
    /// Its owner has `size` valid bytes at its address.
    pub(crate) unsafe fn set_size(&mut self, size: usize) {
        self.size = size;
    }

    /// The address of the first byte.
    ///
    /// Work that is given this address is not ordered with other uses of the memory. Inside
    /// [`Stream::submit`] you get one whose use is.
    #[inline]
    pub fn ptr(&self) -> DevicePtr {
        DevicePtr::new(self.address)
    }

    /// The size that was asked for, in bytes.
    #[inline]
    pub fn size_in_bytes(&self) -> usize {
        self.size
    }

    /// The device that it was allocated for.
    #[inline]
    pub fn device(&self) -> Device {
        self.owner.place().1
    }

    /// Whether it is device, managed or pinned memory.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.owner.place().0
    }

    fn take_owner(&mut self) -> Owner {
        let nobody = Owner::Nobody(self.device());
        std::mem::replace(&mut self.owner, nobody)
    }

    #[cold]
    fn retire(&mut self) {
        self.retire_after(Vec::new());
    }

    fn retire_after(&mut self, undeclared: Vec<Fence>) {
        let mut owner = self.take_owner();
        if let Some(notify) = owner.take_on_drop() {
            notify(&self.tracker);
        }
        std::mem::take(&mut self.tracker).retire(|mut fences| {
            fences.extend(undeclared);
            owner.release_after(fences);
        });
    }

    /// Frees it once `fences` are done too, which cover uses that were not declared.
    pub(crate) fn release_after(mut self, fences: Vec<Fence>) {
        match self.tracker.is_empty() {
            true => self.take_owner().release_after(fences),
            false => self.retire_after(fences),
        }
    }

    /// Its home: the stream that it was allocated on, and is freed on.
    pub(crate) fn home(&self) -> Option<Timeline> {
        self.owner.home()
    }
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        if !self.tracker.is_empty() {
            self.retire();
        }
    }
}

impl fmt::Debug for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Allocation({} bytes at {:?}, {})", self.size, self.ptr(), self.device())
    }
}

/// What the upper layers may ask of [`PendingWork`].
pub trait PendingWorkExt: Sized {
    /// Whether some of the work is on a stream other than the memory's home.
    fn is_elsewhere(&self) -> bool;

    /// The fences that together mark the end of the work.
    fn fences(&self) -> impl Iterator<Item = Fence>;
}

impl PendingWorkExt for PendingWork {
    fn is_elsewhere(&self) -> bool {
        !self.elsewhere.is_empty()
    }

    fn fences(&self) -> impl Iterator<Item = Fence> {
        self.elsewhere.iter().cloned().chain([self.home.fence_unless_idle()])
    }
}
