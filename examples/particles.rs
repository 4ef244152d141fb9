//! Heat spreads over a periodic 2-D grid, and particles drift towards it, from rank to rank:
//! `zcoll run -n 4 -- target/release/examples/particles`.

#![allow(clippy::reversed_empty_ranges, reason = "in a slice of an array, -1 counts from the end")]

use ndarray::{Array2, ArrayView2, ArrayViewMut2, Zip, s};
use zcoll::{Comm, Element, Grid, Op};

const SHAPE: [usize; 2] = [48, 36];
const PARTICLES: u32 = 500;
const STEPS: usize = 30;

/// It has four bytes of padding.
#[derive(Clone, Copy, Debug, PartialEq, Element)]
#[repr(C)]
struct Particle {
    at: [f64; 2],
    id: u32,
}

impl Particle {
    fn new(id: u32) -> Self {
        Self { at: [(f64::from(id) * 7.31) % SHAPE[0] as f64, (f64::from(id) * 3.17) % SHAPE[1] as f64], id }
    }

    fn cell(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.at[axis] as usize % SHAPE[axis])
    }

    /// `heat` has one layer of ghosts, and its own cells start at `first`.
    fn drift(&mut self, heat: &Array2<f64>, first: [usize; 2]) {
        let [i, j] = [0, 1].map(|axis| self.cell()[axis] - first[axis] + 1);
        let slope = [heat[[i + 1, j]] - heat[[i - 1, j]], heat[[i, j + 1]] - heat[[i, j - 1]]];
        self.at = [0, 1].map(|axis| (self.at[axis] + 0.4 + slope[axis]).rem_euclid(SHAPE[axis] as f64));
    }
}

/// A block of the first temperatures, with its ghosts.
fn start(first: [usize; 2], lens: [usize; 2]) -> Array2<f64> {
    Array2::from_shape_fn(lens.map(|len| len + 2), |(i, j)| ((first[0] + i) * 7 + (first[1] + j) * 13) as f64 % 10.0)
}

/// Writes the mean of each cell's four neighbours. `old` is one layer larger than `new`.
fn spread(old: ArrayView2<f64>, new: ArrayViewMut2<f64>) {
    Zip::from(new).and(old.windows((3, 3))).for_each(|cell, around| {
        *cell = (around[[0, 1]] + around[[2, 1]] + around[[1, 0]] + around[[1, 2]]) / 4.0;
    });
}

/// The same steps on one array, with no communication.
fn serial() -> (Array2<f64>, Vec<Particle>) {
    let (mut heat, mut particles) = (start([0, 0], SHAPE), Vec::from_iter((0..PARTICLES).map(Particle::new)));
    for _ in 0..STEPS {
        let inside = |index: usize, len: usize| (index + len - 1) % len + 1;
        let old = Array2::from_shape_fn(heat.dim(), |(i, j)| heat[[inside(i, SHAPE[0]), inside(j, SHAPE[1])]]);
        spread(old.view(), heat.slice_mut(s![1..-1, 1..-1]));
        particles.iter_mut().for_each(|particle| particle.drift(&old, [0, 0]));
    }
    (heat, particles)
}

fn main() -> zcoll::Result<()> {
    let mut world = Comm::world()?;
    let grid = Grid::new(&world, [0, 0], [true, true])?;
    let (mut halo, [rows, columns]) = (grid.halo(1).faces_only(), grid.share(SHAPE));
    let owner = |particle: &Particle| grid.owner(SHAPE, particle.cell()).expect("a cell is on the grid");
    let first = [rows.start, columns.start];
    let mut heat = start(first, [rows.len(), columns.len()]);
    let mut particles: Vec<_> = (0..PARTICLES).map(Particle::new).filter(|each| owner(each) == world.rank()).collect();

    let (mut new, mut migrations) = (heat.clone(), 0);
    for _ in 0..STEPS {
        // The interior needs no ghosts, so it is worked out while they travel.
        halo.exchange_while(&mut world, &mut heat, |own| spread(own, new.slice_mut(s![2..-2, 2..-2])))?;
        spread(heat.slice(s![..3, ..]), new.slice_mut(s![1..2, 1..-1]));
        spread(heat.slice(s![-3.., ..]), new.slice_mut(s![-2..-1, 1..-1]));
        spread(heat.slice(s![.., ..3]), new.slice_mut(s![1..-1, 1..2]));
        spread(heat.slice(s![.., -3..]), new.slice_mut(s![1..-1, -2..-1]));

        let mut outgoing = vec![Vec::new(); world.size()];
        for mut particle in particles {
            particle.drift(&heat, first);
            migrations += usize::from(owner(&particle) != world.rank());
            outgoing[owner(&particle)].push(particle);
        }
        particles = world.alltoall_vecs(&outgoing)?.concat();
        std::mem::swap(&mut heat, &mut new);
    }

    let (all_heat, all_particles) = serial();
    assert_eq!(heat.slice(s![1..-1, 1..-1]), all_heat.slice(s![1.., 1..]).slice(s![rows, columns]));
    let mut gathered = world.allgather_vecs(&particles)?.concat();
    gathered.sort_by_key(|particle| particle.id);
    assert_eq!(gathered, all_particles);
    if let Some(migrations) = world.reduce_value(migrations, Op::Sum, 0)? {
        println!("particles: {:?} ranks match the serial run, after {migrations} migrations", grid.dims());
    }
    Ok(())
}
