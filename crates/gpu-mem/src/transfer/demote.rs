//! Moving a chunk out of a core's own cache, where the bus reads it at half its speed, and at
//! times writes it more slowly still.
//!
//! In a large copy, a lane's next chunk pushes the one before it out. Nothing follows the last.
//! Moving a chunk takes longer than copying it, so a thread does that only when it would be idle.

use std::cell::Cell;
use std::ops::Range;

use gpu_core::{Event, Result};

use super::streaming::LINE;

const BYTES_BETWEEN_QUERIES: usize = 64 << 10;

thread_local! {
    /// The last two chunks that this thread has emptied. The ring may be gone by now.
    static EMPTIED: Cell<[Range<u64>; 2]> = const { Cell::new([0..0, 0..0]) };
}

/// Remembers `chunk` for [`demote_emptied`].
pub(super) fn note_emptied(chunk: Range<u64>) {
    let [_, last] = EMPTIED.take();
    EMPTIED.set([last, chunk]);
}

/// Moves the last chunks that this thread has emptied to the cache that the cores share.
pub(super) fn demote_emptied() {
    EMPTIED.take().into_iter().flat_map(|chunk| chunk.step_by(LINE)).for_each(demote);
}

/// Moves `chunk` to the cache that the cores share, until `sent` says that the bus has read it.
pub(super) fn demote_until(sent: &Event, chunk: Range<u64>) -> Result<()> {
    for start in chunk.clone().step_by(BYTES_BETWEEN_QUERIES) {
        if sent.is_done()? {
            break;
        }
        (start..chunk.end).step_by(LINE).take(BYTES_BETWEEN_QUERIES / LINE).for_each(demote);
    }
    Ok(())
}

#[cfg(target_arch = "x86_64")]
fn demote(line: u64) {
    // SAFETY: it is a hint that cannot fault, and a processor without it takes it for a no-op.
    unsafe {
        std::arch::asm!("cldemote [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn demote(_line: u64) {}
