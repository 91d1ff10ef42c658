//! Device addresses, and the host pages behind them.
//!
//! Device addresses lie where the host can have none, so a host access to one crashes.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::constants::*;
use crate::{Status, misuse};

const FIRST_DEVICE_ADDRESS: u64 = 1 << 58;
/// Device bytes are stored XOR this, so new memory is not zero and yet costs no host page.
const SCRAMBLE: u8 = 0xa5;

/// Host pages that stand for some memory.
pub struct Pages {
    pub start: u64,
    pub len: u64,
    /// The device whose capacity they count against.
    pub device: Option<u32>,
    pub file: Mutex<Option<OwnedFd>>,
    /// Set for pages that `cuMemCreate` made with the flag for GPUDirect RDMA.
    pub is_rdma_capable: AtomicBool,
    /// Set for the program's own pages, which it has registered.
    pub is_borrowed: bool,
}

impl Pages {
    pub fn borrowed(start: u64, len: u64) -> Arc<Self> {
        let (file, is_rdma_capable) = Default::default();
        Arc::new(Self { start, len, device: None, file, is_rdma_capable, is_borrowed: true })
    }

    pub fn new(len: u64, device: Option<u32>) -> Status<Arc<Self>> {
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel picks the address.
        let start =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len as usize, access, flags) };
        let start = start.map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)? as u64;
        Ok(Arc::new(Self {
            start,
            len,
            device,
            file: Mutex::default(),
            is_rdma_capable: false.into(),
            is_borrowed: false,
        }))
    }

    /// Puts `file`'s pages in the place of these.
    pub fn back_with(&self, file: OwnedFd) {
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the range is this value's own mapping.
        unsafe {
            mm::mmap(self.start as *mut _, self.len as usize, access, flags, file.as_fd(), 0)
        }
        .unwrap();
        *self.file.lock().unwrap() = Some(file);
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if !self.is_borrowed {
            // SAFETY: the range is this value's own mapping.
            unsafe { mm::munmap(self.start as *mut _, self.len as usize) }.unwrap();
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Allocated,
    Managed,
    Pinned,
    Opened,
    /// A variable of a module.
    Global,
    FromPool(usize),
    Mapped,
}

/// What wants to reach memory.
#[derive(Clone, Copy)]
pub enum User {
    /// A device, which needs access to another's memory.
    Device(u32),
    /// A copy on that device's stream. It needs no access to what `cuMemAlloc` gave.
    Copy(u32),
    /// A copy that names both contexts, and needs no access at all.
    PeerCopy,
}

pub struct Mapping {
    pub pages: Arc<Pages>,
    pub origin: Origin,
    pub device: u32,
    /// For `Mapped`: a bit for each device that was given access.
    pub access: u32,
}

#[derive(Default)]
pub struct AddressSpace {
    pub mappings: BTreeMap<u64, Mapping>,
    /// Start to size.
    pub reservations: BTreeMap<u64, u64>,
    pub handles: BTreeMap<usize, Arc<Pages>>,
    /// Each driver pool's device, and a bit for each device with access.
    pub pools: BTreeMap<usize, (u32, u32)>,
    /// Pairs of a device and a peer that it may reach.
    pub peers: BTreeSet<(u32, u32)>,
    used: u64,
}

impl AddressSpace {
    /// Each range touches the one before, as the driver's may.
    pub fn new_addresses(&mut self, len: u64, alignment: u64) -> u64 {
        let start = self.used.next_multiple_of(alignment);
        self.used = start + len;
        FIRST_DEVICE_ADDRESS + start
    }

    pub fn used_bytes(&self, device: Option<u32>) -> u64 {
        let all = self.mappings.values().map(|it| &it.pages).chain(self.handles.values());
        let counted = all.filter(|pages| device.is_none() || pages.device == device);
        BTreeMap::from_iter(counted.map(|pages| (pages.start, pages.len))).values().sum()
    }

    pub fn find(&self, address: u64) -> Option<(u64, &Mapping)> {
        let (start, mapping) = self.mappings.range(..=address).next_back()?;
        (address - start < mapping.pages.len).then_some((*start, mapping))
    }

    pub fn remove(&mut self, address: u64) {
        self.mappings.remove(&address).unwrap_or_else(|| misuse("freed twice"));
    }

    /// The pinned allocation that holds `address`, if one does.
    pub fn pinned(&self, address: u64) -> Option<&Arc<Pages>> {
        self.find(address).filter(|it| it.1.origin == Origin::Pinned).map(|it| &it.1.pages)
    }

    /// Whether `user` can reach the whole range.
    pub fn check(&self, address: u64, len: u64, user: User) -> Status {
        let mut next = address;
        while next >= FIRST_DEVICE_ADDRESS && next < address + len {
            let (start, mapping) = self.find(next).ok_or(CUDA_ERROR_INVALID_VALUE)?;
            let device = match user {
                User::Copy(_) if mapping.origin == Origin::Allocated => mapping.device,
                User::Device(device) | User::Copy(device) => device,
                User::PeerCopy => mapping.device,
            };
            let reachable = match mapping.origin {
                Origin::Mapped => mapping.access & 1 << device != 0,
                Origin::FromPool(pool) => self.pools[&pool].1 & 1 << device != 0,
                Origin::Managed => true,
                _ => device == mapping.device || self.peers.contains(&(device, mapping.device)),
            };
            // Only mapped pages form one range with their neighbours.
            if !reachable || (next != address && mapping.origin != Origin::Mapped) {
                return Err(CUDA_ERROR_INVALID_VALUE);
            }
            next = start + mapping.pages.len;
        }
        Ok(())
    }

    /// The host bytes at `address`, up to `len` of them, and what they are stored XOR.
    fn piece<'a>(&self, address: u64, len: u64) -> (&'a mut [u8], u8) {
        let (host, len, scramble) = match self.find(address) {
            _ if address < FIRST_DEVICE_ADDRESS => (address, len, 0),
            Some((start, Mapping { pages, .. })) => {
                (pages.start + address - start, len.min(start + pages.len - address), SCRAMBLE)
            }
            None => misuse(format!("work touches {address:#x}, which is not mapped")),
        };
        // SAFETY: it is in our pages, or is host memory that the caller of a copy vouched for.
        (unsafe { std::slice::from_raw_parts_mut(host as *mut u8, len as usize) }, scramble)
    }

    pub fn copy(&self, to: u64, from: u64, len: u64) {
        if to < from + len && from < to + len {
            misuse("a copy overlaps itself");
        }
        let mut done = 0;
        while done < len {
            let (target, a) = self.piece(to + done, len - done);
            let (source, b) = self.piece(from + done, target.len() as u64);
            target.iter_mut().zip(&*source).for_each(|(target, source)| *target = source ^ a ^ b);
            done += source.len() as u64;
        }
    }

    pub fn set(&self, to: u64, word: &[u8], count: u64) {
        let (mut done, len) = (0, word.len() as u64 * count);
        while done < len {
            let (target, scramble) = self.piece(to + done, len - done);
            let stored: Vec<_> = word.iter().map(|byte| byte ^ scramble).collect();
            let block = stored.repeat(1024);
            target.chunks_mut(block.len()).for_each(|it| it.copy_from_slice(&block[..it.len()]));
            done += target.len() as u64;
        }
    }
}
