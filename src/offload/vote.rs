//! A vote among a communicator's leaders, by zcoll's own messages.

use crate::datatype::Region;
use crate::engine::{Group, Pending, Tickets};
use crate::error::{Error, Result};
use crate::p2p::{Keys, Payload, Tag};
use crate::transport::shm::Stamp;

const YES: u64 = 1;
const NO: u64 = 2;

pub(super) struct Voters {
    /// The communicator's rank of each leader.
    pub ranks: Vec<usize>,
    pub place: usize,
    pending: Pending,
}

/// How a vote went. At least one of the two is true.
pub(super) struct Count {
    pub any_yes: bool,
    pub any_no: bool,
}

impl Voters {
    pub fn new(group: &Group, leaders: &Group) -> Self {
        let ranks = leaders.members.iter().map(|&rank| group.rank_of(rank as usize)).collect();
        Self { ranks, place: leaders.rank, pending: Pending::default() }
    }

    /// The messages are empty. Their tags mix the votes with the call's digest, so a vote also shows
    /// that all leaders are in one call.
    pub async fn vote(&mut self, group: &Group, stamp: Stamp, own: bool) -> Result<Count> {
        let (size, mut known) = (self.ranks.len(), if own { YES } else { NO });
        for distance in (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
            let [to, from] = [distance, size - distance].map(|step| self.ranks[(self.place + step) % size]);
            let mut transfers = Tickets::new(group, &mut self.pending, group.collective_context());
            let room = Payload { region: Region::default(), keys: Keys::None };
            transfers.receive(from, Tag::Any, stamp.signature, room, None);
            transfers.send(to, Tag::Next(stamp.digest ^ known), stamp.signature, &Region::default(), Keys::None);
            let heard = transfers.finish_while(|| Ok(())).await?.map_or(0, |receipt| receipt.tag ^ stamp.digest);
            if !(YES..=YES | NO).contains(&heard) {
                let plain = Error::Mismatch("the leaders are in different calls".into());
                return Err(group.disagree(group.job_rank(from), None, plain).await);
            }
            known |= heard;
        }
        Ok(Count { any_yes: known & YES != 0, any_no: known & NO != 0 })
    }
}
