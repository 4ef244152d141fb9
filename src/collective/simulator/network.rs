//! The network in virtual time. Each rail of a node has one link in and one out, which its ranks share, and so has each
//! rail of a rack.
//!
//! A short message leaves when it is posted. A long one waits for its receive, and for an announcement and an
//! answer. A rank has one core, so what it reduces for the network also holds up its work on the node.

use std::collections::VecDeque;

use super::*;
use crate::collective::medium::Network;
use crate::collective::schedule::Step;
use crate::collective::work::Work;

#[derive(Clone, Default)]
pub(super) struct Link {
    outward: Direction,
    inward: Direction,
}

/// When a message's first and last bytes have passed a link.
type Passage = (f64, f64);

/// Messages do not book a link in the order in which they reach it, so one may take the idle times that others have left.
#[derive(Clone, Default)]
struct Direction {
    free: f64,
    idle: VecDeque<(f64, f64)>,
}

impl Direction {
    const REMEMBERED: usize = 64;

    /// Takes it for so long, for a message that has got so far.
    fn pass(&mut self, mut time: f64, (first, last): Passage) -> Passage {
        let (mut start, mut next) = (None, self.idle.partition_point(|idle| idle.1 <= first));
        while let Some(&(from, until)) = self.idle.get(next) {
            let at = from.max(first);
            let (start, end) = (*start.get_or_insert(at), until.min(at + time));
            time = if end < until { 0.0 } else { time - (until - at) };
            self.idle.remove(next);
            for left in [(from, at), (end, until)].into_iter().filter(|left| left.0 < left.1) {
                self.idle.insert(next, left);
                next += 1;
            }
            if time <= 0.0 {
                return (start, last.max(end));
            }
        }
        if first > self.free {
            self.idle.drain(..self.idle.len().saturating_sub(Self::REMEMBERED));
            self.idle.push_back((self.free, first));
        }
        let at = first.max(self.free);
        self.free = at + time;
        (start.unwrap_or(at), last.max(self.free))
    }
}

/// A send that has not met its receive.
struct Sent {
    from: usize,
    round: usize,
    spot: Spot,
    posted: Moment,
    /// For an eager message, its bytes and when it reached its receiver's node.
    eager: Option<(Vec<u8>, Passage)>,
}

#[derive(Clone, Copy)]
struct Receive {
    from: usize,
    round: usize,
    posted: f64,
    into: Spot,
    /// The rank's own operand, whether the incoming one comes first, and the unit.
    fold: Option<(Spot, bool, usize)>,
}

#[derive(Default)]
struct Round {
    /// When its steps that have been matched will be over, and how many have not been.
    busy_until: Moment,
    unmatched: usize,
    /// What its steps touch, and whether they write it.
    touched: Vec<(Spot, bool)>,
}

/// One rank's transfers.
#[derive(Default)]
pub(super) struct Port {
    /// The rounds that are under way, after so many that are over.
    rounds: VecDeque<Round>,
    over: usize,
    ended: usize,
    arrived: VecDeque<Sent>,
    receives: VecDeque<Receive>,
    /// A bit for each rank of another node that it has talked to, in words of 64.
    peers: HashMap<usize, u64>,
    pub bytes_sent: usize,
    pub bytes_from_rack: usize,
}

impl Port {
    pub fn is_idle(&self) -> bool {
        self.arrived.is_empty() && self.rounds.iter().all(|round| round.unmatched == 0)
    }

    pub fn peers(&self) -> usize {
        self.peers.values().map(|word| word.count_ones() as usize).sum()
    }

    fn round(&mut self, number: usize) -> &mut Round {
        self.rounds.resize_with(self.rounds.len().max(number - self.over + 1), Round::default);
        &mut self.rounds[number - self.over]
    }

    /// Checks that a step keeps out of the way of those that are under way.
    fn check(&self, uses: &[(Spot, bool)]) {
        for &(spot, writes) in uses {
            let collides = |&(other, is_written): &(Spot, bool)| {
                let overlaps = spot.start.max(other.start) < (spot.start + spot.len).min(other.start + other.len);
                other.buffer == spot.buffer && (writes || is_written) && overlaps
            };
            let mut touched = self.rounds.iter().flat_map(|round| &round.touched);
            assert!(!touched.any(collides), "a rank has two steps on {spot:?} at once");
        }
    }

    fn touch(&mut self, uses: &[(Spot, bool)]) {
        self.check(uses);
        self.round(self.ended).touched.extend(uses);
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
    /// Takes a message from its sender at a time. Returns when it has left that node, and when it reaches the next.
    fn leave(&mut self, from: usize, to: usize, len: usize, time: f64) -> (f64, Passage) {
        let (cluster, [from, to]) = (self.cluster, [from, to].map(|rank| self.cluster.sites[rank]));
        if from.node == to.node {
            return (time, (time, time));
        }
        let link = &mut self.links[16 * from.node as usize + usize::from(from.rail)];
        let mut passage @ (_, mut gone) = link.outward.pass(cluster.model.wire(len), (time, time));
        if from.rack != to.rack {
            let [up, down] = [from, to].map(|site| 16 * site.rack as usize + 8 + usize::from(site.rail));
            let wire = Model { per_byte: cluster.per_uplink_byte, ..cluster.model }.wire(len);
            passage = self.links[up].outward.pass(wire, passage);
            // A busy uplink holds its senders back.
            gone = passage.1;
            passage = self.links[down].inward.pass(wire, passage);
        }
        (gone, passage)
    }

    fn send(&mut self, from: usize, to: usize, spot: Spot) {
        let (cluster, [here, there]) = (self.cluster, [from, to].map(|rank| self.cluster.sites[rank]));
        let is_far = here.node != there.node;
        for [own, peer] in [[from, to], [to, from]].into_iter().filter(|_| is_far) {
            *self.ranks[own].port.peers.entry(peer / 64).or_default() |= 1 << (peer % 64);
        }
        let (own, local) = (&mut self.ranks[from], PER_LOCAL_MESSAGE + 2.0 * spot.len as f64 * PER_COPIED_BYTE);
        own.network_clock().time += if is_far { 0.0 } else { local };
        let (posted, round) = (*own.network_clock(), own.port.ended);
        let eager = cluster.eager.filter(|&limit| spot.len <= limit).map(|_| {
            let (gone, passage) = self.leave(from, to, spot.len, posted.time);
            self.ranks[from].port.round(round).busy_until.meet(Moment { time: gone, rounds: 0 });
            (self.read(from, spot), passage)
        });
        let port = &mut self.ranks[from].port;
        cluster.op.inspect(|_| port.touch(&[(spot, false)]));
        port.bytes_sent += if is_far { spot.len } else { 0 };
        port.bytes_from_rack += if here.rack != there.rack { spot.len } else { 0 };
        port.round(round).unmatched += usize::from(eager.is_none());
        let (sent, receives) = (Sent { from, round, spot, posted, eager }, &mut self.ranks[to].port.receives);
        match receives.iter().position(|receive| receive.from == from).and_then(|index| receives.remove(index)) {
            Some(receive) => self.deliver(sent, to, receive),
            None => self.ranks[to].port.arrived.push_back(sent),
        }
    }

    fn receive(&mut self, to: usize, from: usize, into: Spot, fold: Option<(Spot, bool, usize)>) {
        let (posted, port) = (self.ranks[to].network_clock().time, &mut self.ranks[to].port);
        let receive = Receive { from, round: port.ended, posted, into, fold };
        self.cluster.op.inspect(|_| port.touch(&[(fold.map_or(into, |fold| fold.0), false), (into, true)]));
        port.round(receive.round).unmatched += 1;
        match port.arrived.iter().position(|sent| sent.from == from).and_then(|index| port.arrived.remove(index)) {
            Some(sent) => self.deliver(sent, to, receive),
            None => port.receives.push_back(receive),
        }
    }

    fn deliver(&mut self, Sent { from, round, spot, posted, eager }: Sent, to: usize, receive: Receive) {
        assert_eq!(receive.into.len, spot.len, "ranks {from} and {to} differ on a message's length");
        let (model, site, is_eager) = (self.cluster.model, self.cluster.sites[to], eager.is_some());
        let is_far = site.node != self.cluster.sites[from].node;
        let latency = if is_far { model.latency } else { POST_LATENCY };
        // The model's delay is that of the shortest message, which has taken up the link for the gap.
        let gap = if is_far { model.per_message } else { 0.0 };
        let (mut bytes, mut passage) = eager.unwrap_or_else(|| {
            let cleared = (posted.time + self.stretched(latency)).max(receive.posted) + self.stretched(latency);
            (self.read(from, spot), self.leave(from, to, spot.len, cleared).1)
        });
        if is_far {
            let link = &mut self.links[16 * site.node as usize + usize::from(site.rail)];
            passage = link.inward.pass(model.wire(spot.len), passage);
        }
        let mut done = Moment { time: passage.1 + self.stretched(latency) - gap, rounds: posted.rounds + 1 };
        if !is_eager {
            self.settle(from, round, Moment { rounds: 0, ..done });
        }
        if let Some((own, incoming_first, unit)) = receive.fold {
            done.time = done.time.max(receive.posted) + model.fold_lag(spot.len);
            self.ranks[to].work_for_network(spot.len as f64 * model.per_reduced_byte);
            let own = self.read(to, own);
            bytes = if incoming_first {
                self.combined(to, unit, &bytes, &own)
            } else {
                self.combined(to, unit, &own, &bytes)
            };
        }
        self.write(to, receive.into, &bytes);
        self.settle(to, receive.round, done);
    }

    fn settle(&mut self, rank: usize, round: usize, at: Moment) {
        let round = self.ranks[rank].port.round(round);
        round.busy_until.meet(at);
        round.unmatched -= 1;
        if let (0, time) = (round.unmatched, round.busy_until.time) {
            self.wake(rank, time);
        }
    }

    /// Has a rank do some work by itself, which reads and writes these spots.
    fn work(&mut self, rank: usize, time: f64, uses: &[(Spot, bool)]) {
        let own = &mut self.ranks[rank];
        own.port.check(uses);
        own.network_clock().time += time;
        own.work_for_network(time);
    }
}

impl Network for Handle<'_, '_> {
    /// Links are taken in the order of time, so a rank that has run ahead on its node waits for the others here.
    async fn enter(&mut self, _: &Work<'_>, _: bool) -> Result<bool> {
        self.end_round(0).await.map(|()| false)
    }

    fn post(&mut self, step: Step) {
        let (world, rank) = (&mut *self.world.borrow_mut(), self.call.rank);
        match step {
            Step::Send { to, data } | Step::Pass { to, data } => world.send(rank, to, self.spot(data)),
            Step::Receive { from, data } => world.receive(rank, from, self.spot(data), None),
            Step::Fold { from, own, into, incoming_first } => {
                world.receive(rank, from, self.spot(into), Some((self.spot(own), incoming_first, self.call.unit)))
            }
            Step::Copy { to, from } if to == from => {}
            Step::Copy { to, from } => {
                world.work(rank, to.len as f64 * PER_COPIED_BYTE, &[(self.spot(from), false), (self.spot(to), true)]);
                world.write(rank, self.spot(to), &world.read(rank, self.spot(from)));
            }
        }
    }

    fn reduce(&mut self, to: Data, left: Data, right: Data) -> Result<()> {
        let (world, rank) = (&mut *self.world.borrow_mut(), self.call.rank);
        let [to, left, right] = [to, left, right].map(|data| self.spot(data));
        world.work(
            rank,
            to.len as f64 * world.cluster.model.per_reduced_byte,
            &[(left, false), (right, false), (to, true)],
        );
        let result = world.combined(rank, self.call.unit, &world.read(rank, left), &world.read(rank, right));
        world.write(rank, to, &result);
        Ok(())
    }

    async fn end_round(&mut self, running: usize) -> Result<()> {
        let (rank, mut alarm) = (self.call.rank, None);
        self.world.borrow_mut().ranks[rank].port.ended += 1;
        self.until(|world| {
            let own = &mut world.ranks[rank];
            let (due, mut end) = ((own.port.ended - own.port.over).saturating_sub(running), *own.network_clock());
            own.port.rounds.iter().take(due).for_each(|round| end.meet(round.busy_until));
            if own.port.rounds.iter().take(due).any(|round| round.unmatched > 0) {
                return None;
            } else if world.now < end.time {
                alarm.replace(end.time).is_none().then(|| world.wake(rank, end.time));
                return None;
            }
            own.port.rounds.drain(..due.min(own.port.rounds.len()));
            own.port.over += due;
            *own.network_clock() = end;
            Some(Ok(()))
        })
        .await
    }
}
