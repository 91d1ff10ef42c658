//! Bounding how many compiles run at once, by cores and by memory.

use std::fs;
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};

use gpu_core::internal::support::lock;

use super::plan::Plan;
use crate::fork::Inherit;

/// What one compiler may take. A CUTLASS GEMM for Sm90 takes 2.8 GB under NVRTC.
const CUTLASS_BYTES: u64 = 3 << 30;
const OTHER_BYTES: u64 = 512 << 20;

pub(crate) struct Permits {
    limit: OnceLock<usize>,
    taken: Mutex<Taken>,
    freed: Condvar,
}

#[derive(Default)]
struct Taken {
    compilers: usize,
    bytes: u64,
    /// The memory that was available when no compile ran.
    budget: u64,
}

/// The right to run one compile, until it is dropped.
pub(crate) struct Permit<'a> {
    permits: &'a Permits,
    compilers: usize,
    bytes: u64,
}

impl Permits {
    pub fn new(limit: Option<usize>) -> Self {
        Self {
            limit: limit.map(OnceLock::from).unwrap_or_default(),
            taken: Mutex::default(),
            freed: Condvar::new(),
        }
    }

    pub fn limit(&self) -> usize {
        *self.limit.get_or_init(crate::parallel::cores)
    }

    /// Blocks until there is room. One compile always has room.
    pub fn take(&self, plan: &Plan<'_>) -> Permit<'_> {
        let compilers = 1 + usize::from(plan.host.is_some());
        let each = if plan.options.program.cutlass.is_some() { CUTLASS_BYTES } else { OTHER_BYTES };
        self.take_from(compilers, each * compilers as u64, available_memory)
    }

    fn has_room(&self, taken: &Taken, compilers: usize, bytes: u64) -> bool {
        taken.compilers == 0
            || (taken.compilers + compilers <= self.limit() && taken.bytes + bytes <= taken.budget)
    }

    fn take_from(&self, compilers: usize, bytes: u64, available: fn() -> u64) -> Permit<'_> {
        let mut taken = self
            .freed
            .wait_while(lock(&self.taken), |taken| !self.has_room(taken, compilers, bytes))
            .unwrap_or_else(PoisonError::into_inner);
        if taken.compilers == 0 {
            taken.budget = available();
        }
        taken.compilers += compilers;
        taken.bytes += bytes;
        Permit { permits: self, compilers, bytes }
    }
}

impl Inherit for Permits {
    fn for_child(&self) -> Self {
        Self::new(self.limit.get().copied())
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let mut taken = lock(&self.permits.taken);
        taken.compilers -= self.compilers;
        taken.bytes -= self.bytes;
        self.permits.freed.notify_all();
    }
}

/// The least of what the machine has free and what this process's control groups allow.
fn available_memory() -> u64 {
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let field = |text: &str, name: &str| {
        text.lines()
            .find_map(|it| it.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    let machine = field(&read("/proc/meminfo"), "MemAvailable:").map(|kibibytes| kibibytes << 10);
    let room = |folder: &str, limit: &str, used: &str| {
        let used = field(&read(&format!("{folder}/memory.stat")), used).unwrap_or(0);
        Some(field(&read(&format!("{folder}/{limit}")), "")?.saturating_sub(used))
    };
    let groups = read("/proc/self/cgroup");
    let own =
        std::path::Path::new(groups.lines().find_map(|it| it.strip_prefix("0::")).unwrap_or("/"));
    let version_2 = own
        .ancestors()
        .map(|it| room(&format!("/sys/fs/cgroup{}", it.display()), "memory.max", "anon "));
    let version_1 = room("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ");
    version_2.chain([machine, version_1]).flatten().min().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many such compiles get a permit before one has to wait, with 100 bytes available.
    fn most_at_once(limit: usize, compilers: usize, bytes: u64) -> usize {
        let permits = Permits::new(Some(limit));
        let has_room = || permits.has_room(&lock(&permits.taken), compilers, bytes);
        let take = || has_room().then(|| permits.take_from(compilers, bytes, || 100));
        let mut held: Vec<_> = std::iter::from_fn(take).take(99).collect();
        let most = held.len();
        held.pop();
        assert!(has_room(), "a finished compile makes room for another");
        most
    }

    #[test]
    fn cores_and_memory_each_bound_the_compiles() {
        assert_eq!(most_at_once(3, 1, 1), 3);
        assert_eq!(most_at_once(5, 2, 1), 2);
        assert_eq!(most_at_once(8, 1, 25), 4);
        assert_eq!(most_at_once(8, 1, 40), 2);
        assert!((1..u64::MAX).contains(&available_memory()));
    }

    #[test]
    fn one_compile_always_has_room() {
        assert_eq!(most_at_once(8, 1, 1000), 1);
        assert_eq!(most_at_once(1, 2, 1), 1);
    }
}
