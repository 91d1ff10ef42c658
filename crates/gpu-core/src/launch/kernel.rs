//! Launching one `__global__` function.

use std::ffi::c_void;
use std::fmt;
use std::ptr::null_mut;
use std::sync::Arc;

use super::args::sealed::Packed;
use super::module::symbol_name;
use crate::driver::api;
use crate::driver::types::{
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
    CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, CU_FUNC_ATTRIBUTE_NUM_REGS,
    CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, CUDA_ERROR_INVALID_VALUE, CUfunction_attribute, Handle,
};
use crate::guard::{RelaxedCapture, or_with_context};
use crate::idle::retry_with_idle_memory;
use crate::order::{Access, submit_lightly};
use crate::{
    Attribute, Device, DeviceGuard, Grid, KernelArgs, Module, Result, Stream, Submission, fail,
};

/// Shared memory and cluster sizes up to these need no opting in.
const PORTABLE_SHARED_BYTES: usize = 48 << 10;
const PORTABLE_CLUSTER_SIZE: u32 = 8;

/// A `__global__` function of a [`Module`], ready to launch. Clones share it.
///
/// Get one from [`Module::kernel`], or from gpu-jit's `Loaded::kernel`. It keeps its module loaded.
///
/// ```
/// use gpu_core::{ErrorKind, Grid, Module};
///
/// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// # let ptx = ".version 7.0\n.target sm_50\n.address_size 64\n\
/// #     .visible .entry scale(.param .u64 x, .param .f32 factor, .param .u32 len) { ret; }";
/// // extern "C" __global__ void scale(float* x, float factor, unsigned len)
/// let scale = Module::load(&device, ptx)?.kernel("scale")?;
/// let mut x = gpu_mem::Buffer::filled(1000, 1.0f32, &stream)?;
/// // SAFETY: the arguments have the parameters' types, and the kernel stays below `len`.
/// unsafe { scale.launch(&stream, Grid::covering(1000), (&mut x, 2.0f32, 1000u32)) }?;
///
/// # if scale.parameter_sizes().is_none() { return Ok(()) }
/// // SAFETY: an `f64` has the wrong size, so nothing is launched.
/// let wrong = unsafe { scale.launch(&stream, Grid::covering(1000), (&mut x, 2.0f64, 1000u32)) };
/// assert_eq!(wrong.unwrap_err().kind(), ErrorKind::InvalidInput);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel(Arc<Inner>);

struct Inner {
    module: Module,
    handle: Handle,
    name: String,
    parameter_sizes: Option<Vec<usize>>,
    static_shared_bytes: usize,
}

impl Module {
    /// Looks up the kernel with this symbol name, which is mangled unless the kernel is `extern
    /// "C"`.
    ///
    /// The driver may load the kernel's code only now, and for that may wait until the device is
    /// idle.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if the module has none.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let symbol = symbol_name(name)?;
        let _relaxed = RelaxedCapture::enter(&self.device())?;
        let mut handle = Handle::NULL;
        // SAFETY: the module is loaded, the name ends in NUL, and the pointer is to a local.
        unsafe { api::cuModuleGetFunction(&mut handle, self.handle(), symbol.as_ptr()) }
            .map_err(|failure| failure.context(format!("looking for the kernel {name:?}")))?;
        Ok(Kernel(Arc::new(Inner {
            module: self.clone(),
            handle,
            name: name.to_owned(),
            parameter_sizes: parameter_sizes(handle)?,
            static_shared_bytes: attribute(handle, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)? as usize,
        })))
    }
}

fn parameter_sizes(function: Handle) -> Result<Option<Vec<usize>>> {
    let mut sizes = Vec::new();
    loop {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: the function's module is loaded, and the pointers are to locals.
        match unsafe { api::cuFuncGetParamInfo(function, sizes.len(), &mut offset, &mut size) } {
            Ok(()) => sizes.push(size),
            Err(failure) if failure.is(CUDA_ERROR_INVALID_VALUE) => return Ok(Some(sizes)),
            Err(failure) if failure.is_missing() => return Ok(None),
            Err(failure) => return Err(failure.into()),
        }
    }
}

fn attribute(function: Handle, attribute: CUfunction_attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the function's module is loaded, and the pointer is to a local.
    unsafe { api::cuFuncGetAttribute(&mut value, attribute, function) }?;
    Ok(value.unsigned_abs())
}

impl Kernel {
    /// Queues the kernel on `stream`, after all conflicting work on its arguments.
    ///
    /// Pass memory that the kernel only reads as `&memory`, and memory that it writes as `&mut
    /// memory`. [`KernelArgs`] lists all that can be passed. This does not block, unless the device
    /// is so full that pools must give back memory.
    ///
    /// ```no_run
    /// use gpu_core::{Device, Grid};
    /// use gpu_jit::{Cache, Program};
    /// use gpu_mem::Buffer;
    ///
    /// let source = r#"extern "C" __global__ void twice(float* out, const float* in, unsigned len) {
    ///     unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    ///     if (i < len) out[i] = 2 * in[i];
    /// }"#;
    /// let device = Device::new(0)?;
    /// let artifact = Cache::open_default()?.compile(&Program::new(source), device.arch())?;
    /// let twice = artifact.load(&device)?.kernel("twice")?;
    ///
    /// let stream = device.new_stream()?;
    /// let input = Buffer::filled(1000, 1.5f32, &stream)?;
    /// let mut output = Buffer::<f32>::zeroed(1000, &stream)?;
    /// // SAFETY: the types are the parameters', and both buffers have `len` elements.
    /// unsafe { twice.launch(&stream, Grid::covering(1000), (&mut output, &input, 1000u32)) }?;
    /// assert_eq!(output.to_host(&stream)?, [3.0; 1000]);
    /// # Ok::<(), gpu_core::Error>(())
    /// ```
    ///
    /// # Safety
    /// The arguments have the parameters' types. The kernel stays inside its memory, writes only
    /// through `&mut` arguments, reads nothing uninitialised, and has no data race. Under
    /// [capture](Stream::capture), all this holds for every launch of the graph.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the grid or its shared memory is too
    /// large, or if the arguments differ from the parameters in number or size. Only drivers from
    /// CUDA 12.4 on can tell the latter. `WrongDevice` if the stream is of another device, or
    /// cannot reach an argument.
    pub unsafe fn launch<'a>(
        &'a self,
        stream: &'a Stream,
        grid: Grid,
        args: impl KernelArgs<'a>,
    ) -> Result<()> {
        let launched = submit_lightly(stream, |submission| {
            if stream.device() != self.device() {
                fail!(
                    WrongDevice,
                    "it is on {} and the stream on {}",
                    self.device(),
                    stream.device()
                );
            }
            let mut packed = Packed::default();
            args.append(&mut packed, submission)?;
            // SAFETY: `append` has declared the memory, and the caller ensures that the arguments
            // fit the kernel and that it stays inside them.
            unsafe { self.queue(submission, &grid, &mut packed) }
        });
        launched.map_err(|error| error.context(format!("launching {}", self.name())))
    }

    /// The part of a launch that does not depend on the arguments' types.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch), with the arguments that are `packed` and declared.
    unsafe fn queue<'a>(
        &'a self,
        submission: &mut Submission<'a>,
        grid: &Grid,
        packed: &mut Packed,
    ) -> Result<()> {
        if self.parameter_sizes().is_some_and(|wanted| !packed.has_sizes(wanted)) {
            return self.refuse_sizes(packed);
        }
        if grid.is_empty() {
            return Ok(());
        }
        self.opt_in(grid.shared_bytes, grid.cluster_size())?;
        self.0.module.declare(submission, Access::Read)?;
        submission.follow_slice_streams()?;
        let (stream, device) = (submission.stream(), self.device());
        grid.with_config(stream.handle(), |config| {
            packed.with_pointers(|parameters| {
                // SAFETY: the module and the memory are declared, so they outlive the work. The
                // caller ensures that the arguments fit the kernel.
                let launch = || unsafe {
                    api::cuLaunchKernelEx(config, self.0.handle, parameters, null_mut())
                };
                retry_with_idle_memory(&device, Some(stream), 0, || {
                    or_with_context(&device, launch)
                        .map_err(|error| error.context(format!("{grid:?}")))
                })
            })
        })
    }

    #[cold]
    fn refuse_sizes(&self, packed: &Packed) -> Result<()> {
        let (wanted, given) =
            (self.parameter_sizes().unwrap_or_default(), Vec::from_iter(packed.sizes()));
        match wanted.iter().zip(&given).position(|(wanted, given)| wanted != given) {
            Some(index) if wanted.len() == given.len() => fail!(
                InvalidInput,
                "parameter {index} (from 0) has {} bytes, and its argument {}",
                wanted[index],
                given[index]
            ),
            _ => fail!(InvalidInput, "it takes {} arguments, not {}", wanted.len(), given.len()),
        }
    }

    /// Raises the driver's limits where needed.
    #[inline]
    fn opt_in(&self, shared_bytes: usize, cluster_size: u32) -> Result<()> {
        let is_large =
            shared_bytes.saturating_add(self.0.static_shared_bytes) > PORTABLE_SHARED_BYTES;
        if !is_large && cluster_size <= PORTABLE_CLUSTER_SIZE {
            return Ok(());
        }
        self.raise_limits(is_large.then_some(shared_bytes), cluster_size)
    }

    #[inline(never)]
    fn raise_limits(&self, shared_bytes: Option<usize>, cluster_size: u32) -> Result<()> {
        let _current = DeviceGuard::unless_current(&self.device())?;
        if let Some(shared_bytes) = shared_bytes {
            let limit = self.max_dynamic_shared_memory()?;
            if shared_bytes > limit {
                fail!(
                    InvalidInput,
                    "{shared_bytes} bytes of shared memory pass the limit, {limit}"
                );
            }
            // Always to the limit, so that threads with different needs cannot undo each other.
            // SAFETY: the module is loaded.
            unsafe {
                api::cuFuncSetAttribute(
                    self.0.handle,
                    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    limit as i32,
                )
            }?;
        }
        if cluster_size > PORTABLE_CLUSTER_SIZE {
            // SAFETY: the module is loaded.
            unsafe {
                api::cuFuncSetAttribute(
                    self.0.handle,
                    CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                    1,
                )
            }?;
        }
        Ok(())
    }

    /// Its symbol name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The device that it is loaded on.
    #[inline]
    pub fn device(&self) -> Device {
        self.0.module.device()
    }

    /// The `CUfunction`, valid while this kernel lives. A launch of your own through it does not
    /// keep the module loaded.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.handle.0
    }

    /// The size of each parameter in bytes, or `None` with a driver older than CUDA 12.4.
    pub fn parameter_sizes(&self) -> Option<&[usize]> {
        self.0.parameter_sizes.as_deref()
    }

    /// The number of registers that each of its threads uses.
    pub fn registers(&self) -> Result<u32> {
        let _current = DeviceGuard::new(&self.device())?;
        attribute(self.0.handle, CU_FUNC_ATTRIBUTE_NUM_REGS)
    }

    /// The most threads that one of its blocks can have.
    pub fn max_threads_per_block(&self) -> Result<u32> {
        let _current = DeviceGuard::new(&self.device())?;
        attribute(self.0.handle, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
    }

    /// The most bytes that [`Grid::shared_memory`] can give it.
    pub fn max_dynamic_shared_memory(&self) -> Result<usize> {
        let per_block = self.device().attribute(Attribute::MaxSharedMemoryPerBlockOptIn)? as usize;
        Ok(per_block.saturating_sub(self.0.static_shared_bytes))
    }

    /// How many blocks one multiprocessor can run at once, if each has `threads` threads and
    /// `shared_bytes` of dynamic shared memory.
    #[doc(alias = "occupancy")]
    pub fn max_active_blocks(&self, threads: u32, shared_bytes: usize) -> Result<u32> {
        let threads = i32::try_from(threads).unwrap_or(i32::MAX);
        self.occupancy(shared_bytes, 1, |blocks, function| {
            // SAFETY: the module is loaded, and the pointer is a reference.
            Ok(unsafe {
                api::cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    blocks,
                    function,
                    threads,
                    shared_bytes,
                )
            }?)
        })
    }

    /// The number of threads per block that gives the highest occupancy, with `shared_bytes` of
    /// dynamic shared memory for each block.
    pub fn best_block_size(&self, shared_bytes: usize) -> Result<u32> {
        self.occupancy(shared_bytes, 1, |threads, function| {
            let no_callback = None;
            // SAFETY: the module is loaded, and the pointers are references.
            Ok(unsafe {
                api::cuOccupancyMaxPotentialBlockSize(
                    &mut 0,
                    threads,
                    function,
                    no_callback,
                    shared_bytes,
                    0,
                )
            }?)
        })
    }

    /// How many clusters of `grid` the device runs at once.
    pub fn max_active_clusters(&self, grid: Grid) -> Result<u32> {
        self.occupancy(grid.shared_bytes, grid.cluster_size(), |clusters, function| {
            grid.with_config(Handle::NULL, |config| {
                // SAFETY: the module is loaded, and the pointers are references.
                Ok(unsafe { api::cuOccupancyMaxActiveClusters(clusters, function, config) }?)
            })
        })
    }

    fn occupancy(
        &self,
        shared_bytes: usize,
        cluster_size: u32,
        query: impl FnOnce(&mut i32, Handle) -> Result<()>,
    ) -> Result<u32> {
        let _current = DeviceGuard::new(&self.device())?;
        self.opt_in(shared_bytes, cluster_size)?;
        let mut answer = 0;
        query(&mut answer, self.0.handle)?;
        Ok(answer.unsigned_abs())
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.name()).field(&self.device()).finish()
    }
}
