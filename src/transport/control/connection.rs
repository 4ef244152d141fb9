//! One control connection: whole frames in and out of a socket that does not block.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use nix::sys::socket::{ControlMessage, MsgFlags, recvmsg, sendmsg};
use socket2::{Socket, TcpKeepalive};

use super::Notice;
use crate::bootstrap::net::is_transient;
use crate::fork::CloseInChild;
use crate::os::unacknowledged;

/// An idle connection is probed this often. The peer's kernel answers, also for a rank that is slow or stopped.
pub(super) const PROBE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Frame {
    /// The notice's place among all that its sender has for this rank, from 1. It is 0 for one about the connection.
    pub number: u64,
    /// How many notices the sender has taken from this rank.
    pub taken: u64,
    pub notice: Notice,
}

pub(super) struct Connection {
    _mark: CloseInChild,
    pub socket: Socket,
    /// Which of the peer's addresses was called, if this rank called.
    pub rail: Option<usize>,
    /// Whether the peer's host has answered, and whether the peer has.
    pub is_connected: bool,
    pub is_heard: bool,
    /// The highest number that has been put on it.
    pub numbered: u64,
    /// How long it may go unanswered.
    pub patience: Duration,
    is_local: bool,
    unsent: Vec<u8>,
    /// A socket tells its error only once, and may tell it to a write.
    failure: Option<io::Error>,
    incoming: Frame,
    filled: usize,
    descriptor: Option<OwnedFd>,
}

impl Connection {
    /// `opening` is the handshake of a call that this rank has made on a `rail`.
    pub fn new(socket: Socket, rail: Option<usize>, opening: Vec<u8>, patience: Duration) -> Self {
        // These fail on a Unix socket, which needs none of them.
        let _ = socket.set_tcp_nodelay(true);
        let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE).with_interval(PROBE));
        Self {
            _mark: CloseInChild::new(&socket),
            is_local: socket.local_addr().is_ok_and(|address| address.is_unix()),
            socket,
            rail,
            is_connected: false,
            is_heard: rail.is_none(),
            numbered: 0,
            patience,
            unsent: opening,
            failure: None,
            incoming: Frame::zeroed(),
            filled: 0,
            descriptor: None,
        }
    }

    pub fn set_patience(&mut self, patience: Duration) {
        self.patience = patience;
        let _ = self.socket.set_tcp_user_timeout(Some(patience));
    }

    pub fn queue(&mut self, frame: &Frame) {
        self.unsent.extend(bytemuck::bytes_of(frame));
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Whether the peer's host has all that was put on it.
    pub fn is_delivered(&self) -> bool {
        self.unsent.is_empty() && self.failure.is_none() && (self.is_local || unacknowledged(&self.socket) == 0)
    }

    /// Returns whether the socket has taken all that was queued.
    pub fn flush(&mut self) -> bool {
        if self.has_unsent() {
            let mut bytes = std::mem::take(&mut self.unsent);
            bytes.drain(..self.write(&bytes, None));
            self.unsent = bytes;
        }
        !self.has_unsent()
    }

    /// Sends a frame, or returns `false` if there is no room yet.
    pub fn try_send(&mut self, frame: &Frame, descriptor: Option<&OwnedFd>) -> bool {
        let bytes = bytemuck::bytes_of(frame);
        let sent = if self.flush() { self.write(bytes, descriptor) } else { 0 };
        self.unsent.extend(if sent > 0 { &bytes[sent..] } else { &[] });
        sent > 0
    }

    /// Returns how much the socket took. A broken one shows when it is next read.
    fn write(&mut self, bytes: &[u8], descriptor: Option<&OwnedFd>) -> usize {
        let (fd, raw) = (self.socket.as_raw_fd(), descriptor.map(AsRawFd::as_raw_fd));
        let rights = raw.as_ref().map(|raw| ControlMessage::ScmRights(std::slice::from_ref(raw)));
        match sendmsg::<()>(fd, &[IoSlice::new(bytes)], rights.as_slice(), MsgFlags::MSG_NOSIGNAL, None) {
            Ok(sent) => {
                if !std::mem::replace(&mut self.is_connected, true) {
                    self.set_patience(self.patience);
                }
                return sent;
            }
            // Too many descriptors are in flight, which passes as their receivers take them.
            Err(nix::Error::ETOOMANYREFS) => {}
            Err(cause) if is_transient(&cause.into()) => {}
            Err(cause) => _ = self.failure.get_or_insert(cause.into()),
        }
        0
    }

    /// The next whole frame if there is one yet, or an error when the connection has ended.
    pub fn read(&mut self) -> io::Result<Option<(Frame, Option<OwnedFd>)>> {
        self.fill().map_err(|cause| self.failure.take().unwrap_or(cause))?;
        let is_whole = self.filled == size_of::<Frame>();
        self.filled *= usize::from(!is_whole);
        Ok(is_whole.then(|| (self.incoming, self.descriptor.take())))
    }

    fn fill(&mut self) -> io::Result<()> {
        if self.is_local {
            // A descriptor that comes when there is no room for it is lost, so room is made first.
            let _ = crate::descriptors::with_room(|| self.socket.try_clone());
        }
        while self.filled < size_of::<Frame>() {
            let mut room = [IoSliceMut::new(&mut bytemuck::bytes_of_mut(&mut self.incoming)[self.filled..])];
            let mut space = nix::cmsg_space!(RawFd);
            let got =
                match recvmsg::<()>(self.socket.as_raw_fd(), &mut room, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC) {
                    Ok(got) if got.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                    Ok(got) => got,
                    Err(cause) if is_transient(&cause.into()) => break,
                    Err(cause) => return Err(cause.into()),
                };
            self.filled += got.bytes;
            self.descriptor = crate::os::descriptor_of(got).or(self.descriptor.take());
        }
        Ok(())
    }
}
