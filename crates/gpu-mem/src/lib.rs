#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod address_space;
mod align;
mod allocation;
mod buffer;
#[cfg(feature = "capi")]
mod capi;
#[cfg(feature = "cudarc")]
pub mod cudarc;
mod current;
#[cfg(any(doc, doctest))]
pub mod guide;
mod lock;
mod peers;
mod per_device;
mod pool;
mod prefetch;
pub mod resource;
pub mod rmm_log;
mod transfer;
mod virtual_memory;

pub use align::{ALIGNMENT, align_size, align_size_to};
pub use allocation::{Allocation, MemoryKind, PendingWork};
pub use buffer::{
    Buffer, DeviceArray, GrowableBuffer, HostBuffer, PinnedBuffer, Slice, SliceMut, UninitBuffer,
};
pub use current::{
    ResourceOverride, allocate, current_resource, default_pool, install_tracked_pool,
    override_resource, set_current_resource,
};
pub use gpu_core::{Error, ErrorKind, Result};
pub use pool::{Block, BlockState, GraphMemory, OutOfMemory, Pool, PoolBuilder, Snapshot};
#[doc(inline)]
pub use resource::Resource;
pub use transfer::{
    HostData, Numeric, Staging, Transfer, TransferError, TransferFuture, to_device, to_device_as,
    to_device_many,
};
pub use {gpu_core, ndarray};

#[doc(hidden)]
pub mod internal;
