//! The ways in which bytes get from one rank to another.
//!
//! A [`Link`] carries packets, reliably and in order for each peer. Verbs also moves bytes
//! between ranks' memories, and shared memory also has the board on which a node's collectives run.

pub(crate) mod control;
pub(crate) mod shm;
pub(crate) mod tcp;
pub(crate) mod verbs;

use bytemuck::{Pod, Zeroable};

use crate::datatype::Region;
use crate::error::{Error, Result};

/// What a packet starts with. The point-to-point layer gives the fields their meaning.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    /// A link may send packets of kind 0 for its own ends, and never delivers them.
    pub kind: u32,
    pub credits: u32,
    pub target: u64,
    pub source: u64,
    pub tag: u64,
    pub len: u64,
    pub signature: u64,
}

const HEADER: usize = size_of::<Header>();

/// Something that a link has to report.
pub(crate) enum Arrival<'a> {
    /// A packet, or the start of a long one. Its `rest` comes before any other packet from that peer.
    Packet { peer: usize, header: Header, payload: &'a [u8], rest: usize },
    /// The next bytes of a long packet.
    More { peer: usize, payload: &'a [u8] },
    /// The link can put the next bytes of a long packet in their place itself. If `read` is not
    /// called, they come as `More`.
    Readable { peer: usize, read: Read<'a> },
    /// The peer's write with this mark has landed, and so have those before it.
    Written { peer: usize, mark: u32 },
    /// The reads or writes that were posted with this token have completed.
    Moved { token: u64 },
    /// Nothing more will pass to or from the peer, and the device has let go of all that was posted for it.
    Broken { peer: usize, error: Error },
}

/// Stores what has come of a long packet from a position in a region on. It returns how many bytes
/// it had to copy, and how many more went there with no copy.
pub(crate) type Read<'a> = &'a mut dyn FnMut(&Region, usize) -> (usize, usize);

/// Writes a packet's payload.
pub(crate) type Fill<'a> = &'a mut dyn FnMut(&mut [u8]);

/// Asks to be woken once when a descriptor can be read, or if the flag is set, written. It returns whether it will be.
pub(crate) type Watch<'a> = &'a mut dyn FnMut(std::os::fd::BorrowedFd, bool) -> bool;

pub(crate) trait Link {
    /// The longest payload that is sure to arrive in one piece.
    fn capacity(&self) -> usize;

    /// Sends a packet with `len` bytes of payload, or returns `false` if there is no room yet or
    /// the connection is still being made.
    fn try_send(&mut self, peer: usize, header: &Header, len: usize, fill: Fill) -> Result<bool>;

    /// Reports what has arrived, and returns whether anything happened.
    fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool>;

    /// Whether all that was sent to the peer will get there with no more polling.
    fn is_handed_over(&self, _peer: usize) -> bool {
        true
    }

    /// Whether all that was sent would survive this process's exit, but for peers that are `gone`.
    fn is_delivered(&mut self, _gone: &dyn Fn(usize) -> bool) -> bool {
        true
    }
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

    #[inline(always)]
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

/// The error for a peer to which a link has broken.
pub(crate) fn unreachable(rank: usize, why: impl std::fmt::Display) -> Error {
    Error::RankLost { rank, how: format!("cannot be reached: {why}") }
}
