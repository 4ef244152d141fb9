//! Messages between two ranks, over all the paths between them.
//!
//! A short message goes at once, if the receiver has room for it. Any other is announced, and moves when it has been
//! matched: as a stream of packets, by reads and writes where the links have them, or within a node as a loan.
//! Whatever starts a message goes on the **lead** path, which keeps messages in order. The pieces of a long one go on
//! any. When a path breaks, [`failover`] carries on over the others.
//!
//! Nothing here waits, runs a user's code, or knows a link by more than its traits. Ranks are those of the job.

mod arrivals;
mod borrower;
mod credits;
mod endpoint;
mod failover;
mod keys;
mod mail;
mod matching;
mod mover;
mod offerer;
mod packet;
mod peer;
mod side;
mod steering;
mod stream;
mod table;
#[cfg(test)]
mod tests;
mod transfer;
mod turns;
mod wire;

#[cfg(test)]
pub(crate) use self::credits::BACKLOG;
pub use self::credits::WaitCount;
pub(crate) use self::endpoint::Endpoint;
pub(crate) use self::failover::{Change, Supervisor, Timing};
pub(crate) use self::keys::Keys;
pub(crate) use self::mail::Mail;
pub(crate) use self::table::Handle;
pub(crate) use self::wire::Wire;
use crate::datatype::Region;
use crate::op::Reducer;

/// The place in the table of the transfer that a handle names.
fn index(handle: u64) -> usize {
    handle as u32 as usize
}

/// What a message is matched by, and what its receiver checks.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    /// `None`, in a receive, takes any source.
    pub peer: Option<usize>,
    pub context: u64,
    pub tag: Tag,
    pub signature: u64,
}

/// How a receive treats a message's tag and length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tag {
    /// It takes any tag, and any length that fits.
    Any,
    /// It takes this tag, and any length that fits.
    Is(u64),
    /// It takes this tag, and the length has to be exact.
    Exact(u64),
    /// It takes the next message, which has to have this tag and the exact length.
    Next(u64),
}

/// Which rules a transfer keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    Plain,
    /// It is one of many pieces, none of which is worth a round trip.
    Piece,
    /// MPI's. A send of up to [`BUFFERED`] bytes may wait for credits but never for its receive, and a longer one may be
    /// lent. A receive takes a message of any length, and drops what it has no room for.
    Standard,
    /// Like a standard send, but it ends only once it has been matched.
    Synchronous,
}

/// No MPI library sends a longer message unasked by default, so no program counts on more.
const BUFFERED: usize = 64 << 10;

/// Memory to send or to receive into.
#[derive(Clone, Default)]
pub(crate) struct Payload {
    pub region: Region,
    pub keys: Keys,
}

/// Memory of a peer that this rank's device may read or write at any time. The region is never touched here.
pub(crate) struct Remote {
    pub region: Region,
    pub key: u32,
}

/// Makes a receive store `own op incoming`, and not the incoming bytes. The op is a built-in one.
#[derive(Clone, Default)]
pub(crate) struct Fold {
    pub reducer: Reducer,
    pub own: Region,
    /// Whether the incoming operand is the left one.
    pub incoming_first: bool,
}

/// What a finished transfer carried.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Receipt {
    pub peer: usize,
    pub tag: u64,
    pub len: usize,
}

impl Receipt {
    /// That of a receive which was cancelled.
    pub const CANCELLED: Self = Self { peer: usize::MAX, tag: 0, len: 0 };
}
