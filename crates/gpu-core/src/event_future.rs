//! `.await` for events.
#![forbid(unsafe_code)]

use std::future::{Future, IntoFuture};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, LazyLock, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crate::poller::{Job, Pace, Poller};
use crate::sync::{Mutex, lock};
use crate::{Event, Result};

const PACE: Pace = Pace {
    spin: Duration::from_micros(100),
    shortest_pause: Duration::from_micros(25),
    age_divisor: 128,
    longest_pause: Duration::from_millis(2),
    pause_per_job: Duration::ZERO,
};

/// Waking a thread that has slept for long can take over 100 µs, on top of the poller's delay. So
/// during this first part of a wait the task is woken at every poll, and queries the event itself.
const WAKE_EARLY_UNTIL: Duration = Duration::from_millis(20);

/// The future behind `event.await`. It completes when the [`Event`] is done, or its work fails.
///
/// It works on any executor:
///
/// ```
/// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let event = stream.record()?;
/// pollster::block_on(async { (&event).await })?;
/// assert!(event.is_done()?);
/// # Ok::<(), gpu_core::Error>(())
/// ```
///
/// A background thread polls the event and wakes the task. It polls without a pause for the first
/// 100 µs, and then ever less often. So the task is late by some tens of microseconds plus under 1%
/// of the wait, and a long wait takes little of a core. During the first 20 ms the task may also be
/// woken before the event is done.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct EventFuture(Arc<Watch<Event>>);

trait Awaited: Send + Sync + 'static {
    fn is_done(&self) -> Result<bool>;
}

impl Awaited for Event {
    fn is_done(&self) -> Result<bool> {
        Event::is_done(self)
    }
}

#[derive(Debug)]
struct Watch<E> {
    event: E,
    since: Instant,
    /// Set while the poller has this watch.
    waker: Mutex<Option<Waker>>,
}

/// What the poller holds, so that dropping the future ends the polling.
struct Watched<E>(Weak<Watch<E>>);

impl<E: Awaited> Watch<E> {
    fn new(event: E) -> Arc<Self> {
        Arc::new(Self { event, since: Instant::now(), waker: Mutex::new(None) })
    }

    fn poll(
        self: &Arc<Self>,
        poller: &'static Poller<Watched<E>>,
        waker: &Waker,
    ) -> Poll<Result<()>> {
        if self.event.is_done()? {
            return Poll::Ready(Ok(()));
        }
        let previous = lock(&self.waker).replace(waker.clone());
        if previous.is_none() {
            poller.add(Watched(Arc::downgrade(self)))?;
        }
        Poll::Pending
    }
}

impl<E: Awaited> Job for Watched<E> {
    fn poll(self) -> Option<Self> {
        let watch = self.0.upgrade()?;
        let is_pending = matches!(watch.event.is_done(), Ok(false));
        // Under loom, whose runs must repeat, the time plays no part.
        let is_early =
            !cfg!(test) && (PACE.spin..WAKE_EARLY_UNTIL).contains(&watch.since.elapsed());
        // One executor's panic must not strand the tasks of the others.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            let waker = match is_pending {
                true => lock(&watch.waker).as_ref().filter(|_| is_early).cloned(),
                false => lock(&watch.waker).take(),
            };
            waker.map(Waker::wake)
        }));
        is_pending.then_some(self)
    }
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        EventFuture(Watch::new(self))
    }
}

impl IntoFuture for &Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        self.clone().into_future()
    }
}

impl Future for EventFuture {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        static POLLER: LazyLock<Poller<Watched<Event>>> =
            LazyLock::new(|| Poller::new("gpu-core-events", PACE));
        self.0.poll(&POLLER, context.waker())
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
            let poller = Box::leak(Box::new(Poller::new("test", PACE)));
            for _ in 0..2 {
                let (watch, task) =
                    (Watch::new(AtomicBool::new(false)), Arc::new(Task(Notify::new())));
                assert!(watch.poll(poller, Waker::noop()).is_pending());
                assert!(watch.poll(poller, &task.clone().into()).is_pending());
                watch.event.store(true, Ordering::Release);
                task.0.wait();
                assert!(watch.poll(poller, Waker::noop()).is_ready());
            }
        });
    }
}
