//! The layouts of views: slices, permutations, reshapes and broadcasts. The source's `reach` must
//! not overflow.

use gpu_core::{Result, fail};
use ndarray::SliceInfoElem;

use super::{Layout, check_shape};

/// An index, counted from the end if negative, that is at most `len`.
fn position(index: isize, len: usize) -> Option<usize> {
    let position = if index < 0 { len.checked_add_signed(index)? } else { index as usize };
    (position <= len).then_some(position)
}

impl Layout {
    /// The sliced layout, and the offset of its first element from this one's, in elements.
    pub(crate) fn slice(&self, parts: &[SliceInfoElem]) -> Result<(Self, isize)> {
        let given = parts.iter().filter(|part| !part.is_new_axis()).count();
        if given != self.shape.len() {
            fail!(InvalidInput, "the slice is for {given} axes, and the shape is {:?}", self.shape);
        }
        let (mut sliced, mut offset, mut axis) = (Self::default(), 0isize, 0);
        for part in parts {
            if part.is_new_axis() {
                sliced.push(1, 0);
                continue;
            }
            let (len, stride) = (self.shape[axis], self.strides[axis]);
            let first = match *part {
                SliceInfoElem::Index(index) => position(index, len).filter(|first| *first < len),
                SliceInfoElem::Slice { step: 0, .. } => fail!(InvalidInput, "a step cannot be 0"),
                SliceInfoElem::Slice { start, end, step } => {
                    let end = end.map_or(Some(len), |end| position(end, len));
                    position(start, len).zip(end).map(|(start, end)| {
                        let count = end.saturating_sub(start).div_ceil(step.unsigned_abs());
                        sliced.push(
                            count,
                            if count > 1 { stride.wrapping_mul(step) } else { stride },
                        );
                        if step < 0 { end.saturating_sub(1) } else { start }
                    })
                }
                SliceInfoElem::NewAxis => None,
            };
            let Some(first) = first else {
                fail!(
                    OutOfBounds,
                    "{part} is not within axis {axis} of the shape {:?}",
                    self.shape
                );
            };
            // The offset can wrap only if the layout is empty, and is then not used.
            offset = offset.wrapping_add(stride.wrapping_mul(first as isize));
            axis += 1;
        }
        check_shape(&sliced.shape)?;
        let offset = if sliced.len() == 0 { 0 } else { offset };
        Ok((sliced, offset))
    }

    pub(crate) fn permute(&self, axes: &[usize]) -> Result<Self> {
        let count = self.shape.len();
        if axes.len() != count || !(0..count).all(|axis| axes.contains(&axis)) {
            fail!(InvalidInput, "{axes:?} does not name each of {count} axes once");
        }
        Ok(Self {
            shape: axes.iter().map(|axis| self.shape[*axis]).collect(),
            strides: axes.iter().map(|axis| self.strides[*axis]).collect(),
        })
    }

    pub(crate) fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let mut reshaped = Self::c_order(shape)?;
        if reshaped.len() != self.len() {
            fail!(InvalidInput, "the shape {:?} cannot become {shape:?}", self.shape);
        }
        if self.is_contiguous() {
            return Ok(reshaped);
        }
        // From the innermost on, the new axes divide the runs that have one stride.
        let runs = Self::merged(self.long_axes());
        let (mut runs, mut left, mut next) = (runs.long_axes().rev(), 1, 1);
        for (&len, stride) in shape.iter().zip(&mut reshaped.strides).rev() {
            if len > 1 && left == 1 {
                (left, next) = runs.next().unwrap_or((1, 1));
            }
            if !left.is_multiple_of(len) {
                fail!(
                    InvalidInput,
                    "the shape {:?} with strides {:?} cannot become {shape:?} without a copy",
                    self.shape,
                    self.strides
                );
            }
            (*stride, left) = (next, left / len);
            next = next.saturating_mul(len as isize);
        }
        Ok(reshaped)
    }

    pub(crate) fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        let mut wide = Self::c_order(shape)?;
        let mut own = self.shape.iter().zip(&self.strides).rev();
        let mut fits = shape.len() >= self.shape.len();
        for (len, stride) in shape.iter().zip(&mut wide.strides).rev() {
            let (own_len, own_stride) = own.next().unwrap_or((&1, &0));
            fits &= own_len == len || *own_len == 1;
            *stride = if own_len == len { *own_stride } else { 0 };
        }
        if !fits {
            fail!(InvalidInput, "the shape {:?} does not broadcast to {shape:?}", self.shape);
        }
        Ok(wide)
    }
}
