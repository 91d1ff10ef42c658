//! Uploading many host arrays as one.

use std::mem::MaybeUninit;

use gpu_core::{Result, Stream};

use super::gather::Strided;
use super::host_data::Shaped;
use super::joined::Joined;
use super::scatter::scatter;
use super::stores::Stores;
use crate::buffer::room_of;
use crate::pool::grow_ahead;
use crate::{HostData, UninitBuffer};

enum Source<'a, T> {
    Contiguous(&'a [T]),
    Strided(Strided<'a, T>),
}

/// As [`to_device`](crate::to_device) of each array, in one copy that waits only once.
///
/// The arrays share the chunks of the [staging](crate::Staging) ring, so small ones are copied by
/// several threads too. Each result has memory of its own, and is freed on its own.
///
/// ```
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// let stream = device.new_stream()?;
/// let layers = [vec![1.0f32, 2.0], vec![3.0], vec![4.0, 5.0, 6.0]];
/// let on_device = gpu_mem::to_device_many(&layers, &stream)?;
/// assert_eq!(on_device[2].to_host(&stream)?, layers[2]);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// # Errors
/// `OutOfMemory`; `Capturing` if the stream is being captured.
#[track_caller]
pub fn to_device_many<'a, H: HostData + ?Sized + 'a>(
    hosts: impl IntoIterator<Item = &'a H>,
    stream: &Stream,
) -> Result<Vec<H::OnDevice<H::Element>>> {
    let (mut rooms, mut sources) = (Vec::new(), Joined::new());
    let views = Vec::from_iter(hosts.into_iter().map(H::host_view));
    let sizes = views.iter().map(|view| view.len().saturating_mul(size_of::<H::Element>()));
    grow_ahead(&stream.device(), sizes)?;
    for view in views {
        let len = view.len();
        rooms.push((UninitBuffer::<H::Element>::new(len, stream)?, view.raw_dim()));
        let source = match view.to_slice() {
            Some(elements) => Source::Contiguous(elements),
            None => Source::Strided(Strided::new(view)),
        };
        sources.push(source, len, |_, _| false);
    }
    let stores = Stores::for_upload_of(sources.len() * size_of::<H::Element>());
    let fill = |start, out: &mut [MaybeUninit<H::Element>]| {
        let copy = stores.copier(size_of_val(out));
        for (source, offset, place) in sources.cut(start, out.len()) {
            let out = &mut out[place];
            match source {
                Source::Contiguous(elements) => {
                    let from = &elements[offset..][..out.len()];
                    let (to, size) = (out.as_mut_ptr().cast(), size_of_val(from));
                    // SAFETY: both slices have that size, and `out` is borrowed exclusively.
                    unsafe { copy(to, from.as_ptr().cast(), size) };
                }
                Source::Strided(array) => array.gather(offset, out, |value| *value),
            }
        }
        Ok(())
    };
    // SAFETY: an upload reads none of its targets.
    let targets = rooms.iter_mut().map(|(room, _)| unsafe { room_of(room) });
    scatter(targets, stream, fill, None)?;
    stores.finish();
    // SAFETY: the upload has written every element.
    let filled = rooms.into_iter().map(|(room, shape)| (unsafe { room.assume_init() }, shape));
    filled.map(|(buffer, shape)| Shaped::with_shape(buffer, shape)).collect()
}
