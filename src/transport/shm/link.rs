//! Packets between the ranks of a node, and from a rank to itself. A sender makes its ring to a
//! peer on first use.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use super::loans::Lender;
use super::ring::{self, Ring};
use super::{Loan, Waker};
use crate::datatype::Region;
use crate::error::Result;
use crate::isa::has_one_last_cache;
use crate::memory::{Segment, fence};
use crate::transport::control::{Control, Event, Notice, Subject, descriptor_lost};
use crate::transport::{Abilities, Arrival, Fill, Header, Link, Loans, Peers, Sent};

const FEWEST_SLOTS: usize = 4;
/// A ring each way then stays in the level-2 cache, beside a halo's data.
const CACHED_SLOTS: usize = 16;
/// For cores with several last caches. In a longer ring, messages that share cache lines drift too far apart.
const MOST_SLOTS: usize = 32;
/// The most packets read from one peer before the others, and this rank's own sends, get a turn.
const BURST: usize = 4;

pub(crate) struct ShmLink {
    control: Arc<Control>,
    waker: Arc<Waker>,
    slots: usize,
    outgoing: Peers<Ring>,
    incoming: Vec<(usize, Ring)>,
    /// What is sent between two polls is one burst.
    polls: u32,
    lender: Lender,
    /// Whether each peer that has lent can be read.
    is_readable: BTreeMap<usize, bool>,
}

impl ShmLink {
    /// The rank's rings together have about `slots` slots.
    pub fn new(control: Arc<Control>, waker: Arc<Waker>, node_size: usize, slots: usize) -> Result<Self> {
        let slots = (slots / (node_size - 1).max(1)).max(FEWEST_SLOTS);
        let slots = slots.min(if has_one_last_cache() { CACHED_SLOTS } else { MOST_SLOTS });
        let (lender, (incoming, is_readable)) = (Lender::new(crate::bootstrap::net::random()?), Default::default());
        Ok(Self {
            outgoing: Peers::new(control.size()),
            control,
            waker,
            slots,
            incoming,
            polls: 0,
            lender,
            is_readable,
        })
    }

    #[inline]
    fn ring_to(&mut self, peer: usize) -> Result<&mut Ring> {
        self.outgoing.get_or_make(peer, || {
            let (segment, descriptor) = Segment::create(ring::bytes_for(self.slots))?;
            if peer == self.control.rank {
                self.incoming.push((peer, Ring::new(Segment::open(&descriptor)?)));
            } else {
                self.control.pass(peer, Notice::new(Subject::Ring, 0, ()), descriptor);
            }
            Ok(Ring::new(segment))
        })
    }

    #[inline]
    fn write(&mut self, peer: usize, work: impl FnOnce(&mut Ring) -> bool) -> Result<bool> {
        let is_sent = work(self.ring_to(peer)?);
        if is_sent {
            self.waker.wake_for(peer);
        }
        Ok(is_sent)
    }
}

impl Loans for ShmLink {
    /// On AMD's cores a stream takes two thirds of the time, and under half if it goes only one way.
    fn are_quickest(&self) -> bool {
        has_one_last_cache()
    }

    fn lend(&mut self, peer: usize, region: &Region) -> Option<Loan> {
        let ring = self.ring_to(peer).ok()?;
        let (recalls, barred) = (ring.recalls().load(Relaxed), ring.barred().load(Relaxed));
        self.lender.admit(barred);
        self.lender.lend(region, recalls)
    }

    fn recall(&mut self, peer: usize) {
        self.outgoing.get(peer).into_iter().for_each(|ring| _ = ring.recalls().fetch_add(1, SeqCst));
        fence(SeqCst);
    }

    fn read(&mut self, peer: usize, loan: &Loan, to: &Region, range: Range<usize>) -> bool {
        let Some((_, ring)) = self.incoming.iter().find(|(from, _)| *from == peer) else { return false };
        let is_readable = self.is_readable.entry(peer).or_default();
        *is_readable = *is_readable || loan.is_readable();
        let is_read = *is_readable && loan.read(to, range);
        if !*is_readable {
            ring.barred().store(self.lender.process, Relaxed);
        }
        fence(Acquire);
        is_read && ring.recalls().load(Acquire) == loan.recalls
    }
}

impl Link for ShmLink {
    fn abilities(&self) -> Abilities {
        let whole = ring::CAPACITY;
        Abilities {
            whole,
            at_once: whole,
            longest: whole,
            eager: whole,
            takes_runs: false,
            moves_memory: false,
            rate: 0.0,
            spinning: crate::transport::UNAIDED_SPINNING,
        }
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

    fn try_send(&mut self, peer: usize, header: &Header, len: usize, fill: Fill) -> Result<bool> {
        self.write(peer, |ring| ring.try_write(header, len, fill))
    }

    /// A program's next message is often as long as its last.
    fn send_short(&mut self, peer: usize, header: &Header, region: &Region) -> Result<Sent> {
        let burst = self.polls;
        let is_sent = self.write(peer, |ring| {
            ring.get_ready_for_burst(burst);
            let is_sent = ring.try_write(header, region.len(), |room| region.pack(0, room));
            ring.get_ready_for(region.len());
            is_sent
        })?;
        Ok(if is_sent { Sent::Gone } else { Sent::Not })
    }

    fn loans(&mut self) -> Option<&mut dyn Loans> {
        Some(self)
    }

    fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool> {
        let mut any = false;
        self.polls = self.polls.wrapping_add(1);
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
