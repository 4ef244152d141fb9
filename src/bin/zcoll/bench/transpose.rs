//! The transpose of a distributed FFT: a cube of complex doubles, held in slabs along its first
//! axis, ends up in slabs along another.

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use zcoll::{Comm, Complex, Datatype, Order, Parts};

use super::timing::{Bench, LINE, Row};

pub fn measure(bench: &mut Bench, side: usize, axis: usize) -> Result<Row> {
    let (rank, size) = (bench.world.rank(), bench.world.size());
    ensure!(side.is_multiple_of(size), "transpose needs 1, 2, 4, 8 or 16 ranks");
    let slab = side / size;
    let thin_along =
        |axes: &[usize]| -> [usize; 3] { std::array::from_fn(|each| if axes.contains(&each) { slab } else { side }) };
    // The blocks of an array that is thin along one axis, side by side along another.
    let blocks = |thin: usize, along: usize| {
        let starts =
            |peer: usize| -> [usize; 3] { std::array::from_fn(|each| if each == along { peer * slab } else { 0 }) };
        let block = |peer| {
            Datatype::of::<Complex<f64>>().subarray(
                &thin_along(&[thin]),
                &thin_along(&[0, axis]),
                &starts(peer),
                Order::C,
            )
        };
        Parts::of_types(&(0..size).map(block).collect::<zcoll::Result<Vec<_>>>()?)
    };
    let (sent, received, points) = (blocks(0, axis)?, blocks(axis, 0)?, slab * side * side);

    let (mut input, mut output) = (bench.memory(16 * points)?, bench.memory(16 * points)?);
    let (output, lines) = (&mut *output, (0..16 * points).step_by(LINE).collect::<Vec<_>>());
    let mut call = |world: &mut Comm, input: &mut [u8]| world.alltoallw(sent.view(input)?, received.view_mut(output)?);
    let row = bench.collective(16 * points, &mut input, &lines, &mut call)?;

    // Each point holds its index in the whole cube.
    let value = |index: usize| [index as f64, -(index as f64)];
    cast_slice_mut(&mut input).iter_mut().enumerate().for_each(|(i, point)| *point = value(rank * points + i));
    call(&mut bench.world, &mut input)?;
    let shape = thin_along(&[axis]);
    let is_right = cast_slice::<_, [f64; 2]>(output).iter().enumerate().all(|(i, &point)| {
        let mut at = [i / shape[2] / shape[1], i / shape[2] % shape[1], i % shape[2]];
        at[axis] += rank * slab;
        point == value((at[0] * side + at[1]) * side + at[2])
    });
    ensure!(is_right, "rank {rank} got a wrong result");
    Ok(row)
}
