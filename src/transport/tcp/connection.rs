//! The socket of one path, from its call to its end.
//!
//! Two ranks share one connection on each rail, so that data going one way carries the acknowledgements for the
//! other. Either may make the first call, and whoever takes a call answers it. The lower rank sends at once, and turns
//! down a call if it has made its own. The higher sends only when its call has been answered, or the lower's has come.

use socket2::Socket;

use super::incoming::Incoming;
use super::outgoing::Outgoing;
use super::spool::Spares;
use crate::transport::{Attempt, Header, Resends};

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Stage {
    /// This rank has called, and may send already.
    Calling,
    /// This rank has called, and has to wait for the answer.
    Asking,
    /// Both ends have it.
    Shared,
    /// It has been read to its end, and nothing was lost. The peer has probably exited.
    Finished,
    /// It has failed or been closed, and the layer above knows.
    #[default]
    Broken,
}

#[derive(Default)]
pub(super) struct Connection {
    /// It is there until it has been read to its end.
    pub socket: Option<Socket>,
    pub attempt: Attempt,
    pub stage: Stage,
    pub is_silenced: bool,
    /// What the socket has yet to take of the handshake, which is no part of the counted stream.
    pub handshake: Vec<u8>,
    pub outgoing: Outgoing,
    pub incoming: Incoming,
    /// The socket's counts when they were last asked for.
    pub resends: Resends,
}

impl Connection {
    /// For a call that has been taken.
    pub fn answering(socket: Socket, attempt: Attempt, spares: &mut Spares) -> Self {
        let mut outgoing = Outgoing::default();
        outgoing.may_forget = true;
        outgoing.send(&socket, spares, &Header::default(), 0, &mut |_| ());
        Self { socket: Some(socket), attempt, stage: Stage::Shared, outgoing, ..Self::default() }
    }

    /// The socket, if it may be written.
    fn outlet(&self) -> Option<&Socket> {
        self.socket.as_ref().filter(|_| !self.is_silenced)
    }

    pub fn has_unsent(&self) -> bool {
        self.outlet().is_some() && (self.outgoing.has_unsent() || !self.handshake.is_empty())
    }

    /// Returns whether the socket has taken everything, and may be given more.
    #[inline]
    pub fn flush(&mut self) -> bool {
        let (Some(socket), false) = (&self.socket, self.is_silenced) else { return false };
        if self.stage != Stage::Shared {
            if !self.handshake.is_empty() {
                self.handshake.drain(..socket.send_with_flags(&self.handshake, libc::MSG_NOSIGNAL).unwrap_or(0));
            }
            if !self.handshake.is_empty() || self.stage == Stage::Asking {
                return false;
            }
        }
        self.outgoing.flush(socket)
    }

    /// See [`Outgoing::backlog`].
    pub fn backlog(&mut self, spares: &mut Spares) -> usize {
        self.socket.as_ref().map_or(0, |socket| self.outgoing.backlog(socket, spares))
    }

    /// See [`Failover::headway`](crate::transport::Failover::headway).
    pub fn headway(&mut self, spares: &mut Spares) -> Option<u64> {
        if self.stage == Stage::Asking || (self.stage == Stage::Calling && !self.handshake.is_empty()) {
            return Some(u64::MAX);
        }
        let left = self.outgoing.forget_acknowledged(self.socket.as_ref()?, spares) as u64;
        (left > 0).then(|| self.outgoing.journal.span.end.wrapping_sub(left))
    }
}
