//! Packets over TCP, for hosts with no RDMA. Each direction has its own connection, which the
//! sender opens on first use, so two ranks that start at once have nothing to settle.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use slab::Slab;
use socket2::Socket;

use super::control::Control;
use super::{Arrival, Fill, HEADER, Header, Link, Peers, unreachable};
use crate::bootstrap::gate::Purpose;
use crate::bootstrap::net::is_transient;
use crate::error::{Context, Result};

const CAPACITY: usize = 64 << 10;
/// A frame is the payload's length in eight bytes, the header, and the payload.
const PREFIX: usize = 8 + HEADER;

pub(crate) struct TcpLink {
    control: Arc<Control>,
    outgoing: Peers<Outgoing>,
    /// The peers for which part of a frame is still here.
    unsent: Vec<usize>,
    incoming: Slab<Incoming>,
    readable: Epoll,
}

struct Outgoing {
    socket: Socket,
    buffer: Vec<u8>,
    waiting: std::ops::Range<usize>,
}

struct Incoming {
    peer: usize,
    socket: Socket,
    buffer: Vec<u8>,
    filled: usize,
}

impl Outgoing {
    /// Returns whether the socket has taken everything.
    fn write(&mut self) -> io::Result<bool> {
        while !self.waiting.is_empty() {
            match self.socket.send_with_flags(&self.buffer[self.waiting.clone()], libc::MSG_NOSIGNAL) {
                Ok(sent) => self.waiting.start += sent,
                Err(cause) if is_transient(&cause) => return Ok(false),
                Err(cause) => {
                    self.waiting = 0..0;
                    return Err(cause);
                }
            }
        }
        Ok(true)
    }

    /// Whether the peer's kernel has everything, or never will.
    fn is_acknowledged(&self) -> bool {
        let mut queued: libc::c_int = 0;
        // SAFETY: this request writes one int.
        let failed = unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) } != 0;
        failed || (queued == 0 && self.waiting.is_empty()) || !matches!(self.socket.take_error(), Ok(None))
    }
}

impl Incoming {
    /// Reports the whole frames that have come, and returns whether the connection is still open.
    /// Whether its end is a fault is for the control channel to say.
    fn read(&mut self, report: &mut dyn FnMut(Arrival)) -> bool {
        match (&self.socket).read(&mut self.buffer[self.filled..]) {
            Ok(0) => return false,
            Ok(got) => self.filled += got,
            Err(cause) => return is_transient(&cause),
        }
        let mut rest = &self.buffer[..self.filled];
        while let Some((prefix, after)) = rest.split_first_chunk::<PREFIX>() {
            let len = bytemuck::pod_read_unaligned::<u64>(&prefix[..8]) as usize;
            let Some((payload, after)) = after.split_at_checked(len) else { break };
            report(Arrival::Packet { peer: self.peer, header: bytemuck::pod_read_unaligned(&prefix[8..]), payload });
            rest = after;
        }
        let used = self.filled - rest.len();
        if used > 0 {
            self.buffer.copy_within(used..self.filled, 0);
            self.filled -= used;
        }
        true
    }
}

impl TcpLink {
    pub fn new(control: Arc<Control>) -> Result<Self> {
        let readable = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).cannot("create an epoll descriptor")?;
        Ok(Self { outgoing: Peers::new(control.size()), control, unsent: Vec::new(), incoming: Slab::new(), readable })
    }

    /// Starts reading a connection that a peer has opened.
    pub fn accept(&mut self, peer: usize, socket: Socket) -> Result<()> {
        let entry = self.incoming.vacant_entry();
        self.readable
            .add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, entry.key() as u64))
            .cannot("watch a socket")?;
        entry.insert(Incoming { peer, socket, buffer: vec![0; 2 * (PREFIX + CAPACITY)], filled: 0 });
        Ok(())
    }
}

impl Link for TcpLink {
    fn capacity(&self) -> usize {
        CAPACITY
    }

    fn try_send(&mut self, peer: usize, header: &Header, len: usize, fill: Fill) -> Result<bool> {
        let open = || {
            let (socket, knock) = self.control.dial(peer, Purpose::Data)?;
            self.unsent.push(peer);
            Ok(Outgoing { socket, waiting: 0..knock.len(), buffer: knock })
        };
        let lost = |cause: io::Error| unreachable(peer, cause);
        let out = self.outgoing.get_or_make(peer, open).map_err(lost)?;
        if !out.write().map_err(lost)? {
            return Ok(false);
        }
        if out.buffer.len() < PREFIX + len {
            out.buffer.resize(PREFIX + len, 0);
        }
        out.buffer[..8].copy_from_slice(&(len as u64).to_ne_bytes());
        out.buffer[8..PREFIX].copy_from_slice(bytemuck::bytes_of(header));
        fill(&mut out.buffer[PREFIX..PREFIX + len]);
        out.waiting = 0..PREFIX + len;
        if !out.write().map_err(lost)? && !self.unsent.contains(&peer) {
            self.unsent.push(peer);
        }
        Ok(true)
    }

    fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool> {
        let unsent = self.unsent.len();
        self.unsent.retain(|&peer| {
            let written = self.outgoing.get_mut(peer).map_or(Ok(true), Outgoing::write);
            written.map_err(|cause| report(Arrival::Broken { peer, error: unreachable(peer, cause) })) == Ok(false)
        });
        let mut events = [EpollEvent::empty(); 16];
        let ready = self.readable.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        for key in events[..ready].iter().map(|event| event.data() as usize) {
            if !self.incoming[key].read(report) {
                let _ = self.readable.delete(self.incoming.remove(key).socket);
            }
        }
        Ok(ready > 0 || self.unsent.len() < unsent)
    }

    fn is_handed_over(&self, peer: usize) -> bool {
        self.outgoing.get(peer).is_none_or(|out| out.waiting.is_empty())
    }

    fn is_delivered(&mut self, gone: &dyn Fn(usize) -> bool) -> bool {
        self.outgoing
            .known()
            .iter()
            .all(|&peer| gone(peer) || self.outgoing.get(peer).is_none_or(Outgoing::is_acknowledged))
    }
}
