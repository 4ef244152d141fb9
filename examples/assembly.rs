//! Sparse assembly: `zcoll run -n 4 -- target/release/examples/assembly`.
//!
//! Each rank owns some nodes of a mesh, and adds its triangles' shares to their corners wherever
//! those live. One accumulate for each owner scatters the shares, and the owners take no part.

use std::collections::BTreeMap;

use zcoll::{Buffer, Comm, Datatype, Op, Target};

const NODES: usize = 10_000;
const TRIANGLES: usize = 30_000;

/// Each corner's node, and what the triangle adds to it.
fn shares(triangle: usize) -> [(usize, f64); 3] {
    [1, 31, 977].map(|step| (triangle * step % NODES, (triangle % 7) as f64))
}

fn main() -> zcoll::Result<()> {
    let mut world = Comm::world()?;
    let per_rank = NODES.div_ceil(world.size());
    let mut load = world.window(Buffer::<f64>::zeroed(per_rank)?)?;

    // A target's layout may name an element only once, so shares of one node are summed first.
    let mut by_owner = vec![BTreeMap::<isize, f64>::new(); world.size()];
    for (node, share) in (world.rank()..TRIANGLES).step_by(world.size()).flat_map(shares) {
        *by_owner[node / per_rank].entry((node % per_rank) as isize).or_default() += share;
    }
    for (owner, entries) in by_owner.into_iter().enumerate() {
        let (nodes, values): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        let scattered = Datatype::of::<f64>().indexed_block(1, &nodes)?;
        load.accumulate(&values, Target::new(owner, 0).with(&scattered), Op::Sum)?;
    }
    let own = load.into_buffer()?;

    let mut serial = vec![0.0; per_rank * world.size()];
    (0..TRIANGLES).flat_map(shares).for_each(|(node, share)| serial[node] += share);
    assert!(own[..] == serial[world.rank() * per_rank..][..per_rank]);
    if world.rank() == 0 {
        println!("assembly: {} ranks match the serial sum over {TRIANGLES} triangles", world.size());
    }
    Ok(())
}
