//! Where an allocation came from, and how it goes back.

use gpu_core::internal::order::{Fence, Timeline, Tracker};
use gpu_core::{Device, Result};

use super::{MemoryKind, PendingWork};
use crate::pool::Receipt;

/// What frees an allocation's memory. Dropping it does so, in the order of the home stream.
pub(super) enum Owner {
    Pool(Receipt),
    Nobody(Device),
    Custom(Box<Custom>),
    Watched(Box<Watched>),
}

pub(super) struct Custom {
    pub home: Timeline,
    pub kind: MemoryKind,
    pub elsewhere: Vec<Fence>,
    pub release: Option<Box<dyn FnOnce(PendingWork) + Send + Sync>>,
    pub grant: Option<Grant>,
    /// The size that the memory can grow to in place, or 0.
    pub capacity: usize,
    pub on_drop: Option<OnDrop>,
}

/// Is called when the allocation is dropped, even if a graph still holds its memory.
pub(super) type OnDrop = Box<dyn FnOnce(&Tracker) + Send + Sync>;

/// Lets another device reach the memory.
pub(super) type Grant = Box<dyn Fn(&Device) -> Result<()> + Send + Sync>;

/// An owner with an `on_free` callback.
pub(super) struct Watched {
    // First, so that it runs before the address can be handed out again.
    pub _notice: Notice,
    pub owner: Owner,
}

pub(super) struct Notice(pub Option<Box<dyn FnOnce() + Send + Sync>>);

impl Owner {
    /// The memory's kind and device. It is a loop, since a recursive function is not inlined.
    #[inline]
    pub(super) fn place(&self) -> (MemoryKind, Device) {
        let mut owner = self;
        loop {
            owner = match owner {
                Self::Pool(receipt) => return (receipt.kind(), receipt.device()),
                Self::Nobody(device) => return (MemoryKind::Device, *device),
                Self::Custom(custom) => return (custom.kind, custom.home.device()),
                Self::Watched(watched) => &watched.owner,
            }
        }
    }

    pub(super) fn home(&self) -> Option<Timeline> {
        match self {
            Self::Pool(receipt) => receipt.home(),
            Self::Nobody(_) => None,
            Self::Custom(custom) => Some(custom.home.clone()),
            Self::Watched(watched) => watched.owner.home(),
        }
    }

    pub(super) fn receipt(&self) -> Option<&Receipt> {
        match self {
            Self::Pool(receipt) => Some(receipt),
            Self::Watched(watched) => watched.owner.receipt(),
            _ => None,
        }
    }

    pub(super) fn take_on_drop(&mut self) -> Option<OnDrop> {
        match self {
            Self::Custom(custom) => custom.on_drop.take(),
            Self::Watched(watched) => watched.owner.take_on_drop(),
            _ => None,
        }
    }

    pub(super) fn capacity(&self) -> usize {
        match self {
            Self::Custom(custom) => custom.capacity,
            _ => 0,
        }
    }

    pub(super) fn grant(&self, peer: &Device) -> Result<()> {
        match self {
            Self::Pool(receipt) => receipt.grant(peer),
            Self::Nobody(_) => Ok(()),
            Self::Custom(custom) => custom.grant.as_ref().map_or(Ok(()), |grant| grant(peer)),
            Self::Watched(watched) => watched.owner.grant(peer),
        }
    }

    #[cold]
    pub(super) fn open_to_peers(&self) {
        match self {
            Self::Pool(receipt) => receipt.open_to_peers(),
            Self::Watched(watched) => watched.owner.open_to_peers(),
            _ => crate::peers::grant_all(&self.place().1, |peer| self.grant(peer)),
        }
    }

    pub(super) fn release_after(self, elsewhere: Vec<Fence>) {
        match self {
            Self::Pool(receipt) => receipt.release_after(elsewhere),
            Self::Nobody(_) => {}
            Self::Custom(mut custom) => custom.elsewhere = elsewhere,
            Self::Watched(watched) => {
                let Watched { _notice: mut notice, owner } = *watched;
                // The memory goes back in order even if the adaptor's code panics.
                let outcome =
                    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| notice.give()));
                owner.release_after(elsewhere);
                outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            }
        }
    }
}

impl Drop for Custom {
    fn drop(&mut self) {
        if let Some(release) = self.release.take() {
            let elsewhere = std::mem::take(&mut self.elsewhere);
            release(PendingWork { home: self.home.clone(), elsewhere });
        }
    }
}

impl Notice {
    fn give(&mut self) {
        if let Some(notify) = self.0.take() {
            notify();
        }
    }
}

impl Drop for Notice {
    fn drop(&mut self) {
        self.give();
    }
}
