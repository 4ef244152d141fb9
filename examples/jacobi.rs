//! A 3-D Jacobi solver with halos: `zcoll run -n 4 -- target/release/examples/jacobi`.
//!
//! The cube is cut along its last axis, so each halo is a strided face.

use zcoll::{Comm, Datatype, Neighbours, Op, Order};

const SIDE: usize = 24;
const STEPS: usize = 40;

/// A slab of `depth` planes from plane `first` on, inside a border of fixed values.
fn slab(first: usize, depth: usize) -> Vec<f64> {
    let start = |i: usize| ((i / (depth + 2) * 7 + (first + i % (depth + 2)) * 13) % 10) as f64;
    (0..(SIDE + 2) * (SIDE + 2) * (depth + 2)).map(start).collect()
}

/// One sweep. Returns the largest change.
fn sweep(grid: &mut [f64], depth: usize) -> f64 {
    let (old, row, plane, mut change) = (grid.to_vec(), depth + 2, (SIDE + 2) * (depth + 2), 0f64);
    for i in (1..=SIDE).flat_map(|x| (1..=SIDE).flat_map(move |y| (1..=depth).map(move |z| x * plane + y * row + z))) {
        grid[i] = (old[i - plane] + old[i + plane] + old[i - row] + old[i + row] + old[i - 1] + old[i + 1]) / 6.0;
        change = change.max((grid[i] - old[i]).abs());
    }
    change
}

fn main() -> zcoll::Result<()> {
    let mut world = Comm::world()?;
    let (rank, size) = (world.rank(), world.size());
    assert!(size <= SIDE, "each rank needs a plane");
    let (first, depth) = (rank * SIDE / size, (rank + 1) * SIDE / size - rank * SIDE / size);

    let face =
        |z| Datatype::of::<f64>().subarray(&[SIDE + 2, SIDE + 2, depth + 2], &[SIDE, SIDE, 1], &[1, 1, z], Order::C);
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    for (neighbour, inner, ghost) in [(rank.wrapping_sub(1), 1, 0), (rank + 1, depth, depth + 1)] {
        if neighbour < size {
            sends.push((neighbour, 0, face(inner)?));
            receives.push((neighbour, 0, face(ghost)?));
        }
    }
    let halo = Neighbours::new(&sends, &receives)?;

    let (mut grid, mut serial, mut change) = (slab(first, depth), slab(0, SIDE), 0.0);
    for _ in 0..STEPS {
        change = sweep(&mut grid, depth);
        world.exchange(&halo, &mut grid)?;
        world.allreduce(&mut change, Op::Max)?;
        assert_eq!(change, sweep(&mut serial, SIDE));
    }
    assert!(
        grid.chunks(depth + 2).zip(serial.chunks(SIDE + 2)).all(|(ours, all)| *ours == all[first..first + depth + 2])
    );
    if rank == 0 {
        println!("jacobi: {size} ranks match the serial solver; the last change was {change:.5}");
    }
    Ok(())
}
