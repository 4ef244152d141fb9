//! The notices between this rank and one other. Each arrives once and in order, whatever becomes of the connections.
//!
//! A notice is kept until it has been acknowledged, and goes on every connection that there is. The receiver takes the
//! first copy. So a connection can be made again at any time, and two ranks may call each other at once.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::connection::{Connection, Frame};
use super::search::{PATIENCE, Search};
use super::{Control, Notice, Subject, fixed, unfixed};
use crate::bootstrap::gate::Purpose;
use crate::descriptors::is_shortage;

/// The most notices under way to another host. They fit its socket, which therefore goes on answering for a rank that
/// is stopped: the kernel would end a connection whose window stays shut.
const WINDOW: u64 = 32;
/// An acknowledgement waits this long for a notice to go with.
pub(super) const ACKNOWLEDGE_AFTER: Duration = Duration::from_millis(100);
/// A connection to another host is closed after this long with no notice, unless it belongs to the tree.
const IDLE: Duration = Duration::from_secs(4);
/// For so long this rank calls one that it only looks for on another's behalf.
const ERRAND: Duration = Duration::from_secs(1);

pub(super) struct Session {
    peer: usize,
    is_local: bool,
    is_of_tree: bool,
    pub connections: Vec<Connection>,
    /// The notices after the first `acknowledged`.
    kept: VecDeque<(Notice, Option<OwnedFd>)>,
    acknowledged: u64,
    /// How many of the peer's notices have been taken, and how many of those it has been told of.
    taken: u64,
    told: u64,
    acknowledges_at: Option<Instant>,
    used: Instant,
    /// A bit for each address at which the peer has answered.
    answered_at: u8,
    /// It lasts until the peer has been heard again.
    pub search: Option<Search>,
    /// The peer has been heard again, and the user had been told of its loss.
    pub is_back: bool,
    has_goodbye: bool,
}

impl Session {
    pub fn new(peer: usize, is_local: bool, is_of_tree: bool) -> Self {
        let (connections, kept, [acknowledged, taken, told], acknowledges_at, search) = Default::default();
        Self {
            peer,
            is_local,
            is_of_tree,
            connections,
            kept,
            acknowledged,
            taken,
            told,
            acknowledges_at,
            used: Instant::now(),
            answered_at: 0,
            search,
            is_back: false,
            has_goodbye: false,
        }
    }

    pub fn send(&mut self, notice: Notice, descriptor: Option<OwnedFd>) {
        use Subject::*;
        let written = self.connections.iter().map(|it| it.numbered.saturating_sub(self.acknowledged)).max();
        let mut waiting = self.kept.iter().skip(written.unwrap_or(0) as usize);
        if !(matches!(notice.subject(), Some(Wake | Seek | Found)) && waiting.any(|kept| kept.0 == notice)) {
            self.kept.push_back((notice, descriptor));
        }
        self.used = Instant::now();
    }

    pub fn say_goodbye(&mut self) {
        if !self.has_goodbye && (self.is_in_touch() || self.is_needed()) {
            self.send(Notice::bare(Subject::Goodbye), None);
            self.has_goodbye = true;
        }
    }

    /// Whether the peer's host answers.
    pub fn is_in_touch(&self) -> bool {
        self.connections.iter().any(|connection| connection.is_connected)
    }

    /// Whether this rank has business of its own with the peer.
    pub fn is_needed(&self) -> bool {
        let is_own = |kept: &(Notice, _)| !matches!(kept.0.subject(), Some(Subject::Seek | Subject::Found));
        self.is_of_tree || self.search.as_ref().is_some_and(|it| it.follows_a_break) || self.kept.iter().any(is_own)
    }

    /// Whether the peer's host has every notice.
    pub fn is_delivered(&self) -> bool {
        let has_all = |it: &Connection| it.is_connected && it.numbered == self.last() && it.is_delivered();
        self.kept.is_empty() || self.connections.iter().any(has_all)
    }

    /// The number of the latest notice.
    fn last(&self) -> u64 {
        self.acknowledged + self.kept.len() as u64
    }

    fn last_to_send(&self) -> u64 {
        if self.is_local || self.has_goodbye { self.last() } else { self.last().min(self.acknowledged + WINDOW) }
    }

    pub fn wants_room(&self, connection: &Connection) -> bool {
        connection.has_unsent() || connection.numbered.max(self.acknowledged) < self.last_to_send()
    }

    pub fn owes_acknowledgement(&self) -> bool {
        self.acknowledges_at.is_some() && self.is_in_touch()
    }

    fn frame(&self, notice: Notice) -> Frame {
        Frame { number: 0, taken: self.taken, notice }
    }

    fn add(&mut self, mut connection: Connection, control: &Control) {
        connection.queue(&self.frame(Notice::new(Subject::Hello, 0, fixed::<64>(&control.host_of(control.rank)))));
        connection.flush();
        self.connections.push(connection);
    }

    pub fn admit(&mut self, socket: Socket, control: &Control) {
        self.add(Connection::new(socket, None, Vec::new(), PATIENCE[0]), control);
        self.note_heard();
    }

    fn note_heard(&mut self) {
        self.is_back |= self.search.take().is_some_and(|search| search.is_announced);
        self.used = Instant::now();
    }

    /// Reads the connections that are ready, and gives `hear` each new notice.
    pub fn read(
        &mut self,
        control: &Control,
        is_ready: impl Fn(&Socket) -> bool,
        hear: &mut dyn FnMut(Notice, Option<OwnedFd>),
    ) {
        for place in (0..self.connections.len()).rev() {
            while is_ready(&self.connections[place].socket) {
                match self.connections[place].read() {
                    Ok(None) => {}
                    Ok(Some((frame, _))) if frame.notice.subject() == Some(Subject::Rest) => {
                        self.connections.remove(place);
                    }
                    Ok(Some((frame, descriptor))) => {
                        self.take(place, &frame, descriptor, control, hear);
                        continue;
                    }
                    Err(cause) => self.end(place, &cause, control),
                }
                break;
            }
        }
    }

    fn take(
        &mut self,
        place: usize,
        &Frame { number, taken, notice }: &Frame,
        descriptor: Option<OwnedFd>,
        control: &Control,
        hear: &mut dyn FnMut(Notice, Option<OwnedFd>),
    ) {
        self.kept.drain(..self.kept.len().min(taken.saturating_sub(self.acknowledged) as usize));
        self.acknowledged = self.acknowledged.max(taken);
        match notice.subject() {
            Some(Subject::Hello) => {
                let connection = &mut self.connections[place];
                connection.is_heard = true;
                connection.set_patience(PATIENCE[0]);
                self.answered_at |= connection.rail.map_or(0, |rail| 1 << rail);
                control.note_host(self.peer, &unfixed(&notice.value::<[u8; 64]>()));
                self.note_heard();
            }
            Some(Subject::Shun) => hear(notice, None),
            _ if number == self.taken + 1 => {
                (self.taken, self.used) = (number, Instant::now());
                // The peer holds on to a descriptor until it hears.
                let is_urgent = descriptor.is_some() || self.taken - self.told >= WINDOW / 4;
                let due = self.acknowledges_at.unwrap_or(self.used + ACKNOWLEDGE_AFTER);
                self.acknowledges_at = Some(if is_urgent { self.used } else { due });
                hear(notice, descriptor);
            }
            _ => {}
        }
    }

    fn is_proven(&self, rail: usize, control: &Control) -> bool {
        self.answered_at >> rail & 1 == 1 || control.is_proven(rail)
    }

    fn end(&mut self, place: usize, cause: &io::Error, control: &Control) {
        let Connection { rail, is_connected, is_heard, patience, .. } = self.connections.remove(place);
        if self.connections.iter().any(|other| other.is_heard) {
            return;
        }
        let is_proven = is_heard || rail.is_some_and(|rail| self.is_proven(rail, control));
        let search = self.search.get_or_insert_default();
        search.follows_a_break |= is_heard;
        if is_connected {
            search.note_end(cause, rail.unwrap_or(0), patience, is_proven);
        } else {
            search.note_failure(cause, is_proven);
        }
    }

    /// Calls the peer if it has to, now that so much `time` has passed. An error is something that this host lacks.
    pub fn keep_in_touch(&mut self, control: &Control, time: Duration) -> io::Result<()> {
        if self.is_in_touch() {
            self.close_spares(control);
            return Ok(());
        } else if !self.is_needed() && (self.kept.is_empty() || self.used.elapsed() > ERRAND) {
            self.connections.clear();
            self.search = None;
            return Ok(());
        }
        let is_new = self.search.is_none();
        let mut search = self.search.take().unwrap_or_default();
        let outcome = (0..control.rails_to(self.peer)).try_for_each(|rail| self.call(&mut search, rail, control));
        search.pass(if is_new || outcome.is_err() { Duration::ZERO } else { time });
        self.search = Some(search);
        outcome
    }

    fn call(&mut self, search: &mut Search, rail: usize, control: &Control) -> io::Result<()> {
        if !search.is_due(rail) || self.is_in_touch() {
            return Ok(());
        }
        // The oldest call stays, since an answer may only be slow.
        let mut earlier = 0;
        self.connections.retain(|call| call.rail != Some(rail) || (earlier += 1, earlier == 1).1);
        match control.dial(self.peer, control.address_on(rail, self.peer), Purpose::Control) {
            Ok((socket, handshake)) => {
                self.add(Connection::new(socket, Some(rail), handshake, search.patience()), control)
            }
            Err(cause) if is_shortage(&cause) => return Err(cause),
            Err(cause) => search.note_failure(&cause, self.is_proven(rail, control)),
        }
        search.note_call(rail);
        Ok(())
    }

    /// The lower rank keeps the newest connection. Either closes one that has long been idle.
    fn close_spares(&mut self, control: &Control) {
        let Some(newest) = self.connections.iter().rposition(|connection| connection.is_heard) else { return };
        let is_idle = !(self.is_local || self.is_of_tree || self.used.elapsed() < IDLE)
            && self.kept.is_empty()
            && self.told == self.taken;
        let rest = self.frame(Notice::bare(Subject::Rest));
        for place in (0..self.connections.len()).rev() {
            let connection = &mut self.connections[place];
            if is_idle || !connection.is_connected || (place != newest && control.rank < self.peer) {
                connection.try_send(&rest, None);
                self.connections.remove(place);
            }
        }
    }

    /// Sends what the sockets will take.
    pub fn write(&mut self) {
        let (last, frame) = (self.last_to_send(), self.frame(Notice::bare(Subject::Taken)));
        let (is_due, mut is_told) = (self.acknowledges_at.is_some_and(|time| Instant::now() >= time), false);
        for connection in &mut self.connections {
            connection.numbered = connection.numbered.max(self.acknowledged);
            let first = connection.numbered + 1;
            for number in first..=last {
                let (notice, descriptor) = &self.kept[(number - self.acknowledged - 1) as usize];
                if !connection.try_send(&Frame { number, notice: *notice, ..frame }, descriptor.as_ref()) {
                    break;
                }
                (connection.numbered, is_told) = (number, true);
            }
            if is_due && connection.numbered < first && connection.is_connected {
                connection.queue(&frame);
                is_told = true;
            }
            connection.flush();
        }
        if is_told {
            (self.told, self.acknowledges_at) = (self.taken, None);
        }
    }

    /// Sends what it can and then `last_word`, and forgets the rest.
    pub fn break_off(&mut self, last_word: Subject) {
        self.write();
        let frame = self.frame(Notice::bare(last_word));
        self.connections.drain(..).for_each(|mut connection| _ = connection.try_send(&frame, None));
        self.give_up();
    }

    /// Forgets the notices for a peer that has left. What it has sent is still read.
    pub fn give_up(&mut self) {
        (self.acknowledged, self.search, self.acknowledges_at) = (self.last(), None, None);
        self.kept.clear();
        self.connections.retain(|connection| connection.is_connected);
    }
}
