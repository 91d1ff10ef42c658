//! Taking a tensor from another library, and checking it.

use std::ffi::c_void;
use std::sync::Arc;

use dlpark::DlpackFlags;
use dlpark::ffi::{
    DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned, DLPACK_MAJOR_VERSION,
    DLPackVersion, DLTensor,
};
use gpu_core::{Device, Result, Stream, fail};

use crate::foreign::Foreign;
use crate::format::Format;
use crate::layout::{Layout, MAX_AXES};
use crate::memory::{Memory, Owner};
use crate::order::for_any_thread;
use crate::raw::Header;
use crate::reaper::KeepAlive;
use crate::tensor::checked_span;
use crate::{Export, Location, Tensor};

/// A producer's struct. Dropping it calls the deleter.
pub(crate) struct Managed<H: Header>(*mut H);

// SAFETY: DLPack lets any thread call a deleter.
unsafe impl<H: Header> Send for Managed<H> {}

impl<H: Header> Drop for Managed<H> {
    fn drop(&mut self) {
        // SAFETY: the struct is ours to delete, and every version has its deleter in this place.
        unsafe { H::drop_raw(self.0) }
    }
}

impl Tensor {
    /// Imports another library's tensor from a `DLManagedTensorVersioned*`, with no copy.
    ///
    /// It takes ownership of the struct, and calls its deleter exactly once: immediately after an
    /// error, and otherwise when the last view is gone and our device work on it is done. That may
    /// be on a thread of this library, and is never in a CUDA callback.
    ///
    /// `stream` is the stream on which the producer has made the tensor ready, or `None` if the
    /// producer's work on it is done. Does not block. The [guide](crate::guide::exchange) has an
    /// example.
    ///
    /// # Safety
    /// `managed` is null, or points to a struct that the caller owns and nobody else will delete.
    /// The pointers in it that are not null are valid for what it describes, and its elements are
    /// initialised. All work on them that other libraries have queued is done, or is in `stream`'s
    /// order; their later work does not race with ours.
    ///
    /// # Errors
    /// The message names the field: `Unsupported` for another major `version`, or an unknown
    /// `dtype` or `device`; `Overflow` or `InvalidInput` for a wrong `ndim`, `shape`, `strides`,
    /// `data` or `byte_offset`; `WrongDevice` if `stream` is of another device.
    #[inline]
    pub unsafe fn from_dlpack(managed: *mut c_void, stream: Option<&Stream>) -> Result<Self> {
        // SAFETY: the caller owns this versioned struct, and its elements are ready on `stream`.
        unsafe {
            Managed::<DLManagedTensorVersioned>::new(managed)?.import(stream, |it| Ok(Box::new(it)))
        }
    }

    /// Imports a `DLManagedTensor*`, the struct from before DLPack 1.0.
    ///
    /// It works as [`from_dlpack`](Self::from_dlpack) does. That struct has no flags, so the tensor
    /// is always writable.
    ///
    /// ```
    /// use gpu_dlpack::Tensor;
    ///
    /// let managed = Tensor::from(vec![1u8, 2, 3]).into_dlpack(None)?.into_raw_legacy()?;
    /// // SAFETY: it is a `DLManagedTensor`, and nobody else deletes it.
    /// let imported = unsafe { Tensor::from_dlpack_legacy(managed, None) }?;
    /// assert_eq!((imported.len(), imported.is_read_only()), (3, false));
    /// # Ok::<(), gpu_dlpack::Error>(())
    /// ```
    ///
    /// # Safety
    /// As for [`from_dlpack`](Self::from_dlpack).
    ///
    /// # Errors
    /// As for [`from_dlpack`](Self::from_dlpack).
    pub unsafe fn from_dlpack_legacy(
        managed: *mut c_void,
        stream: Option<&Stream>,
    ) -> Result<Self> {
        // SAFETY: the caller owns this legacy struct, and its elements are ready on `stream`.
        unsafe { Managed::<DLManagedTensor>::new(managed)?.import(stream, |it| Ok(Box::new(it))) }
    }
}

impl<H: Header> Managed<H> {
    /// # Safety
    /// `header` is null, or is an `H` whose pointers are valid and that nobody else will delete.
    #[inline]
    pub(crate) unsafe fn new(header: *mut c_void) -> Result<Self> {
        if header.is_null() {
            fail!(InvalidInput, "the DLPack tensor is a null pointer");
        }
        let managed = Self(header.cast());
        // SAFETY: `header` is not null, so it is a valid struct, and every versioned one starts
        // with its version.
        let version = H::HAS_VERSION.then(|| unsafe { *header.cast() });
        if let Some(DLPackVersion { major, minor }) = version
            && major != DLPACK_MAJOR_VERSION
        {
            fail!(
                Unsupported,
                "`version` is {major}.{minor}, and we read DLPack {DLPACK_MAJOR_VERSION}.x"
            );
        }
        Ok(managed)
    }

    #[inline]
    pub(crate) fn header(&self) -> &H {
        // SAFETY: it is valid until we delete it, and of our version.
        unsafe { &*self.0 }
    }

    /// Makes the tensor. `keep` wraps the struct in the value that the tensor's memory will hold.
    ///
    /// # Safety
    /// The elements are initialised. Other libraries' work on them is done or is queued on
    /// `stream`, and their later work does not race with ours.
    #[inline]
    pub(crate) unsafe fn import(
        self,
        stream: Option<&Stream>,
        keep: impl FnOnce(Self) -> Result<KeepAlive>,
    ) -> Result<Tensor> {
        // SAFETY: it is valid, and is forgotten if it is taken.
        let Some(tensor) = (unsafe { Export::take_back(self.0) }) else {
            let (described, flags) = (*self.header().tensor(), self.header().flags());
            // SAFETY: `new` was promised valid pointers, which `keep(self)` keeps valid, and the
            // caller promises that the elements are ready on `stream`.
            return unsafe { foreign_tensor(&described, flags, stream, keep(self)?) };
        };
        std::mem::forget(self);
        // It is one of our own exports. The library that had it meanwhile may have queued work.
        if let Some(stream) = stream.filter(|stream| !tensor.is_only_used_on(stream))
            && let Err(error) = tensor.note_borrower(stream)
        {
            std::mem::forget(tensor);
            return Err(error);
        }
        Ok(tensor)
    }
}

/// # Safety
/// As for [`Tensor::from_dlpack`]; `keep_alive` keeps what `described` points to.
unsafe fn foreign_tensor(
    described: &DLTensor,
    flags: DlpackFlags,
    stream: Option<&Stream>,
    keep_alive: KeepAlive,
) -> Result<Tensor> {
    let format =
        Format::from_dlpack(described.dtype, flags.contains(DlpackFlags::IS_SUBBYTE_TYPE_PADDED))?;
    let location = location_of(described.device, stream)?;
    // SAFETY: the caller promises that `shape` and `strides` are null or have `ndim` numbers.
    let layout = unsafe { layout_of(described) }?;
    let (data, byte_offset) = (described.data as usize, described.byte_offset as usize);
    if data == 0 && layout.len() > 0 {
        fail!(InvalidInput, "`data` is null, and `shape` is {:?}", layout.shape);
    }
    let Some(address) = data.checked_add(byte_offset).filter(|sum| *sum <= isize::MAX as usize)
    else {
        fail!(Overflow, "`byte_offset` {byte_offset} from `data` {data:#x} overflows");
    };
    let span = checked_span(address, format, &layout)?;

    let stream = stream.map(for_any_thread).transpose()?;
    // SAFETY: the caller promises that `keep_alive` keeps the bytes, ready on `stream`.
    let owner = Owner::Foreign(unsafe { Foreign::new(keep_alive, stream) });
    let is_copied = flags.contains(DlpackFlags::IS_COPIED);
    let memory =
        Memory { is_shared: (!is_copied).into(), is_copied, ..Memory::new(span, location, owner) };
    let is_read_only = flags.contains(DlpackFlags::READ_ONLY);
    Ok(Tensor::new(Arc::new(memory), address, format, layout, is_read_only))
}

#[inline]
pub(crate) fn location_of(device: DLDevice, stream: Option<&Stream>) -> Result<Location> {
    let DLDevice { device_type, device_id } = device;
    let named = || match (usize::try_from(device_id), stream.map(Stream::device)) {
        (Err(_), _) => fail!(InvalidInput, "`device` has the id {device_id}"),
        (Ok(ordinal), Some(device)) if device.ordinal() == ordinal => Ok(device),
        (Ok(_), Some(device)) => {
            fail!(WrongDevice, "`device` has the id {device_id}, and the stream is on {device}")
        }
        (Ok(ordinal), None) => Device::new(ordinal).map_err(|error| error.context("`device`")),
    };
    Ok(match device_type {
        DLDeviceType::CPU => Location::Host,
        DLDeviceType::CUDAHOST => Location::Pinned,
        DLDeviceType::CUDA => Location::Device(named()?),
        // DLPack lets managed memory have the id 0, whichever device it is for.
        DLDeviceType::CUDAMANAGED => {
            Location::Managed(stream.map_or_else(named, |it| Ok(it.device()))?)
        }
        DLDeviceType(other) => {
            fail!(Unsupported, "`device` has the type {other}, not the CPU or CUDA")
        }
    })
}

/// # Safety
/// `shape` and `strides` are null, or have `ndim` numbers each.
#[inline]
unsafe fn layout_of(&DLTensor { ndim, shape, strides, .. }: &DLTensor) -> Result<Layout> {
    let Some(axes) = usize::try_from(ndim).ok().filter(|axes| *axes <= MAX_AXES) else {
        fail!(InvalidInput, "`ndim` is {ndim}, not from 0 to {MAX_AXES}");
    };
    if axes == 0 {
        return Ok(Layout::default());
    }
    if shape.is_null() || !shape.is_aligned() || !strides.is_aligned() {
        fail!(
            InvalidInput,
            "`shape` is at {shape:?} and `strides` at {strides:?}: null or misaligned"
        );
    }
    // SAFETY: `shape` is aligned and not null, so the caller promises `ndim` numbers there.
    let shape = unsafe { std::slice::from_raw_parts(shape, axes) };
    if shape.iter().any(|len| *len < 0) {
        fail!(InvalidInput, "`shape` {shape:?} has a negative length");
    }
    match strides.is_null() {
        // Before DLPack 1.2 that means C order.
        true => Layout::c_order(bytemuck::cast_slice(shape)),
        // SAFETY: `strides` is aligned and not null, so the caller promises `ndim` numbers there.
        false => Layout::new(bytemuck::cast_slice(shape), unsafe {
            std::slice::from_raw_parts(strides.cast(), axes)
        }),
    }
}
