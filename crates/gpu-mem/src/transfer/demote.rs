//! Moving a chunk out of a core's own cache, from which the bus reads at half its speed.
//!
//! In a large copy, a lane's next chunk pushes the one before it out. Nothing follows the last.

use std::ops::Range;

use gpu_core::{Event, Result};

use super::streaming::LINE;

const BYTES_BETWEEN_QUERIES: usize = 64 << 10;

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
