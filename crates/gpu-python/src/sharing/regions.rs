//! The regions that Triton takes.

use gpu_core::Device;
use gpu_dlpack::Tensor;
use gpu_shm::internal::RegionViewExt;
use gpu_shm::ndarray::ArrayViewMut1;
use gpu_shm::{Region, RegionView, SystemRegion, TensorData};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::blocking::detached;
use crate::errors::to_exception;

/// tritonclient takes any name, and Python keeps that itself.
const NAME: &str = "python";

#[pyclass(frozen, module = "gpu_mem._sharing")]
#[derive(Debug)]
pub struct View(RegionView);

/// Its end removes a key, which views of the memory may outlive.
#[pyclass(frozen, module = "gpu_mem._sharing")]
#[derive(Debug)]
pub struct Key {
    _owner: SystemRegion,
}

#[pyfunction]
pub fn create_cuda_region(py: Python<'_>, size: usize, device: usize) -> PyResult<(View, String)> {
    let region = detached(py, || Region::create(&Device::new(device)?, NAME, size))?;
    Ok((View(region.share()), region.handle().to_base64()))
}

#[pyfunction]
pub fn create_system_region(
    py: Python<'_>,
    key: &str,
    size: usize,
    create_new: bool,
) -> PyResult<(View, Option<Key>)> {
    let builder = SystemRegion::builder().create_new(create_new);
    let region = detached(py, || builder.create(NAME, key, size))?;
    Ok((View(region.share()), region.is_owner().then_some(Key { _owner: region })))
}

#[pymethods]
impl View {
    #[getter]
    fn size(&self) -> usize {
        self.0.size_in_bytes()
    }

    #[getter]
    fn host_address(&self) -> Option<usize> {
        self.0.host_ptr().map(<*mut u8>::expose_provenance)
    }

    /// # Safety
    /// Each source is the address, not 0, and the size of host memory outside the region, which
    /// outlives the call.
    unsafe fn write_bytes(
        &self,
        py: Python<'_>,
        offset: usize,
        sources: Vec<(usize, usize)>,
    ) -> PyResult<()> {
        let sources = Vec::from_iter(sources.into_iter().map(|(address, size)| {
            // SAFETY: the caller lends that memory for the call.
            unsafe { std::slice::from_raw_parts(address as *const u8, size) }
        }));
        detached(py, || write(&self.0, offset, &sources))
    }

    fn write_tensors(&self, py: Python<'_>, tensors: Vec<Tensor>) -> PyResult<()> {
        detached(py, || write(&self.0, 0, &tensors))
    }

    /// # Safety
    /// `address`, which is not 0, has `size` bytes of host memory that nothing else uses meanwhile.
    unsafe fn read_bytes(&self, py: Python<'_>, address: usize, size: usize) -> PyResult<()> {
        // SAFETY: the caller lends that memory for the call, to us alone.
        let target = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, size) };
        detached(py, || self.0.read_into(0, &mut ArrayViewMut1::from(target)))
    }

    fn read_byte_strings<'py>(
        &self,
        py: Python<'py>,
        offset: usize,
        count: usize,
    ) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        let strings = detached(py, || self.0.read_byte_strings(offset, count))?;
        Ok(strings.iter().map(|it| PyBytes::new(py, it)).collect())
    }

    fn tensor(&self, py: Python<'_>, datatype: &str, shape: Vec<usize>) -> PyResult<Tensor> {
        Tensor::from_region(&self.0, 0, datatype, &shape).map_err(|it| to_exception(py, it))
    }
}

fn write(view: &RegionView, offset: usize, all: &[impl TensorData]) -> gpu_core::Result<()> {
    view.write(offset, &Vec::from_iter(all.iter().map(|it| it as &dyn TensorData))).map(drop)
}
