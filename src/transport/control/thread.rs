//! The thread that serves the control channel.

use std::collections::HashSet;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::SigSet;
use socket2::Socket;

use super::peers::Peers;
use super::session::{ACKNOWLEDGE_AFTER, Session};
use super::{Command, Control, Ending, Event};
use crate::bootstrap::gate::{Admitted, Gate, Purpose};
use crate::descriptors::refusal;
use crate::error::{Context, Result};
use crate::fork::CloseInChild;
use crate::transport::Attempt;

/// How long closing waits for a rank that is in touch to take the last notices.
const LINGER: Duration = Duration::from_secs(2);
/// A want of descriptors may pass, as a second connection or a stranger goes. After this long it is an error.
const SHORTAGE: Duration = Duration::from_secs(1);
/// The time between looks while a rank is being called.
const GLANCE: Duration = Duration::from_millis(10);
/// The time between ticks, and the most of one pause that counts against a peer. This process may have been stopped.
const TICK: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Dropping it says goodbye to the other ranks, and ends the thread.
pub(crate) struct Thread {
    control: Arc<Control>,
    handle: Option<std::thread::JoinHandle<()>>,
}

impl Thread {
    /// It `ticks` if the job has a network to watch.
    pub fn start(
        control: Arc<Control>,
        listeners: Vec<Socket>,
        ticks: bool,
        report: impl FnMut(Event) + Send + 'static,
    ) -> Result<Self> {
        let marks = listeners.iter().map(CloseInChild::new).collect();
        let gate = Gate::new(control.key, control.rank, listeners, &[]);
        let peers = Peers::new(control.clone());
        let next_tick = ticks.then(|| Instant::now() + TICK);
        let server = Server { control: control.clone(), marks, gate, peers, short_since: None, next_tick, report };
        let handle = std::thread::Builder::new().name("zcoll-control".into()).spawn(move || server.run());
        Ok(Self { control, handle: Some(handle.cannot("start the control thread")?) })
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.control.command(Command::End(Ending::Goodbye));
        let _ = self.handle.take().map(std::thread::JoinHandle::join);
    }
}

struct Server<F> {
    control: Arc<Control>,
    marks: Vec<CloseInChild>,
    gate: Gate,
    peers: Peers,
    /// Since when this host has lacked something, or when that was last reported.
    short_since: Option<Instant>,
    next_tick: Option<Instant>,
    report: F,
}

impl<F: FnMut(Event)> Server<F> {
    fn run(mut self) {
        // Signals are the program's business, on its own threads.
        let _ = SigSet::all().thread_block();
        let (mut deadline, mut looked) = (None, Instant::now());
        self.peers.keep_in_touch(Duration::ZERO, &mut self.report);
        loop {
            let left = self.peers.leaving.len();
            let mut ready = self.wait(left > 0 || deadline.is_some());
            self.admit(&mut ready);
            self.peers.read(|socket| ready.contains(&socket.as_raw_fd()), &mut self.report);
            self.report_departures(left);
            match self.obey() {
                Some(Ending::Goodbye) => deadline = Some(Instant::now() + LINGER),
                #[cfg(test)]
                Some(Ending::Crash) => return,
                None => {}
            }
            self.peers.bypass();
            if deadline.is_some() {
                self.peers.live().for_each(Session::say_goodbye);
            }
            let now = Instant::now();
            self.peers.keep_in_touch((now - std::mem::replace(&mut looked, now)).min(LONGEST_PAUSE), &mut self.report);
            self.peers.live().for_each(Session::write);
            self.mind_shortage();
            if self.next_tick.is_some_and(|tick| now >= tick) {
                self.next_tick = Some(now + TICK);
                (self.report)(Event::Tick);
            }
            if deadline.is_some_and(|end| self.may_end(now > end)) {
                return;
            }
        }
    }

    /// A rank that is out of touch is waited for until it is given up, or it would take this one for killed.
    fn may_end(&mut self, is_late: bool) -> bool {
        let is_short = self.peers.shortage.is_some();
        self.peers.live().all(|it| it.is_delivered() || !it.is_needed() || (is_late && (it.is_in_touch() || is_short)))
    }

    /// Sleeps until there is work, and returns the connections that have some.
    fn wait(&self, briefly: bool) -> HashSet<RawFd> {
        let (mut all, sessions) = (Vec::new(), || self.peers.sessions.values());
        for (&rank, session) in &self.peers.sessions {
            all.extend(session.connections.iter().map(|connection| {
                let writes = self.peers.fate(rank).is_none() && session.wants_room(connection);
                let output = if writes { PollFlags::POLLOUT } else { PollFlags::empty() };
                PollFd::new(connection.socket.as_fd(), PollFlags::POLLIN | output)
            }));
        }
        let others = self.gate.descriptors().chain([self.control.wake.as_fd()]);
        all.extend(others.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let limits = [
            briefly.then_some(Duration::from_millis(1)),
            (self.gate.is_full || sessions().any(|it| it.search.is_some() && !it.is_in_touch())).then_some(GLANCE),
            sessions().any(Session::owes_acknowledgement).then_some(ACKNOWLEDGE_AFTER),
            self.next_tick.map(|_| TICK),
        ];
        let _ = poll(&mut all, PollTimeout::from(limits.into_iter().flatten().min().map(|it| it.as_millis() as u16)));
        all.iter().filter(|each| each.any() != Some(false)).map(|each| each.as_fd().as_raw_fd()).collect()
    }

    fn admit(&mut self, ready: &mut HashSet<RawFd>) {
        for Admitted { socket, rank: from, purpose } in self.gate.admit() {
            match purpose {
                Purpose::Control => {
                    ready.insert(socket.as_raw_fd());
                    self.peers.admit(socket, from);
                }
                Purpose::Data(path, attempt) => {
                    (self.report)(Event::Stream { from, path: path.into(), attempt: Attempt(attempt), socket })
                }
                Purpose::Question(which) => (self.report)(Event::Question { which, socket }),
                Purpose::Startup => {}
            }
        }
    }

    /// Of the first so many ranks that are leaving.
    fn report_departures(&mut self, count: usize) {
        for rank in Vec::from_iter(self.peers.leaving.drain(..count)) {
            (self.report)(Event::Gone { rank, fate: self.peers.fate(rank).expect("it has left") });
        }
    }

    /// Strangers make way for this rank's own calls. A shortage that lasts is reported, again and again.
    fn mind_shortage(&mut self) {
        if self.peers.shortage.is_some() {
            self.gate.turn_away_stranger();
        }
        match (self.peers.shortage.as_ref().or(self.gate.shortage.as_ref()), self.short_since) {
            (None, None) => {}
            (None, Some(_)) => {
                self.short_since = None;
                (self.report)(Event::Shortage(None));
            }
            (Some(_), None) => self.short_since = Some(Instant::now()),
            (Some(cause), Some(since)) if since.elapsed() > SHORTAGE => {
                self.short_since = Some(Instant::now());
                (self.report)(Event::Shortage(Some(refusal("connect to another rank", cause))));
            }
            (Some(_), Some(_)) => {}
        }
    }

    /// Carries out the queued commands.
    fn obey(&mut self) -> Option<Ending> {
        let _ = self.control.wake.read();
        let mut ending = None;
        while let Some(command) = self.control.commands.pop() {
            match command {
                Command::Send { to, notice, descriptor } => self.peers.send(to, notice, descriptor),
                Command::Flood(notice) => self.peers.flood(notice),
                Command::Shun(rank) => self.peers.shun(rank),
                Command::Listen(listener) => {
                    self.marks.push(CloseInChild::new(&listener));
                    self.gate.add(listener);
                }
                #[cfg(any(test, feature = "cli"))]
                Command::BreakConnections => {
                    let connections = self.peers.sessions.values().flat_map(|session| &session.connections);
                    connections.for_each(|connection| _ = connection.socket.shutdown(std::net::Shutdown::Both));
                }
                Command::End(how) => _ = ending.get_or_insert(how),
            }
        }
        ending
    }
}
