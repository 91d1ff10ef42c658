//! The `Tensor` type, its invariant and its getters.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use gpu_core::{DType, DevicePtr, Error, ErrorKind, Result, fail};

use crate::Location;
use crate::format::Format;
use crate::layout::Layout;
use crate::memory::Memory;

/// A typed, strided view of memory on the host or a device.
///
/// Clones and views share the memory, and keep it alive. The element type is known only at run
/// time.
///
/// Make one with `From` of a [`Buffer`](gpu_mem::Buffer), a [`DeviceArray`](gpu_mem::DeviceArray),
/// a [`GrowableBuffer`](gpu_mem::GrowableBuffer), a [`PinnedBuffer`](gpu_mem::PinnedBuffer), a
/// `Vec` or an ndarray array; with `from_region`, from memory that processes share; or with
/// [`from_dlpack`](Self::from_dlpack), from another library. None of those copies.
///
/// `&tensor` and `&mut tensor` are kernel arguments, ordered between streams like any buffer. The
/// kernel gets the address of the first element, so it must follow the [strides](Self::strides)
/// unless the tensor [is contiguous](Self::is_contiguous).
///
/// ```
/// use gpu_dlpack::gpu_mem::to_device;
/// use gpu_dlpack::ndarray::{array, s};
/// use gpu_dlpack::{DType, Tensor};
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let matrix = Tensor::from(to_device(&array![[1, 2, 3], [4, 5, 6]], &stream)?);
/// assert_eq!((matrix.dtype(), matrix.device()), (DType::I32, Some(device)));
/// assert_eq!((matrix.shape(), matrix.strides()), (&[2, 3][..], &[3, 1][..]));
///
/// let row = matrix.slice(s![1, ..])?;
/// drop(matrix); // The view keeps the memory.
/// assert_eq!(row.to_host_array::<i32>()?, array![4, 5, 6].into_dyn());
/// # Ok::<(), gpu_dlpack::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "SharedMemoryTensor", alias = "DLTensor")]
pub struct Tensor {
    // A tensor is only two words, so that it stays in registers through an export and an import.
    pub(crate) view: Arc<View>,
    pub(crate) is_read_only: bool,
}

pub(crate) struct View {
    pub memory: Arc<Memory>,
    /// The address of the element at index 0. It is aligned, and every element is inside the
    /// memory.
    pub address: usize,
    /// It is contiguous if the elements are packed several to a byte.
    pub layout: Layout,
    pub format: Format,
    pub len: usize,
}

/// Checks a tensor's address, format and layout, and returns the addresses from its lowest byte to
/// its highest. The errors name DLPack's fields.
#[inline]
pub(crate) fn checked_span(
    address: usize,
    format: Format,
    layout: &Layout,
) -> Result<Range<usize>> {
    let Layout { shape, strides } = layout;
    let Some(size) = format.size_of(layout.len()) else {
        fail!(Overflow, "the size of `shape` {shape:?} of {format} overflows");
    };
    if size == 0 {
        return Ok(address..address);
    }
    if format.size().is_none() && !layout.is_contiguous() {
        fail!(
            Unsupported,
            "{format} elements share bytes, so `strides` {strides:?} must be C order"
        );
    }
    let span = layout.reach().and_then(|(before, from)| {
        let start = address.checked_sub(format.size_of(before)?)?;
        let end = address.checked_add(format.size_of(from)?)?;
        (end <= isize::MAX as usize).then_some(start..end)
    });
    let Some(span) = span else {
        fail!(Overflow, "`strides` {strides:?} of `shape` {shape:?} at {address:#x} overflow");
    };
    if address & (format.alignment() - 1) != 0 {
        fail!(InvalidInput, "`data` plus `byte_offset` is {address:#x}, not aligned for {format}");
    }
    Ok(span)
}

impl Tensor {
    /// Makes a tensor with no checks. The arguments must meet the conditions on `View`'s fields.
    #[inline]
    pub(crate) fn new(
        memory: Arc<Memory>,
        address: usize,
        format: Format,
        layout: Layout,
        is_read_only: bool,
    ) -> Self {
        let len = layout.len();
        Self { view: Arc::new(View { memory, address, layout, format, len }), is_read_only }
    }

    /// Makes a tensor that starts `offset` bytes into `within`, a range of `memory`'s addresses,
    /// and checks that it stays inside that range.
    pub(crate) fn checked(
        memory: Arc<Memory>,
        within: Range<usize>,
        offset: usize,
        format: Format,
        layout: Layout,
        is_read_only: bool,
    ) -> Result<Self> {
        let available = within.len();
        let address = within.start + offset.min(available);
        let span = match checked_span(address, format, &layout) {
            Ok(span)
                if offset <= available && span.start >= within.start && span.end <= within.end =>
            {
                return Ok(Self::new(memory, address, format, layout, is_read_only));
            }
            Err(error) if offset <= available => return Err(error),
            span => span.map_or(0, |span| span.len()),
        };
        fail!(
            OutOfBounds,
            "{format} {:?} spans {span} bytes, which at offset {offset} pass the ends of \
             {available} bytes",
            layout.shape
        )
    }

    /// The type of its elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.view.format.dtype
    }

    /// The number of [`dtype`](Self::dtype) values in one element.
    ///
    /// It is 1, unless the tensor was imported with a vector type such as PyTorch's
    /// `float4_e2m1fn_x2`.
    pub fn lanes(&self) -> usize {
        self.view.format.raw.lanes.into()
    }

    /// Whether each fp6, fp4 or int4 element has a byte to itself, as an imported tensor's may.
    /// Otherwise they are packed, from each byte's low bits on.
    #[inline]
    pub fn is_padded(&self) -> bool {
        self.view.format.is_padded
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.view.layout.shape
    }

    /// The distance between neighbours on each axis, in elements. A stride may be 0 or negative.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.view.layout.strides
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.view.len
    }

    /// Whether it has no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of its elements in bytes, without any gaps that the strides leave.
    #[doc(alias = "nbytes")]
    pub fn size_in_bytes(&self) -> usize {
        self.view.format.size_of(self.len()).unwrap_or(usize::MAX)
    }

    /// The distance in bytes from the start of the memory that it views to its first element.
    ///
    /// For another library's tensor, that memory starts at the lowest byte of the tensor as it was
    /// imported.
    pub fn byte_offset(&self) -> usize {
        self.view.address - self.view.memory.addresses.start
    }

    /// The address of its first element.
    ///
    /// Work that is given this address is not ordered with other uses of the memory. Inside
    /// [`Stream::submit`](gpu_core::Stream::submit) you get one whose use is.
    #[doc(alias = "data_ptr")]
    pub fn ptr(&self) -> DevicePtr {
        DevicePtr::new(self.view.address as u64)
    }

    /// Whether it is in host, pinned, device or managed memory.
    #[inline]
    pub fn location(&self) -> Location {
        self.view.memory.location
    }

    /// The device that holds it, or `None` for host memory.
    #[inline]
    pub fn device(&self) -> Option<gpu_core::Device> {
        self.location().device()
    }

    /// Whether it is read-only, so that `&mut` kernel arguments and mutable views of it are
    /// refused.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// Whether its memory is a copy, so that writing it does not change the original.
    ///
    /// That is so if its producer flagged it as one, or if it came from
    /// [`to_device_tensor`](Self::to_device_tensor) or [`to_host_tensor`](Self::to_host_tensor).
    #[inline]
    pub fn is_copied(&self) -> bool {
        self.view.memory.is_copied
    }

    /// Whether its elements lie in C order with no gaps.
    ///
    /// Axes of length 1 may have any stride, and an empty tensor is contiguous.
    pub fn is_contiguous(&self) -> bool {
        self.view.layout.is_contiguous()
    }

    /// The addresses from its lowest byte to its highest.
    pub(crate) fn span(&self) -> Range<usize> {
        // It was checked when the tensor was made.
        checked_span(self.view.address, self.view.format, &self.view.layout)
            .unwrap_or(self.view.memory.addresses.clone())
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.is_read_only {
            fail!(PermissionDenied, "{self:?} cannot be written");
        }
        if self.view.layout.may_overlap() {
            fail!(PermissionDenied, "{self:?} may overlap itself, so it cannot be written");
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn check_unique(&mut self) -> Result<()> {
        // No weak reference is ever made, so this needs no atomic write. The fence makes all that
        // the last other holder did visible here, such as making a new view.
        let is_one = |count| (count == 1).then(|| fence(Ordering::Acquire)).is_some();
        if is_one(Arc::strong_count(&self.view)) && is_one(Arc::strong_count(&self.view.memory)) {
            return Ok(());
        }
        Err(self.is_viewed_elsewhere())
    }

    #[cold]
    fn is_viewed_elsewhere(&self) -> Error {
        let message =
            format!("another tensor or export views the memory of {self:?}; drop it first");
        Error::new(ErrorKind::Busy, message)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let padded = if self.is_padded() { "padded " } else { "" };
        write!(f, "Tensor({padded}{} {:?}", self.view.format, self.shape())?;
        if !self.is_contiguous() {
            write!(f, " with strides {:?}", self.strides())?;
        }
        write!(f, " on {}{})", self.location(), if self.is_read_only { ", read-only" } else { "" })
    }
}
