//! The one error type of gpu-core and the crates on top of it.

use std::error::Error as StdError;
use std::fmt;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use crate::driver::types::*;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an [`Error`], for a program to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The CUDA driver is not installed, or is the toolkit's link-time stub.
    NoDriver,
    /// There is no GPU, or none with this ordinal or UUID.
    NoDevice,
    /// The driver lacks a function, or cannot load this code.
    DriverTooOld,
    /// Memory ran out, or a limit on it was reached.
    OutOfMemory,
    /// The context is ruined, as after an illegal address in a kernel. Restart the process.
    ContextLost,
    /// Any other failure of a driver call.
    Driver,
    /// An argument is wrong.
    InvalidInput,
    /// Bytes from a device, a file or another process are not what they should be.
    InvalidData,
    /// A size does not fit in its type.
    Overflow,
    /// A range passes the end of its memory.
    OutOfBounds,
    /// Things of different devices or contexts were combined.
    WrongDevice,
    /// A stream was used on a thread that may not use it.
    WrongThread,
    /// The call cannot be made during graph capture.
    Capturing,
    /// Another thread or an enclosing call is in the middle of queueing conflicting work.
    Busy,
    /// A name or a file does not exist.
    NotFound,
    /// A key, a socket's address or a file name is already in use.
    AlreadyExists,
    /// Another process did not answer in time.
    TimedOut,
    /// The other process has closed its end, or died.
    Disconnected,
    /// The memory is read-only, or the other process is another user's.
    PermissionDenied,
    /// The device or this library cannot do that.
    Unsupported,
    /// A compiler rejected the source.
    Compile,
    /// A call to the operating system failed.
    Io,
    /// An error from the caller's own code.
    Other,
}

/// The error of gpu-core and of every crate built on it.
///
/// It has a [kind](Self::kind), a message, and often typed [details](Self::details).
///
/// ```
/// use gpu_core::{Error, ErrorKind};
///
/// let error = Error::from(std::fs::read("/no/such/file").unwrap_err()).context("loading weights");
/// assert_eq!(error.kind(), ErrorKind::NotFound);
/// assert!(error.to_string().starts_with("loading weights: "));
/// assert!(error.details::<std::io::Error>().is_some());
/// ```
///
/// Each function's docs name the kinds that are particular to it. Besides those, any call that
/// reaches the driver can give `NoDriver`, `DriverTooOld`, `OutOfMemory`, `ContextLost` or
/// `Driver`, and any call that uses a file or a socket can give `Io`.
///
/// It is not an enum of causes, so that each crate can add a cause without breaking anyone's
/// `match`. It is one pointer wide, which keeps a `Result` cheap to return.
#[derive(thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Inner>);

#[derive(Debug)]
struct Inner {
    kind: ErrorKind,
    context: String,
    cause: Box<dyn StdError + Send + Sync>,
}

impl Error {
    /// Makes an error from a message, or from a value that [`details`](Self::details) gives back.
    #[cold]
    pub fn new(kind: ErrorKind, cause: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self(Box::new(Inner { kind, context: String::new(), cause: cause.into() }))
    }

    /// Wraps an error of your own, to return it from a closure that this library calls.
    pub fn other(cause: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self::new(ErrorKind::Other, cause)
    }

    /// Puts what was being done in front of the message.
    #[cold]
    #[must_use]
    pub fn context(mut self, doing: impl fmt::Display) -> Self {
        self.0.context = format!("{doing}: {}", self.0.context);
        self
    }

    /// The category of the error, for a program to match on.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The typed cause if it is a `T`, such as a [`DriverError`].
    pub fn details<T: StdError + 'static>(&self) -> Option<&T> {
        self.0.cause.downcast_ref()
    }
}

impl fmt::Display for Inner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.context, self.cause)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

/// The cause's own text is in the message already, so the chain goes on with the cause's source.
/// thiserror can only name a field as the source.
impl StdError for Inner {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.cause.source()
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let kind = match error.kind() {
            std::io::ErrorKind::NotFound => ErrorKind::NotFound,
            std::io::ErrorKind::AlreadyExists | std::io::ErrorKind::AddrInUse => {
                ErrorKind::AlreadyExists
            }
            std::io::ErrorKind::TimedOut => ErrorKind::TimedOut,
            std::io::ErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
            std::io::ErrorKind::BrokenPipe | std::io::ErrorKind::ConnectionReset => {
                ErrorKind::Disconnected
            }
            _ => ErrorKind::Io,
        };
        Self::new(kind, error)
    }
}

/// A failed driver call. Get it from [`Error::details`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed with {name} ({}): {description}{}", self.code(), self.remedy())]
pub struct DriverError {
    pub(crate) call: &'static str,
    pub(crate) code: CUresult,
    pub(crate) name: String,
    pub(crate) description: String,
}

impl DriverError {
    /// The function that failed, such as `cuMemAlloc`.
    pub fn call(&self) -> &str {
        self.call
    }

    /// The `CUresult`.
    pub fn code(&self) -> u32 {
        self.code.raw()
    }

    /// The driver's name for the code, such as `CUDA_ERROR_OUT_OF_MEMORY`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The driver's description of the code.
    pub fn description(&self) -> &str {
        &self.description
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        match self.code {
            CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            CUDA_ERROR_STUB_LIBRARY => ErrorKind::NoDriver,
            CUDA_ERROR_NO_DEVICE | CUDA_ERROR_INVALID_DEVICE => ErrorKind::NoDevice,
            CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER
            | CUDA_ERROR_UNSUPPORTED_PTX_VERSION
            | CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
            | CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => ErrorKind::DriverTooOld,
            // The errors after which cuda.h says to relaunch the process, a destroyed context, and
            // uncorrectable hardware errors.
            CUDA_ERROR_ECC_UNCORRECTABLE
            | CUDA_ERROR_NVLINK_UNCORRECTABLE
            | CUDA_ERROR_CONTAINED
            | CUDA_ERROR_ILLEGAL_ADDRESS
            | CUDA_ERROR_LAUNCH_TIMEOUT
            | CUDA_ERROR_CONTEXT_IS_DESTROYED
            | CUDA_ERROR_ASSERT
            | CUDA_ERROR_HARDWARE_STACK_ERROR
            | CUDA_ERROR_ILLEGAL_INSTRUCTION
            | CUDA_ERROR_MISALIGNED_ADDRESS
            | CUDA_ERROR_INVALID_ADDRESS_SPACE
            | CUDA_ERROR_INVALID_PC
            | CUDA_ERROR_LAUNCH_FAILED
            | CUDA_ERROR_TENSOR_MEMORY_LEAK
            | CUDA_ERROR_MPS_CLIENT_TERMINATED
            | CUDA_ERROR_EXTERNAL_DEVICE => ErrorKind::ContextLost,
            CUDA_ERROR_NOT_FOUND => ErrorKind::NotFound,
            CUDA_ERROR_PEER_ACCESS_UNSUPPORTED | CUDA_ERROR_NOT_SUPPORTED => ErrorKind::Unsupported,
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
            | CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
            | CUDA_ERROR_STREAM_CAPTURE_MERGE
            | CUDA_ERROR_STREAM_CAPTURE_UNMATCHED
            | CUDA_ERROR_STREAM_CAPTURE_UNJOINED
            | CUDA_ERROR_STREAM_CAPTURE_ISOLATION
            | CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
            | CUDA_ERROR_CAPTURED_EVENT
            | CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD => ErrorKind::Capturing,
            _ => ErrorKind::Driver,
        }
    }

    fn remedy(&self) -> &'static str {
        match self.kind() {
            ErrorKind::NoDriver => "; remove the toolkit's stubs folder from the library path",
            ErrorKind::NoDevice => "; check nvidia-smi and CUDA_VISIBLE_DEVICES",
            ErrorKind::DriverTooOld => "; update the NVIDIA driver",
            ErrorKind::ContextLost => "; the context is unusable until the process restarts",
            _ => "",
        }
    }
}

/// Logs a failure that cannot be returned, as in `Drop`.
pub fn report<T>(doing: &str, result: Result<T, impl Into<Error>>) -> Option<T> {
    let error = match result {
        Ok(value) => return Some(value),
        Err(error) => error.into(),
    };
    // At process exit the driver may shut down before we do, and has then freed everything.
    if error.details().map(DriverError::code) != Some(CUDA_ERROR_DEINITIALIZED.raw()) {
        tracing::warn!(%error, "failed while {doing}");
    }
    None
}

/// A cell's value, made on first use. If threads race, all but one value are dropped.
#[inline]
pub fn get_or_make<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}

/// Locks a mutex whose data stays valid across a panic, so that `Drop` never panics.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns early with an error of the given kind and a formatted message. Not public API.
#[doc(hidden)]
#[macro_export]
macro_rules! fail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)))
    };
}
