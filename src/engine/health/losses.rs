//! The ranks that are out of the job, and the errors that their going causes. The control channel decides who those are.
//!
//! One that has only been given up may go on running beyond a split of the network, so it never counts as ended.

use std::collections::HashMap;

use super::Health;
use crate::error::{Error, warn};
use crate::transport::control::{Cause, Fate};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Departure {
    Exited,
    Died,
    GivenUp,
}

#[derive(Default)]
pub(crate) struct Losses {
    pub gone: HashMap<usize, Departure>,
    /// For those whose going fails their communicators.
    pub errors: HashMap<usize, Error>,
    /// Why this rank itself has been given up, if it has.
    pub own: Option<Error>,
}

impl Losses {
    pub fn among(&self, members: &[u32]) -> Option<&Error> {
        let is_any = |rank: &&u32| !self.errors.is_empty() && self.errors.contains_key(&(**rank as usize));
        members.iter().find(is_any).map(|&rank| &self.errors[&(rank as usize)])
    }
}

impl Health {
    /// The rank and its host, in words.
    pub fn name_of(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.control.host_of(rank))
    }

    fn limit(&self) -> impl std::fmt::Display {
        humantime::format_duration(self.control.reconnect_timeout)
    }

    pub fn report_out_of_reach(&self, rank: usize, others: usize) {
        let (there, here, limit) = (self.name_of(rank), self.name_of(self.control.rank), self.limit());
        let who = if others == 0 { format!("{there} is") } else { format!("{there} and {others} more are") };
        warn(format_args!(
            "{who} out of reach of {here}; the job waits for up to {limit}, which is ZCOLL_RECONNECT_TIMEOUT"
        ));
    }

    pub fn note_fate(&self, rank: usize, fate: Fate) {
        let (here, host) = (self.control.rank, self.control.host_of(rank));
        let how = match fate {
            Fate::Exited => {
                self.state.lock().losses.gone.entry(rank).or_insert(Departure::Exited);
                return;
            }
            Fate::Died => {
                return self.lose(
                    rank,
                    Departure::Died,
                    &Error::RankLost { rank, how: "was killed or has crashed".into() },
                );
            }
            Fate::GivenUp(Cause::Silent { by }) => format!(
                "is cut off: for {}, {host} has answered neither {} nor any other; check its links, or raise ZCOLL_RECONNECT_TIMEOUT",
                self.limit(),
                self.name_of(by)
            ),
            Fate::GivenUp(Cause::NoPath { by, peer, why }) => format!(
                "is cut off: {} has found no path to {}, and {why}; check those links, or raise ZCOLL_RECONNECT_TIMEOUT",
                self.name_of(by),
                self.name_of(peer)
            ),
            Fate::GivenUp(Cause::Apart) if rank == here => {
                format!("on {host} is cut off from the job; check the links of that host")
            }
            Fate::GivenUp(Cause::Apart) => {
                format!("on {host} is cut off from {}; check the links of both hosts", self.name_of(here))
            }
        };
        let error = Error::RankLost { rank, how };
        if rank == here {
            self.state.lock().losses.own = Some(error.clone());
            (0..self.control.size())
                .filter(|&other| other != here)
                .for_each(|it| self.lose(it, Departure::GivenUp, &error));
        } else {
            self.lose(rank, Departure::GivenUp, &error);
        }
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
    }

    /// Takes on a shrink's word that a rank has been given up. The verdict itself is on its way.
    pub fn give_up_too(&self, rank: usize) {
        let how = "is cut off from the rank that led a shrink".into();
        self.lose(rank, Departure::GivenUp, &Error::RankLost { rank, how });
    }

    pub fn departures(&self) -> HashMap<usize, Departure> {
        self.state.lock().losses.gone.clone()
    }
}
