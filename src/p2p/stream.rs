//! A message as a stream of packets, each of which says where its bytes belong.

use std::ops::Range;

use super::packet::{Delivery, Opening, Packet};
use super::side::LocalSide;
use super::wire::Wire;
use super::{BUFFERED, Options};
use crate::convertor::Elements;
use crate::counters::Tally;
use crate::error::Result;
use crate::sge::{Policy, Reach};
use crate::transport::{Read, Stretch};

/// The most packets that a link takes whole in one turn, so that two ranks that send to each other also receive.
const BURST: usize = 4;
/// The most of a finished stream that is copied in one turn, so that its memory can be given back before it has been acknowledged.
const COPIED_BACK: usize = 128 << 10;

/// Whether a link that can is to work on the runs themselves.
fn is_direct(side: &LocalSide, policy: &Policy) -> bool {
    side.fold.is_none() && !side.is_cut() && policy.reach(side.payload.region.layout()) > Reach::Staged
}

#[derive(Default)]
pub(super) struct Sender {
    /// How much of the stream has been put in packets, and how much of it the links have taken.
    dealt: usize,
    taken: usize,
    /// What is left of the packet under way on each path.
    open: Box<[Range<usize>]>,
    is_eager: bool,
    is_direct: bool,
    /// Whether the links have been asked for its memory.
    has_asked: bool,
    /// Whether the receiver may still read its memory.
    is_lent: bool,
    /// Whether the stream may go: it is eager, or the receiver has asked for it.
    is_cleared: bool,
}

impl Sender {
    /// Starts the first packet, and returns whether there was room.
    pub fn start(&mut self, side: &LocalSide, wire: &mut Wire, opening: Opening, options: Options) -> Result<bool> {
        let (peer, len, link) = (side.receipt.peer, side.receipt.len, wire.abilities(side.receipt.peer));
        let is_eager = wire.is_eager(peer, opening.context, len, options);
        let opening =
            Packet::Opening(Opening { delivery: if is_eager { Delivery::Eager } else { Delivery::Stream }, ..opening });
        let is_direct = link.takes_runs && is_direct(side, &wire.policy);
        let mut open = std::mem::take(&mut self.open);
        match wire.paths(peer) {
            paths if open.len() < paths => open = vec![0..0; paths].into(),
            _ => open.fill(0..0),
        }
        *self = Self { open, is_eager, is_direct, is_cleared: is_eager, ..Self::default() };
        let (_, lead) = wire.lead(peer);
        let may_lend = len > BUFFERED && !is_eager && options.may_lend;
        if let Some(loan) =
            wire.link((peer, lead)).loans().filter(|_| may_lend).and_then(|it| it.lend(peer, &side.payload.region))
        {
            let loan = bytemuck::bytes_of(&loan);
            self.is_lent = true;
            return wire.send((peer, lead), opening, loan.len(), &mut |room| room.copy_from_slice(loan));
        }
        let first = if is_eager { wire.pieces(peer, len, link.longest, true)[lead] } else { 0 };
        self.start_on(side, wire, lead, opening, first)
    }

    fn start_on(&mut self, side: &LocalSide, wire: &mut Wire, path: usize, packet: Packet, len: usize) -> Result<bool> {
        let range = self.dealt..side.ready().min(self.dealt + len);
        let Some(taken) = wire.start((side.receipt.peer, path), packet, self.stretch(side, range.clone()))? else {
            return Ok(false);
        };
        (self.dealt, self.open[path]) = (range.end, range);
        self.count(wire, path, taken);
        Ok(true)
    }

    fn stretch<'a>(&self, side: &'a LocalSide, range: Range<usize>) -> Stretch<'a> {
        Stretch { region: &side.payload.region, range, is_direct: self.is_direct, lender: side.own }
    }

    fn count(&mut self, wire: &Wire, path: usize, taken: usize) {
        if self.is_direct { &wire.tally.zero_copy_bytes } else { &wire.tally.staged_bytes }.add(taken);
        self.open[path].start += taken;
        self.taken += taken;
    }

    /// The receiver has asked for the stream.
    pub fn clear(&mut self, keeps_loan: bool) {
        (self.is_cleared, self.is_lent) = (true, keeps_loan);
    }

    /// The receiver of a loan has all the bytes.
    pub fn note_read(&mut self, side: &LocalSide) {
        (self.is_cleared, self.is_lent, self.dealt, self.taken) = (true, false, side.receipt.len, side.receipt.len);
    }

    pub fn is_finished(&self, side: &LocalSide) -> bool {
        self.is_cleared && self.taken == side.receipt.len && !self.is_lent
    }

    /// Whether it may get further with no word from the receiver.
    pub fn needs_turns(&self, side: &LocalSide) -> bool {
        self.is_cleared && (self.taken < side.receipt.len || !self.is_lent)
    }

    /// Sends some more, and returns whether it could.
    pub fn advance(&mut self, side: &LocalSide, wire: &mut Wire) -> Result<bool> {
        let (peer, link, start) = (side.receipt.peer, wire.abilities(side.receipt.peer), (self.dealt, self.taken));
        for _ in 0..if link.longest > link.at_once { 1 } else { BURST } {
            let (left, before) = ((side.ready() - self.dealt) * usize::from(self.is_cleared), self.taken);
            let pieces = wire.pieces(peer, left, link.longest, self.is_eager);
            for (path, &piece) in pieces.iter().enumerate().take(wire.paths(peer)) {
                if !self.open[path].is_empty() {
                    let taken = wire.link((peer, path)).go_on(peer, self.stretch(side, self.open[path].clone()))?;
                    self.count(wire, path, taken);
                } else if piece > 0 && self.dealt < side.ready() {
                    let packet = match self.is_eager {
                        true => Packet::Piece { sender: side.own, at: self.dealt },
                        false => Packet::Data { to: side.remote, at: self.dealt },
                    };
                    self.start_on(side, wire, path, packet, piece)?;
                }
            }
            if self.taken == before {
                break;
            }
        }
        Ok((self.dealt, self.taken) != start)
    }

    /// Leaves the links all that they need to end the packets under way, so that others can follow those. Recalls a loan.
    pub fn hand_over(&mut self, side: &LocalSide, wire: &mut Wire) {
        let peer = side.receipt.peer;
        wire.link((peer, 0)).loans().filter(|_| self.is_lent).into_iter().for_each(|loans| loans.recall(peer));
        for path in 0..self.open.len() {
            let rest = self.open[path].clone();
            if !rest.is_empty() {
                wire.link((peer, path)).take_over(peer, self.stretch(side, rest.clone()));
                self.count(wire, path, rest.len());
            }
        }
    }

    /// Takes the memory back from the links, and returns whether they have all let go. Unless it `has_to`, it waits for
    /// acknowledgements, and spends only idle turns on copies.
    pub fn take_back(&mut self, side: &LocalSide, wire: &mut Wire, has_to: bool) -> bool {
        let (peer, is_idle) = (side.receipt.peer, std::mem::replace(&mut self.has_asked, true) && wire.is_quiet);
        let most = if has_to { usize::MAX } else { usize::from(is_idle) * COPIED_BACK };
        let paths = 0..if wire.abilities(peer).takes_runs { wire.paths(peer) } else { 0 };
        paths.filter(|&path| !wire.link((peer, path)).give_back(peer, side.own, most)).count() == 0
    }
}

pub(super) struct Receiver {
    stored: usize,
    /// The elements of which only the start has come.
    #[allow(clippy::box_collection, reason = "it is rare, and there may be very many transfers")]
    unfinished: Option<Box<Vec<Elements>>>,
    /// Whether the sender has yet to be asked for the stream.
    pub owes_answer: bool,
}

impl Receiver {
    pub fn new(owes_answer: bool) -> Self {
        Self { stored: 0, unfinished: None, owes_answer }
    }

    pub fn is_finished(&self, side: &LocalSide) -> bool {
        self.stored == side.receipt.len
    }

    /// Stores bytes from position `at` on. They are cut within an element only where the next follow on the same path.
    pub fn take(&mut self, side: &LocalSide, at: usize, payload: &[u8], tally: &Tally) -> Result<()> {
        let begun = self.unfinished.as_mut().and_then(|all| all.extract_if(.., |it| it.position() == at).next());
        let mut elements = begun.unwrap_or(Elements::from(at));
        let before = elements.done;
        elements.feed(payload, side.unit(), |at, from| side.store(at, (from, 0), from.len(), tally))?;
        self.stored += elements.done - before;
        if elements.position() > elements.done {
            self.unfinished.get_or_insert_default().push(elements);
        }
        Ok(())
    }

    /// Lets the link store bytes from `at` on if the runs are long, and returns how many it did.
    pub fn read(&mut self, side: &LocalSide, at: usize, policy: &Policy, read: Read, tally: &Tally) -> usize {
        let (copied, direct) = if is_direct(side, policy) { read(&side.payload.region, at) } else { (0, 0) };
        tally.staged_bytes.add(copied);
        tally.zero_copy_received_bytes.add(direct);
        self.stored += copied + direct;
        side.note_landed(at..at + copied + direct);
        copied + direct
    }
}
