//! The sending half of a connection. A socket that has failed takes nothing, and shows its error when it is read.

use std::ops::Range;

use socket2::Socket;

use super::journal::Journal;
use super::spool::Spares;
use crate::os::unacknowledged;
use crate::transport::{Fill, Header, PREFIX, Stretch};

/// The most bytes packed for one system call. They stay in the level-2 cache until the kernel has them.
const PACKED: usize = 256 << 10;
/// The kernel is asked what has been acknowledged before the journal grows past this.
const UNASKED: usize = 60 << 10;

#[derive(Default)]
pub(super) struct Outgoing {
    pub journal: Journal,
    /// The last bytes of the journal, which the socket has yet to take.
    unsent: usize,
    /// The bytes of the packet under way that have yet to be given.
    owed: usize,
    /// The last long piece that was packed: its transfer, where it ends in the journal, and its stretch of the stream.
    /// When that transfer packs the next, it can use the same memory, which is still in the cache.
    packed: Option<(u64, u64, Range<usize>)>,
    /// Whether what the peer's host acknowledges will be read. Until the peer has taken the call, it may not.
    pub may_forget: bool,
}

impl Outgoing {
    /// The next `len` bytes to send, for the caller to write.
    #[inline]
    fn add(&mut self, socket: &Socket, spares: &mut Spares, len: usize, fill: impl FnOnce(&mut [u8])) {
        if let Some(room) = self.journal.append(len) {
            fill(room);
        } else {
            if self.journal.len() > UNASKED {
                self.forget_acknowledged(socket, spares);
            }
            fill(self.journal.extend(&mut spares.chunks, len));
        }
        self.unsent += len;
    }

    /// Returns how many of the journal's bytes have yet to be acknowledged.
    pub fn forget_acknowledged(&mut self, socket: &Socket, spares: &mut Spares) -> usize {
        let left = if self.journal.len() > 0 { unacknowledged(socket) + self.unsent } else { 0 };
        if self.may_forget {
            self.journal.forget(&mut spares.chunks, left);
        }
        left
    }

    pub fn has_unsent(&self) -> bool {
        self.unsent > 0
    }

    /// Whether a packet is under way.
    pub fn is_open(&self) -> bool {
        self.owed > 0
    }

    /// Returns whether the socket has taken everything.
    #[inline]
    pub fn flush(&mut self, socket: &Socket) -> bool {
        while self.unsent > 0 {
            // The end of a piece shares a segment with the start of the next.
            let flags = libc::MSG_NOSIGNAL | if self.is_open() { libc::MSG_MORE } else { 0 };
            let bytes = self.journal.tail(self.unsent);
            let sent = socket.send_with_flags(bytes, flags).unwrap_or(0);
            self.unsent -= sent;
            if sent < bytes.len() {
                return false;
            }
        }
        true
    }

    /// Sends a packet whose payload `fill` writes.
    #[inline]
    pub fn send(&mut self, socket: &Socket, spares: &mut Spares, header: &Header, len: usize, fill: Fill) {
        self.add(socket, spares, header.prefix_size() + len, |room| fill(header.write_prefix(len, room)));
        self.flush(socket);
    }

    /// Sends the start of a stretch, and returns how much of it is dealt with. With a header, the
    /// stretch is the payload of a new packet, and without, the rest of the one under way.
    pub fn stream(
        &mut self,
        socket: &Socket,
        spares: &mut Spares,
        header: Option<&Header>,
        Stretch { region, range, is_direct, lender }: Stretch,
    ) -> usize {
        let mut prefix = [0; PREFIX];
        let unused = header.map_or(PREFIX, |header| header.write_prefix(range.len(), &mut prefix).len());
        let prefix = &prefix[..PREFIX - unused];
        let packed = if is_direct { 0 } else { range.len().min(PACKED) };
        if let Some((_, _, last)) =
            self.packed.take().filter(|last| (last.0, last.1) == (lender, self.journal.span.end))
        {
            self.journal.borrow_instead(&mut spares.chunks, lender, region, last);
        }
        if prefix.len() + packed > 0 {
            self.add(socket, spares, prefix.len() + packed, |room| {
                room[..prefix.len()].copy_from_slice(prefix);
                region.pack(range.start, &mut room[prefix.len()..]);
            });
        }
        if !is_direct {
            self.packed =
                (packed > UNASKED).then_some((lender, self.journal.span.end, range.start..range.start + packed));
            self.owed = range.len() - packed;
            self.flush(socket);
            return packed;
        }
        let sent = spares.send(socket, prefix, region, range.clone());
        let len = sent.saturating_sub(prefix.len());
        self.journal.borrow(lender, region, range.start..range.start + len);
        (self.unsent, self.owed) = (self.unsent - (sent - len), range.len() - len);
        len
    }

    /// Ends the packet under way with a copy of its rest.
    pub fn take_over(&mut self, spares: &mut Spares, Stretch { region, range, .. }: Stretch) {
        region.pack(range.start, self.journal.extend(&mut spares.chunks, range.len()));
        (self.unsent, self.owed) = (self.unsent + range.len(), 0);
    }

    /// The bytes that the peer's kernel has yet to acknowledge, with those that have yet to be given.
    pub fn backlog(&mut self, socket: &Socket, spares: &mut Spares) -> usize {
        self.forget_acknowledged(socket, spares) + self.owed
    }
}
