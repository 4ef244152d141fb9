//! One control connection: whole notices in and out of a socket that does not block.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use socket2::{Socket, TcpKeepalive};

use super::Notice;
use crate::bootstrap::net::is_transient;
use crate::fork::CloseInChild;

/// A host that answers nothing for this long is taken to be down. Its kernel answers for a rank
/// that is merely slow or stopped.
const SILENCE: Duration = Duration::from_secs(8);
const PROBE: Duration = Duration::from_secs(1);

pub(super) struct Connection {
    _mark: CloseInChild,
    pub socket: Socket,
    pub peer: usize,
    /// Whether the peer has spoken, and so would have said goodbye on this connection.
    pub heard: bool,
    /// This rank sends nothing more on it, and its end means nothing.
    pub is_retired: bool,
    /// It is not read until the peer's other connection has ended, or until then: a peer that dies may never have made that one.
    pub paused_until: Option<Instant>,
    pub has_goodbye: bool,
    is_local: bool,
    outgoing: VecDeque<(Vec<u8>, Option<OwnedFd>)>,
    incoming: Notice,
    filled: usize,
    descriptor: Option<OwnedFd>,
}

impl Connection {
    pub fn new(socket: Socket, peer: usize, heard: bool) -> Self {
        // These fail on a Unix socket, which needs none of them.
        let _ = socket.set_tcp_nodelay(true);
        let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE).with_interval(PROBE));
        let _ = socket.set_tcp_user_timeout(Some(SILENCE));
        let incoming = bytemuck::Zeroable::zeroed();
        Self {
            _mark: CloseInChild::new(&socket),
            is_retired: false,
            paused_until: None,
            has_goodbye: false,
            is_local: socket.local_addr().is_ok_and(|address| address.is_unix()),
            socket,
            peer,
            heard,
            outgoing: VecDeque::new(),
            incoming,
            filled: 0,
            descriptor: None,
        }
    }

    pub fn queue(&mut self, bytes: &[u8], descriptor: Option<OwnedFd>) {
        self.outgoing.push_back((bytes.into(), descriptor));
    }

    pub fn is_paused(&self) -> bool {
        self.paused_until.is_some_and(|end| Instant::now() < end)
    }

    pub fn has_output(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Sends what the socket will take. A broken socket shows when it is next read.
    pub fn write(&mut self) {
        while let Some((bytes, descriptor)) = self.outgoing.front_mut() {
            let raw = descriptor.as_ref().map(AsRawFd::as_raw_fd);
            let rights = raw.as_ref().map(|raw| ControlMessage::ScmRights(std::slice::from_ref(raw)));
            let fd = self.socket.as_raw_fd();
            match sendmsg::<()>(fd, &[IoSlice::new(bytes)], rights.as_slice(), MsgFlags::MSG_NOSIGNAL, None) {
                Ok(sent) if sent == bytes.len() => drop(self.outgoing.pop_front()),
                Ok(sent) => drop((bytes.drain(..sent), descriptor.take())),
                // Too many descriptors are in flight, which passes as their receivers take them.
                Err(nix::Error::ETOOMANYREFS) => return,
                Err(cause) if is_transient(&cause.into()) => return,
                Err(_) => self.outgoing.clear(),
            }
        }
    }

    /// The next whole notice if there is one yet, or an error when the connection has ended.
    pub fn read(&mut self) -> io::Result<Option<(Notice, Option<OwnedFd>)>> {
        if self.is_local {
            // A descriptor that comes when there is no room for it is lost, so room is made first.
            let _ = crate::descriptors::with_room(|| self.socket.try_clone());
        }
        while self.filled < size_of::<Notice>() {
            let mut room = [IoSliceMut::new(&mut bytemuck::bytes_of_mut(&mut self.incoming)[self.filled..])];
            let mut space = nix::cmsg_space!(RawFd);
            let got =
                match recvmsg::<()>(self.socket.as_raw_fd(), &mut room, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC) {
                    Ok(got) if got.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                    Ok(got) => got,
                    Err(cause) if is_transient(&cause.into()) => return Ok(None),
                    Err(cause) => return Err(cause.into()),
                };
            // The list is cut short if this process is out of descriptors. The notice then comes without.
            for message in got.cmsgs().into_iter().flatten() {
                if let ControlMessageOwned::ScmRights(received) = message {
                    // SAFETY: the kernel has just made each of them, for us alone.
                    self.descriptor = received.into_iter().map(|raw| unsafe { OwnedFd::from_raw_fd(raw) }).next_back();
                }
            }
            self.filled += got.bytes;
        }
        (self.filled, self.heard) = (0, true);
        Ok(Some((self.incoming, self.descriptor.take())))
    }
}
