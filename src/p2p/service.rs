//! Packets that no receive waits for. Their handler takes each as it comes, so they need no credits.

use crate::counters::Tally;
use crate::error::Result;

/// Sends a packet to the same service on a rank, or returns `false` if there is no room yet.
pub(crate) type Outlet<'a> = &'a mut dyn FnMut(usize, &[u8]) -> Result<bool>;

/// It runs on whichever thread is making progress, with the endpoint locked.
pub(crate) trait Service: Send {
    fn receive(&mut self, peer: usize, payload: &[u8], tally: &Tally);

    /// Sends what it owes, and returns whether it is still needed.
    fn advance(&mut self, outlet: Outlet) -> bool;

    /// The process is leaving the job.
    fn leave(&mut self);
}
