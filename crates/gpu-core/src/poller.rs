//! One thread that polls all awaited events, and exits when it is idle.
//!
//! A host callback would be prompter, but it stalls its stream, and never runs once the context
//! has failed, which would leave the task hanging.
#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use crate::Result;
use crate::sync::{Condvar, Mutex, lock, pause_while, thread};

const SHORTEST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);
const IDLE_BEFORE_EXIT: Duration = Duration::from_secs(1);

pub(crate) trait Awaited: Send + Sync {
    fn is_done(&self) -> Result<bool>;
}

#[derive(Debug)]
pub(crate) struct Watch<E> {
    event: E,
    /// Set while the poller has this watch.
    waker: Mutex<Option<Waker>>,
}

impl<E: Awaited> Watch<E> {
    pub(crate) fn new(event: E) -> Arc<Self> {
        Arc::new(Self { event, waker: Mutex::new(None) })
    }

    fn wake_if_over(&self) -> bool {
        if matches!(self.event.is_done(), Ok(false)) {
            return false;
        }
        let waker = lock(&self.waker).take();
        // One executor's panic must not strand the tasks of the others.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| waker.map(Waker::wake)));
        true
    }
}

pub(crate) struct Poller<E> {
    inbox: Mutex<Inbox<E>>,
    arrived: Condvar,
}

struct Inbox<E> {
    watches: Vec<Weak<Watch<E>>>,
    is_running: bool,
}

impl<E: Awaited> Poller<E> {
    pub(crate) fn new() -> Self {
        let inbox = Mutex::new(Inbox { watches: Vec::new(), is_running: false });
        Self { inbox, arrived: Condvar::new() }
    }

    pub(crate) fn poll(&'static self, watch: &Arc<Watch<E>>, waker: &Waker) -> Poll<Result<()>> {
        if watch.event.is_done()? {
            return Poll::Ready(Ok(()));
        }
        let previous = lock(&watch.waker).replace(waker.clone());
        if previous.is_none() {
            self.take_on(Arc::downgrade(watch))?;
        }
        Poll::Pending
    }

    fn take_on(&'static self, watch: Weak<Watch<E>>) -> Result<()> {
        let mut inbox = lock(&self.inbox);
        if !inbox.is_running {
            thread::Builder::new()
                .name("gpu-core-events".into())
                .spawn(|| self.run_until_idle())?;
            inbox.is_running = true;
        }
        inbox.watches.push(watch);
        self.arrived.notify_one();
        Ok(())
    }

    fn run_until_idle(&self) {
        let mut watches = Vec::new();
        let mut newest = Instant::now();
        loop {
            let pause = match watches.is_empty() {
                true => IDLE_BEFORE_EXIT,
                false => (newest.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
            };
            let mut inbox =
                pause_while(&self.arrived, &self.inbox, pause, |inbox| inbox.watches.is_empty());
            if !inbox.watches.is_empty() {
                watches.append(&mut inbox.watches);
                newest = Instant::now();
            } else if watches.is_empty() {
                inbox.is_running = false;
                return;
            }
            drop(inbox);
            watches.retain(|watch| watch.upgrade().is_some_and(|watch| !watch.wake_if_over()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Wake;

    use loom::sync::Notify;
    use loom::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    impl Awaited for AtomicBool {
        fn is_done(&self) -> Result<bool> {
            Ok(self.load(Ordering::Acquire))
        }
    }

    struct Task(Notify);

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.notify();
        }
    }

    /// The second event comes while the thread runs, exits or has exited. A lost wake-up deadlocks.
    #[test]
    fn the_newest_waker_of_each_event_is_woken() {
        loom::model(|| {
            let poller: &Poller<AtomicBool> = Box::leak(Box::new(Poller::new()));
            for _ in 0..2 {
                let (watch, task) =
                    (Watch::new(AtomicBool::new(false)), Arc::new(Task(Notify::new())));
                assert!(poller.poll(&watch, Waker::noop()).is_pending());
                assert!(poller.poll(&watch, &task.clone().into()).is_pending());
                watch.event.store(true, Ordering::Release);
                task.0.wait();
                assert!(poller.poll(&watch, Waker::noop()).is_ready());
            }
        });
    }
}
