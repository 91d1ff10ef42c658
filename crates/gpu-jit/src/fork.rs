//! What a forked child does with the state that it inherits.
//!
//! Only the thread that forked goes on in the child, so whatever another held stays held, and every
//! descriptor is shared with the parent. A child therefore never uses or drops inherited state:
//!
//! | State | In the child |
//! |---|---|
//! | A cache's tiers and locks: [`PerProcess`] | Made anew on first use |
//! | A file with locks on it: [`OwnFile`] | Closed at once, so that the locks end with the parent |
//! | A library with locks of its own: [`Section`] | An error, if a thread was inside |

use std::cell::Cell;
use std::fs::{File, OpenOptions};
use std::io;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};

use gpu_core::internal::support::lock;
use gpu_core::{Result, fail};

static GENERATION: AtomicU32 = AtomicU32::new(0);
static OWN_FILES: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static DURING_FORK: Cell<Option<ManuallyDrop<MutexGuard<'static, Vec<RawFd>>>>> =
        const { Cell::new(None) };
}

/// How many forks lie between this process and the one that first called this.
fn generation() -> u32 {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.load(Ordering::Relaxed) && !IS_WATCHING.swap(true, Ordering::Relaxed) {
        // SAFETY: the handlers neither allocate nor unwind, and release the lock that they take.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    GENERATION.load(Ordering::Relaxed)
}

extern "C" fn before_fork() {
    DURING_FORK.set(Some(ManuallyDrop::new(lock(&OWN_FILES))));
}

extern "C" fn in_parent() {
    drop(DURING_FORK.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    if let Some(mut files) = DURING_FORK.take().map(ManuallyDrop::into_inner) {
        // SAFETY: each is open, and its `OwnFile` is neither used nor closed in a child.
        files.drain(..).for_each(|file| unsafe { rustix::io::close(file) });
    }
}

/// State that a forked child replaces with a copy of its own.
pub(crate) trait Inherit: Send + Sync {
    /// Makes the child's copy. It must not wait for a lock, whose holder may not exist in the
    /// child.
    fn for_child(&self) -> Self;
}

/// Dereferences to this process's value. An inherited one is leaked.
pub(crate) struct PerProcess<T>(AtomicPtr<(u32, T)>, PhantomData<T>);

impl<T> PerProcess<T> {
    pub fn new(value: T) -> Self {
        Self(AtomicPtr::new(Box::into_raw(Box::new((generation(), value)))), PhantomData)
    }
}

impl<T: Inherit> Deref for PerProcess<T> {
    type Target = T;

    fn deref(&self) -> &T {
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: a value that was stored is freed only when `self` is dropped.
            let (made_in, value) = unsafe { &*current };
            if *made_in == generation() {
                return value;
            }
            let own = Box::into_raw(Box::new((generation(), value.for_child())));
            if self.0.compare_exchange(current, own, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread was first, so nobody else has seen this box.
                drop(unsafe { Box::from_raw(own) });
            }
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and no reference to it outlives `self`.
        let value = unsafe { Box::from_raw(*self.0.get_mut()) };
        if value.0 != generation() {
            std::mem::forget(value);
        }
    }
}

/// A file that no child keeps open. Its locks belong to the open file description, so a child's
/// descriptor would keep them after the parent's death.
pub(crate) struct OwnFile {
    file: ManuallyDrop<File>,
    generation: u32,
}

impl OwnFile {
    pub fn open(options: &OpenOptions, path: &Path) -> io::Result<Self> {
        let generation = generation();
        let mut files = lock(&OWN_FILES);
        let mut file = options.open(path)?;
        // Whatever is printed to a standard stream that was closed must not land in the file.
        if file.as_raw_fd() <= libc::STDERR_FILENO {
            file = file.try_clone()?;
        }
        files.push(file.as_raw_fd());
        Ok(Self { file: ManuallyDrop::new(file), generation })
    }
}

impl Deref for OwnFile {
    type Target = File;

    fn deref(&self) -> &File {
        &self.file
    }
}

impl Drop for OwnFile {
    fn drop(&mut self) {
        if self.generation == generation() {
            let mut files = lock(&OWN_FILES);
            files.retain(|it| *it != self.file.as_raw_fd());
            // SAFETY: this is `drop`, so the file is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

/// Marks code, such as a library, that takes locks of its own. If a process forks while a thread is
/// inside, the child's `enter` fails, since those locks would never be released.
pub(crate) struct Section {
    name: &'static str,
    /// A generation in the upper half, and how many of its threads are inside in the lower.
    state: AtomicU64,
}

pub(crate) struct Inside<'a>(&'a Section);

impl Section {
    pub const fn new(name: &'static str) -> Self {
        Self { name, state: AtomicU64::new(0) }
    }

    pub fn enter(&self) -> Result<Inside<'_>> {
        let own = u64::from(generation());
        let entered = |state: u64| match (state >> 32 == own, state as u32) {
            (true, _) => Some(state + 1),
            (false, 0) => Some(own << 32 | 1),
            (false, _) => None,
        };
        if self.state.fetch_update(Ordering::AcqRel, Ordering::Acquire, entered).is_err() {
            fail!(
                Unsupported,
                "this process was forked while another thread was inside {}, which cannot work \
                 here; start a new program instead, or fork before that thread starts",
                self.name
            );
        }
        Ok(Inside(self))
    }
}

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        self.0.state.fetch_sub(1, Ordering::AcqRel);
    }
}
