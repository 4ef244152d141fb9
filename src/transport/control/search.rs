//! Being out of touch with a rank: when to call each of its addresses, and what to make of the answers.
//!
//! Only a refused call shows that a rank has ended. If no call is answered at all, its host has gone silent, unless
//! other ranks still reach it. Time comes in as an argument.

use std::io::{Error, ErrorKind};
use std::time::Duration;

use super::connection::PROBE;
use crate::transport::MOST_PATHS;

/// A rank of which nobody has had a sign for this long is given up.
const SILENCE: Duration = Duration::from_secs(8);
/// After this long out of touch, other ranks are asked to look for it, and floods go round it.
const MISSED: Duration = Duration::from_millis(2500);
/// The first address has this much of a start on the others, and each is called again after the longer time.
const HEAD_START: Duration = Duration::from_millis(50);
const REDIAL: Duration = Duration::from_millis(500);
/// A dying process may close its listener a moment after its connections.
const PAUSE: Duration = Duration::from_millis(10);
/// A listener that drops this many calls in a row belongs to another program by now.
const BRUSH_OFFS: u32 = 6;
/// How long a connection may go unanswered before another is made. The one that follows such a loss has longer, in
/// case the network is only full.
pub(super) const PATIENCE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];

pub(super) struct Search {
    /// How long it has gone on, and for how much of that there has been no sign of the rank.
    lasted: Duration,
    unseen: Duration,
    /// When each address is next called.
    due: [Duration; MOST_PATHS],
    brush_offs: u32,
    has_timed_out: bool,
    /// A connection that the rank had answered has ended with no word from it.
    pub follows_a_break: bool,
    pub is_refused: bool,
    /// Whether the user has been told.
    pub is_announced: bool,
}

impl Default for Search {
    fn default() -> Self {
        let (lasted, unseen, brush_offs, has_timed_out, follows_a_break, is_refused, is_announced) = Default::default();
        let due = std::array::from_fn(|rail| if rail == 0 { Duration::ZERO } else { HEAD_START });
        Self { lasted, unseen, due, brush_offs, has_timed_out, follows_a_break, is_refused, is_announced }
    }
}

impl Search {
    /// Time in which the rank's host does not answer.
    pub fn pass(&mut self, time: Duration) {
        (self.lasted, self.unseen) = (self.lasted + time, self.unseen + time);
    }

    pub fn is_due(&self, rail: usize) -> bool {
        self.lasted >= self.due[rail]
    }

    pub fn note_call(&mut self, rail: usize) {
        self.due[rail] = self.lasted + REDIAL;
    }

    pub fn patience(&self) -> Duration {
        PATIENCE[usize::from(self.has_timed_out)]
    }

    /// A call has failed. Its address may be another host's too, unless it `is_proven`.
    pub fn note_failure(&mut self, cause: &Error, is_proven: bool) {
        self.is_refused |= is_proven && cause.kind() == ErrorKind::ConnectionRefused;
    }

    /// A connection has ended that the rank's host had taken, and that would have waited for so long.
    pub fn note_end(&mut self, cause: &Error, rail: usize, patience: Duration, is_proven: bool) {
        if matches!(cause.kind(), ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable) {
            let waited = patience + PROBE / 2;
            self.pass(waited);
            self.due = Self::default().due.map(|delay| self.lasted + delay);
            self.has_timed_out = true;
        } else if is_proven {
            self.due[rail] = self.lasted + PAUSE * ((1 << self.brush_offs) - 1);
            self.brush_offs = BRUSH_OFFS.min(self.brush_offs + 1);
            self.is_refused |= self.brush_offs == BRUSH_OFFS;
        }
    }

    /// Another rank has heard from it.
    pub fn note_sign(&mut self) {
        self.unseen = Duration::ZERO;
    }

    pub fn is_missed(&self) -> bool {
        self.lasted > MISSED
    }

    pub fn is_silent(&self) -> bool {
        self.unseen > SILENCE
    }

    /// Whether the rank lives, and has been out of reach for longer than `limit`.
    pub fn is_hopeless(&self, limit: Duration) -> bool {
        self.lasted > limit && self.unseen < self.lasted
    }
}
