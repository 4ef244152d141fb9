//! Packets over TCP, for hosts with no RDMA.
//!
//! Two ranks share one connection on each rail, so that data going one way carries the acknowledgements for the
//! other. Either may dial. The lower rank sends at once, and turns down a call if it has made its
//! own. The higher sends only when its call has been answered, or the lower's has come.

mod incoming;
mod outgoing;
mod spool;
mod survey;

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use socket2::Socket;

use self::incoming::Incoming;
use self::outgoing::Outgoing;
use self::spool::Spares;
pub(crate) use self::survey::open_rails;
use super::control::{Control, Event};
use super::{Abilities, Arrival, Fill, Header, Link, Peers, Stretch, Watch, unreachable};
use crate::bootstrap::gate::Purpose;
use crate::descriptors::{is_shortage, refusal};
use crate::error::{Context, Error, Result};

/// A long packet is handed up in multiples of this, which hold whole tiles of a transpose.
const GRAIN: usize = 32 << 10;
/// The longest payload. Other packets to the same peer wait behind it.
const LONGEST_PACKET: usize = 1 << 20;
/// Up to this many connections are read in turn, which saves asking first which has something.
const READ_IN_TURN: usize = 2;
/// Connections are checked this often for bytes that do not get through. The clock is read once in so many polls.
const CHECKS: Duration = Duration::from_millis(500);
const POLLS_PER_CLOCK: u32 = 64;

/// What goes before a payload. It fills a cache line, so that the payload starts on one.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Prefix {
    header: Header,
    len: usize,
    unused: usize,
}

const PREFIX: usize = size_of::<Prefix>();

pub(crate) struct TcpLink {
    control: Arc<Control>,
    rail: Rail,
    /// The polls so far, and the time of the last check.
    checked: (u32, Instant),
    connections: Peers<Connection>,
    /// The peers for which some bytes are still here.
    unsent: Vec<usize>,
    /// It has every socket once there are too many to read in turn.
    readable: Epoll,
    spares: Spares,
}

/// An interface of every host.
struct Rail {
    /// Its place among the paths to a peer.
    path: u8,
    /// Each rank's listener, unless it is the one that the control channel uses.
    addresses: Option<Vec<SocketAddr>>,
    rate: f64,
}

#[derive(Default)]
struct Connection {
    /// `None` once it has ended.
    socket: Option<Socket>,
    /// This is the higher rank's own call, and has not been answered.
    is_unanswered: bool,
    /// It is not the first path, and is not yet known to work. So nothing has been trusted to it.
    is_untried: bool,
    outgoing: Outgoing,
    incoming: Incoming,
}

impl TcpLink {
    fn new(control: Arc<Control>, rail: Rail) -> Result<Self> {
        let readable = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).cannot("create an epoll descriptor")?;
        let (connections, checked) = (Peers::new(control.size()), (0, Instant::now()));
        Ok(Self { connections, control, rail, checked, unsent: Vec::new(), readable, spares: Spares::default() })
    }

    /// Where this rank listens.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address_of(self.control.rank)
    }

    fn address_of(&self, rank: usize) -> Option<SocketAddr> {
        self.rail.addresses.as_ref().map(|all| all[rank]).or(self.control.address_of(rank))
    }

    /// Takes a peer's call, unless this rank's own outranks it.
    fn accept(&mut self, peer: usize, socket: Socket) -> Result<()> {
        if self.connections.get(peer).is_some_and(|own| !own.is_unanswered) {
            return Ok(());
        }
        let answer = (self.control.rank < peer).then_some([0; PREFIX]);
        self.install(peer, socket, answer.as_slice().as_flattened(), false)
    }

    /// Makes `socket` the connection to a peer, with `opening` as its first bytes.
    fn install(&mut self, peer: usize, socket: Socket, opening: &[u8], is_unanswered: bool) -> Result<()> {
        let before = self.connections.known().len();
        let connection = self.connections.get_or_default(peer);
        connection.close(&self.readable);
        let outgoing = Outgoing::starting_with(opening, &mut self.spares);
        let (is_untried, incoming) = (self.rail.path > 0, Incoming::default());
        *connection = Connection { socket: Some(socket), is_unanswered, is_untried, outgoing, incoming };
        self.unsent.push(peer);
        let known = self.connections.known();
        let unwatched = if before > READ_IN_TURN { &[peer] } else { known };
        for &peer in unwatched.iter().filter(|_| known.len() > READ_IN_TURN) {
            if let Some(socket) = self.connections.get(peer).and_then(|connection| connection.socket.as_ref()) {
                self.readable
                    .add(socket, EpollEvent::new(EpollFlags::EPOLLIN, peer as u64))
                    .cannot("watch a socket")?;
            }
        }
        Ok(())
    }

    #[cold]
    fn dial(&mut self, peer: usize) -> Result<()> {
        let dialled = self.control.dial(peer, self.address_of(peer), Purpose::Data(self.rail.path));
        let (socket, knock) = dialled.map_err(|cause| failure(peer, &cause))?;
        self.install(peer, socket, &knock, self.control.rank > peer)
    }

    /// Lets `write` add to what goes to a peer, if all before has gone. With `starts`, it starts a packet.
    #[inline]
    fn write<T>(
        &mut self,
        peer: usize,
        starts: bool,
        write: impl FnOnce(&mut Outgoing, &Socket, &mut Spares) -> io::Result<T>,
    ) -> Result<Option<T>> {
        if self.connections.get(peer).is_none() {
            self.dial(peer)?;
        }
        let Connection { socket, is_unanswered, outgoing, .. } = self.connections.get_or_default(peer);
        let Some(socket) = socket else {
            return if *is_unanswered { Ok(None) } else { Err(unreachable(peer, "it has closed the connection")) };
        };
        let lost = |cause| failure(peer, &cause);
        if !outgoing.flush(socket, &mut self.spares).map_err(lost)? || *is_unanswered || (starts && outgoing.is_open())
        {
            return Ok(None);
        }
        let written = write(outgoing, socket, &mut self.spares).map_err(lost)?;
        if outgoing.has_unsent() && !self.unsent.contains(&peer) {
            self.unsent.push(peer);
        }
        Ok(Some(written))
    }

    /// Ends the connections on which bytes have long failed to get through.
    #[cold]
    fn check(&mut self, report: &mut dyn FnMut(Arrival)) {
        self.checked.1 = Instant::now();
        for peer in self.connections.known().to_vec() {
            let connection = self.connections.get_or_default(peer);
            if connection.socket.as_ref().is_some_and(|socket| connection.outgoing.is_stuck(socket)) {
                connection.close(&self.readable);
                if !connection.is_untried {
                    let address = self.address_of(peer).map(|it| it.ip().to_string()).unwrap_or_default();
                    let why = format!("{address} has long acknowledged nothing; check that link and its MTU");
                    report(Arrival::Broken { peer, error: unreachable(peer, why) });
                }
            }
        }
    }

    /// Returns whether anything came. Whether a connection's orderly end is a fault is for the control channel to say.
    fn read(&mut self, peer: usize, report: &mut dyn FnMut(Arrival)) -> bool {
        let connection = self.connections.get_or_default(peer);
        let Some(socket) = &connection.socket else { return false };
        match connection.incoming.read(peer, socket, &mut self.spares, report) {
            Ok(any) => {
                connection.is_unanswered &= !any;
                connection.is_untried &= !any;
                any
            }
            Err(cause) => {
                connection.close(&self.readable);
                let has_lost = connection.outgoing.has_unsent() || cause.kind() != io::ErrorKind::UnexpectedEof;
                if has_lost && !connection.is_unanswered && !connection.is_untried {
                    report(Arrival::Broken { peer, error: unreachable(peer, cause) });
                }
                true
            }
        }
    }
}

/// What this host lacks is not the peer's loss.
fn failure(peer: usize, cause: &io::Error) -> Error {
    if is_shortage(cause) { refusal(format_args!("connect to rank {peer}"), cause) } else { unreachable(peer, cause) }
}

impl Connection {
    fn close(&mut self, readable: &Epoll) {
        // A forked child's copy of the socket would keep it in the set.
        self.socket.take().map(|socket| readable.delete(socket));
    }
}

impl Link for TcpLink {
    fn abilities(&self) -> Abilities {
        let (longest, rate) = (LONGEST_PACKET, self.rail.rate);
        Abilities { whole: GRAIN, at_once: GRAIN, longest, takes_runs: true, moves_memory: false, rate }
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

    fn backlog(&mut self, peer: usize) -> Option<usize> {
        if self.connections.get(peer).is_none() && self.dial(peer).is_err() {
            // It counts as a call that will never be answered, so the peer's own is still taken.
            *self.connections.get_or_default(peer) =
                Connection { is_unanswered: true, is_untried: true, ..Connection::default() };
        }
        let Connection { socket, is_unanswered, is_untried, outgoing, .. } = self.connections.get_mut(peer)?;
        let backlog = outgoing.backlog(socket.as_ref().filter(|_| !*is_unanswered)?);
        // The opening bytes have been acknowledged.
        *is_untried &= backlog > 0;
        (!*is_untried).then_some(backlog)
    }

    fn hear(&mut self, event: Event) -> Result<()> {
        if let Event::Stream { from, socket, .. } = event { self.accept(from, socket) } else { Ok(()) }
    }

    fn arm(&self, watch: Watch) -> bool {
        let is_read_in_turn = self.connections.known().len() <= READ_IN_TURN;
        let mut all = is_read_in_turn || watch(self.readable.0.as_fd(), false);
        for &peer in self.connections.known() {
            if let Some(Connection { socket: Some(socket), outgoing, .. }) = self.connections.get(peer) {
                let wants_room = outgoing.has_unsent() || outgoing.is_open();
                all &= !(is_read_in_turn || wants_room) || watch(socket.as_fd(), wants_room);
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
        self.checked.0 = self.checked.0.wrapping_add(1);
        if self.checked.0.is_multiple_of(POLLS_PER_CLOCK) && self.checked.1.elapsed() > CHECKS {
            self.check(report);
        }
        let unsent = self.unsent.len();
        self.unsent.retain(|&peer| {
            let Connection { socket, outgoing, .. } = self.connections.get_or_default(peer);
            // A broken socket shows when it has been read to its end.
            socket.as_ref().is_some_and(|socket| matches!(outgoing.flush(socket, &mut self.spares), Ok(false)))
        });
        let mut any = self.unsent.len() < unsent;
        if self.connections.known().len() <= READ_IN_TURN {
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
        let is_left = |it: &Connection| it.outgoing.has_unsent() && it.socket.is_some() && !it.is_untried;
        !self.connections.get(peer).is_some_and(is_left)
    }

    fn undelivered(&mut self, gone: &dyn Fn(usize) -> bool) -> usize {
        let left = |&peer: &usize| match self.connections.get(peer) {
            Some(Connection { socket: Some(socket), outgoing, is_unanswered: false, is_untried: false, .. })
                if !gone(peer) =>
            {
                // The peer may be closing too, and waiting for an acknowledgement that no data will carry.
                let _ = socket.set_tcp_quickack(true);
                if matches!(socket.take_error(), Ok(None)) { outgoing.backlog(socket) } else { 0 }
            }
            _ => 0,
        };
        self.connections.known().iter().map(left).sum()
    }
}
