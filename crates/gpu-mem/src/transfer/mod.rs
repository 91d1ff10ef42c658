//! Moving elements between files, the host and devices.

mod convert;
mod crew;
mod demote;
mod download;
mod file;
mod gather;
mod host_data;
mod joined;
mod lane;
mod many;
mod memmove;
mod on_device;
mod pinned;
mod ring;
mod ring_memory;
mod scatter;
pub(crate) mod shared;
mod staging;
mod stores;
mod streaming;
mod turns;
mod upload;

pub use convert::Numeric;
pub use download::download_to;
pub(crate) use download::{to_slice, to_vec};
pub(crate) use file::from_file;
pub use file::{FilePosition, read_files};
pub use host_data::HostData;
pub use many::to_device_many;
pub use memmove::copy_shared;
pub(crate) use on_device::{copy, fill};
pub(crate) use pinned::from_host_nonblocking;
pub use pinned::{Transfer, TransferError, TransferFuture};
pub use staging::{RingStart, Staging};
pub(crate) use upload::from_host;
pub use upload::{to_device, to_device_as};
