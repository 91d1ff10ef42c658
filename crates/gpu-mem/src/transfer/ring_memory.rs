//! The ring's pinned memory, which the first large copy of a process has to wait for.
//!
//! `cuMemHostAlloc` takes about 40 ms for 64 MiB, on one thread. Huge pages that the copy threads
//! touch and the driver then registers take 6.

use std::ffi::c_void;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpu_core::internal::driver::types::CU_MEMHOSTREGISTER_PORTABLE;
use gpu_core::internal::driver::{RelaxedCapture, api};
use gpu_core::internal::support::report;
use gpu_core::{DevicePtr, Result, Stream};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use super::crew::Crew;
use crate::resource::Pinned;
use crate::{Allocation, MemoryKind, PendingWork, Resource};

pub(super) const PAGE: usize = 4 << 10;
pub(super) const HUGE_PAGE: usize = 2 << 20;

/// Private pages of the process.
struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    fn new(len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address.
        let start =
            unsafe { mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE) }?;
        let mapping = Self { address: start as usize, len };
        // SAFETY: the range is ours, and neither advice changes its bytes in this process.
        unsafe {
            // A kernel with no huge pages refuses this, and the memory works all the same.
            let _ = madvise(start, len, Advice::LinuxHugepage);
            // After a fork, a write could otherwise go to a copy of a page that the GPU still reads.
            madvise(start, len, Advice::LinuxDontFork)?;
        }
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and nothing uses it any more.
        let _ = unsafe { munmap(self.address as *mut c_void, self.len) };
    }
}

/// Pins `bytes`, with the help of `helpers` threads of `crew`.
pub(super) fn pin(
    bytes: usize,
    stream: &Stream,
    crew: &Crew,
    helpers: usize,
) -> Result<Allocation> {
    // Some devices, such as older Jetsons, and some sandboxes cannot register memory.
    register(bytes, stream, crew, helpers).or_else(|_| Pinned::new().allocate(bytes, stream))
}

fn register(bytes: usize, stream: &Stream, crew: &Crew, helpers: usize) -> Result<Allocation> {
    let mapping = Mapping::new(bytes + HUGE_PAGE)?;
    let (start, next) = (mapping.address.next_multiple_of(HUGE_PAGE), AtomicUsize::new(0));
    let touch_some = || {
        let first = next.fetch_add(HUGE_PAGE, Ordering::Relaxed);
        for offset in (first..bytes.min(first + HUGE_PAGE)).step_by(PAGE) {
            // SAFETY: the byte is in the mapping, and no other thread has this offset.
            unsafe { ((start + offset) as *mut u8).write_volatile(0) };
        }
        first < bytes
    };
    crew.run(helpers, &touch_some, || while touch_some() {});

    let device = stream.device();
    let _relaxed = RelaxedCapture::enter(&device)?;
    // SAFETY: the range is in the mapping, which `release` keeps until it is unregistered.
    unsafe { api::cuMemHostRegister(start as *mut _, bytes, CU_MEMHOSTREGISTER_PORTABLE) }?;
    let mapping = std::mem::ManuallyDrop::new(mapping);
    let release = move |pending: PendingWork| {
        let freed = RelaxedCapture::enter(&device).and_then(|_relaxed| {
            pending.synchronize()?;
            // SAFETY: we registered the range, and no work uses it any more.
            unsafe { api::cuMemHostUnregister(start as *mut _) }?;
            drop(std::mem::ManuallyDrop::into_inner(mapping));
            Ok(())
        });
        report("freeing the staging ring", freed);
    };
    let ptr = DevicePtr::new(start as u64);
    // SAFETY: the memory is new and pinned, and only `release` frees it.
    Ok(unsafe { Allocation::from_raw_parts(ptr, bytes, MemoryKind::Pinned, stream, release) })
}
