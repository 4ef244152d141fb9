//! The halo of an `ndarray` array.

use std::any::TypeId;
use std::array::from_fn;
use std::collections::VecDeque;

use ndarray::{ArrayRef, ArrayView, Dimension, Slice};

use super::Halo;
use crate::comm::{Call, Comm, Neighbours, scope};
use crate::datatype::Element;
use crate::datatype::arrays::datatype_of;
use crate::error::{Result, refuse};

/// How many kinds of array a halo remembers the patterns of.
const REMEMBERED: usize = 16;

/// Patterns by element, shape and strides, the newest first.
pub(super) type Patterns<const N: usize> = VecDeque<((TypeId, [usize; N], [isize; N]), Neighbours)>;

impl<const N: usize> Halo<N> {
    /// Fills the ghosts of an array, whatever its strides. Only neighbours wait for each other.
    pub fn exchange<T: Element, D: Dimension>(&mut self, comm: &mut Comm, block: &mut ArrayRef<T, D>) -> Result<()> {
        // SAFETY: the block stays exclusively borrowed until the call has run.
        let call = unsafe { self.call(comm, block) }?;
        comm.run(call).map(drop)
    }

    /// [`exchange`](Self::exchange) that runs `work` meanwhile, on the block without its ghosts.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// let mut halo = zcoll::Grid::new(&world, [0, 0], [true, true])?.halo(1);
    /// let mut block = ndarray::Array2::from_shape_fn((6, 6), |(i, j)| (10 * i + j) as f64);
    /// let corner = halo.exchange_while(&mut world, &mut block, |own| own[[0, 0]])?;
    /// assert_eq!(block[[5, 5]], corner);
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn exchange_while<T: Element, D: Dimension, R>(
        &mut self,
        comm: &mut Comm,
        block: &mut ArrayRef<T, D>,
        work: impl FnOnce(ArrayView<T, D>) -> R,
    ) -> Result<R> {
        // SAFETY: the scope ends the call within the borrow. Until then only the cells between the ghosts are lent, to be read.
        let call = unsafe { self.call(comm, block) }?;
        let own = block.slice_each_axis(|each| {
            let width = self.widths[each.axis.index()];
            Slice::from(width..each.len - width)
        });
        scope(|scope| scope.start(comm, call).map(|_| work(own)))
    }

    /// # Safety
    /// For `'a` the block stays where it is, nothing writes it, and nothing reads its ghosts.
    unsafe fn call<'a, T: Element, D: Dimension>(
        &mut self,
        comm: &Comm,
        block: &mut ArrayRef<T, D>,
    ) -> Result<Call<'a>> {
        if block.ndim() != N {
            refuse!(
                Argument,
                "the array has {} axes and the grid {N}; give the grid one rank and no ghosts along the others",
                block.ndim()
            );
        }
        if (comm.rank(), comm.size()) != (self.grid.rank, self.grid.size()) {
            refuse!(Argument, "the grid was made for another communicator; exchange on that one");
        }
        let key @ (_, shape, strides) =
            (TypeId::of::<T>(), from_fn(|axis| block.shape()[axis]), from_fn(|axis| block.strides()[axis]));
        let index = match self.patterns.iter().position(|known| known.0 == key) {
            Some(index) => index,
            None => {
                let pattern = self.pattern_of(shape, |starts, lens| {
                    let first: isize = starts.iter().zip(strides).map(|(&start, stride)| start as isize * stride).sum();
                    datatype_of::<T>(&lens, &strides)?.hindexed_block(1, &[first * size_of::<T>() as isize])
                })?;
                self.patterns.truncate(REMEMBERED - 1);
                self.patterns.push_front((key, pattern));
                0
            }
        };
        // SAFETY: the pattern names cells of this block only, and the rest is the caller's promise.
        unsafe { self.patterns[index].1.call_at(block.as_mut_ptr().cast()) }
    }
}
