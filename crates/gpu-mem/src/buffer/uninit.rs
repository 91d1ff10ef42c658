//! Device memory that has no contents yet.

use std::fs::File;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;
use gpu_core::internal::order::SubmissionExt;
use gpu_core::{DeviceCopy, Result, Stream};

use super::methods::memory;
use crate::align::size_of_elements;
use crate::internal::order::AllocationExt;
use crate::pool::{FirstWrite, allocate_in_capture};
use crate::{
    Allocation, Buffer, HostData, PinnedBuffer, Resource, Slice, SliceMut, Transfer, TransferError,
    transfer,
};

/// Device memory for elements that have not been written yet, such as a kernel's output.
///
/// Each method that fills it returns a [`Buffer`]. After a kernel has filled it,
/// [`assume_init`](Self::assume_init) does. Unlike [`Buffer::zeroed`], it queues no fill.
///
/// ```
/// use gpu_mem::UninitBuffer;
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let empty = UninitBuffer::<f32>::new(3, &stream)?;
/// let buffer = empty.copy_from_host(&[1.0, 2.0, 3.0], &stream)?;
/// assert_eq!(buffer.to_host(&stream)?, [1.0, 2.0, 3.0]);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// It has no method that reads:
///
/// ```compile_fail,E0599
/// # fn f(stream: &gpu_core::Stream) -> gpu_mem::Result<()> {
/// gpu_mem::UninitBuffer::<f32>::new(10, stream)?.to_host(stream)?;
/// # Ok(()) }
/// ```
#[doc(alias = "device_uvector", alias = "empty")]
pub struct UninitBuffer<T> {
    allocation: Allocation,
    _elements: PhantomData<T>,
}

impl<T: DeviceCopy> UninitBuffer<T> {
    /// Allocates memory for `len` elements from the [current resource](crate::current_resource) of
    /// `stream`'s device.
    ///
    /// # Errors
    /// `OutOfMemory`; `Overflow` if the size in bytes does not fit a `usize`.
    #[inline]
    #[track_caller]
    pub fn new(len: usize, stream: &Stream) -> Result<Self> {
        let allocation = crate::allocate(size_of_elements::<T>(len)?, stream)?;
        Ok(Self { allocation, _elements: PhantomData })
    }

    /// As [`new`](Self::new), for a caller that goes on to write them all on `stream`. Under
    /// capture that write is in the graph, so the memory of an earlier temporary may be reused.
    #[inline]
    #[track_caller]
    pub(super) fn to_write_now(len: usize, stream: &Stream) -> Result<Self> {
        match allocate_in_capture(size_of_elements::<T>(len)?, FirstWrite::Captured, stream) {
            Some(allocation) => Ok(Self { allocation: allocation?, _elements: PhantomData }),
            None => Self::new(len, stream),
        }
    }

    /// Allocates memory for `len` elements from `resource`.
    ///
    /// ```
    /// use gpu_mem::{Pool, UninitBuffer};
    ///
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let stream = device.new_stream()?;
    /// let pool = Pool::new(&device)?;
    /// let _ones = UninitBuffer::new_in(256, &pool, &stream)?.fill(1.0f32, &stream)?;
    /// assert_eq!(pool.live_bytes(), 1024);
    /// # Ok::<(), gpu_mem::Error>(())
    /// ```
    ///
    /// # Errors
    /// `OutOfMemory`; `Overflow` if the size in bytes does not fit a `usize`.
    #[inline]
    #[track_caller]
    pub fn new_in(
        len: usize,
        resource: &(impl Resource + ?Sized),
        stream: &Stream,
    ) -> Result<Self> {
        let allocation = resource.allocate(size_of_elements::<T>(len)?, stream)?;
        Ok(Self { allocation, _elements: PhantomData })
    }

    /// Queues a fill that sets every element to `value`. Does not block.
    pub fn fill(self, value: T, stream: &Stream) -> Result<Buffer<T>> {
        // SAFETY: a fill writes every element.
        unsafe { initialize(self, stream, |all| transfer::fill(all, value, stream)) }
    }

    /// Queues a copy from a buffer or slice of the same length. Does not block.
    ///
    /// `source` may be on another device.
    ///
    /// # Errors
    /// `InvalidInput` if the lengths differ.
    pub fn copy_from<'a>(
        self,
        source: impl Into<Slice<'a, T>>,
        stream: &Stream,
    ) -> Result<Buffer<T>> {
        // SAFETY: a copy writes every element, or fails.
        unsafe { initialize(self, stream, |all| transfer::copy(all, source.into(), stream)) }
    }

    /// Uploads host data of the same length, in C order. Blocks until that is done.
    ///
    /// # Errors
    /// `InvalidInput` if the lengths differ; `Capturing` under capture.
    pub fn copy_from_host(
        self,
        host: &(impl HostData<Element = T> + ?Sized),
        stream: &Stream,
    ) -> Result<Buffer<T>> {
        // SAFETY: a copy writes every element, or fails.
        unsafe { initialize(self, stream, |all| transfer::from_host(all, host, stream)) }
    }

    /// Queues an upload of host data of the same length, without waiting for the stream.
    ///
    /// It is for small data, such as each step's tokens. This thread first copies them in C order to
    /// the [pinned pool](crate::Pool::pinned), so `host` may change at once. Each copy stays there
    /// until its upload is done, and the pool keeps what it has pinned until it is trimmed. Pinning
    /// more may block.
    ///
    /// ```
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// let stream = device.new_stream()?;
    /// let mut tokens = [464, 2068];
    /// let room = gpu_mem::UninitBuffer::new(2, &stream)?;
    /// let on_device = room.copy_from_host_nonblocking(&tokens, &stream)?;
    /// tokens.fill(0);
    /// assert_eq!(on_device.to_host(&stream)?, [464, 2068]);
    /// # Ok::<(), gpu_mem::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if the lengths differ; `OutOfMemory` if no more can be pinned; `Capturing`
    /// under capture.
    #[doc(alias = "non_blocking", alias = "copy_from_host_async")]
    pub fn copy_from_host_nonblocking(
        self,
        host: &(impl HostData<Element = T> + ?Sized),
        stream: &Stream,
    ) -> Result<Buffer<T>> {
        // SAFETY: a copy writes every element, or fails.
        unsafe {
            initialize(self, stream, |all| transfer::from_host_nonblocking(all, host, stream))
        }
    }

    /// Queues a copy from a pinned buffer of the same length. Does not block.
    ///
    /// The new buffer can be used at once. The [`Transfer`] owns `host` until the copy is done.
    ///
    /// # Errors
    /// `InvalidInput` if the lengths differ; `Capturing` under capture.
    pub fn copy_from_pinned(
        self,
        host: PinnedBuffer<T>,
        stream: &Stream,
    ) -> Result<(Buffer<T>, Transfer<T>), TransferError<T>> {
        self.copy_from_pinned_range(host, .., stream)
    }

    /// Queues a copy from `range` of a pinned buffer. Does not block.
    ///
    /// ```
    /// # use gpu_mem::{PinnedBuffer, UninitBuffer};
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// let stream = device.new_stream()?;
    /// let staging = PinnedBuffer::from_slice(&[1, 2, 3, 4], &device)?;
    /// let (batch, transfer) = UninitBuffer::new(2, &stream)?.copy_from_pinned_range(staging, 1..3, &stream)?;
    /// assert_eq!(batch.to_host(&stream)?, [2, 3]);
    /// let staging = transfer.wait()?; // for the next batch
    /// # Ok::<(), gpu_mem::Error>(())
    /// ```
    ///
    /// # Errors
    /// `OutOfBounds` if `range` passes the end of `host`; `InvalidInput` if the lengths differ;
    /// `Capturing` under capture.
    pub fn copy_from_pinned_range(
        mut self,
        host: PinnedBuffer<T>,
        range: impl RangeBounds<usize>,
        stream: &Stream,
    ) -> Result<(Buffer<T>, Transfer<T>), TransferError<T>> {
        // SAFETY: an upload reads none of its target.
        let transfer = unsafe { room_of(&mut self) }.copy_from_pinned_range(host, range, stream)?;
        Ok((Buffer::initialized(self.allocation), transfer))
    }

    /// Fills it with the bytes of `file` that start at `offset`. Blocks until that is done.
    ///
    /// From 1 MiB on, several threads read straight into the [staging](crate::Staging) ring. The
    /// file's own position is neither used nor moved.
    ///
    /// ```
    /// # use std::io::Write;
    /// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
    /// let stream = device.new_stream()?;
    /// let mut file = tempfile::tempfile()?;
    /// file.write_all(b"header:data")?;
    /// let data = gpu_mem::UninitBuffer::<u8>::new(4, &stream)?.copy_from_file(&file, 7, &stream)?;
    /// assert_eq!(data.to_host(&stream)?, b"data");
    /// # Ok::<(), gpu_mem::Error>(())
    /// ```
    ///
    /// # Errors
    /// `OutOfBounds` if the file is too short; `InvalidData` if it shrinks meanwhile; `Io` if it
    /// cannot be read at an offset, as a pipe cannot; `Capturing` under capture.
    #[doc(alias = "pread", alias = "fromfile")]
    pub fn copy_from_file(self, file: &File, offset: u64, stream: &Stream) -> Result<Buffer<T>>
    where
        T: Pod,
    {
        // SAFETY: the file's bytes fill every element, or the call fails.
        unsafe { initialize(self, stream, |all| transfer::from_file(all, file, offset, stream)) }
    }

    /// Turns it into a [`Buffer`], once work that writes every element has been queued.
    ///
    /// ```no_run
    /// use gpu_mem::gpu_core::{Grid, Kernel, Stream};
    /// use gpu_mem::{Buffer, Result, UninitBuffer};
    ///
    /// /// `kernel` is `square(const float *input, float *output, size_t len)`.
    /// fn square(kernel: &Kernel, input: &Buffer<f32>, stream: &Stream) -> Result<Buffer<f32>> {
    ///     let len = input.len();
    ///     let mut output = UninitBuffer::new(len, stream)?;
    ///     // SAFETY: the kernel reads `len` floats of the input, and writes all of the output.
    ///     unsafe {
    ///         kernel.launch(stream, Grid::covering(len), (input, &mut output, len))?;
    ///         Ok(output.assume_init())
    ///     }
    /// }
    /// ```
    ///
    /// # Safety
    /// Work that was given this buffer writes every element before anything reads it.
    #[inline]
    pub unsafe fn assume_init(self) -> Buffer<T> {
        Buffer::initialized(self.allocation)
    }

    #[inline]
    fn as_slice(&self) -> Slice<'_, T> {
        Slice::whole(&self.allocation)
    }
}

/// Borrows all of `room` as the target of work that cannot be captured. Work that can goes through
/// [`initialize`].
///
/// # Safety
/// No element is read through the slice before it has been written.
pub unsafe fn room_of<T: DeviceCopy>(room: &mut UninitBuffer<T>) -> SliceMut<'_, T> {
    SliceMut::exclusive(room.as_slice())
}

/// Has `write_all` give `room` its first contents. If that is captured, the buffer cannot be used
/// outside the graph before a launch.
///
/// # Safety
/// `write_all` queues work on `stream` that writes every element and reads none before that.
pub unsafe fn initialize<T: DeviceCopy>(
    room: UninitBuffer<T>,
    stream: &Stream,
    write_all: impl FnOnce(SliceMut<'_, T>) -> Result<()>,
) -> Result<Buffer<T>> {
    write_all(SliceMut::exclusive(room.as_slice()))?;
    let tracker = room.allocation.tracker();
    // A captured write always leaves a use in the tracker, so an empty one means no capture.
    if !tracker.is_empty() {
        stream.submit(|submission| {
            submission.initializes(tracker);
            Ok(())
        })?;
    }
    Ok(Buffer::initialized(room.allocation))
}

memory!([T: DeviceCopy] UninitBuffer<T>);
memory!(mut [T: DeviceCopy] UninitBuffer<T>);
