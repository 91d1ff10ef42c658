//! The memory that a capture's temporaries have left, and which of its streams may take it.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use gpu_core::internal::order::Frontier;

use crate::pool::ranges::RangeSet;

/// The ranges that hold a block's bytes, at their original addresses. A stitched block has several.
pub(super) type Parts = Vec<Range<u64>>;

/// Branches of a graph run side by side, so a stream takes a hole only once it follows all the work
/// on it. Streams are known by their timeline's id.
#[derive(Default)]
pub(super) struct Holes {
    /// Each stream's own holes. Another stream may take them once it follows their frontier.
    by_stream: BTreeMap<u64, (RangeSet, Frontier)>,
    /// Blocks that were used away from their home, oldest first, by the streams that used them.
    /// They stay apart until some stream follows their work, since no stream might follow all the
    /// work on a merged hole.
    crossed: BTreeMap<Vec<u64>, VecDeque<(Parts, Frontier)>>,
}

impl Holes {
    /// Adds memory of the stream `home`, whose captured work ends at `end`.
    pub(super) fn add(&mut self, home: u64, parts: Parts, end: Frontier) {
        if end.streams().all(|stream| stream == home) {
            give(self.by_stream.entry(home).or_default(), parts, &end);
        } else {
            self.crossed.entry(end.streams().collect()).or_default().push_back((parts, end));
        }
    }

    /// The holes that `stream` may take, its own first.
    pub(super) fn usable(
        &mut self,
        stream: u64,
        follows: impl Fn(&Frontier) -> bool,
    ) -> Vec<&mut RangeSet> {
        let own = self.by_stream.entry(stream).or_default();
        self.crossed.retain(|_, blocks| {
            let count = blocks.iter().take_while(|(_, end)| follows(end)).count();
            blocks.drain(..count).for_each(|(parts, end)| give(own, parts, &end));
            !blocks.is_empty()
        });
        self.by_stream.retain(|_, (ranges, _)| ranges.bytes() > 0);
        let mut usable = Vec::from_iter(self.by_stream.iter_mut().filter(|(_, it)| follows(&it.1)));
        usable.sort_by_key(|(owner, _)| **owner != stream);
        usable.into_iter().map(|(_, (ranges, _))| ranges).collect()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Range<u64>> {
        let crossed = self.crossed.values().flatten().flat_map(|(parts, _)| parts).cloned();
        self.by_stream.values().flat_map(|(ranges, _)| ranges.longest_first()).chain(crossed)
    }
}

fn give((ranges, frontier): &mut (RangeSet, Frontier), parts: Parts, end: &Frontier) {
    parts.into_iter().for_each(|part| ranges.insert(part));
    frontier.merge(end);
}
