//! An export as one of DLPack's structs, and its deleter.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use dlpark::ffi::{DLManagedTensor, DLManagedTensorVersioned, DLTensor};
use dlpark::{DlpackFlags, ManagedTensorBase};
use gpu_core::internal::support::report;
use gpu_core::{Result, fail};

use crate::{Export, ExportError, Tensor};

/// The allocation behind an exported pointer: DLPack's struct, and the export that it describes.
#[repr(C)]
struct Raw<H> {
    header: H,
    export: Export,
}

/// One of DLPack's two structs.
pub(crate) trait Header: ManagedTensorBase + Sized + 'static {
    const HAS_VERSION: bool;

    /// Our deleter. Its address is always the same, which is how an import recognises our exports.
    fn our_deleter() -> unsafe extern "C" fn(*mut Self);
}

macro_rules! headers {
    ($($header:ty: $has_version:literal),*) => {$(
        impl Header for $header {
            const HAS_VERSION: bool = $has_version;

            #[inline]
            fn our_deleter() -> unsafe extern "C" fn(*mut Self) {
                // Not generic, so that there is one copy.
                #[inline(never)]
                unsafe extern "C" fn deleter(header: *mut $header) {
                    // SAFETY: DLPack's consumers call it once, with what they were given.
                    unsafe { delete(header) }
                }
                deleter
            }
        }
    )*};
}

headers!(DLManagedTensor: false, DLManagedTensorVersioned: true);

/// # Safety
/// `header` is null, or is from `Export::into_header` and not used again.
unsafe fn delete<H: Header>(header: *mut H) {
    if header.is_null() {
        return;
    }
    // SAFETY: the caller promises that `into_header` boxed it, and that it is not used again.
    let export = unsafe { Box::from_raw(header.cast::<Raw<H>>()) }.export;
    // A resource's adaptors run users' code.
    let _ = catch_unwind(AssertUnwindSafe(|| {
        if report("fencing a tensor's consumer", export.note_consumer()).is_none() {
            std::mem::forget(export);
        }
    }));
}

impl Export {
    /// Turns it into a `DLManagedTensorVersioned*` for the consumer.
    ///
    /// The struct's deleter must be called once, on any thread, or the memory leaks. The numbers
    /// that its `shape` and `strides` point to are the tensor's own, and must not be written.
    #[inline]
    pub fn into_raw(self) -> *mut c_void {
        self.into_header::<DLManagedTensorVersioned>()
    }

    /// Turns it into a `DLManagedTensor*`, for a consumer from before DLPack 1.0.
    ///
    /// The rules of [`into_raw`](Self::into_raw) apply. [`Tensor::from_dlpack_legacy`] has an
    /// example.
    ///
    /// # Errors
    /// That struct has no flags: `PermissionDenied` for a read-only export, and `Unsupported` for
    /// padded elements. The error gives the tensor back.
    pub fn into_raw_legacy(self) -> Result<*mut c_void, ExportError> {
        match self.check_fits_legacy() {
            Ok(()) => Ok(self.into_header::<DLManagedTensor>()),
            Err(error) => Err(ExportError::new(error, self.tensor)),
        }
    }

    fn check_fits_legacy(&self) -> Result<()> {
        if self.flags.contains(DlpackFlags::READ_ONLY) {
            fail!(
                PermissionDenied,
                "the legacy struct is always writable, and this export is read-only"
            );
        }
        if self.tensor.is_padded() {
            fail!(Unsupported, "the legacy struct cannot describe {:?}", self.tensor);
        }
        Ok(())
    }

    /// Many consumers ignore `byte_offset`, so that stays 0.
    #[inline]
    fn describe(&self) -> DLTensor {
        const { assert!(size_of::<usize>() == size_of::<i64>()) };
        let tensor = &self.tensor;
        DLTensor {
            data: if tensor.is_empty() { 0 } else { tensor.view.address } as *mut c_void,
            device: self.device,
            ndim: tensor.shape().len() as i32,
            dtype: tensor.view.format.raw,
            shape: tensor.shape().as_ptr().cast_mut().cast(),
            strides: tensor.strides().as_ptr().cast_mut().cast(),
            byte_offset: 0,
        }
    }

    #[inline]
    fn into_header<H: Header>(self) -> *mut c_void {
        let room = Box::<Raw<H>>::new_uninit();
        let mut header =
            H::from_parts(self.describe(), room.as_ptr().cast_mut().cast(), Some(H::our_deleter()));
        // SAFETY: the flags are true of the tensor.
        unsafe { header.set_flags_unchecked(self.flags) };
        Box::into_raw(Box::write(room, Raw { header, export: self })).cast()
    }

    /// If `header` is one of our exports and is unchanged, frees it and returns its tensor.
    ///
    /// # Safety
    /// `header` is a valid struct of our major version, and the caller's to delete.
    #[inline]
    pub(crate) unsafe fn take_back<H: Header>(header: *mut H) -> Option<Tensor> {
        // SAFETY: the caller promises a valid struct of our major version.
        let given = unsafe { &*header };
        let is_ours = given.deleter().is_some_and(|it| std::ptr::fn_addr_eq(it, H::our_deleter()))
            && given.manager_ctx() == header.cast();
        // SAFETY: only `into_header` sets this deleter.
        let export = is_ours.then(|| unsafe { &(*header.cast::<Raw<H>>()).export })?;
        let fields = |it: &DLTensor| {
            (it.data, it.device, it.ndim, it.dtype, it.shape, it.strides, it.byte_offset)
        };
        if fields(given.tensor()) != fields(&export.describe())
            || (H::HAS_VERSION && given.flags() != export.flags)
        {
            return None;
        }
        // SAFETY: it is ours, and the caller gives it up.
        let Export { mut tensor, flags, .. } =
            unsafe { Box::from_raw(header.cast::<Raw<H>>()) }.export;
        tensor.is_read_only = flags.contains(DlpackFlags::READ_ONLY);
        Some(tensor)
    }
}
