//! The demo's second process: it opens a region, takes it through DLPack, and checks every value.

use anyhow::{Result, bail, ensure};
use dlpark::ffi::DLDeviceType;
use dlpark::versioned::Dlpack;
use gpu_core::Device;
use gpu_core::internal::download;
use gpu_dlpack::Tensor;
use gpu_shm::{Handle, Region, SystemRegion};
use ndarray::ArrayD;

use super::Steps;
use super::reference::Number;

pub fn check_region<T: Number>(handle: &str, input: &ArrayD<T>, steps: &mut Steps) -> Result<()> {
    let (device, size) = (Device::new(0)?, input.len() * size_of::<T>());
    // SAFETY: the first process keeps the region until this one has ended.
    let region =
        unsafe { Region::open_handle(&device, "demo", &Handle::from_base64(handle)?, size) }?;
    steps.done("opened the region by its base64 handle");
    check(Tensor::from_region(&region, 0, T::DTYPE, input.shape())?, input, T::twice, steps)
}

pub fn check_system_region<T: Number>(
    key: &str,
    input: &ArrayD<T>,
    steps: &mut Steps,
) -> Result<()> {
    let region = SystemRegion::attach("demo", key, 0, (input.len() * size_of::<T>()).max(1))?;
    steps.done("attached to the region by its key");
    check(Tensor::from_region(&region, 0, T::DTYPE, input.shape())?, input, |value| value, steps)
}

fn check<T: Number>(
    tensor: Tensor,
    input: &ArrayD<T>,
    expect: fn(T) -> T,
    steps: &mut Steps,
) -> Result<()> {
    // SAFETY: it is a versioned DLPack tensor, and ours to delete.
    let imported = unsafe { Dlpack::from_raw(tensor.into_dlpack()?.cast()) }?;
    ensure!(
        imported
            .validate()?
            .shape()
            .iter()
            .map(|len| *len as usize)
            .eq(input.shape().iter().copied())
    );
    // SAFETY: it has just been validated.
    let raw = unsafe { imported.tensor() };
    let mut bytes = vec![0u8; input.len() * size_of::<T>()];
    // SAFETY: the tensor has that many bytes, which nobody is writing.
    unsafe {
        if raw.device.device_type == DLDeviceType::CUDA {
            let room = std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len());
            download(room, &Device::new(0)?.new_stream()?, |_| {
                Ok(gpu_core::DevicePtr::new(raw.data as u64))
            })?;
        } else {
            bytes.as_mut_ptr().copy_from(raw.data.cast(), bytes.len());
        }
    }
    steps.done("took it as a DLPack tensor and read it");
    let found = bytes.chunks_exact(size_of::<T>()).map(bytemuck::checked::pod_read_unaligned::<T>);
    for (index, (found, expected)) in found.zip(input.iter().copied().map(expect)).enumerate() {
        if !found.is_same(expected) {
            bail!("element {index} is {found:?}, and the CPU gives {expected:?}");
        }
    }
    steps.done(format!("all {} values equal the CPU's", input.len()));
    Ok(())
}
