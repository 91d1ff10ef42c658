//! Memory that another library may be using.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::usage::Usage;
use super::{Access, Timeline, Tracker};
use crate::Stream;
use crate::stream::StreamExt;

/// Another library's use of a range of memory, on one stream. It lasts until this is dropped.
///
/// Meanwhile, each conflicting launch, copy or replay waits for all that the stream has queued by
/// then. Afterwards they, and the memory's reuse, wait for what it had queued at the drop.
#[derive(Debug)]
pub struct Loan {
    usage: Arc<Usage>,
    /// A borrowed stream's timeline ends with its last handle, so the loan keeps one.
    stream: Stream,
    range: Range<usize>,
    access: Access,
}

impl Tracker {
    /// Lends `range`, which is not empty, for work on `stream`. It makes that stream wait for nothing.
    pub fn lend(
        &self,
        home: Option<&Timeline>,
        stream: Stream,
        range: Range<usize>,
        access: Access,
    ) -> Loan {
        let usage = self.share(home);
        usage.lock().note(stream.timeline(), &range, access, 1);
        Loan { usage, stream, range, access }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.usage.lock().note(self.stream.timeline(), &self.range, self.access, -1);
    }
}
