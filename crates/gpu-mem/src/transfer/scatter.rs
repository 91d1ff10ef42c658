//! One upload into many targets, which share chunks and so move at the speed of a large one.

use std::any::Any;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;

use gpu_core::internal::driver::api;
use gpu_core::internal::host_copy::try_with_capacity;
use gpu_core::internal::order::Access;
use gpu_core::internal::support::lock;
use gpu_core::{DeviceCopy, DeviceGuard, Result, Stream, fail};

use super::joined::Joined;
use super::lane::{Fill, Lane};
use super::ring::{Progress, Ring};
use super::staging::{self, LARGEST_CHUNK, SMALLEST_FILLED_COPY};
use crate::buffer::unaligned_slice;
use crate::{Slice, SliceMut};

/// The most claims that one upload opens on one allocation. Each is compared with all the others.
const MAX_CLAIMS: usize = 1024;

/// Fills the targets as if they lay end to end. Blocks until that is done.
///
/// `fill` writes all of the slice that it is given, with the elements from that number on.
pub(super) fn scatter<'a, T: DeviceCopy>(
    targets: impl IntoIterator<Item = SliceMut<'a, T>>,
    stream: &Stream,
    fill: impl Fn(usize, &mut [MaybeUninit<T>]) -> Result<()> + Sync,
    progress: Progress<'_>,
) -> Result<()> {
    let targets = Vec::from_iter(targets.into_iter().map(|target| target.shared));
    check_apart(&targets)?;
    let (size, bytes) = (size_of::<T>(), targets.iter().map(Slice::size_in_bytes).sum::<usize>());
    let fill: Fill<'_> = &|offset, chunk| {
        let (start, len) = (chunk.as_mut_ptr().cast(), chunk.len() / size);
        // SAFETY: a chunk is aligned for `T`, and a step is a whole number of them.
        fill(offset / size, unsafe { std::slice::from_raw_parts_mut(start, len) })
    };
    let ring = match bytes {
        0 => return Ok(()),
        SMALLEST_FILLED_COPY.. => staging::ring(&stream.device(), size)?,
        _ => None,
    };
    upload(&targets, stream, ring.as_deref(), fill, progress)
}

/// Views of a region or of a tensor can overlap, and several threads would then write one byte.
fn check_apart<T: DeviceCopy>(targets: &[Slice<'_, T>]) -> Result<()> {
    let filled = targets.iter().filter(|it| it.size_in_bytes() > 0);
    let mut spans =
        Vec::from_iter(filled.map(|it| (it.ptr().address(), it.size_in_bytes() as u64)));
    spans.sort_unstable();
    match spans.windows(2).find(|pair| pair[0].0 + pair[0].1 > pair[1].0) {
        Some(pair) => fail!(InvalidInput, "two targets overlap at {:#x}", pair[1].0),
        None => Ok(()),
    }
}

/// As [`scatter`] of targets that the caller may write, given a ring whose chunks fit an element.
pub(super) fn upload<T: DeviceCopy>(
    targets: &[Slice<'_, T>],
    stream: &Stream,
    ring: Option<&Ring>,
    fill: Fill<'_>,
    progress: Progress<'_>,
) -> Result<()> {
    let panic = HeldPanic::default();
    let fill: Fill<'_> = &|offset, chunk| panic.catch(|| fill(offset, chunk));
    // The caller's code may change the current context, which the copy goes on with.
    let mut guarded = progress.map(|hear| {
        |done| DeviceGuard::new(&stream.device()).and_then(|_restores| panic.catch(|| hear(done)))
    });
    let progress: Progress<'_> = guarded.as_mut().map(|it| it as _);
    let uploaded = staging::with_idle_memory(&claims(targets)?, Access::Write, stream, || {
        let to = addresses(targets);
        // SAFETY: no other work uses the targets meanwhile, and a ring's chunks fit an element.
        unsafe {
            match ring {
                Some(ring) => ring.upload(&to, size_of::<T>(), fill, progress),
                None => upload_pageable::<T>(&to, stream, fill, progress),
            }
        }
    });
    panic.resume();
    uploaded
}

/// Makes a panic in the caller's code an error, which stops all threads of a copy, and keeps it
/// until they have stopped.
#[derive(Default)]
struct HeldPanic(Mutex<Option<Box<dyn Any + Send>>>);

impl HeldPanic {
    fn catch(&self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|payload| {
            lock(&self.0).get_or_insert(payload);
            fail!(Other, "a thread of the copy has panicked")
        })
    }

    fn resume(&self) {
        if let Some(payload) = lock(&self.0).take() {
            resume_unwind(payload);
        }
    }
}

/// Few slices that cover the targets, only for ordering the upload with other work.
fn claims<'a, T: DeviceCopy>(targets: &[Slice<'a, T>]) -> Result<Vec<Slice<'a, u8>>> {
    let (mut sorted, mut claims) = (targets.to_vec(), Vec::new());
    sorted.sort_by_key(|it| (std::ptr::from_ref(it.allocation), it.bytes().start));
    for parts in sorted.chunk_by(|a, b| std::ptr::eq(a.allocation, b.allocation)) {
        for range in cover(parts.iter().map(|it| it.bytes()).collect(), MAX_CLAIMS) {
            // SAFETY: nothing is read through the slice.
            claims.push(unsafe { unaligned_slice(parts[0].allocation, range.start, range.len()) }?);
        }
    }
    Ok(claims)
}

/// At most `limit` ranges that cover `ranges`, which are sorted by their starts. Those that touch
/// are joined, and then, if they are still too many, those with the smallest gaps between them.
fn cover(mut ranges: Vec<Range<usize>>, limit: usize) -> Vec<Range<usize>> {
    let join_across = |ranges: &mut Vec<Range<usize>>, gap: usize| {
        ranges.dedup_by(|next, last| {
            let is_near = next.start <= last.end + gap;
            if is_near {
                last.end = last.end.max(next.end);
            }
            is_near
        });
    };
    join_across(&mut ranges, 0);
    if let Some(excess) = ranges.len().checked_sub(limit + 1) {
        let mut gaps = Vec::from_iter(ranges.windows(2).map(|pair| pair[1].start - pair[0].end));
        join_across(&mut ranges, *gaps.select_nth_unstable(excess).1);
    }
    ranges
}

/// The targets' addresses. Neighbours are joined, since a driver call costs more than a small copy.
/// A device is current.
fn addresses<T: DeviceCopy>(targets: &[Slice<'_, T>]) -> Joined<u64> {
    let (mut joined, mut mapping) = (Joined::new(), 0..0);
    for target in targets {
        let start = target.ptr().address();
        joined.push(start, target.size_in_bytes(), |last, len| {
            if last + len as u64 != start {
                return false;
            }
            // A copy cannot cross from one of the driver's allocations into the next.
            if !mapping.contains(&start) {
                let (mut base, mut size) = (0, 0);
                // SAFETY: the pointers are to locals, and the driver only looks the address up.
                let found = unsafe { api::cuMemGetAddressRange(&mut base, &mut size, start) };
                mapping = found.map_or(0..0, |()| base..base + size as u64);
            }
            mapping.contains(&(start - 1))
        });
    }
    joined
}

/// Uploads through one pageable chunk, on this thread.
///
/// # Safety
/// No other work uses `to`. The stream's device is current.
unsafe fn upload_pageable<T>(
    to: &Joined<u64>,
    stream: &Stream,
    fill: Fill<'_>,
    mut progress: Progress<'_>,
) -> Result<()> {
    let step = LARGEST_CHUNK.next_multiple_of(size_of::<T>()).min(to.len());
    let mut chunk = try_with_capacity::<T>(step / size_of::<T>())?;
    let lane = Lane { stream: stream.clone(), chunks: [chunk.as_mut_ptr() as u64; 2] };
    for start in (0..to.len()).step_by(step) {
        let end = to.len().min(start + step);
        // SAFETY: one step uses one chunk, which is ours and has room. No other work uses `to`.
        unsafe { lane.upload(to, &mut std::iter::once(start..end), fill) }?;
        if let Some(hear) = progress.as_mut().filter(|_| end < to.len()) {
            hear(end)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cover_takes_in_the_smallest_gaps_and_only_past_its_limit() {
        let cover = |limit| cover(vec![0..2, 1..1, 2..4, 9..10, 11..12, 15..16], limit);
        assert_eq!(cover(4), [0..4, 9..10, 11..12, 15..16]);
        assert_eq!(cover(3), [0..4, 9..12, 15..16]);
        assert_eq!(cover(2), [0..4, 9..16]);
        assert_eq!(cover(1), std::slice::from_ref(&(0..16)));
    }
}
