//! Many parts, addressed as if they lay end to end.
#![forbid(unsafe_code)]

use std::ops::Range;

pub(super) struct Joined<P> {
    /// Each with its place in the whole. None is empty.
    parts: Vec<(P, Range<usize>)>,
}

impl<P> Joined<P> {
    pub(super) fn new() -> Self {
        Self { parts: Vec::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.parts.last().map_or(0, |(_, place)| place.end)
    }

    /// Adds a part, or lengthens the last one if `continues` says so of that and its length.
    pub(super) fn push(&mut self, part: P, len: usize, continues: impl FnOnce(&P, usize) -> bool) {
        if len == 0 {
            return;
        }
        let start = self.len();
        if let Some((last, place)) = self.parts.last_mut()
            && continues(last, place.len())
        {
            place.end += len;
        } else {
            self.parts.push((part, start..start + len));
        }
    }

    /// Replaces each part by what `change` makes of it and its length.
    pub(super) fn map<Q>(self, change: impl Fn(P, usize) -> Q) -> Joined<Q> {
        let parts = self.parts.into_iter().map(|(part, place)| (change(part, place.len()), place));
        Joined { parts: parts.collect() }
    }

    /// The pieces that make up `len` units from `start` on. Each is a part, an offset into that,
    /// and the piece's place counted from `start`.
    pub(super) fn cut(
        &self,
        start: usize,
        len: usize,
    ) -> impl Iterator<Item = (&P, usize, Range<usize>)> {
        let (first, end) = (self.parts.partition_point(|it| it.1.end <= start), start + len);
        let parts = self.parts[first..].iter().take_while(move |it| it.1.start < end);
        parts.map(move |(part, place)| {
            let from = place.start.max(start);
            (part, from - place.start, from - start..place.end.min(end) - start)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_is_tiled_by_its_pieces() {
        let (mut joined, mut whole) = (Joined::new(), Vec::new());
        for (first, len) in [(10, 3), (13, 2), (99, 0), (15, 1), (30, 1), (20, 4)] {
            joined.push(first, len, |last, len| last + len == first);
            whole.extend(first..first + len);
        }
        assert_eq!((joined.len(), joined.parts.len()), (11, 3));
        for (start, end) in (0..11).flat_map(|start| (start + 1..=11).map(move |end| (start, end)))
        {
            let mut got = Vec::new();
            for (first, offset, place) in joined.cut(start, end - start) {
                assert_eq!(place.start, got.len());
                got.extend((first + offset..).take(place.len()));
            }
            assert_eq!(got, whole[start..end]);
        }
    }
}
