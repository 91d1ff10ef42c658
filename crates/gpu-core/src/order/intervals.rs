//! Values for ranges that may overlap, found by range.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

/// Up to this many are searched one by one, which is faster than a tree.
const MAX_RECENT: usize = 8;

/// A range that is not empty, and who uses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub start: usize,
    pub end: usize,
    /// The id of a timeline, or 0 for the host.
    pub timeline: u64,
    /// The thread that queues the work, or 0 if that does not matter.
    pub thread: u64,
}

impl Key {
    #[inline]
    pub(super) fn new(range: &Range<usize>, timeline: u64, thread: u64) -> Self {
        Self { start: range.start, end: range.end, timeline, thread }
    }

    pub(super) fn range(&self) -> Range<usize> {
        self.start..self.end
    }

    pub(super) fn overlaps(&self, range: &Range<usize>) -> bool {
        self.start < range.end && range.start < self.end
    }

    pub(super) fn is_within(&self, range: &Range<usize>) -> bool {
        range.start <= self.start && self.end <= range.end
    }

    /// Ranges of one class are shorter than `2 << class`, which bounds where an overlap can start.
    fn class(&self) -> u32 {
        (self.end - self.start).ilog2()
    }
}

/// A map from ranges that may overlap. A search takes logarithmic time, plus time for what it
/// finds.
#[derive(Debug)]
pub(super) struct Intervals<T> {
    recent: Vec<(Key, T)>,
    older: BTreeMap<(u32, Key), T>,
    /// A bit for each class that `older` may have.
    classes: u64,
}

impl<T> Default for Intervals<T> {
    fn default() -> Self {
        Self { recent: Vec::new(), older: BTreeMap::new(), classes: 0 }
    }
}

impl<T> Intervals<T> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.recent.len() + self.older.len()
    }

    /// The value for `key`, and whether it was there already.
    #[inline]
    pub(super) fn get_or_insert(&mut self, key: Key, make: impl FnOnce() -> T) -> (&mut T, bool) {
        if let Some(index) = self.recent.iter().position(|(other, _)| *other == key) {
            return (&mut self.recent[index].1, true);
        }
        self.get_older_or_insert(key, make)
    }

    #[inline(never)]
    fn get_older_or_insert(&mut self, key: Key, make: impl FnOnce() -> T) -> (&mut T, bool) {
        if self.recent.len() == MAX_RECENT {
            for (key, value) in self.recent.drain(..) {
                self.classes |= 1 << key.class();
                self.older.insert((key.class(), key), value);
            }
        }
        if let Some(value) = self.older.get_mut(&(key.class(), key)) {
            return (value, true);
        }
        let index = self.recent.len();
        self.recent.push((key, make()));
        (&mut self.recent[index].1, false)
    }

    /// Visits those that overlap `range`, and removes each for which `keep` gives false.
    #[inline]
    pub(super) fn visit(
        &mut self,
        range: &Range<usize>,
        mut keep: impl FnMut(&Key, &mut T) -> bool,
    ) {
        // For one or two entries, `retain_mut` takes several times as long.
        let mut index = 0;
        while let Some((key, value)) = self.recent.get_mut(index) {
            if !key.overlaps(range) || keep(key, value) {
                index += 1;
            } else {
                self.recent.swap_remove(index);
            }
        }
        if self.classes != 0 {
            self.visit_older(range, &mut keep);
        }
    }

    #[inline(never)]
    fn visit_older(&mut self, range: &Range<usize>, keep: &mut dyn FnMut(&Key, &mut T) -> bool) {
        let (mut classes, mut removed) = (self.classes, Vec::new());
        while classes != 0 {
            let class = classes.trailing_zeros();
            classes &= classes - 1;
            let longest = usize::MAX >> (usize::BITS - 1 - class);
            let at = |start| (class, Key { start, ..Key::default() });
            let nearby = at(range.start.saturating_sub(longest - 1))..at(range.end);
            for ((_, key), value) in self.older.range_mut(nearby) {
                if key.overlaps(range) && !keep(key, value) {
                    removed.push((class, *key));
                }
            }
        }
        for key in removed {
            self.older.remove(&key);
        }
        if self.older.is_empty() {
            self.classes = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_finds_exactly_what_overlaps() {
        let ranges = || (0..24).flat_map(|start| (start + 1..=24).map(move |end| start..end));
        let keys: Vec<_> =
            ranges().chain(std::iter::once(0..usize::MAX)).map(|it| Key::new(&it, 1, 0)).collect();
        for range in ranges() {
            let mut intervals = Intervals::default();
            for key in &keys {
                assert!(!intervals.get_or_insert(*key, || ()).1);
            }
            assert!(keys.iter().all(|key| intervals.get_or_insert(*key, || ()).1));
            let mut found = 0;
            intervals.visit(&range, |key, ()| {
                assert!(key.range().start < range.end && range.start < key.range().end);
                found += 1;
                false
            });
            assert_eq!(found, keys.iter().filter(|key| key.overlaps(&range)).count());
            assert_eq!(intervals.len(), keys.len() - found);
        }
    }
}
