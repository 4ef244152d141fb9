//! A rank's long waits, where its control thread can see them. A short one is never entered.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use crate::engine::calls::comm_state::CommState;
use crate::engine::calls::party::Party;
use crate::status::answer::{ANYONE, Meeting, Span, Warning};
use crate::status::clock::{self, nanoseconds};

/// A wait that has not been looked at for this long has been left, as when a program polls and then computes.
const LEFT: u64 = nanoseconds(Duration::from_millis(250));
/// How many finished waits a rank keeps for `zcoll status`.
pub(crate) const PAST: usize = 256;

/// What is known of a call of the program's MPI.
pub(crate) struct Foreign {
    pub party: Option<Arc<Party>>,
    /// For a collective call, how many the party has had with this one.
    pub number: Option<u64>,
}

pub(crate) struct Open {
    pub comm_state: Arc<CommState>,
    pub waiting: Waiting,
    pub awaited: Option<usize>,
    /// The ranks that could end it, if they are known and several.
    pub among: Vec<u32>,
    pub foreign: Option<Foreign>,
    /// When it began, came to be for that rank, was last traced, was last looked at, and last saw anything move.
    pub since: u64,
    pub leg: u64,
    pub traced: u64,
    pub looked: u64,
    pub moved: u64,
    pub moves: u32,
    pub warning: Warning,
    /// Its thread is asking the other ranks, and does not look meanwhile.
    pub is_asking: bool,
}

pub(crate) struct Waits {
    pub open: Slab<Open>,
    pub past: VecDeque<Span>,
    /// When the rank started, when its last wait ended, and when another last asked in order to warn.
    pub started: u64,
    pub ended: u64,
    pub surveyed: u64,
    /// The ticks of the last call on a communicator that has closed.
    pub called: u64,
    /// How many collective calls of the program's MPI it has entered with each party.
    pub meetings: BTreeMap<u64, u64>,
}

impl Default for Waits {
    fn default() -> Self {
        let (open, past, started) = (Slab::with_capacity(8), VecDeque::with_capacity(PAST), clock::now());
        Self { open, past, started, ended: started, surveyed: 0, called: clock::FIRST.0, meetings: BTreeMap::new() }
    }
}

impl Open {
    pub fn is_left(&self, now: u64) -> bool {
        !self.is_asking && self.foreign.is_none() && now > self.looked + LEFT
    }

    fn meeting(&self) -> Option<Meeting> {
        let Some(Foreign { party: Some(party), number: Some(number) }) = &self.foreign else { return None };
        Some(Meeting { id: party.id.wrapping_add(*number) % ((1 << 40) - 1) + 1, size: party.size })
    }

    /// What there has been of its wait for one rank.
    pub fn span(&self, end: u64) -> Span {
        Span { start: self.leg, end, rank: self.awaited.map_or(ANYONE, |rank| rank as u32), meeting: self.meeting() }
    }

    pub fn name(&self) -> &'static str {
        let history = &self.comm_state.history;
        match self.waiting {
            Waiting::In(call) | Waiting::Message(call, _) => call,
            Waiting::Collective => history.get(history.len().wrapping_sub(1)).unwrap_or_default().name(),
        }
    }
}

impl Waits {
    pub fn note_call(&mut self, comm_state: &CommState) {
        self.called = self.called.max(comm_state.history.latest_ticks()).max(comm_state.notes.latest_ticks());
    }
}

/// What a rank is waiting in.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Waiting {
    /// Its latest collective, which the others should be in too.
    Collective,
    In(&'static str),
    /// A call for a message, with its tag unless any will do.
    Message(&'static str, Option<u32>),
}
