//! One side of one message, from its announcement to its last byte.

use super::borrower::Borrower;
use super::mover::Mover;
use super::offerer::{self, Offerer};
use super::packet::{Delivery, Opening, Packet, Reply, TransferId};
use super::side::LocalSide;
use super::stream::{Receiver, Sender};
use super::wire::{Path, Wire};
use super::{Envelope, Fold, Options, Payload, Receipt, Tag, finished};
use crate::counters::Tally;
use crate::datatype::signature::{Signature, begins, compatible};
use crate::error::{Error, Result};
use crate::sge::Policy;
use crate::transport::{Read, Sent};

pub(super) enum Phase {
    /// A send whose first packet has yet to go.
    Announcing,
    /// A send that waits to hear who is to offer.
    Announced,
    /// A receive that waits for a message.
    Posted,
    /// A receive that has yet to say who is to offer. The sender could offer pieces of this length.
    Matched {
        piece: usize,
    },
    Sending(Box<Sender>),
    Receiving(Receiver),
    Borrowing(Box<Borrower>),
    Offering(Box<Offerer>),
    Moving(Box<Mover>),
    /// Everything is with the link, which still needs polling to send it.
    Draining,
    /// A receive that has come whole, and that a GPU has yet to store.
    Delivering,
    Done,
}

/// The states of finished transfers, kept for their allocations.
#[derive(Default)]
#[allow(clippy::vec_box, reason = "the boxes are among the allocations")]
pub(super) struct Spares {
    senders: Vec<Box<Sender>>,
    offerers: Vec<Box<Offerer>>,
    movers: Vec<Box<Mover>>,
}

/// The most of each kind that are kept.
const SPARES: usize = 64;

impl Spares {
    fn offerer(&mut self, paths: usize, len: usize) -> Box<Offerer> {
        let mut offerer = self.offerers.pop().unwrap_or_default();
        offerer.reset(paths, len);
        offerer
    }

    pub fn mover(&mut self, paths: usize) -> Box<Mover> {
        let mut mover = self.movers.pop().unwrap_or_default();
        mover.reset(paths);
        mover
    }

    /// Takes a state that has finished or wound down.
    fn keep(&mut self, phase: Phase) {
        match phase {
            Phase::Sending(sender) if self.senders.len() < SPARES => self.senders.push(sender),
            Phase::Offering(offerer) if self.offerers.len() < SPARES => self.offerers.push(offerer),
            Phase::Moving(mut mover) if self.movers.len() < SPARES => {
                mover.exposed = None;
                self.movers.push(mover);
            }
            _ => {}
        }
    }
}

pub(super) struct Transfer {
    pub envelope: Envelope,
    pub side: LocalSide,
    pub phase: Phase,
    /// Whether it is among those that take turns.
    pub is_waiting: bool,
    /// Whether it got anywhere in its last turn.
    pub has_moved: bool,
    /// Whether it is a receive whose request has been freed.
    pub is_orphan: bool,
    pub options: Options,
    /// Its place in the list that was last [waited for](finished), if that was long.
    pub place: u32,
}

impl Envelope {
    /// The first packet of a send of `len` bytes.
    #[inline]
    pub(super) fn opening(&self, len: usize, sender: TransferId, delivery: Delivery) -> Opening {
        let (Tag::Is(tag) | Tag::Exact(tag) | Tag::Next(tag)) = self.tag else { unreachable!("a send has a tag") };
        Opening { context: self.context, tag, len, signature: self.signature, sender, delivery }
    }

    /// Whether a matched message suits a receive with `room` bytes.
    #[inline]
    fn admits(&self, opening: &Opening, room: usize, may_truncate: bool) -> bool {
        match self.tag {
            Tag::Next(digest) if digest != opening.tag => false,
            _ if opening.len == room => compatible(opening.signature, self.signature),
            Tag::Any | Tag::Is(_) => (opening.len < room || may_truncate) && begins(opening.signature, self.signature),
            _ => false,
        }
    }

    /// The error for a message that it does not admit.
    #[cold]
    fn mismatch(&self, peer: usize, opening: Opening, room: usize) -> Box<Error> {
        let (sent, wanted) =
            (Signature::describe(opening.signature, opening.len), Signature::describe(self.signature, room));
        Box::new(Error::Mismatch(match self.tag {
            Tag::Next(digest) if digest != opening.tag => format!("rank {peer} of the job is in another call"),
            _ => format!("rank {peer} of the job sent {sent} where its receiver takes {wanted}"),
        }))
    }
}

impl Transfer {
    #[inline]
    pub fn new(
        options: Options,
        envelope: Envelope,
        sending: bool,
        payload: Payload<'static>,
        fold: Option<Box<Fold<'static>>>,
        own: TransferId,
    ) -> Self {
        let receipt = Receipt { peer: envelope.peer.unwrap_or(usize::MAX), tag: 0, len: payload.region.len() };
        let side = LocalSide { sending, payload, fold, receipt, own, remote: 0, error: None };
        Self {
            envelope,
            side,
            phase: if sending { Phase::Announcing } else { Phase::Posted },
            is_waiting: false,
            has_moved: false,
            is_orphan: false,
            options,
            place: finished::NOWHERE,
        }
    }

    /// Gives a receive the first packet of its message.
    #[inline(always)]
    pub fn begin(&mut self, peer: usize, opening: &Opening, payload: &[u8], tally: &Tally) {
        let (room, side) = (self.side.payload.region.len(), &mut self.side);
        (side.receipt, side.remote) = (Receipt { peer, tag: opening.tag, len: opening.len }, opening.sender);
        // The phase was `Posted`, which holds nothing that has to be dropped.
        std::mem::forget(std::mem::replace(&mut self.phase, Phase::Done));
        if !self.envelope.admits(opening, room, self.options.may_truncate) {
            side.error = Some(self.envelope.mismatch(peer, *opening, room));
        } else if opening.delivery != Delivery::Eager || payload.len() < opening.len || side.is_mirrored() {
            self.await_rest(opening.delivery, payload, tally);
        } else if let Err(error) = side.store_packed(0, payload, tally) {
            side.error = Some(error.into());
        }
    }

    /// Makes a receive ready for a message that is not whole in its first packet, or is for a GPU.
    fn await_rest(&mut self, delivery: Delivery, payload: &[u8], tally: &Tally) {
        let side = &mut self.side;
        side.take_slot();
        self.phase = match delivery {
            Delivery::Eager => Phase::Receiving(Receiver::new(false)),
            Delivery::Stream => {
                Borrower::new(side, payload).map_or(Phase::Receiving(Receiver::new(true)), Phase::Borrowing)
            }
            Delivery::Remote => Phase::Matched { piece: bytemuck::pod_read_unaligned(payload) },
        };
        if delivery == Delivery::Eager {
            self.take(0, payload, tally);
        }
    }

    /// Gives a receive the bytes of its stream from `at` on.
    pub fn take(&mut self, at: usize, payload: &[u8], tally: &Tally) {
        let outcome = match (&mut self.phase, &self.side.error) {
            (Phase::Receiving(receiver), None) => receiver.take(&self.side, at, payload, tally),
            (Phase::Borrowing(borrower), None) => borrower.take(&self.side, at, payload, tally),
            _ => return,
        };
        self.side.error = outcome.err().map(Box::new);
    }

    /// Lets the link store the bytes of a receive from `at` on, and returns how many it did.
    pub fn read(&mut self, at: usize, policy: &Policy, read: Read, tally: &Tally) -> usize {
        match (&mut self.phase, &self.side.error) {
            (Phase::Receiving(receiver), None) => receiver.read(&self.side, at, policy, read, tally),
            _ => 0,
        }
    }

    /// Whether it is a send that has posted all its bytes, and so needs only their acknowledgement and no more of its peer.
    pub fn awaits_only_device(&self) -> bool {
        matches!(&self.phase, Phase::Moving(mover) if mover.has_written_all(&self.side))
    }

    /// Whether it may get further with no word from its peer.
    pub fn needs_turns(&self) -> bool {
        match &self.phase {
            Phase::Done | Phase::Posted | Phase::Announced => false,
            Phase::Sending(sender) => sender.needs_turns(&self.side),
            Phase::Borrowing(borrower) => borrower.is_finished(&self.side) || !borrower.is_waiting_for_stream(),
            Phase::Receiving(receiver) => receiver.owes_answer,
            _ => true,
        }
    }

    /// Takes a reply `from` the peer's transfer. It came on `path` of so many `paths`.
    /// Returns `false` for an offer that it will not act on.
    pub fn hear(
        &mut self,
        (path, paths): (usize, usize),
        from: TransferId,
        reply: Reply,
        payload: &[u8],
        spares: &mut Spares,
    ) -> bool {
        let side = &mut self.side;
        if matches!(self.phase, Phase::Announced) && side.error.is_none() {
            side.remote = from;
            self.phase = match reply {
                Reply::Pull => Phase::Offering(spares.offerer(paths, side.receipt.len)),
                _ => Phase::Moving(spares.mover(paths)),
            };
        }
        match (&mut self.phase, reply) {
            (Phase::Sending(sender), Reply::Clear { keeps_loan }) => {
                side.remote = from;
                sender.clear(keeps_loan)
            }
            (Phase::Sending(sender), Reply::Done { .. }) => sender.note_read(side),
            (Phase::Moving(mover), Reply::Offer { at, key, are_apart }) => {
                mover.take_offer(path, (at, key, are_apart), payload)
            }
            (Phase::Offering(offerer), Reply::Done { offers }) => offerer.dealt_with(path, offers),
            (Phase::Offering(offerer), Reply::Refuse) => offerer.release(path),
            (Phase::Offering(offerer), Reply::Written { at, is_marked }) if side.error.is_none() => {
                offerer.take_write(path, side, at, is_marked, payload)
            }
            (_, Reply::Offer { .. }) => return false,
            _ => {}
        }
        true
    }

    /// Makes it wind down, unless it has finished.
    pub fn break_off(&mut self, error: &Error) {
        if !matches!(self.phase, Phase::Done) {
            self.side.error.get_or_insert_with(|| error.clone().into());
        }
    }

    /// Goes as far as it can without waiting, and returns whether it got anywhere.
    pub fn advance(&mut self, wire: &mut Wire, spares: &mut Spares, replies: &mut Vec<(Path, Packet)>) -> bool {
        if matches!(self.phase, Phase::Done) {
            return false;
        }
        let mut moved = false;
        while self.side.error.is_none() {
            match self.step(wire, spares) {
                Ok(Step::Blocked) => return moved || self.side.awaits_gpu(matches!(self.phase, Phase::Delivering)),
                Ok(Step::Yield) => return true,
                Ok(Step::Again) => moved = true,
                Err(error) => self.side.error = Some(error.into()),
            }
        }
        let quiet = match &mut self.phase {
            Phase::Sending(sender) => {
                sender.hand_over(&self.side, wire);
                sender.take_back(&self.side, wire, true)
            }
            Phase::Offering(offerer) => offerer.wind_down(&self.side, wire),
            Phase::Moving(mover) => {
                let quiet = mover.wind_down(&self.side, wire);
                let refusal = |path| ((self.side.receipt.peer, path), self.side.reply(Reply::Refuse));
                replies.extend(mover.paths_with_offers().filter(|_| quiet).map(refusal));
                quiet
            }
            _ => true,
        };
        if quiet {
            spares.keep(std::mem::replace(&mut self.phase, Phase::Done));
        }
        quiet
    }

    fn step(&mut self, wire: &mut Wire, spares: &mut Spares) -> Result<Step> {
        let side = &self.side;
        let (peer, len, region) = (side.receipt.peer, side.receipt.len, &side.payload.region);
        let is_loading = side.is_mirrored() && side.tend_mirror()?;
        let options @ Options { is_piece, .. } =
            Options { may_lend: self.options.may_lend && !is_loading, ..self.options };
        let is_spread = is_piece && wire.steers(peer) && !wire.abilities(peer).moves_memory;
        let next = match &mut self.phase {
            Phase::Announcing if is_loading && (side.ready() == 0 || len <= wire.policy.eager_limit) => None,
            Phase::Announcing if is_piece && wire.expects_credits(peer, len) => None,
            Phase::Announcing if options.is_buffered && !options.is_synchronous && wire.is_overdrawn(peer, len) => None,
            Phase::Announcing if !is_spread && wire.is_short(peer, self.envelope.context, len, options) => {
                (wire.send_short(peer, &self.envelope, region)? != Sent::Not).then_some(Phase::Draining)
            }
            Phase::Announcing
                if wire.abilities(peer).moves_memory
                    && len > 0
                    && !wire.is_eager(peer, self.envelope.context, len, options) =>
            {
                let piece = offerer::piece(side, wire);
                let opening = Packet::Opening(self.envelope.opening(len, side.own, Delivery::Remote));
                let lead = wire.lead(peer);
                wire.send(lead, opening, 8, &mut |room| room.copy_from_slice(&piece.to_ne_bytes()))?
                    .then_some(Phase::Announced)
            }
            Phase::Announcing => {
                let mut sender = spares.senders.pop().unwrap_or_default();
                if sender.start(side, wire, self.envelope.opening(len, side.own, Delivery::Stream), options)? {
                    Some(Phase::Sending(sender))
                } else {
                    spares.senders.push(sender);
                    None
                }
            }
            &mut Phase::Matched { piece } => match (offerer::should_pull(side, piece, wire), wire.paths(peer)) {
                (true, paths) => {
                    let lead = wire.lead(peer);
                    wire.send_empty(lead, side.reply(Reply::Pull))?.then(|| Phase::Moving(spares.mover(paths)))
                }
                (false, paths) => Some(Phase::Offering(spares.offerer(paths, len))),
            },
            Phase::Sending(sender) if sender.is_finished(side) => match sender.take_back(side, wire, false) {
                true => Some(Phase::Draining),
                false => return Ok(Step::yield_if(wire.is_quiet)),
            },
            Phase::Sending(sender) => {
                let moved = sender.advance(side, wire)?;
                return Ok(if sender.is_finished(side) { Step::Again } else { Step::yield_if(moved) });
            }
            Phase::Receiving(receiver) if receiver.owes_answer => {
                let lead = wire.lead(peer);
                receiver.owes_answer = !wire.send_empty(lead, side.reply(Reply::Clear { keeps_loan: false }))?;
                return Ok(Step::again_if(!receiver.owes_answer));
            }
            // The last byte of a stream shows that the answer has gone.
            Phase::Receiving(receiver) => {
                receiver.is_finished(side).then_some(if len > 0 { Phase::Done } else { Phase::Draining })
            }
            Phase::Borrowing(borrower) if borrower.is_finished(side) => {
                wire.send_empty((peer, 0), side.reply(Reply::Done { offers: 0 }))?.then_some(Phase::Done)
            }
            Phase::Borrowing(borrower) => {
                let moved = borrower.advance(side, wire)?;
                return Ok(if borrower.is_finished(side) { Step::Again } else { Step::yield_if(moved) });
            }
            Phase::Offering(offerer) if offerer.is_finished(side) => Some(Phase::Done),
            Phase::Offering(offerer) => return offerer.advance(side, wire).map(Step::again_if),
            Phase::Moving(mover) if mover.is_finished(side) => {
                self.side.receipt.len *= usize::from(!mover.is_interrupted);
                Some(Phase::Done)
            }
            Phase::Moving(mover) => return mover.advance(side, wire).map(Step::again_if),
            Phase::Draining => wire.is_handed_over(peer).then_some(Phase::Done),
            Phase::Delivering => side.deliver()?.then_some(Phase::Done),
            Phase::Announced | Phase::Posted | Phase::Done => None,
        };
        let must_deliver = self.side.is_mirrored() && !self.side.sending && !matches!(self.phase, Phase::Delivering);
        let next = next.map(|next| if must_deliver && matches!(next, Phase::Done) { Phase::Delivering } else { next });
        Ok(Step::again_if(next.map(|phase| spares.keep(std::mem::replace(&mut self.phase, phase))).is_some()))
    }
}

enum Step {
    Blocked,
    /// It got somewhere, and others should have a turn.
    Yield,
    Again,
}

impl Step {
    fn again_if(moved: bool) -> Self {
        if moved { Self::Again } else { Self::Blocked }
    }

    fn yield_if(moved: bool) -> Self {
        if moved { Self::Yield } else { Self::Blocked }
    }
}
