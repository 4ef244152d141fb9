//! What has come on one queue pair. Where fragments are short, a packet that has to arrive whole is put together here.

use crate::transport::{Arrival, Header};

#[derive(Default)]
pub(super) struct Inflow {
    pub peer: usize,
    /// How many receives the queue pair has filled.
    pub received: u64,
    /// The packet that is being put together, and how many of its bytes have yet to come.
    header: Header,
    payload: Vec<u8>,
    missing: usize,
}

impl Inflow {
    pub fn new(peer: usize) -> Self {
        Self { peer, ..Self::default() }
    }

    /// Holds back the fragments of a packet of up to `whole` bytes until the last has come. Other arrivals pass.
    #[inline]
    pub fn join<'a>(&'a mut self, arrival: Arrival<'a>, whole: usize) -> Option<Arrival<'a>> {
        match arrival {
            Arrival::Packet { header, payload, rest: rest @ 1.., .. } if payload.len() + rest <= whole => {
                (self.header, self.missing) = (*header, rest);
                payload.clone_into(&mut self.payload);
                None
            }
            Arrival::More { peer, payload } if self.missing > 0 => {
                self.payload.extend_from_slice(payload);
                self.missing -= payload.len();
                (self.missing == 0).then_some(Arrival::Packet {
                    peer,
                    header: &self.header,
                    payload: &self.payload,
                    rest: 0,
                })
            }
            other => Some(other),
        }
    }

    /// What has come of a packet that is not whole yet, as a replay would carry it.
    pub fn unreported(&self) -> Vec<u8> {
        if self.missing > 0 { self.header.framed(self.payload.len() + self.missing, &self.payload) } else { Vec::new() }
    }
}
