//! Where a pool's memory comes from.

mod address_space;
mod chunks;
mod pages;

use std::ops::Range;

pub(super) use chunks::Chunks;
use gpu_core::{Device, Result};
pub(super) use pages::Pages;

/// The pool's offsets are addresses, with a tag above this bit. Chunks that happen to touch get
/// different tags, so that no block spans two of them.
const TAG_SHIFT: u32 = 60;

#[inline]
pub(super) fn address_of(offset: u64) -> u64 {
    offset & ((1 << TAG_SHIFT) - 1)
}

pub(super) trait Backing: Send {
    /// Whether `bytes` more could follow on from `end`.
    fn can_extend(&self, end: u64, bytes: u64) -> bool;

    /// Gets at least `bytes` and at most `room`, right after `end` if that is given.
    /// After an error, nothing has changed.
    fn grow(&mut self, end: Option<u64>, bytes: u64, room: u64) -> Result<Range<u64>>;

    /// Gives back one whole page or chunk inside `idle`, which no work uses, if there is any.
    fn release_one(&mut self, idle: &Range<u64>) -> Result<Option<Range<u64>>>;

    /// Blocks until a page that is released really goes back.
    fn settle(&mut self) -> Result<()> {
        Ok(())
    }

    /// Itself, if its memory can be moved.
    fn as_pages(&mut self) -> Option<&mut Pages> {
        None
    }

    /// Lets `peer` reach all memory, present and future.
    fn grant(&mut self, peer: &Device) -> Result<()>;

    /// Keeps drop from giving anything back.
    fn leak(&mut self);
}
