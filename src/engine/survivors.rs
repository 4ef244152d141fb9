//! Agreeing on who is left of a communicator, on the control channel, while more ranks may die.
//!
//! The lowest rank that has not left leads. It decides once every other rank has left or follows
//! it, and the followers take its decision. A new leader first takes up any decision that a live
//! rank has, so no two live ranks ever differ. The control thread does the answering, also after
//! the call has returned.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::Group;
use crate::error::{Result, refuse};
use crate::transport::control::{Control, Notice, Subject};

const PAGE: usize = 480;
/// The time between two questions to one rank.
const PAUSE: Duration = Duration::from_millis(5);

/// A rank's state. Any lower number is the job's rank of the leader that it follows.
const DECIDED: u32 = u32::MAX;
const NOT_YET: u32 = u32::MAX - 1;
const CLOSED: u32 = u32::MAX - 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Answer {
    state: u32,
    len: u32,
    /// The next part of a decision, which has a byte for each member: 1 if it stays.
    page: [u8; PAGE],
}

#[derive(Default)]
struct Meeting {
    leader: u32,
    decision: Option<Vec<u8>>,
    /// Each rank's latest state, and as much as has come of its decision.
    heard: HashMap<usize, (u32, Vec<u8>)>,
    asked: HashSet<usize>,
}

/// By the context of the communicator that each makes.
#[derive(Default)]
pub(super) struct Meetings(HashMap<u64, Meeting>);

impl Meetings {
    /// `is_open` is whether this rank still has the communicator that is being shrunk.
    pub fn answer(&self, control: &Control, to: usize, context: u64, is_open: bool) {
        let send = |state, page: &[u8]| {
            let mut answer = Answer { state, len: page.len() as u32, page: [0; PAGE] };
            answer.page[..page.len()].copy_from_slice(page);
            control.send(to, Notice::new(Subject::Present, context, answer));
        };
        match self.0.get(&context) {
            Some(Meeting { decision: Some(decision), .. }) => {
                decision.chunks(PAGE).for_each(|page| send(DECIDED, page))
            }
            Some(meeting) => send(meeting.leader, &[]),
            None => send(if is_open { NOT_YET } else { CLOSED }, &[]),
        }
    }

    pub fn hear(&mut self, from: usize, notice: &Notice) {
        if let Some(meeting) = self.0.get_mut(&notice.context).filter(|meeting| meeting.decision.is_none()) {
            let (answer, heard) = (notice.value::<Answer>(), meeting.heard.entry(from).or_default());
            heard.0 = answer.state;
            heard.1.extend_from_slice(&answer.page[..answer.len as usize]);
            meeting.asked.remove(&from);
        }
    }
}

impl Meeting {
    /// Decides if it can, and otherwise returns the ranks that have yet to be heard from.
    fn step(&mut self, here: usize, members: &[u32], is_gone: impl Fn(usize) -> bool) -> Vec<usize> {
        let state = |rank| self.heard.get(&rank).map_or(NOT_YET, |heard| heard.0);
        let stays: Vec<u8> =
            members.iter().map(|&rank| u8::from(!is_gone(rank as usize) && state(rank as usize) != CLOSED)).collect();
        let live = || members.iter().zip(&stays).filter(|each| *each.1 == 1).map(|each| *each.0 as usize);
        let leader = live().next().unwrap_or(here);
        let awaited: Vec<_> = match leader == here {
            true => live().filter(|&rank| rank != here && state(rank) != here as u32).collect(),
            false => vec![leader],
        };
        let decided = awaited.iter().filter_map(|rank| self.heard.get(rank)?.1.get(..members.len())).next();
        self.decision = decided.map(<[u8]>::to_vec).or(awaited.is_empty().then_some(stays));
        self.leader = leader as u32;
        awaited
    }
}

impl Group {
    /// The group of the ranks that call this too, and have not died. `ordinal` counts the calls.
    pub fn survivors(&self, ordinal: u64) -> Result<Self> {
        let (engine, health) = (&self.engine, &self.engine.health);
        let standing = self.reserve(!ordinal, 0);
        let (context, start) = (standing.context, Instant::now());
        let (mut next, mut warning) = (start, engine.settings.warn_after);
        let look = || {
            let gone = health.gone();
            let mut meetings = health.meetings.lock();
            let meeting = meetings.0.entry(context).or_default();
            let awaited = meeting.step(engine.rank, &self.members, |rank| rank != engine.rank && gone.contains(&rank));
            if let Some(decision) = meeting.decision.clone() {
                (meeting.heard, meeting.asked) = Default::default();
                return Some(Ok(decision));
            }
            if Instant::now() >= next {
                next = Instant::now() + PAUSE;
                for &rank in awaited.iter().filter(|&&rank| meeting.asked.insert(rank)) {
                    engine.control.send(rank, Notice::new(Subject::RollCall, self.standing.context, context));
                }
            }
            let timeout = engine.settings.timeout.filter(|&limit| start.elapsed() > limit);
            let waited = timeout.or(warning.take_if(|limit| start.elapsed() > *limit))?;
            engine.report_wait("shrink", &awaited, waited, timeout.is_some()).err().map(Err)
        };
        let decision = engine.drive(true, None, look).expect("there is no time limit");
        let members = decision.and_then(|stays| {
            let members: Arc<[u32]> =
                self.members.iter().zip(stays).filter(|each| each.1 == 1).map(|each| *each.0).collect();
            if !members.contains(&(engine.rank as u32)) {
                refuse!(Failed, "the other ranks have taken this one for dead, and go on without it");
            }
            Ok(members)
        });
        members.inspect_err(|_| health.close(&standing)).map(|members| Self::new(engine.clone(), standing, members))
    }
}
