//! Fills and copies that never touch the host, and so can be captured.

use gpu_core::internal::driver::types::Handle;
use gpu_core::internal::driver::{Failure, api, or_with_context};
use gpu_core::internal::order::Access;
use gpu_core::internal::streams::submit_lightly;
use gpu_core::{Device, DeviceCopy, DeviceGuard, DeviceMemory, Result, Stream};

use crate::{Allocation, Slice, SliceMut};

pub(crate) fn fill<T: DeviceCopy>(to: SliceMut<'_, T>, value: T, stream: &Stream) -> Result<()> {
    if to.is_empty() {
        return Ok(());
    }
    let (mut to, queue) = (to, Handle(stream.as_raw()));
    let (pattern, size) = (bytemuck::bytes_of(&value), to.size_in_bytes());
    let device = stream.device();
    submit_lightly(stream, |submission| {
        let start = submission.write(&mut to)?.address();
        let is_word = |width: usize| {
            pattern.len().is_multiple_of(width) && start.is_multiple_of(width as u64)
        };
        let repeats = |width: usize| pattern.chunks(width).all(|word| word == &pattern[..width]);
        if let Some(width) = [1, 2, 4].into_iter().find(|width| is_word(*width) && repeats(*width))
        {
            // SAFETY: the range is declared, and is a whole number of aligned words.
            return or_with_context(&device, || unsafe {
                set_words(start, &pattern[..width], size / width, queue)
            });
        }
        let _current = DeviceGuard::new(&device)?;
        // The first element word by word, then doubling: a graph can hold no host pointer.
        let width = if is_word(4) { 4 } else { 1 };
        for (index, word) in pattern.chunks(width).enumerate() {
            // SAFETY: the word is aligned, and inside the first element.
            unsafe { set_words(start + (index * width) as u64, word, 1, queue) }?;
        }
        let mut done = pattern.len();
        while done < size {
            let more = done.min(size - done);
            // SAFETY: both ranges are inside the declared one, and apart.
            unsafe { api::cuMemcpyAsync(start + done as u64, start, more, queue) }?;
            done += more;
        }
        Ok(())
    })
}

/// # Safety
/// `to` is aligned for `word`, of 1, 2 or 4 bytes, and `count` of them are declared for writing.
unsafe fn set_words(to: u64, word: &[u8], count: usize, queue: Handle) -> Result<(), Failure> {
    // SAFETY: the caller has declared the words, and they are aligned.
    unsafe {
        match *word {
            [a, b, c, d] => {
                api::cuMemsetD32Async(to, u32::from_ne_bytes([a, b, c, d]), count, queue)
            }
            [a, b] => api::cuMemsetD16Async(to, u16::from_ne_bytes([a, b]), count, queue),
            _ => api::cuMemsetD8Async(to, word[0], count, queue),
        }
    }
}

pub(crate) fn copy<T: DeviceCopy>(
    to: SliceMut<'_, T>,
    from: Slice<'_, T>,
    stream: &Stream,
) -> Result<()> {
    to.shared.check_same_len(from.len())?;
    if to.is_empty() {
        return Ok(());
    }
    let (size, queue) = (to.size_in_bytes(), Handle(stream.as_raw()));
    // Borrows rule this out, except in memory that is shared.
    if to.ptr().address().abs_diff(from.ptr().address()) < size as u64 {
        gpu_core::fail!(InvalidInput, "a copy's source and target overlap");
    }
    stream.submit(|submission| {
        let source = from.declare(submission, Access::Read)?.address();
        let target = to.shared.declare(submission, Access::Write)?.address();
        let is_far = |holder: &Device| !stream.device().has_peer_access(holder);
        if let (Some(there), Some(here)) = (to.resident_on(), from.resident_on())
            && (is_far(&there) || is_far(&here))
            && !submission.is_capturing()
        {
            let (there, here) = (Handle(there.raw_context()?), Handle(here.raw_context()?));
            // SAFETY: both ranges are declared and of one size; they are apart.
            return Ok(unsafe {
                api::cuMemcpyPeerAsync(target, there, source, here, size, queue)
            }?);
        }
        if submission.is_capturing() {
            for side in [to.shared, from] {
                if let Some(holder) = side.resident_on().filter(is_far) {
                    open_to_graph(side.allocation, &holder, &stream.device())?;
                }
            }
        }
        // SAFETY: both ranges are declared, and the stream's device can address both.
        Ok(unsafe { api::cuMemcpyAsync(target, source, size, queue) }?)
    })
}

/// `cuMemcpyPeerAsync` cannot be captured, and a plain copy needs pooled memory to be mapped for the
/// device that runs it.
fn open_to_graph(memory: &Allocation, holder: &Device, user: &Device) -> Result<()> {
    if !user.can_access_peer(holder)? {
        gpu_core::fail!(
            Capturing,
            "a graph on {user} cannot copy the memory of {holder}, which is not its peer; copy \
             through a `HostBuffer`"
        );
    }
    memory.grant(user)
}
