//! Carrying on when a path breaks.
//!
//! The two ranks stop all their paths, since what a broken one has lost may belong before what the others carry. They
//! tell each other, over the control channel, how much has come on each. Then they connect whichever paths still work,
//! and each sends a **replay** of what the other lacks. Offers that were open are made again. All this is one **epoch**
//! ending and the next beginning, and a break in the midst of it only ends that epoch too.
//!
//! ```text
//! Open --Stop--> Stopping --the peer's Stop--> Counting --its Counts--> Resting --something to send--> Joining
//!   ^               ^                                                                                    |  |
//!   |               `-------------------------------- a path breaks again -------------------------------'  |
//!   `---------------------------------------- both replays have been taken in ------------------------------'
//! ```
//!
//! The same steps move the lead to a better path, close a connection to make room for another, and take a failed call's
//! memory away from a peer that does not answer. A path that comes back joins the epoch under way.

mod driver;
mod machine;
mod replay;
mod watchdog;

use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};

pub(super) use self::machine::{FailoverState, PathEvent};
pub(super) use self::watchdog::Watchdog;
use crate::error::Error;
use crate::transport::control::Notice;

/// What an endpoint needs from the rest of its rank. No method waits.
pub(crate) trait Supervisor: Send + Sync {
    /// Sends a notice to a rank's endpoint, by a way that does not depend on any one path.
    fn tell(&self, peer: usize, notice: Notice);

    /// Whether a rank has ended, or has been given up.
    fn is_gone(&self, peer: usize) -> bool;

    /// The paths have been looked after, and some bytes may have yet to be acknowledged.
    fn note_beat(&self, is_owed: bool);

    fn note_port_down(&self);

    /// Something has become of the path that leaves by this port.
    fn note_change(&self, peer: usize, port: &str, change: Change);

    /// No path reaches a peer that lives, so the `loser` of the two has to leave the job.
    fn give_up(&self, peer: usize, loser: usize, why: &str);

    /// Nothing more will pass between this rank and a peer that has gone.
    fn note_ended(&self, peer: usize, error: &Error);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) enum Change {
    Lost,
    /// It loses so many packets that it is left.
    Lossy,
    Slow,
    Back,
}

#[derive(Clone, Copy)]
pub(crate) struct Timing {
    /// The time between two looks at the paths. Most other times are multiples of it.
    pub beat: Duration,
    /// How long two ranks that both live try to connect.
    pub limit: Duration,
}
