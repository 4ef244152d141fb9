//! The control channel: first-use connects, descriptors, liveness and notices of failure.
//!
//! One thread owns all its sockets and sleeps when there is nothing to do. A rank therefore
//! answers while it computes, and no caller ever blocks on a peer that is slow or stopped.

mod connection;
mod notice;
mod peers;
mod thread;

use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crossbeam::queue::SegQueue;
use nix::sys::eventfd::{EfdFlags, EventFd};
use socket2::{SockAddr, Socket};

pub(crate) use self::notice::{Notice, Subject};
pub(crate) use self::thread::Thread;
use crate::bootstrap::gate::{Key, Purpose};
use crate::bootstrap::net;
use crate::error::{Context, Result};

/// Where a rank listens, as seen from this one.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    /// Whether it is on this host, where its Unix socket can be reached.
    pub is_local: bool,
    pub ip: [u8; 16],
    /// 0 if it has no TCP listener.
    pub port: u16,
}

impl Address {
    pub fn remote(&self) -> Option<SocketAddr> {
        (self.port != 0).then(|| SocketAddr::new(Ipv6Addr::from(self.ip).to_canonical(), self.port))
    }
}

/// What the thread reports.
#[allow(clippy::large_enum_variant, reason = "nearly every event is a notice")]
pub(crate) enum Event {
    Notice {
        from: usize,
        notice: Notice,
        descriptor: Option<OwnedFd>,
    },
    /// A rank has opened a TCP connection to send packets on.
    Stream {
        from: usize,
        path: usize,
        socket: Socket,
    },
    /// A rank is no longer there. `abruptly` is whether it is known not to have said goodbye.
    Gone {
        rank: usize,
        abruptly: bool,
    },
    /// This host has lacked something for a while, so that ranks cannot be called or let in. `None` says that it has passed.
    Shortage(Option<crate::Error>),
}

impl Event {
    /// For a step of connecting, the peer and the place of the path among those to it.
    pub fn path(&self) -> Option<(usize, usize)> {
        match *self {
            Self::Notice { from, ref notice, .. } => Some((from, notice.context as usize)),
            Self::Stream { from, path, .. } => Some((from, path)),
            _ => None,
        }
    }
}

enum Command {
    Send {
        to: usize,
        notice: Notice,
        descriptor: Option<OwnedFd>,
    },
    Flood(Notice),
    Listen(Socket),
    Stop,
    /// Ends with no goodbye.
    #[cfg(test)]
    Crash,
}

/// The side of the channel that any thread may use.
pub(crate) struct Control {
    pub rank: usize,
    pub(super) key: Key,
    addresses: Vec<Address>,
    commands: SegQueue<Command>,
    wake: EventFd,
}

impl Control {
    pub fn new(rank: usize, key: Key, addresses: Vec<Address>) -> Result<Arc<Self>> {
        let wake =
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).cannot("create an event descriptor")?;
        Ok(Arc::new(Self { rank, key, addresses, commands: SegQueue::new(), wake }))
    }

    pub fn size(&self) -> usize {
        self.addresses.len()
    }

    /// A number for a context that only this job's ranks can work out.
    pub fn token(&self, context: u64) -> u64 {
        siphasher::sip::SipHasher24::new_with_key(&self.key.0).hash(&context.to_le_bytes())
    }

    /// Queues a notice, connecting first if need be. Notices to one rank keep their order.
    pub fn send(&self, to: usize, notice: Notice) {
        self.command(Command::Send { to, notice, descriptor: None });
    }

    /// Like `send`, with a descriptor, to a rank on this host.
    pub fn pass(&self, to: usize, notice: Notice, descriptor: OwnedFd) {
        self.command(Command::Send { to, notice, descriptor: Some(descriptor) });
    }

    /// Sends a notice on every open connection. Those include a tree that spans the ranks still in the job.
    pub fn flood(&self, notice: Notice) {
        self.command(Command::Flood(notice));
    }

    /// Admits callers at one more listener.
    pub fn listen(&self, listener: Socket) {
        self.command(Command::Listen(listener));
    }

    /// Where a rank's first TCP listener is.
    pub fn address_of(&self, rank: usize) -> Option<SocketAddr> {
        self.addresses[rank].remote()
    }

    /// Starts a connection, at the rank's first listener unless `at` is another. The bytes returned have to be the
    /// first sent on it.
    pub fn dial(&self, to: usize, at: Option<SocketAddr>, purpose: Purpose) -> std::io::Result<(Socket, Vec<u8>)> {
        let address = self.addresses[to];
        let local = (address.is_local && purpose == Purpose::Control).then(|| net::local_address(self.key.name_of(to)));
        let address = local.or(at.or(address.remote()).map(SockAddr::from));
        let socket = net::dial(&address.ok_or(std::io::ErrorKind::AddrNotAvailable)?)?;
        Ok((socket, self.key.knock(self.rank, to, purpose).into()))
    }

    #[cfg(test)]
    pub fn crash(&self) {
        self.command(Command::Crash);
    }

    fn command(&self, command: Command) {
        self.commands.push(command);
        // It fails only when the count is at its limit, and then the thread is due to wake anyway.
        let _ = self.wake.write(1);
    }
}

/// The error for a notice that came without its descriptor.
pub(crate) fn descriptor_lost() -> crate::Error {
    crate::descriptors::refusal("receive shared memory", &std::io::Error::from_raw_os_error(libc::EMFILE))
}
