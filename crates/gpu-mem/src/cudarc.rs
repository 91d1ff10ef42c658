//! Buffers in [cudarc](https://docs.rs/cudarc)'s launch builder and libraries, with no copy
//! (feature `cudarc`). To use cudarc's slices in these crates' calls, see [`gpu_core::cudarc`].
//!
//! ```no_run
//! use cudarc::driver::{CudaContext, CudaFunction, LaunchConfig, PushKernelArg};
//! use gpu_mem::Buffer;
//! use gpu_mem::cudarc::Bridge;
//!
//! # fn f(negate: CudaFunction) -> Result<(), Box<dyn std::error::Error>> {
//! let theirs = CudaContext::new(0)?.new_stream()?;
//! let bridge = Bridge::new(&theirs)?;
//! let input = Buffer::filled(1024, 1.0f32, bridge.stream())?;
//! let mut output = Buffer::<f32>::zeroed(1024, bridge.stream())?;
//! // SAFETY: the kernel stays inside both buffers, and is launched on the bridge's stream.
//! unsafe {
//!     bridge.submit(|scope| {
//!         let (input, mut output) = (scope.read(&input)?, scope.write(&mut output)?);
//!         let config = LaunchConfig::for_num_elems(1024);
//!         let launched = theirs.launch_builder(&negate).arg(&input).arg(&mut output).launch(config);
//!         launched.map_err(gpu_mem::Error::other)
//!     })
//! }?;
//! # Ok(()) }
//! ```
//!
//! # In graphs
//!
//! cudarc's own streams cannot be captured, since other code could put memory into the graph that
//! nothing keeps alive. Give cudarc one of ours instead. The same code then runs directly and under
//! capture, and so does a `CudaBlas` that was made from that stream.
//!
//! Wrapping our stream for cudarc is unsafe, and adds a duty. If cudarc uses a `CudaSlice` or a
//! library's workspace under capture, the graph neither keeps that memory alive nor orders its
//! uses. Use our buffers there, through a [`Scope`], and keep the library's handle until the
//! graph's last launch is done.
//!
//! ```
//! use cudarc::driver::CudaContext;
//! use gpu_mem::cudarc::Bridge;
//! use gpu_mem::{Buffer, Error};
//!
//! # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
//! let stream = device.new_stream()?;
//! // SAFETY: `stream` outlives all that is made of the wrapper, and under capture the wrapper
//! // is used on no memory but a scope's.
//! let theirs = unsafe { CudaContext::new(0)?.wrap_borrowed_stream(stream.as_raw().cast()) };
//! let bridge = Bridge::new(&theirs)?;
//! let copy = |input: &Buffer<f32>| {
//!     let mut output = Buffer::zeroed(input.len(), &stream)?;
//!     // SAFETY: the work is on the bridge's stream, and uses no memory but the scope's.
//!     unsafe {
//!         bridge.submit(|scope| {
//!             let (input, mut output) = (scope.read(input)?, scope.write(&mut output)?);
//!             theirs.memcpy_dtod(&input, &mut output).map_err(Error::other)
//!         })
//!     }?;
//!     Ok(output)
//! };
//! let mut input = Buffer::filled(4, 1.0, &stream)?;
//! assert_eq!(copy(&input)?.to_host(&stream)?, [1.0; 4]);
//!
//! let (graph, output) = stream.capture(|| copy(&input))?;
//! input.fill(2.0, &stream)?;
//! graph.launch(&stream)?;
//! assert_eq!(output.to_host(&stream)?, [2.0; 4]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::marker::PhantomData;
use std::sync::Arc;

use ::cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};
use gpu_core::internal::order::{Access, SubmissionExt};
use gpu_core::internal::support::report;
use gpu_core::{DeviceCopy, Result, Stream, Submission};

use crate::buffer::room_of;
use crate::{Slice, SliceMut, UninitBuffer};

/// A cudarc stream paired with the same stream as a [`Stream`], so that cudarc can use our buffers
/// on it.
///
/// The [module](self) has examples.
#[derive(Clone, Debug)]
pub struct Bridge {
    ours: Stream,
    theirs: Arc<CudaStream>,
}

/// The argument of [`Bridge::submit`]'s closure, which turns buffers into views that cudarc
/// accepts.
#[derive(Debug)]
pub struct Scope<'scope, 'a> {
    bridge: &'scope Bridge,
    submission: &'scope mut Submission<'a>,
}

/// A slice that cudarc's calls may read, from [`Scope::read`]. It cannot leave its scope.
#[derive(Debug)]
pub struct View<'scope, T> {
    address: u64,
    len: usize,
    bridge: &'scope Bridge,
    _elements: PhantomData<T>,
}

/// A slice that cudarc's calls may write, from [`Scope::write`]. It cannot leave its scope.
#[derive(Debug)]
pub struct ViewMut<'scope, T>(View<'scope, T>);

impl Bridge {
    /// Makes a bridge to a cudarc stream.
    ///
    /// Keep it rather than make one for each call, since the pool caches free memory for each
    /// stream.
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        Ok(Self { ours: gpu_core::cudarc::borrow_stream(stream)?, theirs: stream.clone() })
    }

    /// The same stream as a [`Stream`], for calls of these crates.
    pub fn stream(&self) -> &Stream {
        &self.ours
    }

    /// Runs `queue`, in which cudarc queues work on our buffers, and orders that work with their
    /// other uses.
    ///
    /// If a cudarc call is given a view and another stream of the device, the host blocks before
    /// and after it.
    ///
    /// # Safety
    /// Launches, copies between devices, and work on a per-thread default stream must be queued on
    /// this bridge's stream, because cudarc does not tell the views where those run. cudarc does
    /// not wait for a copy to or from pinned host memory, so that memory must stay alive and
    /// untouched until the copy is done.
    ///
    /// Under [capture](self#in-graphs), the graph holds only what the scope lends. Whatever else
    /// the work uses, such as a cuBLAS handle, a cudarc module or a `CudaSlice`, must outlive the
    /// graph's launches, and ordering those with its other uses is up to you.
    ///
    /// # Errors
    /// As for [`Stream::submit`].
    pub unsafe fn submit<'a, R>(
        &'a self,
        queue: impl FnOnce(&mut Scope<'_, 'a>) -> Result<R>,
    ) -> Result<R> {
        self.ours.submit(|submission| queue(&mut Scope { bridge: self, submission }))
    }
}

impl<'scope, 'a> Scope<'scope, 'a> {
    /// Lends a buffer or slice to cudarc for reading.
    ///
    /// `T` must be `Pod`, because cudarc's downloads do not check that elements are valid.
    pub fn read<T: DeviceCopy + bytemuck::Pod>(
        &mut self,
        from: impl Into<Slice<'a, T>>,
    ) -> Result<View<'scope, T>> {
        self.lend(from.into(), Access::Read)
    }

    /// Lends a buffer or slice to cudarc for writing.
    pub fn write<T: DeviceCopy + bytemuck::Pod>(
        &mut self,
        to: impl Into<SliceMut<'a, T>>,
    ) -> Result<ViewMut<'scope, T>> {
        self.lend(to.into().shared, Access::Write).map(ViewMut)
    }

    /// Lends an uninitialised buffer for cudarc to fill, such as the result of a GEMM whose `beta`
    /// is 0.
    ///
    /// Once work that writes all of it is queued, call [`assume_init`](UninitBuffer::assume_init).
    /// Until then its elements are whatever bits the memory held before.
    pub fn write_uninit<T: DeviceCopy + bytemuck::Pod>(
        &mut self,
        room: &'a mut UninitBuffer<T>,
    ) -> Result<ViewMut<'scope, T>> {
        // SAFETY: the slice is only declared. cudarc reaches the bytes through the driver alone,
        // and any bits are a `T`.
        self.write(unsafe { room_of(room) })
    }

    fn lend<T: DeviceCopy>(
        &mut self,
        slice: Slice<'a, T>,
        access: Access,
    ) -> Result<View<'scope, T>> {
        self.submission.check_reach(&slice)?;
        let address = slice.declare(self.submission, access)?.address();
        Ok(View { address, len: slice.len(), bridge: self.bridge, _elements: PhantomData })
    }
}

impl<T> View<'_, T> {
    fn used_on<'a>(&self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        let theirs = &self.bridge.theirs;
        if stream.cu_stream() == theirs.cu_stream() && stream.context() == theirs.context() {
            return (self.address, SyncOnDrop::Sync(None));
        }
        // The scope orders only its own stream, so the host has to, before and after.
        report("lending a buffer to another stream", self.bridge.ours.synchronize());
        (self.address, SyncOnDrop::sync_stream(stream))
    }
}

macro_rules! readable {
    ($($name:ident => |$this:ident| $view:expr;)*) => {$(
        impl<T> DeviceSlice<T> for $name<'_, T> {
            fn len(&self) -> usize {
                let $this = self;
                $view.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                let $this = self;
                &$view.bridge.theirs
            }
        }

        impl<T> DevicePtr<T> for $name<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                let $this = self;
                $view.used_on(stream)
            }
        }

        // SAFETY: the argument is a device address that outlives the builder.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b $name<'_, T>> for LaunchArgs<'a> {
            fn arg(&mut self, $this: &'b $name<'_, T>) -> &mut Self {
                self.arg(&$view.address)
            }
        }
    )*};
}

readable! {
    View => |view| view;
    ViewMut => |view| view.0;
}

impl<T> DevicePtrMut<T> for ViewMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.0.used_on(stream)
    }
}

// SAFETY: the argument is a device address that outlives the builder.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut ViewMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b mut ViewMut<'_, T>) -> &mut Self {
        self.arg(&view.0.address)
    }
}
