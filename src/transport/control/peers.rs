//! The other ranks as the control channel sees them: who is in touch, who has left, and flooding among the rest.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::session::Session;
use super::{Control, Event, Fate, Notice, Subject};

/// How many flooded notices are kept, for the ranks behind one that leaves without passing them on.
const KEPT_FLOODS: usize = 64;
/// So many other ranks are asked, this often, to look for those that are missed.
const HELPERS: usize = 3;
const SEEK_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Peers {
    control: Arc<Control>,
    pub sessions: BTreeMap<usize, Session>,
    fates: HashMap<usize, Fate>,
    /// Ranks seen to go. They are reported a round later, after whatever they sent on other connections.
    pub leaving: Vec<usize>,
    /// The latest floods.
    flooded: VecDeque<Notice>,
    /// The ranks whose neighbours in the tree get this rank's floods.
    bypassed: BTreeSet<usize>,
    sought: Instant,
    /// What this host lacks to make a call.
    pub shortage: Option<io::Error>,
}

/// A rank's parent and children in the tree that spans the job.
pub(super) fn tree_neighbours(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let parent = rank.checked_sub(1).map(|before| before / 2);
    parent.into_iter().chain(2 * rank + 1..size.min(2 * rank + 3))
}

impl Peers {
    /// This rank's parent is the first to be called.
    pub fn new(control: Arc<Control>) -> Self {
        let (sessions, fates, leaving, flooded, bypassed) = Default::default();
        let (parent, sought) = (control.rank.checked_sub(1).map(|before| before / 2), Instant::now());
        let mut peers = Self { control, sessions, fates, leaving, flooded, bypassed, sought, shortage: None };
        parent.map(|parent| peers.session(parent));
        peers
    }

    fn session(&mut self, peer: usize) -> &mut Session {
        let control = &self.control;
        let is_of_tree = || tree_neighbours(control.rank, control.size()).any(|rank| rank == peer);
        self.sessions.entry(peer).or_insert_with(|| Session::new(peer, control.is_local(peer), is_of_tree()))
    }

    pub fn fate(&self, rank: usize) -> Option<Fate> {
        self.fates.get(&rank).copied()
    }

    /// Takes a call. One from a rank that has been given up is told so.
    pub fn admit(&mut self, socket: Socket, peer: usize) {
        let (control, is_shunned) = (self.control.clone(), self.fate(peer).is_some_and(Fate::may_live));
        self.session(peer).admit(socket, &control);
        if is_shunned {
            self.session(peer).break_off(Subject::Shun);
        }
    }

    /// Reports what has come on the connections that are ready.
    pub fn read(&mut self, is_ready: impl Fn(&Socket) -> bool, report: &mut impl FnMut(Event)) {
        let mut own = Vec::new();
        for (&from, session) in &mut self.sessions {
            session.read(&self.control, &is_ready, &mut |notice, descriptor| match notice.subject() {
                Some(Subject::Goodbye | Subject::Shun | Subject::Seek | Subject::Found) => own.push((from, notice)),
                _ => report(Event::Notice { from, notice, descriptor }),
            });
        }
        own.into_iter().for_each(|(from, notice)| self.hear(from, notice));
    }

    /// The context of `Seek` and `Found` is the rank that misses another. They go by way of a third.
    fn hear(&mut self, from: usize, notice: Notice) {
        let (here, seeker) = (self.control.rank, notice.context as usize);
        let about = |subject, rank| Notice::listing(subject, notice.context, &[rank]).next().expect("one is listed");
        match notice.subject() {
            Some(Subject::Goodbye) if self.leaving.contains(&from) => _ = self.fates.insert(from, Fate::Exited),
            Some(Subject::Goodbye) => self.part(from, Fate::Exited),
            Some(Subject::Shun) => self.part(from, Fate::Apart),
            Some(Subject::Seek) if from == seeker => {
                notice.ranks().filter(|&rank| rank != here).for_each(|it| self.send(it, about(Subject::Seek, it), None))
            }
            Some(Subject::Seek) => self.send(from, about(Subject::Found, here), None),
            _ if seeker != here => self.send(seeker, notice, None),
            _ => notice.ranks().for_each(|rank| self.session(rank).search.iter_mut().for_each(|it| it.note_sign())),
        }
    }

    fn part(&mut self, rank: usize, fate: Fate) {
        if self.fate(rank).is_none() {
            self.fates.insert(rank, fate);
            self.leaving.push(rank);
        }
    }

    /// Never hears a rank again, and tells it so.
    pub fn shun(&mut self, rank: usize) {
        self.fates.entry(rank).or_insert(Fate::Apart);
        self.sessions.get_mut(&rank).into_iter().for_each(|session| session.break_off(Subject::Shun));
    }

    pub fn send(&mut self, to: usize, notice: Notice, descriptor: Option<OwnedFd>) {
        if self.fate(to).is_none() {
            self.session(to).send(notice, descriptor);
        }
    }

    /// Makes the calls that are due, now that so much `time` has passed, and gives up on ranks.
    pub fn keep_in_touch(&mut self, time: Duration, report: &mut impl FnMut(Event)) {
        let (control, mut missed, mut lost) = (self.control.clone(), Vec::new(), Vec::new());
        self.shortage = None;
        for (&rank, session) in &mut self.sessions {
            if self.fates.contains_key(&rank) {
                session.give_up();
                continue;
            }
            self.shortage = session.keep_in_touch(&control, time).err().or(self.shortage.take());
            if std::mem::take(&mut session.is_back) {
                report(Event::Touch { rank, is_lost: false });
            }
            let (is_in_touch, is_needed) = (session.is_in_touch(), session.is_needed());
            let Some(search) = session.search.as_mut().filter(|_| !is_in_touch) else { continue };
            if search.is_refused {
                lost.push((rank, if search.follows_a_break { Fate::Died } else { Fate::Absent }));
            } else if search.is_silent() {
                lost.push((rank, Fate::Silent));
            } else if search.is_hopeless(control.reconnect_timeout) {
                lost.push((rank, Fate::Unreachable));
            } else if search.is_missed() && is_needed {
                missed.push(rank);
                if !std::mem::replace(&mut search.is_announced, true) {
                    report(Event::Touch { rank, is_lost: true });
                }
            }
        }
        self.seek(&missed);
        lost.into_iter().for_each(|(rank, fate)| self.lose(rank, fate));
    }

    /// A rank that reaches no other host is the one that has been cut off. It takes all of those for lost at once, and
    /// accuses none of them, so that it cannot harm their job if its link comes back.
    fn lose(&mut self, rank: usize, fate: Fate) {
        let control = self.control.clone();
        let mut far = self.sessions.iter().filter(|(rank, _)| !control.is_local(**rank));
        if fate == Fate::Silent && !far.any(|(_, session)| session.is_in_touch()) {
            let others = (0..control.size()).filter(|&other| !control.is_local(other));
            [rank].into_iter().chain(others).for_each(|other| self.part(other, Fate::Apart));
        }
        self.part(rank, fate);
    }

    fn seek(&mut self, missed: &[usize]) {
        if missed.is_empty() || self.sought.elapsed() < SEEK_EVERY {
            return;
        }
        self.sought = Instant::now();
        let here = self.control.rank;
        let could_help = |rank: &usize| *rank != here && !missed.contains(rank) && self.fate(*rank).is_none();
        for helper in fastrand::Rng::new().choose_multiple((0..self.control.size()).filter(could_help), HELPERS) {
            Notice::listing(Subject::Seek, here as u64, missed).for_each(|notice| self.send(helper, notice, None));
        }
    }

    /// The ranks next to this one in the tree, and to those that it stands in for.
    fn edge(&self) -> BTreeSet<usize> {
        let (here, size) = (self.control.rank, self.control.size());
        let all = self.bypassed.iter().chain([&here]).flat_map(|&rank| tree_neighbours(rank, size));
        all.filter(|&rank| rank != here).collect()
    }

    pub fn flood(&mut self, notice: Notice) {
        let mut ranks = self.edge();
        ranks.extend(self.sessions.iter().filter(|(_, session)| session.is_in_touch()).map(|(&rank, _)| rank));
        ranks.into_iter().for_each(|rank| self.send(rank, notice, None));
        self.flooded.truncate(KEPT_FLOODS - 1);
        self.flooded.push_front(notice);
    }

    /// A rank that leaves or is missed cuts the tree. So once there is something to flood, this rank takes over its
    /// neighbours.
    pub fn bypass(&mut self) {
        if self.flooded.is_empty() {
            return;
        }
        let (here, size, mut edge) = (self.control.rank, self.control.size(), self.edge());
        while let Some(rank) = edge.pop_first() {
            let search = self.sessions.get(&rank).and_then(|session| session.search.as_ref());
            if (self.fate(rank).is_some() || search.is_some_and(|it| it.is_missed())) && self.bypassed.insert(rank) {
                for next in tree_neighbours(rank, size).filter(|&next| next != here) {
                    self.flooded.clone().into_iter().rev().for_each(|notice| self.send(next, notice, None));
                    edge.insert(next);
                }
            }
        }
    }

    /// The sessions with ranks that have not left.
    pub fn live(&mut self) -> impl Iterator<Item = &mut Session> {
        self.sessions.iter_mut().filter(|(rank, _)| !self.fates.contains_key(rank)).map(|(_, session)| session)
    }
}
