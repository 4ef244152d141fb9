//! Who is alive and which communicators have failed. The control thread keeps it up to date.
//!
//! [Losses](self::losses) of ranks are flooded to all. Other faults show as a stall, so a rank that has waited a while
//! asks the one that it waits for. That rank's control thread answers whether it has closed the communicator or made
//! another call.

pub mod agreement;
pub mod answers;
pub mod descriptor_exchange;
pub mod handle;
pub mod losses;
pub mod meetings;
pub mod paths;
pub mod progress_waker;
pub mod timers;
pub mod waits;

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};
use crossbeam::queue::SegQueue;
use parking_lot::Mutex;

use self::losses::Losses;
use self::meetings::Meetings;
use self::paths::Paths;
use self::progress_waker::ProgressWaker;
use self::waits::Waits;
use crate::engine::calls::comm_state::CommState;
use crate::engine::calls::summary::Summary;
use crate::engine::calls::verdict::Verdict;
use crate::error::{Error, warn};
use crate::transport::control::{Control, Event, Notice, Subject};
use crate::transport::shm::Waker;

#[derive(Default)]
pub(crate) struct Knowledge {
    pub open: HashMap<u64, Arc<CommState>>,
    pub losses: Losses,
    /// The contexts whose failure has been passed on.
    failed: HashSet<u64>,
    /// The ranks that have been asked and have not answered.
    asked: HashSet<usize>,
    /// The ranks that have gone with a transfer under way.
    pub broken: HashMap<usize, Error>,
    /// What keeps this rank from connecting to others, while it does.
    shortage: Option<Error>,
}

pub(crate) struct Health {
    pub control: Arc<Control>,
    pub waker: Arc<Waker>,
    inbox: Arc<SegQueue<Event>>,
    pub packets_out: Arc<[AtomicU64]>,
    pub state: Mutex<Knowledge>,
    pub paths: Paths,
    pub meetings: Mutex<Meetings>,
    pub progress_waker: Arc<ProgressWaker>,
    pub waits: Mutex<Waits>,
}

/// The number of a call, or `NO_CALL`, and what it is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Question(u64, Summary);

const NO_CALL: u64 = u64::MAX;

impl Health {
    pub fn new(
        control: Arc<Control>,
        waker: Arc<Waker>,
        inbox: Arc<SegQueue<Event>>,
        packets_out: Arc<[AtomicU64]>,
        paths: Paths,
    ) -> Self {
        let (state, meetings, waits) = Default::default();
        let progress_waker = Arc::new(ProgressWaker::new(control.rank, waker.clone()));
        Self { control, waker, inbox, packets_out, state, paths, meetings, progress_waker, waits }
    }

    pub fn open(&self, context: u64) -> Arc<CommState> {
        let comm_state = Arc::new(CommState { context, ..CommState::default() });
        self.state.lock().open.insert(context, comm_state.clone());
        comm_state
    }

    pub fn set_members(&self, comm_state: &CommState, members: Arc<[u32]>) {
        let state = self.state.lock();
        if let Some(error) = state.losses.among(&members) {
            let _ = comm_state.error.set(error.clone());
        }
        let _ = comm_state.members.set(members);
    }

    pub fn close(&self, comm_state: &CommState) {
        self.state.lock().open.remove(&comm_state.context);
        self.waits.lock().note_call(comm_state);
    }

    pub fn is_open(&self, context: u64) -> bool {
        self.state.lock().open.contains_key(&context)
    }

    pub fn is_gone(&self, rank: usize) -> bool {
        self.state.lock().losses.gone.contains_key(&rank)
    }

    pub fn shortage(&self) -> Option<Error> {
        self.state.lock().shortage.clone()
    }

    pub fn has_failed(&self, context: u64, members: &[u32]) -> bool {
        let state = self.state.lock();
        state.failed.contains(&context) || state.losses.among(members).is_some()
    }

    pub fn broken_link(&self, rank: usize) -> Option<Error> {
        self.state.lock().broken.get(&rank).cloned()
    }

    /// Wakes a rank's progress thread.
    pub fn wake(&self, rank: usize) {
        if rank != self.control.rank {
            self.control.send(rank, Notice::new(Subject::Wake, 0, ()));
        }
    }

    pub fn wake_here(&self) {
        self.progress_waker.call();
    }

    pub fn has_seen_failure(&self) -> bool {
        let state = self.state.lock();
        !(state.failed.is_empty() && state.losses.errors.is_empty())
    }

    /// Fails a communicator on every rank, unless it has failed already. Returns the first error.
    pub fn fail(&self, comm_state: &CommState, error: Error) -> Error {
        let error = self.with_first_cause(error);
        let first = comm_state.error.get_or_init(|| error);
        self.spread(comm_state);
        first.clone()
    }

    /// A rank that hears of a loss on one communicator leaves its others too. The ranks that wait for it
    /// there are told of that loss, and then of its leaving.
    fn with_first_cause(&self, error: Error) -> Error {
        let (Error::RankLost { rank: leaver, how: left }, state) = (&error, self.state.lock()) else { return error };
        let has_leaver =
            |comm_state: &CommState| comm_state.members.get().is_some_and(|all| all.contains(&(*leaver as u32)));
        let mut shared =
            state.open.values().filter(|comm_state| !comm_state.is_shrunk.load(Relaxed) && has_leaver(comm_state));
        let first = shared.find_map(|comm_state| match comm_state.error.get()? {
            Error::RankLost { rank, how } if rank != leaver && state.losses.gone.contains_key(rank) => {
                Some(Error::RankLost { rank: *rank, how: format!("{how}, and now rank {leaver} {left}") })
            }
            _ => None,
        });
        first.filter(|_| !state.losses.errors.contains_key(leaver)).unwrap_or(error)
    }

    /// For an error of the device or the process.
    pub fn fail_all(&self, error: &Error) {
        let all: Vec<_> = self.state.lock().open.values().cloned().collect();
        all.iter().for_each(|comm_state| drop(self.fail(comm_state, error.clone())));
    }

    /// Fails every communicator, and tells nobody.
    pub fn fail_here(&self, error: &Error) {
        self.state.lock().open.values().for_each(|comm_state| drop(comm_state.error.set(error.clone())));
    }

    /// Tells the other ranks of a communicator's error, unless they have been told.
    pub fn spread(&self, comm_state: &CommState) {
        self.notice_of_failure(comm_state).into_iter().for_each(|notice| self.pass_on(notice));
    }

    fn notice_of_failure(&self, comm_state: &CommState) -> Option<Notice> {
        let error = comm_state.error.get()?;
        let known = comm_state.verdict.get().map(|known| **known).filter(|known| known.error() == *error);
        let own = || Verdict::new(error, self.control.rank, self.outages() > 0);
        Some(Notice::new(Subject::Failed, comm_state.context, known.unwrap_or_else(own)))
    }

    /// Fails a communicator with the error that the other ranks will have, which names this rank.
    pub fn abort(&self, comm_state: &CommState, reason: String) {
        let verdict = Verdict::new(&Error::Failed(reason), self.control.rank, false);
        self.fail(comm_state, comm_state.verdict.get_or_init(|| verdict.into()).error());
    }

    fn pass_on(&self, failure: Notice) {
        if self.state.lock().failed.insert(failure.context) {
            self.control.flood(failure);
        }
    }

    /// Tells a rank that this one is waiting for it, in its latest collective if `in_collective`.
    pub fn ask(&self, comm_state: &CommState, rank: usize, in_collective: bool) {
        if rank != self.control.rank && self.state.lock().asked.insert(rank) {
            let number = comm_state.history.len().wrapping_sub(1);
            let call = comm_state.history.get(number).filter(|_| in_collective);
            let question = call.map_or(Question(NO_CALL, Summary::default()), |call| Question(number, call));
            self.control.send(rank, Notice::new(Subject::Waiting, comm_state.context, question));
        }
    }

    /// Runs on the control thread.
    pub fn hear(&self, event: Event) {
        match event {
            Event::Gone { rank, fate } => self.note_fate(rank, fate),
            Event::OutOfReach { rank, others } => self.report_out_of_reach(rank, others),
            Event::AllInReach => warn(format_args!("all ranks are within reach again")),
            Event::Touch { rank, is_lost } => self.note_touch(rank, is_lost),
            Event::Tick => return self.tick(),
            Event::Question { which, socket } => return self.answer_question(which, &socket),
            Event::Notice { from, notice, descriptor } => self.read(from, notice, descriptor),
            Event::Shortage(error) => {
                error.iter().for_each(|error| self.fail_all(error));
                self.state.lock().shortage = error;
            }
            Event::Stream { .. } => {
                self.inbox.push(event);
                self.wake_here();
            }
        }
        self.waker.wake_for(self.control.rank);
    }

    fn read(&self, from: usize, notice: Notice, descriptor: Option<OwnedFd>) {
        let comm_state = self.state.lock().open.get(&notice.context).cloned();
        match (notice.subject(), comm_state) {
            (Some(Subject::Ring | Subject::QueuePair | Subject::Ready | Subject::Failover | Subject::Trial), _) => {
                self.inbox.push(Event::Notice { from, notice, descriptor });
                self.wake_here();
            }
            (Some(Subject::Waiting), comm_state) => self.answer(from, &notice, comm_state.as_deref()),
            (Some(Subject::Alive), _) => _ = self.state.lock().asked.remove(&from),
            (Some(Subject::Wake), _) => self.wake_here(),
            (Some(Subject::Outage), _) => self.note_outage(notice.value()),
            (Some(Subject::RollCall), comm_state) => {
                self.meetings.lock().answer(&self.control, from, notice.value(), comm_state.is_some())
            }
            (Some(Subject::Present), _) => self.meetings.lock().hear(from, &notice),
            (Some(Subject::Closed), Some(comm_state)) => drop(comm_state.closed.lock().insert(from, notice.value())),
            (Some(Subject::Failed), comm_state) => {
                if let Some(comm_state) = comm_state {
                    let _ = comm_state.error.set(comm_state.verdict.get_or_init(|| Box::new(notice.value())).error());
                }
                self.pass_on(notice);
            }
            _ => {}
        }
    }

    fn answer(&self, from: usize, notice: &Notice, comm_state: Option<&CommState>) {
        let (here, context, Question(number, theirs)) = (self.control.rank, notice.context, notice.value());
        // What the other waits for may be stuck in a link that nobody here is polling.
        self.wake_here();
        if let Some(comm_state) = comm_state {
            let ours =
                comm_state.history.get(number).filter(|ours| !ours.is_like(&theirs) || ours.digest != theirs.digest);
            if let Some(ours) = ours {
                let place = |rank: usize| {
                    comm_state.members.get().and_then(|all| all.iter().position(|&each| each as usize == rank))
                };
                let ranks = [from, here].map(|rank| place(rank).unwrap_or(rank));
                self.fail(comm_state, theirs.against(&ours, number + 1, ranks));
            } else if let Some(error) = self.broken_link(from) {
                self.fail(comm_state, error);
            }
            self.notice_of_failure(comm_state).into_iter().for_each(|notice| self.control.send(from, notice));
        } else {
            // Packets that a broken link has lost are not worth waiting for.
            let sent = if self.broken_link(from).is_some() { 0 } else { self.packets_out[from].load(Relaxed) };
            self.control.send(from, Notice::new(Subject::Closed, context, sent));
        }
        self.control.send(from, Notice::new(Subject::Alive, context, ()));
    }
}
