//! The bytes that a tensor and its views keep alive.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::AtomicBool;

use dlpark::ffi::{DLDevice, DLDeviceType};
use gpu_core::{Device, Result};
use gpu_mem::internal::order::AllocationExt;
use gpu_mem::{Allocation, MemoryKind};
#[cfg(feature = "shm")]
use gpu_shm::internal::RegionViewExt;

use crate::foreign::Foreign;

/// The kind of memory that a tensor is in, and its device if it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Location {
    /// In ordinary host memory, which kernels cannot use.
    Host,
    /// In page-locked host memory, which every device can reach.
    Pinned,
    /// On a device.
    Device(Device),
    /// In memory that the driver migrates, allocated for this device.
    Managed(Device),
}

impl Location {
    /// The device that holds the memory, or `None` for host memory, pinned or not.
    #[inline]
    pub fn device(self) -> Option<Device> {
        match self {
            Self::Host | Self::Pinned => None,
            Self::Device(device) | Self::Managed(device) => Some(device),
        }
    }

    #[inline]
    pub(crate) fn to_dlpack(self) -> DLDevice {
        let device_type = match self {
            Self::Host => DLDeviceType::CPU,
            Self::Pinned => DLDeviceType::CUDAHOST,
            Self::Device(_) => DLDeviceType::CUDA,
            Self::Managed(_) => DLDeviceType::CUDAMANAGED,
        };
        DLDevice { device_type, device_id: self.device().map_or(0, |it| it.ordinal() as i32) }
    }

    pub(crate) fn of(allocation: &Allocation) -> Self {
        match allocation.kind() {
            MemoryKind::Pinned => Self::Pinned,
            MemoryKind::Managed => Self::Managed(allocation.device()),
            _ => Self::Device(allocation.device()),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("the host"),
            Self::Pinned => f.write_str("the host, pinned"),
            Self::Device(device) => write!(f, "{device}"),
            Self::Managed(device) => write!(f, "{device}, managed"),
        }
    }
}

pub(crate) struct Memory {
    pub addresses: Range<usize>,
    pub location: Location,
    pub owner: Owner,
    /// Whether another library or process may write it at any time.
    pub is_shared: AtomicBool,
    pub is_copied: bool,
}

pub(crate) enum Owner {
    Allocation(Allocation),
    Host {
        _elements: Box<dyn Any + Send + Sync>,
    },
    #[cfg(feature = "shm")]
    Region(gpu_shm::RegionView),
    Foreign(Foreign),
}

impl Memory {
    /// Memory that no other library or process has.
    #[inline]
    pub(crate) fn new(addresses: Range<usize>, location: Location, owner: Owner) -> Self {
        Self { addresses, location, owner, is_shared: false.into(), is_copied: false }
    }

    pub(crate) fn of_allocation(allocation: Allocation) -> Self {
        let start = allocation.ptr().address() as usize;
        let addresses = start..start + allocation.size_in_bytes();
        let location = Location::of(&allocation);
        // A replay could write under an ndarray view.
        let is_shared = (location == Location::Pinned && allocation.tracker().is_in_graph()).into();
        Self { is_shared, ..Self::new(addresses, location, Owner::Allocation(allocation)) }
    }

    pub(crate) fn of_vec<T: Send + Sync + 'static>(mut elements: Vec<T>) -> Self {
        let start = elements.as_mut_ptr() as usize;
        let addresses = start..start + elements.len() * size_of::<T>();
        Self::new(addresses, Location::Host, Owner::Host { _elements: Box::new(elements) })
    }

    /// The allocation that orders the device work on it. With `None`, we have queued no such work.
    #[inline]
    pub(crate) fn allocation(&self) -> Option<&Allocation> {
        match &self.owner {
            Owner::Allocation(allocation) => Some(allocation),
            Owner::Host { .. } => None,
            #[cfg(feature = "shm")]
            Owner::Region(region) => region.allocation(),
            Owner::Foreign(foreign) => foreign.allocation(),
        }
    }

    /// The allocation that orders the work which `user` is about to queue, or `None` if no device
    /// can reach the memory.
    pub(crate) fn allocation_for(&self, user: Device) -> Result<Option<&Allocation>> {
        match &self.owner {
            Owner::Foreign(foreign) if self.location != Location::Host => {
                foreign.track(self.addresses.clone(), self.location, user).map(Some)
            }
            _ => Ok(self.allocation()),
        }
    }
}
