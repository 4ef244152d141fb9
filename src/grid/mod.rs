//! Ranks laid out as a grid.

#[cfg(feature = "ndarray")]
mod arrays;
mod halo;

use std::array::from_fn;
use std::ops::Range;

pub use self::halo::Halo;
use crate::comm::Comm;
use crate::error::{Result, refuse};

/// The most axes. A rank has 3 to that power neighbours, less one.
const MOST_AXES: usize = 8;

/// The ranks of a communicator as a grid of `N` axes, as in `MPI_Cart_create`. The last axis runs fastest.
///
/// It is plain arithmetic: making one sends nothing, and the ranks keep their numbers.
///
/// ```
/// let world = zcoll::Comm::world()?;
/// let grid = zcoll::Grid::new(&world, [0, 0], [true, false])?;
/// let [rows, columns] = grid.share([100, 80]);
/// let (from, to) = grid.shift(0, 1);
/// assert!(from.is_some() && to.is_some() && grid.owner([100, 80], [rows.start, columns.start]) == Some(world.rank()));
/// # Ok::<(), zcoll::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid<const N: usize> {
    dims: [usize; N],
    periodic: [bool; N],
    rank: usize,
}

/// `count` falling factors of `product`, of which none is above `limit` and the first is as small as can be.
fn factors(product: usize, count: usize, limit: usize) -> Option<Vec<usize>> {
    if count == 0 {
        return (product == 1).then(Vec::new);
    }
    let fits = |first: &usize| product.is_multiple_of(*first) && first.saturating_pow(count as u32) >= product;
    (1..=limit.min(product))
        .filter(fits)
        .find_map(|first| Some([vec![first], factors(product / first, count - 1, first)?].concat()))
}

impl<const N: usize> Grid<N> {
    /// `dims` has the ranks along each axis. Those given as 0 are chosen, to be as near each other as they can.
    /// A `periodic` axis wraps around.
    pub fn new(comm: &Comm, dims: [usize; N], periodic: [bool; N]) -> Result<Self> {
        Self::of(comm.rank(), comm.size(), dims, periodic)
    }

    fn of(rank: usize, size: usize, dims: [usize; N], periodic: [bool; N]) -> Result<Self> {
        if N > MOST_AXES {
            refuse!(Argument, "a grid has at most {MOST_AXES} axes, not {N}");
        }
        let fixed = dims.iter().fold(1usize, |product, &len| product.saturating_mul(len.max(1)));
        let free = dims.iter().filter(|&&len| len == 0).count();
        let Some(chosen) = size.is_multiple_of(fixed).then(|| factors(size / fixed, free, size)).flatten() else {
            refuse!(
                Argument,
                "{size} ranks do not fill a grid of {dims:?}; give 0 for the lengths that zcoll may choose"
            );
        };
        let mut chosen = chosen.into_iter();
        Ok(Self { dims: dims.map(|len| (len == 0).then(|| chosen.next()).flatten().unwrap_or(len)), periodic, rank })
    }

    /// The number of ranks along each axis.
    pub fn dims(&self) -> [usize; N] {
        self.dims
    }

    /// Which axes wrap around.
    pub fn periodic(&self) -> [bool; N] {
        self.periodic
    }

    fn size(&self) -> usize {
        self.dims.iter().product()
    }

    /// This rank's place.
    pub fn coords(&self) -> [usize; N] {
        self.coords_of(self.rank).expect("a rank is in its own grid")
    }

    /// A rank's place, or `None` if there is no such rank.
    pub fn coords_of(&self, rank: usize) -> Option<[usize; N]> {
        let along = |axis: usize| rank / self.dims[axis + 1..].iter().product::<usize>() % self.dims[axis];
        (rank < self.size()).then(|| from_fn(along))
    }

    /// The rank at a place, or `None` past an edge that does not wrap around.
    pub fn rank_at(&self, coords: [isize; N]) -> Option<usize> {
        self.rank_where(|axis| coords[axis] as i128)
    }

    /// The rank that lies so many steps from this one along each axis, or `None` past an edge.
    pub fn neighbour(&self, steps: [isize; N]) -> Option<usize> {
        let own = self.coords();
        self.rank_where(|axis| own[axis] as i128 + steps[axis] as i128)
    }

    fn rank_where(&self, along: impl Fn(usize) -> i128) -> Option<usize> {
        (0..N).try_fold(0, |rank, axis| {
            let (at, len) = (along(axis), self.dims[axis] as i128);
            (self.periodic[axis] || (0..len).contains(&at)).then(|| rank * len as usize + at.rem_euclid(len) as usize)
        })
    }

    /// The ranks to receive from and to send to, when data moves `steps` along an axis, as in `MPI_Cart_shift`.
    /// There is no rank past an edge, or along an axis that the grid lacks.
    pub fn shift(&self, axis: usize, steps: isize) -> (Option<usize>, Option<usize>) {
        let own = self.coords();
        let moved = |by: i128| self.rank_where(|each| own[each] as i128 + if each == axis { by } else { 0 });
        if axis < N { (moved(-(steps as i128)), moved(steps as i128)) } else { (None, None) }
    }

    /// This rank's indices, when an array of this shape is cut into blocks that differ by at most one.
    pub fn share(&self, shape: [usize; N]) -> [Range<usize>; N] {
        let own = self.coords();
        let start =
            |axis: usize, block: usize| (shape[axis] as u128 * block as u128 / self.dims[axis] as u128) as usize;
        from_fn(|axis| start(axis, own[axis])..start(axis, own[axis] + 1))
    }

    /// The rank whose [`share`](Self::share) has an index, or `None` if the array has no such index.
    pub fn owner(&self, shape: [usize; N], index: [usize; N]) -> Option<usize> {
        let block = |axis: usize| ((index[axis] as i128 + 1) * self.dims[axis] as i128 - 1) / shape[axis] as i128;
        (0..N).all(|axis| index[axis] < shape[axis]).then(|| self.rank_where(block))?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_lengths_are_as_near_each_other_as_they_can_be() {
        let dims = |size, given| Grid::of(0, size, given, [false; 3]).map(|grid| grid.dims()).ok();
        let found = [(72, [0; 3]), (7, [0; 3]), (36, [0, 1, 0]), (12, [0, 3, 0]), (12, [0, 5, 0]), (12, [1, 2, 3])];
        let expected = [Some([6, 4, 3]), Some([7, 1, 1]), Some([6, 1, 6]), Some([2, 3, 2]), None, None];
        assert_eq!(found.map(|(size, given)| dims(size, given)), expected);
    }

    #[test]
    fn shifts_wrap_only_along_periodic_axes() {
        let grid = Grid::of(3, 6, [2, 3], [true, false]).unwrap();
        assert_eq!((grid.coords(), grid.coords_of(6), grid.rank_at([-1, 2])), ([1, 0], None, Some(5)));
        assert_eq!([grid.shift(0, 1), grid.shift(1, 2)], [(Some(0), Some(0)), (None, Some(5))]);
        assert_eq!(grid.shift(1, isize::MIN), (None, None));
    }

    #[test]
    fn each_index_is_in_the_share_of_its_owner() {
        for (len, size) in (1..20).flat_map(|len| (1..9).map(move |size| (len, size))) {
            let grid = |rank| Grid::of(rank, size, [0], [false]).unwrap();
            let by_share = (0..size).flat_map(|rank| grid(rank).share([len])[0].clone().map(move |_| Some(rank)));
            assert!(by_share.chain([None]).eq((0..=len).map(|index| grid(0).owner([len], [index]))));
        }
    }
}
