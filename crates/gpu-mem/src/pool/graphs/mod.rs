//! The memory of buffers that are made under capture, and its reuse there.
//!
//! A graph holds each block that it uses, so a temporary that is dropped under capture cannot go
//! back to its resource. It becomes a hole in the capture's own `heap` instead, and later blocks of
//! that capture are cut from the `holes`. A heap's memory is either `chunks` of a resource, or
//! `shared` pages, which each graph of a [`GraphMemory`] maps at addresses of its own.

mod chunks;
mod forecast;
mod heap;
mod holes;
mod shared;

use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Mutex};

use chunks::Chunks;
use forecast::{Forecast, Guesses};
use gpu_core::internal::idle::Holder;
use gpu_core::internal::order::{Access, Capture, SubmissionExt, Tracker};
use gpu_core::internal::support::lock;
use gpu_core::{Graph, Result, Stream};
use heap::Heap;
use shared::{PageList, SharedPages};

use super::Pool;
use super::class::Class;
use crate::address_space::{AddressSpace, check_pool};
use crate::current::{Choice, Diversion, current_choice};
use crate::{Allocation, MemoryKind};

/// Memory that several graphs share for their temporaries, such as one graph for each batch size.
///
/// A *temporary* is a buffer that is made and dropped inside a capture, and a *result* is one that
/// outlives it. Together, the graphs need about as much memory as the largest one's temporaries,
/// plus all their results. Clones share the memory.
///
/// Each launch waits for the earlier launches of the other graphs, on whichever streams. You may
/// launch them in any order, since no graph overwrites another's results. The
/// [guide](crate::guide::graphs) says when to use this rather than [`Stream::capture`].
///
/// ```
/// # use gpu_mem::{Buffer, GraphMemory, Pool, UninitBuffer, gpu_core::Device};
/// # let Ok(device) = Device::new(0) else { return Ok(()) };
/// let (pool, stream) = (Pool::new(&device)?, device.new_stream()?);
/// let memory = GraphMemory::new(&pool)?;
/// let input = Buffer::filled(4 << 20, 7u32, &stream)?;
/// let mut graphs = Vec::new();
/// for batch in 1..=4 {
///     graphs.push(memory.capture(&stream, || {
///         let rows = input.slice(..batch << 20)?;
///         let hidden = UninitBuffer::new(rows.len(), &stream)?.copy_from(rows, &stream)?;
///         hidden.slice(..batch)?.to_buffer(&stream)
///     })?);
/// }
/// // The largest temporary, and a page for the results.
/// assert_eq!(pool.pool_size(), (16 + 2) << 20);
///
/// let (graph, result) = &graphs[2];
/// graph.launch(&stream)?;
/// assert_eq!(result.to_host(&stream)?, [7; 3]);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// It shares whole pages of 2 MiB, which count as its pool's live bytes while a graph uses them. A
/// graph does not share the pages that its results lie on. To avoid a page for each small result, a
/// block of up to 1 MiB comes from the pool instead if the same call made a result in the previous
/// capture. The first capture, and one that follows a wrong guess, takes its first 2 MiB of small
/// blocks from the pool.
///
/// # Blocking
/// Dropping one of its graphs, or a result after its graph, blocks until the work on that memory
/// and on the stream that made it is done.
#[derive(Clone)]
#[doc(alias = "graph_pool_handle", alias = "private_pool")]
pub struct GraphMemory(Arc<Group>);

struct Group {
    pool: Pool,
    /// Every graph writes this, which orders their launches.
    turn: Tracker,
    pages: Arc<Mutex<PageList>>,
    forecast: Mutex<Forecast>,
}

/// What a capture keeps while it runs.
#[derive(Default)]
struct Heaps {
    /// One for each resource that has been current.
    of_resources: Vec<(u64, Heap<Chunks>)>,
    /// Set in the captures of a `GraphMemory`.
    sharing: Option<Sharing>,
}

struct Sharing {
    unshared: Heap<Chunks>,
    shared: Heap<SharedPages>,
    guesses: Guesses,
}

impl GraphMemory {
    /// Makes an empty `GraphMemory`, whose pages will count toward `pool`'s size and its maximum.
    ///
    /// # Errors
    /// `Unsupported` if the device has no [virtual memory](gpu_core::Capability::VirtualMemory);
    /// `InvalidInput` if the pool is not of device memory.
    pub fn new(pool: &Pool) -> Result<Self> {
        check_pool(pool, "memory that graphs share")?;
        let (turn, pages, forecast) = Default::default();
        Ok(Self(Arc::new(Group { pool: pool.clone(), turn, pages, forecast })))
    }

    /// Captures a graph as [`Stream::capture`] does, with its buffers in this shared memory.
    ///
    /// Every buffer that would come from the current resource on the capture's streams comes from
    /// here, [`UninitBuffer`](crate::UninitBuffer)s included, unless that resource gives managed or
    /// pinned memory. Such a buffer may lie where a temporary did, so **each launch overwrites
    /// it**, even if no captured call writes it. Until the first launch, using it outside the
    /// capture is an `InvalidInput` error. Make inputs beforehand.
    ///
    /// Before capturing, it has its pool give back the free pages beyond its initial size, such as
    /// those of a warm-up run. That blocks until the work on them is done. Mapping the shared pages
    /// may block too.
    ///
    /// # Errors
    /// As for [`Stream::capture`]; `WrongDevice`; `OutOfMemory`.
    pub fn capture<T>(
        &self,
        stream: &Stream,
        queue: impl FnOnce() -> Result<T>,
    ) -> Result<(Graph, T)> {
        let Group { pool, turn, pages, forecast } = &*self.0;
        let space = AddressSpace::new(pool, stream)?;
        pool.shared.give_back()?;
        let _diversion = Diversion::begin(&stream.device())?;
        let (graph, (value, heaps)) = stream.capture(|| {
            stream.submit(|submission| submission.declare(turn, || None, 0..1, Access::Write))?;
            let capture = Capture::of(stream).expect("this thread is capturing the stream");
            let heaps = capture.attachment::<Mutex<Heaps>>();
            lock(&heaps).sharing = Some(Sharing {
                unshared: Heap::new(Chunks::new(Choice::new(0, pool.clone()))),
                shared: Heap::new(SharedPages::new(pages.clone(), space)),
                guesses: Guesses::new(lock(forecast).clone()),
            });
            Ok((queue()?, heaps))
        })?;
        if let Some(Sharing { mut unshared, mut shared, guesses }) = lock(&heaps).sharing.take() {
            *lock(forecast) = guesses.finish(unshared.live_blocks().chain(shared.live_blocks()));
            let free = shared.all_holes();
            shared.source.set_results_apart(&free, stream)?;
        }
        Ok((graph, value))
    }
}

impl fmt::Debug for GraphMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphMemory").field("pool", &self.0.pool).finish_non_exhaustive()
    }
}

/// Who gives a new block its first contents.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FirstWrite {
    /// The call that allocates it, on the same stream.
    Captured,
    /// Anyone, perhaps from outside the capture.
    Unknown,
}

/// Allocates from the heap of `stream`'s capture. `None` means that the caller should allocate as
/// usual: there is no capture, or this request may not reuse memory in it.
#[inline]
#[track_caller]
pub(crate) fn allocate_in_capture(
    bytes: usize,
    first_write: FirstWrite,
    stream: &Stream,
) -> Option<Result<Allocation>> {
    let capture = Capture::of(stream).filter(|_| bytes > 0)?;
    allocate_in(&capture, bytes, first_write, stream)
}

#[cold]
#[track_caller]
fn allocate_in(
    capture: &Arc<Capture>,
    bytes: usize,
    first_write: FirstWrite,
    stream: &Stream,
) -> Option<Result<Allocation>> {
    let heaps = capture.attachment::<Mutex<Heaps>>();
    // Only the capture's thread gets here, so if the lock is taken, a resource is allocating on
    // behalf of this very call.
    let heaps = &mut *heaps.try_lock().ok()?;
    if first_write == FirstWrite::Unknown && heaps.sharing.is_none() {
        return None;
    }
    Some(heaps.allocate(capture, bytes, stream))
}

impl Heaps {
    #[track_caller]
    fn allocate(
        &mut self,
        capture: &Arc<Capture>,
        bytes: usize,
        stream: &Stream,
    ) -> Result<Allocation> {
        let choice = current_choice(&stream.device())?;
        if let Some(sharing) = &mut self.sharing
            && choice.resource.kind() == MemoryKind::Device
        {
            return sharing.allocate(capture, bytes, stream);
        }
        let heaps = &mut self.of_resources;
        let index = heaps.iter().position(|(id, _)| *id == choice.id).unwrap_or_else(|| {
            heaps.push((choice.id, Heap::new(Chunks::new(choice))));
            heaps.len() - 1
        });
        heaps[index].1.allocate(capture, bytes, stream)
    }
}

impl Sharing {
    #[track_caller]
    fn allocate(
        &mut self,
        capture: &Arc<Capture>,
        bytes: usize,
        stream: &Stream,
    ) -> Result<Allocation> {
        let (call, is_small) = (Location::caller(), Class::of(bytes as u64) == Class::Small);
        let reused = if is_small { self.unshared.reuse(capture, bytes, stream)? } else { None };
        let unshared_then = self.unshared.held.saturating_add(bytes as u64);
        let block = match reused {
            Some(block) => block,
            None if is_small && self.guesses.may_be_result(call, unshared_then) => {
                self.unshared.allocate(capture, bytes, stream)?
            }
            None => self.shared.allocate(capture, bytes, stream)?,
        };
        self.guesses.note_block(call, block.ptr().address(), is_small);
        Ok(block)
    }
}
