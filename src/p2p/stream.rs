//! A message as a stream of packets: in shared memory, on TCP, and on verbs when it is eager.

use super::packet::{DATA, EAGER, REQUEST};
use super::side::Side;
use super::wire::Wire;
use crate::convertor::Elements;
use crate::counters::Tally;
use crate::error::Result;
use crate::sge::{Policy, Reach};
use crate::transport::tcp::{LONGEST_PACKET, Stretch};
use crate::transport::{Header, Read};

/// The most packets streamed in one turn, so that two ranks that send to each other also receive.
const BURST: usize = 4;

/// Whether the kernel is to work on the runs themselves.
fn is_direct(side: &Side, policy: &Policy) -> bool {
    side.fold.is_none() && policy.reach(side.payload.region.layout()) > Reach::Staged
}

pub(super) struct Sender {
    position: usize,
    /// Where the packet under way ends.
    until: usize,
    /// Whether the stream may go: it is eager, or the receiver has asked for it.
    pub is_cleared: bool,
}

impl Sender {
    /// Starts the first packet, which on TCP may be the whole of a long message. `header` describes the message.
    pub fn start(side: &Side, wire: &mut Wire, header: Header) -> Result<Option<Self>> {
        let (peer, len) = (side.receipt.peer, side.receipt.len);
        let is_eager =
            wire.tcp(peer).is_some() && len <= wire.policy.eager_limit && wire.accounts.of(peer).affords(len);
        let (kind, until) = if is_eager { (EAGER, len) } else { (REQUEST, 0) };
        let mut sender = Self { position: 0, until, is_cleared: is_eager };
        let taken = wire.start(peer, Header { kind, source: side.own, ..header }, sender.rest(side, wire))?;
        Ok(taken.map(|taken| sender.count(side, wire, taken)).map(|()| sender))
    }

    /// What is left of the packet under way.
    fn rest<'a>(&self, side: &'a Side, wire: &Wire) -> Stretch<'a> {
        Stretch {
            region: &side.payload.region,
            range: self.position..self.until,
            is_direct: is_direct(side, &wire.policy),
        }
    }

    fn count(&mut self, side: &Side, wire: &mut Wire, taken: usize) {
        let is_direct = wire.tcp(side.receipt.peer).is_some() && is_direct(side, &wire.policy);
        if is_direct { &wire.tally.zero_copy_bytes } else { &wire.tally.staged_bytes }.add(taken);
        self.position += taken;
    }

    pub fn is_finished(&self, side: &Side) -> bool {
        self.is_cleared && self.position == side.receipt.len
    }

    /// Sends some more, and returns whether it could.
    pub fn advance(&mut self, side: &Side, wire: &mut Wire) -> Result<bool> {
        let (peer, start) = (side.receipt.peer, self.position);
        let (burst, longest) =
            if wire.tcp(peer).is_some() { (1, LONGEST_PACKET) } else { (BURST, wire.link(peer).capacity()) };
        for _ in 0..burst {
            let mut rest = self.rest(side, wire);
            let taken = if let Some(tcp) = wire.tcp(peer).filter(|_| !rest.range.is_empty()) {
                tcp.go_on(peer, rest)?
            } else {
                let until = side.receipt.len.min(self.position + longest);
                rest.range.end = until;
                let may_start = self.is_cleared && self.position < until;
                let taken = if may_start { wire.start(peer, side.header(DATA), rest)? } else { None };
                let Some(taken) = taken else { break };
                self.until = until;
                taken
            };
            self.count(side, wire, taken);
        }
        Ok(self.position > start)
    }

    /// Leaves the link all that it needs to end the packet under way, so that others can follow it.
    pub fn wind_down(&mut self, side: &Side, wire: &mut Wire) {
        let rest = self.rest(side, wire);
        if let Some(tcp) = wire.tcp(side.receipt.peer).filter(|_| !rest.range.is_empty()) {
            tcp.take_over(side.receipt.peer, rest);
        }
        self.position = self.until;
    }
}

pub(super) struct Receiver {
    stored: Elements,
    /// Whether the sender has yet to be asked for the stream.
    pub owes_answer: bool,
}

impl Receiver {
    pub fn new(owes_answer: bool) -> Self {
        Self { stored: Elements::default(), owes_answer }
    }

    pub fn is_finished(&self, side: &Side) -> bool {
        self.stored.done == side.receipt.len
    }

    /// Stores the next bytes, which may be cut anywhere.
    pub fn take(&mut self, side: &Side, payload: &[u8], tally: &Tally) -> Result<()> {
        self.stored.feed(payload, side.unit(), |at, from| side.store(at, (from, 0), from.len(), tally))
    }

    /// Lets the link store the next bytes if the runs are long, and returns how many it did.
    pub fn read(&mut self, side: &Side, policy: &Policy, read: Read, tally: &Tally) -> usize {
        let (copied, direct) =
            if is_direct(side, policy) { read(&side.payload.region, self.stored.done) } else { (0, 0) };
        tally.staged_bytes.add(copied);
        tally.zero_copy_received_bytes.add(direct);
        self.stored.done += copied + direct;
        copied + direct
    }
}
