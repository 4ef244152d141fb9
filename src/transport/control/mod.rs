//! The control channel: first-use connects, descriptors, liveness and notices of failure.
//!
//! One thread owns all its sockets and sleeps when there is nothing to do. A rank therefore
//! answers while it computes, and no caller ever blocks on a peer that is slow or stopped.

mod connection;
mod notice;
mod peers;
mod search;
mod session;
#[cfg(test)]
mod tests;
mod thread;

use std::collections::HashMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam::queue::SegQueue;
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;
use socket2::{SockAddr, Socket};

pub(crate) use self::notice::{Notice, Subject, fixed, unfixed};
pub(crate) use self::thread::Thread;
use super::Attempt;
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
    pub pid: u32,
}

impl Address {
    pub fn remote(&self) -> Option<SocketAddr> {
        (self.port != 0).then(|| SocketAddr::new(Ipv6Addr::from(self.ip).to_canonical(), self.port))
    }
}

/// A further interface of every host, at which the ranks can be called too.
pub(crate) struct OtherRail {
    /// Each rank's listener.
    pub addresses: Arc<[SocketAddr]>,
    /// Whether the hosts have reached each other there. Otherwise a call may go to a stranger.
    pub is_proven: bool,
}

/// How a rank has come to be out of the job, as far as this one can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    /// It has said goodbye.
    Exited,
    /// Its process has ended with no goodbye.
    Died,
    /// Its process had ended before it was called.
    Absent,
    /// Its host answers nobody.
    Silent,
    /// Other ranks reach it, and this one does not.
    Unreachable,
    /// It has given this rank up, or this rank reaches no other host. The fault may well be here.
    Apart,
}

impl Fate {
    fn may_live(self) -> bool {
        matches!(self, Self::Silent | Self::Unreachable | Self::Apart)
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
        attempt: Attempt,
        socket: Socket,
    },
    /// Someone who holds the key for questions waits for an answer on this socket.
    Question {
        which: u8,
        socket: Socket,
    },
    /// A rank is no longer there.
    Gone {
        rank: usize,
        fate: Fate,
    },
    /// A rank has been out of touch for a while, or is back.
    Touch {
        rank: usize,
        is_lost: bool,
    },
    /// A second has passed.
    Tick,
    /// This host has lacked something for a while, so that ranks cannot be called or let in. `None` says that it has passed.
    Shortage(Option<crate::Error>),
}

impl Event {
    /// For a step of connecting: the peer, the place of the path among those to it, and the attempt.
    pub fn path(&self) -> Option<(usize, usize, Attempt)> {
        match *self {
            Self::Notice { ref notice, .. } if notice.subject() == Some(Subject::Trial) => None,
            Self::Notice { from, ref notice, .. } => Some((from, notice.context as usize, notice.value())),
            Self::Stream { from, path, attempt, .. } => Some((from, path, attempt)),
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
    Shun(usize),
    Listen(Socket),
    #[cfg(any(test, feature = "cli"))]
    BreakConnections,
    End(Ending),
}

enum Ending {
    Goodbye,
    #[cfg(test)]
    Crash,
}

/// No frame is sent in a longer segment than this, which passes a link whose MTU is wrong.
const SEGMENT: u32 = 1200;

/// The side of the channel that any thread may use.
pub(crate) struct Control {
    pub rank: usize,
    pub(super) key: Key,
    addresses: Vec<Address>,
    other_rails: OnceLock<Vec<OtherRail>>,
    /// How long a rank that lives is called before it is given up.
    reconnect_timeout: Duration,
    /// The host of each rank that has said.
    hosts: Mutex<HashMap<usize, String>>,
    commands: SegQueue<Command>,
    wake: EventFd,
}

impl Control {
    pub fn new(rank: usize, key: Key, addresses: Vec<Address>, reconnect_timeout: Duration) -> Result<Arc<Self>> {
        let wake =
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).cannot("create an event descriptor")?;
        let (other_rails, hosts, commands) = Default::default();
        let control = Self { rank, key, addresses, other_rails, reconnect_timeout, hosts, commands, wake };
        control.note_host(rank, &nix::unistd::gethostname().unwrap_or_default().to_string_lossy());
        Ok(Arc::new(control))
    }

    fn note_host(&self, rank: usize, name: &str) {
        self.hosts.lock().insert(rank, name.replace(char::is_control, "?"));
    }

    /// The name of a rank's host, or its address until the two have been in touch.
    pub fn host_of(&self, rank: usize) -> String {
        let name = self.hosts.lock().get(&if self.is_local(rank) { self.rank } else { rank }).cloned();
        name.or_else(|| Some(self.address_of(rank)?.ip().to_string())).unwrap_or_default()
    }

    /// The names that are known of the hosts of this rank and of those next to it in the tree.
    pub fn known_hosts(&self) -> Vec<(u32, String)> {
        let (hosts, ranks) =
            (self.hosts.lock(), [self.rank].into_iter().chain(peers::tree_neighbours(self.rank, self.size())));
        ranks.filter_map(|rank| Some((rank as u32, hosts.get(&rank)?.clone()))).collect()
    }

    /// A rank's process id, and the name of its Unix socket or else its address on each rail.
    pub fn listeners_of(&self, rank: usize) -> (u32, Option<u64>, Vec<SocketAddr>) {
        let (Address { is_local, pid, .. }, rails) = (self.addresses[rank], 0..self.rails_to(rank));
        let remote =
            rails.filter(|_| !is_local).filter_map(|rail| self.address_on(rail, rank).or(self.address_of(rank)));
        (pid, is_local.then(|| self.key.name_of(rank)), remote.collect())
    }

    pub fn key_for_questions(&self) -> Key {
        self.key.for_questions()
    }

    pub fn is_local(&self, rank: usize) -> bool {
        self.addresses[rank].is_local
    }

    /// Admits callers at this rank's `listeners` on these rails, and calls on them too.
    pub fn add_rails(&self, rails: Vec<OtherRail>, listeners: Vec<Socket>) {
        self.other_rails.get_or_init(|| rails);
        listeners.into_iter().for_each(|listener| self.command(Command::Listen(listener)));
    }

    fn other_rail(&self, rail: usize) -> Option<&OtherRail> {
        self.other_rails.get()?.get(rail.checked_sub(1)?)
    }

    fn rails_to(&self, rank: usize) -> usize {
        1 + self.other_rails.get().filter(|_| !self.is_local(rank)).map_or(0, Vec::len)
    }

    fn address_on(&self, rail: usize, rank: usize) -> Option<SocketAddr> {
        self.other_rail(rail).map(|other| other.addresses[rank])
    }

    fn is_proven(&self, rail: usize) -> bool {
        self.other_rail(rail).is_none_or(|other| other.is_proven)
    }

    pub fn size(&self) -> usize {
        self.addresses.len()
    }

    /// A number for a context that only this job's ranks can work out.
    pub fn token(&self, context: u64) -> u64 {
        siphasher::sip::SipHasher24::new_with_key(&self.key.0).hash(&context.to_le_bytes())
    }

    /// Queues a notice, connecting first if need be. Notices to one rank keep their order, and none is lost
    /// while both are in the job.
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

    /// Never hears a rank again. If it lives, it is told so.
    pub fn shun(&self, rank: usize) {
        self.command(Command::Shun(rank));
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
        let segment = (purpose == Purpose::Control).then_some(SEGMENT);
        let socket = net::dial(&address.ok_or(std::io::ErrorKind::AddrNotAvailable)?, segment)?;
        Ok((socket, self.key.handshake(self.rank, to, purpose).into()))
    }

    /// Ends every connection with no word, as a fault would.
    #[cfg(any(test, feature = "cli"))]
    pub fn break_connections(&self) {
        self.command(Command::BreakConnections);
    }

    #[cfg(test)]
    pub fn crash(&self) {
        self.command(Command::End(Ending::Crash));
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
