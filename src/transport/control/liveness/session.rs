//! The notices between this rank and one other. Each arrives once and in order, whatever becomes of the connections.
//!
//! A notice is kept until it has been acknowledged, and goes on every connection that there is. The receiver takes the
//! first copy. So a connection can be made again at any time, and two ranks may call each other at once.
//!
//! A kernel resets the connections of a dead process if they have unread bytes, and a firewall can reset them too. So the
//! rank that watches another also holds a **lifeline** to it. Nothing is sent on that, and a death always closes it in order.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::census::{BEAT, Tally};
use super::search::{REDIAL, Search};
use super::{Action, Breach, Context, Event, Frame, Line, News, Notice, Subject, Verdict};

/// The most notices under way. They fit the peer's socket, which therefore goes on answering for a rank that is stopped:
/// the kernel would end a connection whose window stays shut. A Unix socket has room for twice as many.
const WINDOW: u64 = 32;
/// An acknowledgement waits this long for a notice to go with.
const ACKNOWLEDGE_AFTER: Duration = Duration::from_millis(100);
/// The caller closes a connection to another host after this long with no notice, unless it has a reason to keep in touch.
const IDLE: Duration = Duration::from_secs(4);
/// How long a connection may go unanswered before another is made. One that follows such a loss has longer until the
/// peer is heard on it, in case the network is only full.
const PATIENCE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
/// A call that a host has taken and held for this long has reached a rank that is stopped, and no stranger.
const HELD: Duration = Duration::from_millis(200);
/// A peer that has not answered for this long is no longer counted on to pass news on.
const SLOW: Duration = Duration::from_millis(300);
/// A peer whose connection has ended with no word is called for this long, to see whether it has died.
const INQUEST: Duration = Duration::from_secs(3);
/// A refusal counts only after this long, in which whatever the peer has sent on other connections is read.
const SETTLED: Duration = Duration::from_millis(10);
/// A peer that has brought news gets news in return for this long.
const RETURNED: Duration = Duration::from_secs(1);

/// What a frame has brought.
pub(super) enum Heard {
    Nothing,
    /// A notice for the rest of the rank.
    Notice,
    /// The peer has closed the connection, with a verdict.
    LastWord,
    News(Vec<u8>),
}

struct Connection {
    line: Line,
    /// Which of the peer's addresses was called, if this rank has called.
    rail: Option<usize>,
    /// When the peer's host answered, and whether the peer itself has.
    connected: Option<Duration>,
    is_heard: bool,
    is_lifeline: bool,
    patience: Duration,
    /// The highest number that has been put on it, and whether the peer's host has all up to that.
    numbered: u64,
    is_delivered: bool,
}

impl Connection {
    /// A call may be written to at once. What another rank's call is for shows only in its first frame.
    fn carries_notices(&self) -> bool {
        !self.is_lifeline && (self.is_heard || self.rail.is_some())
    }
}

pub(super) struct Session {
    peer: usize,
    is_local: bool,
    is_of_tree: bool,
    /// Whether the ring or the census wants the two in touch, and whether this rank is the one that watches the peer.
    is_errand: bool,
    is_watched: bool,
    connections: Vec<Connection>,
    /// The notices after the first `acknowledged`, and since when none of them has been acknowledged.
    kept: VecDeque<(Notice, Option<Arc<OwnedFd>>)>,
    acknowledged: u64,
    owed_since: Duration,
    /// The number of the latest notice that is this rank's own business with the peer, and not only passed on.
    last_own: u64,
    /// How many of the peer's notices have been taken, and how many of those it has been told of.
    taken: u64,
    told: u64,
    acknowledges_at: Option<Duration>,
    used: Duration,
    /// A bit for each address at which the peer has answered, and whether it has ever been heard.
    answered_at: u8,
    has_been_heard: bool,
    /// It lasts until the peer's host holds a connection again.
    search: Option<Search>,
    /// When a connection ended with no word, unless the peer has been heard since, and whether any was closed in order.
    broken: Option<(Duration, bool)>,
    next_lifeline: Duration,
    /// How many verdicts and floods the peer has been sent.
    verdicts_sent: usize,
    floods_sent: usize,
    /// As much as has come of the peer's next news, and when it last brought any.
    news: Vec<u8>,
    news_came: Option<Duration>,
    /// The number of the notice which says that this rank is leaving, and whether a peer that stays has acknowledged it.
    goodbye: Option<u64>,
    has_taken_over: bool,
}

/// Sending.
impl Session {
    pub fn new(peer: usize, is_local: bool, is_of_tree: bool, now: Duration) -> Self {
        Self {
            peer,
            is_local,
            is_of_tree,
            is_errand: false,
            is_watched: false,
            connections: Vec::new(),
            kept: VecDeque::new(),
            acknowledged: 0,
            owed_since: now,
            last_own: 0,
            taken: 0,
            told: 0,
            acknowledges_at: None,
            used: now,
            answered_at: 0,
            has_been_heard: false,
            search: None,
            broken: None,
            next_lifeline: now,
            verdicts_sent: 0,
            floods_sent: 0,
            news: Vec::new(),
            news_came: None,
            goodbye: None,
            has_taken_over: false,
        }
    }

    /// The number of the latest notice.
    fn last(&self) -> u64 {
        self.acknowledged + self.kept.len() as u64
    }

    pub fn send(&mut self, notice: Notice, descriptor: Option<Arc<OwnedFd>>, context: &Context) {
        self.owed_since = if self.kept.is_empty() { context.now } else { self.owed_since };
        self.kept.push_back((notice, descriptor));
        self.used = context.now;
    }

    /// Sends a notice for which this rank needs the peer. Calls to wake it do not pile up.
    pub fn send_own(&mut self, notice: Notice, descriptor: Option<Arc<OwnedFd>>, context: &Context) {
        let written = self.connections.iter().map(|it| it.numbered.saturating_sub(self.acknowledged)).max();
        let mut waiting = self.kept.iter().skip(written.unwrap_or(0) as usize);
        if !(notice.subject() == Some(Subject::Wake) && waiting.any(|kept| kept.0 == notice)) {
            self.send(notice, descriptor, context);
            self.last_own = self.last();
        }
    }

    /// Sends those of the latest floods that the peer has not been sent.
    pub fn catch_up(&mut self, (kept, count): &(VecDeque<Notice>, usize), context: &Context) {
        let new = kept.len().min(count - std::mem::replace(&mut self.floods_sent, *count));
        kept.range(kept.len() - new..).for_each(|&notice| self.send(notice, None, context));
    }

    /// Sends the verdicts that the peer lacks, and a tally. News waits while the peer is behind, and then goes in one piece.
    /// A peer that has exited passes news on until it closes its connections, which lets many ranks leave at once.
    pub fn pass_on(&mut self, log: &[Verdict], tally: Option<&Tally>, is_in: bool, context: &Context) {
        let is_heard = self.main().any(|connection| connection.is_heard);
        let has_brought = self.news_came.is_some_and(|time| context.now < time + RETURNED);
        let says_goodbye = context.left.is_some() && self.goodbye.is_none() && is_in && self.wants_touch(context);
        let may_send = (self.is_relay() || has_brought) && is_heard && (self.kept.len() as u64) < WINDOW / 4;
        let tally = tally.filter(|_| is_in);
        if says_goodbye || (may_send && (self.verdicts_sent < log.len() || tally.is_some())) {
            let verdicts = log[std::mem::replace(&mut self.verdicts_sent, log.len())..].to_vec();
            let bytes = borsh::to_vec(&News { verdicts, tally: tally.cloned() }).expect("a vector has room");
            for (at, part) in (0..).step_by(Notice::BYTES).zip(bytes.chunks(Notice::BYTES)) {
                self.send(Notice::with_bytes(Subject::News, (bytes.len() - at) as u64, part), None, context);
            }
            self.goodbye = self.goodbye.or(context.left.map(|_| self.last()));
        }
    }

    fn frame(&self, notice: Notice, context: &Context) -> Frame {
        Frame { number: 0, taken: self.taken, is_leaving: context.left.is_some().into(), notice }
    }

    fn write(&mut self, context: &mut Context) {
        let last = self.last().min(self.acknowledged + if self.is_local { 2 * WINDOW } else { WINDOW });
        let (is_due, mut is_told) = (self.acknowledges_at.is_some_and(|time| context.now >= time), false);
        let bare = self.frame(Notice::bare(Subject::Taken), context);
        for connection in self.connections.iter_mut().filter(|connection| connection.carries_notices()) {
            let (line, first) = (connection.line, connection.numbered.max(self.acknowledged) + 1);
            for number in first..=last {
                let (notice, descriptor) = self.kept[(number - self.acknowledged - 1) as usize].clone();
                context.actions.push(Action::Write { line, frame: Frame { number, notice, ..bare }, descriptor });
                (connection.numbered, connection.is_delivered) = (number, false);
            }
            if is_due && first > last {
                context.actions.push(Action::Write { line, frame: bare, descriptor: None });
            }
            is_told |= is_due || first <= last;
        }
        // A later connection opens with the count anyway.
        if is_told || is_due {
            (self.told, self.acknowledges_at) = (self.taken, None);
        }
    }
}

/// What the connections report.
impl Session {
    fn find(&mut self, line: Line) -> Option<&mut Connection> {
        self.connections.iter_mut().find(|connection| connection.line == line)
    }

    fn remove(&mut self, line: Line) -> Option<Connection> {
        self.connections.extract_if(.., |connection| connection.line == line).next()
    }

    pub fn admit(&mut self, line: Line, context: &mut Context) {
        self.add(line, None, false, PATIENCE[0], context);
        self.note_connected(line, context);
    }

    pub fn note_connected(&mut self, line: Line, context: &Context) {
        self.find(line).into_iter().for_each(|connection| connection.connected = Some(context.now));
    }

    pub fn note_delivered(&mut self, line: Line) {
        self.find(line).into_iter().for_each(|connection| connection.is_delivered = true);
    }

    pub fn read(
        &mut self,
        line: Line,
        &Frame { number, taken, is_leaving, notice }: &Frame,
        context: &mut Context,
    ) -> Heard {
        let now = context.now;
        if self.find(line).is_none() {
            return Heard::Nothing;
        } else if taken > self.acknowledged {
            self.kept.drain(..self.kept.len().min((taken - self.acknowledged) as usize));
            (self.acknowledged, self.owed_since) = (taken, now);
        }
        self.has_taken_over |= is_leaving == 0 && self.goodbye.is_some_and(|goodbye| taken >= goodbye);
        match notice.subject() {
            Some(Subject::Hello) => self.hear_hello(line, notice.context == 1, context),
            Some(subject @ (Subject::Rest | Subject::LastWord)) => {
                self.close(line, Notice::bare(Subject::Rest), context);
                return if subject == Subject::Rest { Heard::Nothing } else { Heard::LastWord };
            }
            subject if number == self.taken + 1 => {
                (self.taken, self.used) = (number, now);
                // The peer holds on to a descriptor until it hears, and one that is leaving waits to hear.
                let is_urgent = notice.has_descriptor() || is_leaving == 1 || self.taken - self.told >= WINDOW / 4;
                let due = self.acknowledges_at.unwrap_or(now + ACKNOWLEDGE_AFTER);
                self.acknowledges_at = Some(if is_urgent { now } else { due });
                if subject != Some(Subject::News) {
                    return Heard::Notice;
                }
                // The context of a part of news is the length of all that is left.
                self.news.extend(&notice.bytes()[..Notice::BYTES.min(notice.context as usize)]);
                if notice.context <= Notice::BYTES as u64 {
                    self.news_came = Some(now);
                    return Heard::News(std::mem::take(&mut self.news));
                }
            }
            _ => {}
        }
        Heard::Nothing
    }

    fn hear_hello(&mut self, line: Line, is_lifeline: bool, context: &mut Context) {
        let hello = self.frame(Notice::new(Subject::Hello, is_lifeline.into(), ()), context);
        let connection = self.find(line).expect("a frame has come on it");
        (connection.is_heard, connection.is_lifeline) = (true, is_lifeline);
        connection.connected.get_or_insert(context.now);
        if std::mem::replace(&mut connection.patience, PATIENCE[0]) != PATIENCE[0] {
            context.actions.push(Action::Wait { line, patience: PATIENCE[0] });
        }
        match connection.rail {
            Some(rail) => self.answered_at |= 1 << rail,
            None => context.actions.push(Action::Write { line, frame: hello, descriptor: None }),
        }
        (self.has_been_heard, self.broken, self.used) = (true, None, context.now);
        if !is_lifeline {
            self.end_search(context);
        }
    }

    fn end_search(&mut self, context: &mut Context) {
        if self.search.take().is_some_and(|search| search.is_reported) {
            context.actions.push(Action::Report(Event::Touch { rank: self.peer, is_lost: false }));
        }
    }

    pub fn note_end(&mut self, line: Line, breach: Breach, context: &mut Context) {
        let Some(Connection { rail, connected, is_heard, is_lifeline, patience, .. }) = self.remove(line) else {
            return;
        };
        let now = context.now;
        if is_heard {
            // No firewall stands between two ranks of a host.
            let is_closed = breach == Breach::Closed || self.is_local;
            let before = self.broken.filter(|(time, _)| now < *time + INQUEST);
            self.broken = Some((now, is_closed || before.is_some_and(|(_, was_closed)| was_closed)));
        }
        if is_lifeline || self.main().any(|other| other.is_heard) {
            return;
        }
        let is_proven = rail.is_some_and(|rail| context.rails[rail] || self.answered_at >> rail & 1 == 1);
        let search = self.search.get_or_insert_with(|| Search::new(now));
        match rail {
            _ if breach == Breach::TimedOut && connected.is_some() => {
                search.note_timeout(connected.map_or(patience, |time| patience.min(now - time)), now)
            }
            // No stranger has a Unix socket's name, so there only a true refusal counts.
            Some(rail) if !is_heard => {
                search.note_failure(rail, breach, is_proven && (breach == Breach::Refused || !self.is_local), now)
            }
            _ => {}
        }
    }

    /// The verdict on a peer whose process is now known to have ended.
    pub fn proven_end(&mut self, now: Duration) -> Option<Verdict> {
        let refused_at = self.search.as_ref()?.refused_at?;
        if now < refused_at + SETTLED || self.connections.iter().any(|it| it.rail.is_none() && !it.is_heard) {
            return None;
        }
        match self.broken {
            Some((time, true)) if now < time + INQUEST => Some(Verdict::Died(self.peer)),
            _ => self.is_local.then_some(Verdict::Exited(self.peer)),
        }
    }
}

/// Keeping in touch.
impl Session {
    fn main(&self) -> impl Iterator<Item = &Connection> {
        self.connections.iter().filter(|connection| !connection.is_lifeline)
    }

    fn rails<'a>(&self, context: &'a Context) -> &'a [bool] {
        &context.rails[..if self.is_local { 1 } else { context.rails.len() }]
    }

    pub fn set_errand(&mut self, is_errand: bool, is_watched: bool) {
        (self.is_errand, self.is_watched) = (is_errand, is_watched);
    }

    /// Whether floods and news go to the peer.
    pub fn is_relay(&self) -> bool {
        self.is_of_tree || self.is_errand
    }

    /// Whether the peer's host has taken a call.
    pub fn is_in_touch(&self) -> bool {
        self.main().any(|connection| connection.connected.is_some())
    }

    /// Whether the peer is known to be there, though it may be stopped.
    pub fn is_reached(&self) -> bool {
        self.search.is_none() && self.is_in_touch()
    }

    /// Whether the peer has to be given up if it stays out of reach. One that this rank has never heard may have exited.
    pub fn is_needed(&self) -> bool {
        self.is_of_tree || self.acknowledged < self.last_own || (self.is_watched && self.has_been_heard)
    }

    fn is_broken(&self, now: Duration) -> bool {
        self.broken.is_some_and(|(time, _)| now < time + INQUEST)
    }

    fn wants_touch(&self, context: &Context) -> bool {
        self.is_needed() || self.is_errand || self.is_broken(context.now)
    }

    /// How long the peer has been out of reach, once that is long enough to matter.
    pub fn missed_for(&self, context: &Context) -> Option<Duration> {
        let search = self.search.as_ref().filter(|search| search.is_missed(self.rails(context), context))?;
        Some(search.lasted(context.now))
    }

    pub fn is_slow(&self, context: &Context) -> bool {
        let is_lost = |search: &Search| search.lasted(context.now) > SLOW || search.is_refused(self.rails(context));
        let is_mute = |it: &Connection| !it.is_heard && it.connected.is_some_and(|time| context.now > time + SLOW);
        self.search.as_ref().is_some_and(is_lost)
            || (!self.kept.is_empty() && context.now > self.owed_since + SLOW)
            || (self.is_in_touch() && self.main().all(is_mute))
    }

    pub fn has_taken_over(&self) -> bool {
        self.has_taken_over
    }

    /// Whether this rank may exit as far as the peer goes. A neighbour in the tree that has been heard would have said
    /// goodbye, so its refusal is a firewall's. Any other peer that refuses has probably exited.
    pub fn may_be_left(&self, is_late: bool, context: &Context) -> bool {
        let has_all = |it: &Connection| it.connected.is_some() && it.numbered == self.last() && it.is_delivered;
        let is_hopeless = |search: &Search| {
            let is_sure = self.is_of_tree && self.has_been_heard;
            search.lasted(context.now) > context.limit || (!is_sure && search.is_refused(self.rails(context)))
        };
        let is_lacking = self.search.as_ref().is_none_or(|search| search.lasted(context.now) < SLOW);
        (!self.is_needed() && (is_late || !self.is_broken(context.now)))
            || self.kept.is_empty()
            || self.main().any(has_all)
            || self.search.as_ref().is_some_and(is_hopeless)
            || (is_late && (self.is_in_touch() || is_lacking))
    }

    /// Makes the calls that are due, closes what is not needed, and writes. A peer that has left the job is not called.
    pub fn tend(&mut self, is_in: bool, context: &mut Context) {
        let (now, wants_touch) = (context.now, is_in && self.wants_touch(context));
        if self.search.is_some() && self.main().any(|it| it.connected.is_some_and(|time| now >= time + HELD)) {
            self.end_search(context);
        }
        if !wants_touch {
            self.close_if(|connection| connection.connected.is_none(), context);
            self.search = None;
        }
        if self.is_in_touch() {
            self.close_spares(wants_touch, context);
        } else if wants_touch {
            self.call(context);
        } else if !is_in {
            (self.acknowledged, self.kept) = (self.last(), VecDeque::new());
        }
        self.mind_lifeline(is_in, context);
        let is_missed = self.is_needed() && context.left.is_none() && self.missed_for(context).is_some();
        if let Some(search) = self.search.as_mut().filter(|search| is_missed && !search.is_reported) {
            search.is_reported = true;
            context.actions.push(Action::Report(Event::Touch { rank: self.peer, is_lost: true }));
        }
        self.write(context);
    }

    pub fn next_tick(&self, context: &Context) -> Option<Duration> {
        let (now, search) = (context.now, self.search.as_ref());
        let call = search.filter(|_| !self.is_in_touch()).map(|search| search.next_call(self.rails(context).len()));
        let proof = search.and_then(|search| search.refused_at).map(|time| time + SETTLED).filter(|&time| time > now);
        // These are the times at which a peer comes to be slow or missed, and a connection to be idle.
        let is_awaited = search.is_some() || (self.is_errand && !self.kept.is_empty() && now <= self.owed_since + SLOW);
        let may_idle = !self.is_local && !self.is_relay() && self.main().any(|connection| connection.rail.is_some());
        let idle = Some(self.used + IDLE).filter(|&time| may_idle && time > now);
        let lifeline = Some(self.next_lifeline).filter(|&time| self.is_watched && time > now);
        [call, proof, is_awaited.then_some(now + BEAT), idle, lifeline, self.acknowledges_at]
            .into_iter()
            .flatten()
            .min()
    }

    fn add(&mut self, line: Line, rail: Option<usize>, is_lifeline: bool, patience: Duration, context: &mut Context) {
        let (connected, is_heard, numbered, is_delivered) = Default::default();
        self.connections.push(Connection {
            line,
            rail,
            connected,
            is_heard,
            is_lifeline,
            patience,
            numbered,
            is_delivered,
        });
        context.actions.push(Action::Wait { line, patience });
    }

    fn dial(&mut self, rail: usize, is_lifeline: bool, patience: Duration, context: &mut Context) {
        context.serial += 2;
        let line = Line { peer: self.peer, serial: context.serial };
        context.actions.push(Action::Call { line, rail });
        self.add(line, Some(rail), is_lifeline, patience, context);
        let frame = self.frame(Notice::new(Subject::Hello, is_lifeline.into(), ()), context);
        context.actions.push(Action::Write { line, frame, descriptor: None });
    }

    fn call(&mut self, context: &mut Context) {
        for rail in 0..self.rails(context).len() {
            let search = self.search.get_or_insert_with(|| Search::new(context.now));
            if search.take_turn(rail, context.now) {
                // The oldest call stays, since an answer may only be slow.
                let (patience, mut calls) = (PATIENCE[usize::from(search.has_timed_out)], 0);
                self.close_if(
                    |call| call.rail == Some(rail) && !call.is_lifeline && (calls += 1, calls > 1).1,
                    context,
                );
                self.dial(rail, false, patience, context);
            }
        }
    }

    fn mind_lifeline(&mut self, is_in: bool, context: &mut Context) {
        let is_own = |connection: &Connection| connection.is_lifeline && connection.rail.is_some();
        let is_wanted = self.is_watched && is_in && !self.is_local && context.left.is_none();
        // Where the peer has called, its address is not known to work, so each is tried in turn.
        let Some(rail) = self.main().find(|connection| connection.is_heard).map(|connection| connection.rail) else {
            return;
        };
        if !is_wanted {
            self.close_if(is_own, context);
        } else if context.now >= self.next_lifeline
            && !self.connections.iter().any(|it| is_own(it) && it.connected.is_some())
        {
            self.close_if(is_own, context);
            let any = (context.now.as_millis() / REDIAL.as_millis()) as usize % context.rails.len();
            self.dial(rail.unwrap_or(any), true, PATIENCE[0], context);
            self.next_lifeline = context.now + REDIAL;
        }
    }

    /// The lower rank keeps the newest connection, and the caller closes one that has long been idle.
    fn close_spares(&mut self, wants_touch: bool, context: &mut Context) {
        let Some(newest) = self.main().filter(|connection| connection.is_heard).last().map(|it| it.line) else {
            return;
        };
        let is_quiet = self.kept.is_empty() && self.told == self.taken && context.now >= self.used + IDLE;
        let (is_idle, is_lower) = (is_quiet && !self.is_local && !wants_touch, context.rank < self.peer);
        let is_spare = |it: &Connection| {
            (is_idle && it.rail.is_some()) || it.connected.is_none() || (is_lower && it.is_heard && it.line != newest)
        };
        self.close_if(|connection| !connection.is_lifeline && is_spare(connection), context);
    }

    fn close(&mut self, line: Line, last_word: Notice, context: &mut Context) {
        self.remove(line);
        context.actions.push(Action::Close { line, last: self.frame(last_word, context) });
    }

    fn close_if(&mut self, mut is_meant: impl FnMut(&Connection) -> bool, context: &mut Context) {
        let lines = Vec::from_iter(self.connections.iter().filter(|it| is_meant(it)).map(|connection| connection.line));
        lines.into_iter().for_each(|line| self.close(line, Notice::bare(Subject::Rest), context));
    }

    /// Writes what the window allows, and then closes every connection with a last word.
    pub fn close_all(&mut self, last_word: Notice, context: &mut Context) {
        self.write(context);
        while let Some(connection) = self.connections.last() {
            self.close(connection.line, last_word, context);
        }
    }
}
