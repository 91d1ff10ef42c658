//! Device memory shared through a CUDA IPC handle.

use std::sync::{Arc, Mutex, Weak};

use gpu_core::internal::support::lock;
use gpu_core::{Device, Result, fail};

use crate::device_memory::{self, Outcome};
use crate::host_memory::check_size;
use crate::internal::RegionViewExt;
use crate::registry::{Listed, check_name};
use crate::view::{Backing, Memory};
use crate::{Handle, RegionDescriptor, RegionView};

/// Device memory that Triton, or any process, opens by a [`Handle`].
///
/// Dropping it, and its slots and tensors, blocks until the work on it is done and then frees it.
///
/// **Its owner must outlive every user.** Once the owner has freed it or died, a process that
/// opened it may read zeros with no error. [`FdRegion`](crate::FdRegion) has no such fault.
///
/// ```
/// use gpu_shm::{Region, RegionDescriptor};
///
/// # let Ok(device) = gpu_shm::gpu_core::Device::new(0) else { return Ok(()) };
/// let region = Region::create(&device, "results", 4096)?;
/// region.write(0, &[&[1u32, 2, 3]])?;
/// // Pass this text to the other process in any way.
/// let text = region.descriptor().to_string();
///
/// let descriptor: RegionDescriptor = text.parse()?;
/// // SAFETY: `region` outlives it.
/// let opened = unsafe { Region::open("results", &descriptor) }?;
/// assert_eq!(opened.read::<u32, _>(0, 3)?.to_vec(), [1, 2, 3]);
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Debug)]
pub struct Region {
    pub(crate) view: RegionView,
    listed: Listed,
    handle: Handle,
    device: Device,
    outcome: Outcome,
}

crate::derefs_to_view!(Region);

/// A region that this process has mapped. Opening it again reuses that mapping, since the driver
/// refuses a process its own handles, and work through two mappings would not be ordered.
struct Known {
    handle: Handle,
    backing: Weak<Backing>,
    /// The size that was asked for, if this process created it.
    size: Option<usize>,
}

static KNOWN: Mutex<Vec<Known>> = Mutex::new(Vec::new());

fn remember(known: &mut Vec<Known>, handle: Handle, backing: &Arc<Backing>, size: Option<usize>) {
    known.retain(|it| it.backing.strong_count() > 0);
    known.push(Known { handle, backing: Arc::downgrade(backing), size });
}

impl Region {
    /// Creates a region of `size` zero bytes. It takes a whole number of 2 MiB blocks, so that its
    /// handle exposes nothing else. Blocks until it is zeroed.
    ///
    /// # Errors
    /// `InvalidInput` unless the name is 1 to 255 of `A-Za-z0-9_-.~:`; `OutOfMemory`.
    #[doc(alias = "create_shared_memory_region")]
    pub fn create(device: &Device, name: &str, size: usize) -> Result<Self> {
        check_name(name)?;
        check_size(size)?;
        let outcome = Outcome::default();
        let (allocation, handle) = device_memory::create_with_handle(device, size, &outcome)
            .map_err(|error| {
                error.context(format!("creating the region {name:?} of {size} bytes"))
            })?;
        let backing = Backing::new(Memory::Device(allocation), false);
        remember(&mut lock(&KNOWN), handle, &backing, Some(size));
        let view = RegionView::new(backing, 0..size);
        Ok(Self { listed: Listed::new(name, &view), view, handle, device: *device, outcome })
    }

    /// Opens the first `size` bytes of the region with this handle, which is on `device`, under a
    /// name of the caller's choice. It may be open already, or be this process's own.
    ///
    /// # Safety
    /// The owner keeps the region for as long as the result and the work on it last.
    /// The bytes that are opened are initialised.
    ///
    /// # Errors
    /// `OutOfBounds` if the region is smaller; `Driver` if the handle opens nothing.
    pub unsafe fn open_handle(
        device: &Device,
        name: &str,
        handle: &Handle,
        size: usize,
    ) -> Result<Self> {
        // SAFETY: the caller guarantees what `open` needs: the owner keeps the initialised bytes.
        unsafe {
            Self::open(
                name,
                &RegionDescriptor { handle: *handle, device: device.uuid(), offset: 0, size },
            )
        }
    }

    /// Opens what a descriptor describes, whichever ordinal its device has here.
    ///
    /// # Safety
    /// As for [`open_handle`](Self::open_handle).
    ///
    /// # Errors
    /// `NoDevice`, naming the UUID, if this process does not see that device.
    pub unsafe fn open(name: &str, descriptor: &RegionDescriptor) -> Result<Self> {
        check_name(name)?;
        let RegionDescriptor { handle, offset, size, .. } = *descriptor;
        let (device, outcome) = (Device::from_uuid(descriptor.device)?, Outcome::default());
        let mut known = lock(&KNOWN);
        let found = known
            .iter()
            .filter(|it| it.handle == handle)
            .find_map(|it| Some((it.backing.upgrade()?, it.size)));
        let (backing, limit) = match found {
            Some(found) => found,
            None => {
                // SAFETY: the caller guarantees that the owner keeps the region.
                let allocation = unsafe { device_memory::open_handle(&device, &handle, &outcome) }?;
                let backing = Backing::new(Memory::Device(allocation), false);
                remember(&mut known, handle, &backing, None);
                (backing, None)
            }
        };
        drop(known);
        let available = match &backing.memory {
            Memory::Device(allocation) if allocation.device() == device => {
                allocation.size_in_bytes()
            }
            _ => fail!(WrongDevice, "this process has the region on another device than {device}"),
        };
        let mut view = RegionView::new(backing, 0..limit.unwrap_or(available));
        view.range = view.locate(offset, size)?..offset + size;
        Ok(Self { listed: Listed::new(name, &view), view, handle, device, outcome })
    }

    /// The name that this process gave the region.
    pub fn name(&self) -> &str {
        &self.listed.name
    }

    /// The device that holds the region.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The CUDA IPC handle with which Triton opens the region.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// The descriptor that another process passes to [`open`](Self::open).
    pub fn descriptor(&self) -> RegionDescriptor {
        let (offset, size) = (self.view.range.start, self.size_in_bytes());
        RegionDescriptor { handle: self.handle, device: self.device.uuid(), offset, size }
    }

    /// A descriptor of only `size` bytes at `offset` of `view`, which is this region or one of its
    /// slots. That is no protection, since the handle in it opens the whole region.
    ///
    /// # Errors
    /// `InvalidInput` for another region's view; `OutOfBounds` past the view's end.
    pub fn descriptor_of(
        &self,
        view: &RegionView,
        offset: usize,
        size: usize,
    ) -> Result<RegionDescriptor> {
        self.view.check_contains(view)?;
        Ok(RegionDescriptor { offset: view.locate(offset, size)?, size, ..self.descriptor() })
    }

    /// Frees the region, or closes another process's, and returns errors that a drop would only log.
    /// Blocks until the work on it is done.
    ///
    /// # Errors
    /// `Busy` if a slot, tensor, graph or other `Region` still has the memory, which then goes
    /// with the last of those.
    #[doc(alias = "destroy_shared_memory_region")]
    pub fn destroy(self) -> Result<()> {
        let Self { view, listed, outcome, .. } = self;
        // A region that reused an earlier mapping is not told how freeing that went.
        let is_reported = Arc::strong_count(&outcome) > 1;
        let was_last = Arc::into_inner(view.backing).is_some();
        match lock(&outcome).0.take() {
            Some(outcome) => outcome,
            None if was_last && !is_reported => Ok(()),
            None => fail!(Busy, "the region {:?} is still in use in this process", listed.name),
        }
    }

    pub(crate) fn device_ordinal(&self) -> usize {
        self.device.ordinal()
    }
}

impl RegionView {
    pub(crate) fn check_contains(&self, part: &RegionView) -> Result<()> {
        let is_inside = self.range.start <= part.range.start && part.range.end <= self.range.end;
        if !(Arc::ptr_eq(&self.backing, &part.backing) && is_inside) {
            fail!(InvalidInput, "{part:?} is not part of this region");
        }
        Ok(())
    }
}
