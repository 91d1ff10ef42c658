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
#[cfg(any(doc, doctest))]
pub mod guide;
mod host_copy;
mod idle;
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

#[doc(hidden)]
pub mod internal;
