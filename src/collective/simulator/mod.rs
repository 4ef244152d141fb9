//! Runs the real routes and algorithms for any number of ranks, in virtual time.
//!
//! It implements the media and nothing else, so every stage that runs in a job runs here. With an op it carries
//! the bytes too. It panics on a deadlock, a message left over, or a breach of a medium's rules.

mod boards;
pub mod forecast;
mod network;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use super::medium::{ENTRY, Memory, WordPair};
use super::model::{Model, Terms};
use super::outline::{OperandOutline, Outline};
use super::pipeline::Pipeline;
use super::route::{Pass, Route};
use super::schedule::{Buf, Data};
use super::topology::{Arrangement, Site, Topology};
use crate::datatype::signature::ANY;
use crate::engine::{Kind, Place};
use crate::error::Result;
use crate::settings::Settings;
use crate::transport::Rails;
use crate::transport::shm::SLOT;

/// Nanoseconds for a core to copy a byte, for a post to become visible, and for a rank to look at one.
const PER_COPIED_BYTE: f64 = 0.04;
const POST_LATENCY: f64 = 100.0;
const PER_POST_READ: f64 = 20.0;
/// And to send and receive a message within a node, beside its copies.
const PER_LOCAL_MESSAGE: f64 = 150.0;

/// Combines two units.
type Op = fn(&[u8], &[u8], &mut [u8]);

struct Cluster {
    sites: Vec<Site>,
    topology: Topology,
    settings: Settings,
    model: Model,
    /// The nanoseconds that a byte takes up each rail of a rack's uplink.
    per_uplink_byte: f64,
    slot: usize,
    /// With `None`, no message leaves before its receive is posted, which is the worst case for deadlock.
    eager: Option<usize>,
    /// A latency is stretched by up to this many times itself.
    jitter: f64,
    seed: u64,
    /// Whether the inputs and outputs can be lent, and whether they are scattered.
    lends: bool,
    is_scattered: bool,
    /// Without an op, no data is carried.
    op: Option<Op>,
}

impl Cluster {
    /// Rank `i` is on `nodes[i]`. The settings may pretend domains.
    fn new(nodes: &[u32], rails: u32, settings: Settings, model: Model) -> Self {
        let (rails, places) = (Rails::deal(nodes, |_| 0, u8::MAX >> (8 - rails)), Place::pretended(nodes, &settings));
        let site = |rank: usize| Site {
            rack: 0,
            node: nodes[rank],
            place: places.as_ref().map_or(Place::default(), |all| all[rank]),
            rail: rails[rank],
        };
        let sites: Vec<_> = (0..nodes.len()).map(site).collect();
        let (topology, eager) = (Topology::new(sites.clone()), Some(model.eager));
        Self {
            sites,
            topology,
            settings,
            model,
            per_uplink_byte: model.per_byte,
            slot: SLOT,
            eager,
            jitter: 0.0,
            seed: 0,
            lends: false,
            is_scattered: false,
            op: None,
        }
    }

    /// Puts each node in a rack. Their numbers are lower than that of the nodes.
    fn in_racks(mut self, rack_of: impl Fn(u32) -> u32) -> Self {
        self.sites.iter_mut().for_each(|site| site.rack = rack_of(site.node));
        Self { topology: Topology::new(self.sites.clone()), ..self }
    }

    /// A call at root 0 in which each rank has `block` bytes, or has that many for each rank.
    fn outline(&self, kind: Kind, rank: usize, block: usize, unit: usize) -> Outline<'_> {
        use Kind::*;
        let size = self.sites.len();
        let [input, output] = match kind {
            Gather | Gatherv | Allgather | Allgatherv => [block, size * block],
            Scatter | Scatterv | ReduceScatter | ReduceScatterv => [size * block, block],
            Alltoall | Alltoallv => [size * block; 2],
            _ => [block; 2],
        };
        let side = |buf: Buf, len| OperandOutline { data: buf.first(len), parts: None };
        let (input, output) =
            (side(if kind == Bcast { Buf::Output } else { Buf::Input }, input), side(Buf::Output, output));
        let terms = Terms { settings: &self.settings, model: &self.model, slot: self.slot, width: 4 };
        Outline { kind, rank, size, root: 0, input, output, unit, is_commutative: true, signature: ANY, terms }
    }
}

/// A moment in a rank's work, and the longest chain of messages and posts that has led to it.
#[derive(Clone, Copy, Default)]
struct Moment {
    time: f64,
    rounds: usize,
}

impl Moment {
    fn meet(&mut self, other: Self) {
        (self.time, self.rounds) = (self.time.max(other.time), self.rounds.max(other.rounds));
    }
}

#[derive(Default)]
struct Rank {
    /// The input, the output, the temporary and the two spares.
    memory: [Vec<u8>; 5],
    /// Of the work on the node, and while the two overlap, of that on the network.
    clocks: [Moment; 2],
    is_overlapped: bool,
    is_in_word_pass: bool,
    port: network::Port,
    posts_read: usize,
    /// The shortest stretch of other ranks' posts that it has reduced.
    shortest_share: Option<usize>,
    /// The stages of the call itself.
    route: Route,
}

struct World<'a> {
    cluster: &'a Cluster,
    rng: fastrand::Rng,
    ranks: Vec<Rank>,
    boards: Vec<boards::Board>,
    board_of: HashMap<(Arrangement, u32), usize>,
    links: Vec<network::Link>,
    /// The latest time at which a rank has been woken.
    now: f64,
    /// The ranks to wake, by the bits of their time, which order as the times do.
    due: BinaryHeap<Reverse<(u64, usize)>>,
}

/// Where some data lies in a rank's memory.
#[derive(Clone, Copy, Debug, Default)]
struct Spot {
    buffer: usize,
    start: usize,
    len: usize,
}

impl World<'_> {
    fn wake(&mut self, rank: usize, time: f64) {
        self.due.push(Reverse((time.to_bits(), rank)));
    }

    fn stretched(&mut self, latency: f64) -> f64 {
        if self.cluster.jitter == 0.0 { latency } else { latency * (1.0 + self.cluster.jitter * self.rng.f64()) }
    }

    fn read(&self, rank: usize, Spot { buffer, start, len }: Spot) -> Vec<u8> {
        if self.cluster.op.is_some() && len > 0 {
            self.ranks[rank].memory[buffer][start..start + len].to_vec()
        } else {
            Vec::new()
        }
    }

    fn write(&mut self, rank: usize, Spot { buffer, start, len }: Spot, bytes: &[u8]) {
        if self.cluster.op.is_some() && len > 0 {
            assert!(buffer != 0, "rank {rank} writes its input");
            self.ranks[rank].memory[buffer][start..start + len].copy_from_slice(bytes);
        }
    }

    fn combined(&self, rank: usize, unit: usize, left: &[u8], right: &[u8]) -> Vec<u8> {
        let longest: Op =
            |a, b, to| to.copy_from_slice(std::cmp::max_by_key(a, b, |word| bytemuck::pod_read_unaligned::<u64>(word)));
        let op = self.cluster.op.filter(|_| !self.ranks[rank].is_in_word_pass).unwrap_or(longest);
        assert!(left.len() == right.len() && left.len().is_multiple_of(unit), "rank {rank} cuts an element");
        let mut result = vec![0; left.len()];
        result.chunks_mut(unit).zip(left.chunks(unit).zip(right.chunks(unit))).for_each(|(to, (a, b))| op(a, b, to));
        result
    }
}

/// One rank's hold on the world, for its boards or for the network.
#[derive(Clone, Copy)]
struct Handle<'a, 'world> {
    world: &'a RefCell<World<'world>>,
    call: &'a Outline<'a>,
    /// The board of the stage that is running, and the rank's place on it.
    board: usize,
    place: usize,
}

impl Handle<'_, '_> {
    fn spot(&self, Data { buf, start, len }: Data) -> Spot {
        let Outline { input, output, size, .. } = self.call;
        let (buffer, offset) = match buf {
            Buf::Input => (0, 0),
            Buf::Output => (1, 0),
            Buf::Temp => (2, 0),
            Buf::Spare(index) => (3 + index, 0),
            Buf::InputPart(rank) => (0, input.start(rank, *size)),
            Buf::OutputPart(rank) => (1, output.start(rank, *size)),
        };
        Spot { buffer, start: offset + start, len }
    }

    fn spend(&self, world: &mut World, time: f64) {
        world.ranks[self.call.rank].clocks[0].time += time;
    }

    /// Waits until `look` has a value. When it has none, it has arranged to be woken.
    fn until<T>(&self, mut look: impl FnMut(&mut World) -> Option<T>) -> impl Future<Output = T> {
        poll_fn(move |_| look(&mut self.world.borrow_mut()).map_or(Poll::Pending, Poll::Ready))
    }
}

impl Memory for Handle<'_, '_> {
    fn copy(&mut self, to: Data, from: Data) {
        self.copy_rows(to, from, 1, [0; 2]);
    }

    fn copy_rows(&mut self, to: Data, from: Data, rows: usize, strides: [usize; 2]) {
        let (world, rank) = (&mut *self.world.borrow_mut(), self.call.rank);
        assert_eq!(to.len, from.len, "rank {rank} copies {from:?} to {to:?}");
        // A row takes at least a cache line's time.
        self.spend(world, (rows * to.len.next_multiple_of(64)) as f64 * PER_COPIED_BYTE);
        for row in (0..rows).take_while(|_| world.cluster.op.is_some()).collect::<Vec<_>>() {
            let bytes = world.read(rank, self.spot(from.shifted(row * strides[1])));
            world.write(rank, self.spot(to.shifted(row * strides[0])), &bytes);
        }
    }

    fn combine(&mut self, to: Data, left: Data, right: Data) -> Result<()> {
        let (world, rank) = (&mut *self.world.borrow_mut(), self.call.rank);
        self.spend(world, to.len as f64 * world.cluster.model.per_reduced_byte);
        let result = world.combined(
            rank,
            self.call.unit,
            &world.read(rank, self.spot(left)),
            &world.read(rank, self.spot(right)),
        );
        world.write(rank, self.spot(to), &result);
        Ok(())
    }

    fn store(&mut self, to: Data, entry: WordPair) {
        self.world.borrow_mut().write(self.call.rank, self.spot(to.slice(0..ENTRY)), bytemuck::bytes_of(&entry));
    }

    fn load(&mut self, from: Data) -> Option<WordPair> {
        bytemuck::try_pod_read_unaligned(&self.world.borrow().read(self.call.rank, self.spot(from.slice(0..ENTRY))))
            .ok()
    }
}

/// One rank's part in a call.
async fn take_part(world: &RefCell<World<'_>>, call: Outline<'_>) -> Result<()> {
    let (cluster, rank, mut route) = (world.borrow().cluster, call.rank, Route::default());
    let mut pass = Pass::First;
    loop {
        route.select(pass, &call, &cluster.topology, None);
        let word = if route.is_of_word { Pass::own_measure(&call, &cluster.topology) } else { 0 };
        let call = &if route.is_of_word { call.of_word() } else { call };
        if cluster.op.is_some() {
            let own = &mut world.borrow_mut().ranks[rank];
            (own.memory[2], own.memory[3], own.memory[4]) =
                (vec![0; route.temp()], vec![0; route.spare], vec![0; route.spare]);
            own.is_in_word_pass = route.is_of_word;
        }
        let at = Spot { buffer: 2, start: 0, len: if route.is_of_word { 8 } else { 0 } };
        world.borrow_mut().write(rank, at, &word.to_ne_bytes());
        let handle = Handle { world, call, board: 0, place: 0 };
        let pipeline = Pipeline { route: &route, call, topology: &cluster.topology };
        if let Some(progress) = Pipeline::attempt(call, &cluster.topology, &mut { handle })? {
            pipeline.run(&mut { handle }, &mut { handle }, progress).await?;
        }
        if !route.is_of_word {
            let own = &mut world.borrow_mut().ranks[rank];
            own.route = route;
            own.memory[2..].fill(Vec::new());
            return Ok(());
        }
        // With no data, all ranks have the same parts.
        pass = Pass::Measured(bytemuck::try_pod_read_unaligned(&world.borrow().read(rank, at)).unwrap_or(word));
    }
}

/// Runs each rank's part, and returns the ranks as they ended. `memory` gives a rank's input and output.
fn run_all<'a>(
    cluster: &'a Cluster,
    memory: impl Fn(usize) -> [Vec<u8>; 2],
    part: impl AsyncFn(&RefCell<World<'a>>, usize) -> Result<()>,
) -> Vec<Rank> {
    let size = cluster.sites.len();
    let rank = |rank| {
        let [input, output] = memory(rank);
        Rank { memory: [input, output, Vec::new(), Vec::new(), Vec::new()], ..Rank::default() }
    };
    let (ranks, due) = ((0..size).map(rank).collect(), (0..size).map(|rank| Reverse((0, rank))).collect());
    let (rng, links) =
        (fastrand::Rng::with_seed(cluster.seed), vec![Default::default(); 16 * cluster.topology.near().nodes]);
    let world = &RefCell::new(World {
        cluster,
        rng,
        ranks,
        boards: Vec::new(),
        board_of: HashMap::new(),
        links,
        now: 0.0,
        due,
    });
    let mut running: Vec<_> = (0..size).map(|rank| Some(Box::pin(part(world, rank)))).collect();
    while let Some(Reverse((time, rank))) = { world.borrow_mut().due.pop() } {
        let now = world.borrow().now;
        world.borrow_mut().now = now.max(f64::from_bits(time));
        let Some(future) = &mut running[rank] else { continue };
        if let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            outcome.expect("the ranks make one call");
            running[rank] = None;
        }
    }
    assert!(running.iter().all(Option::is_none), "deadlock among {size} ranks");
    assert!(world.borrow().boards.iter().all(boards::Board::is_in_step), "a board's members differ on its rounds");
    let ranks = std::mem::take(&mut world.borrow_mut().ranks);
    assert!(ranks.iter().all(|rank| rank.port.is_idle()), "a message is left over");
    ranks
}

/// Runs a call, of which `call` gives each rank's outline.
fn simulate<'a>(
    cluster: &'a Cluster,
    memory: impl Fn(usize) -> [Vec<u8>; 2],
    call: impl Fn(usize) -> Outline<'a>,
) -> Vec<Rank> {
    run_all(cluster, memory, async |world, rank| take_part(world, call(rank)).await)
}

/// When the last rank has finished, and the most rounds of any.
fn end_of(ranks: &[Rank]) -> Moment {
    let mut end = Moment::default();
    ranks.iter().for_each(|rank| end.meet(rank.clocks[0]));
    end
}
