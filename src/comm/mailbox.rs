//! A communicator's messages under MPI's rules, for the preloaded library.
//!
//! Any number of threads may use it at once, beside the communicator's collectives. Primitives are not compared, and a
//! message that is too long for its receive is cut. A transfer has no task: it goes on in any call, and otherwise on the
//! progress thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::MutexGuard;

use super::Comm;
use super::messages::no_rank;
use crate::datatype::signature::ANY;
use crate::datatype::{Region, View, ViewMut};
use crate::engine::{Group, Pending, Transfers, Wait, Waiting};
use crate::error::{Error, Result};
use crate::memory::Access;
use crate::p2p::{Endpoint, Envelope, Handle, Keys, Manner, Payload, Receipt, Tag};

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
pub struct Ticket(Handle);

#[doc(hidden)]
pub struct Outgoing<'a> {
    pub data: View<'a>,
    pub to: usize,
    pub tag: u32,
    /// Whether it ends only once it has been matched.
    pub is_synchronous: bool,
}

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
    pub source: u32,
    pub tag: u32,
    /// Its whole length, which may be more than there was room for.
    pub len: usize,
    pub is_cancelled: bool,
}

/// The upper half of a tag, which is not matched, has the sender's rank in the communicator.
impl From<Receipt> for Letter {
    #[inline]
    fn from(Receipt { peer, tag, len }: Receipt) -> Self {
        Self { source: (tag >> 32) as u32, tag: tag as u32, len, is_cancelled: peer == Receipt::CANCELLED.peer }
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
    fn endpoint(&self) -> MutexGuard<'_, Endpoint> {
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
        let registry = &self.group.engine.registry;
        match region.len() <= registry.longest_copied {
            true => Keys::None,
            false => registry.register(registry.links_to(peer), region, None, access).0,
        }
    }

    /// Starts a send and a receive, and returns a ticket for each. A short send is over at once, and has none.
    ///
    /// # Safety
    /// Each view's memory stays borrowed until this mailbox has given the outcome of its ticket, or the job has been left.
    #[inline(always)]
    pub unsafe fn start(
        &self,
        send: Option<Outgoing>,
        receive: Option<(ViewMut, Wanted)>,
    ) -> Result<[Option<Ticket>; 2]> {
        self.post(send, receive).map(|posted| posted.1)
    }

    /// Sends and receives, and waits for both.
    #[inline(always)]
    pub fn exchange(&self, send: Option<Outgoing>, receive: Option<(ViewMut, Wanted)>) -> Result<Letter> {
        let (endpoint, [send, receive]) = self.post(send, receive)?;
        match (send, receive) {
            (None, None) => Ok(Letter::default()),
            (Some(only), None) | (None, Some(only)) => self.wait_with(endpoint, only),
            (Some(send), Some(receive)) => {
                let received = self.wait_with(endpoint, receive);
                self.wait(send).and(received)
            }
        }
    }

    #[inline(always)]
    fn post(
        &self,
        send: Option<Outgoing>,
        receive: Option<(ViewMut, Wanted)>,
    ) -> Result<(MutexGuard<'_, Endpoint>, [Option<Ticket>; 2])> {
        self.group.check()?;
        let to = send.as_ref().map(|send| self.job_rank(send.to)).transpose()?;
        let wanted = receive.as_ref().map(|receive| self.envelope(receive.1)).transpose()?;
        let sent_keys = send.as_ref().map(|send| self.keys(to, &send.data.message.region, Access::Read));
        let room_keys =
            receive.as_ref().zip(wanted).map(|(it, of)| self.keys(of.peer, &it.0.message.region, Access::Write));
        let (mut endpoint, mut tickets) = (self.endpoint(), [None; 2]);
        if let (Some(Outgoing { data, tag, is_synchronous, .. }), Some(peer), Some(keys)) = (send, to, sent_keys) {
            let tag = Tag::Is((self.group.rank as u64) << 32 | u64::from(tag));
            let envelope = Envelope { peer: to, context: self.group.tagged_context(), tag, signature: ANY };
            let manner = if is_synchronous { Manner::Synchronous } else { Manner::Standard };
            tickets[0] = endpoint.send_as(manner, peer, envelope, &data.message.region, keys).map(Ticket);
        }
        if let (Some((room, which)), Some(envelope), Some(keys)) = (receive, wanted, room_keys) {
            let handle =
                endpoint.receive_as(Manner::Standard, envelope, Payload { region: room.message.region, keys }, None);
            if let Wanted::Claimed(Claim(own, _)) = which {
                endpoint.restore_tag(handle, own);
            }
            tickets[1] = Some(Ticket(handle));
        }
        Ok((endpoint, tickets))
    }

    /// Waits for a ticket's outcome.
    #[inline]
    pub fn wait(&self, ticket: Ticket) -> Result<Letter> {
        self.wait_with(self.endpoint(), ticket)
    }

    #[inline]
    fn wait_with(&self, mut endpoint: MutexGuard<Endpoint>, ticket: Ticket) -> Result<Letter> {
        let mut polls = None;
        let outcome = loop {
            if let Ok(outcome) = endpoint.take(ticket.0) {
                break Ok(Some(outcome));
            }
            match polls.get_or_insert_with(|| if self.group.engine.may_poll_locked() { POLLS } else { 0 }) {
                0 => break Ok(None),
                left => *left -= 1,
            }
            endpoint.has_had_turn = true;
            match endpoint.progress() {
                Ok(true) => {}
                Ok(false) => std::hint::spin_loop(),
                Err(error) => break Err(error),
            }
        };
        drop(endpoint);
        match outcome {
            Ok(Some(outcome)) => self.conclude(outcome),
            rest => self.wait_long(ticket, rest.err()),
        }
    }

    #[inline(never)]
    fn wait_long(&self, ticket: Ticket, fault: Option<Error>) -> Result<Letter> {
        let engine = &self.group.engine;
        fault.into_iter().for_each(|error| engine.health.fail_all(&error));
        let look = || self.endpoint().take(ticket.0).map_or_else(|peer| self.awaiting(peer), Wait::Ready);
        match engine.block_on(self.group.until(Waiting::In("a send or a receive"), look)) {
            Ok(outcome) => self.conclude(outcome),
            Err(error) => Err(self.abandon(ticket, error)),
        }
    }

    fn awaiting<T>(&self, peer: Option<usize>) -> Wait<T> {
        peer.or(self.is_threaded.then_some(self.group.engine.rank)).map_or(Wait::ForAnyone, Wait::For)
    }

    #[inline]
    fn conclude(&self, outcome: Result<Receipt>) -> Result<Letter> {
        outcome.map(Letter::from).map_err(|error| self.fail(error))
    }

    #[cold]
    fn fail(&self, error: Error) -> Error {
        self.group.engine.block_on(self.group.fail_transfer(error))
    }

    /// Stops a transfer of a communicator that has failed.
    #[cold]
    fn abandon(&self, ticket: Ticket, error: Error) -> Error {
        let outcome = self.endpoint().take(ticket.0);
        if let Err(peer) = outcome {
            Transfers::new(&self.group, &mut Pending::default(), 0).keep(ticket.0, peer, false);
        }
        error
    }

    /// A ticket's outcome, if it has one by now. Nothing is given a turn.
    #[inline]
    pub fn look(&self, ticket: Ticket) -> Option<Result<Letter>> {
        let outcome = self.endpoint().take(ticket.0);
        match outcome {
            Ok(outcome) => Some(self.conclude(outcome)),
            Err(_) => self.group.check().err().map(|error| Err(self.abandon(ticket, error))),
        }
    }

    /// Gives all of the job's transfers and calls a turn.
    #[inline]
    pub fn turn(&self) {
        self.group.engine.progress(true);
    }

    /// Does that until `look` has a value.
    pub fn turn_until<T>(&self, look: impl FnMut() -> Option<T>) -> T {
        self.group.engine.drive(true, None, look).expect("there is no time limit")
    }

    /// Whether a turn of one is a turn of the other.
    #[inline]
    pub fn shares_turns(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.group.engine, &other.group.engine)
    }

    /// Ends a receive, unless it has been matched. The ticket may be one that is no longer good.
    pub fn cancel(&self, ticket: Ticket) {
        self.endpoint().cancel(ticket.0);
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
        self.group.engine.block_on(self.group.until(Waiting::In("a probe"), look)).map(Some)
    }
}
