//! One control connection: whole frames in and out of a socket that does not block.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
use nix::sys::socket::{ControlMessage, MsgFlags, recvmsg, sendmsg};
use socket2::{Socket, TcpKeepalive};

use super::liveness::{Breach, Frame};
use crate::bootstrap::net::is_transient;
use crate::descriptors::is_shortage;
use crate::fork::CloseInChild;
use crate::os::unacknowledged;

/// An idle connection is probed this often. The peer's kernel answers, also for a rank that is slow or stopped.
const PROBE: Duration = Duration::from_secs(1);

pub(super) fn breach_of(cause: &io::Error) -> Breach {
    match cause.kind() {
        ErrorKind::ConnectionRefused => Breach::Refused,
        // A write after an orderly close is answered with a reset, which the kernel then reports as a broken pipe.
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe => Breach::Closed,
        ErrorKind::ConnectionReset => Breach::Reset,
        ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => Breach::TimedOut,
        _ if is_shortage(cause) => Breach::Shortage,
        _ => Breach::Failed,
    }
}

pub(super) struct Connection {
    _mark: CloseInChild,
    pub socket: Socket,
    /// Whether the peer's host has answered.
    pub is_connected: bool,
    /// How long it may go unanswered from then on.
    patience: Option<Duration>,
    is_local: bool,
    /// The rest of a frame or a handshake that the socket has taken in part, and the frames behind that.
    begun: Vec<u8>,
    queue: VecDeque<(Frame, Option<Arc<OwnedFd>>)>,
    /// A socket tells its error only once, and may tell it to a write.
    failure: Option<io::Error>,
    incoming: Frame,
    filled: usize,
    descriptor: Option<OwnedFd>,
}

impl Connection {
    /// A call that this rank has made starts with a `handshake`.
    pub fn new(socket: Socket, handshake: Vec<u8>) -> Self {
        // These fail on a Unix socket, which needs none of them.
        let _ = socket.set_tcp_nodelay(true);
        let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE).with_interval(PROBE));
        Self {
            _mark: CloseInChild::new(&socket),
            is_local: socket.local_addr().is_ok_and(|address| address.is_unix()),
            socket,
            is_connected: handshake.is_empty(),
            patience: None,
            begun: handshake,
            queue: VecDeque::new(),
            failure: None,
            incoming: Frame::zeroed(),
            filled: 0,
            descriptor: None,
        }
    }

    pub fn set_patience(&mut self, patience: Option<Duration>) {
        self.patience = patience;
        if self.is_connected {
            let _ = self.socket.set_tcp_user_timeout(patience);
        }
    }

    pub fn queue(&mut self, frame: Frame, descriptor: Option<Arc<OwnedFd>>) {
        self.queue.push_back((frame, descriptor));
    }

    pub fn has_unsent(&self) -> bool {
        !(self.begun.is_empty() && self.queue.is_empty())
    }

    /// Whether the peer's host has all that was put on it.
    pub fn is_delivered(&self) -> bool {
        !self.has_unsent() && self.failure.is_none() && (self.is_local || unacknowledged(&self.socket) == 0)
    }

    /// Writes as much as the socket takes.
    pub fn flush(&mut self) {
        loop {
            let begun = std::mem::take(&mut self.begun);
            let sent = if begun.is_empty() { 0 } else { self.write(&begun, None) };
            self.begun.extend(&begun[sent..]);
            let Some((frame, descriptor)) = self.queue.front().filter(|_| self.begun.is_empty()).cloned() else {
                return;
            };
            let bytes = bytemuck::bytes_of(&frame);
            let sent @ 1.. = self.write(bytes, descriptor.as_deref()) else { return };
            self.queue.pop_front();
            self.begun.extend(&bytes[sent..]);
        }
    }

    /// Closes it after a last frame, which goes ahead of any that have found no room. If even that one has none, the
    /// connection is reset, so that the peer does not take this process for dead.
    pub fn close(mut self, last: Frame) {
        self.flush();
        self.queue = [(last, None)].into();
        self.flush();
        if self.has_unsent() {
            let _ = self.socket.set_linger(Some(Duration::ZERO));
        }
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
