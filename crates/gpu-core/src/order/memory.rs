//! The traits through which work tells memory that a stream uses it.

use std::fmt;

use crate::{Device, Result, Submission};

/// A raw device address, a `CUdeviceptr`.
///
/// It keeps no memory alive, and work that uses it is not ordered with other uses of that memory.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct DevicePtr(u64);

impl DevicePtr {
    /// Wraps a `CUdeviceptr`.
    #[inline]
    pub const fn new(address: u64) -> Self {
        Self(address)
    }

    /// The address as a `CUdeviceptr`.
    #[inline]
    pub const fn address(self) -> u64 {
        self.0
    }

    /// The address as a pointer, for C libraries. The host cannot dereference device memory.
    pub const fn as_ptr<T>(self) -> *mut T {
        self.0 as *mut T
    }
}

impl fmt::Debug for DevicePtr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// Memory that device work can read. A reference to it is a kernel argument.
///
/// gpu-mem's buffers and slices implement it. For a type of your own, forward to the buffer or
/// allocation inside:
///
/// ```
/// use gpu_core::{Device, DeviceMemory, DevicePtr, Result, Submission};
/// use gpu_mem::Buffer;
///
/// struct Weights(Buffer<f32>);
///
/// // SAFETY: every method forwards to the buffer.
/// unsafe impl DeviceMemory for Weights {
///     fn resident_on(&self) -> Option<Device> {
///         self.0.resident_on()
///     }
///     fn span_in_bytes(&self) -> usize {
///         self.0.span_in_bytes()
///     }
///     fn declare_read<'a>(&'a self, submission: &mut Submission<'a>) -> Result<DevicePtr> {
///         submission.read(&self.0)
///     }
///     fn needs_current_device(&self) -> bool {
///         false
///     }
/// }
///
/// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let weights = Weights(Buffer::zeroed(4, &stream)?);
/// assert_eq!(stream.submit(|submission| submission.read(&weights))?, weights.0.ptr());
/// # Ok::<(), gpu_core::Error>(())
/// ```
///
/// # Safety
/// After `declare_read`, the address is valid for `span_in_bytes` bytes until the submission's
/// work is done (under capture: for every replay), that work follows all earlier writes, and all
/// later writes and the memory's reuse follow that work.
pub unsafe trait DeviceMemory {
    /// The device that holds it, or `None` if every device can reach it.
    fn resident_on(&self) -> Option<Device>;

    /// The number of bytes from its address to its end, including any gaps between its elements.
    fn span_in_bytes(&self) -> usize;

    /// Notes that the submission reads it. Callers use [`Submission::read`].
    fn declare_read<'a>(&'a self, submission: &mut Submission<'a>) -> Result<DevicePtr>;

    /// Whether `declare_read` and `declare_write` need the stream's device to be current.
    ///
    /// Return `false` if they only forward to other memory, which makes launches faster.
    #[inline]
    fn needs_current_device(&self) -> bool {
        true
    }
}

/// Memory that device work can write. A mutable reference to it is a kernel argument.
///
/// # Safety
/// As for [`DeviceMemory`], and the submission's work follows all earlier reads too, and all
/// later reads follow it.
pub unsafe trait DeviceMemoryMut: DeviceMemory {
    /// Notes that the submission reads and writes it. Callers use [`Submission::write`].
    fn declare_write<'a>(&'a mut self, submission: &mut Submission<'a>) -> Result<DevicePtr>;
}
