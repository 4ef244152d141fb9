//! Being out of touch with a rank: when to call each of its addresses, and what the answers have been.

use std::time::Duration;

use super::{Breach, Context};
use crate::transport::MOST_PATHS;

/// The first address has this much of a start on the others, and each is called again after the longer time.
const HEAD_START: Duration = Duration::from_millis(50);
pub(super) const REDIAL: Duration = Duration::from_millis(500);
/// A dying process may close its listener a moment after its connections. So a call that is taken and then dropped is
/// made again after this pause, which doubles each time.
const PAUSE: Duration = Duration::from_millis(5);
/// A listener that closes so many calls in a row belongs to another program by now, which is as good as a refusal.
const BRUSH_OFFS: u32 = 6;
/// A rank is missed after this long out of touch, or a quarter of the limit if that is less, and sooner if it refuses.
const MISSED: Duration = Duration::from_millis(2500);
const MISSED_IF_REFUSED: Duration = Duration::from_millis(500);

pub(super) struct Search {
    since: Duration,
    /// When each address is next called.
    due: [Duration; MOST_PATHS],
    brush_offs: u32,
    /// A bit for each rail on which the latest call was refused, and when that was first so of any.
    refused: u8,
    pub refused_at: Option<Duration>,
    pub has_timed_out: bool,
    /// Whether the rest of the rank has been told.
    pub is_reported: bool,
}

impl Search {
    pub fn new(now: Duration) -> Self {
        let due = std::array::from_fn(|rail| if rail == 0 { now } else { now + HEAD_START });
        Self { since: now, due, brush_offs: 0, refused: 0, refused_at: None, has_timed_out: false, is_reported: false }
    }

    pub fn lasted(&self, now: Duration) -> Duration {
        now - self.since
    }

    /// The time of the next call on any of so many rails.
    pub fn next_call(&self, rails: usize) -> Duration {
        self.due[..rails].iter().copied().min().expect("there is a rail")
    }

    /// Returns whether a call on a rail is due, and then counts it as made.
    pub fn take_turn(&mut self, rail: usize, now: Duration) -> bool {
        let is_due = now >= self.due[rail];
        self.due[rail] = if is_due { now + REDIAL } else { self.due[rail] };
        is_due
    }

    /// Notes that the peer's host has not answered for so long, which was before the search began.
    pub fn note_timeout(&mut self, waited: Duration, now: Duration) {
        (self.since, self.has_timed_out) = (self.since.min(now - waited), true);
    }

    /// A call has ended before the peer was heard on it. The address may be another host's too, unless it `is_proven`.
    pub fn note_failure(&mut self, rail: usize, breach: Breach, is_proven: bool, now: Duration) {
        let is_dropped = matches!(breach, Breach::Closed | Breach::Reset) && is_proven;
        if is_dropped {
            self.due[rail] = now + REDIAL.min(PAUSE * (1 << self.brush_offs));
            self.brush_offs = BRUSH_OFFS.min(self.brush_offs + 1);
        }
        if (breach == Breach::Refused && is_proven) || (is_dropped && self.brush_offs == BRUSH_OFFS) {
            self.refused |= 1 << rail;
            self.refused_at.get_or_insert(now);
        } else if breach == Breach::Shortage {
            // That is this host's fault, and does not count against the peer.
            (self.since, self.due[rail]) = (now, now + 2 * PAUSE);
        }
    }

    /// Whether calls are refused on every one of these rails that is proven.
    pub fn is_refused(&self, rails: &[bool]) -> bool {
        rails.iter().enumerate().all(|(rail, is_proven)| !is_proven || self.refused >> rail & 1 == 1)
    }

    pub fn is_missed(&self, rails: &[bool], context: &Context) -> bool {
        let patience = if self.is_refused(rails) { MISSED_IF_REFUSED } else { MISSED };
        self.lasted(context.now) > patience.min(context.limit / 4)
    }
}
