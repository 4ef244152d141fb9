//! The ways in which bytes get from one rank to another.
//!
//! A [`Link`] is one transport on one rail, and its connection to a peer is a **path**. A path carries packets,
//! reliably and in order. Some links also have [`RemoteMemory`]. Shared memory has, besides its link, the boards on
//! which a node's collectives run.

pub(crate) mod control;
mod failover;
mod header;
pub(crate) mod multicast;
mod pool;
mod rails;
mod remote;
pub(crate) mod shm;
mod staging;
pub(crate) mod tcp;
pub(crate) mod verbs;

use std::ops::Range;

use self::control::Event;
pub(crate) use self::failover::{Attempt, Condition, Failover, Kept, Missing, Remains, Resends};
pub(crate) use self::header::{Header, PREFIX};
use self::pool::{Pool, Slot};
pub(crate) use self::rails::{MOST_PATHS, Rails, Routes};
pub(crate) use self::remote::{Chain, Hold, LONGEST_SLOT, Move, RemoteMemory, Room, WorkRequest};
pub(crate) use self::shm::Loan;
pub(crate) use self::staging::{Staged, Staging};
use crate::datatype::Region;
use crate::error::Result;

/// Something that a link has to report.
pub(crate) enum Arrival<'a> {
    /// A packet, or the start of a long one. Its `rest` comes before any other packet on that path.
    Packet { peer: usize, header: &'a Header, payload: &'a [u8], rest: usize },
    /// The next bytes of a long packet.
    More { peer: usize, payload: &'a [u8] },
    /// The link can put the next bytes of a long packet in their place itself. If `read` is not
    /// called, they come as `More`.
    Readable { peer: usize, read: Read<'a> },
    /// The peer's write with this mark has landed, and so have those before it.
    Written { peer: usize, mark: u32 },
    /// The reads or writes that were posted with this token have completed.
    Moved { token: u64 },
    /// Nothing more will pass on the path's connection. If a read or a write `is_rejected`, it would be so again.
    Broken { peer: usize, why: String, is_rejected: bool },
}

/// Stores what has come of a long packet from a position in a region on. It returns how many bytes
/// it had to copy, and how many more went there with no copy.
pub(crate) type Read<'a> = &'a mut dyn FnMut(&Region, usize) -> (usize, usize);

/// Writes a packet's payload.
pub(crate) type Fill<'a> = &'a mut dyn FnMut(&mut [u8]);

/// Asks to be woken once when a descriptor can be read, or if the flag is set, written. It returns whether it will be.
pub(crate) type Watch<'a> = &'a mut dyn FnMut(std::os::fd::BorrowedFd, bool) -> bool;

/// Some of a region's stream, as it is to be sent.
#[derive(Clone)]
pub(crate) struct Stretch<'a> {
    pub region: &'a Region<'static>,
    pub range: Range<usize>,
    /// Whether a link that [takes runs](Abilities::takes_runs) is to do so, and not pack a copy.
    pub is_direct: bool,
    /// The transfer whose region it is. Such a link may read that until it has been [given back](Link::give_back).
    pub lender: u64,
}

/// What the protocols know of a link. The lengths are those of a packet's payload.
#[derive(Clone, Copy)]
pub(crate) struct Abilities {
    /// The longest that is sure to arrive in one piece.
    pub whole: usize,
    /// The longest that is taken all at once.
    pub at_once: usize,
    /// The longest that can be [started](Link::start).
    pub longest: usize,
    /// The longest message that may go unasked. It can take several packets.
    pub eager: usize,
    /// Whether it can send from the runs of a region where they lie.
    pub takes_runs: bool,
    /// Whether it has [`RemoteMemory`].
    pub moves_memory: bool,
    /// Its bytes a second, as far as start-up could tell. Only a link beside others needs to say.
    pub rate: f64,
    /// How long a wait should spin before it yields the CPU, which the kernel may need to move the link's packets.
    pub spinning: std::time::Duration,
}

/// The spinning for a link that needs no help from the kernel. Past some tens of trips a yield costs little beside the wait.
pub(crate) const UNAIDED_SPINNING: std::time::Duration = std::time::Duration::from_micros(30);

/// How far a short message has got.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sent {
    /// There is no room for it yet.
    Not,
    /// The link has it, and needs polling to send it.
    WithLink,
    Gone,
}

/// Packets, in order on each path. A path is connected on first use.
pub(crate) trait Link: Send {
    fn abilities(&self) -> Abilities;

    /// Sends a packet with `len` bytes of payload, or returns `false` if there is no room yet or
    /// no connection. An error is this host's own: a path that breaks is [reported](Arrival::Broken).
    fn try_send(&mut self, peer: usize, header: &Header, len: usize, fill: Fill) -> Result<bool>;

    /// [`try_send`](Self::try_send) of a whole region. Each link has its own copy, with the packing inlined.
    fn send_short(&mut self, peer: usize, header: &Header, region: &Region) -> Result<Sent> {
        Ok(match self.try_send(peer, header, region.len(), &mut |room| region.pack(0, room))? {
            true if self.is_handed_over(peer) => Sent::Gone,
            true => Sent::WithLink,
            false => Sent::Not,
        })
    }

    /// Starts a packet, and returns how much of its payload was taken, or `None` if there is no room yet. Until the
    /// rest has been given to [`go_on`](Self::go_on) or [`take_over`](Self::take_over), nothing else goes on the path.
    fn start(&mut self, peer: usize, header: &Header, Stretch { region, range, .. }: Stretch) -> Result<Option<usize>> {
        let is_sent = self.try_send(peer, header, range.len(), &mut |room| region.pack(range.start, room))?;
        Ok(is_sent.then_some(range.len()))
    }

    /// Takes some of the rest of a payload, and returns how much.
    fn go_on(&mut self, _peer: usize, _rest: Stretch) -> Result<usize> {
        unreachable!("this link takes every packet whole")
    }

    /// Copies the rest of a payload, whose memory is about to go.
    fn take_over(&mut self, _peer: usize, _rest: Stretch) {
        unreachable!("this link takes every packet whole")
    }

    /// Lets go of the memory that a transfer has lent, and returns whether it has. It may copy up to `most` bytes that
    /// have yet to be acknowledged.
    fn give_back(&mut self, _peer: usize, _lender: u64, _most: usize) -> bool {
        true
    }

    /// The bytes of started packets that have yet to reach the peer's host, or `None` until the path is connected.
    fn backlog(&mut self, _peer: usize) -> Option<usize> {
        Some(0)
    }

    /// Reports what has arrived, and returns whether anything happened.
    fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool>;

    /// Takes a step of connecting, which has come over the control channel.
    fn hear(&mut self, event: Event) -> Result<()>;

    /// Shows `watch` each descriptor on which its next event may come. Returns whether none can be missed.
    fn arm(&self, _watch: Watch) -> bool {
        true
    }

    /// Whether all that was sent to the peer will get there with no more polling.
    fn is_handed_over(&self, _peer: usize) -> bool {
        true
    }

    /// A measure of what would be lost if this process exited now, but for peers that are `gone`. It is 0 if nothing is.
    fn undelivered(&mut self, _gone: &dyn Fn(usize) -> bool) -> usize {
        0
    }

    fn remote(&mut self) -> Option<&mut dyn RemoteMemory> {
        None
    }

    /// A link has these if its peers may be able to read this process's memory.
    fn loans(&mut self) -> Option<&mut dyn Loans> {
        None
    }

    /// A link has this unless its paths cannot fail.
    fn failover(&mut self) -> Option<&mut dyn Failover> {
        None
    }
}

/// Letting a peer read a message where it lies, with no registration.
pub(crate) trait Loans {
    /// Whether reading one is quicker than a stream from a sender that has nothing else to do.
    fn are_quickest(&self) -> bool;

    /// `None` if the region cannot be lent.
    fn lend(&mut self, peer: usize, region: &Region) -> Option<Loan>;

    /// Makes every read of an earlier loan to the peer fail, also one that is under way.
    fn recall(&mut self, peer: usize);

    /// Copies a range of a loan to the same range of a region of one run. After `false`, that range may hold anything.
    fn read(&mut self, peer: usize, loan: &Loan, to: &Region, range: Range<usize>) -> bool;
}

/// State for each peer that has been talked to. The others cost a pointer each.
pub(crate) struct Peers<T> {
    slots: Vec<Option<Box<T>>>,
    known: Vec<usize>,
}

impl<T> Peers<T> {
    pub fn new(size: usize) -> Self {
        Self { slots: std::iter::repeat_with(|| None).take(size).collect(), known: Vec::new() }
    }

    #[inline]
    pub fn get(&self, peer: usize) -> Option<&T> {
        self.slots[peer].as_deref()
    }

    #[inline]
    pub fn get_mut(&mut self, peer: usize) -> Option<&mut T> {
        self.slots[peer].as_deref_mut()
    }

    #[inline(always)]
    pub fn get_or_make<E>(&mut self, peer: usize, make: impl FnOnce() -> Result<T, E>) -> Result<&mut T, E> {
        match &mut self.slots[peer] {
            Some(state) => Ok(state),
            empty => Self::make(empty, &mut self.known, peer, make),
        }
    }

    #[cold]
    fn make<'a, E>(
        slot: &'a mut Option<Box<T>>,
        known: &mut Vec<usize>,
        peer: usize,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<&'a mut T, E> {
        let state = slot.insert(Box::new(make()?));
        known.push(peer);
        Ok(state)
    }

    #[inline]
    pub fn get_or_default(&mut self, peer: usize) -> &mut T
    where
        T: Default,
    {
        let Ok(state) = self.get_or_make(peer, || Ok::<_, std::convert::Infallible>(T::default()));
        state
    }

    /// The peers that have state.
    pub fn known(&self) -> &[usize] {
        &self.known
    }
}
