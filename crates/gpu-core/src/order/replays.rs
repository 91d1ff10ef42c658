//! What memory keeps for the graphs that hold it.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::{Access, Timeline};

/// A stream on which another library may queue work on the memory at any time.
#[derive(Clone, Debug)]
pub struct StandingUser {
    /// The order of that work.
    pub timeline: Timeline,
    /// The bytes that it has.
    pub range: Range<usize>,
    /// The most that it does.
    pub access: Access,
    /// It counts while this lives, or with none for good.
    pub lasts: Option<Weak<dyn Any + Send + Sync>>,
}

impl StandingUser {
    fn has_ended(&self) -> bool {
        self.lasts.as_ref().is_some_and(|token| token.strong_count() == 0)
    }

    fn is_same(&self, other: &Self) -> bool {
        let token = |it: &Self| it.lasts.as_ref().map(|token| token.as_ptr().cast::<()>());
        (&self.timeline, &self.range, self.access, token(self))
            == (&other.timeline, &other.range, other.access, token(other))
    }
}

#[derive(Default)]
pub(super) struct Replays {
    ranges: Vec<Weak<Range<usize>>>,
    standing_users: Vec<StandingUser>,
}

impl Replays {
    /// The range counts as a graph's for as long as the result lives.
    pub(super) fn add_range(&mut self, range: Range<usize>) -> Arc<Range<usize>> {
        if self.ranges.len() == self.ranges.capacity() {
            self.ranges.retain(|range| range.strong_count() > 0);
        }
        let range = Arc::new(range);
        self.ranges.push(Arc::downgrade(&range));
        range
    }

    pub(super) fn has_range_within(&self, bounds: &Range<usize>) -> bool {
        let mut live = self.ranges.iter().filter_map(Weak::upgrade);
        live.any(|range| bounds.start <= range.start && range.end <= bounds.end)
    }

    pub(super) fn add_standing_user(&mut self, user: StandingUser) {
        self.standing_users.retain(|other| !other.has_ended() && !other.is_same(&user));
        self.standing_users.push(user);
    }

    pub(super) fn standing_users(&self) -> Vec<StandingUser> {
        self.standing_users.iter().filter(|user| !user.has_ended()).cloned().collect()
    }
}
