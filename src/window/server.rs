//! A window's end of its packets: it carries out other ranks' accesses, and takes in their answers.
//!
//! It outlives the window until every rank has dropped its own, so that dropping waits for nobody
//! and a slower rank still finds the memory there.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::memory::Exposed;
use super::packet::*;
use super::types::Held;
use crate::counters::Tally;
use crate::datatype::Region;
use crate::engine::Witness;
use crate::error::{Error, Result, refuse};
use crate::p2p::{Outlet, Service};
use crate::transport::shm::Refusal;

/// After a failure, reads and writes that other devices have posted get this long to end.
/// One that met a revoked key would break a queue pair that other communicators use.
const DRAIN: Duration = Duration::from_secs(1);

/// What the origin's side and the server share.
pub(super) struct Shared {
    pub own: Exposed,
    /// By the job's rank of the target, for the one operation at a time that waits for it.
    pub awaited: Mutex<HashMap<usize, Awaited>>,
    pub locks_held: AtomicUsize,
    pub dropped: AtomicBool,
}

#[derive(Default)]
pub(super) struct Awaited {
    /// Where fetched bytes go.
    pub room: Region,
    /// The bytes fetched, or 1 for a flush that has been answered.
    pub received: usize,
}

pub(super) struct Server {
    shared: Arc<Shared>,
    witness: Witness,
    /// Whether other ranks' devices have the key to the memory.
    is_registered: bool,
    types: HashMap<usize, Held>,
    replies: VecDeque<(usize, Vec<u8>)>,
    /// On the first rank, how many ranks have dropped the window.
    drops: usize,
    has_reported: bool,
    end: Option<Instant>,
}

impl Server {
    pub fn new(shared: Arc<Shared>, witness: Witness, is_registered: bool) -> Self {
        let (types, replies) = Default::default();
        Self { shared, witness, is_registered, types, replies, drops: 0, has_reported: false, end: None }
    }

    fn access(&mut self, peer: usize, lead: &Lead, input: &[u8]) -> Result<()> {
        let (own, Lead { at, len, .. }) = (&self.shared.own.mapped, *lead);
        let access = own.check(&lead.terms, self.types.entry(peer).or_default().get(lead.slot)?)?;
        let is_within = at.checked_add(len).is_some_and(|end| end <= access.region.len());
        let is_whole = at.is_multiple_of(access.unit) && len.is_multiple_of(access.unit);
        if !is_within || !is_whole || input.len() != access.input_len(len) {
            refuse!(Argument, "a packet does not fit its access");
        }
        let mut reply = (lead.terms.fetches != 0).then(|| {
            let mut reply = Lead { at, ..Lead::of(FETCHED) }.followed_by(&[]);
            reply.resize(LEAD + len, 0);
            reply
        });
        let _held = loop {
            match own.latch().take(self.witness.rank()) {
                Ok(held) => break held,
                Err(Refusal::HeldBy(_)) if !self.witness.has_failed() => std::thread::yield_now(),
                Err(_) => refuse!(Failed, "the window is closed"),
            }
        };
        Region::lend(input, |input| match &mut reply {
            Some(reply) => Region::lend_mut(reply, |old| access.apply(at, len, (input, 0), Some((old, LEAD)))),
            None => access.apply(at, len, (input, 0), None),
        })?;
        self.replies.extend(reply.map(|reply| (peer, reply)));
        Ok(())
    }

    fn act_on(&mut self, peer: usize, lead: &Lead, rest: &[u8]) -> Result<()> {
        match lead.kind {
            DEFINE => self.types.entry(peer).or_default().define(lead.slot, lead.terms.len, rest)?,
            ACCESS => self.access(peer, lead, rest)?,
            FLUSH => self.replies.push_back((peer, Lead::of(FLUSHED).followed_by(&[]))),
            FETCHED | FLUSHED => {
                if let Some(awaited) = self.shared.awaited.lock().get_mut(&peer) {
                    awaited.room.unpack(lead.at, rest);
                    awaited.received += rest.len().max(1);
                }
            }
            // The origin made the same checks, so the two ends no longer agree on what the window is.
            REFUSED => self.witness.fail(Error::Failed(format!(
                "rank {peer} of the job refused an access, and changed nothing: {}",
                String::from_utf8_lossy(rest)
            ))),
            DROPPED => self.count_drop(),
            _ => self.end = Some(Instant::now()),
        }
        Ok(())
    }

    fn count_drop(&mut self) {
        self.drops += 1;
        if self.drops == self.witness.members().len() {
            for &rank in &self.witness.members()[1..] {
                self.replies.push_back((rank as usize, Lead::of(RELEASE).followed_by(&[])));
                self.witness.wake(rank as usize);
            }
            self.end = Some(Instant::now());
        }
    }

    fn wind_down(&mut self) {
        let first = self.witness.members()[0] as usize;
        if self.witness.has_failed() || self.witness.is_gone(first) {
            self.replies.clear();
            self.end = Some(Instant::now() + if self.is_registered { DRAIN } else { Duration::ZERO });
        } else if std::mem::replace(&mut self.has_reported, true) {
            // It waits for the release.
        } else if first == self.witness.rank() {
            self.count_drop();
        } else {
            self.replies.push_back((first, Lead::of(DROPPED).followed_by(&[])));
            self.witness.wake(first);
        }
    }
}

impl Service for Server {
    fn receive(&mut self, peer: usize, payload: &[u8], tally: &Tally) {
        let Some((lead, rest)) = payload.split_at_checked(LEAD) else { return };
        tally.staged_bytes.add(rest.len());
        if let Err(error) = self.act_on(peer, &bytemuck::pod_read_unaligned(lead), rest) {
            self.replies.push_back((peer, Lead::of(REFUSED).followed_by(error.to_string().as_bytes())));
        }
    }

    fn advance(&mut self, outlet: Outlet) -> bool {
        if self.end.is_none() && self.shared.dropped.load(Acquire) {
            self.wind_down();
        }
        // A peer with no room holds up only its own replies. One that cannot be reached finds out by waiting.
        let mut blocked = Vec::new();
        self.replies.retain(|(peer, reply)| {
            let waits = blocked.contains(peer) || (outlet(*peer, reply) == Ok(false) && !self.witness.is_gone(*peer));
            blocked.extend(Some(*peer).filter(|peer| waits && !blocked.contains(peer)));
            waits
        });
        !(self.replies.is_empty() && self.end.is_some_and(|end| Instant::now() >= end))
    }

    fn leave(&mut self) {
        if self.shared.locks_held.load(Relaxed) > 0 {
            self.witness.fail(Error::RankLost { rank: self.witness.rank(), how: "exited while it held a lock".into() });
        }
    }
}
