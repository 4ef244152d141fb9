//! Packets over TCP, for hosts with no RDMA.
//!
//! Two ranks share one connection, so that data going one way carries the acknowledgements for the
//! other. Either may dial. The lower rank sends at once, and turns down a call if it has made its
//! own. The higher sends only when its call has been answered, or the lower's has come.

mod incoming;
mod outgoing;
mod spool;

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use socket2::Socket;

use self::incoming::Incoming;
use self::outgoing::Outgoing;
use self::spool::Spares;
use super::control::Control;
use super::{Arrival, Fill, Header, Link, Peers, Watch, unreachable};
use crate::bootstrap::gate::Purpose;
use crate::datatype::Region;
use crate::descriptors::{is_shortage, refusal};
use crate::error::{Context, Error, Result};

/// A long packet is handed up in multiples of this, which hold whole tiles of a transpose.
const GRAIN: usize = 32 << 10;
/// The longest payload. Other packets to the same peer wait behind it.
pub(crate) const LONGEST_PACKET: usize = 1 << 20;
/// Up to this many connections are read in turn, which saves asking first which has something.
const READ_IN_TURN: usize = 2;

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
    connections: Peers<Connection>,
    /// The peers for which some bytes are still here.
    unsent: Vec<usize>,
    /// It has every socket once there are too many to read in turn.
    readable: Epoll,
    spares: Spares,
}

#[derive(Default)]
struct Connection {
    /// `None` once it has ended.
    socket: Option<Socket>,
    /// This is the higher rank's own call, and has not been answered.
    is_unanswered: bool,
    outgoing: Outgoing,
    incoming: Incoming,
}

/// Some of a region's stream, as it is to be sent.
#[derive(Clone)]
pub(crate) struct Stretch<'a> {
    pub region: &'a Region,
    pub range: Range<usize>,
    /// Whether the kernel is given its runs, and not a packed copy.
    pub is_direct: bool,
}

impl TcpLink {
    pub fn new(control: Arc<Control>) -> Result<Self> {
        let readable = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).cannot("create an epoll descriptor")?;
        let connections = Peers::new(control.size());
        Ok(Self { connections, control, unsent: Vec::new(), readable, spares: Spares::default() })
    }

    /// Takes a peer's call, unless this rank's own outranks it.
    pub fn accept(&mut self, peer: usize, socket: Socket) -> Result<()> {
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
        *connection = Connection { socket: Some(socket), is_unanswered, outgoing, incoming: Incoming::default() };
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
        let (socket, knock) = self.control.dial(peer, Purpose::Data).map_err(|cause| failure(peer, &cause))?;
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

    /// Starts a packet of any length up to [`LONGEST_PACKET`], and returns how much of its payload
    /// was taken, or `None` if there is no room yet. Until the rest has been given to
    /// [`go_on`](Self::go_on) or [`take_over`](Self::take_over), nothing else goes to the peer.
    pub fn try_start(&mut self, peer: usize, header: &Header, payload: Stretch) -> Result<Option<usize>> {
        self.write(peer, true, |outgoing, socket, spares| outgoing.stream(socket, spares, Some(header), payload))
    }

    /// Takes some of the rest of a payload, and returns how much.
    pub fn go_on(&mut self, peer: usize, rest: Stretch) -> Result<usize> {
        Ok(self
            .write(peer, false, |outgoing, socket, spares| outgoing.stream(socket, spares, None, rest))?
            .unwrap_or(0))
    }

    /// Copies the rest of a payload, whose memory is about to go.
    pub fn take_over(&mut self, peer: usize, rest: Stretch) {
        self.connections.get_or_default(peer).outgoing.take_over(&mut self.spares, rest);
        self.unsent.push(peer);
    }

    pub fn arm(&self, watch: Watch) -> bool {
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

    /// Returns whether anything came. Whether a connection's end is a fault is for the control channel to say.
    fn read(&mut self, peer: usize, report: &mut dyn FnMut(Arrival)) -> bool {
        let connection = self.connections.get_or_default(peer);
        let Some(socket) = &connection.socket else { return false };
        match connection.incoming.read(peer, socket, &mut self.spares, report) {
            Ok(any) => {
                connection.is_unanswered &= !any;
                any
            }
            Err(cause) => {
                connection.close(&self.readable);
                if !connection.is_unanswered && connection.outgoing.has_unsent() {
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
    fn capacity(&self) -> usize {
        GRAIN
    }

    fn try_send(&mut self, peer: usize, header: &Header, len: usize, fill: Fill) -> Result<bool> {
        Ok(self
            .write(peer, true, |outgoing, socket, spares| outgoing.send(socket, spares, header, len, fill))?
            .is_some())
    }

    fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool> {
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
        self.connections
            .get(peer)
            .is_none_or(|connection| !connection.outgoing.has_unsent() || connection.socket.is_none())
    }

    fn is_delivered(&mut self, gone: &dyn Fn(usize) -> bool) -> bool {
        let is_settled = |&&peer: &&usize| match self.connections.get(peer) {
            Some(Connection { socket: Some(socket), outgoing, is_unanswered: false, .. }) if !gone(peer) => {
                // The peer may be closing too, and waiting for an acknowledgement that no data will carry.
                let _ = socket.set_tcp_quickack(true);
                outgoing.is_acknowledged(socket)
            }
            _ => true,
        };
        self.connections.known().iter().filter(is_settled).count() == self.connections.known().len()
    }
}
