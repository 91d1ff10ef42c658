//! Guides, each of which starts from a task.

// For the links in the guides.
#[allow(unused_imports)]
use crate::*;

#[doc = include_str!("../guide/exchange.md")]
pub mod exchange {}

#[cfg(feature = "safetensors")]
#[doc = include_str!("../guide/loading.md")]
pub mod loading {}
