//! What the crates layered on this one need of it. Not public API: it may change in any release.

pub use crate::drop_waits::{WaitWrapper, wrap_drop_waits};
pub use crate::view::RegionViewExt;
pub use crate::write::sealed::Sealed as WriteToRegion;
