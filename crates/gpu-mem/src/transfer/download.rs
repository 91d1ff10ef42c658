//! Blocking copies to the host.

use std::any::TypeId;
use std::mem::MaybeUninit;

use gpu_core::internal::{self, Access, lock};
use gpu_core::{DeviceCopy, Error, ErrorKind, Result, Stream};

use super::staging;
use crate::Slice;

const HUGE_PAGE: usize = 2 << 20;

pub(crate) fn to_vec<T: DeviceCopy>(from: Slice<'_, T>, stream: &Stream) -> Result<Vec<T>> {
    let mut bits: Vec<T::Bits> = Vec::new();
    bits.try_reserve_exact(from.len())
        .map_err(|error| Error::new(ErrorKind::OutOfMemory, error))?;
    // SAFETY: `Bits` has the layout of `T`, so the vector has room for that many bytes.
    let bytes =
        unsafe { std::slice::from_raw_parts_mut(bits.as_mut_ptr().cast(), from.size_in_bytes()) };
    prefer_huge_pages(bytes);
    to_bytes(from, bytes, stream)?;
    // SAFETY: every byte has been written, and any bytes are valid `Bits`.
    unsafe { bits.set_len(from.len()) };
    internal::into_checked_vec(bits)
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
    // SAFETY: any bytes are a valid `T`, and only initialised ones are written.
    let bytes =
        unsafe { std::slice::from_raw_parts_mut(host.as_mut_ptr().cast(), size_of_val(host)) };
    to_bytes(from, bytes, stream)
}

/// `bytes` has the size of `from`.
fn to_bytes<T: DeviceCopy>(
    from: Slice<'_, T>,
    bytes: &mut [MaybeUninit<u8>],
    stream: &Stream,
) -> Result<()> {
    let Some(ring) =
        staging::ring_for_plain_copy(&stream.device(), bytes.as_ptr().cast(), bytes.len())?
    else {
        // SAFETY: the sizes are equal.
        return unsafe { internal::download(bytes, stream, |submission| submission.read(&from)) };
    };
    staging::with_idle_memory(from, Access::Read, stream, |source| {
        // SAFETY: no work writes the range meanwhile.
        unsafe { lock(&ring).download(bytes, source) }
    })
}

/// Faulting in new memory 4 KiB at a time takes longer than copying it.
fn prefer_huge_pages(bytes: &mut [MaybeUninit<u8>]) {
    let skip = bytes.as_ptr().align_offset(HUGE_PAGE).min(bytes.len());
    let whole = (bytes.len() - skip) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        let advice = rustix::mm::Advice::LinuxHugepage;
        // SAFETY: the range is ours, and the advice changes no contents. It may be refused.
        let _ = unsafe { rustix::mm::madvise(bytes[skip..].as_mut_ptr().cast(), whole, advice) };
    }
}
