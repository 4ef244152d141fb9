//! Starting and ending transfers, and the turn that moves them on.

use std::sync::Arc;

use crossbeam::queue::SegQueue;

use super::arrivals::Received;
use super::credits::{Account, WaitCount};
use super::failover::{Supervisor, Timing, Watchdog};
use super::matching::Unexpected;
use super::packet::{Delivery, Packet};
use super::peer::Taker;
use super::table::{Table, Ticket, find};
use super::transfer::{Phase, Transfer};
use super::wire::Wire;
use super::{ActiveMessages, Envelope, Fold, Keys, Options, Payload, Receipt, Remote, Tag, finished, index};
use crate::datatype::Region;
use crate::error::{Error, Result};
use crate::transport::control::{Event, Subject};
use crate::transport::{Fill, Sent, Watch};

pub(crate) struct Endpoint {
    /// First, so that the queue pairs are gone before any transfer lets go of its memory.
    pub(super) wire: Wire,
    pub(super) table: Table,
    pub(super) watchdog: Watchdog,
    /// What the control thread has received for the links, and for failover.
    inbox: Arc<SegQueue<Event>>,
    /// Whether the last turn was one of the program's threads', and not the progress thread's.
    pub has_had_turn: bool,
}

impl Endpoint {
    pub fn new(
        rank: usize,
        wire: Wire,
        inbox: Arc<SegQueue<Event>>,
        supervisor: Arc<dyn Supervisor>,
        timing: Timing,
    ) -> Self {
        Self {
            wire,
            table: Table::default(),
            watchdog: Watchdog::new(rank, supervisor, timing),
            inbox,
            has_had_turn: false,
        }
    }

    /// Starts a send. There is no ticket if it has finished on the spot.
    ///
    /// What has to be dropped is made last, by a closure, here and for a receive. Otherwise it would be built in memory
    /// and copied.
    #[inline(always)]
    pub fn send(
        &mut self,
        peer: usize,
        (envelope, options): (Envelope, Options),
        region: &Region<'static>,
        keys: impl FnOnce() -> Keys,
    ) -> Option<Ticket> {
        let may_go = !(options.is_piece | region.is_on_gpu()) && self.table.turns.is_clear(peer);
        let sent = match may_go && self.wire.is_short(peer, envelope.context, region.len(), options) {
            // After an error a transfer is made, which tries again and so gets the error itself.
            true => self.wire.send_short(peer, &envelope, region).unwrap_or(Sent::Not),
            false => Sent::Not,
        };
        let payload = || Payload { region: region.clone(), keys: keys() };
        (sent != Sent::Gone).then(|| self.start_send(envelope, options, payload(), sent == Sent::WithLink))
    }

    /// Whether a piece of a stream has to be sent as one. A short piece that has its credits can go as any message does.
    pub fn is_piece(&mut self, peer: usize, len: usize) -> bool {
        let (link, state) = (self.wire.abilities(peer), self.wire.peers.of(peer));
        let is_short = len < state.short && (link.moves_memory || state.gauges.is_empty());
        let may_go = is_short && state.credits.afford(Account::Collectives, len);
        state.starved.take_if(|_| may_go);
        !may_go
    }

    #[inline(never)]
    fn start_send(
        &mut self,
        envelope: Envelope,
        options: Options,
        payload: Payload<'static>,
        is_with_link: bool,
    ) -> Ticket {
        let Self { wire, table, .. } = self;
        let ticket = table.insert(options, envelope, true, || payload, None);
        table.transfers[index(ticket.id())].side.take_slot();
        if is_with_link {
            table.transfers[index(ticket.id())].phase = Phase::Draining;
        }
        table.activate(ticket.id(), wire);
        ticket
    }

    /// Starts a receive. Unless the caller `stays` to wait for it, a loan that has come already is read at once.
    #[inline(always)]
    pub fn receive(
        &mut self,
        (envelope, options): (Envelope, Options),
        payload: impl FnOnce() -> Payload<'static>,
        fold: Option<Fold<'static>>,
        stays: bool,
    ) -> Ticket {
        let ticket = self.table.insert(options, envelope, false, payload, fold);
        if let Some(early) = self.table.matcher.post(&envelope, index(ticket.id())) {
            self.take_early(index(ticket.id()), early, stays);
        } else if let (Account::Collectives, Some(peer)) = (Account::of(envelope.context), envelope.peer) {
            self.wire.peers.note_awaited(peer);
        }
        ticket
    }

    #[inline(never)]
    fn take_early(&mut self, index: usize, Unexpected { peer, opening, payload, rest }: Unexpected, stays: bool) {
        let Self { wire, table, .. } = self;
        table.begin(index, &opening, Received { peer, payload: &payload, rest }, &mut wire.peers, &wire.tally);
        table.matcher.recycle(payload);
        wire.peers.note_taken(peer, &opening);
        if let Phase::Borrowing(borrower) = &mut table.transfers[index].phase {
            borrower.is_reading = !stays;
        }
        if opening.delivery != Delivery::Eager {
            table.advance_all(wire);
        }
    }

    /// The first message that is waiting for such a receive, and its fingerprint.
    pub fn probe(&self, wanted: &Envelope) -> Option<(Receipt, u64)> {
        let Unexpected { peer, opening, .. } = self.table.matcher.peek(wanted)?;
        Some((Receipt { peer: *peer, tag: opening.tag, len: opening.len }, opening.signature))
    }

    /// Gives that message another context and tag, so that only a receive with those takes it.
    pub fn readdress(&mut self, wanted: &Envelope, context: u64, tag: u64) {
        self.table.matcher.readdress(wanted, context, tag);
    }

    /// Sets the tag in the receipt of a receive that has been matched.
    pub fn restore_tag(&mut self, ticket: Ticket, tag: u64) {
        self.table.transfers[index(ticket.id())].side.receipt.tag = tag;
    }

    /// Starts to write or read a peer's memory by its first path, with no part for the peer to play. If that path is
    /// lost, the receipt has no bytes, though some may have been moved.
    pub fn access(&mut self, peer: usize, writes: bool, payload: Payload<'static>, remote: Remote) -> Ticket {
        let Self { wire, table, .. } = self;
        let envelope = Envelope { peer: Some(peer), context: 0, tag: Tag::Any, signature: 0 };
        let (ticket, mut mover) =
            (table.insert(Options::default(), envelope, writes, || payload, None), table.spares.mover(1));
        mover.exposed = Some(remote);
        table.transfers[index(ticket.id())].phase = Phase::Moving(mover);
        table.activate(ticket.id(), wire);
        ticket
    }

    /// Whether a peer's memory can be read as well as written.
    pub fn can_read(&mut self, peer: usize) -> bool {
        self.wire.link((peer, 0)).remote().is_some_and(|link| link.can_read())
    }

    /// The longest active message to a peer.
    pub fn capacity(&mut self, peer: usize) -> usize {
        self.wire.abilities(peer).whole
    }

    /// Sends an active message, or returns `false` if there is no room yet. The sender has to bound what is on its way.
    pub fn post(&mut self, peer: usize, context: u64, len: usize, fill: Fill) -> Result<bool> {
        let path = (peer, self.wire.peers.of(peer).active_path);
        self.wire.send(path, Packet::Active { context }, len, fill)
    }

    /// The active messages that have come.
    #[inline]
    pub fn active_messages(&mut self) -> &mut ActiveMessages {
        &mut self.table.active
    }

    /// Shows `watch` each descriptor on which the network's next event may come. Returns whether that covers all.
    pub fn arm(&mut self, watch: Watch) -> bool {
        // Nothing tells when a path has run low enough for its next piece.
        let may_steer = self.wire.peers.routes.steers() && !self.table.turns.is_idle();
        self.wire.links.iter().fold(!may_steer, |all, link| all & link.arm(watch))
    }

    /// A flag that is set whenever a transfer fails.
    pub fn faults(&self) -> Arc<std::sync::atomic::AtomicBool> {
        self.table.faults.clone()
    }

    /// The tag and the signature of the last message that did not suit its receive.
    pub fn misfit(&self) -> (u64, u64) {
        self.table.misfit
    }

    /// Takes the outcome of a finished transfer, after which nothing touches its memory. Until
    /// then it gives the rank that the transfer waits for, if that is known, and the transfer notes its `place` in a list.
    #[inline]
    pub fn take(&mut self, ticket: Ticket, place: impl FnOnce() -> u32) -> Result<Result<Receipt>, Option<usize>> {
        let transfer = &mut self.table.transfers[index(ticket.id())];
        if !matches!(transfer.phase, Phase::Done) {
            transfer.place = place();
            let awaited = if transfer.awaits_only_device() { self.watchdog.rank } else { transfer.side.receipt.peer };
            return Err(Some(awaited).filter(|&peer| peer != usize::MAX));
        }
        let outcome = transfer.side.error.take().map_or(Ok(transfer.side.receipt), |error| Err(*error));
        self.table.remove(ticket.id());
        Ok(outcome)
    }

    /// Whether a transfer is a send, and its peer and its tag if those are known.
    pub fn describe(&self, ticket: Ticket) -> (bool, Option<usize>, Option<u32>) {
        let Transfer { side, envelope, .. } = &self.table.transfers[index(ticket.id())];
        let tag = if let Tag::Is(tag) = envelope.tag { Some(tag as u32) } else { None };
        (side.sending, Some(side.receipt.peer).filter(|&peer| peer != usize::MAX), tag)
    }

    /// The peer of a transfer in one of these contexts that has yet to finish, unless that takes any source.
    pub fn unfinished_in(&self, contexts: [u64; 2]) -> Option<Option<usize>> {
        let transfer = self.table.unfinished().find(|it| contexts.contains(&it.envelope.context))?;
        Some(Some(transfer.side.receipt.peer).filter(|&peer| peer != usize::MAX))
    }

    /// Whether only another rank can move a transfer on: none needs a turn, and all that was sent has arrived.
    pub fn is_at_rest(&mut self) -> bool {
        self.table.turns.is_idle() && self.undelivered(&|_| false) == 0
    }

    /// Marks a receive as one whose request has been freed, and returns whether it has been matched.
    pub fn orphan(&mut self, ticket: Ticket) -> bool {
        let transfer = &mut self.table.transfers[index(ticket.id())];
        transfer.is_orphan = true;
        !matches!(transfer.phase, Phase::Posted)
    }

    /// Whether such a receive has been matched since this was last asked.
    pub fn has_matched_orphan(&mut self) -> bool {
        std::mem::take(&mut self.table.has_matched_orphan)
    }

    /// From now on the messages are those of an MPI program, whose waits are counted here.
    pub fn follow(&mut self, waits: &'static WaitCount) {
        self.wire.peers.backlog.waits = Some(waits);
    }

    #[inline]
    pub fn has_succeeded(&self, ticket: Ticket) -> bool {
        let transfer = &self.table.transfers[index(ticket.id())];
        matches!(transfer.phase, Phase::Done) && transfer.side.error.is_none()
    }

    /// Takes the receipt of a transfer that [has succeeded](Self::has_succeeded).
    #[inline]
    pub fn take_receipt(&mut self, ticket: Ticket) -> Receipt {
        let receipt = self.table.transfers[index(ticket.id())].side.receipt;
        self.table.remove(ticket.id());
        receipt
    }

    /// Ends a receive with [`Receipt::CANCELLED`], if it is still there and has not been matched.
    pub fn cancel(&mut self, ticket: Ticket) {
        if find(&mut self.table.transfers, ticket.id()).is_some() && self.table.withdraw(ticket.id()) {
            let transfer = &mut self.table.transfers[index(ticket.id())];
            (transfer.phase, transfer.side.receipt) = (Phase::Done, Receipt::CANCELLED);
            finished::note(transfer.place);
        }
    }

    /// Makes a transfer wind down. It is finished once neither this device nor the peer's can touch its memory.
    pub fn abandon(&mut self, ticket: Ticket) {
        let transfer = &mut self.table.transfers[index(ticket.id())];
        transfer.side.error.get_or_insert_with(|| Error::Failed("a call was abandoned".into()).into());
        self.table.stop(ticket.id());
    }

    /// Gives everything a turn, and returns whether anything happened. An error is one of the
    /// device or of this process, and not of one transfer.
    #[inline]
    pub fn progress(&mut self) -> Result<bool> {
        let connected = !self.inbox.is_empty() && self.open_inbox()?;
        let arrived = self.poll();
        self.wire.peers.countdown -= 1;
        let mended = self.wire.peers.countdown == 0 && self.attend_to_faults()?;
        let Self { wire, table, .. } = self;
        let moved = !(table.turns.is_idle() && table.replies.is_empty()) && {
            wire.is_quiet = matches!(arrived, Ok(false));
            table.advance_all(wire)
        };
        Ok(arrived? | connected | mended | moved)
    }

    #[inline]
    pub(super) fn poll(&mut self) -> Result<bool> {
        let (Wire { links, peers, policy, tally, .. }, table) = (&mut self.wire, &mut self.table);
        let (mut on_last, mut on_others) = (false, false);
        for (index, link) in links.iter_mut().enumerate() {
            on_others |= on_last;
            on_last = link.poll(&mut |arrival| table.arrive(index, arrival, policy, peers, tally))?;
        }
        on_last |= !peers.backlog.held_up.is_empty() && peers.take_in_more();
        // On the network a packet takes time, so credits wait for one that goes anyway, or for an idle turn.
        if !on_others && !peers.due.is_empty() {
            self.wire.return_credits();
        }
        Ok(on_last | on_others)
    }

    /// A link never damages a packet, so such a packet shows a fault that no failover would mend.
    #[cold]
    fn attend_to_faults(&mut self) -> Result<bool> {
        let mended = self.mind_paths();
        match self.wire.peers.damaged.take() {
            Some(rank) => Err(Error::Failed(format!(
                "rank {rank} of the job has sent a packet that cannot be read; give all ranks the same build of zcoll"
            ))),
            None => Ok(mended),
        }
    }

    #[cold]
    fn open_inbox(&mut self) -> Result<bool> {
        while let Some(event) = self.inbox.pop() {
            match &event {
                Event::Notice { from, notice, .. } if notice.subject() == Some(Subject::Failover) => {
                    self.hear_word(*from, notice)
                }
                _ => {
                    let Some((peer, path, attempt)) = event.path() else { continue };
                    if self.admits(peer, path, attempt) {
                        self.wire.link((peer, path)).hear(event)?;
                    }
                }
            }
        }
        Ok(true)
    }

    /// The packets that have come from a peer.
    pub fn packets_from(&self, peer: usize) -> u64 {
        self.wire.peers.get(peer).map_or(0, |peer| peer.packets_in)
    }

    /// Drops the messages that were never received in contexts which have closed.
    pub fn purge(&mut self, is_open: impl Fn(u64) -> bool) {
        let Self { wire, table, .. } = self;
        for Unexpected { peer, opening, payload, rest } in table.matcher.take_closed(is_open) {
            wire.peers.note_taken(peer, &opening);
            if opening.delivery == Delivery::Eager {
                let first = Received { peer, payload: &payload, rest };
                table.redirect(opening, first, Taker::Nobody, &mut wire.peers, &wire.tally);
            }
        }
    }

    /// A measure of what would be lost if this process exited now, but for peers that are `gone`.
    pub fn undelivered(&mut self, gone: &dyn Fn(usize) -> bool) -> usize {
        let peers = &self.wire.peers;
        let kept = peers.known().iter().filter(|&&rank| !gone(rank)).filter_map(|&rank| peers.get(rank));
        let kept: usize = kept.map(|peer| peer.failover.undelivered()).sum();
        let is_open = |rank| peers.get(rank).is_none_or(|peer| peer.usable != 0);
        let sent: usize = self.wire.links.iter_mut().map(|link| link.undelivered(&|it| gone(it) || !is_open(it))).sum();
        kept + sent + peers.incidents.len()
    }

    #[cfg(test)]
    pub fn unexpected_bytes(&self) -> usize {
        self.table.matcher.unexpected_bytes()
    }
}
