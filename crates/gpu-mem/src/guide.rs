//! Guides, each of which starts from a task.

// For the links in the guides.
#[allow(unused_imports)]
use crate::*;

#[doc = include_str!("../guide/transfers.md")]
pub mod transfers {}

#[doc = include_str!("../guide/pool.md")]
pub mod pool {}

#[doc = include_str!("../guide/graphs.md")]
pub mod graphs {}

#[doc = include_str!("../guide/from_rmm.md")]
pub mod from_rmm {}
