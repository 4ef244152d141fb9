//! Messages between two ranks, over all the paths between them.
//!
//! A short message goes at once, if the receiver has room for it. Any other is announced, and moves when it has been
//! matched: as a stream of packets, by reads and writes where the links have them, or within a node as a loan.
//! Whatever starts a message goes on the **lead** path, which keeps messages in order. The pieces of a long one go on
//! any. When a path breaks, [`failover`] carries on over the others.
//!
//! Nothing here waits, runs a user's code, or knows a link by more than its traits. Ranks are those of the job.

mod active;
mod arrivals;
mod borrower;
mod credits;
mod endpoint;
mod failover;
pub(crate) mod finished;
mod keys;
mod matching;
mod mirrored;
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

pub(crate) use self::active::ActiveMessages;
#[cfg(test)]
pub(crate) use self::credits::BACKLOG;
pub use self::credits::WaitCount;
pub(crate) use self::endpoint::Endpoint;
pub(crate) use self::failover::{Change, Supervisor, Timing};
pub(crate) use self::keys::Keys;
pub(crate) use self::mirrored::Mirrored;
pub use self::table::Ticket;
pub(crate) use self::wire::Wire;
use crate::datatype::{Detach, Region};
use crate::op::Reducer;

/// The place in the table of the transfer with this id.
fn index(id: packet::TransferId) -> usize {
    id as u32 as usize
}

/// What a message is matched by, and what its receiver checks.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    /// `None`, in a receive, takes any source.
    pub peer: Option<usize>,
    pub context: u64,
    pub tag: Tag,
    /// With [`ANY`](crate::datatype::signature::ANY) on either side, the primitives are not checked.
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

/// The ways in which a transfer may differ from a plain one. Each is independent of the others.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    /// The send ends only once it has been matched.
    pub is_synchronous: bool,
    /// A send of up to [`BUFFERED`] bytes may wait for credits, but never for its receive.
    pub is_buffered: bool,
    /// Within a node, the receiver of a longer send may read it where it lies.
    pub may_lend: bool,
    /// The send is one of many pieces, none of which is worth a round trip. It takes every path, and waits for credits.
    pub is_piece: bool,
    /// The receive takes a message that is too long, and drops what it has no room for.
    pub may_truncate: bool,
}

/// No MPI library sends a longer message unasked by default, so no program counts on more.
const BUFFERED: usize = 64 << 10;

/// Memory to send or to receive into.
#[derive(Clone, Default)]
pub(crate) struct Payload<'a> {
    pub region: Region<'a>,
    pub keys: Keys,
}

/// Memory of a peer that this rank's device may read or write at any time. The region is never touched here.
pub(crate) struct Remote {
    pub region: Region<'static>,
    pub key: u32,
}

/// Makes a receive store `own op incoming`, and not the incoming bytes. The op is a built-in one.
#[derive(Clone, Default)]
pub(crate) struct Fold<'a> {
    pub reducer: Reducer,
    pub own: Region<'a>,
    /// Whether the incoming operand is the left one.
    pub incoming_first: bool,
}

impl Detach for (Payload<'_>, Option<Fold<'_>>) {
    type Detached = (Payload<'static>, Option<Fold<'static>>);
}

/// What a finished transfer carried.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Receipt {
    pub peer: usize,
    pub tag: u64,
    pub len: usize,
}

impl Receipt {
    /// The receipt of a receive that was cancelled.
    pub const CANCELLED: Self = Self { peer: usize::MAX, tag: 0, len: 0 };

    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.peer == Self::CANCELLED.peer
    }
}
