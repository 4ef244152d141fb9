//! Packing and the collectives on a layout. Results are checked run by run, without the kernels.

use std::ops::Range;

use anyhow::{Result, ensure};
use zcoll::{Buffer, Comm, Datatype, Op, Primitive, RecvConvertor, SendConvertor, Target};

use super::Suite;
use super::timing::{Bench, LINE, Memory, Row, fill};

/// A layout in a buffer that just holds it.
struct Placed<'a> {
    datatype: &'a Datatype,
    origin: usize,
    runs: Vec<Range<usize>>,
    /// One byte of each cache line that the layout covers.
    lines: Vec<usize>,
}

impl Placed<'_> {
    fn read(&self, memory: &[u8]) -> Vec<u8> {
        self.runs.iter().flat_map(|run| &memory[run.clone()]).copied().collect()
    }

    /// What `memory` should be once `packed` has been unpacked into it.
    fn written(&self, memory: &[u8], packed: &[u8]) -> Vec<u8> {
        let mut image = memory.to_vec();
        self.runs.iter().flat_map(Range::clone).zip(packed).for_each(|(at, &byte)| image[at] = byte);
        image
    }

    /// The same for a stream of floats whose element `i` is `value(i % 999)`.
    fn numbered(&self, memory: &[u8], value: impl Fn(usize) -> usize) -> Vec<u8> {
        let stream: Vec<_> = match self.datatype.uniform() {
            Some((Primitive::F32, count)) => (0..count).flat_map(|i| (value(i % 999) as f32).to_ne_bytes()).collect(),
            _ => (0..self.datatype.size() / 8).flat_map(|i| (value(i % 999) as f64).to_ne_bytes()).collect(),
        };
        self.written(memory, &stream)
    }
}

pub fn measure(bench: &mut Bench, suite: Suite, datatype: &Datatype) -> Result<Row> {
    let layout = datatype.layout(1)?;
    let origin = layout.span().start.min(0).unsigned_abs();
    let span = origin.wrapping_add_signed(layout.span().end);
    let (mut typed, mut packed) = (bench.memory(span)?, bench.memory(layout.size())?);
    let runs: Vec<_> = layout
        .cursor()
        .map(|run| origin.wrapping_add_signed(run.offset)..origin.wrapping_add_signed(run.offset) + run.len)
        .collect();
    let mut lines: Vec<_> = runs
        .iter()
        .flat_map(|run| (run.start / LINE..run.end.div_ceil(LINE)).map(|line| run.start.max(line * LINE)))
        .collect();
    lines.sort_unstable();
    lines.dedup_by_key(|at| *at / LINE);
    let placed = Placed { datatype, origin, runs, lines };

    let (row, is_right) = match suite {
        Suite::Pack => pack(bench, &placed, &mut typed, &mut packed)?,
        Suite::Unpack => unpack(bench, &placed, &mut typed, &mut packed)?,
        Suite::BcastTyped => bcast(bench, &placed, &mut typed)?,
        Suite::AccumulateTyped => accumulate(bench, &placed, &mut typed)?,
        _ => allreduce(bench, &placed, &mut typed, bench.memory(span)?)?,
    };
    ensure!(is_right, "rank {} got a wrong result", bench.world.rank());
    Ok(row)
}

fn pack(bench: &mut Bench, placed: &Placed, typed: &mut [u8], packed: &mut [u8]) -> Result<(Row, bool)> {
    fill(typed, 1);
    let bytes = packed.len();
    let mut work = || SendConvertor::new(placed.datatype.view_at(typed, placed.origin, 1)?).process(packed, 0);
    work()?;
    Ok((bench.local(bytes, work)?, placed.read(typed) == packed))
}

fn unpack(bench: &mut Bench, placed: &Placed, typed: &mut [u8], packed: &mut [u8]) -> Result<(Row, bool)> {
    fill(typed, 1);
    fill(packed, 2);
    let expected = placed.written(typed, packed);
    let mut work = || RecvConvertor::new(placed.datatype.view_mut_at(typed, placed.origin, 1)?).process(packed, 0);
    work()?;
    Ok((bench.local(packed.len(), work)?, expected == typed))
}

fn bcast(bench: &mut Bench, placed: &Placed, typed: &mut [u8]) -> Result<(Row, bool)> {
    let (size, mut root) = (bench.world.size(), 0);
    let row = bench.collective(placed.datatype.size(), typed, &placed.lines, |world, typed| {
        root = if root + 1 == size { 0 } else { root + 1 };
        world.bcast(placed.datatype.view_mut_at(typed, placed.origin, 1)?, root)
    })?;

    fill(typed, 0);
    let sent = placed.read(typed);
    fill(typed, bench.world.rank());
    let expected = placed.written(typed, &sent);
    bench.world.bcast(placed.datatype.view_mut_at(typed, placed.origin, 1)?, 0)?;
    Ok((row, expected == typed))
}

fn allreduce(bench: &mut Bench, placed: &Placed, input: &mut [u8], mut output: Memory) -> Result<(Row, bool)> {
    let (Placed { datatype, origin, .. }, output) = (placed, &mut *output);
    let call = |world: &mut Comm, input: &[u8], output: &mut [u8]| {
        world.allreduce_into(datatype.view_at(input, *origin, 1)?, datatype.view_mut_at(output, *origin, 1)?, Op::Sum)
    };
    let row = bench.collective(datatype.size(), input, &placed.lines, |world, input| call(world, input, output))?;

    let (rank, size) = (bench.world.rank(), bench.world.size());
    input.copy_from_slice(&placed.numbered(input, |i| i + rank));
    fill(output, rank);
    let expected = placed.numbered(output, |i| i * size + size * (size - 1) / 2);
    call(&mut bench.world, input, output)?;
    Ok((row, expected == output))
}

fn accumulate(bench: &mut Bench, placed: &Placed, input: &mut [u8]) -> Result<(Row, bool)> {
    let (Placed { datatype, origin, .. }, rank, size) = (placed, bench.world.rank(), bench.world.size());
    let (mut window, next) = (bench.world.window(Buffer::from_slice(input)?)?, (rank + 1) % size);
    let call = |window: &mut zcoll::Window<u8>, input: &[u8]| {
        window.accumulate(datatype.view_at(input, *origin, 1)?, Target::new(next, *origin).with(datatype), Op::Sum)?;
        window.flush(next)
    };
    let row = bench.collective(datatype.size(), input, &placed.lines, |_, input| call(&mut window, input))?;

    input.copy_from_slice(&placed.numbered(input, |i| i + rank));
    let expected = window.local(|own| {
        fill(own, rank);
        own.copy_from_slice(&placed.numbered(own, |i| i));
        placed.numbered(own, |i| 2 * i + (rank + size - 1) % size)
    })?;
    call(&mut window, input)?;
    Ok((row, expected == *window.into_buffer()?))
}
