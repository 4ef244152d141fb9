//! An array's shape and strides as a datatype, for every binding that has arrays.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Datatype;
use crate::error::{Result, refuse};

/// A thread forgets the arrays that it has compiled when they are this many.
const REMEMBERED: usize = 1024;

struct Known {
    /// Holding it keeps its address from passing to another type.
    element: Datatype,
    axes: Vec<(usize, isize)>,
    whole: Datatype,
}

thread_local! {
    static KNOWN: RefCell<FxHashMap<u64, Known>> = RefCell::default();
}

impl Datatype {
    /// The elements of an array that has this shape and these strides in bytes, with the last index running fastest.
    ///
    /// Each thread remembers its results, so asking again for the same array compiles nothing.
    ///
    /// ```
    /// let transposed = zcoll::Datatype::of::<u16>().strided(&[3, 2], &[2, 6])?;
    /// let mut columns = [0u16; 6];
    /// zcoll::copy(transposed.view(&[1u16, 2, 3, 4, 5, 6])?, &mut columns)?;
    /// assert_eq!(columns, [1, 4, 2, 5, 3, 6]);
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn strided(&self, shape: &[usize], strides: &[isize]) -> Result<Self> {
        if shape.len() != strides.len() {
            refuse!(
                Datatype,
                "there are {} lengths but {} strides; give one of each per axis",
                shape.len(),
                strides.len()
            );
        }
        self.on_axes(shape.iter().copied().zip(strides.iter().copied()))
    }

    /// [`strided`](Self::strided), from each axis's length and stride.
    pub(crate) fn on_axes(&self, axes: impl DoubleEndedIterator<Item = (usize, isize)> + Clone) -> Result<Self> {
        let axes = axes.filter(|&(len, _)| len != 1);
        KNOWN.with_borrow_mut(|known| {
            let mix = |key: u64, (len, stride)| known.hasher().hash_one((key, len, stride));
            let key = axes.clone().fold(Arc::as_ptr(&self.0).addr() as u64, mix);
            let is_it = |it: &&Known| Arc::ptr_eq(&it.element.0, &self.0) && axes.clone().eq(it.axes.iter().copied());
            if let Some(found) = known.get(&key).filter(is_it) {
                return Ok(found.whole.clone());
            }
            let whole =
                axes.clone().rev().try_fold(self.clone(), |inner, (len, stride)| inner.hvector(len, 1, stride))?;
            if known.len() == REMEMBERED {
                known.clear();
            }
            known.insert(key, Known { element: self.clone(), axes: axes.collect(), whole: whole.clone() });
            Ok(whole)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_is_compiled_once_for_its_element_shape_and_strides() {
        let column = |element: Datatype, stride| element.strided(&[5, 1], &[stride, 8]).unwrap();
        let first = column(Datatype::of::<f64>(), 24);
        assert!(Arc::ptr_eq(&first.0, &column(Datatype::of::<f64>(), 24).0));
        assert!(first != column(Datatype::of::<f64>(), 32) && first != column(Datatype::of::<i64>(), 24));
    }
}
