//! Who is in touch, who has left and who is given up, as a state machine. It takes an input and the time, and returns actions.
//!
//! Nothing here does I/O. The [thread](super::thread) has the sockets, and the tests run whole jobs in virtual time.
//!
//! - A [session](session) carries the notices between two ranks, and calls the other when it has to.
//! - A process has ended only if it has said so, if its connection was closed in order and the next call is refused, or
//!   if a rank of its own host is refused. A firewall can refuse too, so otherwise the rank is only out of reach.
//! - A [verdict](verdicts) on a rank spreads to all, over a tree and a ring.
//! - While any rank is out of reach, the others keep a [census](census). It decides who goes once the limit has passed.

mod census;
mod search;
mod session;
#[cfg(test)]
mod tests;
mod verdicts;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use bytemuck::{Pod, Zeroable};

use self::census::{BEAT, Census, Tally};
use self::session::{Heard, Session};
use self::verdicts::{Verdict, Verdicts};
use super::{Cause, Event, Fate, Notice, Subject};

/// How many flooded notices are kept, for the ranks behind one that leaves without passing them on.
const KEPT_FLOODS: usize = 64;
/// A rank calls its parent in the tree at once, and its children only if they have not called within this time.
const CHILDREN_AFTER: Duration = Duration::from_secs(1);
/// How long a rank that leaves waits for a peer that is in touch to take its last notices.
const LINGER: Duration = Duration::from_secs(2);
/// A rank that has trouble with a live peer calls so many others, to learn whether the fault is at its own end.
const SOUNDED: usize = 16;
/// The machine's clock starts here, so that another rank's word of an earlier time can be put on it.
const EPOCH: Duration = Duration::from_secs(1 << 24);

/// One connection to a peer. The machine gives even numbers to its calls, and the driver odd ones to what it admits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Line {
    pub peer: usize,
    pub serial: u64,
}

/// What a connection carries.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Frame {
    /// The notice's place among all that its sender has for this rank, from 1. It is 0 for one about the connection.
    number: u64,
    /// How many notices the sender has taken from this rank.
    taken: u64,
    /// It is 1 once the sender has begun to leave the job.
    is_leaving: u64,
    notice: Notice,
}

/// How a call or a connection has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Breach {
    Refused,
    /// The other end has closed it in order, as a kernel does for a process that has ended with nothing unread.
    Closed,
    Reset,
    /// The peer's host has not answered for as long as the connection's patience.
    TimedOut,
    /// This host lacks a descriptor for the call.
    Shortage,
    Failed,
}

#[allow(clippy::large_enum_variant, reason = "nearly every input has a notice")]
pub(super) enum Input {
    Send {
        to: usize,
        notice: Notice,
        descriptor: Option<OwnedFd>,
    },
    Flood(Notice),
    /// No path for data joins this rank to a peer, and `loser` is the one of the two that goes.
    GiveUp {
        peer: usize,
        loser: usize,
        why: String,
    },
    /// The ranks can be called on further rails. Each is proven if a refusal there is known to come from the right host.
    Rails(Vec<bool>),
    Leave,
    Admitted(Line),
    /// The peer's host has taken a call.
    Connected(Line),
    Frame(Line, Frame, Option<OwnedFd>),
    /// The peer's host has all that was written. Only a rank that is leaving needs to know.
    Delivered(Line),
    Ended(Line, Breach),
    /// It follows each batch of other inputs, and comes at the [time that is asked for](Liveness::next_tick).
    Tick,
}

#[allow(clippy::large_enum_variant, reason = "nearly every action has a notice")]
pub(super) enum Action {
    Call {
        line: Line,
        rail: usize,
    },
    /// Sets how long the connection may go unanswered.
    Wait {
        line: Line,
        patience: Duration,
    },
    Write {
        line: Line,
        frame: Frame,
        descriptor: Option<Arc<OwnedFd>>,
    },
    /// Closes a connection after its last frame. If there is no room for that, the connection is reset, since an orderly
    /// close with no last frame stands for a death.
    Close {
        line: Line,
        last: Frame,
    },
    Report(Event),
    /// The rank has left, and all its connections have been closed.
    Finish,
}

/// What all parts of the machine know in one step, and the actions of that step.
struct Context {
    rank: usize,
    now: Duration,
    /// How long a rank may be out of reach.
    limit: Duration,
    /// Whether each rail is proven.
    rails: Vec<bool>,
    /// When this rank began to leave.
    left: Option<Duration>,
    serial: u64,
    actions: Vec<Action>,
}

/// What ranks pass on to each other, in as many notices as it takes.
#[derive(BorshSerialize, BorshDeserialize)]
struct News {
    verdicts: Vec<Verdict>,
    tally: Option<Tally>,
}

pub(super) struct Liveness {
    context: Context,
    /// The first rank of each rank's host.
    hosts: Arc<[u32]>,
    has_several_hosts: bool,
    /// The other ranks, in the order in which they follow this one in the ring.
    ring: Vec<u32>,
    sessions: BTreeMap<usize, Session>,
    verdicts: Verdicts,
    /// The latest floods, and how many there have been.
    floods: (VecDeque<Notice>, usize),
    census: Option<Census>,
    /// The ranks of the ring that are being kept in touch with.
    successors: Vec<usize>,
    has_finished: bool,
}

/// A rank's parent and children in the tree that spans the job.
pub(super) fn tree_neighbours(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let parent = rank.checked_sub(1).map(|before| before / 2);
    parent.into_iter().chain(2 * rank + 1..size.min(2 * rank + 3))
}

/// The ring goes from host to host. So each rank is watched from another host, which sees it end even with all its own.
fn ring_after(rank: usize, hosts: &[u32]) -> Vec<u32> {
    let mut counts = vec![0u32; hosts.len()];
    let mut place = |host: u32| {
        counts[host as usize] += 1;
        counts[host as usize]
    };
    let mut ring = Vec::from_iter(hosts.iter().zip(0u32..).map(|(&host, rank)| (place(host), rank)));
    ring.sort_unstable();
    let own = ring.iter().position(|each| each.1 as usize == rank).expect("every rank is in the ring");
    ring[own + 1..].iter().chain(&ring[..own]).map(|each| each.1).collect()
}

impl Liveness {
    pub fn new(rank: usize, hosts: Arc<[u32]>, limit: Duration) -> Self {
        Self {
            context: Context { rank, now: EPOCH, limit, rails: vec![true], left: None, serial: 0, actions: Vec::new() },
            has_several_hosts: hosts.iter().any(|&host| host != hosts[0]),
            ring: ring_after(rank, &hosts),
            verdicts: Verdicts::new(rank, hosts.len()),
            hosts,
            sessions: BTreeMap::new(),
            floods: Default::default(),
            census: None,
            successors: Vec::new(),
            has_finished: false,
        }
    }

    /// `now` counts from the machine's start, and leaves out any time for which this process was stopped.
    pub fn step(&mut self, input: Input, now: Duration) -> impl Iterator<Item = Action> {
        self.context.now = EPOCH + now;
        match input {
            _ if self.has_finished => {}
            Input::Send { to, notice, descriptor } if self.verdicts.is_in(to) => {
                let (session, context) = self.session(to);
                session.send_own(notice, descriptor.map(Arc::new), context);
            }
            Input::Send { .. } => {}
            Input::Flood(notice) => self.flood(notice),
            Input::GiveUp { peer, loser, why } if self.verdicts.is_in(peer) => {
                self.adopt(Verdict::Out(loser, Cause::NoPath { by: self.context.rank, peer, why }))
            }
            Input::GiveUp { .. } => {}
            Input::Rails(proven) => self.context.rails.extend(proven),
            Input::Leave => self.leave(),
            Input::Admitted(line) => {
                let last_word = self.verdicts.word_for(line.peer);
                let (session, context) = self.session(line.peer);
                session.admit(line, context);
                last_word.into_iter().for_each(|word| session.close_all(word.notice(), context));
            }
            Input::Connected(line) => {
                let (session, context) = self.session(line.peer);
                session.note_connected(line, context);
            }
            Input::Frame(line, frame, descriptor) => self.read(line, &frame, descriptor),
            Input::Delivered(line) => self.session(line.peer).0.note_delivered(line),
            Input::Ended(line, breach) => {
                let (session, context) = self.session(line.peer);
                session.note_end(line, breach, context);
            }
            Input::Tick => self.tick(),
        }
        self.context.actions.drain(..)
    }

    /// When the next tick is due, if nothing else happens before.
    pub fn next_tick(&self) -> Option<Duration> {
        let Context { now, left, .. } = self.context;
        let beat = (self.census.is_some() || left.is_some()).then_some(now + BEAT);
        let children = Some(EPOCH + CHILDREN_AFTER).filter(|&time| now < time);
        let sessions = self.sessions.values().filter_map(|session| session.next_tick(&self.context));
        sessions.chain(beat).chain(children).min().map(|time| time.max(now) - EPOCH)
    }

    fn session(&mut self, peer: usize) -> (&mut Session, &mut Context) {
        let Self { sessions, context, hosts, .. } = self;
        let session = sessions.entry(peer).or_insert_with(|| {
            let is_of_tree = tree_neighbours(context.rank, hosts.len()).any(|rank| rank == peer);
            Session::new(peer, hosts[peer] == hosts[context.rank], is_of_tree, context.now)
        });
        (session, context)
    }

    fn read(&mut self, line: Line, frame: &Frame, descriptor: Option<OwnedFd>) {
        let (session, context) = self.session(line.peer);
        let news = match session.read(line, frame, context) {
            Heard::Nothing => return,
            Heard::Notice => {
                let event = Event::Notice { from: line.peer, notice: frame.notice, descriptor };
                return context.actions.push(Action::Report(event));
            }
            Heard::LastWord => News { verdicts: Vec::from_iter(Verdict::of(&frame.notice)), tally: None },
            Heard::News(bytes) => borsh::from_slice(&bytes).expect("the job's ranks have one protocol version"),
        };
        for verdict in news.verdicts {
            // A verdict may part this rank from the one that brings it, whose further word then counts for nothing.
            if self.verdicts.word_for(line.peer).is_some() {
                return;
            }
            self.adopt(verdict);
        }
        if let Some(tally) = news.tally.filter(|_| self.context.left.is_none()) {
            self.hear_tally(&tally);
        }
    }

    /// Takes a verdict, this rank's own or another's, and acts on whatever is new in it.
    fn adopt(&mut self, verdict: Verdict) {
        // Within one host, a refused call shows an exit to any rank that needs to know.
        let is_news = self.has_several_hosts || !matches!(verdict, Verdict::Exited(_));
        let fates = self.verdicts.adopt(verdict, is_news);
        if fates.iter().any(|(_, fate)| matches!(fate, Fate::GivenUp(_))) {
            self.census.iter_mut().for_each(|census| census.note_loss(self.context.now));
            for (&peer, session) in &mut self.sessions {
                if let Some(word) = self.verdicts.word_for(peer) {
                    session.close_all(word.notice(), &mut self.context);
                }
            }
        }
        self.context.actions.extend(fates.into_iter().map(|(rank, fate)| Action::Report(Event::Gone { rank, fate })));
    }

    /// A flood goes to all that are in touch, for speed. The tree and the ring are what is sure to reach every rank.
    fn flood(&mut self, notice: Notice) {
        let (kept, count) = &mut self.floods;
        kept.drain(..usize::from(kept.len() == KEPT_FLOODS));
        kept.push_back(notice);
        *count += 1;
        for (_, session) in self.sessions.iter_mut().filter(|(peer, _)| self.verdicts.is_in(**peer)) {
            if session.is_relay() {
                session.catch_up(&self.floods, &self.context);
            } else if session.is_in_touch() {
                session.send(notice, None, &self.context);
            }
        }
    }

    fn leave(&mut self) {
        if self.context.left.is_none() {
            (self.context.left, self.census) = (Some(self.context.now), None);
            self.verdicts.note_own_exit();
        }
    }

    fn tick(&mut self) {
        let Context { rank, now, left, .. } = self.context;
        let calls_children = left.is_some() || now >= EPOCH + CHILDREN_AFTER;
        for neighbour in tree_neighbours(rank, self.hosts.len()).filter(|&other| other < rank || calls_children) {
            self.session(neighbour);
        }
        let ends = self.sessions.values_mut().filter_map(|session| session.proven_end(now));
        Vec::from_iter(ends).into_iter().for_each(|verdict| self.adopt(verdict));
        let tally = if left.is_none() { self.keep_census() } else { None };
        self.choose_relays();
        for (&peer, session) in &mut self.sessions {
            let is_in = self.verdicts.is_in(peer);
            if is_in && session.is_relay() {
                session.catch_up(&self.floods, &self.context);
            }
            session.pass_on(self.verdicts.log(), tally.as_ref(), is_in, &self.context);
            session.tend(is_in, &mut self.context);
        }
        if left.is_some_and(|since| self.may_finish(now - since)) {
            let goodbye = Verdict::Exited(rank).notice();
            self.sessions.values_mut().for_each(|session| session.close_all(goodbye, &mut self.context));
            self.context.actions.push(Action::Finish);
            self.has_finished = true;
        }
    }

    /// Chooses the ranks of the ring with which to keep in touch. The first that answers is enough, and it closes any gap
    /// in the tree. Each that does not answer adds two more, so a long gap is crossed in a few steps.
    fn choose_relays(&mut self) {
        let (now, has_news) = (self.context.now, self.floods.1 > 0 || self.verdicts.has_loss());
        let errands = self.errands();
        let mut wanted = match &self.census {
            Some(census) if census.is_in_dispute(self.context.rank, now) => SOUNDED,
            _ => usize::from(self.has_several_hosts || has_news),
        };
        let (mut watched, mut ring) = (None, self.ring.iter().map(|&rank| rank as usize));
        self.successors.clear();
        while wanted > 0 {
            let Some(rank) = ring.find(|&rank| self.verdicts.is_in(rank)) else { break };
            let is_slow = self.sessions.get(&rank).is_some_and(|session| session.is_slow(&self.context));
            (wanted, watched) = if is_slow { (wanted + 1, watched) } else { (wanted - 1, watched.or(Some(rank))) };
            self.successors.push(rank);
        }
        let first = self.successors.first().copied();
        self.sessions.values_mut().for_each(|session| session.set_errand(false, false));
        for rank in self.successors.clone().into_iter().chain(errands) {
            self.session(rank).0.set_errand(true, [first, watched].contains(&Some(rank)));
        }
    }

    /// A rank leaves once its peers have its notices, and some rank that stays knows all that it does. Otherwise word of
    /// an exit could end with the last rank that had it, and a refused call would be all that anyone could learn.
    fn may_finish(&self, waited: Duration) -> bool {
        let (is_late, context) = (waited > LINGER, &self.context);
        let mut live = self.sessions.iter().filter(|(peer, _)| self.verdicts.is_in(**peer)).map(|each| each.1);
        let is_in_vain = self.successors.iter().all(|rank| self.sessions[rank].is_slow(context));
        let is_handed_over = !self.has_several_hosts || self.sessions.values().any(Session::has_taken_over);
        (is_handed_over || is_in_vain || is_late) && live.all(|session| session.may_be_left(is_late, context))
    }
}
