//! Runs the real schedules for any number of ranks, in virtual time.
//!
//! Each rank has one link in and one out. A short message leaves when it is posted. A long one
//! waits for its receive, and for an announcement and an answer. Every latency is stretched by a
//! seeded random factor. When data is carried, each byte of the stream is one cell.

mod tests;

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::future::poll_fn;
use std::ops::Range;
use std::task::{Context, Poll, Waker};

use super::schedule::{Buf, Data, Runner, Step};
use super::select::Model;
use crate::error::Result;

type Cell = u64;

#[derive(Clone, Copy)]
struct Network {
    model: Model,
    /// With `None`, no message leaves before its receive is posted, which is the worst case for deadlock.
    eager: Option<usize>,
    /// A latency is stretched by up to this many times itself.
    jitter: f64,
    seed: u64,
    /// The length of each part, for the algorithms that have parts.
    part: usize,
    /// Without an op, no data is carried.
    op: Option<fn(Cell, Cell) -> Cell>,
}

/// A send that has not met its receive.
struct Sent {
    from: usize,
    range: (usize, Range<usize>),
    posted: f64,
    /// For an eager message, its cells and when it left.
    eager: Option<(Vec<Cell>, f64)>,
}

#[derive(Default)]
struct Rank {
    /// The input, the output and the temporaries.
    memory: [Vec<Cell>; 4],
    now: f64,
    /// When the steps of this round that have been matched will be over, and how many have not been.
    busy_until: f64,
    unmatched: usize,
    is_waiting: bool,
    link_out_free: f64,
    link_in_free: f64,
    arrived: VecDeque<Sent>,
    receives: VecDeque<(usize, Step)>,
    /// What this round's steps touch, and whether they write it.
    touched: Vec<(usize, Range<usize>, bool)>,
    bytes_sent: usize,
    rounds: usize,
}

struct World {
    network: Network,
    rng: fastrand::Rng,
    ranks: Vec<Rank>,
    /// The ranks that can go on, by the bits of their time, which order as the times do.
    ready: BinaryHeap<Reverse<(u64, usize)>>,
}

impl World {
    fn locate(&self, data: Data) -> (usize, Range<usize>) {
        let part = |rank: usize| rank * self.network.part..(rank + 1) * self.network.part;
        match data.buf {
            Buf::Input => (0, data.start..data.start + data.len),
            Buf::Output => (1, data.start..data.start + data.len),
            Buf::Temp(index) => (2 + index, data.start..data.start + data.len),
            Buf::InputPart(rank) => (0, part(rank)),
            Buf::OutputPart(rank) => (1, part(rank)),
        }
    }

    fn read(&self, rank: usize, (buffer, range): (usize, Range<usize>)) -> Vec<Cell> {
        self.network.op.map_or(Vec::new(), |_| self.ranks[rank].memory[buffer][range].to_vec())
    }

    fn write(&mut self, rank: usize, data: Data, cells: &[Cell]) {
        let (buffer, range) = self.locate(data);
        if self.network.op.is_some() {
            self.ranks[rank].memory[buffer][range].copy_from_slice(cells);
        }
    }

    fn latency(&mut self) -> f64 {
        self.network.model.latency * (1.0 + self.network.jitter * self.rng.f64())
    }

    /// Checks that the steps of a round keep out of each other's way.
    fn touch(&mut self, rank: usize, uses: &[(Data, bool)]) {
        let earlier = self.ranks[rank].touched.len();
        for &(data, writes) in uses {
            let ((buffer, range), touched) = (self.locate(data), &mut self.ranks[rank].touched);
            let collides = |other: &(usize, Range<usize>, bool)| {
                other.0 == buffer && (writes || other.2) && range.start.max(other.1.start) < range.end.min(other.1.end)
            };
            assert!(!touched[..earlier].iter().any(collides), "rank {rank} has two steps on {data:?} in one round");
            touched.push((buffer, range, writes));
        }
    }

    fn post(&mut self, rank: usize, step: Step) {
        match step {
            Step::Copy { to, from } if to == from => {}
            Step::Copy { to, from } => {
                self.touch(rank, &[(from, false), (to, true)]);
                self.write(rank, to, &self.read(rank, self.locate(from)));
            }
            Step::Send { to, data } => {
                self.touch(rank, &[(data, false)]);
                let range = self.locate(data);
                let cells =
                    self.network.eager.filter(|&limit| range.1.len() <= limit).map(|_| self.read(rank, range.clone()));
                let sender = &mut self.ranks[rank];
                sender.bytes_sent += range.1.len();
                sender.unmatched += usize::from(cells.is_none());
                let eager = cells.map(|cells| {
                    let left = sender.now.max(sender.link_out_free);
                    sender.link_out_free = left + range.1.len() as f64 * self.network.model.per_byte;
                    sender.busy_until = sender.busy_until.max(sender.link_out_free);
                    (cells, left)
                });
                let sent = Sent { from: rank, range, posted: sender.now, eager };
                let receives = &mut self.ranks[to].receives;
                match receives.iter().position(|receive| receive.0 == rank).and_then(|index| receives.remove(index)) {
                    Some((_, receive)) => self.deliver(sent, to, receive),
                    None => self.ranks[to].arrived.push_back(sent),
                }
            }
            Step::Receive { from, data: into } | Step::Fold { from, into, .. } => {
                let own = if let Step::Fold { own, .. } = step { own } else { into };
                self.touch(rank, &[(own, false), (into, true)]);
                let Rank { arrived, receives, unmatched, .. } = &mut self.ranks[rank];
                *unmatched += 1;
                match arrived.iter().position(|sent| sent.from == from).and_then(|index| arrived.remove(index)) {
                    Some(sent) => self.deliver(sent, rank, step),
                    None => receives.push_back((from, step)),
                }
            }
        }
    }

    fn deliver(&mut self, Sent { from, range, posted, eager }: Sent, to: usize, receive: Step) {
        let (len, model, is_eager) = (range.1.len(), self.network.model, eager.is_some());
        let (mut cells, left) = eager.unwrap_or_else(|| {
            let cleared = (posted + self.latency()).max(self.ranks[to].now) + self.latency();
            (self.read(from, range), cleared.max(self.ranks[from].link_out_free))
        });
        let sent = left.max(self.ranks[to].link_in_free) + len as f64 * model.per_byte;
        self.ranks[to].link_in_free = sent;
        let mut done = sent + self.latency();
        if !is_eager {
            self.ranks[from].link_out_free = sent;
            self.settle(from, done);
        }
        let (Step::Receive { data: into, .. } | Step::Fold { into, .. }) = receive else {
            unreachable!("only receives are queued")
        };
        assert_eq!(self.locate(into).1.len(), len, "ranks {from} and {to} differ on a message's length");
        if let Step::Fold { own, incoming_first, .. } = receive {
            done = done.max(self.ranks[to].now) + len as f64 * model.per_reduced_byte;
            for ((cell, own), op) in
                cells.iter_mut().zip(self.read(to, self.locate(own))).zip(self.network.op.iter().cycle())
            {
                *cell = if incoming_first { op(*cell, own) } else { op(own, *cell) };
            }
        }
        self.write(to, into, &cells);
        self.settle(to, done);
    }

    fn settle(&mut self, index: usize, at: f64) {
        let rank = &mut self.ranks[index];
        (rank.busy_until, rank.unmatched) = (rank.busy_until.max(at), rank.unmatched - 1);
        self.wake(index);
    }

    fn wake(&mut self, index: usize) {
        let rank = &self.ranks[index];
        if rank.is_waiting && rank.unmatched == 0 {
            self.ready.push(Reverse((rank.busy_until.to_bits(), index)));
        }
    }
}

struct Simulated<'a> {
    world: &'a RefCell<World>,
    rank: usize,
    size: usize,
}

impl Runner for Simulated<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn post(&mut self, step: Step) {
        self.world.borrow_mut().post(self.rank, step);
    }

    async fn finish(&mut self) -> Result<()> {
        poll_fn(|_| {
            let mut world = self.world.borrow_mut();
            let rank = &mut world.ranks[self.rank];
            rank.is_waiting = !rank.is_waiting;
            if rank.is_waiting {
                world.wake(self.rank);
                return Poll::Pending;
            }
            rank.touched.clear();
            (rank.now, rank.rounds) = (rank.busy_until, rank.rounds + 1);
            Poll::Ready(Ok(()))
        })
        .await
    }
}

/// Runs `algorithm` on every rank, and returns them as they ended. `memory` gives a rank's input
/// and output. It panics on a deadlock, a message left over, or two steps that collide.
fn simulate(
    network: Network,
    size: usize,
    memory: impl Fn(usize) -> [Vec<Cell>; 2],
    algorithm: impl AsyncFn(&mut Simulated) -> Result<()>,
) -> Vec<Rank> {
    let rank = |rank| {
        let [input, output] = memory(rank);
        let temp = vec![0; if network.part == 0 { input.len().max(output.len()) } else { 0 }];
        Rank { memory: [input, output, temp.clone(), temp], ..Rank::default() }
    };
    let (ranks, ready) = ((0..size).map(rank).collect(), (0..size).map(|rank| Reverse((0, rank))).collect());
    let world = &RefCell::new(World { network, rng: fastrand::Rng::with_seed(network.seed), ranks, ready });
    let algorithm = &algorithm;
    let mut running: Vec<_> = (0..size)
        .map(|rank| Some(Box::pin(async move { algorithm(&mut Simulated { world, rank, size }).await })))
        .collect();
    while let Some(Reverse((_, rank))) = { world.borrow_mut().ready.pop() } {
        let future = running[rank].as_mut().expect("only a waiting rank is woken");
        if let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            outcome.unwrap();
            running[rank] = None;
        }
    }
    assert!(running.iter().all(Option::is_none), "deadlock among {size} ranks");
    let ranks = std::mem::take(&mut world.borrow_mut().ranks);
    assert!(ranks.iter().all(|rank| rank.arrived.is_empty() && rank.unmatched == 0), "a message is left over");
    ranks
}
