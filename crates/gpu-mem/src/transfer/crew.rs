//! Threads that are kept, and help with borrowed jobs in turn.
//!
//! Not rayon's: a thread of the caller's own rayon pool would, while waiting for ours, pick up
//! another of its tasks, which may want memory that this thread has claimed.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use gpu_core::Result;
use gpu_core::internal::support::lock;

/// The helpers of a short copy end within this time of its caller, and waking a caller that sleeps
/// would add a tenth to that copy.
const WORTH_POLLING: Duration = Duration::from_micros(500);

/// Does some of a job, and gives whether any is left.
type Turn<'a> = &'a (dyn Fn() -> bool + Sync);

/// The threads end when this is dropped.
pub(super) struct Crew(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    help_wanted: Condvar,
    job_left: Condvar,
}

#[derive(Default)]
struct State {
    /// The job that has gone longest without a new helper is first.
    jobs: VecDeque<Job>,
    next_id: u64,
    is_closed: bool,
}

struct Job {
    id: u64,
    turn: Turn<'static>,
    /// The most threads that may help at once. It is 0 once nothing is left.
    wanted: usize,
    helping: usize,
    panic: Option<Box<dyn Any + Send>>,
}

impl State {
    fn position(&self, id: u64) -> usize {
        self.jobs.iter().position(|job| job.id == id).expect("a job stays until its helpers leave")
    }

    fn job(&mut self, id: u64) -> &mut Job {
        let position = self.position(id);
        &mut self.jobs[position]
    }

    fn join_next(&mut self) -> Option<(u64, Turn<'static>)> {
        let position = self.jobs.iter().position(|job| job.helping < job.wanted)?;
        self.jobs.rotate_left(position + 1);
        let job = self.jobs.back_mut()?;
        job.helping += 1;
        Some((job.id, job.turn))
    }
}

impl Shared {
    fn help(&self, before_sleep: fn()) {
        let (mut state, mut has_worked) = (lock(&self.state), false);
        while !state.is_closed {
            let Some((id, turn)) = state.join_next() else {
                state = if std::mem::take(&mut has_worked) {
                    drop(state);
                    before_sleep();
                    lock(&self.state)
                } else {
                    self.help_wanted.wait(state).unwrap_or_else(PoisonError::into_inner)
                };
                continue;
            };
            drop(state);
            has_worked = true;
            let outcome = catch_unwind(AssertUnwindSafe(turn));
            state = lock(&self.state);
            let job = state.job(id);
            job.helping -= 1;
            if !matches!(outcome, Ok(true)) {
                job.wanted = 0;
            }
            job.panic = job.panic.take().or(outcome.err());
            if job.helping == 0 {
                self.job_left.notify_all();
            }
        }
    }
}

impl Crew {
    /// A thread that runs out of work calls `before_sleep`, for which no job waits.
    pub(super) fn new(threads: usize, before_sleep: fn()) -> Result<Self> {
        let crew = Self(Arc::default());
        for number in 1..=threads {
            let (shared, name) = (crew.0.clone(), format!("gpu-mem-copy-{number}"));
            thread::Builder::new().name(name).spawn(move || shared.help(before_sleep))?;
        }
        Ok(crew)
    }

    /// Calls `own`. Meanwhile up to `helpers` threads call `turn`, until it gives `false`.
    /// They may all be busy, so `own` has to be able to do the whole job.
    pub(super) fn run(&self, helpers: usize, turn: Turn<'_>, own: impl FnOnce()) {
        // SAFETY: this function neither returns nor unwinds before every helper is done with it.
        let turn = unsafe { std::mem::transmute::<Turn<'_>, Turn<'static>>(turn) };
        let mut state = lock(&self.0.state);
        let id = state.next_id;
        state.next_id += 1;
        state.jobs.push_front(Job { id, turn, wanted: helpers, helping: 0, panic: None });
        drop(state);
        (0..helpers).for_each(|_| self.0.help_wanted.notify_one());

        let own = catch_unwind(AssertUnwindSafe(own));

        let mut state = lock(&self.0.state);
        state.job(id).wanted = 0;
        let start = Instant::now();
        while state.job(id).helping > 0 {
            if start.elapsed() < WORTH_POLLING {
                drop(state);
                thread::yield_now();
                state = lock(&self.0.state);
            } else {
                state = self.0.job_left.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
        }
        let position = state.position(id);
        let panic = state.jobs.remove(position).and_then(|job| job.panic);
        drop(state);
        if let Some(panic) = own.err().or(panic) {
            resume_unwind(panic);
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        lock(&self.0.state).is_closed = true;
        self.0.help_wanted.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[test]
    fn every_helper_ends_its_turn_also_beside_a_panic() {
        let crew = Crew::new(3, || ()).unwrap();
        for failing in [0, 2, 9] {
            let (all_in, next, ended) = (Barrier::new(3), AtomicUsize::new(1), AtomicUsize::new(0));
            let part = |number: usize| {
                all_in.wait();
                ended.fetch_add(1, SeqCst);
                assert_ne!(number, failing);
                false
            };
            let run = || crew.run(2, &|| part(next.fetch_add(1, SeqCst)), || _ = part(0));
            assert_eq!(catch_unwind(AssertUnwindSafe(run)).is_err(), failing < 3);
            assert_eq!(ended.into_inner(), 3);
        }
    }

    #[test]
    fn a_helper_on_its_way_to_sleep_holds_up_no_job_and_misses_none() {
        static TIDYING: Barrier = Barrier::new(2);
        let crew = Crew::new(1, || (0..2).for_each(|_| _ = TIDYING.wait())).unwrap();
        let both_in = Barrier::new(2);
        let meet = || {
            both_in.wait();
            false
        };
        crew.run(1, &meet, || _ = meet());
        TIDYING.wait();
        // The helper is between its two waits, so it does not hear the call for help.
        crew.run(1, &meet, || {
            TIDYING.wait();
            assert!(!meet());
        });
        (0..2).for_each(|_| _ = TIDYING.wait());
    }

    #[test]
    fn a_job_is_helped_while_an_endless_one_runs() {
        let crew = Crew::new(1, || ()).unwrap();
        let [first, second] = [(); 2].map(|()| AtomicBool::new(false));
        let note = |helped: &AtomicBool| {
            helped.store(true, SeqCst);
            true
        };
        let wait_for = |helped: &AtomicBool| {
            while !helped.load(SeqCst) {
                thread::yield_now();
            }
        };
        crew.run(1, &|| note(&first), || {
            wait_for(&first);
            crew.run(1, &|| note(&second), || wait_for(&second));
        });
    }
}
