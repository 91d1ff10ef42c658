//! A module's `__device__` and `__constant__` variables.

use std::marker::PhantomData;

use super::module::symbol_name;
use crate::driver::api;
use crate::guard::RelaxedCapture;
use crate::host_copy::{download, into_checked_vec, upload};
use crate::order::Access;
use crate::{
    Device, DeviceCopy, DeviceMemory, DeviceMemoryMut, DevicePtr, Module, Result, Stream,
    Submission, fail,
};

/// A `__device__` or `__constant__` variable of a [`Module`], seen as an array of `T`.
///
/// Any kernel of the module may use it, so each access is ordered with all of their launches.
///
/// ```
/// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// # if gpu_jit::Toolkit::find().is_err() { return Ok(()) }
/// # let cache = gpu_jit::Cache::builder().memory_only(true).open()?;
/// # let compile = |source: &str| cache.compile(&gpu_jit::Program::new(source), device.arch());
/// let cubin = compile("__device__ int limits[2] = {1, 2};")?;
/// let module = gpu_core::Module::load(&device, cubin.image())?;
/// let mut limits = module.global::<i32>("limits")?;
/// assert_eq!(limits.to_host(&stream)?, [1, 2]);
/// limits.copy_from_host(&[3, 4], &stream)?;
/// assert_eq!(limits.to_host(&stream)?, [3, 4]);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Global<T> {
    module: Module,
    ptr: DevicePtr,
    len: usize,
    _element: PhantomData<T>,
}

impl Module {
    /// Looks up the `__device__` or `__constant__` variable with this symbol name.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if the module has none; `InvalidInput` if its size
    /// is not a multiple of `T`'s.
    pub fn global<T: DeviceCopy>(&self, name: &str) -> Result<Global<T>> {
        let symbol = symbol_name(name)?;
        let _relaxed = RelaxedCapture::enter(&self.device())?;
        let (mut address, mut bytes) = (0, 0);
        // SAFETY: the module is loaded, the name ends in NUL, and the pointers are to locals.
        unsafe { api::cuModuleGetGlobal(&mut address, &mut bytes, self.handle(), symbol.as_ptr()) }
            .map_err(|failure| failure.context(format!("looking for the global {name:?}")))?;
        let size = size_of::<T>();
        if bytes.checked_rem(size) != Some(0) {
            fail!(InvalidInput, "the global {name:?} has {bytes} bytes, and an element {size}");
        }
        let (module, ptr) = (self.clone(), DevicePtr::new(address));
        Ok(Global { module, ptr, len: bytes / size, _element: PhantomData })
    }
}

impl<T: DeviceCopy> Global<T> {
    /// How many elements it has: 1 for a scalar.
    #[allow(clippy::len_without_is_empty, reason = "C++ has no empty variables")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Sets all of its elements. Blocks until the copy is done.
    ///
    /// # Errors
    /// `InvalidInput` unless there are [`len`](Self::len) values; `Capturing` during a capture.
    pub fn copy_from_host(&mut self, values: &[T], stream: &Stream) -> Result<()> {
        if values.len() != self.len {
            fail!(InvalidInput, "the global has {} elements, not {}", self.len, values.len());
        }
        // SAFETY: `values` is borrowed until the copy is done, and has the global's size.
        unsafe {
            upload(bytemuck::cast_slice::<T, u8>(values), stream, |it| self.declare_write(it))
        }
    }

    /// Reads all of its elements. Blocks until the copy is done.
    ///
    /// # Errors
    /// `InvalidData` if an element's bits are not a valid `T`; `Capturing` during a capture.
    pub fn to_host(&self, stream: &Stream) -> Result<Vec<T>> {
        let mut bits: Vec<T::Bits> = vec![bytemuck::Zeroable::zeroed(); self.len];
        let bytes =
            std::ptr::slice_from_raw_parts_mut(bits.as_mut_ptr().cast(), self.span_in_bytes());
        // SAFETY: the vector has the global's size, and any bytes are valid `Bits`.
        unsafe { download(bytes, stream, |submission| self.declare_read(submission)) }?;
        into_checked_vec(bits)
    }
}

// SAFETY: the module stays loaded until all work declared on it is done.
unsafe impl<T: DeviceCopy> DeviceMemory for Global<T> {
    fn resident_on(&self) -> Option<Device> {
        Some(self.module.device())
    }

    fn span_in_bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    #[inline]
    fn needs_current_device(&self) -> bool {
        false
    }

    fn declare_read<'a>(&'a self, submission: &mut Submission<'a>) -> Result<DevicePtr> {
        // Launches are declared as reads of the module, so only a write is ordered with them.
        self.module.declare(submission, Access::Write)?;
        Ok(self.ptr)
    }
}

// SAFETY: the module stays loaded, and `declare_read` orders the work as a write already.
unsafe impl<T: DeviceCopy> DeviceMemoryMut for Global<T> {
    fn declare_write<'a>(&'a mut self, submission: &mut Submission<'a>) -> Result<DevicePtr> {
        self.declare_read(submission)
    }
}
