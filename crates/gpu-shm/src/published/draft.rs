//! A version while it is written.
#![forbid(unsafe_code)]

use std::sync::Arc;

use gpu_core::{DType, Device, Result, fail};
use gpu_mem::internal::order::AllocationExt;

use super::NamedTensor;
use super::set::Contents;
use super::table::Table;
use crate::FdRegion;
use crate::internal::RegionViewExt;

/// The tensors of a version that is not published yet. Only this process sees them.
///
/// Write each with [`write`](crate::RegionView::write), or give its
/// [`slice_mut`](crate::RegionView::slice_mut) to a kernel, a copy or a loader.
///
/// ```
/// use gpu_shm::gpu_core::DType;
/// use gpu_shm::published::Draft;
///
/// let draft = Draft::on_host([("weight", DType::F32, vec![2, 3]), ("step", DType::I64, vec![])])?;
/// draft.tensor("step")?.write(0, &[&[1000i64]])?;
/// assert_eq!(draft.tensors()[0].size_in_bytes(), 24);
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Debug)]
pub struct Draft(Contents);

impl Draft {
    /// Creates tensors with these names, types and shapes, in one region on `device`. Blocks until
    /// they are zeroed.
    ///
    /// # Errors
    /// `InvalidInput` for a repeated name, BYTES, or more than 1,000,000 tensors, 1,024 bytes in
    /// a name, 64 axes or 1 TiB in all; `Overflow`; `OutOfMemory`.
    pub fn on_device(
        device: &Device,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, DType, impl AsRef<[usize]>)>,
    ) -> Result<Self> {
        Self::new(tensors, |size| FdRegion::on_device(device, size))
    }

    /// Creates tensors as [`on_device`](Self::on_device) does, in host memory.
    pub fn on_host(
        tensors: impl IntoIterator<Item = (impl AsRef<str>, DType, impl AsRef<[usize]>)>,
    ) -> Result<Self> {
        Self::new(tensors, FdRegion::on_host)
    }

    fn new(
        tensors: impl IntoIterator<Item = (impl AsRef<str>, DType, impl AsRef<[usize]>)>,
        create: impl FnOnce(usize) -> Result<FdRegion>,
    ) -> Result<Self> {
        let mut table = Table::default();
        for (name, dtype, shape) in tensors {
            table.push(name.as_ref(), dtype, shape.as_ref())?;
        }
        let region = create(table.region_size())?;
        Ok(Self(Contents::new(Arc::new(table), region)))
    }

    /// Its tensors, in the order that they were given.
    pub fn tensors(&self) -> &[NamedTensor] {
        &self.0.tensors
    }

    /// The tensor of that name.
    ///
    /// # Errors
    /// `NotFound`.
    pub fn tensor(&self, name: &str) -> Result<&NamedTensor> {
        self.0.tensor(name)
    }

    /// Waits for the writes, and maps the memory again read-only. Once the draft is dropped,
    /// nothing can write it.
    pub(super) fn finish(&mut self) -> Result<Contents> {
        let Contents { tensors, table, region } = &self.0;
        if Arc::strong_count(&region.backing) > 1 + tensors.len() {
            fail!(Busy, "a tensor still views the draft, and could write it; drop that first");
        }
        if region.allocation().is_some_and(|it| it.tracker().is_in_graph()) {
            fail!(Busy, "a graph still uses the draft, and could write it; drop that first");
        }
        region.synchronize()?;
        Ok(Contents::new(table.clone(), region.to_parcel()?.open()?))
    }
}
