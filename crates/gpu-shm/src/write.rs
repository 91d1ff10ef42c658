//! Writing tensors back to back.

use gpu_core::internal::streams::copy_stream;
use gpu_core::{Result, fail};
use gpu_mem::HostData;
use gpu_mem::internal::slices::{assume_writable, unaligned_slice};

use crate::RegionView;
use crate::internal::RegionViewExt;
use crate::view::Memory;

/// Where [`RegionView::write`] has put a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The tensor's offset in bytes from the view's start.
    pub offset: usize,
    /// The tensor's size in bytes.
    pub size: usize,
}

/// Data that [`RegionView::write`] takes: any [`HostData`], a [`ByteTensor`](crate::ByteTensor), or gpu-dlpack's
/// `Tensor`.
pub trait TensorData: sealed::Sealed {}

pub(crate) mod sealed {
    /// What a [`TensorData`](super::TensorData) does.
    pub trait Sealed {
        /// Its size in a region, unless that overflows.
        fn encoded_size(&self) -> Option<usize>;

        /// Checks the range itself, and blocks until it is written.
        fn write_to(&self, view: &crate::RegionView, offset: usize) -> gpu_core::Result<()>;
    }
}

impl<H: HostData> TensorData for H {}

impl<H: HostData> sealed::Sealed for H {
    fn encoded_size(&self) -> Option<usize> {
        self.host_view().len().checked_mul(size_of::<H::Element>())
    }

    fn write_to(&self, view: &RegionView, offset: usize) -> Result<()> {
        view.check_writable()?;
        let start = view.locate(offset, self.encoded_size().unwrap_or(usize::MAX))?;
        match &view.backing.memory {
            Memory::Device(allocation) => {
                // SAFETY: the bytes are initialised, since every region starts zeroed.
                let slice = unsafe { unaligned_slice(allocation, start, self.host_view().len()) }?;
                // SAFETY: it is writable, and safe code has no reference into it.
                let mut slice = unsafe { assume_writable(slice) };
                slice.copy_from_host(self, &copy_stream(&allocation.device())?)
            }
            Memory::Host(mapping) => {
                // SAFETY: the range is mapped for writing, and safe code has no reference into it.
                unsafe { gpu_mem::internal::host_copy::write_elements(mapping.at(start), self) };
                Ok(())
            }
        }
    }
}

impl RegionView {
    /// Writes tensors of any types and layouts back to back from `offset` on, each in C order.
    /// Blocks until they are all there for any process to read.
    ///
    /// ```
    /// use gpu_shm::ndarray::array;
    ///
    /// let region = gpu_shm::FdRegion::on_host(4096)?;
    /// let placed = region.write(0, &[&[7u8; 3], &array![[1i16, 2], [3, 4]].t()])?;
    /// assert_eq!((placed[1].offset, placed[1].size), (3, 8));
    /// assert_eq!(region.read::<i16, _>(3, 4)?, array![1, 3, 2, 4]);
    /// # Ok::<(), gpu_shm::Error>(())
    /// ```
    ///
    /// # Errors
    /// `OutOfBounds` if they do not all fit, and then nothing is written.
    #[doc(alias = "set_shared_memory_region")]
    pub fn write(&self, offset: usize, tensors: &[&dyn TensorData]) -> Result<Vec<Placement>> {
        let (mut placements, mut total) = (Vec::with_capacity(tensors.len()), 0usize);
        for tensor in tensors {
            let Some(size) =
                tensor.encoded_size().filter(|size| total.checked_add(*size).is_some())
            else {
                fail!(Overflow, "the size of the tensors overflows");
            };
            placements.push(Placement { offset: offset.wrapping_add(total), size });
            total += size;
        }
        self.locate(offset, total)?;
        for (tensor, placement) in tensors.iter().zip(&placements) {
            tensor.write_to(self, placement.offset)?;
        }
        Ok(placements)
    }
}
