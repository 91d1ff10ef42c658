//! One stream that several threads use at once.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use gpu_core::internal::driver::api;
use gpu_core::internal::driver::types::Handle;
use gpu_core::{DeviceGuard, Graph, Result, Stream};
use gpu_mem::Buffer;
use test_kit::support::{assert_all, hold, hold_for, streams};
use test_kit::{TestResult, sim, tests};

tests! {
    [Driver] => [a_graph_is_in_order_beside_an_open_submission],
    [Driver, WholeGpu, NoSanitizer] => [a_wait_holds_whatever_other_threads_do_on_the_stream],
    [Sim] => [a_graph_that_cannot_be_joined_is_waited_for, a_stream_in_use_is_not_asked_if_it_is_idle],
}

/// Calls `act` while another thread has a submission open on `stream`.
fn beside_a_submission<T>(stream: &Stream, act: impl FnOnce() -> T) -> T {
    let ((opened, is_open), (close, is_closed)) = (mpsc::channel(), mpsc::channel::<()>());
    std::thread::scope(|scope| {
        scope.spawn(move || stream.submit(|_| Ok((opened.send(()), is_closed.recv()))).unwrap());
        let _close = close;
        is_open.recv().unwrap();
        act()
    })
}

fn a_graph_is_in_order_beside_an_open_submission() -> TestResult {
    let (_, [stream, writer]) = streams()?;
    let mut input = Buffer::filled(1000, 0, &stream)?;
    let (graph, output) =
        stream.capture(|| hold(&stream).and_then(|()| input.to_buffer(&stream)))?;
    let made_before = sim::is_loaded().then(|| sim::calls("cuStreamCreate"));
    for (value, filler) in [(1, &stream), (2, &writer), (3, &stream)] {
        hold(filler)?;
        input.fill(value, filler)?;
        beside_a_submission(&stream, || graph.launch(&stream))?;
        input.fill(9, &writer)?;
        writer.synchronize()?;
        assert_all(&output, value, &stream);
    }
    if let Some(before) = made_before {
        assert_eq!(sim::calls("cuStreamCreate"), before + 1, "the graph keeps one side stream");
    }
    Ok(())
}

fn a_graph_that_cannot_be_joined_is_waited_for() -> TestResult {
    const UNKNOWN_ERROR: u32 = 999;
    let (_, [stream]) = streams()?;
    let mut buffer = Buffer::filled(1000, 0, &stream)?;
    let (graph, ()) = stream.capture(|| buffer.fill(1, &stream))?;
    let synchronized = sim::calls("cuStreamSynchronize");
    sim::fail("cuStreamWaitEvent", 1, UNKNOWN_ERROR);
    beside_a_submission(&stream, || graph.launch(&stream))?;
    assert_eq!(sim::calls("cuStreamSynchronize"), synchronized + 1);
    assert_all(&buffer, 1, &stream);
    Ok(())
}

fn a_stream_in_use_is_not_asked_if_it_is_idle() -> TestResult {
    let (_, [home, reader]) = streams()?;
    let read = || -> Result<_> {
        let source = Buffer::filled(64, 1, &home)?;
        Ok((source.to_buffer(&reader)?, source))
    };
    let queries_to_drop = |source| {
        let before = sim::calls("cuStreamQuery");
        drop(source);
        sim::calls("cuStreamQuery") - before
    };
    let (_first, source) = read()?;
    assert_eq!(queries_to_drop(source), 1);
    let (_second, source) = read()?;
    assert_eq!(beside_a_submission(&reader, || queries_to_drop(source)), 0);
    Ok(())
}

/// What another thread does on the shared stream, again and again. It has a stream of its own too.
type Neighbour = fn(&Stream, &Stream) -> Result<()>;

const NEIGHBOURS: [(&str, Neighbour); 5] = [
    ("launching kernels", |shared, _| hold_for(shared, 0)),
    ("asking if it is done", |shared, _| (0..20).try_for_each(|_| shared.is_done().map(drop))),
    ("synchronising", |shared, _| shared.synchronize()),
    ("freeing what it has read", |shared, own| {
        (0..5).try_for_each(|_| Buffer::filled(64, 0u32, own)?.to_buffer(shared).map(drop))
    }),
    ("launching graphs", |shared, own| replay(shared, own, |graph| graph.launch(shared))),
];

fn replay(shared: &Stream, own: &Stream, launch: impl Fn(&Graph) -> Result<()>) -> Result<()> {
    let input = Buffer::filled(64, 0u32, own)?;
    let (graph, _output) = own.capture(|| input.to_buffer(own)?.to_buffer(own))?;
    own.synchronize()?;
    (0..8).try_for_each(|_| launch(&graph).and_then(|()| shared.record()?.synchronize()))
}

fn replay_past_our_guard(shared: &Stream, own: &Stream) -> Result<()> {
    let (_current, stream) = (DeviceGuard::new(&shared.device())?, Handle(shared.as_raw()));
    // SAFETY: nothing else uses the graph's memory, and `replay` waits before and after.
    replay(shared, own, |graph| Ok(unsafe { api::cuGraphLaunch(Handle(graph.as_raw()), stream) }?))
}

/// How often, in a second, `shared` copied a buffer before a delayed fill had reached it.
fn early_copies(shared: &Stream, writer: &Stream) -> Result<usize> {
    let (start, mut early) = (Instant::now(), 0);
    let mut buffer = Buffer::filled(64, 0u32, writer)?;
    for value in (1..).take_while(|_| start.elapsed() < Duration::from_secs(1)) {
        hold_for(writer, 150)?;
        buffer.fill(value, writer)?;
        hold_for(shared, 0)?;
        early += usize::from(buffer.to_buffer(shared)?.to_host(writer)? != [value; 64]);
    }
    Ok(early)
}

fn early_copies_beside(neighbour: Neighbour) -> Result<usize> {
    let (_, [shared, writer, own @ ..]) = streams::<5>()?;
    let (shared, is_over) = (&shared, &AtomicBool::new(false));
    std::thread::scope(|scope| {
        for own in &own {
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    neighbour(shared, own).unwrap();
                    // A backlog would delay the copy as a wait does.
                    shared.record().and_then(|end| end.synchronize()).unwrap();
                }
            });
        }
        let early = early_copies(shared, &writer);
        is_over.store(true, Relaxed);
        early
    })
}

/// This checks the driver as much as our ordering.
fn a_wait_holds_whatever_other_threads_do_on_the_stream() -> TestResult {
    let mut harmful = Vec::new();
    for (name, neighbour) in NEIGHBOURS {
        let early = early_copies_beside(neighbour)?;
        harmful.extend((early > 0).then_some((name, early)));
    }
    let unguarded = early_copies_beside(replay_past_our_guard)?;
    println!("note: beside the driver's own launches of graphs, {unguarded} copies ran early");
    assert_eq!(harmful, [], "copies ran early");
    Ok(())
}
