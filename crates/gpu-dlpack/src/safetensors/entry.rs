//! A tensor that is still in its file.
#![forbid(unsafe_code)]

use std::fmt;
use std::fs::File;
use std::ops::{Bound, RangeBounds};
use std::path::PathBuf;
use std::sync::Arc;

use gpu_core::{DType, Result, fail};
use gpu_mem::internal::files::FilePosition;

use crate::format::Format;
use crate::layout::PerAxis;

/// It stays open, so that a file which is replaced is not read with the old one's header.
pub(super) struct Shard {
    pub file: File,
    pub path: PathBuf,
}

/// A tensor of a [`Checkpoint`](super::Checkpoint), or some of its rows, that a
/// [`Loader`](super::Loader) can read. It keeps its file open.
#[derive(Clone)]
pub struct Entry {
    pub(super) shard: Arc<Shard>,
    pub(super) name: String,
    pub(super) format: Format,
    /// It passes the checks of a layout.
    pub(super) shape: PerAxis<usize>,
    /// From the start of the file.
    pub(super) offset: u64,
    /// Exactly that of the shape's elements.
    pub(super) size: usize,
}

impl Entry {
    /// The tensor's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.format.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The size of its elements together.
    pub fn size_in_bytes(&self) -> usize {
        self.size
    }

    /// An entry for only these rows, which are positions on the first axis. It reads nothing.
    ///
    /// ```
    /// use gpu_dlpack::safetensors::Checkpoint;
    ///
    /// # let folder = tempfile::tempdir()?;
    /// # let view = safetensors::tensor::TensorView::new(safetensors::Dtype::U8, vec![3, 2], &[1, 2, 3, 4, 5, 6])?;
    /// # safetensors::serialize_to_file([("embedding", view)], Some([("format".into(), "pt".into())].into()), &folder.path().join("model.safetensors"))?;
    /// let last_two = Checkpoint::open(&folder)?.entry("embedding")?.rows(1..)?;
    /// assert_eq!((last_two.shape(), last_two.size_in_bytes()), (&[2, 2][..], 4));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// `OutOfBounds` past that axis's end; `InvalidInput` if it has no axis, or if the rows start or
    /// end inside a byte, as those of fp4 and fp6 can.
    #[doc(alias = "get_slice")]
    pub fn rows(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Some((&rows, row)) = self.shape.split_first() else {
            fail!(InvalidInput, "{self:?} has no rows");
        };
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => rows,
        };
        if start > end || end > rows {
            fail!(OutOfBounds, "the rows {start}..{end} are not within {self:?}");
        }
        let row_bits = row.iter().product::<usize>() as u128 * u128::from(self.format.raw.bits);
        let [first, last] = [start, end].map(|row| row as u128 * row_bits);
        if !(first.is_multiple_of(8) && last.is_multiple_of(8)) {
            fail!(InvalidInput, "the rows {start}..{end} of {self:?} start or end inside a byte");
        }
        let mut part = self.clone();
        part.shape[0] = end - start;
        part.offset += (first / 8) as u64;
        part.size = ((last - first) / 8) as usize;
        Ok(part)
    }

    pub(super) fn position(&self) -> FilePosition<'_> {
        FilePosition { file: &self.shard.file, path: Some(&self.shard.path), offset: self.offset }
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, format, shape, shard, .. } = self;
        write!(f, "Entry({name:?}, {format} {shape:?} in {})", shard.path.display())
    }
}
