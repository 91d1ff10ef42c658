//! Tensors as Python objects.

use std::sync::atomic::Ordering;

use dlpark::ffi::{
    DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned, DLPACK_MAJOR_VERSION,
};
use gpu_core::internal::streams::copy_stream;
use gpu_core::{Stream, fail};
use gpu_mem::Allocation;
use gpu_mem::resource::{Managed, Pinned};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::{Result, capsule, streams};
use crate::import::location_of;
use crate::{Location, Tensor};

/// A tensor from Rust. Pass it to `torch.from_dlpack`, or to another library's `from_dlpack`.
#[pyclass(frozen, name = "Tensor", module = "gpu_dlpack")]
pub(super) struct PyTensor(pub Tensor);

impl<'py> IntoPyObject<'py> for Tensor {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(mut self, py: Python<'py>) -> PyResult<Self::Output> {
        if !(self.is_read_only || self.is_shared()) {
            match self.check_unique() {
                // Every consumer of the object may write it.
                Ok(()) => self.view.memory.is_shared.store(true, Ordering::Relaxed),
                Err(_) => self.is_read_only = true,
            }
        }
        Ok(Bound::new(py, PyTensor(self))?.into_any())
    }
}

#[pymethods]
impl PyTensor {
    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The name of its type, such as "float32".
    #[getter]
    fn dtype(&self) -> String {
        self.0.view.format.to_string()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let DLDevice { device_type, device_id } = self.0.location().to_dlpack();
        (device_type.0, device_id)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyAny>> {
        let tensor = &self.0;
        let is_versioned = max_version.is_some_and(|(major, _)| major >= DLPACK_MAJOR_VERSION);
        let target = target_of(tensor.location(), dl_device)?;
        let consumer = match target
            .device()
            .or_else(|| Some(stream.and(tensor.view.memory.allocation())?.device()))
        {
            Some(device) if target.device().is_some() || tensor.device().is_none() => {
                streams::from_argument(py, &device, stream)?
            }
            _ => check_no_stream(tensor, stream).map(|()| None)?,
        };
        let obstacle = if target.device() != tensor.device() {
            Some("it is on another device")
        } else if tensor.is_read_only && !is_versioned {
            Some("it is read-only, which a consumer from before DLPack 1.0 cannot be told")
        } else if tensor.strides().iter().any(|stride| *stride < 0) && is_called_by_torch(py) {
            Some("PyTorch aborts on negative strides")
        } else if tensor.is_read_only
            && tensor.device().is_none()
            && !tensor.is_shared()
            && is_called_by_torch(py)
        {
            Some("Rust may be reading it, and PyTorch ignores the read-only flag")
        } else {
            None
        };
        let must_copy = must_copy(tensor, obstacle, copy)?;

        let make = || {
            let copy = must_copy.then(|| copy_of(tensor, target, consumer.as_ref())).transpose()?;
            // The consumer may read it on the host, where no stream orders it.
            if target.device().is_none()
                || (matches!(target, Location::Managed(_)) && stream.is_none())
            {
                copy.as_ref().unwrap_or(tensor).synchronize()?;
            }
            match copy {
                Some(copy) => gpu_core::Result::Ok(copy.into_dlpack(consumer.as_ref())?),
                // SAFETY: it is read-only or marked as shared, so no safe ndarray view is written.
                None => unsafe { tensor.to_dlpack_shared(consumer.as_ref()) },
            }
        };
        let may_block =
            must_copy || matches!(tensor.location(), Location::Pinned | Location::Managed(_));
        let mut export = if may_block { py.detach(make) } else { make() }?;
        // PyTorch takes pinned memory only as the CPU's, which is also how it exports it.
        let is_plain = target == Location::Pinned && dl_device.is_none();
        export.device = if is_plain { Location::Host } else { target }.to_dlpack();
        // SAFETY: each is a new struct of that type.
        Ok(unsafe {
            match is_versioned {
                true => capsule::wrap::<DLManagedTensorVersioned>(py, export.into_raw()),
                false => {
                    let legacy = export.into_raw_legacy().map_err(gpu_core::Error::from)?;
                    capsule::wrap::<DLManagedTensor>(py, legacy)
                }
            }
        }?)
    }
}

fn target_of(own: Location, dl_device: Option<(u32, i32)>) -> gpu_core::Result<Location> {
    let Some((device_type, device_id)) = dl_device else { return Ok(own) };
    match location_of(DLDevice { device_type: DLDeviceType(device_type), device_id }, None) {
        Ok(target @ (Location::Host | Location::Device(_))) => Ok(target),
        Ok(target) if target == own => Ok(own),
        _ => fail!(
            Unsupported,
            "a tensor on {own} cannot go to `dl_device` ({device_type}, {device_id})"
        ),
    }
}

fn check_no_stream(tensor: &Tensor, stream: Option<i64>) -> gpu_core::Result<()> {
    match stream {
        Some(stream) if stream != streams::NO_SYNC && tensor.device().is_none() => {
            fail!(InvalidInput, "`stream` is {stream}, and must be None for {tensor:?}")
        }
        _ => Ok(()),
    }
}

fn must_copy(
    tensor: &Tensor,
    obstacle: Option<&str>,
    copy: Option<bool>,
) -> gpu_core::Result<bool> {
    match (obstacle, copy) {
        (Some(obstacle), Some(false)) => {
            fail!(Unsupported, "{tensor:?} needs a copy, since {obstacle}")
        }
        _ => Ok(obstacle.is_some() || copy == Some(true)),
    }
}

fn copy_of(
    tensor: &Tensor,
    target: Location,
    consumer: Option<&Stream>,
) -> gpu_core::Result<Tensor> {
    let own = tensor.view.memory.allocation().map(Allocation::device);
    let Some(device) = target.device().or(own.filter(|_| target == Location::Pinned)) else {
        return tensor.to_host_tensor();
    };
    let stream = consumer.cloned().map_or_else(|| copy_stream(&device), Ok)?;
    let copy = match target {
        Location::Pinned => tensor.copy_in(&Pinned::new(), &stream),
        Location::Managed(_) => tensor.copy_in(&Managed::new(), &stream),
        _ => tensor.to_device_tensor(&stream),
    }?;
    // A consumer that names no stream cannot order itself after a copy that it does not know of.
    if consumer.is_none() {
        copy.synchronize()?;
    }
    Ok(copy)
}

fn is_called_by_torch(py: Python<'_>) -> bool {
    let module = || {
        let frame = py.import("sys")?.call_method0("_getframe")?;
        frame.getattr("f_globals")?.get_item("__name__")?.extract::<String>()
    };
    module().is_ok_and(|module| module.starts_with("torch."))
}
