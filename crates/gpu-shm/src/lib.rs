#![doc = include_str!("../README.md")]

mod byte_tensor;
pub mod channel;
mod device_memory;
mod drop_waits;
mod fd_region;
#[cfg(any(doc, doctest))]
pub mod guide;
mod handle;
mod host_memory;
mod link;
mod process;
pub mod published;
mod region;
mod registry;
mod slot;
mod system_region;
pub mod triton;
mod view;
mod write;

pub use byte_tensor::ByteTensor;
pub use fd_region::{FdRegion, Permission};
pub use gpu_core::{Error, ErrorKind, Result};
pub use handle::{Handle, RegionDescriptor};
pub use link::{Link, Listener, Peers};
pub use region::Region;
pub use registry::{LiveRegion, live_regions};
pub use slot::Slot;
pub use system_region::{SystemRegion, SystemRegionBuilder};
pub use view::RegionView;
pub use write::{Placement, TensorData};
pub use {gpu_core, gpu_mem, ndarray};

#[doc(hidden)]
pub mod internal;

/// Converts a system call's error.
fn os_error(errno: rustix::io::Errno) -> Error {
    std::io::Error::from(errno).into()
}

/// Implements `Deref` to the type's `view` field. Never `DerefMut`: a view must not be swapped
/// out of a slot.
macro_rules! derefs_to_view {
    ($type:ty) => {
        impl std::ops::Deref for $type {
            type Target = $crate::RegionView;

            fn deref(&self) -> &$crate::RegionView {
                &self.view
            }
        }
    };
}

use derefs_to_view;
