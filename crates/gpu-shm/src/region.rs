//! Device memory shared through a CUDA IPC handle.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use gpu_core::internal::types::IpcHandle;
use gpu_core::internal::{RelaxedCapture, api, report};
use gpu_core::{Device, DeviceCopy, DevicePtr, Result, fail};
use gpu_mem::resource::Plain;
use gpu_mem::{Allocation, MemoryKind, PendingWork, Resource, Slice, SliceMut, align_size_to};

/// Smaller allocations share a block, which a handle would expose whole.
const BLOCK: usize = 2 << 20;

/// The 64 bytes by which another process opens a [`Region`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle([u8; 64]);

impl Handle {
    /// As Triton's HTTP protocol takes it.
    pub fn to_base64(&self) -> String {
        BASE64_STANDARD.encode(self.0)
    }

    /// The reverse of [`to_base64`](Self::to_base64).
    pub fn from_base64(text: &str) -> Result<Self> {
        match BASE64_STANDARD.decode(text.trim()).map(<[u8; 64]>::try_from) {
            Ok(Ok(bytes)) => Ok(Self(bytes)),
            _ => fail!(InvalidData, "a CUDA IPC handle is 64 bytes in base64, and this is not"),
        }
    }
}

/// Device memory that other processes can open. Clones share it.
#[derive(Clone, Debug)]
pub struct Region {
    name: String,
    size: usize,
    handle: Handle,
    memory: Arc<Allocation>,
}

impl Region {
    /// A new region of `size` zero bytes. Blocks until it is zeroed.
    pub fn create(device: &Device, name: &str, size: usize) -> Result<Self> {
        let stream = device.new_stream()?;
        let padded = align_size_to(size.max(1), BLOCK)?;
        let memory = Plain::new().allocate(padded, &stream)?;
        // SAFETY: nothing else has the memory, and filling reads none of it.
        unsafe { SliceMut::from_allocation(&memory, 0, padded) }?.fill(0u8, &stream)?;
        stream.synchronize()?;
        let _relaxed = RelaxedCapture::enter(device)?;
        let mut handle = IpcHandle([0; 64]);
        // SAFETY: the memory is from `cuMemAlloc`, and the pointer is to a local.
        unsafe { api::cuIpcGetMemHandle(&mut handle, memory.ptr().address()) }?;
        Ok(Self { name: name.into(), size, handle: Handle(handle.0), memory: Arc::new(memory) })
    }

    /// Opens the first `size` bytes of another process's region.
    ///
    /// # Safety
    /// The owner keeps the region for as long as the result and the work on it last.
    pub unsafe fn open(device: &Device, handle: &Handle, size: usize) -> Result<Self> {
        const ENABLE_PEER_ACCESS: u32 = 1;
        let (device, stream) = (*device, device.new_stream()?);
        let _relaxed = RelaxedCapture::enter(&device)?;
        let (mut address, mut available) = (0, 0);
        // SAFETY: the pointer is to a local; the driver checks the handle.
        unsafe { api::cuIpcOpenMemHandle(&mut address, IpcHandle(handle.0), ENABLE_PEER_ACCESS) }?;
        let close = move |pending: PendingWork| {
            let closed = RelaxedCapture::enter(&device).and_then(|_relaxed| {
                pending.synchronize()?;
                // SAFETY: we opened it, and no work uses it any more.
                Ok(unsafe { api::cuIpcCloseMemHandle(address) }?)
            });
            report("closing a region", closed);
        };
        let ptr = DevicePtr::new(address);
        // SAFETY: the size is checked below before any use; the rest is the caller's promise.
        let memory =
            unsafe { Allocation::from_raw_parts(ptr, size, MemoryKind::Device, &stream, close) };
        // SAFETY: the pointers are to locals.
        unsafe { api::cuMemGetAddressRange(&mut 0, &mut available, address) }?;
        if size > available {
            fail!(OutOfBounds, "the region has {available} bytes, not {size}");
        }
        Ok(Self { name: String::new(), size, handle: *handle, memory: Arc::new(memory) })
    }

    /// The name that it was created with.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What another process opens it by.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// Its device.
    pub fn device(&self) -> Device {
        self.memory.device()
    }

    /// `len` elements from byte `offset` on.
    pub fn slice<T: DeviceCopy>(&self, offset: usize, len: usize) -> Result<Slice<'_, T>> {
        self.check::<T>(offset, len)?;
        // SAFETY: a region starts zeroed.
        unsafe { Slice::from_allocation(&self.memory, offset, len) }
    }

    /// `len` elements from byte `offset` on, for writing.
    pub fn slice_mut<T: DeviceCopy>(
        &mut self,
        offset: usize,
        len: usize,
    ) -> Result<SliceMut<'_, T>> {
        self.check::<T>(offset, len)?;
        // SAFETY: a region starts zeroed; the allocation orders the work of its other holders.
        unsafe { SliceMut::from_allocation(&self.memory, offset, len) }
    }

    fn check<T>(&self, offset: usize, len: usize) -> Result<()> {
        let bytes = len.saturating_mul(size_of::<T>());
        if offset.saturating_add(bytes) > self.size {
            fail!(OutOfBounds, "{bytes} bytes at offset {offset} pass the region's {}", self.size);
        }
        Ok(())
    }
}
