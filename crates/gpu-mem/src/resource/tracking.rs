//! Knowing where each live allocation was made.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::panic::Location;
use std::sync::{Arc, Mutex};

use gpu_core::internal::support::lock;
use gpu_core::{DevicePtr, Result, Stream};

use crate::align::Bytes;
use crate::{Allocation, Resource};

/// A live allocation, as [`Tracking::outstanding`] lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outstanding {
    /// Its address.
    pub ptr: DevicePtr,
    /// The bytes that were asked for.
    pub size: usize,
    /// The call, outside this crate, that made it.
    pub location: &'static Location<'static>,
}

#[derive(Debug, Default)]
struct Records {
    next_id: u64,
    live: BTreeMap<u64, Outstanding>,
}

/// An adaptor that records where in your source each live allocation was made, to find leaks.
///
/// ```
/// use gpu_mem::resource::Tracking;
/// use gpu_mem::{Pool, Resource};
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let tracked = Tracking::new(Pool::new(&device)?);
/// let (_block, line) = (tracked.allocate(2048, &stream)?, line!());
/// assert_eq!(tracked.outstanding()[0].location.line(), line);
/// assert!(tracked.leak_report().unwrap().starts_with("2.00 KiB in 1 allocation at "));
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "tracking_resource_adaptor")]
pub struct Tracking<R> {
    upstream: R,
    records: Arc<Mutex<Records>>,
}

impl<R: Resource> Tracking<R> {
    /// Wraps `upstream`, and tracks the allocations that go through this adaptor.
    pub fn new(upstream: R) -> Self {
        Self { upstream, records: Arc::default() }
    }

    /// The live allocations, oldest first.
    #[doc(alias = "get_outstanding_allocations")]
    pub fn outstanding(&self) -> Vec<Outstanding> {
        lock(&self.records).live.values().cloned().collect()
    }

    /// The total size of the live allocations, as they were asked for.
    #[doc(alias = "get_allocated_bytes", alias = "get_allocated_size")]
    pub fn live_bytes(&self) -> usize {
        lock(&self.records).live.values().map(|it| it.size).sum()
    }

    /// A report with a line for each source location that has live allocations, most bytes first.
    ///
    /// It is `None` if nothing is live.
    #[doc(alias = "log_outstanding_allocations")]
    pub fn leak_report(&self) -> Option<String> {
        let mut places = BTreeMap::<_, (usize, usize)>::new();
        for Outstanding { size, location, .. } in self.outstanding() {
            let (bytes, count) = places.entry(location).or_default();
            (*bytes, *count) = (*bytes + size, *count + 1);
        }
        let mut places = Vec::from_iter(places);
        places.sort_by_key(|(_, totals)| std::cmp::Reverse(*totals));
        let mut report = String::new();
        for (location, (bytes, count)) in places {
            let plural = if count == 1 { "" } else { "s" };
            let _ =
                writeln!(report, "{} in {count} allocation{plural} at {location}", Bytes(bytes));
        }
        Some(report).filter(|report| !report.is_empty())
    }

    #[track_caller]
    fn wrap_allocate(&self, bytes: usize, stream: &Stream) -> Result<Allocation> {
        let allocation = self.upstream.allocate(bytes, stream)?;
        let entry =
            Outstanding { ptr: allocation.ptr(), size: bytes, location: Location::caller() };
        let id = {
            let mut records = lock(&self.records);
            records.next_id += 1;
            let id = records.next_id;
            records.live.insert(id, entry);
            id
        };
        let records = self.records.clone();
        Ok(allocation.on_free(move || _ = lock(&records).live.remove(&id)))
    }
}

super::adaptor!(Tracking);
