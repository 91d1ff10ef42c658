//! Telling whether the headers held still while a compiler read them.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::stamp::{LONGEST_TICK, SECOND, changed, modified, now};
use crate::file_system::is_local;

/// A file time further ahead than this is not a file server's drift. It was set long ago by a wrong
/// clock, and does not mean a recent edit.
const LARGEST_DRIFT: i128 = 3600 * SECOND;

/// Enough naps to outlast the kernel clock's longest tick. It bounds the wait if the clock is set
/// back.
const MAX_NAPS: usize = 100;

/// The time and the state of the search folders just before a compile.
pub(crate) struct Watch {
    start: i128,
    /// Whether the files' times come from this machine's clock.
    is_local: bool,
    roots: Vec<Root>,
}

struct Root {
    identity: Option<(u64, u64, u32)>,
    /// `None` if they could not be listed.
    names: Option<HashSet<OsString>>,
}

fn identity(path: &str) -> Option<(u64, u64, u32)> {
    fs::metadata(path).ok().map(|it| (it.dev(), it.ino(), it.mode()))
}

impl Watch {
    /// Blocks for up to one tick of the kernel's clock, after which any edit has a later time.
    pub fn start(roots: &[String]) -> Self {
        let start = now();
        let describe = |path: &String| {
            let names =
                fs::read_dir(path).and_then(|all| all.map(|it| Ok(it?.file_name())).collect());
            Root { identity: identity(path), names: names.ok() }
        };
        let is_local = roots.iter().all(|root| is_local(Path::new(root)).unwrap_or(true));
        let roots: Vec<_> = roots.iter().map(describe).collect();
        for _ in 0..if roots.is_empty() { 0 } else { MAX_NAPS } {
            let tick = clock_gettime(ClockId::RealtimeCoarse);
            if i128::from(tick.tv_sec) * SECOND + i128::from(tick.tv_nsec) > start {
                break;
            }
            std::thread::sleep(Duration::from_micros(250));
        }
        Self { start, is_local, roots }
    }

    /// Whether the file may have changed since the start.
    pub(super) fn doubts(&self, file: &Metadata) -> bool {
        let is_precise = self.is_local && file.ctime_nsec() != 0;
        let earliest = if is_precise { self.start } else { self.start - LONGEST_TICK };
        (earliest..now() + LARGEST_DRIFT).contains(&changed(file))
    }

    /// Whether a folder or a link on the way to a header may have been put there since the start.
    pub(super) fn doubts_step(&self, step: &Metadata) -> bool {
        // A new name inside a folder sets both of its times; moving the folder sets only one.
        self.doubts(step) && (!step.is_dir() || changed(step) != modified(step))
    }

    /// Whether `name` is known not to have been in that root at the start.
    pub(super) fn lacked(&self, root: u32, name: &str) -> bool {
        let names = self.roots.get(root as usize).and_then(|root| root.names.as_ref());
        names.is_some_and(|names| !names.contains(OsStr::new(name)))
    }

    pub(super) fn roots_moved(&self, roots: &[String]) -> bool {
        roots.iter().zip(&self.roots).any(|(path, root)| identity(path) != root.identity)
    }
}
