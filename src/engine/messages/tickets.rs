//! The tickets of the transfers that one operation has in flight. No transfer outlives this guard, which is what lets
//! it take regions that are only borrowed. So a guard must be dropped, and never forgotten.
//!
//! Messages, the steps of collectives, offload providers and windows all start their transfers here and wait for them here.

use smallvec::SmallVec;

use super::tagged::Wanted;
use crate::datatype::{Detach, Region};
use crate::engine::health::waits::Waiting;
use crate::engine::progress::lock::EndpointGuard;
use crate::engine::progress::set::place_in_list;
use crate::engine::progress::tasks::Signal;
use crate::engine::progress::turns::PATIENCE;
use crate::engine::rank::group::Group;
use crate::engine::waiting::stall::Wait;
use crate::error::{Error, Result};
use crate::p2p::{Endpoint, Envelope, Fold, Keys, Options, Payload, Receipt, Remote, Tag, Ticket};
use crate::transport::shm::Stamp;

#[derive(Clone, Copy)]
struct InFlight {
    ticket: Ticket,
    /// The peer's rank in the job, unless the transfer is a receive from any.
    peer: Option<u32>,
    is_receive: bool,
    round: u32,
}

/// Room for the tickets, oldest first. An operation keeps it, so that it does not allocate when warm. Most operations
/// have one transfer, and there may be very many operations.
#[derive(Default)]
pub(crate) struct Pending(SmallVec<[InFlight; 1]>);

/// A transfer's error, and its peer if that is known.
type Fault = (Error, Option<usize>);

pub(crate) struct Tickets<'a> {
    group: &'a Group,
    pending: &'a mut SmallVec<[InFlight; 1]>,
    context: u64,
    /// The round of a collective to which new transfers belong.
    pub round: u32,
}

/// Starting transfers. Ranks are those of the communicator.
impl<'a> Tickets<'a> {
    #[inline]
    pub fn new(group: &'a Group, pending: &'a mut Pending, context: u64) -> Self {
        Self { group, pending: &mut pending.0, context, round: 0 }
    }

    /// Locks the endpoint for starting several transfers at once. Each taking of the lock waits for the stores before it.
    #[inline]
    pub fn endpoint(&self) -> EndpointGuard<'a> {
        self.group.engine.endpoint.lock()
    }

    #[inline]
    pub fn send(&mut self, to: usize, tag: Tag, signature: u64, region: &Region<'a>, keys: Keys) {
        self.send_on(&mut self.endpoint(), (to, tag, signature), Options::default(), region, keys);
    }

    /// Starts to send a piece of a stream.
    pub fn pass(&mut self, to: usize, tag: Tag, signature: u64, region: &Region<'a>, keys: Keys) {
        let mut endpoint = self.endpoint();
        let is_piece = endpoint.is_piece(self.group.job_rank(to), region.len());
        self.send_on(&mut endpoint, (to, tag, signature), Options { is_piece, ..Options::default() }, region, keys);
    }

    #[inline(always)]
    pub fn send_on(
        &mut self,
        endpoint: &mut Endpoint,
        (to, tag, signature): (usize, Tag, u64),
        options: Options,
        region: &Region<'a>,
        keys: Keys,
    ) {
        let peer = self.group.job_rank(to);
        let envelope = Envelope { peer: Some(peer), context: self.context, tag, signature };
        // SAFETY: the guard ends the transfer before the borrow ends.
        if let Some(ticket) = endpoint.send(peer, (envelope, options), unsafe { region.detach() }, || keys) {
            self.keep(ticket, Some(peer), false);
        }
    }

    #[inline]
    pub fn receive(&mut self, from: usize, tag: Tag, signature: u64, payload: Payload<'a>, fold: Option<Fold<'a>>) {
        self.receive_on(&mut self.endpoint(), (from, tag, signature), payload, fold);
    }

    #[inline(always)]
    pub fn receive_on(
        &mut self,
        endpoint: &mut Endpoint,
        (from, tag, signature): (usize, Tag, u64),
        payload: Payload<'a>,
        fold: Option<Fold<'a>>,
    ) {
        let peer = Some(self.group.job_rank(from));
        let envelope = Envelope { peer, context: self.context, tag, signature };
        // SAFETY: the guard ends the transfer before the borrow ends.
        let (payload, fold) = unsafe { (payload, fold).detach() };
        self.keep(endpoint.receive((envelope, Options::default()), || payload, fold, true), peer, true);
    }

    /// Starts one of the program's own sends, given its destination, its tag and its signature.
    #[inline(always)]
    pub fn send_tagged(&mut self, address: (usize, u32, u64), region: &Region<'a>, keys: Keys) {
        // SAFETY: the guard ends the transfer before the borrow ends.
        if let Some(ticket) = self.group.send(address, Options::default(), unsafe { region.detach() }, || keys) {
            self.keep(ticket, Some(self.group.job_rank(address.0)), false);
        }
    }

    /// Starts one of the program's own receives.
    #[inline(always)]
    pub fn receive_tagged(&mut self, wanted: Wanted, signature: u64, region: &Region<'a>, keys: Keys) {
        // SAFETY: the guard ends the transfer before the borrow ends.
        let payload = (region.len(), || Payload { region: unsafe { region.detach() }.clone(), keys });
        let ticket = self.group.receive((wanted, signature), Options::default(), payload, true);
        self.keep(ticket, wanted.source().map(|rank| self.group.job_rank(rank)), true);
    }

    /// Starts to write or read a rank's memory. The access has a receipt, as a receive has.
    pub fn access(&mut self, rank: usize, writes: bool, payload: Payload<'a>, remote: Remote) {
        let peer = self.group.job_rank(rank);
        // SAFETY: the guard ends the transfer before the borrow ends.
        let (payload, _) = unsafe { (payload, None).detach() };
        let ticket = self.endpoint().access(peer, writes, payload, remote);
        self.keep(ticket, Some(peer), true);
    }

    /// Takes over a transfer with a rank of the job.
    #[inline]
    pub fn keep(&mut self, ticket: Ticket, peer: Option<usize>, is_receive: bool) {
        self.pending.push(InFlight { ticket, peer: peer.map(|peer| peer as u32), is_receive, round: self.round });
    }
}

/// Waiting for them. Each wait returns the receipt of the last receive, and an error fails the communicator.
impl Tickets<'_> {
    /// Whether there is nothing to wait for, as when every send has gone on the spot.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Takes in what has finished. It is ready with a fault, or when nothing is left.
    pub fn look(&mut self, receipt: &mut Option<Receipt>) -> Wait<Result<(), Fault>> {
        let (mut awaited, mut fault) = (Wait::Ready(Ok(())), None);
        if !self.pending.is_empty() {
            let (mut endpoint, pending, mut left) = (self.endpoint(), &mut self.pending[..], 0);
            for place in 0..pending.len() {
                let in_flight @ InFlight { ticket, peer, is_receive, .. } = pending[place];
                match endpoint.take(ticket, place_in_list) {
                    Ok(Ok(done)) if is_receive => *receipt = Some(done),
                    Ok(Ok(_)) => {}
                    Ok(Err(error)) => fault = Some((error, peer.map(|peer| peer as usize))),
                    Err(peer) => {
                        if !matches!(awaited, Wait::For(_)) {
                            awaited = peer.map_or(Wait::ForAnyone, Wait::For);
                        }
                        (pending[left], left) = (in_flight, left + 1);
                    }
                }
            }
            self.pending.truncate(left);
        }
        fault.map_or(awaited, |fault| Wait::Ready(Err(fault)))
    }

    /// Waits for the messages of a blocking call. Those that come at once need no future.
    #[inline]
    pub fn wait(self, waiting: impl FnOnce() -> Waiting) -> Result<Option<Receipt>> {
        let (engine, mut receipt) = (&self.group.engine, None);
        if self.pending.is_empty() {
            return Ok(None);
        } else if engine.may_spin_locked() {
            let (mut endpoint, mut taken) = (self.endpoint(), 0);
            for &InFlight { ticket, is_receive, .. } in self.pending.iter() {
                let Some(done) = engine.spin_for(&mut endpoint, ticket) else { break };
                (receipt, taken) = (if is_receive { Some(done) } else { receipt }, taken + 1);
            }
            if taken == self.pending.len() {
                self.pending.clear();
                return Ok(receipt);
            }
            self.pending.drain(..taken);
        }
        Ok(self.wait_long(waiting())?.or(receipt))
    }

    /// [`wait`](Self::wait) for a caller that has done its spinning.
    pub fn wait_long(self, waiting: Waiting) -> Result<Option<Receipt>> {
        self.group.engine.block_on(self.finish(waiting, None))
    }

    /// Waits for the messages of a call. If they are a task's, that sleeps meanwhile, since transfers go on by
    /// themselves. A lone receive that the task's owner no longer wants is cancelled.
    #[allow(clippy::manual_async_fn, reason = "an async fn would hold its arguments twice, and there may be very many")]
    pub fn finish(mut self, waiting: Waiting, task: Option<&Signal>) -> impl Future<Output = Result<Option<Receipt>>> {
        let (group, is_receive, mut receipt) = (self.group, matches!(waiting, Waiting::Message("recv", _)), None);
        let mut look = move || {
            if is_receive && task.is_some_and(Signal::is_unwanted) {
                self.pending.iter().for_each(|receive| self.endpoint().cancel(receive.ticket));
            }
            let found = self.look(&mut receipt);
            if let Some(task) = task.filter(|_| !matches!(found, Wait::Ready(_))) {
                task.sleep();
            }
            match (found, receipt.filter(|receipt| !receipt.is_cancelled())) {
                (Wait::Ready(outcome), Some(got)) => Wait::Received(outcome.map(|()| receipt), got.peer),
                (Wait::Ready(outcome) | Wait::Received(outcome, _), _) => Wait::Ready(outcome.map(|()| receipt)),
                (Wait::For(peer), _) if is_receive => group.awaiting_message(Some(peer)),
                (Wait::For(peer), _) => Wait::For(peer),
                _ if is_receive => group.awaiting_message(None),
                _ => Wait::ForAnyone,
            }
        };
        async move {
            // The guard goes with `look`, which has to last until the communicator has been failed with the true cause.
            match group.until(waiting, &mut look).await? {
                Ok(receipt) => Ok(receipt),
                Err((error, _)) => Err(Box::pin(group.fail_transfer(error)).await),
            }
        }
    }

    /// Waits for the transfers of a step of a collective, and does other work at each look.
    pub fn finish_while(&mut self, work: impl FnMut() -> Result<()>) -> impl Future<Output = Result<Option<Receipt>>> {
        self.finish_before(u32::MAX, work)
    }

    /// The same, for the transfers of the rounds before one.
    pub async fn finish_before(&mut self, round: u32, mut work: impl FnMut() -> Result<()>) -> Result<Option<Receipt>> {
        let (group, mut receipt) = (self.group, None);
        let look = || match work().map_or_else(|error| Wait::Ready(Err((error, None))), |()| self.look(&mut receipt)) {
            Wait::For(_) if self.pending[0].round >= round => Wait::Ready(Ok(())),
            seen => seen,
        };
        match group.until(Waiting::Collective, look).await? {
            Ok(()) => Ok(receipt),
            Err((error @ Error::Mismatch(_), Some(peer))) => {
                let (digest, signature) = group.engine.endpoint.lock().misfit();
                Err(Box::pin(group.disagree(peer, Some(Stamp { digest, signature }), error)).await)
            }
            Err((error, _)) => Err(Box::pin(group.fail_transfer(error)).await),
        }
    }

    /// Stops what is in flight. A peer that could still read or write this rank's memory has a
    /// moment to say that it will not; after that the paths to it are silenced, until it answers.
    #[cold]
    fn abort(&mut self) {
        let engine = &self.group.engine;
        self.group.fail(Error::Failed("a call was abandoned before it had finished".into()));
        self.pending.iter().for_each(|it| engine.endpoint.lock().abandon(it.ticket));
        // A peer that has gone back to computing can still say so.
        self.pending.iter().filter_map(|it| it.peer).for_each(|peer| engine.health.wake(peer as usize));
        let mut settle = |force: bool| {
            let mut endpoint = engine.endpoint.lock();
            self.pending.retain(|it| match endpoint.take(it.ticket, place_in_list) {
                Err(Some(peer)) if force || engine.health.is_gone(peer) => {
                    endpoint.sever(peer);
                    endpoint.take(it.ticket, place_in_list).is_err()
                }
                outcome => outcome.is_err(),
            });
            self.pending.is_empty().then_some(())
        };
        engine.drive(false, Some(PATIENCE), || settle(false)).or_else(|| engine.drive(false, None, || settle(true)));
    }
}

impl Drop for Tickets<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.pending.is_empty() {
            self.abort();
        }
    }
}
