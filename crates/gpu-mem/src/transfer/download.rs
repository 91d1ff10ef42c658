//! Blocking copies to the host.

use std::any::TypeId;

use gpu_core::internal::host_copy::{self, try_with_capacity};
use gpu_core::internal::order::Access;
use gpu_core::{DeviceCopy, Result, Stream};

use super::ring_memory::HUGE_PAGE;
use super::staging;
use crate::Slice;

pub(crate) fn to_vec<T: DeviceCopy>(from: Slice<'_, T>, stream: &Stream) -> Result<Vec<T>> {
    let mut bits = try_with_capacity::<T::Bits>(from.len())?;
    prefer_huge_pages(bits.spare_capacity_mut());
    // SAFETY: `Bits` has the layout of `T`, so the vector has room. Then every byte has been
    // written, and any bytes are valid `Bits`.
    unsafe {
        download_to(bits.as_mut_ptr().cast(), from, stream)?;
        bits.set_len(from.len());
    }
    host_copy::into_checked_vec(bits)
}

pub(crate) fn to_slice<T: DeviceCopy>(
    from: Slice<'_, T>,
    host: &mut [T],
    stream: &Stream,
) -> Result<()> {
    from.check_same_len(host.len())?;
    if TypeId::of::<T>() != TypeId::of::<T::Bits>() {
        // The caller's elements must never hold unchecked bits.
        host.copy_from_slice(&to_vec(from, stream)?);
        return Ok(());
    }
    // SAFETY: the sizes are equal, and any bytes are a valid `T`.
    unsafe { download_to(host.as_mut_ptr().cast(), from, stream) }
}

/// Blocks until the copy is done.
///
/// # Safety
/// `to` has room for `from`. Others may use those bytes meanwhile, but through no reference.
pub unsafe fn download_to<T: DeviceCopy>(
    to: *mut u8,
    from: Slice<'_, T>,
    stream: &Stream,
) -> Result<()> {
    let bytes = std::ptr::slice_from_raw_parts_mut(to, from.size_in_bytes());
    let Some(ring) = staging::ring_for_plain_copy(&stream.device(), to, bytes.len())? else {
        // SAFETY: the caller lets us write that many bytes at `to`.
        return unsafe { host_copy::download(bytes, stream, |submission| submission.read(&from)) };
    };
    staging::with_idle_memory(&[from], Access::Read, stream, || {
        // SAFETY: the caller lets us write `bytes`, and no work writes `from` meanwhile.
        unsafe { ring.download(bytes, from.ptr()) }
    })
}

/// Faulting in new memory 4 KiB at a time takes longer than copying it.
fn prefer_huge_pages<T>(room: &mut [T]) {
    let (size, start) = (size_of_val(room), room.as_mut_ptr().cast::<u8>());
    let skip = start.align_offset(HUGE_PAGE).min(size);
    let whole = (size - skip) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        let advice = rustix::mm::Advice::LinuxHugepage;
        // SAFETY: the range is ours, and the advice changes no contents. It may be refused.
        let _ = unsafe { rustix::mm::madvise(start.add(skip).cast(), whole, advice) };
    }
}
