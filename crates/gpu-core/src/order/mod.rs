//! Keeps work on different streams in order, for every kind of memory.
//!
//! # The model
//!
//! All work is queued in a [`Submission`], which makes a *claim* on each range of memory that the
//! work reads or writes. Two claims *conflict* if their ranges overlap and one of them writes.
//! Opening a claim makes its stream wait for the earlier uses that conflict with it. Closing it,
//! once the work is queued, writes it down as a *use*. No conflicting claim can open in between.
//!
//! **Time.** Memory knows a stream by its [`Timeline`], which outlives it. A timeline counts
//! *epochs*: a new one begins whenever an event is recorded or the host starts to wait. A use notes
//! only its epoch, which takes no driver call. A wait is left out if that epoch is known to be
//! finished, or if the stream has waited for it before. Otherwise an event is recorded then. Such
//! a late event covers unrelated work too, so once a stream's use of some memory has been waited
//! for, its next few uses of that memory record their event at once.
//!
//! **Three speeds.** The cost of a claim follows what has changed since the last one:
//!
//! | The memory | A claim costs | See |
//! |---|---|---|
//! | Has been used only on its *home*, the stream that it was allocated on | Noting the epoch | `tracker.rs` |
//! | Is claimed as before, and nothing has conflicted since | Taking a *pass*, which belongs to that thread and stream | `pass.rs` |
//! | Anything else | A lock, and a search of the memory's *history* by range | `usage.rs`, `history.rs` |
//!
//! **Loans.** Another library queues work without telling us. While it has a range, that is a
//! [`Loan`]: a use that has not ended, so each conflicting claim waits for all that its stream has
//! queued by then. A cudarc slice has no tracker, so the submission that uses it makes our stream
//! wait for the slice's stream before the work, and that stream wait for ours after it. A
//! submission in which no other library can run, such as a launch, is *isolated*: it waits only once
//! for all loans to one stream.
//!
//! **Graphs.** A graph gets a history of its own, as if it were one byte of memory. A replay
//! writes that byte. Whatever conflicts with the graph reads it: a direct use or a loan of its
//! memory, or a replay of a graph that conflicts with it. So a replay visits none of its memory.
//! To make that work, each piece of memory keeps the graph's *footprint* on it (`replay.rs`).
//!
//! # An example
//!
//! A graph reads `weights` and `input`. It is replayed on stream A, and `input` is filled on B.
//!
//! | Call | Claims | Finds | Driver calls for ordering |
//! |---|---|---|---|
//! | Replay on A | Write the graph | The first time, the uses of its memory so far | None if those are finished |
//! | Fill `input` on B | Write `input`, read the graph | A wrote the graph in epoch 1 | Record on A, B waits |
//! | Replay on A | Write the graph | B read the graph in epoch 1 | Record on B, A waits; record on A at once, since its last replay was waited for |
//! | Read `weights` on B | Read `weights` | No conflict with the footprint | None, and soon B has a pass |
//! | Synchronise A, fill `input` on B | Write `input`, read the graph | A's epoch 2 is finished | No wait |
//!
//! Locks are taken in this order: a graph, its memory's history, a graph's history, what a
//! timeline has waited for, any timeline's state.

mod capture;
mod claims;
mod fence;
mod gate;
mod history;
mod intervals;
mod loan;
mod memory;
mod pass;
mod progress;
mod replay;
mod submission;
#[cfg(test)]
mod tests;
mod timeline;
mod tracker;
mod usage;

pub use capture::{Capture, Frontier};
pub use claims::Access;
pub(crate) use fence::DeviceSync;
pub use fence::Fence;
pub use loan::Loan;
pub use memory::{DeviceMemory, DeviceMemoryMut, DevicePtr};
pub(crate) use progress::EpochEnd;
pub(crate) use replay::Replays;
pub use submission::{Submission, SubmissionExt, submit_lightly};
pub use timeline::{MAX_TIMELINES, Timeline};
pub use tracker::Tracker;
