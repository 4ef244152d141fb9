//! A 3-D Jacobi solver with halos: `zcoll run -n 4 -- target/release/examples/jacobi`.
//!
//! The cube is cut along its last axis, so each halo is a strided face. The faces travel while the interior is swept.

use zcoll::{Call, Comm, Datatype, Neighbours, Op, Order};

const SIDE: usize = 24;
const STEPS: usize = 40;
/// The cells of a plane, with its border.
const PLANE: usize = (SIDE + 2) * (SIDE + 2);

/// The first value of a cell. Those on the cube's border keep it.
fn start(cell: usize, z: usize) -> f64 {
    ((cell * 7 + z * 13) % 10) as f64
}

/// `depth` planes, and the two that lie below and above them.
struct Slab {
    depth: usize,
    grid: Vec<f64>,
    ghosts: Vec<f64>,
}

impl Slab {
    fn new(first: usize, depth: usize) -> Self {
        let grid = (0..PLANE * depth).map(|i| start(i / depth, first + 1 + i % depth)).collect();
        let ghosts = (0..2 * PLANE).map(|i| start(i % PLANE, first + i / PLANE * (depth + 1))).collect();
        Self { depth, grid, ghosts }
    }
}

/// Sweeps some planes into `new`, and returns the largest change. Only the first and last plane need ghosts.
fn sweep(old: &[f64], ghosts: &[f64], new: &mut [f64], planes: impl Iterator<Item = usize> + Clone) -> f64 {
    let (depth, mut change) = (old.len() / PLANE, 0f64);
    for cell in (1..=SIDE).flat_map(|x| (1..=SIDE).map(move |y| x * (SIDE + 2) + y)) {
        for z in planes.clone() {
            let (i, row) = (cell * depth + z, (SIDE + 2) * depth);
            let below = if z == 0 { ghosts[cell] } else { old[i - 1] };
            let above = if z + 1 == depth { ghosts[PLANE + cell] } else { old[i + 1] };
            new[i] = (old[i - row] + old[i + row] + old[i - depth] + old[i + depth] + below + above) / 6.0;
            change = change.max((new[i] - old[i]).abs());
        }
    }
    change
}

fn main() -> zcoll::Result<()> {
    let mut world = Comm::world()?;
    let (rank, size) = (world.rank(), world.size());
    assert!(size <= SIDE, "each rank needs a plane");
    let first = rank * SIDE / size;
    let Slab { depth, mut grid, mut ghosts } = Slab::new(first, (rank + 1) * SIDE / size - first);

    let (real, mut sends, mut receives) = (Datatype::of::<f64>(), Vec::new(), Vec::new());
    for (neighbour, z, ghost) in [(rank.wrapping_sub(1), 0, 0), (rank + 1, depth - 1, 1)] {
        if neighbour < size {
            sends.push((neighbour, 0, real.subarray(&[PLANE, depth], &[PLANE, 1], &[0, z], Order::C)?));
            receives.push((neighbour, 0, real.subarray(&[2, PLANE], &[1, PLANE], &[ghost, 0], Order::C)?));
        }
    }
    let halo = Neighbours::separate(&sends, &receives)?;

    let (mut new, mut serial, mut change) = (grid.clone(), Slab::new(0, SIDE), 0.0);
    for _ in 0..STEPS {
        let inside = zcoll::scope(|scope| {
            scope.start(&mut world, Call::exchange_into(&halo, &grid, &mut ghosts))?;
            zcoll::Result::Ok(sweep(&grid, &[], &mut new, 1..depth - 1))
        })?;
        change = inside.max(sweep(&grid, &ghosts, &mut new, [0, depth - 1].into_iter()));
        std::mem::swap(&mut grid, &mut new);
        world.allreduce(&mut change, Op::Max)?;
        assert_eq!(change, sweep(&serial.grid.clone(), &serial.ghosts, &mut serial.grid, 0..SIDE));
    }
    assert!(grid.chunks(depth).zip(serial.grid.chunks(SIDE)).all(|(ours, all)| *ours == all[first..first + depth]));
    if rank == 0 {
        println!("jacobi: {size} ranks match the serial solver; the last change was {change:.5}");
    }
    Ok(())
}
