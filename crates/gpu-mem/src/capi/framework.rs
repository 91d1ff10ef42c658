//! The functions of the wheel's `gpu_mem_framework.h`, which documents them.
//!
//! A framework's own allocator reuses a block only on the stream that it was allocated on, and
//! programs count on that: they free a block that a second stream still reads, and make the first
//! wait before its next work. So memory leaves a stream other than the default one only while the
//! streams that have allocated are idle, as far as we can ask them, or after a synchronisation of
//! the device.

use std::ffi::{c_int, c_void};

use gpu_core::internal::driver::types::Handle;
use gpu_core::internal::order::{Fence, Timeline};
use gpu_core::internal::streams::{ForeignCapture, fence_of_raw, is_raw_idle};
use gpu_core::internal::support::lock;
use gpu_core::{Result, Stream};
use rustc_hash::FxHashMap;

use super::ledger::{LEDGERS, Ledger};
use super::shards::Live;
use super::streams::StreamId;
use super::{device_of, guarded, ledger, succeeds};
use crate::pool::PooledBlock;
use crate::{ALIGNMENT, align_size_to};

const FRAMEWORK_ALIGNMENT: usize = 512;
/// The pool leaves a stream about this much in any case.
const WORTH_LENDING: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Framework {
    /// Its streams, except the default one.
    sides: FxHashMap<StreamId, Side>,
    captures: Vec<ForeignCapture>,
}

struct Side {
    timeline: Timeline,
    handle: Handle,
    end: End,
}

/// How to tell that a stream's work on its free memory is done.
enum End {
    /// By asking the stream, which is never destroyed.
    Lasting,
    /// By this, which was recorded at its last free.
    Fenced(Fence),
    Unknown,
}

impl Framework {
    pub(super) fn forget(&mut self, id: StreamId) {
        self.sides.remove(&id);
    }

    /// The streams whose free memory `asker` may have now.
    fn lenders(&self, ledger: &Ledger, asker: StreamId) -> Result<Vec<Timeline>> {
        let has_spare = |(id, side): &(&StreamId, &Side)| {
            **id != asker
                && !matches!(side.end, End::Unknown)
                && ledger.pool.free_bytes_of(side.timeline.index()) > WORTH_LENDING
        };
        let lenders = self.sides.iter().filter(has_spare).map(|(_, side)| side.timeline.clone());
        let lenders = Vec::from_iter(lenders);
        let may_lend = !lenders.is_empty() && self.captures.is_empty() && self.is_idle(ledger)?;
        Ok(if may_lend { lenders } else { Vec::new() })
    }

    fn is_idle(&self, ledger: &Ledger) -> Result<bool> {
        for side in self.sides.values() {
            let is_idle = match &side.end {
                // SAFETY: the framework has promised that it lasts.
                End::Lasting => unsafe { is_raw_idle(&ledger.device, side.handle) }?,
                End::Fenced(fence) => !fence.is_awaitable() || fence.is_done()?,
                End::Unknown => true,
            };
            if !is_idle {
                return Ok(false);
            }
        }
        // SAFETY: that stream is always alive.
        unsafe { is_raw_idle(&ledger.device, Handle::LEGACY_STREAM) }
    }
}

/// # Safety
/// `stream` is alive, and stays so if it `is_lasting`.
unsafe fn take(
    ledger: &Ledger,
    size: usize,
    (stream, id): (Handle, StreamId),
    is_lasting: bool,
) -> Result<PooledBlock> {
    let mut shard = ledger.shards.own();
    if let Some(block) = shard.ready_index(id).and_then(|at| ledger.pool.try_allocate(size, at)) {
        return Ok(block);
    }
    drop(shard);

    let lenders = {
        let mut framework = lock(&ledger.framework);
        // It may now be made to wait for memory, which its last fence does not cover.
        if let Some(Side { end: end @ End::Fenced(_), .. }) = framework.sides.get_mut(&id) {
            *end = End::Unknown;
        }
        framework.lenders(ledger, id)?
    };
    // The framework frees nothing meanwhile, so no work comes that uses their free memory.
    for lender in &lenders {
        lender.set_idle(true);
        ledger.pool.offer(lender.index());
    }
    // SAFETY: the caller keeps `stream` alive, and the borrow ends within this call. A stream of a
    // green context cannot be borrowed, and then is never made to wait.
    let block = unsafe {
        let borrowed = Stream::borrow_raw(&ledger.device, stream.0).ok();
        ledger.refill(size, stream, id, borrowed.as_ref())
    };
    lenders.iter().for_each(|lender| lender.set_idle(false));

    let block = block?;
    if let Some(timeline) = block.receipt.home().filter(|_| !id.is_legacy() && !id.is_captured()) {
        let sides = &mut lock(&ledger.framework).sides;
        let side = sides.entry(id).or_insert(Side { timeline, handle: stream, end: End::Unknown });
        if is_lasting {
            side.end = End::Lasting;
        }
    }
    Ok(block)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gpu_mem_framework_try_malloc(
    size: usize,
    device: c_int,
    stream: Handle,
) -> u64 {
    guarded(|| {
        let Some(ledger) = LEDGERS.get(device as usize).filter(|_| size > 0) else { return Ok(0) };
        // SAFETY: the caller passes a live stream.
        let id = unsafe { StreamId::of(&ledger.device, stream) }?;
        Ok(ledger.try_allocate(size, stream, id).unwrap_or(0))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gpu_mem_framework_allocate(
    size: usize,
    device: c_int,
    stream: Handle,
    is_lasting: bool,
) -> u64 {
    guarded(|| {
        let (ledger, rounded) = (ledger(device)?, align_size_to(size.max(1), FRAMEWORK_ALIGNMENT)?);
        // SAFETY: the caller passes a live stream, and says truly whether it lasts.
        let id = unsafe { StreamId::of(&ledger.device, stream) }?.of_framework();
        // SAFETY: the caller keeps `stream` alive for this call.
        let take = |size| unsafe { take(ledger, size, (stream, id), is_lasting) };
        let mut block = take(rounded)?;
        // This is rare: only other users of the pool leave such holes.
        if !block.address.is_multiple_of(FRAMEWORK_ALIGNMENT as u64) {
            drop(block);
            block = take(rounded + ALIGNMENT)?;
            block.address = block.address.next_multiple_of(FRAMEWORK_ALIGNMENT as u64);
        }
        block.size = size;
        Ok(ledger.shards.add(ledger.shards.own(), block, stream, id))
    })
}

#[repr(C)]
struct Use {
    device: c_int,
    stream: Handle,
}

#[repr(C)]
#[derive(PartialEq)]
#[allow(dead_code, reason = "only C makes these")]
enum Home {
    Lasting,
    Alive,
    PerhapsGone,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gpu_mem_framework_free(
    address: u64,
    device: c_int,
    home: Home,
    uses: *const Use,
    use_count: usize,
) -> Option<Box<Pending>> {
    guarded(|| {
        let (ledger, mut fences) = (ledger(device)?, Vec::new());
        for index in 0..use_count {
            // SAFETY: the caller passes that many, each a live stream of its device.
            fences.push(unsafe {
                let Use { device, stream } = uses.add(index).read();
                fence_of_raw(&device_of(device)?, stream)
            });
        }
        let live = ledger.remove(address)?;
        if !live.home.is_legacy()
            && let Some(side) = lock(&ledger.framework).sides.get_mut(&live.home)
            && !matches!(side.end, End::Lasting)
        {
            // SAFETY: the caller says that a stream with this handle is alive.
            let fence = (home == Home::Alive).then(|| unsafe {
                let id = StreamId::of(&ledger.device, live.handle).ok()?;
                id.is_same_stream(live.home).then(|| fence_of_raw(&ledger.device, live.handle))
            });
            // A stream can come as a borrowed one first, and its last fence does not cover this.
            side.end = match fence.flatten().filter(Fence::is_awaitable) {
                _ if home == Home::Lasting => End::Lasting,
                fence => fence.map_or(End::Unknown, End::Fenced),
            };
        }
        if fences.is_empty() {
            ledger.release(live, fences);
            return Ok(None);
        }
        Ok(Some(Box::new(Pending { ledger, live, fences })))
    })
}

/// A freed block, and other streams' work on it. The framework says when the pool gets it, since
/// its accounts must not show one address in two blocks.
struct Pending {
    ledger: &'static Ledger,
    live: Live,
    fences: Vec<Fence>,
}

#[unsafe(no_mangle)]
extern "C" fn gpu_mem_framework_is_done(pending: &Pending) -> bool {
    pending.fences.iter().all(|fence| guarded(|| fence.is_done()))
}

#[unsafe(no_mangle)]
extern "C" fn gpu_mem_framework_release(pending: Box<Pending>) {
    let Pending { ledger, live, mut fences } = *pending;
    guarded(|| {
        fences.retain(|fence| !fence.is_done().unwrap_or(false));
        ledger.release(live, fences);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn gpu_mem_framework_reserved_bytes(device: c_int) -> usize {
    LEDGERS.get(device as usize).map_or(0, |ledger| ledger.pool.pool_size())
}

#[unsafe(no_mangle)]
extern "C" fn gpu_mem_framework_set_cap(device: c_int, bytes: usize) -> bool {
    succeeds(|| ledger(device).map(|ledger| ledger.pool.set_cap(bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn gpu_mem_framework_trim(device: c_int) -> bool {
    succeeds(|| {
        let ledger = ledger(device)?;
        // As `cuMemFree` would, so that a stream which nobody spoke of is done with the memory too.
        ledger.device.synchronize()?;
        ledger.trim()
    })
}

#[unsafe(no_mangle)]
extern "C" fn gpu_mem_framework_grant(device: c_int, peer: c_int) -> bool {
    succeeds(|| ledger(device)?.pool.grant(&device_of(peer)?))
}

#[unsafe(no_mangle)]
extern "C" fn gpu_mem_framework_note_capture(device: c_int, begins: bool) -> bool {
    succeeds(|| {
        let ledger = ledger(device)?;
        let capture = begins.then(|| ForeignCapture::begin(&ledger.device));
        let captures = &mut lock(&ledger.framework).captures;
        match capture {
            Some(capture) => captures.push(capture),
            None => drop(captures.pop()),
        }
        Ok(())
    })
}

#[repr(C)]
struct Block {
    address: u64,
    size: usize,
    stream: Handle,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gpu_mem_framework_list_blocks(
    device: c_int,
    visit: unsafe extern "C" fn(*mut c_void, Block),
    argument: *mut c_void,
) -> bool {
    succeeds(|| {
        let ledger = ledger(device)?;
        let handles = FxHashMap::from_iter(
            lock(&ledger.framework).sides.values().map(|side| (side.timeline.id(), side.handle)),
        );
        for block in ledger.pool.snapshot()?.blocks {
            let stream = block.stream.and_then(|id| handles.get(&id).copied());
            let block = Block {
                address: block.ptr.address(),
                size: block.size,
                stream: stream.unwrap_or(Handle::NULL),
            };
            // SAFETY: the caller passes a function that takes this argument.
            unsafe { visit(argument, block) };
        }
        Ok(())
    })
}
