//! A thread that polls for the end of device work, and exits when it is idle.
//!
//! A host callback would need no thread, but it wakes later than this does, stalls its stream, may
//! not call CUDA, and never runs once the context has failed.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::num::NonZero;
use std::time::{Duration, Instant};

use crate::Result;
use crate::sync::{Condvar, Mutex, lock, pause_while, thread};

const IDLE_BEFORE_EXIT: Duration = Duration::from_secs(1);

/// Something to be done once some work has ended.
pub trait Job: Send + Sized {
    /// Runs the job if its work has ended. Otherwise returns it, to be polled again.
    fn poll(self) -> Option<Self>;
}

/// How often a job is polled. The older it is, the less often.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// A job younger than this is polled with no pause, since a sleep would overshoot.
    pub spin: Duration,
    /// After `spin`, the pause is this plus the job's age divided by `age_divisor`.
    pub shortest_pause: Duration,
    /// How slowly the pause grows with the job's age.
    pub age_divisor: u32,
    /// The longest pause, unless `pause_per_job` asks for more.
    pub longest_pause: Duration,
    /// A pause is at least this for each job that waits, which bounds the thread's share of a core.
    pub pause_per_job: Duration,
}

impl Pace {
    fn pause_at(&self, age: Duration, jobs: usize) -> Duration {
        if age < self.spin {
            return Duration::ZERO;
        }
        let pause = (self.shortest_pause + age / self.age_divisor).min(self.longest_pause);
        pause.max(self.pause_per_job.saturating_mul(jobs.try_into().unwrap_or(u32::MAX)))
    }
}

/// Polls jobs on a thread of its own.
pub struct Poller<J> {
    name: &'static str,
    pace: Pace,
    inbox: Mutex<Inbox<J>>,
    arrived: Condvar,
}

struct Inbox<J> {
    /// The new jobs, each with the time when it was added.
    jobs: Vec<(Instant, J)>,
    is_running: bool,
}

impl<J: Job> Poller<J> {
    /// A poller whose thread has this name, and starts when the first job is added.
    pub fn new(name: &'static str, pace: Pace) -> Self {
        let inbox = Mutex::new(Inbox { jobs: Vec::new(), is_running: false });
        Self { name, pace, inbox, arrived: Condvar::new() }
    }

    /// Polls `job` until it is done. If no thread can be started, it is kept for the next call.
    pub fn add(&'static self, job: J) -> Result<()> {
        let mut inbox = lock(&self.inbox);
        inbox.jobs.push((Instant::now(), job));
        if !inbox.is_running {
            thread::Builder::new().name(self.name.into()).spawn(|| self.run_until_idle())?;
            inbox.is_running = true;
        }
        drop(inbox);
        self.arrived.notify_one();
        Ok(())
    }

    fn run_until_idle(&self) {
        // Linux may otherwise prolong each pause by 50 µs. A refusal costs only that.
        let _ = rustix::thread::set_current_timer_slack(NonZero::new(1000));
        // Keyed by when each job is due, and by a number that separates jobs due at the same time.
        let (mut waiting, mut numbers) = (BTreeMap::<(Instant, u64), _>::new(), 0..);
        let mut last_busy = Instant::now();
        loop {
            let due =
                waiting.first_key_value().map_or(last_busy + IDLE_BEFORE_EXIT, |(key, _)| key.0);
            let pause = due.saturating_duration_since(Instant::now());
            let mut inbox = pause_while(&self.arrived, &self.inbox, pause, |it| it.jobs.is_empty());
            // Under loom, whose runs must repeat, everything is due at once.
            let now = Instant::now() + if cfg!(test) { IDLE_BEFORE_EXIT } else { Duration::ZERO };
            let mut ready = std::mem::take(&mut inbox.jobs);
            if ready.is_empty() && waiting.is_empty() {
                inbox.is_running = now < due;
                match inbox.is_running {
                    true => continue,
                    false => return,
                }
            }
            drop(inbox);
            while let Some(first) = waiting.first_entry().filter(|first| first.key().0 <= now) {
                ready.push(first.remove());
            }
            let pending: Vec<_> =
                ready.into_iter().filter_map(|(since, job)| Some((since, job.poll()?))).collect();
            last_busy = Instant::now();
            let jobs = waiting.len() + pending.len();
            for ((since, job), number) in pending.into_iter().zip(&mut numbers) {
                waiting.insert(
                    (last_busy + self.pace.pause_at(last_busy - since, jobs), number),
                    (since, job),
                );
            }
        }
    }
}

impl<J> std::fmt::Debug for Poller<J> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Poller").field(&self.name).finish()
    }
}
