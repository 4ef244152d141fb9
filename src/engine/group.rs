//! The ranks of one communicator, and whether it has failed.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::{Engine, Standing, Summary};
use crate::error::{Error, Result};
use crate::transport::control::{Notice, Subject};

/// The low bits of a context tell a communicator's kinds of traffic apart.
const KINDS_OF_TRAFFIC: u64 = 4;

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
        self.engine.health.open(hash - hash % KINDS_OF_TRAFFIC)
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

    /// Fails if the communicator has.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.standing.error.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Fails the communicator on every rank, and returns the first error that it had.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        self.engine.health.fail(&self.standing, error)
    }

    /// Records the start of a collective, and returns the digest that its messages carry.
    #[inline]
    pub fn begin(&self, call: &Summary) -> u64 {
        self.standing.history.record(call)
    }

    pub fn send_board(&self, rank: usize, descriptor: OwnedFd) {
        self.engine.control.pass(
            self.job_rank(rank),
            Notice::new(Subject::Board, self.standing.context, ()),
            descriptor,
        );
    }

    pub fn take_board(&self) -> Option<Result<OwnedFd>> {
        self.standing.board.lock().take()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let health = &self.engine.health;
        if std::thread::panicking() && self.size() > 1 {
            self.fail(Error::RankLost { rank: self.engine.rank, how: "panicked".into() });
        }
        health.close(&self.standing);
        self.engine.endpoint.lock().purge(|context| health.is_open(context - context % KINDS_OF_TRAFFIC));
    }
}
