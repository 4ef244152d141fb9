//! The ranks that are out of the job, and whether each is known to have ended.
//!
//! One that has only been given up may go on running beyond a split of the network. It is never heard again, and never
//! counts as ended, whatever is seen of it later.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};

use super::Health;
use crate::error::Error;
use crate::transport::control::{Fate, Notice, Subject, fixed, unfixed};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Departure {
    /// It has exited, as this rank has seen or been told.
    Exited,
    Died,
    /// Its process was found to have ended only after some rank had been given up. It may have finished the job on
    /// the other side of a split that has since healed.
    Unseen,
    GivenUp,
}

#[derive(Default)]
pub(crate) struct Losses {
    pub gone: HashMap<usize, Departure>,
    /// For those whose going fails their communicators.
    pub errors: HashMap<usize, Error>,
    is_any_given_up: bool,
}

impl Losses {
    pub fn among(&self, members: &[u32]) -> Option<&Error> {
        let is_any = |rank: &&u32| !self.errors.is_empty() && self.errors.contains_key(&(**rank as usize));
        members.iter().find(is_any).map(|&rank| &self.errors[&(rank as usize)])
    }
}

/// A loss as it is flooded.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Obituary {
    rank: u32,
    has_died: u32,
    how: [u8; 488],
}

impl Health {
    /// The rank and its host, in words.
    pub fn name_of(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.control.host_of(rank))
    }

    pub fn note_fate(&self, rank: usize, fate: Fate) {
        let (here, host) = (self.name_of(self.control.rank), || self.control.host_of(rank));
        match fate {
            Fate::Exited | Fate::Absent => {
                let losses = &mut self.state.lock().losses;
                let is_unseen = fate == Fate::Absent && losses.is_any_given_up && !self.control.is_local(rank);
                losses.gone.entry(rank).or_insert(if is_unseen { Departure::Unseen } else { Departure::Exited });
            }
            Fate::Died => self.proclaim(rank, Departure::Died, "was killed or has crashed"),
            Fate::Silent => self.proclaim(
                rank,
                Departure::GivenUp,
                &format!("is cut off: {} does not answer {here} or any other", host()),
            ),
            Fate::Unreachable => self.part_from(rank, rank.max(self.control.rank), "no interface gets through"),
            Fate::Apart => {
                let how = format!("on {} is cut off from {here}; check the links of both hosts", host());
                self.bury(rank, Departure::GivenUp, &how);
                // The others may not take it for lost, but what they do with these two has failed all the same.
                let all = Vec::from_iter(self.state.lock().open.values().cloned());
                all.iter().for_each(|comm_state| self.spread(comm_state));
            }
        }
    }

    /// No path joins this rank to a peer, though both live. So one of the two has to go.
    pub fn part_from(&self, peer: usize, loser: usize, why: &str) {
        let [here, there] = [self.control.rank, peer].map(|rank| self.name_of(rank));
        let how = format!(
            "is cut off: {here} has found no path to {there}, and {why}; check those links and their MTU, or raise ZCOLL_RECONNECT_TIMEOUT"
        );
        self.proclaim(loser, Departure::GivenUp, &how);
    }

    pub fn hear_of_loss(&self, notice: &Notice) {
        let Obituary { rank, has_died, how } = notice.value();
        self.proclaim(rank as usize, if has_died == 1 { Departure::Died } else { Departure::GivenUp }, &unfixed(&how));
    }

    /// Buries a rank everywhere. If it is this one, every other is lost to it.
    fn proclaim(&self, rank: usize, departure: Departure, how: &str) {
        if self.state.lock().losses.errors.contains_key(&rank) {
            return;
        }
        let obituary = Obituary { rank: rank as u32, has_died: (departure == Departure::Died).into(), how: fixed(how) };
        self.control.flood(Notice::new(Subject::Lost, 0, obituary));
        if rank == self.control.rank && departure == Departure::GivenUp {
            let error = Error::RankLost { rank, how: how.into() };
            (0..self.control.size()).filter(|&other| other != rank).for_each(|it| self.lose(it, departure, &error));
        } else {
            self.bury(rank, departure, how);
        }
        self.waker.wake_for(self.control.rank);
    }

    fn bury(&self, rank: usize, departure: Departure, how: &str) {
        self.lose(rank, departure, &Error::RankLost { rank, how: how.into() });
    }

    fn lose(&self, rank: usize, departure: Departure, error: &Error) {
        let state = &mut *self.state.lock();
        state.losses.gone.entry(rank).or_insert(departure);
        state.losses.errors.entry(rank).or_insert_with(|| error.clone());
        for comm_state in state.open.values().filter(|comm_state| comm_state.error.get().is_none()) {
            if comm_state.members.get().is_some_and(|all| all.contains(&(rank as u32))) {
                let _ = comm_state.error.set(error.clone());
            }
        }
        if departure == Departure::GivenUp {
            state.losses.is_any_given_up = true;
            self.control.shun(rank);
        }
    }

    /// Takes on a shrink's word that a rank has been given up.
    pub fn give_up_too(&self, rank: usize) {
        self.bury(rank, Departure::GivenUp, "is cut off from the rank that led a shrink");
    }

    pub fn departures(&self) -> HashMap<usize, Departure> {
        self.state.lock().losses.gone.clone()
    }

    /// Exits are not flooded. But once a rank has been given up, the leader of a shrink needs to know who has seen one.
    pub fn tell_of_exits(&self, to: usize) {
        let losses = &self.state.lock().losses;
        if losses.is_any_given_up {
            let exited = Vec::from_iter(losses.gone.iter().filter(|it| *it.1 == Departure::Exited).map(|it| *it.0));
            Notice::listing(Subject::Exited, 0, &exited).for_each(|notice| self.control.send(to, notice));
        }
    }

    pub fn hear_of_exits(&self, notice: &Notice) {
        for rank in notice.ranks() {
            let is_ended = {
                let losses = &mut self.state.lock().losses;
                let departure = losses.gone.entry(rank).or_insert(Departure::Exited);
                *departure = if *departure == Departure::Unseen { Departure::Exited } else { *departure };
                *departure != Departure::GivenUp
            };
            is_ended.then(|| self.meetings.lock().note_end(rank));
        }
    }
}
