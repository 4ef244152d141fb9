//! The thread that serves the control channel.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::SigSet;
use socket2::Socket;

use super::connection::Connection;
use super::peers::Peers;
use super::{Command, Control, Event};
use crate::bootstrap::gate::{Gate, Purpose};
use crate::descriptors::refusal;
use crate::error::{Context, Result};
use crate::fork::CloseInChild;

/// How long closing waits for the last notices to leave.
const LINGER: Duration = Duration::from_secs(2);
/// A want of descriptors may pass, as a second connection or a stranger goes. After this long it is an error.
const SHORTAGE: Duration = Duration::from_secs(1);

/// Dropping it says goodbye to the other ranks, and ends the thread.
pub(crate) struct Thread {
    control: Arc<Control>,
    handle: Option<std::thread::JoinHandle<()>>,
}

impl Thread {
    pub fn start(
        control: Arc<Control>,
        listeners: Vec<Socket>,
        report: impl FnMut(Event) + Send + 'static,
    ) -> Result<Self> {
        let marks = listeners.iter().map(CloseInChild::new).collect();
        let gate = Gate::new(control.key, control.rank, listeners, &[]);
        let peers = Peers::new(control.clone());
        let server = Server { control: control.clone(), marks, gate, peers, short_since: None, report };
        let handle = std::thread::Builder::new().name("zcoll-control".into()).spawn(move || server.run());
        Ok(Self { control, handle: Some(handle.cannot("start the control thread")?) })
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.control.command(Command::Stop);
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
    report: F,
}

impl<F: FnMut(Event)> Server<F> {
    fn run(mut self) {
        // Signals are the program's business, on its own threads.
        let _ = SigSet::all().thread_block();
        let mut deadline = None;
        loop {
            let left = std::mem::take(&mut self.peers.leaving);
            let ready = self.wait(!left.is_empty() || deadline.is_some());
            self.peers.read(ready.into_iter(), &mut self.report);
            self.admit();
            self.report_departures(left);
            self.peers.retry();
            let stops = self.obey();
            self.peers.bypass_departed();
            self.mind_shortage();
            if stops {
                deadline = Some(Instant::now() + LINGER);
            }
            if deadline.is_some() {
                self.peers.say_goodbye();
            }
            let connections = &mut self.peers.connections;
            connections.iter_mut().for_each(Connection::write);
            if deadline.is_some_and(|end| Instant::now() > end || !connections.iter().any(Connection::has_output)) {
                return;
            }
        }
    }

    /// Sleeps until there is work, and returns which connections have some.
    fn wait(&self, briefly: bool) -> Vec<bool> {
        let is_any_paused = self.peers.connections.iter().any(Connection::is_paused);
        let connections = self.peers.connections.iter().map(|connection| {
            let output = if connection.has_output() { PollFlags::POLLOUT } else { PollFlags::empty() };
            let input = if connection.is_paused() { PollFlags::empty() } else { PollFlags::POLLIN };
            PollFd::new(connection.socket.as_fd(), input | output)
        });
        let others = self.gate.descriptors().chain([self.control.wake.as_fd()]);
        let mut all: Vec<_> = connections.chain(others.map(|fd| PollFd::new(fd, PollFlags::POLLIN))).collect();
        let retries = self.gate.is_full || self.peers.shortage.is_some() || is_any_paused;
        let _ = poll(&mut all, PollTimeout::from(briefly.then_some(1u8).or(retries.then_some(10))));
        all[..self.peers.connections.len()].iter().map(|each| each.any() != Some(false)).collect()
    }

    fn admit(&mut self) {
        for caller in self.gate.admit() {
            match caller.purpose {
                Purpose::Control => {
                    let others = self.peers.connections.len();
                    self.peers.admit(caller.socket, caller.rank);
                    self.peers.read((0..=others).map(|index| index == others), &mut self.report);
                }
                Purpose::Data(path) => {
                    (self.report)(Event::Stream { from: caller.rank, path: path.into(), socket: caller.socket })
                }
                Purpose::Startup => {}
            }
        }
    }

    fn report_departures(&mut self, left: Vec<(usize, bool)>) {
        for (rank, abruptly) in left {
            if self.peers.departed.insert(rank) {
                (self.report)(Event::Gone { rank, abruptly });
            }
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

    /// Carries out the queued commands, and returns whether one was to stop.
    fn obey(&mut self) -> bool {
        let _ = self.control.wake.read();
        let mut stop = false;
        while let Some(command) = self.control.commands.pop() {
            match command {
                Command::Send { to, notice, descriptor } => self.peers.send(to, Some(notice), descriptor),
                Command::Flood(notice) => self.peers.flood(notice),
                Command::Listen(listener) => {
                    self.marks.push(CloseInChild::new(&listener));
                    self.gate.add(listener);
                }
                Command::Stop => stop = true,
                #[cfg(test)]
                Command::Crash => {
                    self.peers = Peers::none(self.control.clone());
                    return true;
                }
            }
        }
        stop
    }
}
