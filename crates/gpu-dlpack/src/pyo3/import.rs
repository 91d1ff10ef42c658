//! Python objects as tensors.

use std::ffi::c_void;

use dlpark::ffi::{
    DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned, DLPACK_MAJOR_VERSION,
    DLPACK_MINOR_VERSION, DLPackExchangeAPI, DLPackExchangeAPIHeader,
};
use gpu_core::{Device, Stream};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::capsule::{self, Named};
use super::export::PyTensor;
use super::owner::Attached;
use super::{Result, streams};
use crate::Tensor;
use crate::import::{Managed, location_of};

/// The stream that a producer's work is on, given its tensor's device.
type StreamOf<'a> = &'a dyn Fn(DLDevice, &Device) -> Result<Stream>;

impl FromPyObject<'_, '_> for Tensor {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(ours) = object.cast::<PyTensor>() {
            return Ok(ours.get().0.clone());
        }
        if let Ok(capsule) = object.cast::<PyCapsule>() {
            return Ok(from_capsule(&capsule, &|_, device| Ok(device.legacy_stream()?), false)?);
        }
        match exchange_api(&object)? {
            Some(api) => Ok(from_exchange_api(&object, api)?),
            None => Ok(from_protocol(&object)?),
        }
    }
}

fn from_protocol(object: &Bound<'_, PyAny>) -> Result<Tensor> {
    let py = object.py();
    let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else {
        let message =
            format!("{} is not a tensor: it has no __dlpack__", object.get_type().name()?);
        return Err(PyTypeError::new_err(message).into());
    };
    let (device_type, device_id) =
        object.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
    let device =
        location_of(DLDevice { device_type: DLDeviceType(device_type), device_id }, None)?.device();
    let cupy = match streams::cupy(py)? {
        Some(cupy)
            if device.is_some()
                && object.is_instance(&cupy.getattr(intern!(py, "ndarray"))?)? =>
        {
            Some(cupy)
        }
        _ => None,
    };

    let arguments = PyDict::new(py);
    let mut stream = None;
    if let Some(device) = &device {
        let handle = cupy
            .as_ref()
            .map_or(Ok(0), |cupy| streams::cupy_stream(cupy, device).map(|it| it.1))?;
        let ours = stream.insert(streams::from_handle(py, device, handle)?);
        arguments.set_item(intern!(py, "stream"), ours.as_raw() as i64)?;
    }
    let max_version = intern!(py, "max_version");
    arguments.set_item(max_version, (DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION))?;
    let exported = match export.call((), Some(&arguments)) {
        // A producer from before DLPack 1.0.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            arguments.del_item(max_version)?;
            export.call((), Some(&arguments))
        }
        exported => exported,
    }?;
    let stream_of =
        |_, device: &Device| Ok(stream.clone().map_or_else(|| device.legacy_stream(), Ok)?);
    from_capsule(exported.cast().map_err(PyErr::from)?, &stream_of, cupy.is_some())
}

fn from_capsule(
    capsule: &Bound<'_, PyCapsule>,
    stream_of: StreamOf<'_>,
    is_cupy: bool,
) -> Result<Tensor> {
    let py = capsule.py();
    // SAFETY: a capsule of that name holds such a struct, which is now ours.
    unsafe {
        if let Some(header) = capsule::take::<DLManagedTensorVersioned>(capsule) {
            return from_header::<DLManagedTensorVersioned>(py, header, stream_of, is_cupy);
        }
        if let Some(header) = capsule::take::<DLManagedTensor>(capsule) {
            return from_header::<DLManagedTensor>(py, header, stream_of, is_cupy);
        }
    }
    Err(capsule::refusal(capsule).into())
}

/// # Safety
/// `header` is null, or is an `H` whose pointers are valid and that nobody else will delete. Its
/// elements are initialised, and ready on the stream that `stream_of` gives.
unsafe fn from_header<H: Named>(
    py: Python<'_>,
    header: *mut c_void,
    stream_of: StreamOf<'_>,
    is_cupy: bool,
) -> Result<Tensor> {
    // SAFETY: the caller promises that `header` is null, or a valid `H` that is ours to delete.
    let managed = unsafe { Managed::<H>::new(header) }?;
    let described = *managed.header().tensor();
    if is_cupy && !described.strides.is_null() {
        // SAFETY: CuPy keeps them in the struct's own allocation, and does not read them again.
        let strides =
            unsafe { std::slice::from_raw_parts_mut(described.strides, described.ndim as usize) };
        // CuPy divides a stride in bytes as an unsigned number, which makes a negative one huge.
        let size = i64::from(described.dtype.bits / 8).max(1);
        strides.iter_mut().for_each(|stride| *stride = stride.wrapping_mul(size) / size);
    }
    let device = location_of(described.device, None)?.device();
    let stream = device.map(|device| stream_of(described.device, &device)).transpose()?;
    let keep = |managed| {
        Attached::new(py, managed).map(|it| Box::new(it) as _).map_err(gpu_core::Error::other)
    };
    // SAFETY: the caller promises that the elements are ready on this stream.
    Ok(unsafe { managed.import(stream.as_ref(), keep) }?)
}

/// The function table of DLPack's C exchange API, if the object's type has one of our major
/// version.
fn exchange_api(object: &Bound<'_, PyAny>) -> PyResult<Option<&'static DLPackExchangeAPI>> {
    let name = intern!(object.py(), "__dlpack_c_exchange_api__");
    let Some(capsule) = object.get_type().getattr_opt(name)? else { return Ok(None) };
    // SAFETY: a capsule of this name holds a chain of tables that last as long as the process.
    unsafe {
        let newest = capsule::pointer_in(capsule.as_ptr(), c"dlpack_exchange_api");
        let newest = newest.map(<*mut c_void>::cast::<DLPackExchangeAPIHeader>);
        let mut chain = std::iter::successors(newest, |table| {
            Some((**table).prev_api).filter(|it| !it.is_null())
        });
        let ours = chain.find(|table| (**table).version.major == DLPACK_MAJOR_VERSION);
        Ok(ours.map(|table| &*table.cast()))
    }
}

fn from_exchange_api(object: &Bound<'_, PyAny>, api: &DLPackExchangeAPI) -> Result<Tensor> {
    let py = object.py();
    let (Some(export), Some(current_stream)) =
        (api.managed_tensor_from_py_object_no_sync, api.current_work_stream)
    else {
        return from_protocol(object);
    };
    refuse_what_would_be_lost(object)?;
    let check = |status| if status == 0 { Ok(()) } else { Err(PyErr::fetch(py)) };
    let stream_of = |DLDevice { device_type, device_id }, device: &Device| {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the thread is attached, and the pointer is to a local.
        check(unsafe { current_stream(device_type, device_id, &mut handle) })?;
        streams::from_handle(py, device, handle as i64)
    };
    let mut header = std::ptr::null_mut();
    // SAFETY: the object is of the table's type, and its work is on the table's current stream.
    unsafe {
        check(export(object.as_ptr().cast(), &mut header))?;
        from_header::<DLManagedTensorVersioned>(py, header.cast(), &stream_of, false)
    }
}

/// Refuses a tensor with a gradient, or a lazy conjugation or negation. PyTorch's C exchange API
/// would export it as if it had none.
fn refuse_what_would_be_lost(object: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = object.py();
    for (name, remedy) in [
        (intern!(py, "requires_grad"), "detach"),
        (intern!(py, "is_conj"), "resolve_conj"),
        (intern!(py, "is_neg"), "resolve_neg"),
    ] {
        let Some(flag) = object.getattr_opt(name)? else { continue };
        if if flag.is_callable() { flag.call0()? } else { flag }.is_truthy()? {
            let message =
                format!("DLPack cannot carry the tensor's `{name}`; pass tensor.{remedy}()");
            return Err(PyBufferError::new_err(message));
        }
    }
    Ok(())
}
