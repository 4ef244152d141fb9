//! Which cells of a block go to which neighbours.

use std::array::from_fn;

use super::Grid;
use crate::comm::Neighbours;
use crate::datatype::{Datatype, Order};
use crate::error::{Result, refuse};

/// The exchange that fills a block's ghost cells: its outer layers, which hold copies of the neighbours' cells.
///
/// Ghosts past an edge that does not wrap around are left as they are, so they can hold boundary values.
/// With the feature `ndarray`, `exchange` and `exchange_while` work on any array.
///
/// ```
/// use zcoll::{Comm, Datatype, Grid};
///
/// let mut world = Comm::world()?;
/// let halo = Grid::new(&world, [0], [true])?.halo(1);
/// let mut row = [0.0, 1.0, 2.0, 3.0, 0.0];
/// world.exchange(&halo.pattern(&Datatype::of::<f64>(), [5])?, &mut row)?;
/// assert_eq!(row, [3.0, 1.0, 2.0, 3.0, 1.0]);
/// # Ok::<(), zcoll::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Halo<const N: usize> {
    pub(super) grid: Grid<N>,
    pub(super) widths: [usize; N],
    has_corners: bool,
    #[cfg(feature = "ndarray")]
    pub(super) patterns: super::arrays::Patterns<N>,
}

impl<const N: usize> Grid<N> {
    /// The halo of blocks that have `width` layers of ghosts on every side.
    pub fn halo(&self, width: usize) -> Halo<N> {
        self.halo_with([width; N])
    }

    /// [`halo`](Self::halo) with a width for each axis, which may be 0.
    pub fn halo_with(&self, widths: [usize; N]) -> Halo<N> {
        Halo {
            grid: *self,
            widths,
            has_corners: true,
            #[cfg(feature = "ndarray")]
            patterns: Default::default(),
        }
    }
}

impl<const N: usize> Halo<N> {
    /// Leaves out the ghosts at edges and corners, which a stencil without diagonals does not need.
    pub fn faces_only(self) -> Self {
        Self { has_corners: false, ..self.grid.halo_with(self.widths) }
    }

    /// The exchange for a slice that holds a block of this shape, ghosts included, with the last index running fastest.
    pub fn pattern(&self, element: &Datatype, shape: [usize; N]) -> Result<Neighbours> {
        self.pattern_of(shape, |starts, lens| element.subarray(&shape, &lens, &starts, Order::C))
    }

    /// `part` gives the layout of the cells with these starts and lengths.
    pub(super) fn pattern_of(
        &self,
        shape: [usize; N],
        part: impl Fn([usize; N], [usize; N]) -> Result<Datatype>,
    ) -> Result<Neighbours> {
        let widths = self.widths;
        if let Some(axis) = (0..N).find(|&axis| shape[axis] / 3 < widths[axis]) {
            let (len, width) = (shape[axis], widths[axis]);
            refuse!(
                Argument,
                "axis {axis} of the block has {len} cells, too few for {width} ghosts at each end and as many of its own; \
                 count the ghosts in the shape, or use fewer ranks"
            );
        }
        let (mut sends, mut receives, directions) = (Vec::new(), Vec::new(), 3u32.pow(N as u32));
        for direction in 0..directions {
            let steps: [isize; N] = from_fn(|axis| (direction / 3u32.pow(axis as u32) % 3) as isize - 1);
            let lens = from_fn(|axis| if steps[axis] == 0 { shape[axis] - 2 * widths[axis] } else { widths[axis] });
            let crossed = steps.iter().filter(|&&step| step != 0).count();
            let is_wanted = (crossed == 1 || (crossed > 1 && self.has_corners)) && !lens.contains(&0);
            let Some(rank) = self.grid.neighbour(steps).filter(|_| is_wanted) else { continue };
            // The layers that lie so many widths in from the block's edge.
            let layers = |depth: usize| {
                let start = |axis: usize| match steps[axis] {
                    -1 => depth * widths[axis],
                    0 => widths[axis],
                    _ => shape[axis] - (depth + 1) * widths[axis],
                };
                part(from_fn(start), lens)
            };
            sends.push((rank, direction, layers(1)?));
            receives.push((rank, directions - 1 - direction, layers(0)?));
        }
        Neighbours::new(&sends, &receives)
    }
}
