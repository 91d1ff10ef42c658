//! The arithmetic of shapes and strides. It knows nothing of memory.
#![forbid(unsafe_code)]

#[cfg(test)]
mod tests;
mod views;

use gpu_core::{Result, fail};
use smallvec::{SmallVec, smallvec};

/// The most axes that a tensor may have, which is also numpy's limit.
pub(crate) const MAX_AXES: usize = 64;

pub(crate) type PerAxis<T> = SmallVec<[T; 5]>;

/// Strides count elements. That of an axis of length 1, and all those of an empty layout, may be
/// anything. The product of the lengths other than 0 fits an `isize`.
#[derive(Debug, Default)]
pub(crate) struct Layout {
    pub shape: PerAxis<usize>,
    pub strides: PerAxis<isize>,
}

#[inline]
fn check_shape(shape: &[usize]) -> Result<()> {
    if shape.len() > MAX_AXES {
        fail!(InvalidInput, "`shape` has {} axes, and the limit is {MAX_AXES}", shape.len());
    }
    let count = shape.iter().try_fold(1usize, |count, len| count.checked_mul((*len).max(1)));
    if count.is_none_or(|count| count > isize::MAX as usize) {
        fail!(Overflow, "the number of elements in `shape` {shape:?} overflows");
    }
    Ok(())
}

impl Layout {
    #[inline]
    pub(crate) fn new(shape: &[usize], strides: &[isize]) -> Result<Self> {
        check_shape(shape)?;
        if shape.len() != strides.len() {
            fail!(
                InvalidInput,
                "`shape` has {} axes, and `strides` {}",
                shape.len(),
                strides.len()
            );
        }
        Ok(Self { shape: shape.into(), strides: strides.into() })
    }

    pub(crate) fn c_order(shape: &[usize]) -> Result<Self> {
        check_shape(shape)?;
        Ok(Self::packed(shape))
    }

    /// C order, for a shape that is known not to overflow.
    pub(crate) fn packed(shape: &[usize]) -> Self {
        let mut strides: PerAxis<isize> = smallvec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis].max(1) as isize;
        }
        Self { shape: shape.into(), strides }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The lengths and strides of the axes that are longer than 1.
    #[inline]
    pub(crate) fn long_axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied()).filter(|(len, _)| *len > 1)
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        let follows = |expected, (len, stride)| (stride == expected).then(|| stride * len as isize);
        self.len() == 0 || self.long_axes().rev().try_fold(1, follows).is_some()
    }

    /// How far a layout that is not empty extends, in elements: below its first element, and from
    /// that one upwards. `None` means overflow.
    #[inline]
    pub(crate) fn reach(&self) -> Option<(usize, usize)> {
        self.long_axes().try_fold((0usize, 1usize), |(before, from), (len, stride)| {
            let extent = stride.unsigned_abs().checked_mul(len - 1)?;
            match stride < 0 {
                true => Some((before.checked_add(extent)?, from)),
                false => Some((before, from.checked_add(extent)?)),
            }
        })
    }

    /// Whether two indices may name one element. Like ndarray's test, it also says so of some
    /// interleaved axes that do not overlap. Its reach must not overflow.
    pub(crate) fn may_overlap(&self) -> bool {
        let mut axes: PerAxis<_> =
            self.long_axes().map(|(len, stride)| (stride.unsigned_abs(), len)).collect();
        axes.sort_unstable();
        let clears = |extent, (stride, len)| (stride > extent).then(|| extent + stride * (len - 1));
        self.len() > 0 && axes.into_iter().try_fold(0, clears).is_none()
    }

    /// The same elements in the same order, with as few axes as the strides allow.
    pub(crate) fn merged(axes: impl Iterator<Item = (usize, isize)>) -> Self {
        let mut merged = Self::default();
        for (len, stride) in axes.filter(|(len, _)| *len > 1) {
            match (merged.shape.last_mut(), merged.strides.last_mut()) {
                (Some(outer_len), Some(outer))
                    if stride.checked_mul(len as isize) == Some(*outer) =>
                {
                    (*outer_len, *outer) = (*outer_len * len, stride);
                }
                _ => merged.push(len, stride),
            }
        }
        merged
    }

    pub(crate) fn push(&mut self, len: usize, stride: isize) {
        self.shape.push(len);
        self.strides.push(stride);
    }
}
