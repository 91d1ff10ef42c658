//! Blocking copies from the host.

use std::any::type_name;
use std::mem::MaybeUninit;

use gpu_core::internal::host_copy::{self, try_with_capacity};
use gpu_core::{DeviceCopy, Result, Stream, fail};

use super::convert::convert;
use super::gather::Strided;
use super::host_data::Shaped;
use super::lane::Fill;
use super::scatter::{self, scatter};
use super::staging::{self, SMALLEST_FILLED_COPY};
use super::stores::Stores;
use crate::buffer::{cast_for_copy, initialize};
use crate::{HostData, Numeric, SliceMut, UninitBuffer};

/// Copies a slice, a `Vec` or an ndarray array of any layout to `stream`'s device, in C order.
///
/// The memory comes from the device's current resource. Blocks until the copy, and so the
/// stream's earlier work, is done. A [`PinnedBuffer`](crate::PinnedBuffer) can be sent without
/// that, and so can [small data](UninitBuffer::copy_from_host_nonblocking).
///
/// ```
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let list = gpu_mem::to_device(&[1, 2, 3], &stream)?;
/// assert_eq!(list.to_host(&stream)?, [1, 2, 3]);
///
/// let matrix = ndarray::array![[1.0, 2.0], [3.0, 4.0]];
/// let transposed = gpu_mem::to_device(&matrix.t(), &stream)?;
/// assert_eq!(transposed.to_host(&stream)?, matrix.t());
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// # Errors
/// `OutOfMemory`; `Capturing` if the stream is being captured.
#[track_caller]
#[doc(alias = "todevice", alias = "_todevice", alias = "asarray")]
pub fn to_device<H: HostData + ?Sized>(
    host: &H,
    stream: &Stream,
) -> Result<H::OnDevice<H::Element>> {
    let room = UninitBuffer::new(host.host_view().len(), stream)?;
    Shaped::with_shape(room.copy_from_host(host, stream)?, host.host_view().raw_dim())
}

/// As [`to_device`], converting each element to `T` on the way.
///
/// ```
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let floats = gpu_mem::to_device_as::<f32, _>(&[1, 2, 3], &stream)?;
/// assert_eq!(floats.to_host(&stream)?, [1.0, 2.0, 3.0]);
/// assert!(gpu_mem::to_device_as::<u8, _>(&[300], &stream).is_err());
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// # Errors
/// A float `T` rounds. Otherwise an element that `T` cannot hold, such as 1.5 as an integer or
/// 1e39 as an `f32`, gives `InvalidInput`.
#[track_caller]
#[doc(alias = "todevice", alias = "astype")]
pub fn to_device_as<T, H>(host: &H, stream: &Stream) -> Result<H::OnDevice<T>>
where
    T: Numeric,
    H: HostData<Element: Numeric> + ?Sized,
{
    let view = host.host_view();
    let room = UninitBuffer::<T>::new(view.len(), stream)?;
    let source = Strided::new(view);
    let fill = |start, out: &mut [MaybeUninit<T>]| {
        let mut misfit = None;
        source.gather(start, out, |&value| {
            convert(value).unwrap_or_else(|| {
                misfit.get_or_insert(value);
                T::zeroed()
            })
        });
        match misfit {
            Some(value) => fail!(InvalidInput, "{value:?} does not fit in {}", type_name::<T>()),
            None => Ok(()),
        }
    };
    // SAFETY: it uploads every element, or fails.
    let buffer = unsafe { initialize(room, stream, |all| gathered(all, stream, fill)) }?;
    Shaped::with_shape(buffer, host.host_view().raw_dim())
}

pub(crate) fn from_host<T: DeviceCopy>(
    to: SliceMut<'_, T>,
    host: &(impl HostData<Element = T> + ?Sized),
    stream: &Stream,
) -> Result<()> {
    let view = host.host_view();
    to.shared.check_same_len(view.len())?;
    if let Some(elements) = view.as_slice() {
        // SAFETY: they are borrowed, and as many as `to` has.
        return unsafe { contiguous(to, elements.as_ptr(), stream) };
    }
    let source = Strided::new(view);
    gathered(to, stream, |start, out| {
        source.gather(start, out, |value| *value);
        Ok(())
    })
}

/// # Safety
/// `from` has as many elements as `to`. Others may write them meanwhile.
pub(super) unsafe fn contiguous<T: DeviceCopy>(
    mut to: SliceMut<'_, T>,
    from: *const T,
    stream: &Stream,
) -> Result<()> {
    let (from, len) = (from.cast::<u8>(), to.size_in_bytes());
    let Some(ring) = staging::ring_for_plain_copy(&stream.device(), from, len)? else {
        let bytes = std::ptr::slice_from_raw_parts(from, len);
        // SAFETY: the caller keeps that many bytes at `from` readable.
        return unsafe { host_copy::upload(bytes, stream, |submission| submission.write(&mut to)) };
    };
    let (host, stores) = (from as usize, Stores::for_upload_of(len));
    let fill: Fill<'_> = &|offset, out| {
        let copy = stores.copier(out.len());
        // SAFETY: the ring asks only for parts of the range.
        unsafe { copy(out.as_mut_ptr().cast(), (host + offset) as *const u8, out.len()) };
        Ok(())
    };
    scatter::upload(&[cast_for_copy::<u8>(to).shared], stream, Some(&ring), fill, None)?;
    stores.finish();
    Ok(())
}

/// `fill` writes all of the slice that it is given, with the elements from that number on.
pub(super) fn gathered<T: DeviceCopy>(
    to: SliceMut<'_, T>,
    stream: &Stream,
    fill: impl Fn(usize, &mut [MaybeUninit<T>]) -> Result<()> + Sync,
) -> Result<()> {
    if to.size_in_bytes() >= SMALLEST_FILLED_COPY {
        return scatter([to], stream, fill, None);
    }
    let mut elements = try_with_capacity(to.len())?;
    fill(0, &mut elements.spare_capacity_mut()[..to.len()])?;
    // SAFETY: `fill` has written them all.
    unsafe { contiguous(to, elements.as_ptr(), stream) }
}
