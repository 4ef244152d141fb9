//! The sending half of a connection. It keeps no pointer to a user's memory between calls.

use std::io;
use std::os::fd::AsRawFd;

use socket2::Socket;

use super::spool::{Run, Spares, Spool, message};
use super::{PREFIX, Prefix};
use crate::bootstrap::net::is_transient;
use crate::sge::gather;
use crate::transport::{Fill, Header, Stretch};

/// The most bytes packed for one system call. They stay in the level-2 cache until the kernel has them.
const PACKED: usize = 256 << 10;
/// The kernel's tries come 0.2 s apart at first, and the pause doubles. So this many in a row take about 13 s.
const MOST_TRIES: u8 = 6;

#[derive(Default)]
pub(super) struct Outgoing {
    unsent: Spool,
    /// The bytes of the packet under way that have yet to be given.
    owed: usize,
}

/// The bytes that a socket took, which are none if it was full.
fn taken(outcome: io::Result<usize>) -> io::Result<usize> {
    outcome.or_else(|cause| if is_transient(&cause) { Ok(0) } else { Err(cause) })
}

impl Outgoing {
    pub fn starting_with(bytes: &[u8], spares: &mut Spares) -> Self {
        let mut outgoing = Self::default();
        outgoing.queue(spares, bytes);
        outgoing
    }

    fn queue(&mut self, spares: &mut Spares, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.unsent.push(spares, bytes.len(), |room| room.copy_from_slice(bytes));
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.bytes().is_empty()
    }

    /// Whether a packet is under way.
    pub fn is_open(&self) -> bool {
        self.owed > 0
    }

    /// Returns whether the socket has taken everything.
    #[inline]
    pub fn flush(&mut self, socket: &Socket, spares: &mut Spares) -> io::Result<bool> {
        if self.has_unsent() {
            // The end of a piece shares a segment with the start of the next.
            let flags = libc::MSG_NOSIGNAL | if self.is_open() { libc::MSG_MORE } else { 0 };
            let sent = taken(socket.send_with_flags(self.unsent.bytes(), flags))?;
            self.unsent.pop(spares, sent);
        }
        Ok(!self.has_unsent())
    }

    /// Sends a packet whose payload `fill` writes.
    pub fn send(
        &mut self,
        socket: &Socket,
        spares: &mut Spares,
        header: &Header,
        len: usize,
        fill: Fill,
    ) -> io::Result<()> {
        self.queue(spares, bytemuck::bytes_of(&Prefix { header: *header, len, unused: 0 }));
        self.unsent.push(spares, len, fill);
        self.flush(socket, spares).map(drop)
    }

    /// Sends the start of a stretch, and returns how much of it is dealt with. With a header, the
    /// stretch is the payload of a new packet, and without, the rest of the one under way.
    pub fn stream(
        &mut self,
        socket: &Socket,
        spares: &mut Spares,
        header: Option<&Header>,
        Stretch { region, range, is_direct }: Stretch,
    ) -> io::Result<usize> {
        let prefix = header.map(|&header| Prefix { header, len: range.len(), unused: 0 });
        let prefix: &[u8] = bytemuck::cast_slice(prefix.as_slice());
        if !is_direct {
            let len = range.len().min(PACKED);
            self.queue(spares, prefix);
            self.unsent.push(spares, len, |room| region.pack(range.start, room));
            self.owed = range.len() - len;
            return self.flush(socket, spares).map(|_| len);
        }
        spares.list.clear();
        spares.list.extend(header.map(|_| Run::new(prefix.as_ptr().cast_mut(), PREFIX)));
        gather(region, range.clone(), Run::MOST, &mut spares.list, Run::new);
        // SAFETY: the kernel only reads the prefix and the region's runs, and only during the call.
        let sent = unsafe { libc::sendmsg(socket.as_raw_fd(), &message(&mut spares.list), libc::MSG_NOSIGNAL) };
        let sent = taken(usize::try_from(sent).map_err(|_| io::Error::last_os_error()))?;
        self.queue(spares, &prefix[sent.min(prefix.len())..]);
        let len = sent.saturating_sub(prefix.len());
        self.owed = range.len() - len;
        Ok(len)
    }

    /// Ends the packet under way with a copy of its rest.
    pub fn take_over(&mut self, spares: &mut Spares, Stretch { region, range, .. }: Stretch) {
        self.unsent.push(spares, range.len(), |room| region.pack(range.start, room));
        self.owed = 0;
    }

    /// The bytes that the peer's kernel has yet to acknowledge, with those that have yet to be given.
    pub fn backlog(&self, socket: &Socket) -> usize {
        let mut queued: libc::c_int = 0;
        // SAFETY: this request writes one int, or leaves it.
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
        queued as usize + self.unsent.bytes().len() + self.owed
    }

    /// Whether the peer's kernel has stopped answering. One whose process merely reads nothing still does.
    pub fn is_stuck(&self, socket: &Socket) -> bool {
        // `struct tcp_info` starts with two states, and then the unanswered retransmissions and probes.
        let (mut info, mut len) = ([0u8; 4], 4);
        // SAFETY: the kernel writes at most `len` bytes.
        unsafe {
            libc::getsockopt(socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len)
        };
        info[2].max(info[3]) >= MOST_TRIES
    }
}
