#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod arch;
mod attribute;
#[cfg(feature = "cudarc")]
pub mod cudarc;
mod device;
mod driver;
mod dtype;
mod error;
mod event;
mod event_future;
mod fp8;
mod graph;
mod guard;
mod host_copy;
mod launch;
mod order;
mod poller;
mod stream;
mod sync;
mod uuid;

pub use arch::Arch;
pub use attribute::{Attribute, Capability};
pub use device::{Device, MemoryInfo};
pub use driver::{check, driver_version};
pub use dtype::{DType, DeviceCopy, Element};
pub use error::{DriverError, Error, ErrorKind, Result};
pub use event::Event;
pub use event_future::EventFuture;
pub use fp8::{F8E4M3FN, F8E5M2};
pub use graph::Graph;
pub use guard::DeviceGuard;
pub use launch::{ByValue, Dim3, Global, Grid, Kernel, KernelArgs, Module, ParamBytes};
pub use order::{DeviceMemory, DeviceMemoryMut, DevicePtr, Submission};
pub use stream::{PerThreadStream, RawStream, Stream};
pub use uuid::Uuid;
pub use {bytemuck, half, num_complex};

/// Shared with the crates layered on this one. Not public API: it may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::driver::{Failure, api, types};
    pub use crate::error::{get_or_make, lock, report};
    pub use crate::guard::RelaxedCapture;
    pub use crate::host_copy::{
        check_bits, download, into_checked_vec, refuse_capture, try_with_capacity, upload,
    };
    pub use crate::order::{Access, Fence, MAX_TIMELINES, StandingUser, Timeline, Tracker};
    pub use crate::stream::is_being_captured;
}
