//! Checkpoints in the [safetensors](https://huggingface.co/docs/safetensors) format, read straight
//! into device memory (feature `safetensors`).
//!
//! A [`Checkpoint`] lists its tensors as [`Entry`]s, and a [`Loader`] reads those that you choose.
//!
//! ```
//! use gpu_dlpack::safetensors::{Checkpoint, Loader};
//!
//! # let Ok(device) = gpu_dlpack::gpu_core::Device::new(0) else { return Ok(()) };
//! # let folder = tempfile::tempdir()?;
//! # let view = safetensors::tensor::TensorView::new(safetensors::Dtype::U8, vec![3, 2], &[1, 2, 3, 4, 5, 6])?;
//! # safetensors::serialize_to_file([("embedding", view)], None, &folder.path().join("model.safetensors"))?;
//! let stream = device.new_stream()?;
//! let checkpoint = Checkpoint::open(&folder)?;
//! let weights = checkpoint.load_all(&stream)?;
//! assert_eq!(weights["embedding"].shape(), [3, 2]);
//!
//! // One rank's share of a tensor, with progress.
//! let share = checkpoint.entry("embedding")?.rows(1..)?;
//! let loader = Loader::new(&stream).on_progress(|done, total| {
//!     eprintln!("{done} of {total} bytes");
//!     Ok(())
//! });
//! let tensors = loader.load([&share])?;
//! assert_eq!(tensors[0].to_host_array::<u8>()?.as_slice(), Some(&[3, 4, 5, 6][..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Several threads read the files into gpu-mem's [ring of pinned chunks](gpu_mem::Staging), from
//! where the bytes go to their tensors. Nothing else is allocated on the device. Load many entries
//! in one call, since small ones then share chunks and driver calls.
//!
//! # Types
//!
//! Each type of the format has the [`DType`](crate::DType) of its name, apart from these:
//!
//! | In the file | `DType` |
//! |---|---|
//! | `C64` | `Complex64` |
//! | `F8_E4M3`, `F8_E8M0` | `F8E4M3FN`, `F8E8M0FNU` |
//! | `F6_E2M3`, `F6_E3M2`, `F4` | `F6E2M3FN`, `F6E3M2FN`, `F4E2M1FN`, packed as in the file |
//!
//! # Limits
//!
//! A header or an index has at most 100 MB, and a tensor 64 axes. Each shard keeps a file open
//! until the checkpoint and its entries are dropped. The format has no checksum, so bytes that
//! were overwritten in place go unnoticed.

mod entry;
mod folder;
mod header;
mod index;
mod listing;
mod loader;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use entry::Entry;
use gpu_core::{Result, Stream, fail};
pub use loader::Loader;

use crate::Tensor;

/// An open file or set of shards, of which only the headers have been read.
///
/// ```
/// use gpu_dlpack::DType;
/// use gpu_dlpack::safetensors::Checkpoint;
///
/// # let folder = tempfile::tempdir()?;
/// # let view = safetensors::tensor::TensorView::new(safetensors::Dtype::U8, vec![3, 2], &[1, 2, 3, 4, 5, 6])?;
/// # safetensors::serialize_to_file([("embedding", view)], Some([("format".into(), "pt".into())].into()), &folder.path().join("model.safetensors"))?;
/// let checkpoint = Checkpoint::open(&folder)?;
/// let entry = checkpoint.entry("embedding")?;
/// assert_eq!((entry.dtype(), entry.shape()), (DType::U8, &[3, 2][..]));
/// assert_eq!(checkpoint.metadata()["format"], "pt");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias = "safe_open")]
pub struct Checkpoint {
    path: PathBuf,
    contents: Contents,
    /// Positions in the entries.
    /// Made by the first search, since loading everything needs none.
    by_name: OnceLock<HashMap<String, usize>>,
}

/// What one file or an index describes.
#[derive(Default)]
struct Contents {
    entries: Vec<Entry>,
    metadata: BTreeMap<String, String>,
}

impl Checkpoint {
    /// Reads and checks the headers. It needs no GPU.
    ///
    /// | `path` | Opens |
    /// |---|---|
    /// | A name that ends in `.json` | The shards that this index names |
    /// | Any other file | That file |
    /// | A folder | Its `model.safetensors`, else its `model.safetensors.index.json`, else its only `*.safetensors.index.json`, else its only `*.safetensors` |
    ///
    /// A shard's name cannot lead out of the index's folder. Symbolic links are followed wherever
    /// they lead, since Hugging Face's cache is made of them.
    ///
    /// # Errors
    /// Each names its file. `NotFound` if a file or a shard is missing. `InvalidData` if one is cut
    /// short, is a Git LFS pointer, has impossible offsets, or disagrees with the index.
    /// `InvalidInput` for a folder with several checkpoints, or for a pipe or a device.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let path = match path.is_dir() {
            true => folder::choose(path).map_err(|error| error.context(path.display()))?,
            false => path.to_owned(),
        };
        let contents = match path.extension().is_some_and(|extension| extension == "json") {
            true => index::read(&path),
            false => header::read(&path),
        }?;
        Ok(Self { path, contents, by_name: OnceLock::new() })
    }

    /// Its tensors, shard by shard and in the order of their bytes.
    #[doc(alias = "keys")]
    pub fn entries(&self) -> &[Entry] {
        &self.contents.entries
    }

    /// The tensor of this name.
    ///
    /// # Errors
    /// `NotFound` if it has none.
    pub fn entry(&self, name: &str) -> Result<&Entry> {
        let names = self.entries().iter().map(|entry| entry.name().to_owned());
        match self.by_name.get_or_init(|| names.zip(0..).collect()).get(name) {
            Some(position) => Ok(&self.entries()[*position]),
            None => fail!(NotFound, "{} has no tensor {name:?}", self.path.display()),
        }
    }

    /// The header's `__metadata__`.
    ///
    /// For shards, it starts from the `metadata` of their index, where a value that is not a string
    /// becomes its JSON text. Any other key has its value from the first shard that has it.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.contents.metadata
    }

    /// Loads every tensor onto `stream`'s device. Blocks until that is done.
    ///
    /// ```
    /// use gpu_dlpack::safetensors::Checkpoint;
    ///
    /// # let Ok(device) = gpu_dlpack::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let folder = tempfile::tempdir()?;
    /// # let view = safetensors::tensor::TensorView::new(safetensors::Dtype::U8, vec![3, 2], &[1, 2, 3, 4, 5, 6])?;
    /// # safetensors::serialize_to_file([("embedding", view)], Some([("format".into(), "pt".into())].into()), &folder.path().join("model.safetensors"))?;
    /// let weights = Checkpoint::open(&folder)?.load_all(&device.new_stream()?)?;
    /// assert_eq!(weights["embedding"].to_host_array::<u8>()?[[2, 1]], 6);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Loader::load`].
    #[track_caller]
    #[doc(alias = "load_file")]
    pub fn load_all(&self, stream: &Stream) -> Result<BTreeMap<String, Tensor>> {
        let tensors = Loader::new(stream).load(self.entries())?;
        Ok(self.entries().iter().map(|entry| entry.name().to_owned()).zip(tensors).collect())
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({} tensors in {})", self.entries().len(), self.path.display())
    }
}
