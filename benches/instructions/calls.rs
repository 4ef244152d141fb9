//! Short calls through Rust, for `benches/instructions/run` to count. It runs on two ranks.

use zcoll::{Call, Comm, Datatype, Neighbours, Op, Parts, Result};

const BATCHES: usize = 7;
const CALLS: usize = 100;

/// Callgrind counts only within this function, and writes its count each time that it returns.
#[inline(never)]
#[unsafe(no_mangle)]
fn counted_batch(call: &mut dyn FnMut(usize) -> Result<()>) -> Result<()> {
    (0..CALLS).try_for_each(call)
}

/// Prints a line for each batch, so that the script can name the counts.
fn case(world: &mut Comm, name: &str, mut call: impl FnMut(&mut Comm, usize) -> Result<()>) -> Result<()> {
    for _ in 0..BATCHES {
        world.barrier()?;
        counted_batch(&mut |index| call(world, index))?;
        if world.rank() == 0 {
            println!("batch,{name},{CALLS}");
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let world = &mut Comm::world()?;
    let (rank, peer) = (world.rank(), 1 - world.rank());
    let (mut a, mut b) = (vec![0.0f64; 64], vec![0.0f64; 64]);
    let (strided, parts) = (Datatype::of::<f64>().vector(4, 1, 2)?, Parts::packed(&Datatype::of::<f64>(), &[1, 1])?);
    let cell = |index| Datatype::of::<f64>().indexed_block(1, &[index]);
    let halo =
        Neighbours::new(&[(peer, 0, cell(1)?), (peer, 1, cell(2)?)], &[(peer, 0, cell(3)?), (peer, 1, cell(0)?)])?;

    case(world, "barrier", |world, _| world.barrier())?;
    case(world, "allreduce", |world, _| world.allreduce(&mut a[..1], Op::Sum))?;
    case(world, "allreduce of changing length", |world, index| world.allreduce(&mut a[..1 + index % 25], Op::Sum))?;
    case(world, "allreduce of a vector type", |world, _| world.allreduce(strided.view_mut(&mut a)?, Op::Sum))?;
    case(world, "bcast", |world, index| world.bcast(&mut a[..1], index % 2))?;
    case(world, "reduce", |world, index| world.reduce_into(&a[..1], &mut b[..1], Op::Sum, index % 2))?;
    case(world, "allgather", |world, _| world.allgather(&a[..1], &mut b[..2]))?;
    case(world, "alltoall", |world, _| world.alltoall(&a[..2], &mut b[..2]))?;
    case(world, "alltoallv", |world, _| world.alltoallv(parts.view(&a)?, parts.view_mut(&mut b)?))?;
    case(world, "send and recv", |world, _| {
        world.send(&a[..1], peer, 0)?;
        world.recv(&mut b[..1], peer, 0).map(drop)
    })?;
    case(world, "sendrecv", |world, _| world.sendrecv(&a[..1], peer, &mut b[..1], peer, 0).map(drop))?;
    case(world, "halo exchange", |world, _| world.exchange(&halo, &mut a))?;
    case(world, "started recv, and send", |world, _| {
        zcoll::scope(|scope| {
            scope.start(world, Call::recv(&mut b[..1], peer, 0))?;
            world.send(&a[rank..=rank], peer, 0)
        })
    })?;
    let mut sum = world.prepare([vec![0.0f64]], |[data]| Ok(Call::allreduce(data, Op::Sum)));
    case(world, "persistent allreduce", |world, _| sum.start(world).and_then(|()| sum.wait()).map(drop))
}
