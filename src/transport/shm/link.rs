//! Packets between the ranks of a node, and from a rank to itself. A sender makes its ring to a
//! peer on first use.

use std::sync::Arc;

use super::ring::{self, Ring};
use super::{Loans, Waker};
use crate::error::Result;
use crate::memory::Segment;
use crate::transport::control::{Control, Event, Notice, Subject, descriptor_lost};
use crate::transport::{Abilities, Arrival, Fill, Header, Link, Peers};

const FEWEST_SLOTS: usize = 4;
/// The most packets read from one peer before the others, and this rank's own sends, get a turn.
const BURST: usize = 4;

pub(crate) struct ShmLink {
    control: Arc<Control>,
    waker: Arc<Waker>,
    slots: usize,
    outgoing: Peers<Ring>,
    incoming: Vec<(usize, Ring)>,
    loans: Loans,
}

impl ShmLink {
    /// The rank's rings together have about `slots` slots.
    pub fn new(control: Arc<Control>, waker: Arc<Waker>, node_size: usize, slots: usize) -> Result<Self> {
        let slots = (slots / (node_size - 1).max(1)).max(FEWEST_SLOTS);
        let loans = Loans::new(crate::bootstrap::net::random()?);
        Ok(Self { outgoing: Peers::new(control.size()), control, waker, slots, incoming: Vec::new(), loans })
    }
}

impl Link for ShmLink {
    fn abilities(&self) -> Abilities {
        let whole = ring::CAPACITY;
        Abilities { whole, at_once: whole, longest: whole, takes_runs: false, moves_memory: false, rate: 0.0 }
    }

    /// Starts reading the ring that a peer has made.
    fn hear(&mut self, event: Event) -> Result<()> {
        if let Event::Notice { from, notice, descriptor } = event
            && notice.subject() == Some(Subject::Ring)
        {
            self.incoming.push((from, Ring::new(Segment::open(&descriptor.ok_or_else(descriptor_lost)?)?)));
        }
        Ok(())
    }

    #[inline(always)]
    fn try_send(&mut self, peer: usize, header: &Header, len: usize, fill: Fill) -> Result<bool> {
        let ring = self.outgoing.get_or_make(peer, || {
            let (segment, descriptor) = Segment::create(ring::bytes_for(self.slots))?;
            if peer == self.control.rank {
                self.incoming.push((peer, Ring::new(Segment::open(&descriptor)?)));
            } else {
                self.control.pass(peer, Notice::new(Subject::Ring, 0, ()), descriptor);
            }
            Ok::<_, crate::Error>(Ring::new(segment))
        })?;
        let sent = ring.try_write(header, len, fill);
        if sent {
            self.waker.wake_for(peer);
        }
        Ok(sent)
    }

    fn loans(&mut self) -> Option<&mut Loans> {
        Some(&mut self.loans)
    }

    fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool> {
        let mut any = false;
        for &mut (peer, ref mut ring) in &mut self.incoming {
            let mut read =
                || ring.try_read(|header, payload| report(Arrival::Packet { peer, header, payload, rest: 0 }));
            if (0..BURST).take_while(|_| read()).count() > 0 {
                self.waker.wake_for(peer);
                any = true;
            }
        }
        Ok(any)
    }
}
