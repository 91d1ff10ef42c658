//! Other views of a tensor's memory.
#![forbid(unsafe_code)]

use gpu_core::{DType, Result, fail};
use ndarray::SliceInfoElem;

use crate::Tensor;
use crate::format::Format;
use crate::layout::Layout;
use crate::tensor::checked_span;

/// Views. None of them copies, blocks or calls the driver.
///
/// Packed fp6, fp4 and int4 elements share bytes, so a view that would split or reorder them gives
/// `Unsupported`.
impl Tensor {
    /// A view of a part of it, chosen with ndarray's [`s![…]`](ndarray::s).
    ///
    /// ```
    /// use gpu_dlpack::Tensor;
    /// use gpu_dlpack::ndarray::{array, s};
    ///
    /// let matrix = Tensor::from(array![[1, 2, 3], [4, 5, 6]]);
    /// let row = matrix.slice(s![1, ..;-2])?;
    /// assert_eq!(row.to_host_array::<i32>()?, array![6, 4].into_dyn());
    /// # Ok::<(), gpu_dlpack::Error>(())
    /// ```
    ///
    /// # Errors
    /// `OutOfBounds` for an index past an axis's end; `InvalidInput` for the wrong number of axes.
    pub fn slice(&self, parts: impl AsRef<[SliceInfoElem]>) -> Result<Self> {
        let (layout, offset) = self.view.layout.slice(parts.as_ref())?;
        let size = match self.view.format.size() {
            Some(size) => size,
            None if layout.len() == self.len() && offset == 0 => 0,
            None => fail!(Unsupported, "{self:?} cannot be sliced, as its elements share bytes"),
        };
        self.with(self.view.address.wrapping_add_signed(offset * size as isize), layout)
    }

    /// A view with the axes reordered, so that its axis `i` is this tensor's axis `axes[i]`.
    ///
    /// ```
    /// use gpu_dlpack::Tensor;
    /// use gpu_dlpack::ndarray::array;
    ///
    /// let transposed = Tensor::from(array![[1, 2, 3], [4, 5, 6]]).permute(&[1, 0])?;
    /// assert_eq!((transposed.shape(), transposed.strides()), (&[3, 2][..], &[1, 3][..]));
    /// # Ok::<(), gpu_dlpack::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` unless each axis is named once.
    #[doc(alias = "transpose", alias = "permuted_axes")]
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        self.with(self.view.address, self.view.layout.permute(axes)?)
    }

    /// A view of the same elements, counted in C order, with another shape.
    ///
    /// ```
    /// use gpu_dlpack::Tensor;
    ///
    /// let matrix = Tensor::from(vec![1, 2, 3, 4, 5, 6]).reshape(&[2, 3])?;
    /// assert_eq!(matrix.view::<i32>()?[[1, 0]], 4);
    /// // The transpose could be flattened only by a copy.
    /// assert!(matrix.permute(&[1, 0])?.reshape(&[6]).is_err());
    /// # Ok::<(), gpu_dlpack::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if `shape` has another number of elements, or if it would take a copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        self.with(self.view.address, self.view.layout.reshape(shape)?)
    }

    /// A view that repeats it to fill `shape`, by numpy's rules.
    ///
    /// If any element repeats, the view is read-only.
    ///
    /// ```
    /// let rows = gpu_dlpack::Tensor::from(vec![1, 2, 3]).broadcast(&[2, 3])?;
    /// assert_eq!(rows.strides(), [0, 1]);
    /// assert!(rows.is_read_only());
    /// # Ok::<(), gpu_dlpack::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if the shapes do not fit.
    #[doc(alias = "expand", alias = "broadcast_to")]
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        let mut wide = self.with(self.view.address, self.view.layout.broadcast(shape)?)?;
        wide.is_read_only |= wide.view.layout.may_overlap();
        Ok(wide)
    }

    /// A view of a contiguous tensor's bytes with any type, shape and strides.
    ///
    /// Its first element is `offset` bytes into them, and `strides` count elements of `dtype`. If
    /// its elements may overlap, the view is read-only.
    ///
    /// ```
    /// use gpu_dlpack::ndarray::array;
    /// use gpu_dlpack::{DType, Tensor};
    ///
    /// let signal = Tensor::from(vec![0i32, 1, 2, 3, 4]);
    /// let windows = signal.as_strided(4, DType::I32, &[3, 2], &[1, 1])?;
    /// assert_eq!(windows.view::<i32>()?, array![[1, 2], [2, 3], [3, 4]].into_dyn());
    /// # Ok::<(), gpu_dlpack::Error>(())
    /// ```
    ///
    /// # Errors
    /// `OutOfBounds` if an element lies outside those bytes; `InvalidInput` if the first is not
    /// aligned, or this tensor is not contiguous.
    pub fn as_strided(
        &self,
        offset: usize,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        if !self.is_contiguous() {
            fail!(InvalidInput, "{self:?} is not contiguous, so not all of its span is its own");
        }
        let (format, layout) = (Format::new(dtype)?, Layout::new(shape, strides)?);
        let memory = self.view.memory.clone();
        let mut view =
            Self::checked(memory, self.span(), offset, format, layout, self.is_read_only)?;
        view.is_read_only |= view.view.layout.may_overlap();
        Ok(view)
    }

    /// Makes this view read-only, also for the consumers that it is exported to.
    #[inline]
    #[must_use]
    pub fn into_read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    /// A view with another address and layout, which must name only elements of this tensor.
    fn with(&self, address: usize, layout: Layout) -> Result<Self> {
        checked_span(address, self.view.format, &layout)?;
        Ok(Self::new(
            self.view.memory.clone(),
            address,
            self.view.format,
            layout,
            self.is_read_only,
        ))
    }
}
