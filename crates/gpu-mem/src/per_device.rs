//! Tables with an entry for each device.

use std::sync::OnceLock;

use gpu_core::internal::support::get_or_make;
use gpu_core::{Device, Result, fail};

pub(crate) const MAX_DEVICES: usize = 64;

/// The entry of `device` in a table of per-device state.
#[inline]
pub(crate) fn entry_of<'a, T>(table: &'a [T; MAX_DEVICES], device: &Device) -> Result<&'a T> {
    match table.get(device.ordinal()) {
        Some(entry) => Ok(entry),
        None => {
            fail!(Unsupported, "at most {MAX_DEVICES} devices are supported, and this is {device}")
        }
    }
}

/// Per-device state that is made on first use and then kept.
#[derive(Debug)]
pub struct PerDevice<T>([OnceLock<T>; MAX_DEVICES]);

impl<T> PerDevice<T> {
    /// A table with no state for any device yet.
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self([const { OnceLock::new() }; _])
    }

    #[cfg(feature = "capi")]
    #[inline]
    pub(crate) fn get(&self, ordinal: usize) -> Option<&T> {
        self.0.get(ordinal)?.get()
    }

    #[cfg(feature = "capi")]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(OnceLock::get)
    }

    /// The state of `device`, which `make` builds on first use.
    #[inline]
    pub fn get_or_make(&self, device: &Device, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        get_or_make(entry_of(&self.0, device)?, make)
    }
}
