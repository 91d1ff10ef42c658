//! Guessing which of a capture's small blocks will outlive it.
//!
//! A result keeps the whole shared page that it lies on, so small ones belong in the pool. Graphs
//! that share memory mostly come from the same code, and then have the same blocks for results. A
//! wrong guess costs memory, and nothing else.
#![forbid(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::panic::Location;

/// With nothing to go by, a graph takes its first small blocks from the pool, up to a page's worth.
const BYTES_ON_SUSPICION: u64 = 2 << 20;

type Call = &'static Location<'static>;

/// The call that allocated a block, and how many it had allocated before in that capture.
type Origin = (Call, usize);

/// What one capture passes on to the next.
#[derive(Clone, Default)]
pub(super) struct Forecast {
    /// The origins of the last capture's results, if there was a capture.
    results: Option<HashSet<Origin>>,
    /// Whether the last capture had a small result that the one before it did not.
    was_wrong: bool,
}

/// One capture's use of a forecast.
pub(super) struct Guesses {
    forecast: Forecast,
    counts: HashMap<Call, usize>,
    /// The newest block at each address, and whether it is small.
    blocks: HashMap<u64, (Origin, bool)>,
}

impl Guesses {
    pub(super) fn new(forecast: Forecast) -> Self {
        Self { forecast, counts: HashMap::new(), blocks: HashMap::new() }
    }

    /// Whether the next block of `call` may be a result. `unshared` is how much of the pool the
    /// graph would hold with that block.
    pub(super) fn may_be_result(&self, call: Call, unshared: u64) -> bool {
        let origin = (call, self.counts.get(call).copied().unwrap_or(0));
        match &self.forecast {
            Forecast { results: Some(results), was_wrong: false } => results.contains(&origin),
            _ => unshared <= BYTES_ON_SUSPICION,
        }
    }

    pub(super) fn note_block(&mut self, call: Call, address: u64, is_small: bool) {
        let count = self.counts.entry(call).or_default();
        self.blocks.insert(address, ((call, *count), is_small));
        *count += 1;
    }

    /// The next forecast, from the addresses of the blocks that have outlived the capture.
    pub(super) fn finish(self, results: impl Iterator<Item = u64>) -> Forecast {
        let results = Vec::from_iter(results.map(|address| self.blocks[&address]));
        let was_wrong = self.forecast.results.is_some_and(|expected| {
            results.iter().any(|(origin, is_small)| *is_small && !expected.contains(origin))
        });
        Forecast { results: Some(results.iter().map(|(origin, _)| *origin).collect()), was_wrong }
    }
}
