//! Stream capture, and what ruins it.

use std::cell::Cell;

use crate::stream::Work;
use crate::{Sim, Status, give, misuse};

const RELAXED: u32 = 2;
const CAPTURE_UNSUPPORTED: u32 = 900;
const CAPTURE_INVALIDATED: u32 = 901;

thread_local!(static MODE: Cell<u32> = const { Cell::new(0) });

pub struct Capture {
    id: usize,
    mode: u32,
    works: Vec<Work>,
    ruined: bool,
}

impl Capture {
    pub fn add(&mut self, work: Work) -> Status {
        match work {
            _ if self.ruined => return Err(CAPTURE_INVALIDATED),
            Work::Wait(_) | Work::Free(_) => self.ruin()?,
            _ => self.works.push(work),
        }
        Ok(())
    }

    pub fn ruin(&mut self) -> Status {
        self.ruined = true;
        Err(CAPTURE_UNSUPPORTED)
    }
}

impl Sim {
    /// For the calls that a capture in a strict mode forbids.
    pub fn check_allowed_during_capture(&mut self) -> Status {
        if MODE.get() == RELAXED {
            return Ok(());
        }
        let captures = self.streams.values_mut().filter_map(|stream| stream.capture.as_mut());
        captures.filter(|capture| capture.mode != RELAXED).try_for_each(Capture::ruin)
    }

    fn graph(&self, handle: usize) -> Vec<Work> {
        self.graphs.get(&handle).unwrap_or_else(|| misuse("no such graph")).clone()
    }

    fn add_graph(&mut self, out: &mut usize, works: Vec<Work>) -> Status {
        *out = self.new_handle();
        self.graphs.insert(*out, works);
        Ok(())
    }
}

entry_points!(
    fn cuThreadExchangeStreamCaptureMode(_: &mut Sim, mode: &mut u32) -> Status {
        give(mode, MODE.replace(*mode))
    }

    fn cuStreamIsCapturing(sim: &mut Sim, stream: usize, status: &mut u32) -> Status {
        give(status, sim.stream(stream)?.capture.as_ref().map_or(0, |it| 1 + u32::from(it.ruined)))
    }

    fn cuStreamBeginCapture_v2(sim: &mut Sim, stream: usize, mode: u32) -> Status {
        let capture = Capture { id: sim.new_handle(), mode, works: Vec::new(), ruined: false };
        match sim.stream(stream)?.capture.replace(capture) {
            Some(earlier) => misuse(format!("capture {} is still running", earlier.id)),
            None => Ok(()),
        }
    }

    fn cuStreamEndCapture(sim: &mut Sim, stream: usize, graph: &mut usize) -> Status {
        match sim.stream(stream)?.capture.take().unwrap_or_else(|| misuse("no capture to end")) {
            Capture { ruined: true, .. } => Err(CAPTURE_INVALIDATED),
            Capture { works, .. } => sim.add_graph(graph, works),
        }
    }

    fn cuGraphInstantiateWithFlags(
        sim: &mut Sim,
        out: &mut usize,
        graph: usize,
        _flags: u64,
    ) -> Status {
        sim.add_graph(out, sim.graph(graph))
    }

    fn cuGraphLaunch(sim: &mut Sim, graph: usize, stream: usize) -> Status {
        sim.graph(graph).into_iter().try_for_each(|work| sim.enqueue(stream, work))
    }

    fn cuGraphDestroy(sim: &mut Sim, graph: usize) -> Status {
        sim.graphs.remove(&graph).map(drop).ok_or_else(|| misuse("no such graph"))
    }

    fn cuGraphExecDestroy(sim: &mut Sim, graph: usize) -> Status {
        sim.graphs.remove(&graph).map(drop).ok_or_else(|| misuse("no such graph"))
    }
);
