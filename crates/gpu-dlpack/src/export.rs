//! Offering a tensor to another library, and ordering the two.

use dlpark::DlpackFlags;
use dlpark::ffi::DLDevice;
use gpu_core::internal::order::{Access, Loan, SubmissionExt};
use gpu_core::internal::streams::StreamExt;
use gpu_core::{Error, ErrorKind, Result, Stream};
use gpu_mem::Allocation;
use gpu_mem::internal::order::AllocationExt;

use crate::memory::Owner;
use crate::order::for_any_thread;
use crate::{Location, Tensor};

/// A tensor that is ready to be handed to another library, the *consumer*, through DLPack.
///
/// [`into_raw`](Self::into_raw) gives the pointer to pass on. Dropping it instead cancels the
/// export. The [guide](crate::guide::exchange) has an example with streams.
///
/// # Ordering
/// If the export names the consumer's stream, the work queued there follows ours, and the host does
/// not wait. Our later work, and the reuse of the memory, follow whatever the consumer has queued
/// there by that time.
///
/// With no stream, the ordering depends on the memory:
///
/// | Memory | The consumer's work | After its deleter and our last view, the memory |
/// |---|---|---|
/// | The host's | Follows ours, as the export blocks | Is freed at once |
/// | The host's, pinned by these crates | Follows ours, as the export blocks | Is reused after the legacy default stream's work |
/// | A device's, from a pool | Is not ordered with ours | Is reused only once the pool synchronises the device: in a trim, or when it runs out |
/// | A device's, from elsewhere in these crates | Is not ordered with ours | Is freed after the device is synchronised |
/// | A device's, imported | Is not ordered with ours | Goes back to its producer |
#[derive(Debug)]
#[must_use = "the consumer gets nothing until `into_raw`"]
#[doc(alias = "DLManagedTensor", alias = "DLManagedTensorVersioned")]
pub struct Export {
    pub(crate) tensor: Tensor,
    pub(crate) consumer: Consumer,
    pub(crate) flags: DlpackFlags,
    pub(crate) device: DLDevice,
}

#[derive(Debug)]
pub(crate) enum Consumer {
    Unnamed,
    /// The stream that the memory was allocated on. If that is a borrowed stream, the borrow is
    /// kept: ending it would record the stream's last fence before the consumer has queued its
    /// work.
    AtHome {
        _borrow: Option<Stream>,
    },
    /// Any other stream. An empty tensor has no loan. The box keeps every export small.
    Elsewhere {
        _loan: Option<Box<Loan>>,
    },
}

impl Tensor {
    /// Exports it through DLPack as read-only, for work on the `consumer` stream.
    ///
    /// The tensor stays usable. See [`Export`] for the ordering.
    ///
    /// ```
    /// use gpu_dlpack::Tensor;
    ///
    /// let tensor = Tensor::from(vec![1u8, 2, 3]);
    /// let managed = tensor.to_dlpack(None)?.into_raw();
    /// // SAFETY: it is a DLPack tensor, and nobody else deletes it.
    /// let imported = unsafe { Tensor::from_dlpack(managed, None) }?;
    /// assert!(imported.is_read_only() && imported.ptr() == tensor.ptr());
    /// # Ok::<(), gpu_dlpack::Error>(())
    /// ```
    ///
    /// # Errors
    /// `WrongDevice` if the stream's device cannot reach the tensor; `Capturing` if another library
    /// is capturing the stream.
    #[inline(always)]
    #[doc(alias = "__dlpack__")]
    pub fn to_dlpack(&self, consumer: Option<&Stream>) -> Result<Export> {
        let consumer = self.lend(consumer, Access::Read)?;
        Ok(Export::new(self.clone(), consumer, DlpackFlags::READ_ONLY))
    }

    /// Exports it through DLPack and gives it up, so that the consumer may write it.
    ///
    /// A read-only tensor stays read-only. See [`Export`] for the ordering.
    ///
    /// If it views a gpu-shm region, the region stays usable, and the consumer's writes may race
    /// with yours as another process's would.
    ///
    /// ```
    /// use gpu_dlpack::{ErrorKind, Tensor};
    ///
    /// let tensor = Tensor::from(vec![1u8, 2, 3]);
    /// let other_view = tensor.clone();
    /// let (error, tensor) = tensor.into_dlpack(None).unwrap_err().into_parts();
    /// assert_eq!(error.kind(), ErrorKind::Busy);
    ///
    /// drop(other_view);
    /// assert!(tensor.into_dlpack(None).is_ok());
    /// # Ok::<(), gpu_dlpack::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`to_dlpack`](Self::to_dlpack); `Busy` if it is writable and another tensor views the
    /// same memory.
    #[inline]
    pub fn into_dlpack(mut self, consumer: Option<&Stream>) -> Result<Export, ExportError> {
        let unique = if self.is_read_only { Ok(()) } else { self.check_unique() };
        let is_copied = self.is_copied() && !self.is_read_only && !self.is_shared();
        let flags = if is_copied { DlpackFlags::IS_COPIED } else { DlpackFlags::empty() };
        match unique.and_then(|()| self.lend(consumer, self.access())) {
            Ok(consumer) => Ok(Export::new(self, consumer, flags)),
            Err(error) => Err(ExportError::new(error, self)),
        }
    }

    /// Exports it through DLPack for writing, while this tensor and its other views stay usable.
    ///
    /// A read-only tensor stays read-only. See [`Export`] for the ordering.
    ///
    /// # Safety
    /// Until the deleter has run, the consumer's accesses do not race with those through other
    /// views of the memory, and it writes nothing that an ndarray view borrows.
    ///
    /// # Errors
    /// As for [`to_dlpack`](Self::to_dlpack).
    pub unsafe fn to_dlpack_shared(&self, consumer: Option<&Stream>) -> Result<Export> {
        let consumer = self.lend(consumer, self.access())?;
        Ok(Export::new(self.clone(), consumer, DlpackFlags::empty()))
    }

    #[inline(always)]
    fn lend(&self, consumer: Option<&Stream>, access: Access) -> Result<Consumer> {
        match consumer {
            Some(stream) if self.is_only_used_on(stream) => {
                if let Owner::Allocation(allocation) = &self.view.memory.owner
                    && !allocation.tracker().is_lent_at_home()
                {
                    begin_loan_at_home(allocation);
                }
                Ok(Consumer::AtHome { _borrow: stream.is_borrowed().then(|| stream.clone()) })
            }
            _ => self.lend_elsewhere(consumer, access),
        }
    }

    #[inline(never)]
    fn lend_elsewhere(&self, consumer: Option<&Stream>, access: Access) -> Result<Consumer> {
        self.view.memory.allocation().inspect(|it| it.open_to_peers());
        let Some(stream) = consumer.filter(|_| self.location() != Location::Host) else {
            let waited = if self.device().is_none() { self.synchronize() } else { Ok(()) };
            return waited.map(|()| Consumer::Unnamed);
        };
        let stream = for_any_thread(stream)?;
        stream.submit(|submission| {
            submission.check_reach(self)?;
            self.declare(submission, access)
        })?;
        let allocation = self.view.memory.allocation().filter(|_| !self.is_empty());
        Ok(Consumer::Elsewhere {
            _loan: allocation.map(|it| Box::new(it.lend(stream, self.range_in(it), access))),
        })
    }
}

#[inline(never)]
fn begin_loan_at_home(allocation: &Allocation) {
    allocation.open_to_peers();
    allocation.tracker().lend_at_home();
}

impl Export {
    #[inline]
    fn new(tensor: Tensor, consumer: Consumer, mut flags: DlpackFlags) -> Self {
        if tensor.is_read_only {
            flags |= DlpackFlags::READ_ONLY;
        }
        flags.set(DlpackFlags::IS_SUBBYTE_TYPE_PADDED, tensor.is_padded());
        Self { device: tensor.location().to_dlpack(), tensor, consumer, flags }
    }

    /// Makes later uses, and the memory's reuse, follow what the consumer has queued.
    pub(crate) fn note_consumer(&self) -> Result<()> {
        let tensor = &self.tensor;
        let Some(allocation) = tensor.view.memory.allocation().filter(|_| !tensor.is_empty())
        else {
            return Ok(());
        };
        let range = || tensor.range_in(allocation);
        match &self.consumer {
            // The loan orders later uses after the consumer's.
            Consumer::AtHome { .. } | Consumer::Elsewhere { .. } => {}
            // Nothing of ours would ever synchronise the device for imported memory.
            Consumer::Unnamed if matches!(tensor.view.memory.owner, Owner::Foreign(_)) => {}
            // Consumers never name a stream for pinned memory. Holding it until the device is
            // synchronised would only let it pile up.
            Consumer::Unnamed if tensor.device().is_none() => {
                let is_read_only = self.flags.contains(DlpackFlags::READ_ONLY);
                let access = if is_read_only { Access::Read } else { Access::Write };
                allocation.note_use(&allocation.device().legacy_stream()?, range(), access);
            }
            Consumer::Unnamed => allocation.hold_until_synchronized(range())?,
        }
        Ok(())
    }
}

/// The error of an export that consumes its tensor, which gives that tensor back.
///
/// `?` turns it into an [`Error`]. [`Tensor::into_dlpack`] has an example.
#[derive(Debug, thiserror::Error)]
#[error("{}", self.0.0)]
pub struct ExportError(Box<(Error, Tensor)>);

impl ExportError {
    pub(crate) fn new(error: Error, tensor: Tensor) -> Self {
        Self(Box::new((error, tensor)))
    }

    /// The kind of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.0.kind()
    }

    /// Returns the error, and the tensor that was not exported.
    pub fn into_parts(self) -> (Error, Tensor) {
        *self.0
    }
}

impl From<ExportError> for Error {
    fn from(refused: ExportError) -> Self {
        refused.into_parts().0
    }
}
