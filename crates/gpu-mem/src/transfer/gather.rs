//! Reading any range of a strided array in C order.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use ndarray::{ArrayView, Dimension};

/// Rows and columns that are copied together, so that a transposed array's cache lines are each
/// fetched once.
const TILE_ROWS: usize = 64;
const TILE_COLUMNS: usize = 16;

#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    stride: isize,
}

/// An array view with as few axes as its strides allow.
pub(super) struct Strided<'a, T> {
    first: *const T,
    /// The axes that pick a row, outermost first.
    outer: Vec<Axis>,
    row: Axis,
    len: usize,
    _view: PhantomData<&'a [T]>,
}

// SAFETY: it is a shared borrow of elements.
unsafe impl<T: Sync> Sync for Strided<'_, T> {}

impl<'a, T> Strided<'a, T> {
    pub(super) fn new(view: ArrayView<'a, T, impl Dimension>) -> Self {
        let mut outer: Vec<Axis> = Vec::new();
        for (&len, &stride) in view.shape().iter().zip(view.strides()).filter(|(len, _)| **len > 1)
        {
            match outer.last_mut() {
                Some(last) if stride.checked_mul(len as isize) == Some(last.stride) => {
                    *last = Axis { len: last.len * len, stride };
                }
                _ => outer.push(Axis { len, stride }),
            }
        }
        let row = outer.pop().unwrap_or(Axis { len: 1, stride: 1 });
        Self { first: view.as_ptr(), outer, row, len: view.len(), _view: PhantomData }
    }

    /// Fills `out` with `map` of the elements from number `start` on.
    pub(super) fn gather<U>(
        &self,
        start: usize,
        mut out: &mut [MaybeUninit<U>],
        mut map: impl FnMut(&T) -> U,
    ) {
        assert!(start <= self.len && out.len() <= self.len - start, "the range is in the array");
        let (mut row, mut column) = (start / self.row.len, start % self.row.len);
        let mut offsets = [0; TILE_ROWS];
        while !out.is_empty() {
            // Part of one row, or as many whole rows as a tile has.
            let width = (self.row.len - column).min(out.len());
            let height = if width < self.row.len { 1 } else { (out.len() / width).min(TILE_ROWS) };
            let offsets = &mut offsets[..height];
            for (index, offset) in offsets.iter_mut().enumerate() {
                *offset = self.row_offset(row + index) + column as isize * self.row.stride;
            }
            let block;
            (block, out) = out.split_at_mut(width * height);
            // SAFETY: the rows and columns are those of elements in the range that was checked.
            unsafe { self.copy_rows(offsets, block, &mut map) };
            (row, column) = (row + height, 0);
        }
    }

    fn row_offset(&self, mut row: usize) -> isize {
        let Some((outermost, inner)) = self.outer.split_first() else { return 0 };
        let mut offset = 0;
        for axis in inner.iter().rev() {
            offset += (row % axis.len) as isize * axis.stride;
            row /= axis.len;
        }
        offset + row as isize * outermost.stride
    }

    /// # Safety
    /// From each offset on, the view's row has at least `out.len() / offsets.len()` elements.
    #[inline]
    unsafe fn copy_rows<U>(
        &self,
        offsets: &[isize],
        out: &mut [MaybeUninit<U>],
        map: &mut impl FnMut(&T) -> U,
    ) {
        let (width, stride) = (out.len() / offsets.len(), self.row.stride);
        let rows_are_nearer =
            matches!(offsets, [a, b, ..] if a.abs_diff(*b) < stride.unsigned_abs());
        let step = if rows_are_nearer { TILE_COLUMNS } else { width };
        for left in (0..width).step_by(step) {
            for (offset, row) in offsets.iter().zip(out.chunks_exact_mut(width)) {
                let piece = &mut row[left..width.min(left + step)];
                // SAFETY: the caller gives offsets of rows that lie within the array.
                unsafe {
                    let from = self.first.offset(offset + left as isize * stride);
                    if stride == 1 {
                        // Apart, so that it is vectorised.
                        for (index, element) in piece.iter_mut().enumerate() {
                            element.write(map(&*from.add(index)));
                        }
                    } else {
                        for (index, element) in piece.iter_mut().enumerate() {
                            element.write(map(&*from.offset(index as isize * stride)));
                        }
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{ArrayD, Slice};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(2),
            failure_persistence: None,
            ..ProptestConfig::with_cases(400)
        })]

        #[test]
        fn any_range_of_any_layout_equals_ndarrays_iteration(
            axes in prop::collection::vec((prop_oneof![0..5usize, 60..70usize], -2..3isize, any::<u8>()), 0..4),
            (from, to) in (0.0..1.0f64, 0.0..1.2f64),
        ) {
            let shape: Vec<_> = axes.iter().map(|axis| axis.0).collect();
            let values = (0..shape.iter().product::<usize>() as u32).collect();
            let array = ArrayD::from_shape_vec(shape.clone(), values).unwrap();
            // A step of 0 stands for a broadcast axis.
            let sliced = array.slice_each_axis(|axis| match axes[axis.axis.index()].1 {
                0 => Slice::from(..axis.len.min(1)),
                step => Slice::new(0, None, step),
            });
            let wide: Vec<_> = axes.iter().zip(sliced.shape()).map(|(a, len)| if a.1 == 0 { a.0 } else { *len }).collect();
            let mut order: Vec<_> = (0..axes.len()).collect();
            order.sort_by_key(|axis| axes[*axis].2);
            let view = sliced.broadcast(wide).unwrap().permuted_axes(order);

            let start = (from * view.len() as f64) as usize;
            let len = ((to * view.len() as f64) as usize).min(view.len() - start);
            let mut out = vec![MaybeUninit::new(u32::MAX); len];
            Strided::new(view.clone()).gather(start, &mut out, |value| *value);
            // SAFETY: it was made initialised.
            let got = out.iter().map(|value| unsafe { value.assume_init() });
            prop_assert!(got.eq(view.iter().copied().skip(start).take(len)));
        }
    }
}
