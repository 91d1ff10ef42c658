//! Contiguous tensors over shared regions, exported through DLPack.

use std::ffi::c_void;

use dlpark::allocation::dynamic::Allocation;
use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensorVersioned};
use gpu_core::{DType, fail};
pub use gpu_core::{Error, ErrorKind, Result};
use gpu_shm::RegionView;

/// A C-order view of a region, which it keeps alive.
#[derive(Debug)]
pub struct Tensor {
    data: usize,
    device: DLDevice,
    dtype: DType,
    shape: Vec<usize>,
    _memory: RegionView,
}

fn size_in_bytes(dtype: DType, shape: &[usize]) -> Result<usize> {
    let Some(element) = dtype.size_in_bytes() else {
        fail!(Unsupported, "DLPack has no type for {dtype}, whose elements vary in size");
    };
    let padded = shape.iter().try_fold(element, |size, len| size.checked_mul((*len).max(1)));
    match padded.map(isize::try_from) {
        Some(Ok(_)) => Ok(element * shape.iter().product::<usize>()),
        _ => fail!(Overflow, "the size of the shape {shape:?} overflows"),
    }
}

impl Tensor {
    /// The elements of a region or slot from byte `offset` on.
    #[doc(alias = "as_shared_memory_tensor")]
    pub fn from_region(
        region: &RegionView,
        offset: usize,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        let (size, available) = (size_in_bytes(dtype, shape)?, region.size_in_bytes());
        if offset.checked_add(size).is_none_or(|end| end > available) {
            fail!(OutOfBounds, "{size} bytes at offset {offset} pass the end of {available} bytes");
        }
        let (data, device_type) = match region.host_ptr() {
            Some(start) => (start as usize + offset, DLDeviceType::CPU),
            None => {
                (region.slice::<u8>(offset, size)?.ptr().address() as usize, DLDeviceType::CUDA)
            }
        };
        let device = DLDevice {
            device_type,
            device_id: region.device().map_or(0, |it| it.ordinal() as i32),
        };
        Ok(Self { data, device, dtype, shape: shape.into(), _memory: region.share() })
    }

    /// A read-only `DLManagedTensorVersioned*`, whose deleter lets go of the region.
    /// The consumer must wait for the region's writes itself.
    pub fn into_dlpack(self) -> Result<*mut c_void> {
        let (data, device, dtype, ndim) =
            (self.data, self.device, self.dlpack_type(), self.shape.len());
        let mut storage =
            Allocation::<DLManagedTensorVersioned>::allocate(2 * ndim).map_err(Error::other)?;
        let (shape, strides) = storage.extra_mut().split_at_mut(ndim);
        let mut stride = 1;
        for axis in (0..ndim).rev() {
            (shape[axis], strides[axis]) = (self.shape[axis] as i64, stride);
            stride *= shape[axis].max(1);
        }
        let mut export = storage.initialize(Box::new(self), ndim).map_err(Error::other)?;
        let shape = export.extra_mut().as_mut_ptr();
        (export.tensor_mut().shape, export.tensor_mut().strides) =
            (shape, shape.wrapping_add(ndim));
        export.set_data(data as *mut c_void).set_device(device).set_dtype(dtype);
        export.set_flags(dlpark::DlpackFlags::READ_ONLY).map_err(Error::other)?;
        // SAFETY: the description fits the region, which the export owns.
        Ok(unsafe { export.finish() }.into_raw().cast())
    }

    fn dlpack_type(&self) -> DLDataType {
        let code = match self.dtype {
            DType::Bool => DLDataTypeCode::BOOL,
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => DLDataTypeCode::INT,
            DType::F16 | DType::F32 | DType::F64 => DLDataTypeCode::FLOAT,
            DType::BF16 => DLDataTypeCode::BFLOAT,
            DType::Complex64 | DType::Complex128 => DLDataTypeCode::COMPLEX,
            DType::F8E4M3 => DLDataTypeCode::FLOAT8_E4M3FN,
            DType::F8E5M2 => DLDataTypeCode::FLOAT8_E5M2,
            _ => DLDataTypeCode::UINT,
        };
        DLDataType { code, bits: 8 * self.dtype.size_in_bytes().unwrap_or(0) as u8, lanes: 1 }
    }
}
