//! Which headers a compile depended on, and whether they are still the same.
//!
//! A compile is a function of its key and of the answers that the file system gave it. A
//! [`Manifest`] holds those answers, each relative to a search folder.
#![forbid(unsafe_code)]

mod macros;
mod manifest;
mod observe;
mod place;
mod reported;
mod scan;
mod stamp;
mod walk;
mod watch;

pub(crate) use macros::HeaderName;
pub(crate) use manifest::Manifest;
pub(crate) use observe::{Observed, Observer};
pub(crate) use scan::{Directive, directives, leading_directives};
pub(crate) use stamp::{Stamp, Stamps};
pub(crate) use walk::{CompilerRun, Search};
pub(crate) use watch::Watch;
