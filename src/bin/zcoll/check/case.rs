//! One case: an operation, this rank's buffers for it, and what they should hold afterwards.

use std::ops::Range;

use fastrand::Rng;
use zcoll::{Buffer, Call, Comm, GpuMemory, NeighbourRanks, Neighbours, Parts, Result, Status, Storage};

use super::memory::{Memory, Origin};
use super::side::CheckedBuffer;
use super::values::{Values, mix};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Bcast,
    Allreduce,
    Reduce,
    ReduceScatter,
    ReduceScatterv,
    Scan,
    Exscan,
    Gather,
    Gatherv,
    Scatter,
    Scatterv,
    Allgather,
    Allgatherv,
    Alltoall,
    Alltoallw,
    Sendrecv,
    Exchange,
    Barrier,
}

use Operation::*;

/// The two that matter most come often. The length has no factor in common with the sizes' cycle.
const CYCLE: [Operation; 23] = [
    Allreduce,
    Bcast,
    Allgather,
    Alltoallw,
    Reduce,
    Exchange,
    Bcast,
    Allreduce,
    Gatherv,
    Scatter,
    Sendrecv,
    ReduceScatter,
    Scan,
    Allreduce,
    Bcast,
    Allgatherv,
    Alltoall,
    Gather,
    Scatterv,
    ReduceScatterv,
    Exscan,
    Barrier,
    Allreduce,
];

/// A stretch of the output: which ranks' elements, combined if they are several.
struct Block {
    ranks: Range<usize>,
    indices: Range<usize>,
}

/// What a rank found wrong.
pub struct Fault {
    pub what: String,
    /// The one rank from which the data should have come.
    pub source: Option<usize>,
}

pub struct Case {
    operation: Operation,
    values: Values,
    count: usize,
    root: usize,
    in_place: bool,
    /// The ranks that this one sends to and receives from, in the calls that are not collectives.
    neighbours: [usize; 2],
    /// In place, the input is not used.
    input: CheckedBuffer,
    output: CheckedBuffer,
    expected: Vec<Block>,
    rng: Rng,
}

impl Case {
    /// Every rank makes the same case from `seed` and `number`, with its own layouts.
    pub fn new(seed: u64, number: usize, rank: usize, size: usize) -> Result<Self> {
        let (operation, mut shared, mut rng) = (
            CYCLE[number % CYCLE.len()],
            Rng::with_seed(mix(seed, number, 0)),
            Rng::with_seed(mix(seed, number, rank + 1)),
        );
        // Tiny, long with long runs, long with short runs, near an eager limit, and long with runs that differ by rank.
        let class = number % 5;
        let reduces = matches!(operation, Allreduce | Reduce | ReduceScatter | ReduceScatterv | Scan | Exscan);
        let values = Values::random(&mut shared, size, reduces, matches!(class, 1 | 4));
        let is_split = !matches!(operation, Bcast | Allreduce | Reduce | Scan | Exscan | Sendrecv | Exchange);
        let shrink = if is_split { size.div_ceil(4) } else { size.div_ceil(32) };
        let count = match class {
            0 => shared.usize(..20),
            3 => {
                let longest = if shared.bool() { 12_000 } else { 80_000 / shrink };
                shared.usize(1..longest.max(2)) / values.size
            }
            _ => {
                (shared.usize(3..=if is_split { 4 } else { 12 }) << 15)
                    / values.size.next_power_of_two()
                    / shrink.next_power_of_two()
            }
        };
        let mut run = || {
            let bytes = match (class, rng.u8(..3)) {
                (1, _) | (4, 0) => [16 << 10, 64 << 10],
                (4, 1) => [2 << 10, 8 << 10],
                (_, 0) => [1, 1],
                _ => [1, 256],
            };
            bytes.map(|bytes: usize| bytes.div_ceil(values.size))
        };
        let (runs, root, shift) = ([run(), run()], shared.usize(..size), shared.usize(..size));
        let in_place = matches!(operation, Bcast | Exchange)
            || (matches!(operation, Allreduce | Reduce | Scan | Exscan | Allgather | Allgatherv) && shared.bool());
        let neighbours @ [_, from] = [(rank + shift) % size, (rank + size - shift) % size];

        // The elements that go from one rank to another, and where they start in the sender's input.
        let varies = matches!(operation, ReduceScatterv | Gatherv | Scatterv | Allgatherv | Alltoallw);
        let between = |from, to| {
            if varies { [0, count / 2, count, count][mix(seed ^ number as u64, from, to) as usize % 4] } else { count }
        };
        let share = |from, to| {
            let start = (0..to).map(|before| between(from, before)).sum::<usize>();
            start..start + between(from, to)
        };
        let block = |rank: usize, indices| Block { ranks: rank..rank + 1, indices };
        let whole = |ranks| vec![Block { ranks, indices: 0..count }];
        let (sent, expected): (Vec<_>, Vec<_>) = match operation {
            Barrier => (vec![0], Vec::new()),
            Bcast => (vec![count], whole(root..root + 1)),
            Allreduce => (vec![count], whole(0..size)),
            Reduce => (vec![count], whole(if rank == root { 0..size } else { 0..0 })),
            Scan => (vec![count], whole(0..rank + 1)),
            Exscan => (vec![count], whole(0..rank)),
            ReduceScatter | ReduceScatterv => {
                ((0..size).map(|to| between(0, to)).collect(), vec![Block { ranks: 0..size, indices: share(0, rank) }])
            }
            Scatter | Scatterv => (
                (0..if rank == root { size } else { 0 }).map(|to| between(0, to)).collect(),
                vec![block(root, share(0, rank))],
            ),
            Gather | Gatherv if rank != root => (vec![between(rank, 0)], Vec::new()),
            Gather | Gatherv | Allgather | Allgatherv => {
                (vec![between(rank, 0)], (0..size).map(|from| block(from, 0..between(from, 0))).collect())
            }
            Alltoall | Alltoallw => (
                (0..size).map(|to| between(rank, to)).collect(),
                (0..size).map(|from| block(from, share(from, rank))).collect(),
            ),
            Sendrecv => (vec![count], whole(from..from + 1)),
            // Two parts are sent, one each way, and stay as they are. Two are received after them.
            Exchange => (
                vec![2 * count],
                vec![
                    block(rank, 0..count),
                    block(rank, count..2 * count),
                    block(from, 0..count),
                    block(neighbours[0], count..2 * count),
                ],
            ),
        };

        let received: Vec<_> = expected.iter().map(|block| block.indices.len()).collect();
        let mut side = |counts: &[usize], run| match varies || operation == Exchange {
            true if !counts.is_empty() => CheckedBuffer::random(&mut rng, values.element, counts, run),
            _ => CheckedBuffer::random(&mut rng, values.element, &[counts.iter().sum()], run),
        };
        let (mut input, mut output) = (side(if in_place { &[] } else { &sent }, runs[0])?, side(&received, runs[1])?);
        let own = values.stream(rank..rank + 1, 0..sent.iter().sum());
        match operation {
            _ if !in_place => input.write(0, &own),
            Allgather | Allgatherv => output.write(received[..rank].iter().sum(), &own),
            _ => output.write(0, &own),
        }
        Ok(Self { operation, values, count, root, in_place, neighbours, input, output, expected, rng })
    }

    fn call<'a>(&self, rank: usize, [input, output]: [Memory<'a>; 2]) -> Result<Call<'a>> {
        let (op, root, [to, from]) = (self.values.op(), self.root, self.neighbours);
        let (sent, received) = (&self.input.types, &self.output.types);
        Ok(match (self.operation, self.in_place) {
            (Barrier, _) => Call::barrier(),
            (Bcast, _) => Call::bcast(output.view_mut(&received[0])?, root),
            (Allreduce, true) => Call::allreduce(output.view_mut(&received[0])?, op),
            (Reduce, true) => Call::reduce(output.view_mut(&received[0])?, op, root),
            (Scan, true) => Call::scan(output.view_mut(&received[0])?, op),
            (Exscan, true) => Call::exscan(output.view_mut(&received[0])?, op),
            (Allgather, true) => Call::allgather_in_place(output.view_mut(&received[0])?),
            (Allgatherv, true) => Call::allgatherv_in_place(output.parts_mut(&self.output.parts()?)?),
            (Allgatherv, false) => Call::allgatherv(input.view(&sent[0])?, output.parts_mut(&self.output.parts()?)?),
            (Gatherv, _) if rank != root => Call::gatherv(input.view(&sent[0])?, None, root),
            (Gatherv, _) => Call::gatherv(input.view(&sent[0])?, output.parts_mut(&self.output.parts()?)?, root),
            (Scatterv, _) if rank != root => Call::scatterv(None, output.view_mut(&received[0])?, root),
            (Scatterv, _) => Call::scatterv(input.parts(&self.input.parts()?)?, output.view_mut(&received[0])?, root),
            (ReduceScatterv, _) => {
                Call::reduce_scatterv(input.parts(&self.input.parts()?)?, output.view_mut(&received[0])?, op)
            }
            (Alltoallw, _) => {
                Call::alltoallw(input.parts(&self.input.parts()?)?, output.parts_mut(&self.output.parts()?)?)
            }
            (Exchange, _) => {
                let (sends, receives) = ([(to, 0), (from, 1)], [(from, 0), (to, 1)]);
                let edges = |ends: [(usize, u32); 2], first: usize| {
                    [0, 1].map(|edge| (ends[edge].0, ends[edge].1, received[first + edge].clone()))
                };
                match output {
                    Memory::Host(bytes) => {
                        Call::exchange(&Neighbours::new(&edges(sends, 0), &edges(receives, 2))?, bytes)
                    }
                    Memory::Gpu(origin) => Call::neighbour_alltoallw(
                        &NeighbourRanks::new(&sends, &receives),
                        Memory::Gpu(origin).parts(&Parts::of_types(&received[..2])?)?,
                        Memory::Gpu(origin).parts_mut(&Parts::of_types(&received[2..])?)?,
                    ),
                }
            }
            (operation, _) => {
                let (input, output) = (input.view(&sent[0])?, output.view_mut(&received[0])?);
                match operation {
                    Allreduce => Call::allreduce_into(input, output, op),
                    Reduce => Call::reduce_into(input, output, op, root),
                    Scan => Call::scan_into(input, output, op),
                    Exscan => Call::exscan_into(input, output, op),
                    ReduceScatter => Call::reduce_scatter(input, output, op),
                    Gather => Call::gather(input, output, root),
                    Scatter => Call::scatter(input, output, root),
                    Allgather => Call::allgather(input, output),
                    Alltoall => Call::alltoall(input, output),
                    _ => Call::sendrecv(input, to, output, None, root as u32),
                }
            }
        })
    }

    /// Runs the case. Each rank picks for itself between slices and `Buffer`s, and between the
    /// blocking and the non-blocking form. With `twice`, all run it twice as a persistent request.
    ///
    /// If the job `has_gpu`, three buffers in four go there.
    pub fn run(mut self, comm: &mut Comm, twice: bool, has_gpu: bool) -> Result<Option<Fault>> {
        let mut on_gpu = |bytes: &[u8]| (has_gpu && self.rng.u8(..4) > 0).then(|| GpuMemory::new(bytes)).transpose();
        let on_gpu = [on_gpu(&self.input.bytes)?, on_gpu(&self.output.bytes)?];
        let on_gpu = on_gpu.each_ref().map(Option::as_ref);
        if self.rng.u8(..3) == 0 {
            let buffers = [Buffer::from_slice(&self.input.bytes)?, Buffer::from_slice(&self.output.bytes)?];
            self.run_in(buffers, on_gpu, comm, twice)
        } else {
            let buffers = [self.input.bytes.clone(), self.output.bytes.clone()];
            self.run_in(buffers, on_gpu, comm, twice)
        }
    }

    fn run_in<B: Storage<Item = u8>>(
        mut self,
        mut buffers: [B; 2],
        on_gpu: [Option<&GpuMemory>; 2],
        comm: &mut Comm,
        twice: bool,
    ) -> Result<Option<Fault>> {
        // SAFETY: every call and request ends within this function, and `CheckedBuffer` keeps its layouts within its bytes.
        let (rank, origins) = (comm.rank(), on_gpu.map(|memory| memory.map(|memory| unsafe { Origin::of(memory) })));
        let status = if twice {
            let mut request = comm.prepare(buffers, |slices| self.call(rank, Memory::pair(slices, origins)));
            request.start(comm).and_then(|()| request.wait())?;
            request.buffers()?[1].copy_from_slice(&self.output.bytes);
            on_gpu[1].iter().try_for_each(|memory| memory.write(&self.output.bytes))?;
            // Or a receive from any source could take a message of the second run.
            comm.barrier()?;
            let status = request.start(comm).and_then(|()| request.wait())?;
            buffers = request.into_buffers();
            status
        } else {
            let call = self.call(rank, Memory::pair(buffers.each_mut().map(|buffer| &mut **buffer), origins))?;
            if self.rng.u8(..3) == 0 { zcoll::scope(|scope| scope.start(comm, call)?.wait())? } else { comm.run(call)? }
        };
        if self.operation == Sendrecv {
            comm.barrier()?;
        }
        for (buffer, memory) in buffers.iter_mut().zip(on_gpu) {
            memory.map(GpuMemory::read).transpose()?.into_iter().for_each(|bytes| buffer.copy_from_slice(&bytes));
        }
        Ok(self
            .judge(status, &buffers[0], &buffers[1])
            .map(|(what, source)| Fault { what: format!("{self}: {what}"), source }))
    }

    fn judge(&mut self, status: Status, input: &[u8], output: &[u8]) -> Option<(String, Option<usize>)> {
        let (from, mut starts) = (self.neighbours[1], vec![0]);
        if self.operation == Sendrecv
            && (status.source, status.tag, status.bytes) != (from, self.root as u32, self.count * self.values.size)
        {
            return Some((format!("the receive reported {status:?}"), Some(from)));
        }
        if let Some((byte, _)) = self.input.first_difference(input) {
            return Some((format!("byte {byte} of the input was changed"), None));
        }
        for block in &self.expected {
            let start = starts[starts.len() - 1];
            if !block.ranks.is_empty() {
                self.output.write(start, &self.values.stream(block.ranks.clone(), block.indices.clone()));
            }
            starts.push(start + block.indices.len());
        }
        let (byte, element) = self.output.first_difference(output)?;
        let values = format!("byte {byte} is {:#04x} and should be {:#04x}", output[byte], self.output.bytes[byte]);
        let Some(element) = element else { return Some((format!("a gap was written: {values}"), None)) };
        let ranks = &self.expected[starts.partition_point(|&start| start <= element) - 1].ranks;
        Some((format!("element {element} is wrong: {values}"), (ranks.len() == 1).then_some(ranks.start)))
    }
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { operation, count, values, .. } = self;
        write!(
            f,
            "{operation:?} of {count} {} with op {:?} into {}",
            values.element.text,
            values.rule,
            self.output.types[0].abridged(160)
        )
    }
}
