//! The network in virtual time. Each rail of a node has one link in and one out, which its ranks share.
//!
//! A short message leaves when it is posted. A long one waits for its receive, and for an announcement and an
//! answer. A rank has one core, so what it reduces for the network also holds up its work on the node.

use std::collections::VecDeque;

use super::*;
use crate::collective::medium::Network;
use crate::collective::schedule::Step;
use crate::collective::work::Work;

/// When each direction is next free.
#[derive(Clone, Copy, Default)]
pub(super) struct Link {
    outward: f64,
    inward: f64,
}

/// A send that has not met its receive.
struct Sent {
    from: usize,
    spot: Spot,
    posted: Moment,
    /// For an eager message, its bytes and when it left.
    eager: Option<(Vec<u8>, f64)>,
}

#[derive(Clone, Copy)]
struct Receive {
    from: usize,
    into: Spot,
    /// The rank's own operand, whether the incoming one comes first, and the unit.
    fold: Option<(Spot, bool, usize)>,
}

/// One rank's transfers.
#[derive(Default)]
pub(super) struct Port {
    /// When the steps of this round that have been matched will be over, and how many have not been.
    busy_until: Moment,
    unmatched: usize,
    arrived: VecDeque<Sent>,
    receives: VecDeque<Receive>,
    /// What this round's steps touch, and whether they write it.
    touched: Vec<(Spot, bool)>,
    /// A bit for each rank of another node that it has talked to, in words of 64.
    peers: HashMap<usize, u64>,
    pub bytes_sent: usize,
}

impl Port {
    pub fn is_idle(&self) -> bool {
        self.arrived.is_empty() && self.unmatched == 0
    }

    pub fn peers(&self) -> usize {
        self.peers.values().map(|word| word.count_ones() as usize).sum()
    }

    /// Checks that a step keeps out of the way of the round's earlier ones.
    fn check(&self, uses: &[(Spot, bool)]) {
        for &(spot, writes) in uses {
            let collides = |&(other, is_written): &(Spot, bool)| {
                let overlaps = spot.start.max(other.start) < (spot.start + spot.len).min(other.start + other.len);
                other.buffer == spot.buffer && (writes || is_written) && overlaps
            };
            assert!(!self.touched.iter().any(collides), "a rank has two steps on {spot:?} in one round");
        }
    }

    fn touch(&mut self, uses: &[(Spot, bool)]) {
        self.check(uses);
        self.touched.extend(uses);
    }
}

impl Rank {
    fn network_clock(&mut self) -> &mut Moment {
        &mut self.clocks[usize::from(self.is_overlapped)]
    }

    fn work_for_network(&mut self, time: f64) {
        self.clocks[0].time += if self.is_overlapped { time } else { 0.0 };
    }
}

impl World<'_> {
    /// The links at the two ends, unless they are on one node.
    fn ends(&self, from: usize, to: usize) -> Option<[usize; 2]> {
        let [from, to] = [from, to].map(|rank| self.cluster.sites[rank]);
        (from.node != to.node).then(|| [from, to].map(|site| 8 * site.node as usize + usize::from(site.rail)))
    }

    fn send(&mut self, from: usize, to: usize, spot: Spot) {
        let (cluster, ends, posted) = (self.cluster, self.ends(from, to), *self.ranks[from].network_clock());
        for [own, peer] in [[from, to], [to, from]].into_iter().filter(|_| ends.is_some()) {
            *self.ranks[own].port.peers.entry(peer / 64).or_default() |= 1 << (peer % 64);
        }
        let eager = cluster.eager.filter(|&limit| spot.len <= limit).map(|_| {
            let left = ends.map_or(posted.time, |[link, _]| posted.time.max(self.links[link].outward));
            let gone = left + spot.len as f64 * cluster.model.per_byte;
            ends.into_iter().for_each(|[link, _]| self.links[link].outward = gone);
            self.ranks[from].port.busy_until.meet(Moment { time: gone, rounds: 0 });
            (self.read(from, spot), left)
        });
        let port = &mut self.ranks[from].port;
        port.touch(&[(spot, false)]);
        port.bytes_sent += if ends.is_some() { spot.len } else { 0 };
        port.unmatched += usize::from(eager.is_none());
        let (sent, receives) = (Sent { from, spot, posted, eager }, &mut self.ranks[to].port.receives);
        match receives.iter().position(|receive| receive.from == from).and_then(|index| receives.remove(index)) {
            Some(receive) => self.deliver(sent, to, receive),
            None => self.ranks[to].port.arrived.push_back(sent),
        }
    }

    fn receive(&mut self, to: usize, receive: Receive) {
        let port = &mut self.ranks[to].port;
        port.touch(&[(receive.fold.map_or(receive.into, |fold| fold.0), false), (receive.into, true)]);
        port.unmatched += 1;
        match port
            .arrived
            .iter()
            .position(|sent| sent.from == receive.from)
            .and_then(|index| port.arrived.remove(index))
        {
            Some(sent) => self.deliver(sent, to, receive),
            None => port.receives.push_back(receive),
        }
    }

    fn deliver(&mut self, Sent { from, spot, posted, eager }: Sent, to: usize, Receive { into, fold, .. }: Receive) {
        assert_eq!(into.len, spot.len, "ranks {from} and {to} differ on a message's length");
        let (model, ends, is_eager, wanted) =
            (self.cluster.model, self.ends(from, to), eager.is_some(), self.ranks[to].network_clock().time);
        let latency = ends.map_or(POST_LATENCY, |_| model.latency);
        let (mut bytes, left) = eager.unwrap_or_else(|| {
            let cleared = (posted.time + self.stretched(latency)).max(wanted) + self.stretched(latency);
            (self.read(from, spot), ends.map_or(cleared, |[link, _]| cleared.max(self.links[link].outward)))
        });
        let sent = ends.map_or(left, |[_, link]| left.max(self.links[link].inward)) + spot.len as f64 * model.per_byte;
        if let Some([outward, inward]) = ends {
            self.links[inward].inward = sent;
            self.links[outward].outward = if is_eager { self.links[outward].outward } else { sent };
        }
        let mut done = Moment { time: sent + self.stretched(latency), rounds: posted.rounds + 1 };
        if !is_eager {
            self.settle(from, Moment { rounds: 0, ..done });
        }
        if let Some((own, incoming_first, unit)) = fold {
            done.time = done.time.max(wanted) + model.fold_lag(spot.len);
            self.ranks[to].work_for_network(spot.len as f64 * model.per_reduced_byte);
            let own = self.read(to, own);
            bytes = if incoming_first {
                self.combined(to, unit, &bytes, &own)
            } else {
                self.combined(to, unit, &own, &bytes)
            };
        }
        self.write(to, into, &bytes);
        self.settle(to, done);
    }

    fn settle(&mut self, rank: usize, at: Moment) {
        let port = &mut self.ranks[rank].port;
        port.busy_until.meet(at);
        port.unmatched -= 1;
        if let (0, time) = (port.unmatched, port.busy_until.time) {
            self.wake(rank, time);
        }
    }
}

impl Network for Handle<'_, '_> {
    /// Links are taken in the order of time, so a rank that has run ahead on its node waits for the others here.
    async fn enter(&mut self, _: &Work<'_>, _: bool) -> Result<bool> {
        self.finish().await.map(|()| false)
    }

    fn post(&mut self, step: Step) {
        let (world, rank) = (&mut *self.world.borrow_mut(), self.call.rank);
        match step {
            Step::Send { to, data } => world.send(rank, to, self.spot(data)),
            Step::Receive { from, data } => world.receive(rank, Receive { from, into: self.spot(data), fold: None }),
            Step::Fold { from, own, into, incoming_first } => {
                let fold = Some((self.spot(own), incoming_first, self.call.unit));
                world.receive(rank, Receive { from, into: self.spot(into), fold });
            }
            Step::Copy { to, from } if to == from => {}
            Step::Copy { to, from } => {
                let (own, time) = (&mut world.ranks[rank], to.len as f64 * PER_COPIED_BYTE);
                own.port.check(&[(self.spot(from), false), (self.spot(to), true)]);
                own.network_clock().time += time;
                own.work_for_network(time);
                world.write(rank, self.spot(to), &world.read(rank, self.spot(from)));
            }
        }
    }

    async fn finish(&mut self) -> Result<()> {
        let (rank, mut alarm) = (self.call.rank, None);
        self.until(|world| {
            let own = &mut world.ranks[rank];
            let mut end = *own.network_clock();
            end.meet(own.port.busy_until);
            if own.port.unmatched > 0 {
                return None;
            } else if world.now < end.time {
                alarm.replace(end.time).is_none().then(|| world.wake(rank, end.time));
                return None;
            }
            own.port.touched.clear();
            *own.network_clock() = end;
            Some(Ok(()))
        })
        .await
    }
}
