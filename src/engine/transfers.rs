//! The transfers that an operation has in flight. None outlives this guard.

use super::wait::PATIENCE;
use super::{Group, Locked, Wait, Waiting};
use crate::datatype::Region;
use crate::error::{Error, Result};
use crate::p2p::{Endpoint, Envelope, Fold, Handle, Keys, Payload, Receipt, Remote, Tag};
use crate::transport::shm::Stamp;

/// They take about a microsecond, in which a neighbour that keeps step has sent its part.
const SPARE_POLLS: u32 = 32;

/// Room for the handles, which an operation keeps so that it does not allocate when warm.
#[derive(Default)]
pub(crate) struct Pending(Vec<(Handle, Option<u32>, bool, u32)>);

pub(crate) struct Transfers<'a> {
    group: &'a Group,
    /// Each handle, its peer, whether it is a receive, and its round. The oldest is first.
    pending: &'a mut Vec<(Handle, Option<u32>, bool, u32)>,
    context: u64,
    pub round: u32,
}

impl<'a> Transfers<'a> {
    #[inline]
    pub fn new(group: &'a Group, pending: &'a mut Pending, context: u64) -> Self {
        Self { group, pending: &mut pending.0, context, round: 0 }
    }

    /// Starts a send to a rank of the communicator.
    #[inline(always)]
    pub fn send(&mut self, to: usize, tag: Tag, signature: u64, region: &Region, keys: Keys) {
        self.send_on(&mut self.endpoint(), (to, tag, signature), region, keys);
    }

    /// Starts to send a piece of a stream.
    pub fn pass(&mut self, to: usize, tag: Tag, signature: u64, region: &Region, keys: Keys) {
        let peer = self.group.job_rank(to);
        let envelope = Envelope { peer: Some(peer), context: self.context, tag, signature };
        let handle = self.endpoint().pass(peer, envelope, region, keys);
        handle.into_iter().for_each(|handle| self.keep(handle, Some(peer), false));
    }

    /// For starting several transfers at once. Each release of the lock waits for the stores before it.
    #[inline(always)]
    pub fn endpoint(&self) -> Locked<'a, Endpoint> {
        self.group.engine.endpoint.lock()
    }

    #[inline(always)]
    pub fn send_on(
        &mut self,
        endpoint: &mut Endpoint,
        (to, tag, signature): (usize, Tag, u64),
        region: &Region,
        keys: Keys,
    ) {
        let peer = self.group.job_rank(to);
        let envelope = Envelope { peer: Some(peer), context: self.context, tag, signature };
        if let Some(handle) = endpoint.send(peer, envelope, region, keys) {
            self.keep(handle, Some(peer), false);
        }
    }

    /// Most operations have one transfer, and there may be very many operations.
    pub fn keep(&mut self, handle: Handle, peer: Option<usize>, is_receive: bool) {
        if self.pending.capacity() == 0 {
            self.pending.reserve_exact(1);
        }
        self.pending.push((handle, peer.map(|peer| peer as u32), is_receive, self.round));
    }

    /// Whether nothing is in flight.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Starts a receive from a rank of the communicator, or from any.
    #[inline]
    pub fn receive(&mut self, from: Option<usize>, tag: Tag, signature: u64, payload: Payload, fold: Option<Fold>) {
        self.receive_on(&mut self.endpoint(), (from, tag, signature), payload, fold);
    }

    #[inline(always)]
    pub fn receive_on(
        &mut self,
        endpoint: &mut Endpoint,
        (from, tag, signature): (Option<usize>, Tag, u64),
        payload: Payload,
        fold: Option<Fold>,
    ) {
        let peer = from.map(|rank| self.group.job_rank(rank));
        let envelope = Envelope { peer, context: self.context, tag, signature };
        self.keep(endpoint.receive(envelope, payload, fold), peer, true);
    }

    /// How often a blocking call may poll within [`receive_soon`](Self::receive_soon).
    #[inline]
    pub fn polls_to_spare(&self) -> u32 {
        if self.group.engine.may_poll_locked() { SPARE_POLLS } else { 0 }
    }

    /// Receives a short message with no transfer, if it comes within so many polls. Returns whether it has.
    #[inline(always)]
    pub fn receive_soon(
        &self,
        endpoint: &mut Locked<Endpoint>,
        (from, tag, signature): (usize, u32, u64),
        region: &Region,
        polls: &mut u32,
    ) -> bool {
        let (peer, health) = (Some(self.group.job_rank(from)), &self.group.engine.health);
        let envelope = Envelope { peer, context: self.context, tag: Tag::Exact(tag.into()), signature };
        while !endpoint.receive_at_once(&envelope, region) {
            loop {
                if *polls == 0 || !endpoint.is_idle() {
                    return false;
                }
                *polls -= 1;
                match endpoint.progress() {
                    Ok(true) => break,
                    Ok(false) => std::hint::spin_loop(),
                    Err(error) => return Locked::unlocked(endpoint, || (health.fail_all(&error), false).1),
                }
            }
        }
        true
    }

    /// Starts to write or read the memory of a rank of the communicator. It has a receipt, as a receive has.
    pub fn access(&mut self, rank: usize, writes: bool, payload: Payload, remote: Remote) {
        let peer = self.group.job_rank(rank);
        let handle = self.endpoint().access(peer, writes, payload, remote);
        self.keep(handle, Some(peer), true);
    }

    /// Takes back the only transfer, if it is a receive that has not been matched.
    pub fn withdraw(&mut self) -> bool {
        let withdrawn =
            matches!(self.pending[..], [(handle, _, true, _)] if self.group.engine.endpoint.lock().withdraw(handle));
        withdrawn && self.pending.pop().is_some()
    }

    /// Takes in what has finished. It is ready with an error and its peer, or when nothing is left.
    pub fn look(&mut self, receipt: &mut Option<Receipt>) -> Wait<Result<(), (Error, Option<usize>)>> {
        let (mut awaited, mut fault) = (Wait::Ready(Ok(())), None);
        if !self.pending.is_empty() {
            let mut endpoint = self.group.engine.endpoint.lock();
            self.pending.retain(|&(handle, peer, is_receive, _)| {
                let peer = peer.map(|peer| peer as usize);
                match endpoint.take(handle) {
                    Ok(Ok(done)) if is_receive => *receipt = Some(done),
                    Ok(Ok(_)) => {}
                    Ok(Err(error)) => fault = Some((error, peer)),
                    Err(peer) => {
                        if !matches!(awaited, Wait::For(_)) {
                            awaited = peer.map_or(Wait::ForAnyone, Wait::For);
                        }
                        return true;
                    }
                }
                false
            });
        }
        fault.map_or(awaited, |fault| Wait::Ready(Err(fault)))
    }

    /// Waits for the transfers of a step of a collective. An error fails the communicator.
    /// It does other work at each look, and returns what was last received.
    pub fn finish_while(&mut self, work: impl FnMut() -> Result<()>) -> impl Future<Output = Result<Option<Receipt>>> {
        self.finish_before(u32::MAX, work)
    }

    /// The same, for the transfers of the rounds before one.
    pub async fn finish_before(&mut self, round: u32, mut work: impl FnMut() -> Result<()>) -> Result<Option<Receipt>> {
        let (group, mut receipt) = (self.group, None);
        let look = || match work().map_or_else(|error| Wait::Ready(Err((error, None))), |()| self.look(&mut receipt)) {
            Wait::For(_) if self.pending[0].3 >= round => Wait::Ready(Ok(())),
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
        self.pending.iter().for_each(|pending| engine.endpoint.lock().abandon(pending.0));
        // A peer that has gone back to computing can still say so.
        self.pending.iter().filter_map(|pending| pending.1).for_each(|peer| engine.health.wake(peer as usize));
        let mut settle = |force: bool| {
            let mut endpoint = engine.endpoint.lock();
            self.pending.retain(|pending| match endpoint.take(pending.0) {
                Err(Some(peer)) if force || engine.health.is_gone(peer) => {
                    endpoint.sever(peer);
                    endpoint.take(pending.0).is_err()
                }
                outcome => outcome.is_err(),
            });
            self.pending.is_empty().then_some(())
        };
        engine.drive(false, Some(PATIENCE), || settle(false)).or_else(|| engine.drive(false, None, || settle(true)));
    }
}

impl Drop for Transfers<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.pending.is_empty() {
            self.abort();
        }
    }
}
