//! A message that its receiver reads out of the sender's memory, which takes one copy where a stream takes two.

use super::side::Side;
use super::wire::Wire;
use crate::transport::Loan;

/// The most that is read in one turn.
const STEP: usize = 4 << 20;

pub(super) struct Borrower {
    loan: Loan,
    read: usize,
}

impl Borrower {
    /// `None` unless the payload of a request is a loan, and the message fits into one run.
    pub fn new(side: &Side, payload: &[u8]) -> Option<Box<Self>> {
        let loan = bytemuck::try_pod_read_unaligned(payload).ok()?;
        (!side.is_cut() && side.payload.region.layout().runs() == 1).then(|| Self { loan, read: 0 }.into())
    }

    pub fn is_finished(&self, side: &Side) -> bool {
        self.read == side.receipt.len
    }

    /// Reads some more. If it cannot, the whole message has to be asked for.
    pub fn advance(&mut self, side: &Side, wire: &mut Wire) -> bool {
        let (peer, range) = (side.receipt.peer, self.read..side.receipt.len.min(self.read + STEP));
        self.read = range.end;
        let is_read =
            wire.link((peer, 0)).loans().is_some_and(|it| it.read(peer, &self.loan, &side.payload.region, range));
        wire.tally.zero_copy_received_bytes.add(if is_read && self.is_finished(side) { self.read } else { 0 });
        is_read
    }
}
