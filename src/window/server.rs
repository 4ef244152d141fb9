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
use crate::engine::{HealthHandle, Outlet, Service};
use crate::error::{Error, Result, refuse};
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
    pub room: Region<'static>,
    /// The bytes fetched, or 1 for a flush that has been answered.
    pub received: usize,
}

pub(super) struct Server {
    shared: Arc<Shared>,
    health_handle: HealthHandle,
    tally: Arc<Tally>,
    /// Whether other ranks' devices have the key to the memory.
    is_registered: bool,
    types: HashMap<usize, Held>,
    /// Requests that wait, in order, until a rank of this node lets go of the window.
    put_off: VecDeque<(usize, Vec<u8>)>,
    replies: VecDeque<(usize, Vec<u8>)>,
    /// On the first rank, how many ranks have dropped the window.
    drops: usize,
    has_reported: bool,
    end: Option<Instant>,
}

impl Server {
    pub fn new(shared: Arc<Shared>, health_handle: HealthHandle, tally: Arc<Tally>, is_registered: bool) -> Self {
        let (types, put_off, replies) = Default::default();
        Self {
            shared,
            health_handle,
            tally,
            is_registered,
            types,
            put_off,
            replies,
            drops: 0,
            has_reported: false,
            end: None,
        }
    }

    /// Returns `false` if another rank holds the window.
    fn access(&mut self, peer: usize, lead: &Lead, input: &[u8]) -> Result<bool> {
        let (own, Lead { at, len, .. }) = (&self.shared.own.mapped, *lead);
        let access = own.check(&lead.terms, self.types.entry(peer).or_default().get(lead.slot)?)?;
        let is_within = at.checked_add(len).is_some_and(|end| end <= access.region.len());
        let is_whole = at.is_multiple_of(access.unit) && len.is_multiple_of(access.unit);
        if !is_within || !is_whole || input.len() != access.input_len(len) {
            refuse!(Argument, "a packet does not fit its access");
        }
        let _held = match own.latch().take(self.health_handle.rank()) {
            Ok(held) => held,
            // The origin hears of a failure as this rank did, with its first cause.
            Err(_) if self.health_handle.has_failed() => return Ok(true),
            Err(Refusal::HeldBy(_)) => return Ok(false),
            Err(Refusal::Closed) => refuse!(Failed, "the window is closed"),
        };
        let mut reply = (lead.terms.fetches != 0).then(|| {
            let mut reply = Lead { at, ..Lead::of(FETCHED) }.followed_by(&[]);
            reply.resize(LEAD + len, 0);
            reply
        });
        let old = reply.as_deref_mut().map(Region::exclusive);
        access.apply(at, len, (&Region::shared(input), 0), old.as_ref().map(|old| (old, LEAD)))?;
        self.replies.extend(reply.map(|reply| (peer, reply)));
        Ok(true)
    }

    /// Returns `false` if the packet has to wait.
    fn deal_with(&mut self, peer: usize, packet: &[u8]) -> bool {
        let (lead, rest) = packet.split_at(LEAD);
        self.act_on(peer, &bytemuck::pod_read_unaligned(lead), rest).unwrap_or_else(|error| {
            self.replies.push_back((peer, Lead::of(REFUSED).followed_by(error.to_string().as_bytes())));
            true
        })
    }

    fn act_on(&mut self, peer: usize, lead: &Lead, rest: &[u8]) -> Result<bool> {
        match lead.kind {
            DEFINE => self.types.entry(peer).or_default().define(lead.slot, lead.terms.len, rest)?,
            ACCESS => return self.access(peer, lead, rest),
            FLUSH => self.replies.push_back((peer, Lead::of(FLUSHED).followed_by(&[]))),
            FETCHED | FLUSHED => {
                if let Some(awaited) = self.shared.awaited.lock().get_mut(&peer) {
                    awaited.room.unpack(lead.at, rest);
                    awaited.received += rest.len().max(1);
                }
            }
            // The origin made the same checks, so the two ends no longer agree on what the window is.
            REFUSED => self.health_handle.fail(Error::Failed(format!(
                "rank {peer} of the job refused an access, and changed nothing: {}",
                String::from_utf8_lossy(rest)
            ))),
            DROPPED => self.count_drop(),
            _ => self.end = Some(Instant::now()),
        }
        Ok(true)
    }

    fn count_drop(&mut self) {
        self.drops += 1;
        if self.drops == self.health_handle.members().len() {
            for &rank in &self.health_handle.members()[1..] {
                self.replies.push_back((rank as usize, Lead::of(RELEASE).followed_by(&[])));
                self.health_handle.wake(rank as usize);
            }
            self.end = Some(Instant::now());
        }
    }

    fn wind_down(&mut self) {
        let first = self.health_handle.members()[0] as usize;
        if self.health_handle.has_failed() || self.health_handle.is_gone(first) {
            self.replies.clear();
            self.end = Some(Instant::now() + if self.is_registered { DRAIN } else { Duration::ZERO });
        } else if std::mem::replace(&mut self.has_reported, true) {
            // It waits for the release.
        } else if first == self.health_handle.rank() {
            self.count_drop();
        } else {
            self.replies.push_back((first, Lead::of(DROPPED).followed_by(&[])));
            self.health_handle.wake(first);
        }
    }
}

impl Service for Server {
    fn receive(&mut self, peer: usize, payload: &[u8]) {
        let Some((lead, rest)) = payload.split_at_checked(LEAD) else { return };
        self.tally.staged_bytes.add(rest.len());
        let is_request = matches!(bytemuck::pod_read_unaligned::<Lead>(lead).kind, DEFINE | ACCESS | FLUSH);
        if (is_request && !self.put_off.is_empty()) || !self.deal_with(peer, payload) {
            self.put_off.push_back((peer, payload.into()));
        }
    }

    fn advance(&mut self, outlet: Outlet) -> bool {
        while let Some((peer, packet)) = self.put_off.pop_front() {
            if !self.deal_with(peer, &packet) {
                self.put_off.push_front((peer, packet));
                break;
            }
        }
        if self.end.is_none() && self.shared.dropped.load(Acquire) {
            self.wind_down();
        }
        // A peer with no room holds up only its own replies. One that cannot be reached finds out by waiting.
        let mut blocked = Vec::new();
        self.replies.retain(|(peer, reply)| {
            let waits =
                blocked.contains(peer) || (outlet(*peer, reply) == Ok(false) && !self.health_handle.is_gone(*peer));
            blocked.extend(Some(*peer).filter(|peer| waits && !blocked.contains(peer)));
            waits
        });
        !(self.replies.is_empty() && self.end.is_some_and(|end| Instant::now() >= end))
    }

    fn leave(&mut self) {
        if self.shared.locks_held.load(Relaxed) > 0 {
            self.health_handle
                .fail(Error::RankLost { rank: self.health_handle.rank(), how: "exited while it held a lock".into() });
        }
    }
}
