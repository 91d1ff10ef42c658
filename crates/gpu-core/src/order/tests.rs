//! Every interleaving of threads that queue work on shared memory, by loom.
//!
//! No driver takes part. A piece of work is a tick of the device's count, and a fence covers the
//! ticks before it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use loom::sync::atomic::{AtomicU64, Ordering};
use loom::thread;

use super::claims::Claims;
use super::replay::Captured;
use super::*;
use crate::Device;

const ALL: Range<usize> = 0..8;

struct World {
    device: Device,
    timelines: [Timeline; 2],
    memory: Tracker,
    /// Whether the first timeline is the memory's home.
    has_home: bool,
    /// Tells loom that the order of pieces of work matters.
    works: AtomicU64,
}

/// A piece of work: its tick, and the last tick that it waited for.
#[derive(Clone, Copy, Debug)]
struct Work {
    tick: u64,
    awaited: u64,
}

impl Work {
    fn follows(self, other: Work) -> bool {
        self.awaited >= other.tick
    }

    #[track_caller]
    fn assert_ordered_with(self, other: Work) {
        assert!(self.follows(other) || other.follows(self), "{self:?} runs beside {other:?}");
    }
}

impl World {
    fn new(has_home: bool) -> Arc<Self> {
        let device = Device::imaginary();
        let timelines = [(); 2].map(|()| Timeline::detached(device).unwrap());
        Arc::new(Self {
            device,
            timelines,
            memory: Tracker::new(),
            has_home,
            works: AtomicU64::new(0),
        })
    }

    fn home(&self) -> Option<&Timeline> {
        self.has_home.then(|| &self.timelines[0])
    }

    fn tick(&self) -> u64 {
        self.works.fetch_add(1, Ordering::SeqCst);
        self.device.0.sync.tick()
    }

    /// Claims the memory as a submission does, and queues a piece of work.
    fn queue(&self, stream: usize, access: Access) -> Work {
        let (mut claims, mut awaited) = (Claims::new(Some(&self.timelines[stream])), 0);
        match self.memory.usage() {
            None if self.has_home && stream == 0 => claims.open_at_home(&self.memory, ALL, access),
            Some(usage) if claims.open_by_pass(usage, ALL, access) => {}
            _ => {
                let usage = self.memory.start_usage(self.home());
                claims.open_in_full(usage, ALL, access, &mut noting(&mut awaited)).unwrap();
            }
        }
        Work { tick: self.tick(), awaited }
    }

    /// Reads on the first stream until this thread has a pass for that.
    fn earn_pass(&self) {
        (0..2).for_each(|_| _ = self.queue(0, Access::Read));
        let mut claims = Claims::new(Some(&self.timelines[0]));
        assert!(claims.open_by_pass(self.memory.usage().unwrap(), ALL, Access::Read));
    }

    fn graph(&self, access: Access) -> Replays {
        let ranges = BTreeMap::from([((ALL.start, ALL.end), (Arc::new(ALL), access))]);
        Replays::new(
            access as u64,
            [Captured { usage: self.memory.share(self.home()), ranges }].into_iter(),
        )
    }

    fn replay(&self, graph: &mut Replays, stream: usize) -> Work {
        let (mut claims, mut awaited) = (Claims::new(Some(&self.timelines[stream])), 0);
        graph.attach(&claims).unwrap();
        graph.claim(&mut claims, &mut noting(&mut awaited)).unwrap();
        Work { tick: self.tick(), awaited }
    }
}

fn noting(awaited: &mut u64) -> impl FnMut(&Fence) -> crate::Result<()> {
    |fence| {
        *awaited = last_tick(fence).max(*awaited);
        Ok(())
    }
}

fn last_tick(fence: &Fence) -> u64 {
    match fence {
        Fence::Device { begun, .. } => *begun,
        _ => 0,
    }
}

fn beside<T: 'static>(
    world: &Arc<World>,
    run: impl FnOnce(&World) -> T + 'static,
) -> thread::JoinHandle<T> {
    let world = world.clone();
    thread::spawn(move || run(&world))
}

/// Three preemptions find what more would, in practice, and keep the tests quick.
fn model(test: impl Fn() + Sync + Send + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(test);
}

#[test]
fn of_two_writes_on_two_streams_one_follows_the_other() {
    model(|| {
        let world = World::new(false);
        let other = beside(&world, |world| world.queue(1, Access::Write));
        world.queue(0, Access::Write).assert_ordered_with(other.join().unwrap());
    });
}

#[test]
fn work_at_home_is_not_lost_when_another_thread_begins_to_track() {
    model(|| {
        let world = World::new(true);
        world.queue(0, Access::Write);
        world.timelines[0].end_epoch().reached();
        let other = beside(&world, |world| world.queue(1, Access::Read));
        let at_home = world.queue(0, Access::Read);
        let first = other.join().unwrap();
        assert!(first.follows(at_home) || world.queue(1, Access::Write).follows(at_home));
    });
}

#[test]
fn a_loan_at_home_is_not_lost_when_another_thread_begins_to_track() {
    model(|| {
        let world = World::new(true);
        let other = beside(&world, |world| world.queue(1, Access::Read));
        world.memory.lend_at_home();
        other.join().unwrap();
        let theirs = Work { tick: world.tick(), awaited: 0 };
        assert!(world.queue(1, Access::Read).follows(theirs));
    });
}

#[test]
fn a_read_under_a_pass_is_ordered_with_a_write() {
    model(|| {
        let world = World::new(false);
        world.earn_pass();
        let other = beside(&world, |world| world.queue(1, Access::Write));
        let read = world.queue(0, Access::Read);
        let write = other.join().unwrap();
        read.assert_ordered_with(write);
        assert!(read.follows(write) || world.queue(0, Access::Read).follows(write));
    });
}

#[test]
fn a_read_is_ordered_with_a_graphs_first_replay_and_with_a_later_one() {
    for has_run in [false, true] {
        model(move || {
            let world = World::new(false);
            world.earn_pass();
            let mut graph = world.graph(Access::Write);
            if has_run {
                world.replay(&mut graph, 1);
            }
            let other = beside(&world, move |world| (world.replay(&mut graph, 1), graph));
            world.queue(0, Access::Read).assert_ordered_with(other.join().unwrap().0);
        });
    }
}

#[test]
fn two_graphs_that_conflict_are_ordered() {
    model(|| {
        let world = World::new(false);
        let (mut writer, mut reader) = (world.graph(Access::Write), world.graph(Access::Read));
        let other = beside(&world, move |world| (world.replay(&mut reader, 1), reader));
        world.replay(&mut writer, 0).assert_ordered_with(other.join().unwrap().0);
    });
}

#[test]
fn a_dropped_graphs_replay_is_still_followed() {
    model(|| {
        let world = World::new(false);
        let mut graph = world.graph(Access::Write);
        let replay = world.replay(&mut graph, 1);
        let other = beside(&world, move |_| drop(graph));
        assert!(world.queue(0, Access::Read).follows(replay));
        other.join().unwrap();
    });
}

#[test]
fn memory_is_released_after_both_threads_reads_on_one_stream() {
    model(|| {
        let world = World::new(false);
        world.earn_pass();
        let other = beside(&world, |world| world.queue(0, Access::Read));
        let last = world.queue(0, Access::Read).tick.max(other.join().unwrap().tick);
        let (sender, released) = std::sync::mpsc::channel();
        Arc::into_inner(world).unwrap().memory.retire(move |fences| sender.send(fences).unwrap());
        assert!(released.try_recv().unwrap().iter().any(|fence| last_tick(fence) >= last));
    });
}

#[test]
fn a_capture_begins_after_all_work_or_keeps_it_out() {
    model(|| {
        let world = World::new(false);
        let other = beside(&world, |world| {
            world.timelines[0].open_submission().ok()?;
            let tick = world.tick();
            world.timelines[0].close_submission();
            Some(tick)
        });
        let begun = world.timelines[0].begin_capture(&Capture::new(), || {
            world.tick();
            Ok(())
        });
        match (begun, other.join().unwrap()) {
            (Ok(()), Some(tick)) => assert!(last_tick(&world.timelines[0].fence()) >= tick),
            (begun, tick) => assert!(begun.is_ok() || tick.is_some()),
        }
    });
}

#[test]
fn a_call_that_is_made_alone_overlaps_no_other_submission() {
    model(|| {
        let world = World::new(false);
        let other = beside(&world, |world| {
            world.timelines[0].open_submission().unwrap();
            let ticks = [world.tick(), world.tick()];
            world.timelines[0].close_submission();
            ticks
        });
        world.timelines[0].open_submission().unwrap();
        let alone = world.timelines[0].alone(|| [world.tick(), world.tick()]);
        world.timelines[0].close_submission();
        let theirs = other.join().unwrap();
        assert!(alone.is_none_or(|ours| ours[1] < theirs[0] || theirs[1] < ours[0]));

        world.timelines[0].open_submission().unwrap();
        assert_eq!(world.timelines[0].alone(|| ()), Some(()));
    });
}
