//! Copies to and from host memory that another thread or process may write meanwhile.
//!
//! Rust makes a race on plain accesses undefined. So these touch such memory only through the
//! driver, the C library, assembly or atomics, and a race gives no worse than a mix of bytes.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use gpu_core::{DeviceCopy, Result, Stream};
use ndarray::{ArrayView, ArrayViewD, Dimension};

use super::gather::Strided;
use super::memmove::copy_shared;
use super::upload;
use crate::buffer::cast_for_copy;
use crate::{HostData, SliceMut};

/// How much of a strided array is gathered at a time. It stays in a core's cache.
const BATCH: usize = 1 << 20;

/// Some aligned bytes of shared memory.
pub trait Unit: Sync {
    type Bytes: DeviceCopy + bytemuck::Pod;

    fn bytes(&self) -> Self::Bytes;
}

macro_rules! units {
    ($($atomic:ty),*) => {$(
        impl Unit for $atomic {
            type Bytes = [u8; size_of::<Self>()];

            #[inline]
            fn bytes(&self) -> Self::Bytes {
                // Relaxed loads are the ones that Rust allows on read-only pages.
                self.load(Ordering::Relaxed).to_ne_bytes()
            }
        }
    )*};
}

units!(AtomicU8, AtomicU16, AtomicU32, AtomicU64);

/// Copies `from` in C order. Blocks until that is done.
pub fn upload_units<U: Unit>(
    to: SliceMut<'_, u8>,
    from: ArrayViewD<'_, U>,
    stream: &Stream,
) -> Result<()> {
    let to = cast_for_copy::<U::Bytes>(to);
    to.shared.check_same_len(from.len())?;
    if from.is_standard_layout() {
        // SAFETY: `from` is borrowed, and has the size of `to`.
        return unsafe { upload::contiguous(to, from.as_ptr().cast(), stream) };
    }
    let source = Strided::new(from);
    upload::gathered(to, stream, |start, out| {
        source.gather(start, out, U::bytes);
        Ok(())
    })
}

/// Writes `from` to `to` in C order.
///
/// # Safety
/// As for [`write_elements`].
pub unsafe fn write_units<U: Unit>(to: *mut u8, from: ArrayViewD<'_, U>) {
    // SAFETY: the caller gives room at `to` that is apart from the source and unborrowed.
    unsafe { write(to, from, U::bytes) }
}

/// Writes `host`'s elements to `to` in C order.
///
/// # Safety
/// `to` has room for them, at any alignment, is apart from them, and has no reference into it.
pub unsafe fn write_elements<H: HostData + ?Sized>(to: *mut u8, host: &H) {
    // SAFETY: the caller gives room at `to` that is apart from the source and unborrowed.
    unsafe { write(to, host.host_view(), |element| *element) }
}

/// # Safety
/// As for [`write_elements`]. `read` gives an element's own bytes.
unsafe fn write<T, Bytes: Copy>(
    to: *mut u8,
    from: ArrayView<'_, T, impl Dimension>,
    read: impl Fn(&T) -> Bytes,
) {
    let (len, size) = (from.len(), size_of::<T>());
    if from.is_standard_layout() || size == 0 {
        // SAFETY: the caller gives room at `to` that is apart from the source and unborrowed.
        return unsafe { copy_shared(to, from.as_ptr().cast(), len * size) };
    }
    let source = Strided::new(from);
    let mut batch = Box::<[Bytes]>::new_uninit_slice((BATCH / size).min(len).max(1));
    for start in (0..len).step_by(batch.len()) {
        let count = batch.len().min(len - start);
        let batch: &mut [MaybeUninit<Bytes>] = &mut batch[..count];
        source.gather(start, batch, &read);
        // SAFETY: `to` has room for every element, and the batch has been filled.
        unsafe { copy_shared(to.add(start * size), batch.as_ptr().cast(), count * size) };
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Array2;

    use super::*;

    #[test]
    fn a_strided_array_of_several_batches_is_written_whole_at_any_alignment() {
        let array = Array2::from_shape_fn((700, 900), |(row, column)| (row * 900 + column) as u32);
        let mut target = vec![0xff; 4 * array.len() + 2];
        // SAFETY: it has room.
        unsafe { write_elements(target[1..].as_mut_ptr(), &array.t()) };
        let elements = array.t().into_iter().flat_map(|element| element.to_ne_bytes());
        assert!(target.into_iter().eq([0xff].into_iter().chain(elements).chain([0xff])));
    }
}
