//! The thread that serves the control channel.

use std::collections::{HashSet, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::SigSet;
use socket2::Socket;

use super::connection::Connection;
use super::{Command, Control, Event, Notice, Subject};
use crate::bootstrap::gate::{Gate, Purpose};
use crate::error::{Context, Result};
use crate::fork::CloseInChild;

/// How long closing waits for the last notices to leave.
const LINGER: Duration = Duration::from_secs(2);
/// How many flooded notices are kept, for the ranks behind one that leaves without passing them on.
const KEPT_FLOODS: usize = 64;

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
        let _marks = listeners.iter().map(CloseInChild::new).collect();
        let gate = Gate::new(control.key, control.rank, listeners, &[]);
        let (connections, departed, leaving, flooded, bypassed) = Default::default();
        let server = Server {
            control: control.clone(),
            _marks,
            gate,
            connections,
            departed,
            leaving,
            flooded,
            bypassed,
            report,
        };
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
    _marks: Vec<CloseInChild>,
    gate: Gate,
    /// Two ranks that call each other at once have two. Each sends on the first that it has.
    connections: Vec<Connection>,
    departed: HashSet<usize>,
    /// Ranks seen to go, and whether abruptly. They are reported a round later, after whatever
    /// they sent on other connections.
    leaving: Vec<(usize, bool)>,
    /// The latest floods.
    flooded: VecDeque<Notice>,
    /// The departed ranks whose neighbours in the tree get this rank's floods.
    bypassed: HashSet<usize>,
    report: F,
}

/// A rank's parent and children in the tree that spans the job.
fn tree_neighbours(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let parent = rank.checked_sub(1).map(|before| before / 2);
    parent.into_iter().chain(2 * rank + 1..size.min(2 * rank + 3))
}

impl<F: FnMut(Event)> Server<F> {
    fn run(mut self) {
        // Signals are the program's business, on its own threads.
        let _ = SigSet::all().thread_block();
        if let Some(before) = self.control.rank.checked_sub(1) {
            self.connection_to(before / 2);
        }
        let mut deadline = None;
        loop {
            let left = std::mem::take(&mut self.leaving);
            let ready = self.wait(!left.is_empty() || deadline.is_some());
            self.read(&ready);
            self.admit();
            for (rank, abruptly) in left {
                if self.departed.insert(rank) {
                    (self.report)(Event::Gone { rank, abruptly });
                }
            }
            let stops = self.obey();
            self.bypass_departed();
            if stops {
                deadline = Some(Instant::now() + LINGER);
                self.queue_for_all(Notice::new(Subject::Goodbye, 0, ()));
            }
            self.connections.iter_mut().for_each(Connection::write);
            if deadline.is_some_and(|end| Instant::now() > end || !self.connections.iter().any(Connection::has_output))
            {
                return;
            }
        }
    }

    /// Sleeps until there is work, and returns which connections have some.
    fn wait(&self, briefly: bool) -> Vec<bool> {
        let connections = self.connections.iter().map(|connection| {
            let output = if connection.has_output() { PollFlags::POLLOUT } else { PollFlags::empty() };
            PollFd::new(connection.socket.as_fd(), PollFlags::POLLIN | output)
        });
        let others = self.gate.descriptors().chain([self.control.wake.as_fd()]);
        let mut all: Vec<_> = connections.chain(others.map(|fd| PollFd::new(fd, PollFlags::POLLIN))).collect();
        let _ = poll(&mut all, if briefly { PollTimeout::from(1u8) } else { PollTimeout::NONE });
        all[..self.connections.len()].iter().map(|each| each.any() != Some(false)).collect()
    }

    fn read(&mut self, ready: &[bool]) {
        let mut ready = ready.iter();
        let Self { connections, leaving, report, .. } = self;
        connections.retain_mut(|connection| {
            let from = connection.peer;
            let mut more = ready.next() == Some(&true);
            while more {
                match connection.read() {
                    Ok(None) => more = false,
                    Ok(Some((notice, _))) if notice.subject() == Some(Subject::Goodbye) => {
                        leaving.push((from, false));
                        return false;
                    }
                    Ok(Some((notice, descriptor))) => report(Event::Notice { from, notice, descriptor }),
                    Err(cause) => {
                        leaving.push((from, connection.heard || cause.kind() == std::io::ErrorKind::TimedOut));
                        return false;
                    }
                }
            }
            true
        });
    }

    fn admit(&mut self) {
        for caller in self.gate.admit() {
            match caller.purpose {
                Purpose::Control => {
                    let mut connection = Connection::new(caller.socket, caller.rank, true);
                    // From this the caller knows that it was let in, and so is owed a goodbye.
                    connection.queue(bytemuck::bytes_of(&Notice::new(Subject::Alive, 0, ())), None);
                    self.connections.push(connection);
                    let mut only_it = vec![false; self.connections.len() - 1];
                    only_it.push(true);
                    self.read(&only_it);
                }
                Purpose::Data => (self.report)(Event::Stream { from: caller.rank, socket: caller.socket }),
                Purpose::Startup => {}
            }
        }
    }

    /// Carries out the queued commands, and returns whether one was to stop.
    fn obey(&mut self) -> bool {
        let _ = self.control.wake.read();
        let mut stop = false;
        while let Some(command) = self.control.commands.pop() {
            match command {
                Command::Send { to, notice, descriptor } => self.queue(to, notice, descriptor),
                Command::Flood(notice) => self.flood(notice),
                Command::Stop => stop = true,
                #[cfg(test)]
                Command::Crash => {
                    self.connections.clear();
                    return true;
                }
            }
        }
        stop
    }

    fn queue(&mut self, to: usize, notice: Notice, descriptor: Option<OwnedFd>) {
        if let Some(connection) = self.connection_to(to) {
            connection.queue(bytemuck::bytes_of(&notice), descriptor);
        }
    }

    fn flood(&mut self, notice: Notice) {
        // A child may not have called yet.
        for rank in tree_neighbours(self.control.rank, self.control.size()) {
            self.connection_to(rank);
        }
        self.queue_for_all(notice);
        self.flooded.truncate(KEPT_FLOODS - 1);
        self.flooded.push_front(notice);
    }

    /// A rank that leaves cuts the tree. So once there is something to flood, this rank takes over its neighbours.
    fn bypass_departed(&mut self) {
        if self.flooded.is_empty() {
            return;
        }
        let (here, size) = (self.control.rank, self.control.size());
        let mut edge: Vec<_> =
            self.bypassed.iter().chain([&here]).flat_map(|&rank| tree_neighbours(rank, size)).collect();
        while let Some(rank) = edge.pop() {
            if self.has_left(rank) && self.bypassed.insert(rank) {
                for next in tree_neighbours(rank, size).filter(|&next| next != here) {
                    self.flooded.clone().into_iter().rev().for_each(|notice| self.queue(next, notice, None));
                    edge.push(next);
                }
            }
        }
    }

    fn has_left(&self, rank: usize) -> bool {
        self.departed.contains(&rank) || self.leaving.iter().any(|left| left.0 == rank)
    }

    fn queue_for_all(&mut self, notice: Notice) {
        self.connections.iter_mut().for_each(|connection| connection.queue(bytemuck::bytes_of(&notice), None));
    }

    fn connection_to(&mut self, peer: usize) -> Option<&mut Connection> {
        if let Some(index) = self.connections.iter().position(|connection| connection.peer == peer) {
            return self.connections.get_mut(index);
        }
        if self.has_left(peer) {
            return None;
        }
        match self.control.dial(peer, Purpose::Control) {
            Ok((socket, knock)) => {
                let mut connection = Connection::new(socket, peer, false);
                connection.queue(&knock, None);
                self.connections.push(connection);
                self.connections.last_mut()
            }
            Err(cause) => {
                if cause.kind() != std::io::ErrorKind::ConnectionRefused {
                    crate::error::warn(format_args!("rank {} cannot call rank {peer}: {cause}", self.control.rank));
                }
                self.leaving.push((peer, false));
                None
            }
        }
    }
}
