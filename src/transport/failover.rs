//! What a link has to do so that its paths can be given up and made again with no byte lost.
//!
//! A link keeps what it has sent until the peer's host has acknowledged it. The two ends count a connection's traffic
//! alike, in whatever unit suits the link. So once both have closed it, one count tells the other end what is missing.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::Arrival;

/// Tells one connection of a path from another. A later one has a higher number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Attempt(pub u64);

impl Attempt {
    /// Either end makes it, on first use.
    pub const FIRST: Self = Self(0);
}

/// What was sent on a connection, and did not arrive.
#[derive(Default)]
pub(crate) struct Missing {
    /// Packets, each [framed](super::Header::framed) as in a stream. They may start with the rest of one that has come in part.
    pub stream: Vec<u8>,
    /// The token of each marked write among it. Writes that hold a slot are in the stream.
    pub marks: Vec<u64>,
}

/// Gives what is missing for the peer's count, or `None` if that was not kept.
pub(crate) type Kept = Box<dyn FnOnce(u64) -> Option<Missing> + Send>;

/// What is left of a connection.
pub(crate) struct Remains {
    /// How much has come on it.
    pub count: u64,
    /// The last of that, if it was too little to report. The peer's missing stream goes on from there.
    pub unreported: Vec<u8>,
    pub kept: Kept,
}

impl Default for Remains {
    fn default() -> Self {
        Self { count: 0, unreported: Vec::new(), kept: Box::new(|_| Some(Missing::default())) }
    }
}

/// How a link as a whole is doing.
#[derive(Default)]
pub(crate) struct Condition {
    pub is_down: bool,
    /// How many connections it should be rid of, to make room for others.
    pub excess: usize,
}

/// How many packets a connection has sent, and how many of them in place of lost ones. The counts wrap.
#[derive(Clone, Copy, Default)]
pub(crate) struct Resends {
    pub sent: u32,
    pub lost: u32,
}

pub(crate) trait Failover {
    /// What the user calls its port.
    fn port(&self) -> String;

    /// How long it may take before a lost packet is sent again. A shorter stall is no reason to give a path up.
    fn resend_time(&self) -> Duration {
        Duration::ZERO
    }

    /// What a connection has sent since the last call, if the link can tell.
    fn resends(&mut self, _peer: usize) -> Resends {
        Resends::default()
    }

    /// Is called several times a second while the link is polled.
    fn check(&mut self) -> Condition {
        Condition::default()
    }

    /// Whether a connection to the peer takes up room in it.
    fn is_connected(&self, peer: usize) -> bool;

    /// `None` if the peer's host has acknowledged everything, and otherwise a number that changes as it acknowledges more.
    fn headway(&mut self, peer: usize) -> Option<u64>;

    /// Stops a path. Nothing more is sent or forgotten, and neither end's device touches this rank's memory for it.
    /// Returns whether anything may be missing.
    fn silence(&mut self, peer: usize) -> bool;

    /// Reports the last arrivals on a path that has been silenced, and ends its connection. The count is right once the
    /// peer has silenced its end too. Nothing can be sent until a new connection is made.
    fn close(&mut self, peer: usize, report: &mut dyn FnMut(Arrival)) -> Remains;

    /// Starts a connection in place of any earlier attempt, on which nothing has been sent that matters. The peer's
    /// link follows when it [hears](super::Link::hear) of it.
    fn connect(&mut self, peer: usize, attempt: Attempt);

    /// Ends a path's connection with no word, as a fault would.
    #[cfg(any(test, feature = "cli"))]
    fn break_connection(&mut self, peer: usize);
}
