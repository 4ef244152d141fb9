//! The members of a board. Each one's cells are looked for when they are first needed, so a rank that only
//! posts waits for nobody.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, OnceLock};

use super::arena::Arena;
use super::cells::Cells;
use crate::error::{Error, Result};

/// The communicator whose board it is.
pub(crate) trait Owner: Send + Sync {
    fn has_failed(&self) -> bool;
}

pub(super) struct Member {
    /// In the job.
    pub rank: usize,
    cells: OnceLock<Cells>,
}

/// It outlives the board for as long as the rank's cells or slots hold posts of it.
pub(super) struct Roster {
    pub own: Cells,
    pub place: usize,
    pub members: Vec<Member>,
    owner: Arc<dyn Owner>,
    /// What has kept a member's cells from being found.
    pub fault: OnceLock<Error>,
}

/// A rank's cells on a board, once it has opened them.
fn search(arena: &Arena, rank: usize, key: u64) -> Result<Option<Cells>> {
    let mut offset = arena.bucket(rank, key).load(Acquire);
    while offset != 0 {
        let (mapping, at) = arena.locate(offset as usize)?;
        let [found, _, next] = Cells::head_at(mapping, at);
        if found.load(Acquire) == key {
            return Ok(Some(Cells { mapping: mapping.clone(), at, key }));
        }
        offset = next.load(Relaxed);
    }
    Ok(None)
}

impl Roster {
    pub fn new(own: Cells, place: usize, ranks: impl Iterator<Item = usize>, owner: Arc<dyn Owner>) -> Self {
        let members = ranks.map(|rank| Member { rank, cells: OnceLock::new() }).collect();
        Self { own, place, members, owner, fault: OnceLock::new() }
    }

    #[inline]
    pub fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&place| place != self.place)
    }

    #[inline(always)]
    pub fn cells(&self, place: usize, arena: &Arena) -> Option<&Cells> {
        self.members[place].cells.get().or_else(|| self.find(place, arena))
    }

    #[cold]
    fn find(&self, place: usize, arena: &Arena) -> Option<&Cells> {
        let Member { rank, cells } = &self.members[place];
        let found = search(arena, *rank, self.own.key).map_err(|error| self.fault.set(error)).ok()??;
        Some(cells.get_or_init(|| found))
    }

    /// Lets the others use their cells again, which is safe only once they have all been found.
    pub fn close(&self, arena: &Arena) {
        if self.others().all(|place| self.cells(place, arena).is_some()) {
            self.own.close();
        }
    }

    /// Whether no member will read this rank's posts before a round. If the communicator has failed, they are taken back.
    pub fn is_read(&self, round: u64, arena: &Arena, is_gone: impl Fn(usize) -> bool) -> bool {
        if self.owner.has_failed() {
            self.own.revoke();
        }
        let is_past = |place| self.cells(place, arena).is_some_and(|cells| cells.is_past(round));
        !self.own.held() || self.others().all(|place| is_past(place) || is_gone(self.members[place].rank))
    }
}
