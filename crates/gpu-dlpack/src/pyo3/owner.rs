//! Dropping Python's objects and producers' structs from any thread, at any time.
//!
//! A producer's deleter takes the interpreter's lock. On another thread that can deadlock, and
//! while the interpreter exits it aborts the process. So such values are held by a capsule: pyo3
//! puts off releasing a capsule until some thread is attached, and we ask the main one to attach.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use gpu_core::internal::support::lock;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCFunction;

use crate::reaper::KeepAlive;

/// Drops a value while attached to the interpreter, or never if that has exited.
pub(super) struct Attached(Option<Py<PyAny>>);

thread_local!(static HAS_DROPPED: Cell<bool> = const { Cell::new(false) });

struct Requests {
    is_pending: bool,
    is_exiting: bool,
}

static REQUESTS: Mutex<Requests> = Mutex::new(Requests { is_pending: false, is_exiting: false });

impl Attached {
    pub(super) fn new(py: Python<'_>, value: impl Send + 'static) -> PyResult<Self> {
        unsafe extern "C" fn destroy(capsule: *mut ffi::PyObject) {
            // SAFETY: it is the box below, and Python calls this once.
            drop(unsafe {
                Box::<KeepAlive>::from_raw(
                    ffi::PyCapsule_GetPointer(capsule, std::ptr::null()).cast(),
                )
            });
            HAS_DROPPED.set(true);
        }
        watch_for_exit(py)?;
        let value = Box::into_raw(Box::<KeepAlive>::new(Box::new(value)));
        // SAFETY: the capsule owns the box if it was made, and otherwise we do.
        let capsule = unsafe {
            let capsule = ffi::PyCapsule_New(value.cast(), std::ptr::null(), Some(destroy));
            Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| drop(Box::from_raw(value)))
        };
        Ok(Self(Some(capsule?.unbind())))
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        extern "C" fn attach(_: *mut c_void) -> c_int {
            lock(&REQUESTS).is_pending = false;
            Python::try_attach(|_| ());
            0
        }
        HAS_DROPPED.set(false);
        self.0 = None;
        if !HAS_DROPPED.get() {
            let mut requests = lock(&REQUESTS);
            if !(requests.is_pending || requests.is_exiting) {
                // SAFETY: any thread may call it until the interpreter exits, which needs our lock.
                requests.is_pending =
                    unsafe { ffi::Py_AddPendingCall(Some(attach), std::ptr::null_mut()) } == 0;
            }
        }
    }
}

fn watch_for_exit(py: Python<'_>) -> PyResult<()> {
    static IS_WATCHING: PyOnceLock<()> = PyOnceLock::new();
    let register = || {
        let hook =
            PyCFunction::new_closure(py, None, None, |_, _| lock(&REQUESTS).is_exiting = true)?;
        py.import("atexit")?.call_method1("register", (hook,)).map(drop)
    };
    IS_WATCHING.get_or_try_init(py, register).copied()
}
