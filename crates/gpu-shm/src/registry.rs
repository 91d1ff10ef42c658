//! This process's named regions.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Mutex;

use gpu_core::internal::support::lock;
use gpu_core::{Device, Result, fail};

use crate::RegionView;

const LONGEST_NAME: usize = 255;

/// An entry of [`live_regions`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveRegion {
    /// The name that this process gave the region.
    pub name: String,
    /// Its size in bytes.
    pub size: usize,
    /// Its device, or `None` for a system region.
    pub device: Option<Device>,
}

static LIVE: Mutex<BTreeMap<u64, LiveRegion>> = Mutex::new(BTreeMap::new());

/// Every [`Region`](crate::Region) and [`SystemRegion`](crate::SystemRegion) that this process
/// has, created or opened, oldest first.
///
/// ```
/// let key = format!("/listed-{}", std::process::id());
/// let _region = gpu_shm::SystemRegion::create_new("listed", &key, 100)?;
/// assert!(gpu_shm::live_regions().iter().any(|it| it.name == "listed" && it.size == 100));
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[doc(alias = "allocated_shared_memory_regions", alias = "mapped_shared_memory_regions")]
pub fn live_regions() -> Vec<LiveRegion> {
    lock(&LIVE).values().cloned().collect()
}

/// A region's name, which is listed until this is dropped.
#[derive(Debug)]
pub(crate) struct Listed {
    pub name: String,
    id: u64,
}

/// The name goes into a URL, which Triton does not decode: it would register `a%20b` for `a b`,
/// and then not find it.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_plain =
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.~:".contains(&byte));
    if !is_plain || name.len() > LONGEST_NAME || matches!(name, "" | "." | "..") {
        fail!(
            InvalidInput,
            "a region's name is 1 to {LONGEST_NAME} of A-Z, a-z, 0-9 and `_-.~:`, not {name:.300?}"
        );
    }
    Ok(())
}

impl Listed {
    pub(crate) fn new(name: &str, view: &RegionView) -> Self {
        let mut live = lock(&LIVE);
        let id = live.last_key_value().map_or(0, |(id, _)| id + 1);
        live.insert(
            id,
            LiveRegion { name: name.into(), size: view.size_in_bytes(), device: view.device() },
        );
        Self { name: name.into(), id }
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        lock(&LIVE).remove(&self.id);
    }
}
