//! The thread that serves the control channel. It has the sockets, and the [machine](super::liveness) decides.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::SigSet;
use socket2::Socket;

use super::connection::{Connection, breach_of};
use super::liveness::{Action, Input, Line, Liveness};
use super::{Command, Control, Event};
use crate::bootstrap::gate::{Admitted, Gate, Purpose};
use crate::descriptors::{is_shortage, refusal};
use crate::error::{Context, Result};
use crate::fork::CloseInChild;
use crate::transport::Attempt;

/// A want of descriptors may pass, as a second connection or a stranger goes. After this long it is an error.
const SHORTAGE: Duration = Duration::from_secs(1);
/// The time between looks while the gate is full, and while this rank is leaving.
const GLANCE: Duration = Duration::from_millis(10);
const LAST_GLANCE: Duration = Duration::from_millis(1);
const TICK: Duration = Duration::from_secs(1);
/// A sleep that overruns by more than this does not count against any peer, since this process may have been stopped.
const LONGEST_OVERRUN: Duration = Duration::from_millis(200);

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
        let server = Server {
            marks: listeners.iter().map(CloseInChild::new).collect(),
            gate: Gate::new(control.key, control.rank, listeners, &[]),
            machine: Liveness::new(control.rank, control.hosts.firsts.clone(), control.reconnect_timeout),
            control: control.clone(),
            connections: BTreeMap::new(),
            admitted: 1,
            clock: (Duration::ZERO, Instant::now()),
            departures: Vec::new(),
            shortage: None,
            short_since: None,
            next_tick: ticks.then(|| Instant::now() + TICK),
            is_leaving: false,
            is_over: false,
            report,
        };
        let handle = std::thread::Builder::new().name("zcoll-control".into()).spawn(move || server.run());
        Ok(Self { control, handle: Some(handle.cannot("start the control thread")?) })
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.control.command(Command::Tell(Input::Leave));
        let _ = self.handle.take().map(std::thread::JoinHandle::join);
    }
}

struct Server<F> {
    control: Arc<Control>,
    marks: Vec<CloseInChild>,
    gate: Gate,
    machine: Liveness,
    connections: BTreeMap<Line, Connection>,
    /// The serial number of the latest call that has been admitted.
    admitted: u64,
    /// The machine's time, and when that was last moved on.
    clock: (Duration, Instant),
    /// These are reported a round later, after whatever the ranks have sent on other connections.
    departures: Vec<Event>,
    /// What this host lacked for its latest call, and when that was.
    shortage: Option<(io::Error, Instant)>,
    /// Since when this host has lacked something, or when that was last reported.
    short_since: Option<Instant>,
    next_tick: Option<Instant>,
    is_leaving: bool,
    is_over: bool,
    report: F,
}

impl<F: FnMut(Event)> Server<F> {
    fn run(mut self) {
        // Signals are the program's business, on its own threads.
        let _ = SigSet::all().thread_block();
        self.tell(Input::Tick);
        while !self.is_over {
            self.write();
            let (mut ready, departures) = (self.wait(), std::mem::take(&mut self.departures));
            self.admit(&mut ready);
            ready.into_iter().for_each(|line| self.read(line));
            departures.into_iter().for_each(&mut self.report);
            self.obey();
            self.tell(Input::Tick);
            self.mind_shortage();
            if self.next_tick.is_some_and(|tick| self.clock.1 >= tick) {
                self.next_tick = Some(self.clock.1 + TICK);
                (self.report)(Event::Tick);
            }
        }
    }

    /// Gives the machine an input, and carries out its actions.
    fn tell(&mut self, input: Input) {
        let mut inputs = VecDeque::from([input]);
        while let Some(input) = inputs.pop_front() {
            for action in Vec::from_iter(self.machine.step(input, self.clock.0)) {
                inputs.extend(self.perform(action));
            }
        }
    }

    fn perform(&mut self, action: Action) -> Option<Input> {
        match action {
            Action::Call { line, rail } => {
                match self.control.dial(line.peer, self.control.address_on(rail, line.peer), Purpose::Control) {
                    Ok((socket, handshake)) => _ = self.connections.insert(line, Connection::new(socket, handshake)),
                    Err(cause) => {
                        let breach = breach_of(&cause);
                        self.shortage = is_shortage(&cause).then(|| (cause, Instant::now())).or(self.shortage.take());
                        return Some(Input::Ended(line, breach));
                    }
                }
            }
            Action::Wait { line, patience } => self.connections.get_mut(&line)?.set_patience(Some(patience)),
            Action::Write { line, frame, descriptor } => self.connections.get_mut(&line)?.queue(frame, descriptor),
            Action::Close { line, last } => self.connections.remove(&line)?.close(last),
            Action::Report(event @ Event::Gone { .. }) => self.departures.push(event),
            Action::Report(event) => (self.report)(event),
            Action::Finish => self.is_over = true,
        }
        None
    }

    /// Writes what the sockets take, which also shows that a call has been answered.
    fn write(&mut self) {
        let mut inputs = Vec::new();
        for (&line, connection) in &mut self.connections {
            let was_connected = connection.is_connected;
            connection.flush();
            inputs.extend((connection.is_connected && !was_connected).then_some(Input::Connected(line)));
            inputs.extend((self.is_leaving && connection.is_delivered()).then_some(Input::Delivered(line)));
        }
        inputs.into_iter().for_each(|input| self.tell(input));
    }

    /// Sleeps until there is work, and returns the connections that have some.
    fn wait(&mut self) -> Vec<Line> {
        let mut all = Vec::from_iter(self.connections.values().map(|connection| {
            let output = if connection.has_unsent() { PollFlags::POLLOUT } else { PollFlags::empty() };
            PollFd::new(connection.socket.as_fd(), PollFlags::POLLIN | output)
        }));
        let others = self.gate.descriptors().chain([self.control.wake.as_fd()]);
        all.extend(others.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let limits = [
            (self.is_leaving || !self.departures.is_empty()).then_some(LAST_GLANCE),
            (self.gate.is_full || self.short_since.is_some()).then_some(GLANCE),
            self.machine.next_tick().map(|time| time - self.clock.0),
            self.next_tick.map(|_| TICK),
        ];
        let limit = limits.into_iter().flatten().min();
        let _ = poll(&mut all, PollTimeout::from(limit.map(|limit| limit.as_micros().div_ceil(1000) as u16)));
        let slept = std::mem::replace(&mut self.clock.1, Instant::now()).elapsed();
        self.clock.0 += limit.map_or(slept, |limit| slept.min(limit + LONGEST_OVERRUN));
        self.connections.keys().zip(&all).filter(|(_, fd)| fd.any() != Some(false)).map(|(&line, _)| line).collect()
    }

    fn admit(&mut self, ready: &mut Vec<Line>) {
        for Admitted { socket, rank: from, purpose } in self.gate.admit() {
            match purpose {
                Purpose::Control => {
                    self.admitted += 2;
                    let line = Line { peer: from, serial: self.admitted };
                    self.connections.insert(line, Connection::new(socket, Vec::new()));
                    self.tell(Input::Admitted(line));
                    ready.push(line);
                }
                Purpose::Data(path, attempt) => {
                    (self.report)(Event::Stream { from, path: path.into(), attempt: Attempt(attempt), socket })
                }
                Purpose::Question(which) => (self.report)(Event::Question { which, socket }),
                Purpose::Startup => {}
            }
        }
    }

    fn read(&mut self, line: Line) {
        while let Some(outcome) = self.connections.get_mut(&line).and_then(|connection| connection.read().transpose()) {
            match outcome {
                Ok((frame, descriptor)) => self.tell(Input::Frame(line, frame, descriptor)),
                Err(cause) => {
                    self.connections.remove(&line);
                    self.tell(Input::Ended(line, breach_of(&cause)));
                }
            }
        }
    }

    /// Strangers make way for this rank's own calls. A shortage that lasts is reported, again and again.
    fn mind_shortage(&mut self) {
        // A call that still lacks a descriptor is made again well within this time.
        self.shortage.take_if(|(_, time)| time.elapsed() > 5 * GLANCE);
        if self.shortage.is_some() {
            self.gate.turn_away_stranger();
        }
        match (self.shortage.as_ref().map(|(cause, _)| cause).or(self.gate.shortage.as_ref()), self.short_since) {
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
    fn obey(&mut self) {
        let _ = self.control.wake.read();
        while let Some(command) = self.control.commands.pop().filter(|_| !self.is_over) {
            match command {
                Command::Tell(input) => {
                    self.is_leaving |= matches!(input, Input::Leave);
                    self.tell(input);
                }
                Command::Listen(listener) => {
                    self.marks.push(CloseInChild::new(&listener));
                    self.gate.add(listener);
                }
                #[cfg(any(test, feature = "cli"))]
                Command::BreakConnections => {
                    self.connections.values().for_each(|it| _ = it.socket.shutdown(std::net::Shutdown::Both))
                }
                #[cfg(test)]
                Command::Crash => self.is_over = true,
            }
        }
    }
}
