//! Size arithmetic that cannot wrap.

use gpu_core::{Error, ErrorKind, Result, fail};

/// The alignment of every allocation, in bytes. It is that of `cudaMalloc`.
pub const ALIGNMENT: usize = 256;

/// Rounds `size` up to a multiple of [`ALIGNMENT`].
///
/// ```
/// assert_eq!(gpu_mem::align_size(1)?, 256);
/// assert_eq!(gpu_mem::align_size(0)?, 0);
/// assert!(gpu_mem::align_size(usize::MAX).is_err());
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// # Errors
/// `Overflow` if the result does not fit.
#[inline]
#[doc(alias = "align_up")]
pub fn align_size(size: usize) -> Result<usize> {
    align_size_to(size, ALIGNMENT)
}

/// Rounds `size` up to a multiple of `alignment`, which need not be a power of two.
///
/// ```
/// assert_eq!(gpu_mem::align_size_to(100, 48)?, 144);
/// assert!(gpu_mem::align_size_to(100, 0).is_err());
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// # Errors
/// `Overflow` if the result does not fit; `InvalidInput` if `alignment` is 0.
#[inline]
pub fn align_size_to(size: usize, alignment: usize) -> Result<usize> {
    size.checked_next_multiple_of(alignment).ok_or_else(|| cannot_align(size, alignment))
}

#[cold]
fn cannot_align(size: usize, alignment: usize) -> Error {
    let kind = if alignment == 0 { ErrorKind::InvalidInput } else { ErrorKind::Overflow };
    Error::new(kind, format!("cannot round {size} bytes up to a multiple of {alignment}"))
}

/// The size of `len` elements in bytes, or `Overflow`.
#[inline]
pub(crate) fn size_of_elements<T>(len: usize) -> Result<usize> {
    const {
        assert!(size_of::<T>() > 0, "an element cannot be zero-sized");
        assert!(align_of::<T>() <= ALIGNMENT, "an element's alignment is at most 256");
    }
    match len.checked_mul(size_of::<T>()) {
        Some(bytes) => Ok(bytes),
        None => fail!(Overflow, "the size of {len} elements of {} bytes overflows", size_of::<T>()),
    }
}

/// A byte count as people read it, such as `1.50 GiB`.
pub(crate) struct Bytes(pub usize);

impl std::fmt::Display for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match [(30, "GiB"), (20, "MiB"), (10, "KiB")].iter().find(|(bits, _)| self.0 >> bits > 0) {
            Some((bits, unit)) => write!(f, "{:.2} {unit}", self.0 as f64 / f64::from(1 << bits)),
            None => write!(f, "{} B", self.0),
        }
    }
}
