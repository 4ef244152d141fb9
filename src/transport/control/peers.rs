//! The control connections to other ranks: making them, keeping one to each, and flooding over them.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::connection::Connection;
use super::{Control, Event, Notice, Subject};
use crate::bootstrap::gate::Purpose;
use crate::descriptors::is_shortage;

/// How many flooded notices are kept, for the ranks behind one that leaves without passing them on.
const KEPT_FLOODS: usize = 64;
const LONGEST_PAUSE: Duration = Duration::from_millis(1500);

pub(super) struct Peers {
    control: Arc<Control>,
    /// Two ranks that call each other at once have two, until the higher rank has retired its own.
    pub connections: Vec<Connection>,
    /// The ranks whose retired connection has ended before the other had said that it follows.
    overtaken: HashSet<usize>,
    pub departed: HashSet<usize>,
    /// Ranks seen to go, and whether abruptly. They are reported a round later, after whatever
    /// they sent on other connections.
    pub leaving: Vec<(usize, bool)>,
    /// The latest floods.
    flooded: VecDeque<Notice>,
    /// The departed ranks whose neighbours in the tree get this rank's floods.
    bypassed: HashSet<usize>,
    /// Notices for ranks that could not be called, and what this host lacked.
    deferred: Vec<(usize, Option<Notice>, Option<OwnedFd>)>,
    pub shortage: Option<io::Error>,
}

/// A rank's parent and children in the tree that spans the job.
fn tree_neighbours(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let parent = rank.checked_sub(1).map(|before| before / 2);
    parent.into_iter().chain(2 * rank + 1..size.min(2 * rank + 3))
}

fn bare(subject: Subject) -> Notice {
    Notice::new(subject, 0, ())
}

impl Peers {
    pub fn none(control: Arc<Control>) -> Self {
        let (connections, overtaken, departed, leaving, flooded, bypassed, deferred) = Default::default();
        Self { control, connections, overtaken, departed, leaving, flooded, bypassed, deferred, shortage: None }
    }

    /// Calls this rank's parent.
    pub fn new(control: Arc<Control>) -> Self {
        let mut peers = Self::none(control);
        if let Some(before) = peers.control.rank.checked_sub(1) {
            peers.send(before / 2, None, None);
        }
        peers
    }

    /// Takes a call. Of two connections to a rank, the one that the lower rank made stays.
    pub fn admit(&mut self, socket: Socket, peer: usize) {
        let mut admitted = Connection::new(socket, peer, true);
        // From this the caller knows that it was let in, and so is owed a goodbye.
        admitted.queue(bytemuck::bytes_of(&bare(Subject::Alive)), None);
        if let Some(own) = self.connections.iter_mut().find(|own| own.peer == peer).filter(|_| peer < self.control.rank)
        {
            own.queue(bytemuck::bytes_of(&bare(Subject::Retired)), None);
            own.is_retired = true;
            admitted.queue(bytemuck::bytes_of(&bare(Subject::Moved)), None);
        }
        self.connections.push(admitted);
    }

    /// Reports what has come on the connections that are `ready`.
    pub fn read(&mut self, mut ready: impl Iterator<Item = bool>, report: &mut impl FnMut(Event)) {
        let (Self { connections, overtaken, leaving, .. }, mut ended) = (self, Vec::new());
        connections.retain_mut(|connection| {
            let (from, is_ready) = (connection.peer, ready.next() == Some(true));
            while is_ready && !connection.is_paused() {
                let abruptly = match connection.read() {
                    Ok(None) => break,
                    Ok(Some((notice, descriptor))) => match notice.subject() {
                        Some(Subject::Goodbye) => Some(false),
                        Some(Subject::Retired) => None,
                        Some(Subject::Moved) => {
                            connection.paused_until =
                                (!overtaken.remove(&from)).then(|| Instant::now() + LONGEST_PAUSE);
                            continue;
                        }
                        _ => {
                            report(Event::Notice { from, notice, descriptor });
                            continue;
                        }
                    },
                    Err(cause) => Some(connection.heard || cause.kind() == io::ErrorKind::TimedOut),
                };
                leaving.extend(abruptly.filter(|_| !connection.is_retired).map(|abruptly| (from, abruptly)));
                ended.extend((!connection.is_retired).then_some(from));
                return false;
            }
            true
        });
        for peer in ended {
            match connections.iter_mut().find(|other| other.peer == peer && other.paused_until.is_some()) {
                Some(other) => other.paused_until = None,
                None => _ = overtaken.insert(peer),
            }
        }
    }

    /// Queues a notice, calling the rank first if need be. With no notice, it only calls.
    pub fn send(&mut self, to: usize, notice: Option<Notice>, descriptor: Option<OwnedFd>) {
        let is_deferred = self.deferred.iter().any(|deferred| deferred.0 == to);
        match (!is_deferred).then(|| self.connection_to(to)) {
            Some(Ok(connection)) => {
                if let Some((connection, notice)) = connection.zip(notice) {
                    connection.queue(bytemuck::bytes_of(&notice), descriptor);
                }
                return;
            }
            Some(Err(cause)) => self.shortage = Some(cause),
            None => {}
        }
        self.deferred.push((to, notice, descriptor));
    }

    /// Tries again to call the ranks for which this host had no room.
    pub fn retry(&mut self) {
        self.shortage = None;
        std::mem::take(&mut self.deferred)
            .into_iter()
            .for_each(|(to, notice, descriptor)| self.send(to, notice, descriptor));
    }

    pub fn flood(&mut self, notice: Notice) {
        self.send_to_all(notice);
        // A child may not have called yet.
        for rank in tree_neighbours(self.control.rank, self.control.size()) {
            if !self.connections.iter().any(|connection| connection.peer == rank) {
                self.send(rank, Some(notice), None);
            }
        }
        self.flooded.truncate(KEPT_FLOODS - 1);
        self.flooded.push_front(notice);
    }

    /// A rank that leaves cuts the tree. So once there is something to flood, this rank takes over its neighbours.
    pub fn bypass_departed(&mut self) {
        if self.flooded.is_empty() {
            return;
        }
        let (here, size) = (self.control.rank, self.control.size());
        let mut edge: Vec<_> =
            self.bypassed.iter().chain([&here]).flat_map(|&rank| tree_neighbours(rank, size)).collect();
        while let Some(rank) = edge.pop() {
            if self.has_left(rank) && self.bypassed.insert(rank) {
                for next in tree_neighbours(rank, size).filter(|&next| next != here) {
                    self.flooded.clone().into_iter().rev().for_each(|notice| self.send(next, Some(notice), None));
                    edge.push(next);
                }
            }
        }
    }

    /// Says so on each connection that has yet to be told, which may have been made since the last time.
    pub fn say_goodbye(&mut self) {
        for connection in
            self.connections.iter_mut().filter(|connection| !connection.is_retired && !connection.has_goodbye)
        {
            connection.queue(bytemuck::bytes_of(&bare(Subject::Goodbye)), None);
            connection.has_goodbye = true;
        }
    }

    fn send_to_all(&mut self, notice: Notice) {
        let open = self.connections.iter_mut().filter(|connection| !connection.is_retired);
        open.for_each(|connection| connection.queue(bytemuck::bytes_of(&notice), None));
    }

    fn has_left(&self, rank: usize) -> bool {
        self.departed.contains(&rank) || self.leaving.iter().any(|left| left.0 == rank)
    }

    /// `None` if the rank has left. An error is this host's own.
    fn connection_to(&mut self, peer: usize) -> io::Result<Option<&mut Connection>> {
        if let Some(index) =
            self.connections.iter().position(|connection| connection.peer == peer && !connection.is_retired)
        {
            return Ok(self.connections.get_mut(index));
        }
        if self.has_left(peer) {
            return Ok(None);
        }
        match self.control.dial(peer, None, Purpose::Control) {
            Ok((socket, knock)) => {
                let mut connection = Connection::new(socket, peer, false);
                connection.queue(&knock, None);
                connection.write();
                self.connections.push(connection);
                Ok(self.connections.last_mut())
            }
            Err(cause) if is_shortage(&cause) => Err(cause),
            Err(cause) => {
                if cause.kind() != io::ErrorKind::ConnectionRefused {
                    crate::error::warn(format_args!("rank {} cannot call rank {peer}: {cause}", self.control.rank));
                }
                self.leaving.push((peer, false));
                Ok(None)
            }
        }
    }
}
