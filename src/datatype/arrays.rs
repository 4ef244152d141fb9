//! The arrays of `ndarray` as views. Their elements go in logical order, and their gaps are never read.

use ndarray::{ArrayBase, ArrayRef, ArrayView, ArrayViewMut, Data, DataMut, Dimension};

use super::{Datatype, Element, Message, Region, Rights, View, ViewMut};
use crate::error::Result;

/// The datatype of elements with these lengths and strides, which count in elements.
pub(crate) fn datatype_of<T: Element>(shape: &[usize], strides: &[isize]) -> Result<Datatype> {
    let (element, each) = T::describe();
    // The stride of an axis that is never stepped along may be anything.
    let axes = shape.iter().zip(strides).map(|(&len, stride)| (len, stride.wrapping_mul(size_of::<T>() as isize)));
    element.on_axes(axes.chain([(each, element.extent())]))
}

/// # Safety
/// `first` is the array's first element, and for `'a` the caller has the array borrowed as `rights` say.
unsafe fn message<'a, T: Element, D: Dimension>(
    first: *const T,
    array: &ArrayRef<T, D>,
    rights: Rights,
) -> Message<'a> {
    if array.is_standard_layout() {
        // SAFETY: the elements are that slice.
        return unsafe { Message::of_slice(std::ptr::slice_from_raw_parts(first, array.len()), rights) };
    }
    // Only broadcasting can get there, and `to_owned` panics on such an array as well.
    let datatype = datatype_of::<T>(array.shape(), array.strides()).expect("an array's bytes fit in an isize");
    // SAFETY: the layout names the array's elements. The gaps may be another borrow's, so they stay unread.
    datatype.message(unsafe { Region::new(first.expose_provenance(), datatype.compiled().clone(), rights) }, 1)
}

impl<'a, T: Element, D: Dimension> From<ArrayView<'a, T, D>> for View<'a> {
    fn from(array: ArrayView<'a, T, D>) -> Self {
        // SAFETY: the view holds the borrow.
        Self::new(unsafe { message(array.as_ptr(), &array, Rights::SHARED) })
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayViewMut<'a, T, D>> for ViewMut<'a> {
    fn from(mut array: ArrayViewMut<'a, T, D>) -> Self {
        // SAFETY: the view holds the exclusive borrow. The elements of a mutable array do not overlap.
        Self::disjoint(unsafe { message(array.as_mut_ptr(), &array, Rights::EXCLUSIVE) })
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayViewMut<'a, T, D>> for View<'a> {
    fn from(array: ArrayViewMut<'a, T, D>) -> Self {
        Self::new(ViewMut::from(array).message)
    }
}

impl<'a, T: Element, D: Dimension> From<&'a ArrayRef<T, D>> for View<'a> {
    fn from(array: &'a ArrayRef<T, D>) -> Self {
        array.view().into()
    }
}

impl<'a, T: Element, D: Dimension> From<&'a mut ArrayRef<T, D>> for ViewMut<'a> {
    fn from(array: &'a mut ArrayRef<T, D>) -> Self {
        array.view_mut().into()
    }
}

impl<'a, S: Data<Elem: Element>, D: Dimension> From<&'a ArrayBase<S, D>> for View<'a> {
    fn from(array: &'a ArrayBase<S, D>) -> Self {
        array.view().into()
    }
}

/// An array that shares its elements, such as an `ArcArray`, gets its own first.
impl<'a, S: DataMut<Elem: Element>, D: Dimension> From<&'a mut ArrayBase<S, D>> for ViewMut<'a> {
    fn from(array: &'a mut ArrayBase<S, D>) -> Self {
        array.view_mut().into()
    }
}
