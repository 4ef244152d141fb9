//! Packets over TCP, for hosts with no RDMA.

mod connection;
mod failover;
mod incoming;
mod journal;
mod outgoing;
mod spool;
mod survey;

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use socket2::Socket;

use self::connection::{Connection, Stage};
use self::outgoing::Outgoing;
use self::spool::Spares;
pub(crate) use self::survey::{open_for_control, open_rails};
use super::control::{Control, Event};
use super::{Abilities, Arrival, Attempt, Failover, Fill, Header, Link, Peers, Stretch, Watch};
use crate::bootstrap::gate::Purpose;
use crate::descriptors::{is_shortage, refusal};
use crate::error::{Context, Result};

/// A long packet is handed up in multiples of this, which hold whole tiles of a transpose.
const GRAIN: usize = 32 << 10;
/// The longest payload. Other packets to the same peer wait behind it.
const LONGEST_PACKET: usize = 1 << 20;
/// Up to this many connections are read in turn, which saves asking first which has something.
const READ_IN_TURN: usize = 2;

pub(crate) struct TcpLink {
    control: Arc<Control>,
    rail: Rail,
    connections: Peers<Connection>,
    /// The peers for which some bytes are still here.
    unsent: Vec<usize>,
    /// The paths that have broken outside a poll, and why.
    broken: Vec<(usize, String)>,
    /// It has every socket once there are too many to read in turn.
    readable: Epoll,
    is_read_in_turn: bool,
    spares: Spares,
}

/// An interface of every host.
struct Rail {
    /// Its place among the paths to a peer.
    path: u8,
    /// Its name on this host.
    name: String,
    /// Each rank's listener, unless it is the one that the control channel has first.
    addresses: Option<Arc<[SocketAddr]>>,
    rate: f64,
}

impl TcpLink {
    fn new(control: Arc<Control>, rail: Rail) -> Result<Self> {
        let readable = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).cannot("create an epoll descriptor")?;
        let (connections, (unsent, broken, spares)) = (Peers::new(control.size()), Default::default());
        Ok(Self { connections, control, rail, unsent, broken, readable, is_read_in_turn: true, spares })
    }

    /// Where this rank listens.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address_of(self.control.rank)
    }

    fn address_of(&self, rank: usize) -> Option<SocketAddr> {
        self.rail.addresses.as_ref().map(|all| all[rank]).or(self.control.address_of(rank))
    }

    /// Takes a peer's call, unless this rank's own outranks it.
    fn accept(&mut self, peer: usize, attempt: Attempt, socket: Socket) -> Result<()> {
        let own = self.connections.get(peer);
        if own.is_some_and(|own| own.attempt >= attempt && own.stage != Stage::Asking) {
            return Ok(());
        }
        let is_silenced = own.is_some_and(|own| own.is_silenced);
        let mut connection = Connection::answering(socket, attempt, &mut self.spares);
        (connection.is_silenced, connection.outgoing.may_forget) = (is_silenced, !is_silenced);
        self.install(peer, connection)
    }

    fn install(&mut self, peer: usize, connection: Connection) -> Result<()> {
        self.remove(peer);
        *self.connections.get_or_default(peer) = connection;
        self.unsent.push(peer);
        let known = self.connections.known();
        let unwatched = if self.is_read_in_turn { known } else { &[peer] };
        self.is_read_in_turn = known.len() <= READ_IN_TURN;
        for &peer in unwatched.iter().filter(|_| !self.is_read_in_turn) {
            if let Some(socket) = self.connections.get(peer).and_then(|connection| connection.socket.as_ref()) {
                self.readable
                    .add(socket, EpollEvent::new(EpollFlags::EPOLLIN, peer as u64))
                    .cannot("watch a socket")?;
            }
        }
        Ok(())
    }

    /// Takes out a peer's connection, closes it, and leaves one on which nothing passes.
    fn remove(&mut self, peer: usize) -> Connection {
        let mut connection = std::mem::take(self.connections.get_or_default(peer));
        // A forked child's copy of the socket would keep it in the set.
        connection.socket.take().map(|socket| self.readable.delete(socket));
        connection
    }

    /// An error is something that this host lacks.
    #[cold]
    fn dial(&mut self, peer: usize, attempt: Attempt) -> Result<()> {
        let stage = if self.control.rank > peer { Stage::Asking } else { Stage::Calling };
        match self.control.dial(peer, self.address_of(peer), Purpose::Data(self.rail.path, attempt.0)) {
            Ok((socket, handshake)) => self
                .install(peer, Connection { socket: Some(socket), attempt, stage, handshake, ..Connection::default() }),
            Err(cause) if is_shortage(&cause) => Err(refusal(format_args!("connect to rank {peer}"), &cause)),
            Err(cause) => {
                self.remove(peer);
                self.broken.push((peer, cause.to_string()));
                Ok(())
            }
        }
    }

    /// Lets `write` add to what goes to a peer, if all before has gone. With `starts`, it starts a packet.
    #[inline]
    fn write<T>(
        &mut self,
        peer: usize,
        starts: bool,
        write: impl FnOnce(&mut Outgoing, &Socket, &mut Spares) -> T,
    ) -> Result<Option<T>> {
        if self.connections.get(peer).is_none() {
            self.dial(peer, Attempt::FIRST)?;
        }
        let connection = self.connections.get_or_default(peer);
        let (true, Connection { socket: Some(socket), outgoing, .. }) = (connection.flush(), &mut *connection) else {
            if connection.stage == Stage::Finished {
                connection.stage = Stage::Broken;
                self.broken.push((peer, "the connection was closed".into()));
            }
            return Ok(None);
        };
        if starts && outgoing.is_open() {
            return Ok(None);
        }
        let written = write(outgoing, socket, &mut self.spares);
        if outgoing.has_unsent() && !self.unsent.contains(&peer) {
            self.unsent.push(peer);
        }
        Ok(Some(written))
    }

    /// Returns whether anything came.
    #[inline]
    fn read(&mut self, peer: usize, report: &mut dyn FnMut(Arrival)) -> bool {
        let connection = self.connections.get_or_default(peer);
        let Some(socket) = &connection.socket else { return false };
        match connection.incoming.read(peer, socket, &mut self.spares, report) {
            Ok(any) => {
                if any && connection.stage != Stage::Shared {
                    (connection.stage, connection.outgoing.may_forget) = (Stage::Shared, !connection.is_silenced);
                }
                any
            }
            Err(cause) => {
                self.end(peer, &cause, report);
                true
            }
        }
    }

    /// Whether a connection's orderly end is a fault is for the control channel to say.
    #[cold]
    fn end(&mut self, peer: usize, cause: &io::Error, report: &mut dyn FnMut(Arrival)) {
        let connection = self.connections.get_or_default(peer);
        let is_orderly = cause.kind() == io::ErrorKind::UnexpectedEof && connection.backlog(&mut self.spares) == 0;
        connection.socket.take().map(|socket| self.readable.delete(socket));
        match connection.stage {
            // The peer has probably made a call of its own.
            Stage::Asking => {}
            Stage::Shared if is_orderly => connection.stage = Stage::Finished,
            _ => {
                connection.stage = Stage::Broken;
                report(Arrival::Broken { peer, why: cause.to_string(), is_rejected: false });
            }
        }
    }
}

impl Link for TcpLink {
    fn abilities(&self) -> Abilities {
        let (longest, rate) = (LONGEST_PACKET, self.rail.rate);
        Abilities {
            whole: GRAIN,
            at_once: GRAIN,
            longest,
            eager: longest,
            takes_runs: true,
            moves_memory: false,
            rate,
            spinning: std::time::Duration::from_micros(5),
        }
    }

    fn start(&mut self, peer: usize, header: &Header, payload: Stretch) -> Result<Option<usize>> {
        self.write(peer, true, |outgoing, socket, spares| outgoing.stream(socket, spares, Some(header), payload))
    }

    fn go_on(&mut self, peer: usize, rest: Stretch) -> Result<usize> {
        let taken = self.write(peer, false, |outgoing, socket, spares| outgoing.stream(socket, spares, None, rest))?;
        Ok(taken.unwrap_or(0))
    }

    fn take_over(&mut self, peer: usize, rest: Stretch) {
        self.connections.get_or_default(peer).outgoing.take_over(&mut self.spares, rest);
        self.unsent.push(peer);
    }

    fn give_back(&mut self, peer: usize, lender: u64, most: usize) -> bool {
        let Some(connection) = self.connections.get_mut(peer) else { return true };
        connection.outgoing.journal.last_loan(Some(lender)).is_none() || {
            connection.backlog(&mut self.spares);
            connection.outgoing.journal.give_back(&mut self.spares.chunks, Some(lender), most)
        }
    }

    fn backlog(&mut self, peer: usize) -> Option<usize> {
        if self.connections.get(peer).is_none() {
            // A shortage is an error only for a path that has to be used.
            self.dial(peer, Attempt::FIRST).ok()?;
        }
        let connection = self.connections.get_mut(peer)?;
        (connection.stage == Stage::Shared).then(|| connection.backlog(&mut self.spares))
    }

    fn hear(&mut self, event: Event) -> Result<()> {
        if let Event::Stream { from, attempt, socket, .. } = event {
            self.accept(from, attempt, socket)
        } else {
            Ok(())
        }
    }

    fn arm(&self, watch: Watch) -> bool {
        let mut all = self.is_read_in_turn || watch(self.readable.0.as_fd(), false);
        for &peer in self.connections.known() {
            if let Some(connection @ Connection { socket: Some(socket), .. }) = self.connections.get(peer) {
                let wants_room = connection.has_unsent() || connection.outgoing.is_open();
                all &= !(self.is_read_in_turn || wants_room) || watch(socket.as_fd(), wants_room);
            }
        }
        all
    }

    fn try_send(&mut self, peer: usize, header: &Header, len: usize, fill: Fill) -> Result<bool> {
        Ok(self
            .write(peer, true, |outgoing, socket, spares| outgoing.send(socket, spares, header, len, fill))?
            .is_some())
    }

    fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool> {
        let unsent = self.unsent.len();
        self.unsent.retain(|&peer| {
            let connection = self.connections.get_or_default(peer);
            !connection.flush() && connection.has_unsent()
        });
        let mut any = self.unsent.len() < unsent;
        while let Some((peer, why)) = self.broken.pop() {
            report(Arrival::Broken { peer, why, is_rejected: false });
        }
        if self.is_read_in_turn {
            for index in 0..self.connections.known().len() {
                any |= self.read(self.connections.known()[index], report);
            }
        } else {
            let mut events = [EpollEvent::empty(); 16];
            let ready = self.readable.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
            for event in &events[..ready] {
                any |= self.read(event.data() as usize, report);
            }
        }
        Ok(any)
    }

    fn is_handed_over(&self, peer: usize) -> bool {
        !self.connections.get(peer).is_some_and(|it| it.outgoing.has_unsent() && it.has_unsent())
    }

    fn undelivered(&mut self, gone: &dyn Fn(usize) -> bool) -> usize {
        let mut left = self.broken.len();
        for peer in self.connections.known().to_vec().into_iter().filter(|&peer| !gone(peer)) {
            let connection = self.connections.get_or_default(peer);
            // The peer may be closing too, and waiting for an acknowledgement that no data will carry.
            connection.socket.as_ref().map(|socket| socket.set_tcp_quickack(true));
            left += connection.backlog(&mut self.spares);
        }
        left
    }

    fn failover(&mut self) -> Option<&mut dyn Failover> {
        Some(self)
    }
}
