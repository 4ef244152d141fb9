//! The control channel: first-use connects, descriptors, liveness and notices of failure.
//!
//! One thread owns all its sockets and sleeps when there is nothing to do. A rank therefore
//! answers while it computes, and no caller ever blocks on a peer that is slow or stopped.

mod connection;
mod liveness;
mod notice;
#[cfg(test)]
mod tests;
mod thread;

use std::collections::HashMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use crossbeam::queue::SegQueue;
use nix::sys::eventfd::{EfdFlags, EventFd};
use socket2::{SockAddr, Socket};

use self::liveness::Input;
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

/// The hosts of a job.
pub(crate) struct Hosts {
    /// The first rank of each rank's host.
    pub firsts: Arc<[u32]>,
    /// Each host's name, by that rank.
    pub names: HashMap<u32, String>,
}

/// How a rank has come to be out of the job.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Fate {
    /// It has said goodbye, or a rank of its host has found its process gone.
    Exited,
    /// Its process has been seen to end with no goodbye.
    Died,
    /// It may live, but is never heard again. If it is this rank, all the others are lost to it.
    GivenUp(Cause),
}

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub(crate) enum Cause {
    /// Its host has answered neither this rank of the job nor any other.
    Silent { by: usize },
    /// Two ranks both live, and no path joins them.
    NoPath { by: usize, peer: usize, why: String },
    /// It is beyond a split of the network. The fault may well be on this side.
    Apart,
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
    /// A rank has been out of reach for long enough to tell the user, and so have some others. One rank of a side reports it.
    OutOfReach {
        rank: usize,
        others: usize,
    },
    /// That has passed with no rank lost.
    AllInReach,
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

#[allow(clippy::large_enum_variant, reason = "nearly every command has a notice")]
enum Command {
    Tell(Input),
    Listen(Socket),
    #[cfg(any(test, feature = "cli"))]
    BreakConnections,
    #[cfg(test)]
    Crash,
}

/// A reason is cut to this many bytes, so that a verdict fits a notice.
const LONGEST_REASON: usize = 400;

/// No frame is sent in a longer segment than this, which passes a link whose MTU is wrong.
const SEGMENT: u32 = 1200;

/// The side of the channel that any thread may use.
pub(crate) struct Control {
    pub rank: usize,
    pub(super) key: Key,
    addresses: Vec<Address>,
    other_rails: OnceLock<Vec<OtherRail>>,
    /// How long a rank may be out of reach.
    pub reconnect_timeout: Duration,
    hosts: Hosts,
    commands: SegQueue<Command>,
    wake: EventFd,
}

impl Control {
    pub fn new(
        rank: usize,
        key: Key,
        addresses: Vec<Address>,
        hosts: Hosts,
        reconnect_timeout: Duration,
    ) -> Result<Arc<Self>> {
        let wake =
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).cannot("create an event descriptor")?;
        let (other_rails, commands) = Default::default();
        Ok(Arc::new(Self { rank, key, addresses, other_rails, reconnect_timeout, hosts, commands, wake }))
    }

    /// The name of a rank's host.
    pub fn host_of(&self, rank: usize) -> String {
        self.hosts.names[&self.hosts.firsts[rank]].clone()
    }

    /// The hosts of this rank and of those next to it in the tree.
    pub fn known_hosts(&self) -> Vec<(u32, String)> {
        let ranks = [self.rank].into_iter().chain(liveness::tree_neighbours(self.rank, self.size()));
        ranks.map(|rank| (rank as u32, self.host_of(rank))).collect()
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
        let proven = self.other_rails.get_or_init(|| rails).iter().map(|rail| rail.is_proven).collect();
        self.command(Command::Tell(Input::Rails(proven)));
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
        self.command(Command::Tell(Input::Send { to, notice, descriptor: None }));
    }

    /// Like `send`, with a descriptor, to a rank on this host.
    pub fn pass(&self, to: usize, notice: Notice, descriptor: OwnedFd) {
        self.command(Command::Tell(Input::Send { to, notice, descriptor: Some(descriptor) }));
    }

    /// Sends a notice to this rank's neighbours in the tree and the ring. If each floods it once, it reaches the whole job.
    pub fn flood(&self, notice: Notice) {
        self.command(Command::Tell(Input::Flood(notice)));
    }

    /// No path for data joins this rank to a peer that lives, so `loser`, which is one of the two, is given up.
    pub fn give_up(&self, peer: usize, loser: usize, why: &str) {
        let why = unfixed(&fixed::<LONGEST_REASON>(why));
        self.command(Command::Tell(Input::GiveUp { peer, loser, why }));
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
