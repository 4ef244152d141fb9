//! The ranks of one communicator, and whether it has failed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;

use super::Engine;
use crate::engine::calls::comm_state::CommState;
use crate::engine::calls::history::Note;
use crate::engine::calls::summary::Summary;
use crate::engine::health::handle::HealthHandle;
use crate::error::{Error, Result, warn};
use crate::status::clock;

/// The low bits of a context tell a communicator's kinds of traffic apart. Odd contexts use the collectives' credits.
const KINDS_OF_TRAFFIC: u64 = 8;

/// In characters.
const LONGEST_NAME: usize = 256;

/// It lives as long as the communicator or any request on it.
pub(crate) struct Group {
    pub engine: Arc<Engine>,
    pub rank: usize,
    /// The job's rank of each of the communicator's.
    pub members: Arc<[u32]>,
    pub comm_state: Arc<CommState>,
    /// The program's own limit, in place of the setting's.
    pub(in crate::engine) timeout: Mutex<Option<Option<Duration>>>,
    /// Whether several of the program's threads may use its messages at once.
    pub is_threaded: AtomicBool,
    /// The count of the job's [outages](Engine::outages) at which its provider was last taken up.
    pub past_outages: AtomicU64,
}

impl Group {
    /// The context of the communicator that a job starts with.
    pub(in crate::engine) const WORLD: u64 = 0;

    /// `comm_state` is from [`Group::reserve`], and `members` holds this rank.
    pub fn new(engine: Arc<Engine>, comm_state: Arc<CommState>, members: Arc<[u32]>) -> Self {
        let rank =
            members.iter().position(|&member| member as usize == engine.rank).expect("a rank is in its own group");
        engine.health.set_members(&comm_state, members.clone());
        let (timeout, is_threaded, past_outages) = Default::default();
        Self { engine, rank, members, comm_state, timeout, is_threaded, past_outages }
    }

    /// A group made from this one, whose timeout it takes.
    pub fn child(&self, comm_state: Arc<CommState>, members: Arc<[u32]>) -> Self {
        let child = Self::new(self.engine.clone(), comm_state, members);
        *child.timeout.lock() = *self.timeout.lock();
        child.set_name(&format!("{}/{}", self.name(), self.comm_state.history.len()));
        child
    }

    /// Whether a path has been lost since its provider was last taken up.
    #[inline]
    pub fn has_outage(&self) -> bool {
        self.engine.outages() != self.past_outages.load(Relaxed)
    }

    pub fn name(&self) -> String {
        self.comm_state.name.lock().clone()
    }

    pub fn set_name(&self, name: &str) {
        let name: String = name.chars().take(LONGEST_NAME).collect();
        self.engine.trace.iter().for_each(|trace| trace.name(self.comm_state.context, &name));
        *self.comm_state.name.lock() = name;
    }

    pub fn set_timeout(&self, limit: Option<Duration>) {
        *self.timeout.lock() = Some(limit);
    }

    /// The limit on a wait, and what an error calls it.
    pub(in crate::engine) fn timeout(&self) -> (Option<Duration>, &'static str) {
        let own = self.timeout.lock().map(|own| (own, "the communicator's timeout"));
        own.unwrap_or((self.engine.settings.timeout, "ZCOLL_TIMEOUT"))
    }

    /// Opens the context of a communicator made from this one. Its ranks work it out alike, with no exchange.
    pub fn reserve(&self, ordinal: u64, colour: u64) -> Arc<CommState> {
        let hash =
            siphasher::sip::SipHasher13::new_with_keys(self.comm_state.context, ordinal).hash(&colour.to_le_bytes());
        Self::open(&self.engine, hash)
    }

    /// Opens the context that a random number stands for.
    pub fn open(engine: &Engine, random: u64) -> Arc<CommState> {
        engine.health.open(random - random % KINDS_OF_TRAFFIC)
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub fn job_rank(&self, rank: usize) -> usize {
        self.members[rank] as usize
    }

    /// The inverse of `job_rank`.
    pub fn rank_of(&self, job_rank: usize) -> usize {
        match self.members.get(job_rank) {
            Some(&member) if member as usize == job_rank => job_rank,
            _ => self
                .members
                .iter()
                .position(|&member| member as usize == job_rank)
                .expect("only members have the context"),
        }
    }

    pub fn tagged_context(&self) -> u64 {
        self.comm_state.context
    }

    pub fn collective_context(&self) -> u64 {
        self.comm_state.context + 1
    }

    pub fn neighbour_context(&self) -> u64 {
        self.comm_state.context + 5
    }

    pub fn window_context(&self) -> u64 {
        self.comm_state.context + 3
    }

    /// The context of the messages that a matched probe has set aside.
    pub fn claimed_context(&self) -> u64 {
        self.comm_state.context + 4
    }

    pub fn as_owner(&self) -> Arc<dyn crate::transport::shm::Owner> {
        self.comm_state.clone()
    }

    /// Fails if the communicator has.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        if self.comm_state.error.get().is_some() || self.engine.is_inherited() { Err(self.failure()) } else { Ok(()) }
    }

    #[cold]
    fn failure(&self) -> Error {
        self.comm_state.is_reported.store(true, Relaxed);
        let inherited = || Error::Failed("it belongs to the parent of this forked process; call it there".into());
        self.comm_state.error.get().cloned().unwrap_or_else(inherited)
    }

    /// Fails the communicator on every rank, and returns the first error that it had.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        if !self.engine.is_inherited() {
            self.engine.health.fail(&self.comm_state, error);
        }
        self.failure()
    }

    /// Fails the communicator on every rank, for a reason of the program's own.
    pub fn abort(&self, reason: String) {
        if !self.engine.is_inherited() {
            self.engine.health.abort(&self.comm_state, reason);
            self.failure();
        }
    }

    pub fn fail_if_panicking(&self) {
        if std::thread::panicking() {
            self.fail(Error::RankLost { rank: self.engine.rank, how: "panicked".into() });
        }
    }

    /// Records the start of a collective, and returns the digest that its messages carry.
    #[inline]
    pub fn begin(&self, call: &Summary) -> u64 {
        self.comm_state.history.record(call)
    }

    /// Records the start of a send or a receive.
    #[inline(always)]
    pub fn note(&self, note: Note) {
        self.comm_state.notes.record(note, clock::rough_stamp());
    }
}

/// Fails the communicator if a panic, such as one in the idle hook, unwinds through a wait. The other
/// ranks would otherwise go on as if this one were still in its call.
pub(crate) struct Unfinished<'a>(&'a Group, bool);

impl<'a> Unfinished<'a> {
    #[inline]
    pub fn new(group: &'a Group) -> Self {
        Self(group, false)
    }

    #[inline]
    pub fn set(&mut self, is_waiting: bool) {
        self.1 = is_waiting;
    }
}

impl Drop for Unfinished<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.1 {
            self.0.fail_if_panicking();
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.engine.is_inherited() {
            return std::mem::forget(self.engine.clone());
        }
        let (health, is_reported) = (&self.engine.health, self.comm_state.is_reported.load(Relaxed));
        if let Some(error @ Error::Mismatch(_)) = self.comm_state.error.get().filter(|_| !is_reported) {
            warn(format_args!("rank {} drops a communicator on which {error}", self.engine.rank));
        }
        self.fail_if_panicking();
        health.let_go(&self.comm_state);
        self.engine.descriptor_exchange.forget(self.comm_state.context);
        self.engine.endpoint.lock().purge(|context| health.is_open(context - context % KINDS_OF_TRAFFIC));
    }
}

impl Group {
    pub fn health_handle(&self) -> HealthHandle {
        let (health, comm_state) = (self.engine.health.clone(), self.comm_state.clone());
        HealthHandle { rank: self.engine.rank, members: self.members.clone(), health, comm_state }
    }
}
