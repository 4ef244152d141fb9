//! A message that its receiver may read out of the sender's memory, with no part for the sender to play.
//!
//! Where a stream is quicker, the receiver asks for that, and reads only if the sender is not there to send it.

use std::time::Duration;

use super::packet::Reply;
use super::side::LocalSide;
use super::wire::Wire;
use crate::counters::Tally;
use crate::error::Result;
use crate::transport::Loan;

/// The most that is read in one turn.
const STEP: usize = 4 << 20;
/// A sender that is in a call sends a packet every few microseconds. A waiting thread spins for longer than this.
const PATIENCE: Duration = Duration::from_micros(15);

pub(super) struct Borrower {
    /// `None` once a read has failed.
    loan: Option<Loan>,
    /// The bytes that are in place, from the start on.
    stored: usize,
    has_asked: bool,
    /// Whether it has stopped waiting for a stream.
    pub is_reading: bool,
    /// The count of the sender's packets, and since when it has been seen to stand.
    quiet: Option<(u64, Duration)>,
}

impl Borrower {
    /// `None` unless the payload of a request is a loan, and the message fits into one run.
    pub fn new(side: &LocalSide, payload: &[u8]) -> Option<Box<Self>> {
        let loan = Some(bytemuck::try_pod_read_unaligned(payload).ok()?);
        let fits = !side.is_cut() && side.payload.region.layout().runs() == 1;
        fits.then(|| Self { loan, stored: 0, has_asked: false, is_reading: false, quiet: None }.into())
    }

    pub fn is_finished(&self, side: &LocalSide) -> bool {
        self.stored == side.receipt.len
    }

    /// Stores a packet of the stream, unless its bytes have been read already. Packets come in order.
    pub fn take(&mut self, side: &LocalSide, at: usize, payload: &[u8], tally: &Tally) -> Result<()> {
        if at + payload.len() > self.stored {
            side.store_packed(at, payload, tally)?;
            self.stored = at + payload.len();
            side.note_landed(0..self.stored);
        }
        Ok(())
    }

    /// Asks for the stream or reads some more, and returns whether it did either.
    pub fn advance(&mut self, side: &LocalSide, wire: &mut Wire) -> Result<bool> {
        let path @ (peer, _) = (side.receipt.peer, 0);
        let prefers_reading = wire.link(path).loans().is_some_and(|loans| loans.are_quickest());
        self.is_reading = self.is_reading || prefers_reading || (self.has_asked && self.is_left_waiting(peer, wire));
        if let Some(loan) = self.loan.filter(|_| self.is_reading) {
            let range = self.stored..side.receipt.len.min(self.stored + STEP);
            if wire.link(path).loans().is_some_and(|it| it.read(peer, &loan, &side.payload.region, range.clone())) {
                self.stored = range.end;
                side.note_landed(0..self.stored);
                wire.tally.zero_copy_received_bytes.add(range.len());
            } else {
                self.loan = None;
            }
            return Ok(true);
        }
        let asks = !self.has_asked && wire.send_empty(path, side.reply(Reply::Clear { keeps_loan: true }))?;
        self.has_asked |= asks;
        Ok(asks)
    }

    /// Whether only the stream can take it further.
    pub fn is_waiting_for_stream(&self) -> bool {
        self.has_asked && self.loan.is_none()
    }

    fn is_left_waiting(&mut self, peer: usize, wire: &mut Wire) -> bool {
        wire.is_quiet && {
            let (count, now) = (wire.peers.of(peer).packets_in, (wire.clock)());
            self.quiet.take_if(|quiet| quiet.0 != count);
            now > self.quiet.get_or_insert((count, now)).1 + PATIENCE
        }
    }
}
