//! Reserved addresses that have no page yet.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Debug, Default)]
pub(super) struct Holes {
    /// Start to end.
    holes: BTreeMap<u64, u64>,
}

impl Holes {
    pub(super) fn insert(&mut self, Range { mut start, end }: Range<u64>) {
        let end = self.holes.remove(&end).unwrap_or(end);
        if let Some((&below, _)) = self.holes.range(..start).next_back().filter(|it| *it.1 == start)
        {
            start = below;
        }
        self.holes.insert(start, end);
    }

    /// `range` lies in one hole.
    pub(super) fn remove(&mut self, range: &Range<u64>) {
        if let Some((&start, &end)) = self.holes.range(..=range.start).next_back() {
            self.holes.remove(&start);
            let rest = [(start, range.start), (range.end, end)];
            self.holes.extend(rest.into_iter().filter(|(start, end)| start < end));
        }
    }

    /// The size of the hole that starts at `address`, or 0.
    pub(super) fn room_at(&self, address: u64) -> u64 {
        self.holes.get(&address).map_or(0, |end| end - address)
    }

    /// Where a new stretch of `bytes` should start: in the middle of the largest hole, so that
    /// both it and the stretch below can go on growing.
    pub(super) fn place(&self, bytes: u64, alignment: u64) -> Option<u64> {
        let (start, end) = self.holes.iter().max_by_key(|(start, end)| *end - *start)?;
        let slack = (end - start).checked_sub(bytes)?;
        Some(start + slack / 2 / alignment * alignment)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stretches_are_spread_and_holes_merge_again() {
        let mut holes = Holes::default();
        holes.insert(0..100);
        assert_eq!(holes.place(20, 10), Some(40));
        holes.remove(&(40..60));
        assert_eq!((holes.room_at(0), holes.room_at(60), holes.room_at(70)), (40, 40, 0));
        assert_eq!(holes.place(41, 10), None);
        holes.insert(40..60);
        assert_eq!(holes.place(100, 10), Some(0));
    }
}
