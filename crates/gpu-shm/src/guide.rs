//! Guides, each of which starts from a task. These modules hold no code.

#[doc = include_str!("../guide/sharing.md")]
pub mod sharing {}

#[doc = include_str!("../guide/from_tritonclient.md")]
pub mod from_tritonclient {}
