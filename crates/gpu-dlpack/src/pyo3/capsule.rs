//! DLPack's structs in Python capsules.

use std::ffi::{CStr, c_void};

use dlpark::ffi::{DLManagedTensor, DLManagedTensorVersioned};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::types::PyCapsule;
use pyo3::{Bound, PyAny, PyErr, PyResult, Python, ffi};

use crate::raw::Header;

/// A struct's names in a capsule, before and after a consumer has taken it.
pub(super) trait Named: Header {
    const NAME: &CStr;
    const USED_NAME: &CStr;
}

impl Named for DLManagedTensor {
    const NAME: &CStr = c"dltensor";
    const USED_NAME: &CStr = c"used_dltensor";
}

impl Named for DLManagedTensorVersioned {
    const NAME: &CStr = c"dltensor_versioned";
    const USED_NAME: &CStr = c"used_dltensor_versioned";
}

/// What `object` holds, if it is a capsule of that name.
///
/// # Safety
/// `object` is alive, and the thread is attached.
pub(super) unsafe fn pointer_in(object: *mut ffi::PyObject, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the caller promises a live object and an attached thread. The test never raises, and
    // after it neither does the getter.
    unsafe {
        (ffi::PyCapsule_IsValid(object, name.as_ptr()) != 0)
            .then(|| ffi::PyCapsule_GetPointer(object, name.as_ptr()))
    }
}

/// A capsule that deletes `header` unless a consumer takes it.
///
/// # Safety
/// `header` is an `H`, and the caller's to delete.
pub(super) unsafe fn wrap<H: Named>(
    py: Python<'_>,
    header: *mut c_void,
) -> PyResult<Bound<'_, PyAny>> {
    unsafe extern "C" fn destroy<H: Named>(capsule: *mut ffi::PyObject) {
        // SAFETY: Python calls this attached, and a consumer would have changed the name.
        unsafe { pointer_in(capsule, H::NAME).map(|header| H::drop_raw(header.cast())) };
    }
    // SAFETY: the name is static. The capsule owns the struct if it was made, and otherwise we do.
    unsafe {
        let capsule = ffi::PyCapsule_New(header, H::NAME.as_ptr(), Some(destroy::<H>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| H::drop_raw(header.cast()))
    }
}

/// Takes charge of the struct, if the capsule has an unused `H`.
pub(super) fn take<H: Named>(capsule: &Bound<'_, PyCapsule>) -> Option<*mut c_void> {
    pyo3::sync::critical_section::with_critical_section(capsule, || {
        // SAFETY: the capsule is alive, and the name is static.
        unsafe {
            let header = pointer_in(capsule.as_ptr(), H::NAME)?;
            (ffi::PyCapsule_SetName(capsule.as_ptr(), H::USED_NAME.as_ptr()) == 0).then_some(header)
        }
    })
}

/// The exception for a capsule from which `take` got nothing.
pub(super) fn refusal(capsule: &Bound<'_, PyCapsule>) -> PyErr {
    // SAFETY: the capsule is alive.
    let has_name = |name| unsafe { pointer_in(capsule.as_ptr(), name) }.is_some();
    match [DLManagedTensor::USED_NAME, DLManagedTensorVersioned::USED_NAME]
        .into_iter()
        .find(|it| has_name(it))
    {
        Some(name) => {
            PyValueError::new_err(format!("the capsule's `name` is {name:?}: it was already used"))
        }
        None => PyTypeError::new_err(format!("{capsule:?} does not have a DLPack tensor's `name`")),
    }
}
