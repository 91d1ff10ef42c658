//! Bringing a file from the disk into the page cache in huge pages.
//!
//! Threads that read side by side hide their order from the kernel, which then fetches little at a
//! time, into small pages. A fault in a mapping that asks for huge pages fetches two of those. This
//! is all advice: where any of it is refused, the read that follows fetches its own bytes.

use std::fs::File;
use std::io::IoSliceMut;
use std::ptr::null_mut;

use rustix::io::{Errno, ReadWriteFlags, preadv2};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use super::ring_memory::{HUGE_PAGE, PAGE};

/// The kernel reads some huge pages past the end, which would be much of a shorter range.
const SHORTEST_RANGE: usize = 64 << 20;

/// Whether a range is long, and has to come from the disk. Its middle byte speaks for it, since
/// asking for a byte brings it in as a small page.
pub(super) fn is_worthwhile(file: &File, offset: u64, len: usize) -> bool {
    let middle = offset + len as u64 / 2;
    let ask = || preadv2(file, &mut [IoSliceMut::new(&mut [0])], middle, ReadWriteFlags::NOWAIT);
    // With larger base pages, a huge one is up to 512 MiB.
    len >= SHORTEST_RANGE && rustix::param::page_size() == PAGE && ask() == Err(Errno::AGAIN)
}

/// Fetches the huge pages of a range. The last comes first, since another thread has most likely
/// asked for the first already.
pub(super) fn fetch(file: &File, offset: u64, len: usize) {
    let pages = offset / HUGE_PAGE as u64..(offset + len as u64).div_ceil(HUGE_PAGE as u64);
    let _ = pages.rev().try_for_each(|page| fault_at(file, page * HUGE_PAGE as u64));
}

fn fault_at(file: &File, offset: u64) -> rustix::io::Result<()> {
    // SAFETY: the kernel picks the address, and only these calls use it. They give an error, and no
    // signal, for a page that the file no longer has.
    unsafe {
        let page = mmap(null_mut(), 1, ProtFlags::READ, MapFlags::SHARED, file, offset)?;
        let faulted = madvise(page, 1, Advice::LinuxHugepage)
            .and_then(|()| madvise(page, 1, Advice::LinuxPopulateRead));
        munmap(page, 1).and(faulted)
    }
}
