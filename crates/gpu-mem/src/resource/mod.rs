//! Where memory comes from: resources that allocate it, and adaptors that wrap any resource.
//!
//! | Here | In RMM |
//! |---|---|
//! | [`Pool`](crate::Pool) | `pool`, `arena`, `binning` and `fixed_size` resources |
//! | [`Plain`], [`Async`], [`Managed`], [`Pinned`] | `cuda`, `cuda_async`, `managed`, `pinned_host` |
//! | [`Tracking`], [`Statistics`], [`Limiting`], [`Aligned`], [`Logging`] | the adaptors of those names |
//! | [`Retrying`] | `failure_callback_resource_adaptor` |
//!
//! The resource that an adaptor wraps is its *upstream*. All of these types are handles: a clone
//! shares the original's state, so keep one to read its figures.
//!
//! ```
//! use gpu_mem::resource::{Limiting, Statistics};
//! use gpu_mem::{Buffer, Pool};
//!
//! # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
//! # let stream = device.new_stream()?;
//! let counted = Statistics::new(Limiting::new(Pool::new(&device)?, 1 << 30));
//! let _scope = gpu_mem::override_resource(&device, counted.clone())?;
//! let buffer = Buffer::<f32>::zeroed(1000, &stream)?;
//! assert_eq!(counted.bytes().current, 4000);
//! # Ok::<(), gpu_mem::Error>(())
//! ```

mod aligned;
mod driver_pool;
mod limiting;
mod logging;
mod retrying;
mod sources;
mod statistics;
mod tracking;

use std::sync::Arc;

pub use aligned::Aligned;
pub use driver_pool::Async;
use gpu_core::{Result, Stream};
pub use limiting::Limiting;
pub use logging::Logging;
pub use retrying::{FailedRequest, Retrying};
pub use sources::{Managed, Pinned, Plain};
pub use statistics::{Counter, Statistics};
pub use tracking::{Outstanding, Tracking};

use crate::{Allocation, MemoryKind};

/// An allocator of stream-ordered memory, like RMM's `device_memory_resource`.
///
/// There is no `deallocate`: an [`Allocation`] gives itself back when dropped, and keeps alive
/// whatever that needs. A resource with memory of its own makes one with
/// [`Allocation::from_raw_parts`]. An adaptor passes on its upstream's, and learns of the free
/// through [`Allocation::on_free`]:
///
/// ```
/// use std::sync::mpsc::{Sender, channel};
///
/// use gpu_mem::gpu_core::Stream;
/// use gpu_mem::{Allocation, MemoryKind, Pool, Resource, Result};
///
/// /// Sends the size of each block that is freed.
/// struct Reporting(Pool, Sender<usize>);
///
/// // SAFETY: it passes on the pool's allocations unchanged.
/// unsafe impl Resource for Reporting {
///     fn allocate(&self, bytes: usize, stream: &Stream) -> Result<Allocation> {
///         let freed = self.1.clone();
///         Ok(self.0.allocate(bytes, stream)?.on_free(move || _ = freed.send(bytes)))
///     }
///
///     fn kind(&self) -> MemoryKind {
///         self.0.kind()
///     }
/// }
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let (sender, freed) = channel();
/// drop(Reporting(Pool::new(&device)?, sender).allocate(100, &stream)?);
/// assert_eq!(freed.try_recv(), Ok(100));
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// # Safety
/// `allocate` must return exactly `bytes` bytes for `stream`'s device. Unless that is 0, they must
/// be of the kind that `kind` returns, and start at a multiple of [`ALIGNMENT`](crate::ALIGNMENT).
#[doc(alias = "device_memory_resource", alias = "allocator")]
pub unsafe trait Resource: Send + Sync {
    /// Allocates `bytes` bytes, which may be 0, for work queued on `stream` from now on.
    /// It may block, as a pool that is short of memory does.
    ///
    /// # Errors
    /// `OutOfMemory`, which [`Retrying`] acts on.
    #[track_caller]
    fn allocate(&self, bytes: usize, stream: &Stream) -> Result<Allocation>;

    /// Whether it gives device, managed or pinned memory.
    fn kind(&self) -> MemoryKind;
}

macro_rules! through_pointers {
    ($($pointer:ty),*) => {$(
        // SAFETY: it passes on the allocations and the kind of `R` unchanged.
        unsafe impl<R: Resource + ?Sized> Resource for $pointer {
            #[inline]
            fn allocate(&self, bytes: usize, stream: &Stream) -> Result<Allocation> {
                R::allocate(self, bytes, stream)
            }

            fn kind(&self) -> MemoryKind {
                R::kind(self)
            }
        }
    )*};
}

through_pointers!(&R, Box<R>, Arc<R>);

/// Implements [`Resource`] and `upstream` for an adaptor with an `upstream` field and a
/// `wrap_allocate` method that passes on the upstream's memory.
macro_rules! adaptor {
    ($name:ident) => {
        impl<R> $name<R> {
            /// The resource that it wraps.
            pub fn upstream(&self) -> &R {
                &self.upstream
            }
        }

        // SAFETY: `wrap_allocate` returns `bytes` aligned bytes of the upstream's, whose kind this
        // reports.
        unsafe impl<R: $crate::Resource> $crate::Resource for $name<R> {
            fn allocate(&self, bytes: usize, stream: &Stream) -> Result<$crate::Allocation> {
                match bytes {
                    0 => Ok($crate::Allocation::empty(&stream.device())),
                    _ => self.wrap_allocate(bytes, stream),
                }
            }

            fn kind(&self) -> $crate::MemoryKind {
                self.upstream.kind()
            }
        }
    };
}

use adaptor;
