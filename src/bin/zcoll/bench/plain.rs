//! The collectives on contiguous buffers.

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use zcoll::{Comm, Op};

use super::Suite;
use super::timing::{Bench, LINE, Row, fill, pattern};

pub const SIZES: [usize; 6] = [8, 256, 4 << 10, 64 << 10, 1 << 20, 16 << 20];

pub fn measure(bench: &mut Bench, suite: Suite, bytes: usize) -> Result<Row> {
    let (rank, size) = (bench.world.rank(), bench.world.size());
    let mut input = bench.memory(if suite == Suite::Alltoall { bytes * size } else { bytes })?;
    let mut output =
        bench.memory(if matches!(suite, Suite::Alltoall | Suite::Allgather) { bytes * size } else { bytes })?;
    let (output, lines) = (&mut *output, (0..input.len()).step_by(LINE).collect::<Vec<_>>());
    let mut root = 0;
    let mut call = |world: &mut Comm, input: &mut [u8]| match suite {
        Suite::Allreduce => {
            world.allreduce_into(cast_slice::<_, f64>(input), cast_slice_mut::<_, f64>(output), Op::Sum)
        }
        Suite::Allgather => world.allgather(input, &mut *output),
        Suite::Alltoall => world.alltoall(input, &mut *output),
        _ => {
            root = if root + 1 == size { 0 } else { root + 1 };
            world.bcast(input, root)
        }
    };
    let row = bench.collective(bytes, &mut input, &lines, &mut call)?;

    match suite {
        Suite::Allreduce => {
            cast_slice_mut(&mut input).iter_mut().enumerate().for_each(|(i, value)| *value = (i + rank) as f64)
        }
        _ => fill(&mut input, rank),
    }
    call(&mut bench.world, &mut input)?;
    let is_right = match suite {
        Suite::Allreduce => cast_slice::<_, f64>(output)
            .iter()
            .enumerate()
            .all(|(i, &sum)| sum == (i * size + size * (size - 1) / 2) as f64),
        Suite::Allgather => output.iter().enumerate().all(|(i, &byte)| byte == pattern(i / bytes, i % bytes)),
        Suite::Alltoall => {
            output.iter().enumerate().all(|(i, &byte)| byte == pattern(i / bytes, rank * bytes + i % bytes))
        }
        _ => input.iter().enumerate().all(|(i, &byte)| byte == pattern(root, i)),
    };
    ensure!(is_right, "rank {rank} got a wrong result");
    Ok(row)
}
