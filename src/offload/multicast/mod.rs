//! Bcast and allgather by verbs UD multicast, where the switch makes the copies.
//!
//! UD loses, repeats and reorders packets. So each owner multicasts its part of a segment once,
//! and ranks then vouch for packets to each other over RC, in the pattern of the ordinary
//! algorithm: one says that it has them all, the other answers which it lacks, and those follow.
//! Those messages carry the call's stamp, so no data is accepted from another call.

mod packets;

use std::ops::Range;
use std::sync::Arc;

use self::packets::Packets;
use super::{Allgather, Collective, Piece, Provider};
use crate::counters::Tally;
use crate::datatype::Region;
use crate::engine::{Group, Pending, Tickets, Wait, Waiting};
use crate::error::Result;
use crate::p2p::{Keys, Payload, Tag};
use crate::transport::verbs::Channel;

/// Receive queues hold three segments, and all of it is locked memory.
const SLOT: usize = 128 << 10;

pub struct Multicast {
    packets: Packets,
    /// The communicator's rank of each leader.
    leaders: Vec<usize>,
    place: usize,
    /// Which packets this rank had when it asked, and which the rank that it supplies had.
    lists: [Vec<u8>; 2],
    pending: Pending,
    tally: Arc<Tally>,
}

/// A leader, and the blocks that pass to or from it. They wrap round the end.
type Partner = Option<(usize, Range<usize>)>;

impl Multicast {
    /// The bytes of data in a packet that every leader's port takes.
    pub fn agree_on_payload(leaders: &Group, allgather: Allgather) -> Result<usize> {
        let own = leaders.engine.port.as_ref().map_or(0, Channel::mtu_of);
        let all: Vec<usize> = bytemuck::pod_collect_to_vec(&allgather(&own.to_ne_bytes())?);
        Ok(all.into_iter().min().unwrap_or(own) - Channel::HEADER)
    }

    /// Whole packets, with at least one for each leader.
    pub fn slot_len(payload: usize, leaders: usize, segment: usize) -> usize {
        (SLOT.min(segment) / payload).max(leaders) * payload
    }

    /// `slots` is the memory of both slots.
    pub fn join(group: &Group, leaders: &Group, payload: usize, slots: &Region, tally: Arc<Tally>) -> Result<Self> {
        let (engine, count) = (&group.engine, slots.len() / 2 / payload);
        // Other jobs and communicators may share the group, but not the token.
        let token = engine.control.token(group.collective_context());
        let port = engine.port.as_ref().expect("multicast is chosen only on verbs");
        let channel = Channel::join(port, token, 3 * count, slots.span(), &engine.settings)?;
        Ok(Self {
            packets: Packets::new(channel, token, payload, count),
            leaders: leaders.members.iter().map(|&rank| group.rank_of(rank as usize)).collect(),
            place: leaders.rank,
            lists: [vec![0; count], vec![0; count]],
            pending: Pending::default(),
            tally,
        })
    }

    /// One round of RC messages, during which packets are still taken in.
    async fn round<'a>(
        &'a mut self,
        group: &'a Group,
        piece: &'a Piece<'a>,
        post: impl FnOnce(&mut Post<'a>, &Packets, &'a mut [Vec<u8>; 2]),
    ) -> Result<()> {
        let mut round = Post {
            transfers: Tickets::new(group, &mut self.pending, group.collective_context()),
            leaders: &self.leaders,
            piece,
        };
        post(&mut round, &self.packets, &mut self.lists);
        round.transfers.finish_while(|| self.packets.take_in(piece)).await.map(drop)
    }

    /// Completes this rank's blocks from a leader that has them, and another leader's from this rank.
    async fn repair(&mut self, group: &Group, piece: &Piece<'_>, from: Partner, to: Partner) -> Result<()> {
        let (source, target) = (from.as_ref().map(|from| from.0), to.as_ref().map(|to| to.0));
        self.round(group, piece, |post, _, _| post.swap(target, source, [Region::default(), Region::default()]))
            .await?;
        if let Some((place, blocks)) = &from {
            // The word may have overtaken the packets.
            let (rank, mut quiet) = (group.job_rank(self.leaders[*place]), None);
            group
                .until(Waiting::Collective, || {
                    self.packets.settle(piece, blocks, &mut quiet).transpose().map_or(Wait::For(rank), Wait::Ready)
                })
                .await??;
            self.packets.close(blocks, &mut self.lists[0]);
        }
        self.round(group, piece, |post, _, lists| {
            post.swap(source, target, lists.each_mut().map(|list| Region::exclusive(list)));
        })
        .await?;
        let mut repaired = 0;
        self.round(group, piece, |post, packets, [own, theirs]| {
            if let Some((place, blocks)) = &from {
                packets.lacking(piece, blocks, own).for_each(|range| post.receive(*place, piece.data.slice(range)));
            }
            if let Some((place, blocks)) = &to {
                for range in packets.lacking(piece, blocks, theirs) {
                    repaired += range.len();
                    post.send(*place, piece.data.slice(range));
                }
            }
        })
        .await?;
        self.tally.repair_bytes.add(repaired);
        Ok(())
    }

    /// Down a binomial tree. Word then comes back up, so the root does not run ahead of the receive queues.
    async fn finish_bcast(&mut self, group: &Group, piece: &Piece<'_>) -> Result<()> {
        let size = self.leaders.len();
        let from_root = (self.place + size - piece.root) % size;
        let reach = if from_root == 0 { size.next_power_of_two() } else { 1 << from_root.trailing_zeros() };
        let parent = from_root.checked_sub(reach).map(|place| (place + piece.root) % size);
        let children = (0..reach.ilog2())
            .rev()
            .map(|bit| from_root + (1 << bit))
            .filter(|&place| place < size)
            .map(|place| (place + piece.root) % size);
        if let Some(parent) = parent {
            self.repair(group, piece, Some((parent, 0..1)), None).await?;
        }
        for child in children.clone() {
            self.repair(group, piece, None, Some((child, 0..1))).await?;
        }
        self.round(group, piece, |post, _, _| children.for_each(|child| post.receive(child, Region::default())))
            .await?;
        self.round(group, piece, |post, _, _| {
            parent.into_iter().for_each(|parent| post.send(parent, Region::default()))
        })
        .await
    }

    /// By dissemination: each round doubles the blocks that a leader is sure of.
    async fn finish_allgather(&mut self, group: &Group, piece: &Piece<'_>) -> Result<()> {
        let (place, size) = (self.place, self.leaders.len());
        for distance in (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
            let (ahead, behind, count) =
                ((place + distance) % size, (place + size - distance) % size, distance.min(size - distance));
            self.repair(group, piece, Some((ahead, ahead..ahead + count)), Some((behind, place..place + count)))
                .await?;
        }
        Ok(())
    }
}

/// Posts RC messages between leaders.
struct Post<'a> {
    transfers: Tickets<'a>,
    leaders: &'a [usize],
    piece: &'a Piece<'a>,
}

impl<'a> Post<'a> {
    fn send(&mut self, to: usize, region: Region<'a>) {
        self.transfers.send(
            self.leaders[to],
            Tag::Next(self.piece.stamp.digest),
            self.piece.stamp.signature,
            &region,
            Keys::None,
        );
    }

    fn receive(&mut self, from: usize, region: Region<'a>) {
        let (stamp, payload) = (self.piece.stamp, Payload { region, keys: Keys::None });
        self.transfers.receive(self.leaders[from], Tag::Next(stamp.digest), stamp.signature, payload, None);
    }

    fn swap(&mut self, to: Option<usize>, from: Option<usize>, [data, room]: [Region<'a>; 2]) {
        from.into_iter().zip([room]).for_each(|(from, room)| self.receive(from, room));
        to.into_iter().zip([data]).for_each(|(to, data)| self.send(to, data));
    }
}

impl Provider for Multicast {
    fn grain(&self) -> usize {
        self.packets.payload
    }

    fn can_be_stopped(&self) -> bool {
        true
    }

    async fn run(&mut self, group: &Group, piece: Piece<'_>) -> Result<()> {
        let own = if piece.task == Collective::Allgather {
            Some(self.place)
        } else {
            (piece.root == self.place).then_some(0)
        };
        let mut unsent = self.packets.begin(&piece, own)?;
        self.tally.multicast_bytes.add(
            own.map_or(0, |block| if piece.task == Collective::Bcast { piece.data.len() } else { piece.lens[block] }),
        );
        // Only this rank's own device is waited for.
        let here = group.engine.rank;
        group
            .until(Waiting::Collective, || {
                self.packets.send(&piece, &mut unsent).transpose().map_or(Wait::For(here), Wait::Ready)
            })
            .await??;
        if piece.task == Collective::Bcast {
            self.finish_bcast(group, &piece).await
        } else {
            self.finish_allgather(group, &piece).await
        }
    }
}
