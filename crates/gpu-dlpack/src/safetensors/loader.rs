//! Reading entries into device memory.

use std::fmt;

use gpu_core::{Result, Stream, fail};
use gpu_mem::internal::files::{RingStart, read_files};
use gpu_mem::internal::pools::grow_ahead;
use gpu_mem::internal::slices::{assume_writable, room_of};
use gpu_mem::{SliceMut, UninitBuffer};

use super::Entry;
use crate::Tensor;
use crate::memory::Memory;

/// Reads [`Entry`]s of any checkpoints, all in one copy, into new tensors or existing memory.
///
/// Each load blocks until it, and so the stream's earlier work, is done.
///
/// ```
/// use gpu_dlpack::gpu_mem::Buffer;
/// use gpu_dlpack::safetensors::{Checkpoint, Loader};
///
/// # let Ok(device) = gpu_dlpack::gpu_core::Device::new(0) else { return Ok(()) };
/// # let folder = tempfile::tempdir()?;
/// # let view = |values: &'static [f32]| safetensors::tensor::TensorView::new(safetensors::Dtype::F32, vec![2], bytemuck::cast_slice(values));
/// # safetensors::serialize_to_file([("q", view(&[1.0, 2.0])?), ("k", view(&[3.0, 4.0])?)], None, &folder.path().join("model.safetensors"))?;
/// let (checkpoint, stream) = (Checkpoint::open(&folder)?, device.new_stream()?);
/// // Two tensors side by side in one buffer.
/// let mut fused = Buffer::<f32>::zeroed(4, &stream)?;
/// let (mut q, mut k) = fused.split_at_mut(2)?;
/// Loader::new(&stream).load_into([
///     (checkpoint.entry("q")?, q.cast_mut::<u8>()?),
///     (checkpoint.entry("k")?, k.cast_mut::<u8>()?),
/// ])?;
/// assert_eq!(fused.to_host(&stream)?, [1.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct Loader<'a> {
    stream: &'a Stream,
    on_progress: Option<Box<OnProgress<'a>>>,
}

type OnProgress<'a> = dyn FnMut(usize, usize) -> Result<()> + 'a;

impl<'a> Loader<'a> {
    /// Loads in the order of `stream`.
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, on_progress: None }
    }

    /// Has `callback` told how many bytes have been read, and how many there are in all.
    ///
    /// It runs on the calling thread, every few chunks, while the other threads go on reading. Only
    /// its last call has equal numbers, and all bytes have then arrived. An error or a panic in it
    /// stops all threads, and comes out of the load. Until the last call the stream's device is
    /// current there, and the targets are half written, so it must queue no work on them.
    ///
    /// ```
    /// use gpu_dlpack::Error;
    /// use gpu_dlpack::safetensors::{Checkpoint, Loader};
    ///
    /// # let Ok(device) = gpu_dlpack::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let folder = tempfile::tempdir()?;
    /// # let view = safetensors::tensor::TensorView::new(safetensors::Dtype::U8, vec![3, 2], &[1, 2, 3, 4, 5, 6])?;
    /// # safetensors::serialize_to_file([("embedding", view)], Some([("format".into(), "pt".into())].into()), &folder.path().join("model.safetensors"))?;
    /// let (checkpoint, stream) = (Checkpoint::open(&folder)?, device.new_stream()?);
    /// let loader = Loader::new(&stream).on_progress(|_, _| Err(Error::other("cancelled")));
    /// assert_eq!(loader.load(checkpoint.entries()).unwrap_err().to_string(), "cancelled");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn on_progress(self, callback: impl FnMut(usize, usize) -> Result<()> + 'a) -> Self {
        Self { on_progress: Some(Box::new(callback)), ..self }
    }

    /// A new tensor for each entry, in their order, from the current resource of the stream's
    /// device. Each has memory of its own, and is freed on its own.
    ///
    /// ```
    /// use gpu_dlpack::safetensors::{Checkpoint, Loader};
    ///
    /// # let Ok(device) = gpu_dlpack::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let folder = tempfile::tempdir()?;
    /// # let view = safetensors::tensor::TensorView::new(safetensors::Dtype::U8, vec![3, 2], &[1, 2, 3, 4, 5, 6])?;
    /// # safetensors::serialize_to_file([("embedding", view)], Some([("format".into(), "pt".into())].into()), &folder.path().join("model.safetensors"))?;
    /// let (checkpoint, stream) = (Checkpoint::open(&folder)?, device.new_stream()?);
    /// let chosen = checkpoint.entries().iter().filter(|entry| entry.name().starts_with("embed"));
    /// let tensors = Loader::new(&stream).load(chosen)?;
    /// assert_eq!(tensors[0].shape(), [3, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// `OutOfMemory`, before anything is read; `InvalidData` if a file has shrunk; `Capturing` under
    /// capture. No tensor is then left.
    #[track_caller]
    pub fn load<'e>(self, entries: impl IntoIterator<Item = &'e Entry>) -> Result<Vec<Tensor>> {
        let (entries, mut rooms) = (Vec::from_iter(entries), Vec::new());
        let (device, sizes) = (self.stream.device(), entries.iter().map(|entry| entry.size));
        let _ring = RingStart::for_read_of(sizes.clone().fold(0, usize::saturating_add), device)?;
        grow_ahead(&device, sizes)?;
        for entry in entries {
            let room = UninitBuffer::<u8>::new(entry.size, self.stream);
            rooms.push((entry, room.map_err(|error| error.context(format!("loading {entry:?}")))?));
        }
        // SAFETY: a load reads none of its targets.
        self.load_into(rooms.iter_mut().map(|(entry, room)| (*entry, unsafe { room_of(room) })))?;
        let tensors = rooms.into_iter().map(|(entry, room)| {
            // SAFETY: the load has written every byte.
            let allocation = unsafe { room.assume_init() }.into_allocation();
            Tensor::packed(Memory::of_allocation(allocation), entry.format, &entry.shape)
        });
        Ok(tensors.collect())
    }

    /// Reads each entry's bytes into its target, such as a part of a buffer or of a region.
    ///
    /// The targets are in use for the whole read. Another thread that queues work on them
    /// meanwhile waits, and fails with `Busy` if the read is long. If one allocation has more than
    /// 1,024 targets that do not touch, the smallest gaps between them count as in use too.
    ///
    /// [`Loader`] has an example.
    ///
    /// # Errors
    /// Before anything is written: `InvalidInput` unless each target has its entry's
    /// [size](Entry::size_in_bytes) and overlaps no other; `WrongDevice`; `Capturing`. After
    /// `InvalidData` for a file that has shrunk,
    /// or an error of the callback, the targets may be partly written.
    pub fn load_into<'e, 't>(
        mut self,
        targets: impl IntoIterator<Item = (&'e Entry, impl Into<SliceMut<'t, u8>>)>,
    ) -> Result<()> {
        let (mut reads, mut total) = (Vec::new(), 0);
        for (entry, target) in targets {
            let (target, size) = (target.into(), entry.size);
            if target.len() != size {
                fail!(InvalidInput, "{entry:?} has {size} bytes, and its target {}", target.len());
            }
            reads.push((entry.position(), target));
            total += size;
        }
        let Some(callback) = &mut self.on_progress else {
            return read_files(reads, self.stream, None);
        };
        let mut on_the_way = |done| if done < total { callback(done, total) } else { Ok(()) };
        read_files(reads, self.stream, Some(&mut on_the_way))?;
        callback(total, total)
    }

    /// Reads each entry into an existing tensor, such as a parameter that came from PyTorch.
    ///
    /// ```
    /// use gpu_dlpack::Tensor;
    /// use gpu_dlpack::gpu_mem::DeviceArray;
    /// use gpu_dlpack::safetensors::{Checkpoint, Loader};
    ///
    /// # let Ok(device) = gpu_dlpack::gpu_core::Device::new(0) else { return Ok(()) };
    /// # let folder = tempfile::tempdir()?;
    /// # let view = safetensors::tensor::TensorView::new(safetensors::Dtype::U8, vec![3, 2], &[1, 2, 3, 4, 5, 6])?;
    /// # safetensors::serialize_to_file([("embedding", view)], Some([("format".into(), "pt".into())].into()), &folder.path().join("model.safetensors"))?;
    /// let (checkpoint, stream) = (Checkpoint::open(&folder)?, device.new_stream()?);
    /// let mut parameter = Tensor::from(DeviceArray::<u8, _>::zeroed((3, 2), &stream)?);
    /// Loader::new(&stream).load_into_tensors([(checkpoint.entry("embedding")?, &mut parameter)])?;
    /// assert_eq!(parameter.to_host_array::<u8>()?[[2, 1]], 6);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As for [`load_into`](Self::load_into). Also, before anything is written: `InvalidInput`
    /// unless a tensor is contiguous and has its entry's type and shape; `WrongDevice` for one on
    /// the host; `PermissionDenied` for one that is read-only.
    pub fn load_into_tensors<'e, 't>(
        self,
        targets: impl IntoIterator<Item = (&'e Entry, &'t mut Tensor)>,
    ) -> Result<()> {
        let mut slices = Vec::new();
        for (entry, tensor) in targets {
            let tensor: &'t Tensor = tensor;
            let is_alike = tensor.view.format == entry.format && tensor.shape() == entry.shape();
            if !(is_alike && tensor.is_contiguous()) {
                fail!(InvalidInput, "{entry:?} needs a contiguous tensor like it, not {tensor:?}");
            }
            tensor.check_writable()?;
            if tensor.is_empty() {
                continue;
            }
            let Some(device) = tensor.device() else {
                fail!(WrongDevice, "{entry:?} cannot be loaded into {tensor:?}");
            };
            // SAFETY: the tensor is writable, and the host has no reference into a device's tensor.
            slices.push((entry, unsafe { assume_writable(tensor.elements::<u8>(device)?) }));
        }
        self.load_into(slices)
    }
}

impl fmt::Debug for Loader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("stream", self.stream).finish_non_exhaustive()
    }
}
