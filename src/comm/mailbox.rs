//! A communicator's messages under MPI's rules, for the preloaded library.
//!
//! Any number of threads may use it at once, beside the communicator's collectives. Primitives are not compared, and a
//! message that is too long for its receive is cut. A transfer has no task: it goes on in any call, and otherwise on the
//! progress thread.

use std::ffi::c_void;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::Comm;
use super::messages::no_rank;
use crate::datatype::signature::ANY;
use crate::datatype::{Datatype, Region};
use crate::engine::{Group, Locked, Note, Pending, Transfers, Wait, Waiting, Watch};
use crate::error::{Error, Result};
use crate::memory::Access;
use crate::p2p::{Endpoint, Envelope, Handle, Keys, Manner, Payload, Receipt, Tag};
use crate::status::clock;

/// A wait begins with this many polls under one lock, which take a few microseconds.
const POLLS: u32 = 128;

#[doc(hidden)]
pub struct Mailbox {
    group: Arc<Group>,
    /// Whether a thread may wait for a message that another has yet to send.
    is_threaded: bool,
    claims: AtomicU32,
}

/// A send or a receive that is under way. It is good until its mailbox has given its outcome.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Ticket(NonZeroU64);

/// A handle's bits are never all set, so its complement leaves an `Option` no larger.
impl Ticket {
    #[inline(always)]
    fn new(handle: Handle) -> Self {
        Self(NonZeroU64::new(!handle.0).unwrap_or(NonZeroU64::MIN))
    }

    #[inline(always)]
    fn handle(self) -> Handle {
        Handle(!self.0.get())
    }
}

/// A type, the address of its offset 0, and a count.
type Memory<'a> = (&'a Datatype, *mut c_void, usize);

/// Which message a receive takes.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub enum Wanted {
    /// The first with this source and this tag, where `None` takes any.
    First(Option<usize>, Option<u32>),
    Claimed(Claim),
}

/// A message that has been set aside: its own tag, and the one under which it waits.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Claim(u64, u32);

/// A message as its receive finds it. For a send it means nothing.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Letter {
    pub source: usize,
    pub tag: u32,
    /// Its whole length, which may be more than there was room for.
    pub len: usize,
    pub is_cancelled: bool,
}

/// The upper half of a tag, which is not matched, has the sender's rank in the communicator.
impl From<Receipt> for Letter {
    #[inline]
    fn from(Receipt { peer, tag, len }: Receipt) -> Self {
        Self { source: (tag >> 32) as usize, tag: tag as u32, len, is_cancelled: peer == Receipt::CANCELLED.peer }
    }
}

impl Comm {
    /// Its messages go here from now on.
    #[doc(hidden)]
    pub fn mailbox(&self, is_threaded: bool) -> Mailbox {
        self.group.engine.keep_watch();
        Mailbox { group: self.group.clone(), is_threaded, claims: 0.into() }
    }
}

impl Mailbox {
    #[inline(always)]
    fn endpoint(&self) -> Locked<'_, Endpoint> {
        self.group.engine.endpoint.lock()
    }

    #[inline(always)]
    fn job_rank(&self, rank: usize) -> Result<usize> {
        self.group.members.get(rank).map(|&rank| rank as usize).ok_or_else(|| no_rank(rank, &self.group))
    }

    #[inline(always)]
    fn envelope(&self, wanted: Wanted) -> Result<Envelope> {
        let (from, tag, context) = match wanted {
            Wanted::First(from, tag) => (from, tag, self.group.tagged_context()),
            Wanted::Claimed(Claim(own, tag)) => (Some((own >> 32) as usize), Some(tag), self.group.claimed_context()),
        };
        let tag = tag.map_or(Tag::Any, |tag| Tag::Is(tag.into()));
        Ok(Envelope { peer: from.map(|rank| self.job_rank(rank)).transpose()?, context, tag, signature: ANY })
    }

    #[inline(always)]
    fn keys(&self, peer: Option<usize>, region: &Region, access: Access) -> Keys {
        match region.len() <= self.group.engine.registry.longest_copied {
            true => Keys::None,
            false => self.register(peer, region, access),
        }
    }

    #[inline(never)]
    fn register(&self, peer: Option<usize>, region: &Region, access: Access) -> Keys {
        let registry = &self.group.engine.registry;
        registry.register(registry.links_to(peer), region, None, access).0
    }

    /// Starts a send. A short one is over at once and has no ticket, unless it is to end only once it has been matched.
    ///
    /// # Safety
    /// As for [`Datatype::view_raw`], until this mailbox has given the outcome of the ticket or the job has been left.
    #[inline(always)]
    pub unsafe fn send(
        &self,
        (of, origin, count): Memory,
        to: usize,
        tag: u32,
        is_synchronous: bool,
    ) -> Result<Option<Ticket>> {
        self.group.check()?;
        let (peer, tag) = (self.job_rank(to)?, (self.group.rank as u64) << 32 | u64::from(tag));
        let manner = if is_synchronous { Manner::Synchronous } else { Manner::Standard };
        // SAFETY: the caller's promise.
        unsafe {
            match of.as_run(count) {
                Some((at, len)) => Ok(self.send_region(
                    &Region::contiguous(origin.wrapping_byte_offset(at).cast(), len),
                    peer,
                    tag,
                    manner,
                )),
                None => self.send_layout((of, origin, count), peer, tag, manner),
            }
        }
    }

    #[inline(never)]
    unsafe fn send_layout(
        &self,
        (of, origin, count): Memory,
        peer: usize,
        tag: u64,
        manner: Manner,
    ) -> Result<Option<Ticket>> {
        // SAFETY: the promise of `send`.
        unsafe { of.lend(origin, count, 0, |region| Ok(self.send_region(region, peer, tag, manner))) }
    }

    #[inline(always)]
    fn send_region(&self, region: &Region, peer: usize, tag: u64, manner: Manner) -> Option<Ticket> {
        let envelope =
            Envelope { peer: Some(peer), context: self.group.tagged_context(), tag: Tag::Is(tag), signature: ANY };
        let (began, keys) = (self.began(), self.keys(Some(peer), region, Access::Read));
        let ticket = self.endpoint().send_as(manner, peer, envelope, region, keys).map(Ticket::new);
        self.group.note(Note { is_send: true, peer: Some(peer), tag: Some(tag as u32), len: region.len() });
        self.trace("send", began, region.len(), peer);
        ticket
    }

    /// The start of a call, if it is to be traced.
    #[inline(always)]
    fn began(&self) -> Option<u64> {
        self.group.engine.trace.as_ref().map(|_| clock::ticks())
    }

    #[inline(always)]
    fn trace(&self, call: &'static str, began: Option<u64>, len: usize, peer: usize) {
        if let (Some(began), Some(trace)) = (began, &self.group.engine.trace) {
            trace.message(&self.group, call, began, len, Some(peer).filter(|&peer| peer != Receipt::CANCELLED.peer));
        }
    }

    /// The call that a ticket is of, and the rank of the job that it waits for if that is known.
    fn describe(&self, ticket: Ticket) -> (&'static str, Option<usize>) {
        let (is_send, peer) = self.endpoint().describe(ticket.handle());
        (if is_send { "send" } else { "recv" }, peer)
    }

    /// Starts a receive.
    ///
    /// # Safety
    /// As for [`Datatype::view_raw_mut`], until this mailbox has given the outcome of the ticket or the job has been left.
    #[inline(always)]
    pub unsafe fn receive(&self, (of, origin, count): Memory, wanted: Wanted) -> Result<Ticket> {
        self.group.check()?;
        match of.as_run(count) {
            // The usual case never puts its region in memory before it is in its place.
            Some((at, len)) if len <= self.group.engine.registry.longest_copied => {
                // SAFETY: the caller's promise.
                let region = unsafe { Region::contiguous(origin.wrapping_byte_offset(at).cast(), len) };
                Ok(self.post(self.envelope(wanted)?, Payload { region, keys: Keys::None }, wanted))
            }
            // SAFETY: the caller's promise.
            _ => unsafe { self.receive_layout((of, origin, count), wanted) },
        }
    }

    #[inline(never)]
    unsafe fn receive_layout(&self, (of, origin, count): Memory, wanted: Wanted) -> Result<Ticket> {
        let (envelope, layout) = (self.envelope(wanted)?, of.layout(count)?);
        layout.check_disjoint()?;
        // SAFETY: the promise of `receive`.
        let region = unsafe { Region::new(origin.expose_provenance(), layout, true) };
        Ok(self.post(envelope, Payload { keys: self.keys(envelope.peer, &region, Access::Write), region }, wanted))
    }

    #[inline(always)]
    fn post(&self, envelope: Envelope, payload: Payload, wanted: Wanted) -> Ticket {
        let tag = if let Wanted::First(_, tag) = wanted { tag } else { None };
        self.group.note(Note { is_send: false, peer: envelope.peer, tag, len: payload.region.len() });
        let mut endpoint = self.endpoint();
        let handle = endpoint.receive_as(Manner::Standard, envelope, payload, None);
        if let Wanted::Claimed(Claim(own, _)) = wanted {
            endpoint.restore_tag(handle, own);
        }
        Ticket::new(handle)
    }

    /// Waits for a ticket's outcome.
    #[inline(always)]
    pub fn wait(&self, ticket: Ticket) -> Result<Letter> {
        if self.group.engine.trace.is_some() {
            return self.wait_long(ticket, None);
        }
        let mut endpoint = self.endpoint();
        if !endpoint.has_succeeded(ticket.handle())
            && let Err(fault) = self.poll_for(&mut endpoint, ticket)
        {
            drop(endpoint);
            return self.wait_long(ticket, fault);
        }
        Ok(endpoint.take_receipt(ticket.handle()).into())
    }

    /// Polls for a moment, if that may be done under the lock. It fails unless the transfer has then succeeded.
    fn poll_for(&self, endpoint: &mut Endpoint, ticket: Ticket) -> Result<(), Option<Box<Error>>> {
        endpoint.has_had_turn = true;
        for _ in 0..if self.group.engine.may_poll_locked() { POLLS } else { 0 } {
            if !endpoint.progress().map_err(|error| Some(error.into()))? {
                std::hint::spin_loop();
            } else if endpoint.has_succeeded(ticket.handle()) {
                return Ok(());
            }
        }
        Err(None)
    }

    #[inline(never)]
    fn wait_long(&self, ticket: Ticket, fault: Option<Box<Error>>) -> Result<Letter> {
        let (engine, began, (call, _)) = (&self.group.engine, self.began(), self.describe(ticket));
        fault.into_iter().for_each(|error| engine.health.fail_all(&error));
        let look = || self.endpoint().take(ticket.handle()).map_or_else(|peer| self.awaiting(peer), Wait::Ready);
        match engine.block_on(self.group.until(Waiting::In(call), look)) {
            Ok(outcome) => self.conclude(call, began, outcome),
            Err(error) => Err(self.abandon(ticket, error)),
        }
    }

    fn awaiting<T>(&self, peer: Option<usize>) -> Wait<T> {
        peer.or(self.is_threaded.then_some(self.group.engine.rank)).map_or(Wait::ForAnyone, Wait::For)
    }

    /// A send's bytes are in the trace from its start.
    #[inline]
    fn conclude(&self, call: &'static str, began: Option<u64>, outcome: Result<Receipt>) -> Result<Letter> {
        let receipt = outcome.map_err(|error| self.fail(error))?;
        let (call, len) = if call == "send" { ("end of send", 0) } else { (call, receipt.len) };
        self.trace(call, began, len, receipt.peer);
        Ok(receipt.into())
    }

    #[cold]
    fn fail(&self, error: Error) -> Error {
        self.group.engine.block_on(self.group.fail_transfer(error))
    }

    /// Stops a transfer of a communicator that has failed.
    #[cold]
    fn abandon(&self, ticket: Ticket, error: Error) -> Error {
        let outcome = self.endpoint().take(ticket.handle());
        if let Err(peer) = outcome {
            Transfers::new(&self.group, &mut Pending::default(), 0).keep(ticket.handle(), peer, false);
        }
        error
    }

    /// A ticket's outcome, if it has one by now. Nothing is given a turn.
    #[inline]
    pub fn look(&self, ticket: Ticket) -> Option<Result<Letter>> {
        let (began, call) = self.began().map(|began| (began, self.describe(ticket).0)).unzip();
        let outcome = self.endpoint().take(ticket.handle());
        match outcome {
            Ok(outcome) => Some(self.conclude(call.unwrap_or_default(), began, outcome)),
            Err(_) => self.group.check().err().map(|error| Err(self.abandon(ticket, error))),
        }
    }

    /// Gives all of the job's transfers and calls a turn.
    #[inline]
    pub fn turn(&self) {
        self.group.engine.progress(true);
    }

    /// Does that until `look` has a value. Meanwhile the rank is shown as waiting for the ticket, which is still good, or
    /// else for any rank.
    pub fn turn_until<T>(&self, ticket: Option<Ticket>, mut look: impl FnMut() -> Option<T>) -> T {
        let (mut watch, mut looks) = (Watch::new(&self.group), 0u32);
        let (call, peer) = ticket.map_or(("recv", None), |ticket| self.describe(ticket));
        let look = || {
            looks = looks.wrapping_add(1);
            if looks.is_multiple_of(16) || self.group.engine.crowded {
                watch.look(Waiting::In(call), peer, clock::now());
            }
            look()
        };
        self.group.engine.drive(true, None, look).expect("there is no time limit")
    }

    /// Whether a turn of one is a turn of the other.
    #[inline]
    pub fn shares_turns(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.group.engine, &other.group.engine)
    }

    /// Ends a receive, unless it has been matched. The ticket may be one that is no longer good.
    pub fn cancel(&self, ticket: Ticket) {
        self.endpoint().cancel(ticket.handle());
    }

    /// The first message with this source and tag, which with `claims` no other probe or receive then finds.
    pub fn probe(
        &self,
        (from, tag): (Option<usize>, Option<u32>),
        claims: bool,
        waits: bool,
    ) -> Result<Option<(Letter, Option<Claim>)>> {
        self.group.check()?;
        let wanted = self.envelope(Wanted::First(from, tag))?;
        let look = || {
            let mut endpoint = self.endpoint();
            let (receipt, _) = endpoint.probe(&wanted)?;
            let claim = claims.then(|| Claim(receipt.tag, self.claims.fetch_add(1, Relaxed)));
            claim.inspect(|claim| endpoint.readdress(&wanted, self.group.claimed_context(), claim.1.into()));
            Some((receipt.into(), claim))
        };
        if !waits {
            self.turn();
            return Ok(look());
        }
        let look = || look().map_or_else(|| self.awaiting(wanted.peer), Wait::Ready);
        self.group.engine.block_on(self.group.until(Waiting::In("probe"), look)).map(Some)
    }
}
