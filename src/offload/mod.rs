//! Collectives that the fabric runs between a communicator's node leaders.
//!
//! A provider sees contiguous packed bytes only, so a layout never decides whether it is used.
//! UCC may refuse a call by its size, which a rehearsal shows the first time that such a call is made.

mod choice;
mod instance;
mod multicast;
mod outage;
mod rails;
mod staging;
mod ucc;
mod vote;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(crate) use self::choice::Chosen;
pub use self::choice::{ProviderInfo, providers};
pub(crate) use self::instance::{MulticastTerms, Offload, Shape};
pub(crate) use self::outage::{calm_outages, unless_lost};
pub(crate) use self::staging::Order;
use crate::datatype::{Primitive, Region};
use crate::error::Result;
use crate::transport::shm::Stamp;

/// Returns every leader's bytes in order.
pub(crate) type Allgather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<u8>>;

/// What a provider can be asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collective {
    Barrier,
    Bcast,
    Allgather,
    Allreduce,
    Reduce,
    ReduceScatter,
}

/// What a provider would do of a call, and over how many rails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    pub task: Collective,
    pub rails: u8,
}

/// A message is spread over another rail only if that gives each this many bytes.
pub(crate) const LEAST_PER_RAIL: usize = 2 << 10;

impl Collective {
    /// Whether any stretch of the message can be worked on apart from the rest, and so on a rail of its own.
    pub fn is_divisible(self) -> bool {
        matches!(self, Self::Allreduce | Self::Bcast | Self::Reduce)
    }
}

/// The code of a built-in op, and the primitive that it works on.
pub(crate) type Arithmetic = Option<(u8, Primitive)>;

/// What a provider says to a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Takes,
    Refuses,
    /// Only some leaders' providers began the rehearsal, or finished it. They cannot cancel it, so they take nothing more.
    Stuck,
}

/// One segment of a collective. The regions are contiguous.
struct Piece<'a> {
    task: Collective,
    arithmetic: Arithmetic,
    root: usize,
    /// It is worked on in place, unless there is an `input`. A reduce-scatter has one, and this is its share.
    data: &'a Region<'a>,
    input: Option<&'a Region<'a>>,
    /// In an allgather or a reduce-scatter, the bytes of each leader's block. The blocks lie
    /// evenly spaced.
    lens: &'a [usize],
    stamp: Stamp,
    /// Set if the data is the user's own.
    lease: Option<&'a Lease>,
}

/// The `Buffer`s that a request owns. A provider that cannot cancel may work on them directly,
/// since they can be leaked if it gets stuck.
#[derive(Default)]
pub(crate) struct Lease {
    addresses: Vec<Range<usize>>,
    forfeit: AtomicBool,
}

impl Lease {
    pub fn new(addresses: Vec<Range<usize>>) -> Self {
        Self { addresses, forfeit: AtomicBool::new(false) }
    }

    /// Whether the region is one run within the buffers.
    fn covers(&self, region: &Region) -> bool {
        let span = region.span();
        region.layout().runs() == 1
            && self.addresses.iter().any(|owned| owned.start <= span.start && span.end <= owned.end)
    }

    /// Whether a provider may still touch the buffers, so that they must be leaked. It says so once.
    pub fn take_forfeit(&self) -> bool {
        self.forfeit.swap(false, Relaxed)
    }
}
