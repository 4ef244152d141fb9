//! What every way of moving a message knows of it.

use super::packet::{Packet, Reply, TransferId};
use super::{Fold, Payload, Receipt};
use crate::convertor::{Place, combine, copy};
use crate::counters::Tally;
use crate::datatype::Region;
use crate::error::{Error, Result};

/// This rank's side of a message: its memory, and what is known of the other side.
pub(super) struct LocalSide {
    pub sending: bool,
    pub payload: Payload<'static>,
    /// The fold and the error are boxed, since there may be very many transfers.
    pub fold: Option<Box<Fold<'static>>>,
    /// Final once the message has been matched.
    pub receipt: Receipt,
    /// The ids of this transfer and of the peer's.
    pub own: TransferId,
    pub remote: TransferId,
    /// Once this is set, the transfer only winds down.
    pub error: Option<Box<Error>>,
}

impl LocalSide {
    /// A packet for the peer's transfer.
    pub fn reply(&self, reply: Reply) -> Packet {
        Packet::Reply { to: self.remote, from: self.own, reply }
    }

    /// Whether the message is longer than its receive.
    pub fn is_cut(&self) -> bool {
        self.receipt.len > self.payload.region.len()
    }

    pub fn unit(&self) -> usize {
        self.fold.as_ref().map_or(1, |fold| fold.reducer.unit)
    }

    /// Stores the payload of a packet from position `at` on.
    #[inline(always)]
    pub fn store_packed(&self, at: usize, payload: &[u8], tally: &Tally) -> Result<()> {
        if self.fold.is_some() || self.is_cut() {
            return self.store(at, (&Region::shared(payload), 0), payload.len(), tally);
        }
        tally.staged_bytes.add(payload.len());
        self.payload.region.unpack(at, payload);
        Ok(())
    }

    /// Unpacks or reduces staged bytes into their place.
    pub fn store(&self, at: usize, incoming: Place, len: usize, tally: &Tally) -> Result<()> {
        tally.staged_bytes.add(len);
        let (to, room) = ((&self.payload.region, at), self.payload.region.len());
        match &self.fold {
            None if at >= room => {}
            None => copy(to, incoming, len.min(room - at)),
            Some(fold) if fold.incoming_first => combine(&fold.reducer, to, incoming, (&fold.own, at), len)?,
            Some(fold) => combine(&fold.reducer, to, (&fold.own, at), incoming, len)?,
        }
        self.note_landed(at..at + len);
        Ok(())
    }
}
