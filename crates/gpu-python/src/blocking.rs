//! Blocking while other threads have the interpreter, and answering Ctrl-C meanwhile.

use std::ffi::CStr;

use gpu_core::Error;
use pyo3::ffi::{self, PyThreadState};
use pyo3::prelude::*;

use crate::errors::to_exception;

/// Runs a call that may block with the GIL released.
pub fn detached<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> gpu_core::Result<T> + Send,
) -> PyResult<T> {
    py.detach(call).map_err(|error| to_exception(py, error))
}

/// Runs Python's signal handlers from inside a detached call, and fails if one raises.
pub fn check_signals() -> gpu_core::Result<()> {
    Python::attach(|py| py.check_signals()).map_err(Error::other)
}

/// Runs `wait` with the GIL released, on a thread that may or may not hold it.
pub fn detach_if_attached(wait: &mut (dyn FnMut() + Send)) {
    if !(holds_the_gil() && Python::try_attach(|py| py.detach(&mut *wait)).is_some()) {
        wait();
    }
}

/// pyo3 knows only of its own calls, and not of a DLPack deleter that another library calls.
fn holds_the_gil() -> bool {
    type Getter = unsafe extern "C" fn() -> *mut PyThreadState;
    // The stable ABI has no such function. Python 3.13 renamed this one.
    const NAMES: [&CStr; 2] = [c"PyThreadState_GetUnchecked", c"_PyThreadState_UncheckedGet"];
    // SAFETY: the names are C strings, and a symbol of either name is such a function.
    let find = |name: &CStr| unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<Getter>>(symbol)
    };
    NAMES.into_iter().find_map(find).is_some_and(|running_state| {
        // SAFETY: any thread may call both functions, with or without the GIL.
        let (running, own) = unsafe { (running_state(), ffi::PyGILState_GetThisThreadState()) };
        !running.is_null() && running == own
    })
}
