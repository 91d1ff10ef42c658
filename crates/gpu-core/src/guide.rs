//! Guides, each of which starts from a task. These modules hold no code.

#[doc = include_str!("../guide/streams.md")]
pub mod streams {}

#[doc = include_str!("../guide/graphs.md")]
pub mod graphs {}

#[doc = include_str!("../guide/beside_cudarc.md")]
pub mod beside_cudarc {}
