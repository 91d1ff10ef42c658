//! Threads that are kept, to run one borrowed job together.
//!
//! Not rayon's: a thread of the caller's own rayon pool would, while waiting for ours, pick up
//! another of its tasks, which may want the ring that this thread already holds.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{Sender, channel};
use std::thread;

use gpu_core::Result;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// The threads end when this is dropped.
pub(super) struct Crew {
    helpers: Vec<Sender<(Job<'static>, Sender<thread::Result<()>>)>>,
}

impl Crew {
    /// For jobs of up to `size` parts, of which the caller runs one.
    pub(super) fn new(size: usize) -> Result<Self> {
        let start = |part: usize| {
            let (helper, jobs) = channel::<(Job<'static>, Sender<_>)>();
            thread::Builder::new().name(format!("gpu-mem-copy-{part}")).spawn(move || {
                for (job, done) in jobs {
                    let _ = done.send(catch_unwind(AssertUnwindSafe(|| job(part))));
                }
            })?;
            Ok(helper)
        };
        Ok(Self { helpers: (1..size).map(start).collect::<Result<_>>()? })
    }

    /// Calls `job` with each number below `parts`, side by side, and waits for them all.
    pub(super) fn run(&self, parts: usize, job: Job<'_>) {
        // SAFETY: this function neither returns nor unwinds before every helper is done with it.
        let shared = unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) };
        let (done, outcomes) = channel();
        for helper in &self.helpers[..parts - 1] {
            let _ = helper.send((shared, done.clone()));
        }
        drop(done);
        let own = catch_unwind(AssertUnwindSafe(|| job(0)));
        if let Some(Err(panic)) =
            Vec::from_iter(outcomes).into_iter().chain([own]).find(|it| it.is_err())
        {
            resume_unwind(panic);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[test]
    fn every_part_runs_also_beside_a_panic() {
        let (crew, seen) = (Crew::new(4).unwrap(), AtomicUsize::new(0));
        for failing in [0, 2, 9] {
            let job = |part: usize| {
                seen.fetch_or(1 << part, SeqCst);
                assert_ne!(part, failing);
            };
            assert_eq!(catch_unwind(AssertUnwindSafe(|| crew.run(3, &job))).is_err(), failing < 3);
            assert_eq!(seen.swap(0, SeqCst), 0b111);
        }
    }
}
