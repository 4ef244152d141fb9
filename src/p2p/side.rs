//! What every way of moving a message knows of it.

use super::{Fold, Payload, Receipt};
use crate::convertor::{Place, combine, copy};
use crate::counters::Tally;
use crate::error::{Error, Result};
use crate::transport::Header;

/// The user's side of a transfer, and how far it has got.
pub(super) struct Side {
    pub sending: bool,
    pub payload: Payload,
    /// It and the error are boxed, since there may be very many transfers.
    pub fold: Option<Box<Fold>>,
    /// Final once the message has been matched.
    pub receipt: Receipt,
    /// The handles of this transfer and of the peer's.
    pub own: u64,
    pub remote: u64,
    /// Once this is set, the transfer only winds down.
    pub error: Option<Box<Error>>,
}

impl Side {
    /// A header for the peer's transfer.
    pub fn header(&self, kind: u32) -> Header {
        Header { kind, target: self.remote, source: self.own, ..Header::default() }
    }

    /// Whether the message is longer than its receive.
    pub fn is_cut(&self) -> bool {
        self.receipt.len > self.payload.region.len()
    }

    pub fn unit(&self) -> usize {
        self.fold.as_ref().map_or(1, |fold| fold.reducer.unit)
    }

    /// Unpacks or reduces staged bytes into their place.
    #[inline]
    pub fn store(&self, at: usize, incoming: Place, len: usize, tally: &Tally) -> Result<()> {
        tally.staged_bytes.add(len);
        let (to, room) = ((&self.payload.region, at), self.payload.region.len());
        match &self.fold {
            None if at >= room => {}
            None => copy(to, incoming, len.min(room - at)),
            Some(fold) if fold.incoming_first => combine(&fold.reducer, to, incoming, (&fold.own, at), len)?,
            Some(fold) => combine(&fold.reducer, to, (&fold.own, at), incoming, len)?,
        }
        Ok(())
    }
}
