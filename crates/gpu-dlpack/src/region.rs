//! Tensors in gpu-shm's regions.

use std::sync::Arc;

use gpu_core::internal::streams::copy_stream;
use gpu_core::{DType, Result};
use gpu_shm::channel::Received;
use gpu_shm::internal::RegionViewExt;
use gpu_shm::internal::WriteToRegion;
use gpu_shm::{RegionView, TensorData};

use crate::format::Format;
use crate::layout::Layout;
use crate::memory::{Memory, Owner};
use crate::order::for_any_thread;
use crate::{Error, Location, Tensor};

/// A [`DType`], or its name in Triton's protocol, such as `"FP32"`.
pub trait IntoDType: sealed::Sealed {}

mod sealed {
    pub trait Sealed {
        fn into_dtype(self) -> gpu_core::Result<gpu_core::DType>;
    }
}

impl IntoDType for DType {}

impl sealed::Sealed for DType {
    fn into_dtype(self) -> Result<DType> {
        Ok(self)
    }
}

impl IntoDType for &str {}

impl sealed::Sealed for &str {
    fn into_dtype(self) -> Result<DType> {
        DType::from_triton_name(self)
    }
}

impl Tensor {
    /// The elements in C order from byte `offset` of a region, a slot or a channel's tensor, which
    /// it keeps alive and taken. It is read-only if that is.
    ///
    /// For the other way, a tensor is [`TensorData`]: [`RegionView::write`] takes it.
    ///
    /// # Errors
    /// `OutOfBounds`; `InvalidInput` if `offset` is not aligned for the type; `Unsupported` for BYTES.
    #[doc(alias = "as_shared_memory_tensor", alias = "set_shared_memory_region_from_dlpack")]
    pub fn from_region(
        region: &RegionView,
        offset: usize,
        dtype: impl IntoDType,
        shape: &[usize],
    ) -> Result<Self> {
        let (format, layout) = (Format::new(dtype.into_dtype()?)?, Layout::c_order(shape)?);
        region.locate(offset, format.size_of(layout.len()).unwrap_or(0))?;
        let (start, location) = match region.allocation() {
            Some(it) => (it.ptr().address() as usize + region.locate(0, 0)?, Location::of(it)),
            None => (region.host_ptr().map_or(0, |start| start as usize), Location::Host),
        };
        let addresses = start..start + region.size_in_bytes();
        let memory = Memory::new(addresses.clone(), location, Owner::Region(region.share()));
        let memory = Arc::new(Memory { is_shared: true.into(), ..memory });
        Self::checked(memory, addresses, offset, format, layout, region.is_read_only())
    }
}

impl TryFrom<&Received> for Tensor {
    type Error = Error;

    /// With the type and shape that it was sent with. The slot goes back once both are dropped.
    fn try_from(received: &Received) -> Result<Self> {
        Self::from_region(received, 0, received.dtype(), received.shape())
    }
}

impl TensorData for Tensor {}

impl WriteToRegion for Tensor {
    fn encoded_size(&self) -> Option<usize> {
        Some(self.size_in_bytes())
    }

    fn write_to(&self, view: &RegionView, offset: usize) -> Result<()> {
        view.check_writable()?;
        let size = self.size_in_bytes();
        view.locate(offset, size)?;
        if let Some(host) = view.host_ptr() {
            // SAFETY: the range is mapped for writing, and safe code has no reference into it.
            return unsafe { self.copy_to_address(host.add(offset)) };
        }
        let target = view.slice_mut::<u8>(offset, size)?;
        // The copy follows the producer's work anyway, and on that stream it needs no event.
        let producer = self.producer_stream().filter(|it| it.device() == target.device());
        let stream = producer.map_or_else(|| copy_stream(&target.device()), for_any_thread)?;
        self.copy_to(target, &stream)?;
        stream.synchronize()
    }
}
