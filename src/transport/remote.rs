//! Reading and writing a peer's memory, on the links that can.

use std::ops::Range;

use super::{Header, Staged, Staging};
use crate::error::Result;
use crate::sge::Sge;

/// The longest piece of a staged transfer.
pub(crate) const LONGEST_SLOT: usize = 256 << 10;

/// One read or write: a remote range, and which entries of a list it scatters to or gathers from.
pub(crate) struct WorkRequest {
    pub address: u64,
    pub key: u32,
    pub entries: Range<usize>,
}

/// Reads or writes that take one doorbell.
#[derive(Default)]
pub(crate) struct Chain {
    pub requests: Vec<WorkRequest>,
    pub list: Vec<Sge>,
}

/// What a chain does, and what its completion shows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Move {
    Read,
    /// The peer's device has the bytes, and puts them in place before anything later on this path.
    Write,
    /// The bytes are in place, even if that device dies now. It costs a round trip.
    PlacedWrite,
    /// The peer is told this mark once the bytes are in place.
    MarkedWrite(u32),
}

impl Move {
    pub fn mark(self) -> Option<u32> {
        if let Self::MarkedWrite(mark) = self { Some(mark) } else { None }
    }
}

/// What may be posted to a peer now.
#[derive(Default)]
pub(crate) struct Room {
    pub requests: usize,
    pub max_sge: usize,
    pub max_message: usize,
}

/// What is let go of when a chain completes.
pub(crate) enum Hold {
    /// A slot of the outgoing pool, which goes back by itself. If the write is lost, a packet with this header takes its
    /// place, and carries the slot's first `len` bytes.
    Slot { slot: Staged, len: usize, header: Header },
    /// It is reported.
    Token(u64),
}

/// Reads and writes keep their order with each other and with packets, on one path. Keys mean something to one link only.
pub(crate) trait RemoteMemory {
    /// Whether it can scatter a read at all.
    fn can_read(&self) -> bool;

    fn room(&mut self, peer: usize, reading: bool) -> Result<Room>;

    /// Staging that a peer reads or writes. It comes back only when the peer has acted.
    fn offered(&mut self) -> &mut Staging;

    /// Staging for this rank's own requests. It comes back when they complete, so the two pools cannot deadlock.
    fn outgoing(&mut self) -> &mut Staging;

    /// A slot of the outgoing pool, unless the peer has its share already.
    fn slot_for(&mut self, peer: usize, len: usize) -> Option<Staged>;

    /// Posts reads or writes within the [`room`](Self::room).
    ///
    /// # Safety
    /// The memory in the chain's list lies in the slot that is held. Or it stays valid and registered
    /// until the token is reported, or the path is [silenced](super::Failover::silence).
    unsafe fn post(&mut self, peer: usize, kind: Move, chain: &mut Chain, hold: Hold);
}
