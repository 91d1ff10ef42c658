//! A published version, and its tensors.
#![forbid(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use gpu_core::{DType, Device, Element, Result, fail};
use gpu_mem::Slice;

use super::table::{Table, Version};
use crate::{FdRegion, RegionView};

/// One tensor of a [`Draft`](super::Draft) or a [`TensorSet`], in C order and aligned to 256 bytes.
///
/// It dereferences to the view of its bytes, which gpu-dlpack's `Tensor::from_region` takes. The
/// view's methods take those bytes for any type, whereas [`as_slice`](Self::as_slice) checks it.
pub struct NamedTensor {
    view: RegionView,
    table: Arc<Table>,
    position: usize,
}

crate::derefs_to_view!(NamedTensor);

impl NamedTensor {
    /// Its name in the set.
    pub fn name(&self) -> &str {
        &self.table.entries[self.position].name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.table.entries[self.position].dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.table.entries[self.position].shape
    }

    /// All of its elements on the device, as a kernel argument or the source of a copy.
    /// The [guide](crate::guide::sharing) has an example.
    ///
    /// # Errors
    /// `InvalidInput` if `T` is not its type; `Unsupported` for host memory.
    pub fn as_slice<T: Element>(&self) -> Result<Slice<'_, T>> {
        if T::DTYPE != self.dtype() {
            fail!(InvalidInput, "the elements of {self:?} are not {}", T::DTYPE);
        }
        self.slice(0, self.size_in_bytes() / size_of::<T>())
    }
}

impl fmt::Debug for NamedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NamedTensor({:?}, {} {:?})", self.name(), self.dtype(), self.shape())
    }
}

/// A region, divided as a table says.
pub(super) struct Contents {
    pub tensors: Vec<NamedTensor>,
    pub table: Arc<Table>,
    pub region: FdRegion,
}

impl Contents {
    /// `region` has the table's size.
    pub(super) fn new(table: Arc<Table>, region: FdRegion) -> Self {
        let tensors = table.entries.iter().enumerate().map(|(position, entry)| {
            let mut view = RegionView::new(region.backing.clone(), entry.bytes.clone());
            // A view with an anchor is not divided into slots.
            view.anchor = Some(table.clone());
            NamedTensor { view, table: table.clone(), position }
        });
        Self { tensors: tensors.collect(), table, region }
    }

    pub(super) fn tensor(&self, name: &str) -> Result<&NamedTensor> {
        match self.table.positions.get(name) {
            Some(position) => Ok(&self.tensors[*position]),
            None => fail!(NotFound, "none of the {} tensors is named {name:?}", self.tensors.len()),
        }
    }
}

impl fmt::Debug for Contents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} tensors in {:?}", self.tensors.len(), self.region.view)
    }
}

/// One whole version of the published tensors, which is read-only and never changes.
///
/// It stays valid whatever becomes of the publisher. Clones share it, and dropping the last of
/// them and of its views blocks until this process's work on it is done.
///
/// ```
/// use gpu_shm::gpu_core::DType;
/// use gpu_shm::published::{Draft, Publisher};
///
/// let mut publisher = Publisher::bind(&format!("set-{}", std::process::id()))?;
/// let set = publisher.publish(Draft::on_host([("weight", DType::F16, [2, 3])])?)?;
/// drop(publisher);
/// let weight = set.tensor("weight")?;
/// assert_eq!((weight.dtype(), weight.shape()), (DType::F16, &[2, 3][..]));
/// assert!(weight.is_read_only());
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TensorSet {
    pub(super) version: Version,
    pub(super) contents: Arc<Contents>,
}

impl TensorSet {
    /// The version's number. A publisher counts from 1, or on from a version that it republishes.
    ///
    /// So numbers repeat after a publisher has started afresh, or from an old version. A
    /// [`Reader`](super::Reader) goes by when a version was first published.
    pub fn version(&self) -> u64 {
        self.version.number
    }

    /// The device that holds it, or `None` for host memory.
    pub fn device(&self) -> Option<Device> {
        self.contents.region.device()
    }

    /// Its tensors, in the order of the draft.
    pub fn tensors(&self) -> &[NamedTensor] {
        &self.contents.tensors
    }

    /// The tensor of that name.
    ///
    /// # Errors
    /// `NotFound`.
    pub fn tensor(&self, name: &str) -> Result<&NamedTensor> {
        self.contents.tensor(name)
    }
}
