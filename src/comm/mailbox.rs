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
use crate::engine::{Group, Locked, Note, Pending, Sought, Transfers, Wait, Waiting};
use crate::error::{Error, Result};
use crate::memory::Access;
use crate::p2p::{Endpoint, Envelope, Handle, Keys, Manner, Payload, Receipt, Tag, WaitCount};
use crate::status::clock;

/// A wait begins with this many polls under one lock, which take a few microseconds.
const POLLS: u32 = 128;
/// The most turns that are spent on what has arrived already. They empty any ring, and a sender may never let up.
const CATCHING_UP: usize = 64;

#[doc(hidden)]
pub struct Mailbox {
    group: Arc<Group>,
    /// Whether a thread may wait for a message that another thread has yet to send, or will cancel.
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

/// A message that a probe has found, and how to receive it if it has been claimed.
type Probed = (Letter, Option<Wanted>);

/// Which message a receive takes. It is two words, so that it stays in registers.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Wanted {
    /// A source in the upper half and a tag in the lower. Either is all ones if any will do.
    whom: u64,
    /// For a message that has been claimed and waits under that tag, its own. For any other, all ones.
    own: u64,
}

impl Wanted {
    /// The first with this source and this tag, where `None` takes any. A tag has 31 bits.
    #[inline(always)]
    pub fn first(from: Option<usize>, tag: Option<u32>) -> Self {
        let from = from.map_or(u64::MAX, |rank| rank.min(u32::MAX as usize - 1) as u64);
        Self { whom: from << 32 | u64::from(tag.unwrap_or(u32::MAX)), own: u64::MAX }
    }

    #[inline(always)]
    fn source(self) -> Option<usize> {
        Some((self.whom >> 32) as usize).filter(|&rank| rank != u32::MAX as usize)
    }

    #[inline(always)]
    fn tag(self) -> Option<u32> {
        Some(self.whom as u32).filter(|&tag| tag != u32::MAX)
    }

    #[inline(always)]
    fn is_claimed(self) -> bool {
        self.own != u64::MAX
    }
}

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
    /// Its messages go here from now on. All of a process's jobs count their waits in one place.
    #[doc(hidden)]
    pub fn mailbox(&self, is_threaded: bool, waits: &'static WaitCount) -> Mailbox {
        self.group.engine.keep_watch(waits);
        clock::catch_up();
        Mailbox { group: self.group.clone(), is_threaded, claims: 0.into() }
    }
}

impl Mailbox {
    /// Messages do not read the clock. `zcoll status` shows each as started when this was last called.
    pub fn note_time() {
        clock::catch_up();
    }

    #[inline(always)]
    fn endpoint(&self) -> Locked<'_, Endpoint> {
        self.group.engine.endpoint.lock()
    }

    #[inline(always)]
    fn job_rank(&self, rank: usize) -> Result<usize> {
        self.group.members.get(rank).map(|&rank| rank as usize).ok_or_else(|| no_rank(rank, &self.group))
    }

    /// The rank of the job that a message is wanted from, unless any will do.
    #[inline(always)]
    fn peer(&self, wanted: Wanted) -> Result<Option<usize>> {
        Ok(if let Some(rank) = wanted.source() { Some(self.job_rank(rank)?) } else { None })
    }

    #[inline(always)]
    fn envelope(&self, peer: Option<usize>, wanted: Wanted) -> Envelope {
        let context = if wanted.is_claimed() { self.group.claimed_context() } else { self.group.tagged_context() };
        Envelope { peer, context, tag: wanted.tag().map_or(Tag::Any, |tag| Tag::Is(tag.into())), signature: ANY }
    }

    #[inline]
    fn keys(&self, peer: Option<usize>, region: &Region, access: Access) -> Keys {
        let registry = &self.group.engine.registry;
        match region.len() <= registry.longest_copied {
            true => Keys::None,
            false => registry.register(registry.links_to(peer), region, None, access).0,
        }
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
        let began = self.began();
        let ticket = match region.len() <= self.group.engine.registry.longest_copied {
            true => self.send_with(|| Keys::None, region, peer, tag, manner),
            false => self.register_and_send(region, peer, tag, manner),
        };
        self.group.note_roughly(Note { is_send: true, peer: Some(peer), tag: Some(tag as u32), len: region.len() });
        self.trace("send", began, region.len(), peer);
        ticket
    }

    #[inline(never)]
    fn register_and_send(&self, region: &Region, peer: usize, tag: u64, manner: Manner) -> Option<Ticket> {
        let keys = self.keys(Some(peer), region, Access::Read);
        self.send_with(|| keys, region, peer, tag, manner)
    }

    #[inline(always)]
    fn send_with(
        &self,
        keys: impl FnOnce() -> Keys,
        region: &Region,
        peer: usize,
        tag: u64,
        manner: Manner,
    ) -> Option<Ticket> {
        let envelope =
            Envelope { peer: Some(peer), context: self.group.tagged_context(), tag: Tag::Is(tag), signature: ANY };
        self.endpoint().send_as(manner, peer, envelope, region, keys).map(Ticket::new)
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

    /// The call that a ticket is of, and the rank of the job that it waits for and its tag, if those are known.
    pub fn describe(&self, ticket: Ticket) -> (&'static str, Option<usize>, Option<u32>) {
        let (is_send, peer, tag) = self.endpoint().describe(ticket.handle());
        (if is_send { "send" } else { "recv" }, peer, tag)
    }

    /// The rank in the job of a rank of the communicator.
    pub fn rank_in_job(&self, rank: usize) -> Option<usize> {
        self.group.members.get(rank).map(|&rank| rank as usize)
    }

    /// Starts a receive. A caller that `stays` waits for it at once.
    ///
    /// # Safety
    /// As for [`Datatype::view_raw_mut`], until this mailbox has given the outcome of the ticket or the job has been left.
    #[inline(always)]
    pub unsafe fn receive(&self, (of, origin, count): Memory, wanted: Wanted, stays: bool) -> Result<Ticket> {
        self.group.check()?;
        let peer = self.peer(wanted)?;
        match of.as_run(count) {
            // The usual case never puts its region in memory before it is in its place.
            Some((at, len)) if len <= self.group.engine.registry.longest_copied => {
                // SAFETY: the caller's promise.
                let region = || unsafe { Region::contiguous(origin.wrapping_byte_offset(at).cast(), len) };
                Ok(self.post(peer, wanted, len, || Payload { region: region(), keys: Keys::None }, stays))
            }
            // SAFETY: the caller's promise.
            _ => unsafe { self.receive_layout((of, origin, count), peer, wanted, stays) },
        }
    }

    #[inline(never)]
    unsafe fn receive_layout(
        &self,
        (of, origin, count): Memory,
        peer: Option<usize>,
        wanted: Wanted,
        stays: bool,
    ) -> Result<Ticket> {
        let layout = of.layout(count)?;
        layout.check_disjoint()?;
        // SAFETY: the promise of `receive`.
        let region = unsafe { Region::new(origin.expose_provenance(), layout, true) };
        let keys = self.keys(peer, &region, Access::Write);
        Ok(self.post(peer, wanted, region.len(), || Payload { keys, region }, stays))
    }

    #[inline(always)]
    fn post(
        &self,
        peer: Option<usize>,
        wanted: Wanted,
        len: usize,
        payload: impl FnOnce() -> Payload,
        stays: bool,
    ) -> Ticket {
        let tag = wanted.tag().filter(|_| !wanted.is_claimed());
        self.group.note_roughly(Note { is_send: false, peer, tag, len });
        let mut endpoint = self.endpoint();
        let handle = endpoint.receive_as(Manner::Standard, self.envelope(peer, wanted), payload, None, stays);
        if wanted.is_claimed() {
            endpoint.restore_tag(handle, wanted.own);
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
        let (engine, began, (call, _, tag)) = (&self.group.engine, self.began(), self.describe(ticket));
        fault.into_iter().for_each(|error| engine.health.fail_all(&error));
        let look = || match self.endpoint().take(ticket.handle()) {
            Ok(Ok(receipt)) if receipt.peer != Receipt::CANCELLED.peer => Wait::Received(Ok(receipt), receipt.peer),
            Ok(outcome) => Wait::Ready(outcome),
            Err(Some(peer)) if call == "send" => Wait::For(peer),
            Err(peer) => self.awaiting(peer),
        };
        match engine.block_on(self.group.until(Waiting::Message(call, tag), look)) {
            Ok(outcome) => self.conclude(call, began, outcome),
            Err(error) => Err(self.abandon(ticket, error)),
        }
    }

    fn awaiting<T>(&self, peer: Option<usize>) -> Wait<T> {
        if self.is_threaded { Wait::UnlessEnded(peer) } else { peer.map_or(Wait::ForAnyone, Wait::For) }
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

    /// Does that until `look` has a value, which comes with the rank of the job that it is from if that is known.
    pub fn turn_until<T>(
        &self,
        look: impl FnMut() -> Option<(T, Option<usize>)>,
        sought: impl Fn() -> Sought,
    ) -> Result<T> {
        self.group.wait_among(look, sought)
    }

    /// Makes a test with such a `look`. A run of tests that find nothing is a wait, and can time out.
    #[inline]
    pub fn test<T>(
        &self,
        look: impl FnOnce() -> Option<(T, Option<usize>)>,
        sought: impl FnOnce() -> Sought,
    ) -> Result<Option<T>> {
        self.group.poll(look, sought)
    }

    /// Waits until all of the communicator's sends and receives have finished. Their tickets stay good.
    pub fn wait_for_all(&self, call: &'static str) -> Result<()> {
        let look = || {
            let endpoint = self.endpoint();
            match endpoint.unfinished_in([self.group.tagged_context(), self.group.claimed_context()]) {
                Some(handle) => self.awaiting(endpoint.describe(handle).1),
                None => Wait::Ready(()),
            }
        };
        self.group.engine.block_on(self.group.until(Waiting::In(call), look))
    }

    /// Marks a receive as one whose request has been freed, and returns whether it has been matched.
    pub fn orphan(&self, ticket: Ticket) -> bool {
        self.endpoint().orphan(ticket.handle())
    }

    /// Takes in what has arrived, and returns whether any such receive of the job has been matched since the last call.
    pub fn has_matched_orphan(&self) -> bool {
        (0..CATCHING_UP).take_while(|_| self.group.engine.progress(false)).count();
        self.endpoint().has_matched_orphan()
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

    /// The first message for such a receive and its sender's rank in the job, if one has come. With `claims`, only a
    /// receive of what is returned then finds it.
    fn find(&self, wanted: &Envelope, claims: bool) -> Option<(Probed, usize)> {
        let mut endpoint = self.endpoint();
        let (receipt, _) = endpoint.probe(wanted)?;
        let letter = Letter::from(receipt);
        let claim = claims.then(|| {
            let tag = self.claims.fetch_add(1, Relaxed) & i32::MAX as u32;
            endpoint.readdress(wanted, self.group.claimed_context(), tag.into());
            Wanted { own: receipt.tag, ..Wanted::first(Some(letter.source), Some(tag)) }
        });
        Some(((letter, claim), receipt.peer))
    }

    fn probed_for(&self, from: Option<usize>, tag: Option<u32>) -> Result<Envelope> {
        self.group.check()?;
        let first = Wanted::first(from, tag);
        Ok(self.envelope(self.peer(first)?, first))
    }

    /// Waits for the first message with this source and tag.
    pub fn probe(&self, (from, tag): (Option<usize>, Option<u32>), claims: bool) -> Result<Probed> {
        let wanted = self.probed_for(from, tag)?;
        let look = || match self.find(&wanted, claims) {
            Some((found, source)) => Wait::Received(found, source),
            None => self.awaiting(wanted.peer),
        };
        self.group.engine.block_on(self.group.until(Waiting::Message("probe", tag), look))
    }

    /// The same without waiting. If there is no such message it runs `idle`, which counts as time in the probe.
    pub fn try_probe(
        &self,
        (from, tag): (Option<usize>, Option<u32>),
        claims: bool,
        idle: impl FnOnce(),
    ) -> Result<Option<Probed>> {
        let wanted = self.probed_for(from, tag)?;
        let look = || {
            self.turn();
            self.find(&wanted, claims).ok_or_else(idle).ok().map(|(found, source)| (found, Some(source)))
        };
        self.test(look, || Sought { call: "probe", tag, ranks: Vec::from_iter(wanted.peer), is_first_of_all: false })
    }
}
