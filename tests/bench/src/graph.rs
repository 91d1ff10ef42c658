//! Replaying a graph that holds 2,000 buffers, or 2,000 slices of one.

use std::ptr::null_mut;
use std::rc::Rc;

use anyhow::Result;
use cudarc::driver::sys;
use gpu_core::{Device, DeviceGuard, DevicePtr, Graph, Grid, Kernel, Stream};
use gpu_mem::{Buffer, Slice, SliceMut};

use super::queueing::{ARGUMENTS, Contender, Race, check, empty_kernel};
use super::table::Table;

const PIECES: usize = 2000;
const LEN: usize = 64;
const STEPS: usize = 20;
const ROUNDS: usize = 101;

/// The memory of a graph.
enum Pieces {
    Buffers(Vec<Buffer<u32>>),
    /// With gaps between them, so that no two can be taken as one.
    Slices(Buffer<u32>),
}

impl Pieces {
    fn new(is_sliced: bool, stream: &Stream) -> Result<Self> {
        Ok(match is_sliced {
            true => Self::Slices(Buffer::zeroed(2 * PIECES * LEN, stream)?),
            false => Self::Buffers(
                (0..PIECES).map(|_| Buffer::zeroed(LEN, stream)).collect::<Result<_, _>>()?,
            ),
        })
    }

    fn get(&self, index: usize) -> gpu_core::Result<Slice<'_, u32>> {
        match self {
            Self::Buffers(buffers) => Ok(buffers[index].as_slice()),
            Self::Slices(buffer) => buffer.slice(2 * index * LEN..(2 * index + 1) * LEN),
        }
    }

    fn get_mut(&mut self, index: usize) -> gpu_core::Result<SliceMut<'_, u32>> {
        match self {
            Self::Buffers(buffers) => Ok(buffers[index].as_slice_mut()),
            Self::Slices(buffer) => buffer.slice_mut(2 * index * LEN..(2 * index + 1) * LEN),
        }
    }
}

/// A chain of kernels that between them read every piece, and each write an output.
fn reading(kernel: &Kernel, pieces: &Pieces, stream: &Stream) -> Result<Graph> {
    let mut output = Buffer::<u32>::zeroed(LEN, stream)?;
    let queue = || {
        (0..PIECES).step_by(ARGUMENTS - 1).try_for_each(|first| {
            let inputs = (first..first + ARGUMENTS - 1).map(|index| pieces.get(index % PIECES));
            let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
            // SAFETY: the kernel touches no memory.
            unsafe {
                kernel.launch(stream, Grid::new(1, 32), (Vec::from_iter(&inputs), &mut output))
            }
        })
    };
    Ok(stream.capture(queue)?.0)
}

/// A chain of kernels that between them write every piece.
fn writing(kernel: &Kernel, pieces: &mut Pieces, stream: &Stream) -> Result<Graph> {
    let queue = || {
        (0..PIECES).step_by(ARGUMENTS).try_for_each(|first| {
            // A `submit` can declare only what is borrowed throughout, so each piece gets its own.
            let pointers = (first..first + ARGUMENTS).map(|index| {
                let mut piece = pieces.get_mut(index % PIECES)?;
                stream.submit(|submission| submission.write(&mut piece))
            });
            let pointers = pointers.collect::<Result<Vec<DevicePtr>, _>>()?;
            // SAFETY: the kernel touches no memory.
            unsafe { kernel.launch(stream, Grid::new(1, 32), pointers) }
        })
    };
    Ok(stream.capture(queue)?.0)
}

/// A stream, and the event through which raw code makes another wait for it.
struct RawLane {
    stream: Stream,
    end: sys::CUevent,
}

impl RawLane {
    fn new(stream: &Stream) -> Result<Self> {
        let (_current, mut end) = (DeviceGuard::new(&stream.device())?, null_mut());
        // SAFETY: the pointer is to a local.
        check(unsafe {
            sys::cuEventCreate(&mut end, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)
        })?;
        Ok(Self { stream: stream.clone(), end })
    }

    /// Queues `work` after the last work of `other`, and marks its end.
    fn after(&self, other: &Self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let stream = self.stream.as_raw().cast();
        // SAFETY: the stream and the event are alive.
        check(unsafe { sys::cuStreamWaitEvent(stream, other.end, 0) })?;
        work()?;
        // SAFETY: the event and the stream are alive.
        check(unsafe { sys::cuEventRecord(self.end, stream) })
    }
}

impl Drop for RawLane {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        unsafe { sys::cuEventDestroy_v2(self.end) };
    }
}

/// The raw side launches the very same executable.
fn launch_raw(graph: &Graph, stream: &Stream) -> Result<()> {
    // SAFETY: both are alive, and the graph's kernels touch no memory.
    check(unsafe { sys::cuGraphLaunch(graph.as_raw().cast(), stream.as_raw().cast()) })
}

fn alone<'a>(kernel: &Kernel, weights: &Pieces) -> Result<[Contender<'a>; 2]> {
    let stream = kernel.device().new_stream()?;
    let ours = Rc::new((reading(kernel, weights, &stream)?, stream));
    let raw = ours.clone();
    Ok([
        Contender::ours(move |_| Ok(ours.0.launch(&ours.1)?)),
        Contender::peer(move |_| launch_raw(&raw.0, &raw.1)),
    ])
}

fn with_input<'a>(kernel: &Kernel, is_sliced: bool) -> Result<[Contender<'a>; 2]> {
    let (compute, upload) = (kernel.device().new_stream()?, kernel.device().new_stream()?);
    let mut pieces = Pieces::new(is_sliced, &compute)?;
    let graph = Rc::new(reading(kernel, &pieces, &compute)?);
    let (same_graph, input) = (graph.clone(), pieces.get(PIECES / 2)?.ptr().address());
    let (raw_compute, raw_upload) = (RawLane::new(&compute)?, RawLane::new(&upload)?);
    Ok([
        Contender::ours(move |step| {
            pieces.get_mut(PIECES / 2)?.fill(step as u32 + 1, &upload)?;
            Ok(graph.launch(&compute)?)
        }),
        Contender::peer(move |step| {
            let upload = raw_upload.stream.as_raw().cast();
            // SAFETY: the graph keeps the input alive, and the events order its uses.
            let fill =
                || check(unsafe { sys::cuMemsetD32Async(input, step as u32 + 1, LEN, upload) });
            raw_upload.after(&raw_compute, fill)?;
            raw_compute.after(&raw_upload, || launch_raw(&same_graph, &raw_compute.stream))
        }),
    ])
}

fn alternating<'a>(
    kernel: &Kernel,
    is_sliced: bool,
    is_one_stream: bool,
) -> Result<[Contender<'a>; 2]> {
    let first = kernel.device().new_stream()?;
    let second = if is_one_stream { first.clone() } else { kernel.device().new_stream()? };
    let mut pieces = Pieces::new(is_sliced, &first)?;
    let graphs =
        Rc::new([writing(kernel, &mut pieces, &first)?, writing(kernel, &mut pieces, &second)?]);
    let (same_graphs, lanes) = (graphs.clone(), [RawLane::new(&first)?, RawLane::new(&second)?]);
    let streams = [first, second];
    Ok([
        Contender::ours(move |step| Ok(graphs[step % 2].launch(&streams[step % 2])?)),
        Contender::peer(move |step| {
            let (lane, other) = (&lanes[step % 2], &lanes[1 - step % 2]);
            let launch = || launch_raw(&same_graphs[step % 2], &lane.stream);
            if is_one_stream { launch() } else { lane.after(other, launch) }
        }),
    ])
}

pub fn run(device: &Device) -> Result<()> {
    let kernel = &empty_kernel(device)?;
    let mut table = Table::new(["work", "memory", "ours", "raw", "ours minus raw"]);
    for (memory, is_sliced) in [("2,000 buffers", false), ("2,000 slices of one", true)] {
        let weights = Pieces::new(is_sliced, &device.new_stream()?)?;
        let race = |threads| Race::new(device, threads, STEPS, ROUNDS);
        for (work, [ours, raw]) in [
            ("alone", race(1).run(|| alone(kernel, &weights))?),
            (
                "an input is rewritten on another stream",
                race(1).run(|| with_input(kernel, is_sliced))?,
            ),
            (
                "two graphs write it, on one stream",
                race(1).run(|| alternating(kernel, is_sliced, true))?,
            ),
            (
                "two graphs write it, on two streams",
                race(1).run(|| alternating(kernel, is_sliced, false))?,
            ),
            ("8 threads' graphs read it", race(8).run(|| alone(kernel, &weights))?),
        ] {
            let figures = [ours, raw, ours - raw].map(|it| format!("{it:.2}"));
            table.row([work.into(), memory.into()].into_iter().chain(figures));
        }
    }
    table.print("A replay, with the events and the fill that go with it, µs on the host");
    Ok(())
}
