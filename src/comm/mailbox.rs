//! A communicator's messages for the preloaded library, which has raw memory and keeps the tickets itself.
//!
//! Any number of threads may use a mailbox at once, beside the communicator's collectives. MPI's rules are the options
//! given here, and primitives are not checked. A transfer has no task: it goes on in any call, and otherwise on the
//! progress thread.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Comm;
use crate::cuda;
use crate::datatype::signature::ANY;
use crate::datatype::{Datatype, Region, Rights};
use crate::engine::{
    Group, Letter, Pending, Probed, Sought, Tickets, Wait, Waiting, Wanted, is_hurried, place_in_list,
};
use crate::error::Result;
use crate::memory::Access;
use crate::p2p::{Keys, Options, Payload, Receipt, Ticket, WaitCount, finished};
use crate::status::clock;

const STANDARD: Options =
    Options { is_synchronous: false, is_buffered: true, may_lend: true, is_piece: false, may_truncate: true };
/// The most turns that are spent on what has arrived already. They empty any ring, and a sender may never let up.
const CATCHING_UP: usize = 64;

#[doc(hidden)]
pub struct Mailbox(Arc<Group>);

/// A type, the address of its offset 0, and a count.
type Memory<'a> = (&'a Datatype, *mut c_void, usize);

impl Comm {
    /// The communicator's messages go here from now on. If the program `is_threaded`, a thread may wait for a message that
    /// another has yet to send, or will cancel. All of a process's jobs count their waits in one place.
    #[doc(hidden)]
    pub fn mailbox(&self, is_threaded: bool, waits: &'static WaitCount) -> Mailbox {
        self.group.engine.keep_watch(waits);
        self.group.is_threaded.store(is_threaded, Relaxed);
        clock::catch_up();
        Mailbox(self.group.clone())
    }
}

impl Mailbox {
    /// Messages do not read the clock. `zcoll status` shows each as started when this was last called.
    pub fn note_time() {
        clock::catch_up();
    }

    /// Starts a send. A short one is over at once and has no ticket, unless it is synchronous.
    ///
    /// # Safety
    /// As for [`Datatype::view_raw`], until this mailbox has given the outcome of the ticket or the job has been left.
    #[inline(always)]
    pub unsafe fn send(&self, memory: Memory, to: usize, tag: u32, is_synchronous: bool) -> Result<Option<Ticket>> {
        let (group, options) = (&*self.0, Options { is_synchronous, ..STANDARD });
        group.check()?;
        group.check_rank(Some(to))?;
        // SAFETY: the caller's promise.
        unsafe {
            match self.short_run(memory).filter(|_| group.engine.trace.is_none()) {
                Some((at, len)) => {
                    Ok(group.send((to, tag, ANY), options, &Region::contiguous(at, len, Rights::SHARED), || Keys::None))
                }
                None => self.send_any(memory, to, tag, options),
            }
        }
    }

    /// The address and the length of memory that is one run on the host, and too short to be registered.
    #[inline(always)]
    fn short_run(&self, (of, origin, count): Memory) -> Option<(*mut u8, usize)> {
        let (at, len) = of.as_run(count).filter(|run| run.1 <= self.0.engine.registry.longest_copied)?;
        (!cuda::is_loaded()).then_some((origin.wrapping_byte_offset(at).cast(), len))
    }

    #[inline(never)]
    unsafe fn send_any(
        &self,
        (of, origin, count): Memory,
        to: usize,
        tag: u32,
        options: Options,
    ) -> Result<Option<Ticket>> {
        let send = |region: &Region<'static>| {
            let (group, began, keys) = (&*self.0, self.0.start_of_trace(), self.keys(Some(to), region, Access::Read));
            let ticket = group.send((to, tag, ANY), options, region, || keys);
            began.into_iter().for_each(|it| group.trace_message("send", it, region.len(), Some(group.job_rank(to))));
            Ok(ticket)
        };
        // SAFETY: the promise of `send`.
        unsafe { of.lend((origin, count, Rights::SHARED.with_gaps(true)), 0, send) }
    }

    fn keys(&self, rank: Option<usize>, region: &Region, access: Access) -> Keys {
        let (registry, peer) = (&self.0.engine.registry, rank.map(|rank| self.0.job_rank(rank)));
        match registry.is_copied(region) {
            true => Keys::None,
            false => registry.register(registry.links_to(peer), region, None, access).0,
        }
    }

    /// Starts a receive. A caller that `stays` waits for it at once.
    ///
    /// # Safety
    /// As for [`Datatype::view_raw_mut`], until this mailbox has given the outcome of the ticket or the job has been left.
    #[inline(always)]
    pub unsafe fn receive(&self, memory: Memory, wanted: Wanted, stays: bool) -> Result<Ticket> {
        self.0.check()?;
        self.0.check_rank(wanted.source())?;
        // SAFETY: the caller's promise.
        unsafe {
            let Some((at, len)) = self.short_run(memory) else { return self.receive_any(memory, wanted, stays) };
            let payload = || Payload { region: Region::contiguous(at, len, Rights::EXCLUSIVE), keys: Keys::None };
            Ok(self.0.receive((wanted, ANY), STANDARD, (len, payload), stays))
        }
    }

    #[inline(never)]
    unsafe fn receive_any(&self, (of, origin, count): Memory, wanted: Wanted, stays: bool) -> Result<Ticket> {
        let layout = of.layout(count)?;
        layout.check_disjoint()?;
        // SAFETY: the promise of `receive`.
        let region = unsafe { Region::foreign(origin.expose_provenance(), layout, Rights::EXCLUSIVE.with_gaps(true)) }?;
        let keys = self.keys(wanted.source(), &region, Access::Write);
        Ok(self.0.receive((wanted, ANY), STANDARD, (region.len(), || Payload { keys, region }), stays))
    }

    /// The call that a ticket is of, and the rank of the job that it waits for and its tag, if those are known.
    pub fn describe(&self, ticket: Ticket) -> (&'static str, Option<usize>, Option<u32>) {
        let (is_send, peer, tag) = self.0.engine.endpoint.lock().describe(ticket);
        (if is_send { "send" } else { "recv" }, peer, tag)
    }

    /// The rank in the job of a rank of the communicator.
    pub fn rank_in_job(&self, rank: usize) -> Option<usize> {
        self.0.members.get(rank).map(|&rank| rank as usize)
    }

    /// Waits for a ticket's outcome.
    #[inline(always)]
    pub fn wait(&self, ticket: Ticket) -> Result<Letter> {
        let engine = &self.0.engine;
        let at_once = if engine.trace.is_none() { engine.spin_for(&mut engine.endpoint.lock(), ticket) } else { None };
        if let Some(receipt) = at_once { Ok(receipt.into()) } else { self.wait_long(ticket) }
    }

    #[inline(never)]
    fn wait_long(&self, ticket: Ticket) -> Result<Letter> {
        let (began, (call, peer, tag), pending) =
            (self.0.start_of_trace(), self.describe(ticket), &mut Pending::default());
        let mut tickets = Tickets::new(&self.0, pending, self.0.tagged_context());
        tickets.keep(ticket, peer, call == "recv");
        let receipt = tickets.wait_long(Waiting::Message(call, tag))?;
        Ok(self.conclude(call, began, receipt.unwrap_or(Receipt { peer: peer.unwrap_or(0), ..Receipt::default() })))
    }

    /// Enters the end of a transfer in the trace. A send's bytes are there from its start.
    #[inline]
    fn conclude(&self, call: &'static str, began: Option<u64>, receipt: Receipt) -> Letter {
        if let Some(began) = began {
            let (call, len) = if call == "send" { ("end of send", 0) } else { (call, receipt.len) };
            self.0.trace_message(call, began, len, (!receipt.is_cancelled()).then_some(receipt.peer));
        }
        receipt.into()
    }

    /// A ticket's outcome, if it has one by now. Nothing is given a turn.
    ///
    /// `seen` starts at 0, and stays with the ticket. With it a tight loop of tests seldom needs the endpoint's lock.
    #[inline]
    pub fn look(&self, ticket: Ticket, seen: &mut usize) -> Option<Result<Letter>> {
        let count = finished::count() + 1;
        if std::mem::replace(seen, count) == count && is_hurried() {
            return None;
        }
        self.take(ticket).inspect(|_| *seen = 0)
    }

    fn take(&self, ticket: Ticket) -> Option<Result<Letter>> {
        let (group, (began, call)) =
            (&*self.0, self.0.start_of_trace().map(|it| (it, self.describe(ticket).0)).unzip());
        let outcome = group.engine.endpoint.lock().take(ticket, || place_in_list().min(finished::TESTED));
        match outcome {
            Ok(Ok(receipt)) => Some(Ok(self.conclude(call.unwrap_or_default(), began, receipt))),
            Ok(Err(error)) => Some(Err(group.engine.block_on(group.fail_transfer(error)))),
            // On a communicator that has failed, a wait stops the transfer and returns at once.
            Err(_) => group.check().is_err().then(|| self.wait_long(ticket)),
        }
    }

    /// Whether this thread's poll follows closely on others that found nothing. That is false for every few polls.
    #[inline]
    pub fn is_hurried() -> bool {
        is_hurried()
    }

    /// Gives all of the job's transfers and calls a turn.
    #[inline]
    pub fn turn(&self) {
        self.0.engine.progress(true);
    }

    /// Waits until `look` has a value, which comes with the rank of the job that it is from if that is known.
    pub fn wait_among<T>(
        &self,
        look: impl FnMut() -> Option<(T, Option<usize>)>,
        sought: impl Fn() -> Sought,
    ) -> Result<T> {
        self.0.wait_among(look, sought)
    }

    /// Makes a test with such a `look`. A run of tests that find nothing is a wait, and can time out.
    #[inline]
    pub fn test<T>(
        &self,
        look: impl FnOnce() -> Option<(T, Option<usize>)>,
        sought: impl FnOnce() -> Sought,
    ) -> Result<Option<T>> {
        self.0.poll(look, sought)
    }

    /// Waits until all of the communicator's sends and receives have finished. Their tickets stay good.
    pub fn wait_for_all(&self, call: &'static str) -> Result<()> {
        let (group, contexts) = (&*self.0, [self.0.tagged_context(), self.0.claimed_context()]);
        let unfinished = || group.engine.endpoint.lock().unfinished_in(contexts);
        let look = || unfinished().map_or(Wait::Ready(()), |peer| group.awaiting_message(peer));
        group.engine.block_on(group.until(Waiting::In(call), look))
    }

    /// Marks a receive as one whose request has been freed, and returns whether it has been matched.
    pub fn orphan(&self, ticket: Ticket) -> bool {
        self.0.engine.endpoint.lock().orphan(ticket)
    }

    /// Takes in what has arrived, and returns whether any such receive of the job has been matched since the last call.
    pub fn has_matched_orphan(&self) -> bool {
        (0..CATCHING_UP).take_while(|_| self.0.engine.progress(false)).count();
        self.0.engine.endpoint.lock().has_matched_orphan()
    }

    /// Whether a turn of one mailbox is a turn of the other.
    #[inline]
    pub fn shares_turns(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.engine, &other.0.engine)
    }

    /// Ends a receive, unless it has been matched. The ticket may be one that is no longer good.
    pub fn cancel(&self, ticket: Ticket) {
        self.0.engine.endpoint.lock().cancel(ticket);
    }

    /// Waits for a message. If it `claims` the message, only a receive of the claim then finds it.
    pub fn probe(&self, wanted: Wanted, claims: bool) -> Result<Probed> {
        self.0.probe(wanted, claims)
    }

    /// A probe that does not wait. If there is no such message it runs `idle`.
    #[inline]
    pub fn try_probe(&self, wanted: Wanted, claims: bool, idle: impl FnOnce()) -> Result<Option<Probed>> {
        self.0.try_probe(wanted, claims, idle)
    }
}
