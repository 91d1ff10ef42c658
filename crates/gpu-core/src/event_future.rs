//! `.await` for events.

use std::future::{Future, IntoFuture};
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};

use crate::poller::{Awaited, Poller, Watch};
use crate::{Event, Result};

/// Completes when an [`Event`] is done, or with the error that ended its work.
///
/// A background thread wakes it, late by at most an eighth of the wait, or about a millisecond.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct EventFuture(Arc<Watch<Event>>);

impl Awaited for Event {
    fn is_done(&self) -> Result<bool> {
        Event::is_done(self)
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
        static POLLER: LazyLock<Poller<Event>> = LazyLock::new(Poller::new);
        POLLER.poll(&self.0, context.waker())
    }
}
