//! Running the [agreement](super::agreement) of a shrink on the control channel.
//!
//! The caller asks, and the control thread answers, also after the call has returned.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::agreement::{Agreement, Stance};
use super::wait::INTERRUPTED;
use super::{CommState, Group, Health};
use crate::error::{Error, Result, refuse};
use crate::transport::control::{Control, Notice, Subject};

const PAGE: usize = 480;
/// The time between two questions to one rank.
const PAUSE: Duration = Duration::from_millis(5);

/// A stance as it travels. Any lower number is the leader that the rank follows.
const DECIDED: u32 = u32::MAX;
const NOT_YET: u32 = u32::MAX - 1;
const LEFT: u32 = u32::MAX - 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Answer {
    stance: u32,
    len: u32,
    /// The next part of a decision, which has a byte for each member: 1 if it stays.
    page: [u8; PAGE],
}

struct Meeting {
    agreement: Agreement,
    size: usize,
    /// By the job's rank: the place of each that owes an answer, and as much as has come of its decision.
    asked: HashMap<usize, (usize, Vec<bool>)>,
}

/// By the context of the communicator that each makes.
#[derive(Default)]
pub(super) struct Meetings(HashMap<u64, Meeting>);

impl Meetings {
    /// `is_open` is whether this rank still has the communicator that is being shrunk.
    pub fn answer(&self, control: &Control, to: usize, context: u64, is_open: bool) {
        let send = |stance, stays: &[bool]| {
            let page = std::array::from_fn(|index| u8::from(stays.get(index) == Some(&true)));
            control.send(to, Notice::new(Subject::Present, context, Answer { stance, len: stays.len() as u32, page }));
        };
        match self.0.get(&context).map(|meeting| meeting.agreement.stance()) {
            Some(Stance::Decided(stays)) => stays.chunks(PAGE).for_each(|page| send(DECIDED, page)),
            _ if !is_open => send(LEFT, &[]),
            Some(&Stance::Follows(leader)) => send(leader as u32, &[]),
            _ => send(NOT_YET, &[]),
        }
    }

    pub fn hear(&mut self, from: usize, notice: &Notice) {
        let Some(Meeting { agreement, size, asked }) = self.0.get_mut(&notice.context) else { return };
        let (answer, Some((place, stays))) = (notice.value::<Answer>(), asked.get_mut(&from)) else { return };
        stays.extend(answer.page[..answer.len as usize].iter().map(|&byte| byte == 1));
        let stance = match answer.stance {
            DECIDED if stays.len() < *size => return,
            DECIDED => Stance::Decided(stays.as_slice().into()),
            NOT_YET => Stance::NotYet,
            LEFT => Stance::Left,
            leader => Stance::Follows(leader as usize),
        };
        agreement.hear(*place, stance);
        asked.remove(&from);
    }
}

/// One rank's part in one agreement. After an error it can be taken up again.
pub(crate) struct Shrinking {
    health: Arc<Health>,
    /// That of the communicator to be made, until it is.
    comm_state: Option<Arc<CommState>>,
    context: u64,
}

impl Shrinking {
    /// Forgets a decision that every member has, if it leaves out no rank that might still ask for it.
    pub fn forget(self, old: &Group, new: &Group) {
        let (gone, stay) = (self.health.gone(), new.members.iter().collect::<HashSet<_>>());
        if old.members.iter().all(|rank| stay.contains(rank) || gone.contains(&(*rank as usize))) {
            self.health.meetings.lock().0.remove(&self.context);
        }
    }
}

impl Drop for Shrinking {
    fn drop(&mut self) {
        self.comm_state.iter().for_each(|comm_state| self.health.close(comm_state));
    }
}

impl Group {
    /// Joins an agreement on who is left. `ordinal` counts them.
    pub fn start_shrinking(&self, ordinal: u64) -> Shrinking {
        let (health, comm_state) = (self.engine.health.clone(), self.reserve(!ordinal, 0));
        self.comm_state.is_shrunk.store(true, Relaxed);
        let meeting =
            Meeting { agreement: Agreement::new(self.rank, self.size()), size: self.size(), asked: HashMap::new() };
        health.meetings.lock().0.insert(comm_state.context, meeting);
        Shrinking { health, context: comm_state.context, comm_state: Some(comm_state) }
    }

    /// The group of the ranks that call this too, and have not died.
    pub fn survivors(&self, shrinking: &mut Shrinking) -> Result<Self> {
        let (engine, health, context) = (&self.engine, &self.engine.health, shrinking.context);
        let start = Instant::now();
        let (mut next, mut warning) = (start, engine.settings.warn_after);
        let look = || {
            let (gone, shortage) = (health.gone(), health.shortage());
            let mut meetings = health.meetings.lock();
            let Meeting { agreement, asked, .. } = meetings.0.get_mut(&context).expect("it has been joined");
            let places = (0..self.size()).filter(|&place| gone.contains(&self.job_rank(place)));
            places.for_each(|place| agreement.hear(place, Stance::Left));
            if let Stance::Decided(stays) = agreement.stance() {
                return Some(Ok(stays.clone()));
            } else if INTERRUPTED.get() {
                return Some(Err(Error::Failed("a shrink was interrupted".into())));
            } else if shortage.is_some() {
                return shortage.map(Err);
            }
            if Instant::now() >= next {
                next = Instant::now() + PAUSE;
                for (place, rank) in agreement.awaited().map(|place| (place, self.job_rank(place))) {
                    asked.entry(rank).or_insert_with(|| {
                        engine.control.send(rank, Notice::new(Subject::RollCall, self.comm_state.context, context));
                        (place, Vec::new())
                    });
                }
            }
            let (timeout, name) = self.timeout();
            let timeout = timeout.filter(|&limit| start.elapsed() > limit);
            let waited = timeout.or(warning.take_if(|limit| start.elapsed() > *limit))?;
            let awaited: Vec<_> = agreement.awaited().map(|place| self.job_rank(place)).collect();
            engine.report_wait("shrink", &awaited, waited, timeout.is_some(), name).err().map(Err)
        };
        let stays = engine.drive(true, None, look).expect("there is no time limit")?;
        let Some(comm_state) = shrinking.comm_state.take_if(|_| stays[self.rank]) else {
            refuse!(Failed, "the other ranks have taken this one for dead, and go on without it");
        };
        let members = self.members.iter().zip(&*stays).filter(|each| *each.1).map(|each| *each.0).collect();
        Ok(self.child(comm_state, members))
    }
}
