//! The ranks of one communicator, and whether it has failed.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Engine, Standing, Summary, Wait, Waiting};
use crate::descriptors;
use crate::error::{Error, Result, warn};
use crate::memory::Segment;
use crate::transport::control::{Notice, Subject};

/// The low bits of a context tell a communicator's kinds of traffic apart.
const KINDS_OF_TRAFFIC: u64 = 4;

/// A node's segments are handed down a tree of this many branches, which bounds a rank's connections.
const HEIRS: usize = 32;

/// Those of a node's `ranks`, which are in order, that get its segments from `rank`.
pub(super) fn heirs(ranks: &[usize], rank: usize) -> &[usize] {
    ranks[1..].chunks(HEIRS).nth(ranks.partition_point(|&other| other < rank)).unwrap_or_default()
}

/// It lives as long as the communicator or any request on it.
pub(crate) struct Group {
    pub engine: Arc<Engine>,
    pub rank: usize,
    /// The job's rank of each of the communicator's.
    pub members: Arc<[u32]>,
    pub(super) standing: Arc<Standing>,
}

impl Group {
    /// The context of the communicator that a job starts with.
    pub(super) const WORLD: u64 = 0;

    /// `standing` is from [`Group::reserve`], and `members` holds this rank.
    pub fn new(engine: Arc<Engine>, standing: Arc<Standing>, members: Arc<[u32]>) -> Self {
        let rank =
            members.iter().position(|&member| member as usize == engine.rank).expect("a rank is in its own group");
        engine.health.set_members(&standing, members.clone());
        Self { engine, rank, members, standing }
    }

    /// Opens the context of a communicator made from this one. Its ranks work it out alike, with no exchange.
    pub fn reserve(&self, ordinal: u64, colour: u64) -> Arc<Standing> {
        let hash =
            siphasher::sip::SipHasher13::new_with_keys(self.standing.context, ordinal).hash(&colour.to_le_bytes());
        Self::open(&self.engine, hash)
    }

    /// Opens the context that a random number stands for.
    pub fn open(engine: &Engine, random: u64) -> Arc<Standing> {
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
        self.standing.context
    }

    pub fn collective_context(&self) -> u64 {
        self.standing.context + 1
    }

    pub fn neighbour_context(&self) -> u64 {
        self.standing.context + 2
    }

    pub fn window_context(&self) -> u64 {
        self.standing.context + 3
    }

    /// Fails if the communicator has.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.standing.error.get().is_some() || self.engine.is_inherited() { Err(self.failure()) } else { Ok(()) }
    }

    #[cold]
    fn failure(&self) -> Error {
        self.standing.is_reported.store(true, Relaxed);
        let inherited = || Error::Failed("it belongs to the parent of this forked process; call it there".into());
        self.standing.error.get().cloned().unwrap_or_else(inherited)
    }

    /// Fails the communicator on every rank, and returns the first error that it had.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        if !self.engine.is_inherited() {
            self.engine.health.fail(&self.standing, error);
        }
        self.failure()
    }

    pub fn fail_if_panicking(&self) {
        if std::thread::panicking() {
            self.fail(Error::RankLost { rank: self.engine.rank, how: "panicked".into() });
        }
    }

    /// Records the start of a collective, and returns the digest that its messages carry.
    #[inline]
    pub fn begin(&self, call: &Summary) -> u64 {
        self.standing.history.record(call)
    }

    /// Collective among `neighbours`, the ranks of this node: the first makes a segment, and all map it.
    pub async fn share(&self, neighbours: &[usize], len: usize) -> Result<Segment> {
        let (segment, descriptor) = match neighbours.partition_point(|&rank| rank < self.rank).checked_sub(1) {
            None => Segment::create(len)?,
            Some(before) => {
                let giver = self.job_rank(neighbours[before / HEIRS]);
                let look = || self.standing.boards.lock().remove(&giver).map_or(Wait::For(giver), Wait::Ready);
                let descriptor = self.until(Waiting::Collective, look).await??;
                (Segment::open(&descriptor)?, descriptor)
            }
        };
        for &rank in heirs(neighbours, self.rank) {
            let notice = Notice::new(Subject::Board, self.standing.context, ());
            self.engine.control.pass(self.job_rank(rank), notice, descriptors::duplicate(&descriptor)?);
        }
        Ok(segment)
    }

    /// The heap of a rank of the job, which that rank has lent or is about to.
    pub async fn heap_of(&self, job_rank: usize) -> Result<Arc<OwnedFd>> {
        let look = || self.engine.health.heap_of(job_rank).map_or(Wait::For(job_rank), Wait::Ready);
        self.until(Waiting::Collective, look).await?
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
        let (health, is_reported) = (&self.engine.health, self.standing.is_reported.load(Relaxed));
        if let Some(error @ Error::Mismatch(_)) = self.standing.error.get().filter(|_| !is_reported) {
            warn(format_args!("rank {} drops a communicator on which {error}", self.engine.rank));
        }
        self.fail_if_panicking();
        health.close(&self.standing);
        self.engine.endpoint.lock().purge(|context| health.is_open(context - context % KINDS_OF_TRAFFIC));
    }
}
