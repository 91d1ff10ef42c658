//! The bins that free blocks are sorted into by size, and a two-level bitmap of those that have a
//! free block.

use super::Units;

/// Each power of two is cut into 64 bins, so blocks in one differ by at most 1.6%.
const BIN_BITS: u32 = 6;
/// Enough for the bins of a heap of fewer than 2^32 units.
const WORDS: usize = 32;

/// The bin of a size. Below 128 units, each size has its own.
#[inline]
pub(super) fn bin_of(units: Units) -> usize {
    let shift = (units | 1 << BIN_BITS).ilog2() - BIN_BITS;
    ((shift as usize) << BIN_BITS) + (units >> shift) as usize
}

#[derive(Debug)]
pub(super) struct BinSet {
    /// Which words are not zero.
    summary: u64,
    words: [u64; WORDS],
}

impl BinSet {
    pub(super) fn new() -> Self {
        Self { summary: 0, words: [0; WORDS] }
    }

    #[inline]
    pub(super) fn insert(&mut self, bin: usize) {
        let word = bin / 64 % WORDS;
        self.words[word] |= 1 << (bin % 64);
        self.summary |= 1 << word;
    }

    /// Removes `bin` if `condition` holds. It has no branch, since whether a list has become empty
    /// is hard to predict.
    #[inline]
    pub(super) fn remove_if(&mut self, bin: usize, condition: bool) {
        let word = bin / 64 % WORDS;
        self.words[word] &= !(u64::from(condition) << (bin % 64));
        self.summary &= !(u64::from(self.words[word] == 0) << word);
    }

    #[inline]
    pub(super) fn first_above(&self, bin: usize) -> Option<usize> {
        let word = bin / 64 % WORDS;
        let here = self.words[word] & (!1 << (bin % 64));
        if here != 0 {
            return Some(word * 64 + here.trailing_zeros() as usize);
        }
        let word = (self.summary & (!1 << word)).trailing_zeros() as usize;
        Some(word * 64 + self.words.get(word)?.trailing_zeros() as usize)
    }
}
