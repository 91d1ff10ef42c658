//! `.await` for events.
//!
//! One thread polls all awaited events. A host callback would be prompter, but it stalls its
//! stream, and never runs once the context has failed, which would leave the task hanging.

use std::future::{Future, IntoFuture};
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crate::error::lock;
use crate::{Event, Result};

const SHORTEST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);
const IDLE_BEFORE_EXIT: Duration = Duration::from_secs(1);

/// Completes when an [`Event`] is done, or with the error that ended its work.
///
/// A background thread wakes it, late by at most an eighth of the wait, or about a millisecond.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct EventFuture(Arc<Watch>);

#[derive(Debug)]
struct Watch {
    event: Event,
    /// Set while the poller has this watch.
    waker: Mutex<Option<Waker>>,
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        EventFuture(Arc::new(Watch { event: self, waker: Mutex::new(None) }))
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
        if self.0.event.is_done()? {
            return Poll::Ready(Ok(()));
        }
        let previous = lock(&self.0.waker).replace(context.waker().clone());
        if previous.is_none() {
            hand_to_poller(Arc::downgrade(&self.0))?;
        }
        Poll::Pending
    }
}

struct Inbox {
    watches: Vec<Weak<Watch>>,
    poller_runs: bool,
}

static INBOX: Mutex<Inbox> = Mutex::new(Inbox { watches: Vec::new(), poller_runs: false });
static ARRIVED: Condvar = Condvar::new();

fn hand_to_poller(watch: Weak<Watch>) -> Result<()> {
    let mut inbox = lock(&INBOX);
    if !inbox.poller_runs {
        std::thread::Builder::new().name("gpu-core-events".into()).spawn(poll_until_idle)?;
        inbox.poller_runs = true;
    }
    inbox.watches.push(watch);
    ARRIVED.notify_one();
    Ok(())
}

fn poll_until_idle() {
    let mut watches = Vec::new();
    let mut newest = Instant::now();
    loop {
        let pause = match watches.is_empty() {
            true => IDLE_BEFORE_EXIT,
            false => (newest.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
        };
        let (mut inbox, _) = ARRIVED
            .wait_timeout_while(lock(&INBOX), pause, |inbox| inbox.watches.is_empty())
            .unwrap_or_else(PoisonError::into_inner);
        if !inbox.watches.is_empty() {
            watches.append(&mut inbox.watches);
            newest = Instant::now();
        } else if watches.is_empty() {
            inbox.poller_runs = false;
            return;
        }
        drop(inbox);
        watches.retain(|watch| watch.upgrade().is_some_and(|watch| !wake_if_over(&watch)));
    }
}

fn wake_if_over(watch: &Watch) -> bool {
    if matches!(watch.event.is_done(), Ok(false)) {
        return false;
    }
    let waker = lock(&watch.waker).take();
    // One executor's panic must not strand the tasks of the others.
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| waker.map(Waker::wake)));
    true
}
