//! Triton's BYTES: each element is a little-endian `u32` length, then its bytes.
#![forbid(unsafe_code)]

use gpu_core::internal::host_copy::try_with_capacity;
use gpu_core::{Error, ErrorKind, Result, fail};
use gpu_mem::internal::support::element_count;
use ndarray::{Array, IntoDimension};

use crate::internal::RegionViewExt;
use crate::write::sealed::Sealed;
use crate::{RegionView, TensorData};

/// A tensor of byte strings (Triton's BYTES), encoded for [`RegionView::write`].
///
/// ```
/// let region = gpu_shm::FdRegion::on_host(4096)?;
/// region.write(0, &[&gpu_shm::ByteTensor::encode(["two", "words"])?])?;
/// assert_eq!(region.read_byte_strings(0, 2)?[1], b"words");
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ByteTensor(Vec<u8>);

impl ByteTensor {
    /// Encodes strings or byte strings. An ndarray array gives them in C order.
    ///
    /// # Errors
    /// `Overflow` if one has 4 GiB or more.
    #[doc(alias = "serialize_byte_tensor")]
    pub fn encode(elements: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<Self> {
        let mut encoded = Vec::new();
        for element in elements {
            let element = element.as_ref();
            let Ok(len) = u32::try_from(element.len()) else {
                fail!(Overflow, "a BYTES element has under 4 GiB, and this has {}", element.len());
            };
            encoded.extend(len.to_le_bytes());
            encoded.extend(element);
        }
        Ok(Self(encoded))
    }

    /// The encoded bytes, as they will lie in a region.
    #[doc(alias = "serialized_byte_size")]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl TensorData for ByteTensor {}

impl Sealed for ByteTensor {
    fn encoded_size(&self) -> Option<usize> {
        Some(self.0.len())
    }

    fn write_to(&self, view: &RegionView, offset: usize) -> Result<()> {
        self.0.write_to(view, offset)
    }
}

impl RegionView {
    /// Decodes a BYTES tensor of this shape. Blocks until that is done.
    ///
    /// Its size is not known ahead, so it is copied in growing pieces, of at most twice its size in all.
    ///
    /// # Errors
    /// `InvalidData` if a length passes the view's end.
    #[doc(alias = "deserialize_bytes_tensor", alias = "get_contents_as_numpy")]
    pub fn read_byte_strings<S: IntoDimension>(
        &self,
        offset: usize,
        shape: S,
    ) -> Result<Array<Vec<u8>, S::Dim>> {
        let shape = shape.into_dimension();
        let count = element_count(&shape)?;
        self.locate(offset, count.saturating_mul(4))?;
        let available = self.size_in_bytes() - offset;
        let (mut fetched, mut next) = (Vec::<u8>::new(), 0);
        let mut elements = try_with_capacity(count)?;
        let mut take = |len: usize, index: usize| {
            let end = next + len;
            if end > available {
                fail!(
                    InvalidData,
                    "BYTES element {index} needs {len} bytes, and {} are left",
                    available - next
                );
            }
            if end > fetched.len() {
                let wanted = end.max(4 * count).max(2 * fetched.len()).min(available);
                fetched
                    .extend(self.read_vec::<u8>(offset + fetched.len(), wanted - fetched.len())?);
            }
            Ok(fetched[std::mem::replace(&mut next, end)..end].to_vec())
        };
        for index in 0..count {
            let len =
                take(4, index)?.iter().rev().fold(0, |len, byte| len << 8 | usize::from(*byte));
            elements.push(take(len, index)?);
        }
        Array::from_shape_vec(shape, elements)
            .map_err(|error| Error::new(ErrorKind::Overflow, error))
    }
}
