//! Starting and ending transfers, and the turn that moves them on.

use std::sync::Arc;

use crossbeam::queue::SegQueue;

use super::matching::Unexpected;
use super::packet::*;
use super::table::{Handle, Start, Table};
use super::transfer::Phase;
use super::wire::{Route, Sent, Wire};
use super::{DeviceKeys, Envelope, Fold, Payload, Receipt, Remote, Service, Tag, index};
use crate::datatype::Region;
use crate::error::{Error, Result};
use crate::transport::control::{Event, Subject};
use crate::transport::{Arrival, Fill, Header, Watch, unreachable};

pub(crate) struct Endpoint {
    /// First, so that the queue pairs are gone before any transfer lets go of its memory.
    wire: Wire,
    table: Table,
    /// What the control thread has received for the links.
    inbox: Arc<SegQueue<Event>>,
    /// Set by every turn. The progress thread clears it after its own, to learn of the program's.
    pub has_had_turn: bool,
}

impl Endpoint {
    pub fn new(wire: Wire, inbox: Arc<SegQueue<Event>>) -> Self {
        Self { wire, table: Table::default(), inbox, has_had_turn: false }
    }

    /// Starts a send. There is no handle if it finished on the spot.
    #[inline(always)]
    pub fn send(&mut self, peer: usize, envelope: Envelope, region: &Region, keys: DeviceKeys) -> Option<Handle> {
        let header = envelope.header(EAGER, region.len());
        let sent = if self.table.turns.is_clear(peer) { self.wire.send_eagerly(peer, header, region) } else { None };
        // An error comes again, to the transfer.
        match sent.and_then(Result::ok) {
            Some(Sent::Gone) => None,
            sent => {
                Some(self.start_send(envelope, Payload { region: region.clone(), keys }, sent == Some(Sent::WithLink)))
            }
        }
    }

    fn start_send(&mut self, envelope: Envelope, payload: Payload, is_with_link: bool) -> Handle {
        let Self { wire, table, .. } = self;
        let handle = table.insert(envelope, true, payload, None);
        if is_with_link {
            table.transfers[index(handle.0)].phase = Phase::Draining;
        }
        table.activate(handle.0, wire);
        handle
    }

    #[inline]
    pub fn receive(&mut self, envelope: Envelope, payload: Payload, fold: Option<Fold>) -> Handle {
        let Self { wire, table, .. } = self;
        let handle = table.insert(envelope, false, payload, fold);
        if let Some(Unexpected { peer, header, payload, rest }) = table.matcher.post(&envelope, index(handle.0)) {
            let start = Start { peer, header: &header, payload: &payload, rest };
            table.begin(index(handle.0), start, &mut wire.accounts, &wire.tally);
            table.matcher.recycle(payload);
            if header.kind != EAGER {
                table.advance_all(wire);
            }
        }
        handle
    }

    /// The first message that is waiting for such a receive, and its fingerprint.
    pub fn probe(&self, wanted: &Envelope) -> Option<(Receipt, u64)> {
        let Unexpected { peer, header, .. } = self.table.matcher.peek(wanted)?;
        Some((Receipt { peer: *peer, tag: header.tag, len: header.len as usize }, header.signature))
    }

    /// Starts to write or read a peer's memory, on verbs, with no part for the peer to play.
    pub fn access(&mut self, peer: usize, writes: bool, payload: Payload, remote: Remote) -> Handle {
        let Self { wire, table, .. } = self;
        let envelope = Envelope { peer: Some(peer), context: 0, tag: Tag::Any, signature: 0 };
        let (handle, mut mover) = (table.insert(envelope, writes, payload, None), table.spares.mover());
        mover.exposed = Some(remote);
        table.transfers[index(handle.0)].phase = Phase::Moving(mover);
        table.activate(handle.0, wire);
        handle
    }

    /// On verbs, whether the device that reaches a peer can scatter a read.
    pub fn can_read(&mut self, peer: usize) -> bool {
        self.wire.verbs(peer).can_read()
    }

    /// The longest payload of a packet to a peer.
    pub fn capacity(&mut self, peer: usize) -> usize {
        self.wire.link(peer).capacity()
    }

    pub fn attach(&mut self, context: u64, service: Box<dyn Service>) {
        self.table.services.push((context, service));
    }

    pub fn detach(&mut self, context: u64) {
        self.table.services.retain(|service| service.0 != context);
    }

    /// Tells the services that the process is leaving the job.
    pub fn leave(&mut self) {
        self.table.services.iter_mut().for_each(|service| service.1.leave());
    }

    /// Sends a packet to a peer's service, or returns `false` if there is no room yet.
    pub fn post(&mut self, peer: usize, context: u64, len: usize, fill: Fill) -> Result<bool> {
        self.wire.send(peer, Header { kind: SERVICE, target: context, ..Header::default() }, len, fill)
    }

    /// Whether this thread may give no turn, since one could apply a user's op.
    pub fn is_left_to_callers(&self) -> bool {
        self.table.is_left_to_callers()
    }

    /// Shows `watch` each descriptor on which the network's next event may come. Returns whether that covers all.
    pub fn arm(&mut self, watch: Watch) -> bool {
        match &mut self.wire.route {
            Route::Nowhere => true,
            Route::Verbs(verbs) => verbs.all().fold(true, |all, link| all & link.arm(watch)),
            Route::Tcp(tcp) => tcp.arm(watch),
        }
    }

    /// A flag that is set whenever a transfer fails.
    pub fn faults(&self) -> Arc<std::sync::atomic::AtomicBool> {
        self.table.faults.clone()
    }

    pub fn misfit(&self) -> (u64, u64) {
        self.table.misfit
    }

    /// Takes the outcome of a finished transfer, after which nothing touches its memory. Until
    /// then it gives the peer that the transfer waits for, if that is known.
    #[inline]
    pub fn take(&mut self, handle: Handle) -> Result<Result<Receipt>, Option<usize>> {
        let transfer = &mut self.table.transfers[index(handle.0)];
        if !matches!(transfer.phase, Phase::Done) {
            return Err(Some(transfer.side.receipt.peer).filter(|&peer| peer != usize::MAX));
        }
        let outcome = transfer.side.error.take().map_or(Ok(transfer.side.receipt), |error| Err(*error));
        self.table.remove(handle);
        Ok(outcome)
    }

    /// Takes back a receive that has not been matched, and returns whether it could.
    pub fn withdraw(&mut self, handle: Handle) -> bool {
        self.table.withdraw(handle.0).then(|| self.table.remove(handle)).is_some()
    }

    /// Makes a transfer wind down. It is finished once neither this device nor the peer's can touch its memory.
    pub fn abandon(&mut self, handle: Handle) {
        let transfer = &mut self.table.transfers[index(handle.0)];
        transfer.side.error.get_or_insert_with(|| Error::Failed("a call was abandoned".into()).into());
        self.table.stop(handle.0);
    }

    /// Ends the connection to a peer that does not answer, which finishes every transfer with it.
    pub fn sever(&mut self, peer: usize) {
        let error = unreachable(peer, "its connection was closed to stop a transfer of a failed call");
        if self.wire.is_over_verbs(peer) {
            self.wire.verbs(peer).sever(peer, error.clone());
        }
        self.table.break_off(peer, &error);
        self.table.advance_all(&mut self.wire);
    }

    /// Gives everything a turn, and returns whether anything happened. An error is one of the
    /// device or of this process, and not of one transfer. `broken` is told of each link that breaks.
    #[inline]
    pub fn progress(&mut self, broken: impl Fn(usize, &Error)) -> Result<bool> {
        if self.is_left_to_callers() {
            return Ok(false);
        }
        self.has_had_turn = true;
        let connected = !self.inbox.is_empty() && self.open_inbox()?;
        let Self { wire, table, .. } = self;
        let policy = wire.policy;
        let arrived = wire.poll(|arrival, accounts, tally| {
            if let Arrival::Broken { peer, error } = &arrival {
                broken(*peer, error);
            }
            table.arrive(arrival, &policy, accounts, tally);
        });
        let moved = !(table.turns.is_idle() && table.replies.is_empty()) && table.advance_all(wire);
        let served = !self.table.services.is_empty() && self.serve();
        Ok(arrived? | connected | moved | served)
    }

    fn serve(&mut self) -> bool {
        let (mut services, mut moved) = (std::mem::take(&mut self.table.services), false);
        services.retain_mut(|(context, service)| {
            service.advance(&mut |peer, bytes| {
                self.post(peer, *context, bytes.len(), &mut |room| room.copy_from_slice(bytes))
                    .inspect(|sent| moved |= sent)
            })
        });
        self.table.services = services;
        moved
    }

    #[cold]
    fn open_inbox(&mut self) -> Result<bool> {
        while let Some(event) = self.inbox.pop() {
            match (event, &mut self.wire.route) {
                (Event::Notice { from, notice, descriptor }, _) if notice.subject() == Some(Subject::Ring) => {
                    self.wire.shm.accept(from, &descriptor.ok_or_else(crate::transport::control::descriptor_lost)?)?;
                }
                (Event::Notice { from, notice, .. }, Route::Verbs(verbs))
                    if notice.subject() != Some(Subject::Trial) =>
                {
                    verbs.to(from).hear(from, &notice)?
                }
                (Event::Stream { from, socket }, Route::Tcp(tcp)) => tcp.accept(from, socket)?,
                _ => {}
            }
        }
        Ok(true)
    }

    /// The packets that have come from a peer.
    pub fn packets_from(&self, peer: usize) -> u64 {
        self.wire.packets_in(peer)
    }

    /// Drops the messages that were never received in contexts which have closed.
    pub fn purge(&mut self, is_open: impl Fn(u64) -> bool) {
        self.table.matcher.retain(|early| {
            let keep = is_open(early.header.target);
            if !keep {
                self.wire.accounts.release(early.peer, early.header.kind, early.payload.len() + early.rest);
            }
            keep
        });
    }

    /// Whether all that was sent would survive this process's exit, but for peers that are `gone`.
    pub fn is_delivered(&mut self, gone: &dyn Fn(usize) -> bool) -> bool {
        self.wire.is_delivered(gone)
    }

    #[cfg(test)]
    pub fn unexpected_bytes(&self) -> usize {
        self.table.matcher.unexpected_bytes()
    }
}
