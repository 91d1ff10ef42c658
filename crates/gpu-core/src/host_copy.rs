//! Blocking copies between a device and borrowed host memory, by the driver alone.
//!
//! They wait for the stream because nothing else ends the driver's access to the host bytes: a
//! slice may be pinned, and then even an upload reads it after the call has returned.

use std::any::type_name;
use std::mem::ManuallyDrop;

use crate::driver::api;
use crate::order::SubmissionExt;
use crate::{
    DeviceCopy, DeviceGuard, DevicePtr, Error, ErrorKind, Result, Stream, Submission, fail,
};

/// Copies `bytes` to the address that `declare` gives, and waits.
///
/// # Safety
/// `bytes` can be read throughout. `declare` declares a write of at least that many bytes there.
pub unsafe fn upload<'a>(
    bytes: *const [u8],
    stream: &'a Stream,
    declare: impl FnOnce(&mut Submission<'a>) -> Result<DevicePtr>,
) -> Result<()> {
    let from = bytes.cast::<u8>() as u64;
    // SAFETY: the caller keeps `bytes` readable, and `declare` gives a destination that long.
    unsafe { copy(bytes.len(), stream, |submission| Ok((declare(submission)?.address(), from))) }
}

/// Fills `bytes` from the address that `declare` gives, and waits.
///
/// # Safety
/// `bytes` can be written throughout. `declare` declares a read of at least that many bytes there.
pub unsafe fn download<'a>(
    bytes: *mut [u8],
    stream: &'a Stream,
    declare: impl FnOnce(&mut Submission<'a>) -> Result<DevicePtr>,
) -> Result<()> {
    let to = bytes.cast::<u8>() as u64;
    // SAFETY: the caller keeps `bytes` writable, and `declare` gives a source that long.
    unsafe { copy(bytes.len(), stream, |submission| Ok((to, declare(submission)?.address()))) }
}

/// # Safety
/// `ends` gives a destination and a source of `len` bytes, each declared or borrowed.
unsafe fn copy<'a>(
    len: usize,
    stream: &'a Stream,
    ends: impl FnOnce(&mut Submission<'a>) -> Result<(u64, u64)>,
) -> Result<()> {
    if len == 0 {
        return Ok(());
    }
    let _current = DeviceGuard::unless_current(&stream.device())?;
    stream.submit_while_current(|submission| {
        refuse_capture(submission)?;
        let (to, from) = ends(submission)?;
        // SAFETY: both ends are declared or borrowed, and the borrow outlasts the wait below.
        unsafe { api::cuMemcpyAsync(to, from, len, stream.handle()) }
            .map_err(|failure| failure.context(format!("copying {len} bytes")))?;
        submission.close_and_synchronize()
    })
}

/// Fails under capture, since a replay would touch host memory that is no longer borrowed.
pub fn refuse_capture(submission: &Submission<'_>) -> Result<()> {
    if submission.is_capturing() {
        fail!(
            Capturing,
            "cannot copy to or from the host on a stream that is being captured, except with \
             gpu-mem's `HostBuffer`"
        );
    }
    Ok(())
}

/// An empty vector with room for `len` elements. A lack of host memory is an error, not an abort.
#[inline]
pub fn try_with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut room = Vec::new();
    room.try_reserve_exact(len).map_err(|error| Error::new(ErrorKind::OutOfMemory, error))?;
    Ok(room)
}

/// Checks that bits from a device are values of `T`. It compiles to nothing for `Pod` types.
pub fn check_bits<T: DeviceCopy>(bits: &[T::Bits]) -> Result<()> {
    match bits.iter().position(|bits| !T::is_valid_bit_pattern(bits)) {
        Some(index) => fail!(InvalidData, "element {index} is not a valid {}", type_name::<T>()),
        None => Ok(()),
    }
}

/// Checks the bits, and turns them into a vector of `T` without a copy.
pub fn into_checked_vec<T: DeviceCopy>(bits: Vec<T::Bits>) -> Result<Vec<T>> {
    const { assert!(size_of::<T>() == size_of::<T::Bits>() && align_of::<T>() == align_of::<T::Bits>()) };
    check_bits::<T>(&bits)?;
    let mut bits = ManuallyDrop::new(bits);
    // SAFETY: both types have one layout, and every element is a valid `T`.
    Ok(unsafe { Vec::from_raw_parts(bits.as_mut_ptr().cast(), bits.len(), bits.capacity()) })
}
