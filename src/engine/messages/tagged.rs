//! A program's own messages: sending, receiving and probing by source and tag. Every binding comes through here.
//!
//! The upper half of a message's tag is not matched, and carries the sender's rank in the communicator.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::datatype::Region;
use crate::datatype::signature::ANY;
use crate::engine::calls::history::Note;
use crate::engine::health::waits::Waiting;
use crate::engine::rank::group::Group;
use crate::engine::waiting::stall::Wait;
use crate::engine::waiting::vigil::Sought;
use crate::error::{Error, Result};
use crate::p2p::{Envelope, Keys, Options, Payload, Receipt, Tag, Ticket};
use crate::status::clock;

/// Which message a receive takes. It is two whole words, so that it stays in registers.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Wanted {
    /// The lower half is a rank of the communicator, or all ones if any will do. The upper half is the claim.
    source: u64,
    /// All ones if any will do.
    tag: u64,
}

impl Wanted {
    /// The first message with this source and this tag, where `None` takes any.
    #[inline]
    pub fn first(from: Option<usize>, tag: Option<u32>) -> Self {
        let source = from.map_or(u32::MAX, |rank| rank.min(u32::MAX as usize - 1) as u32);
        Self { source: source.into(), tag: tag.map_or(u64::MAX, u64::from) }
    }

    /// The message that a matched probe has set aside under the tag `claim`.
    fn claimed(letter: Letter, claim: u32) -> Self {
        let first = Self::first(Some(letter.source), Some(letter.tag));
        Self { source: first.source | u64::from(claim) << 32, ..first }
    }

    #[inline]
    pub(crate) fn source(self) -> Option<usize> {
        Some(self.source as u32).filter(|&rank| rank != u32::MAX).map(|rank| rank as usize)
    }

    #[inline]
    fn tag(self) -> Option<u32> {
        self.tag.try_into().ok()
    }

    /// It is 0 unless the message has been claimed.
    #[inline]
    fn claim(self) -> u32 {
        (self.source >> 32) as u32
    }
}

/// A message as its receive finds it. For a send it means nothing.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Letter {
    pub source: usize,
    pub tag: u32,
    /// The message's whole length, which may be more than there was room for.
    pub len: usize,
    pub is_cancelled: bool,
}

impl From<Receipt> for Letter {
    #[inline]
    fn from(receipt @ Receipt { tag, len, .. }: Receipt) -> Self {
        Self { source: (tag >> 32) as usize, tag: tag as u32, len, is_cancelled: receipt.is_cancelled() }
    }
}

/// A message that a probe has found.
#[doc(hidden)]
pub struct Probed {
    pub letter: Letter,
    /// What to receive, if the probe has claimed the message.
    pub claim: Option<Wanted>,
    pub(crate) signature: u64,
}

#[inline]
fn whole_tag(source: usize, tag: u32) -> u64 {
    (source as u64) << 32 | u64::from(tag)
}

/// Ranks are those of the communicator, and have been [checked](Self::check_rank).
impl Group {
    #[inline(always)]
    pub fn check_rank(&self, rank: Option<usize>) -> Result<()> {
        match rank {
            Some(rank) if rank >= self.size() => Err(self.no_rank(rank)),
            _ => Ok(()),
        }
    }

    #[cold]
    fn no_rank(&self, rank: usize) -> Error {
        Error::Argument(format!("there is no rank {rank}; the ranks are 0 to {}", self.size() - 1))
    }

    /// Starts a send. There is no ticket if it has finished on the spot.
    #[inline(always)]
    pub fn send(
        &self,
        (to, tag, signature): (usize, u32, u64),
        options: Options,
        region: &Region<'static>,
        keys: impl FnOnce() -> Keys,
    ) -> Option<Ticket> {
        let (peer, whole) = (self.job_rank(to), Tag::Is(whole_tag(self.rank, tag)));
        let envelope = Envelope { peer: Some(peer), context: self.tagged_context(), tag: whole, signature };
        let ticket = self.engine.endpoint.lock().send(peer, (envelope, options), region, keys);
        self.note(Note { is_send: true, peer: Some(peer), tag: Some(tag), len: region.len() });
        ticket
    }

    /// Starts a receive into a payload of `len` bytes. A caller that `stays` waits for it at once.
    #[inline(always)]
    pub fn receive(
        &self,
        (wanted, signature): (Wanted, u64),
        options: Options,
        (len, payload): (usize, impl FnOnce() -> Payload<'static>),
        stays: bool,
    ) -> Ticket {
        let envelope = self.envelope(wanted, signature);
        self.note(Note { is_send: false, peer: envelope.peer, tag: wanted.tag(), len });
        let mut endpoint = self.engine.endpoint.lock();
        let ticket = endpoint.receive((envelope, options), payload, None, stays);
        if wanted.claim() != 0 {
            endpoint.restore_tag(ticket, whole_tag(wanted.source().unwrap_or(0), wanted.tag().unwrap_or(0)));
        }
        ticket
    }

    #[inline(always)]
    fn envelope(&self, wanted: Wanted, signature: u64) -> Envelope {
        let (context, tag) = match wanted.claim() {
            0 => (self.tagged_context(), wanted.tag()),
            claim => (self.claimed_context(), Some(claim)),
        };
        let peer = wanted.source().map(|rank| self.job_rank(rank));
        Envelope { peer, context, tag: tag.map_or(Tag::Any, |tag| Tag::Is(tag.into())), signature }
    }

    /// What a receive or a probe waits for, given its source in the job. Another thread may yet send or cancel it.
    pub fn awaiting_message<T>(&self, peer: Option<usize>) -> Wait<T> {
        if self.is_threaded.load(Relaxed) { Wait::UnlessEnded(peer) } else { peer.map_or(Wait::ForAnyone, Wait::For) }
    }

    /// The first such message that has come, and its sender's rank in the job. If it `claims` the message, only a
    /// receive of the claim then finds it.
    fn find(&self, wanted: &Envelope, claims: bool) -> Option<(Probed, usize)> {
        static CLAIMS: AtomicU32 = AtomicU32::new(0);
        let mut endpoint = self.engine.endpoint.lock();
        let (receipt, signature) = endpoint.probe(wanted)?;
        let letter = Letter::from(receipt);
        let claim = claims.then(|| {
            let claim = CLAIMS.fetch_add(1, Relaxed) | 1 << 31;
            endpoint.readdress(wanted, self.claimed_context(), claim.into());
            Wanted::claimed(letter, claim)
        });
        Some((Probed { letter, claim, signature }, receipt.peer))
    }

    #[inline]
    fn probed_for(&self, wanted: Wanted) -> Result<Envelope> {
        self.check_rank(wanted.source())?;
        self.check().map(|()| self.envelope(wanted, ANY))
    }

    /// Waits for a message, and leaves it where it is.
    pub fn probe(&self, wanted: Wanted, claims: bool) -> Result<Probed> {
        let envelope = self.probed_for(wanted)?;
        let look = || match self.find(&envelope, claims) {
            Some((found, source)) => Wait::Received(found, source),
            None => self.awaiting_message(envelope.peer),
        };
        self.engine.block_on(self.until(Waiting::Message("probe", wanted.tag()), look))
    }

    /// A probe that does not wait. If there is no such message it runs `idle`, which counts as time in the probe.
    #[inline]
    pub fn try_probe(&self, wanted: Wanted, claims: bool, idle: impl FnOnce()) -> Result<Option<Probed>> {
        let (envelope, mut probed) = (self.probed_for(wanted)?, None);
        // What has been found stays out of the values that are passed up, since moving those would stall an empty probe.
        let find = || self.find(&envelope, claims).map(|(found, source)| (probed = Some(found), Some(source)));
        let look = || self.engine.drive(true, Some(Duration::ZERO), find).ok_or_else(idle).ok();
        let ranks = || Vec::from_iter(envelope.peer);
        let sought = || Sought { call: "probe", tag: wanted.tag(), ranks: ranks(), is_first_of_all: false };
        Ok(self.poll(look, sought)?.and(probed))
    }

    /// The start of a message's call, if it is to be traced.
    #[inline]
    pub fn start_of_trace(&self) -> Option<u64> {
        self.engine.trace.as_ref().map(|_| clock::ticks())
    }

    /// Enters a message's call in the trace as it ends. Its peer is a rank of the job.
    #[inline(never)]
    pub fn trace_message(&self, call: &'static str, began: u64, len: usize, peer: Option<usize>) {
        let engine = &self.engine;
        let is_near = peer.is_some_and(|peer| engine.nodes[peer] == engine.nodes[engine.rank]);
        let fabric = (!is_near).then(|| engine.fabric.name());
        engine.trace.iter().for_each(|trace| trace.message(self.tagged_context(), (call, fabric), began, len, peer));
    }
}
