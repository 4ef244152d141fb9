//! A datatype bound to a buffer. Bounds and overlap are checked here, once.

use bytemuck::Pod;

use super::signature::Signature;
use super::{Binding, Datatype, Element, Makeup, Primitive, Region};
use crate::error::Result;
use crate::layout::Layout;

/// A region and the primitives in it.
#[derive(Clone)]
pub(crate) struct Message<'a> {
    pub region: Region<'a>,
    pub signature: Signature,
    pub makeup: Makeup,
    /// The float type of the slice that a layout was put over.
    pub backing: Option<Primitive>,
}

impl Default for Message<'_> {
    fn default() -> Self {
        Self { region: Region::default(), signature: Signature::EMPTY, makeup: Makeup::Nothing, backing: None }
    }
}

impl Message<'_> {
    #[inline]
    pub fn len(&self) -> usize {
        self.region.len()
    }
}

/// Data to send: a borrowed buffer and its layout.
///
/// A reference to an [`Element`], or to a slice, `Vec` or [`Buffer`](crate::Buffer) of them,
/// converts into the contiguous view. With the feature `ndarray`, so does any array or view of one, whatever its
/// strides. [`Datatype::view`] makes any other.
#[derive(Clone)]
pub struct View<'a> {
    pub(crate) message: Message<'a>,
}

/// Room to receive into: an exclusively borrowed buffer, and a layout that names no byte twice.
pub struct ViewMut<'a> {
    pub(crate) message: Message<'a>,
}

impl<'a> View<'a> {
    #[inline(always)]
    pub(super) fn new(message: Message<'a>) -> Self {
        Self { message }
    }
}

impl<'a> ViewMut<'a> {
    #[inline(always)]
    pub(super) fn new(message: Message<'a>) -> Result<Self> {
        message.region.layout().check_disjoint()?;
        Ok(Self::disjoint(message))
    }

    /// For a layout that is known to name no byte twice.
    #[inline]
    pub(super) fn disjoint(message: Message<'a>) -> Self {
        Self { message }
    }
}

impl Datatype {
    /// One instance, with offset 0 at the start of `buffer`.
    ///
    /// ```
    /// let column = zcoll::Datatype::of::<f64>().vector(3, 1, 3)?;
    /// assert_eq!(column.view(&[0.0; 9])?.len(), 24);
    /// assert!(column.view(&[0.0; 6]).is_err());
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    #[inline]
    pub fn view<'a, T: Pod>(&self, buffer: &'a [T]) -> Result<View<'a>> {
        self.view_at(buffer, 0, 1)
    }

    /// `count` instances, with offset 0 at byte `origin` of `buffer`.
    #[inline]
    pub fn view_at<'a, T: Pod>(&self, buffer: &'a [T], origin: usize, count: usize) -> Result<View<'a>> {
        let region = Binding::shared(buffer).region(self.layout(count)?, origin)?;
        Ok(View::new(self.message(region, count).over::<T>()))
    }

    /// [`view`](Self::view), to receive into.
    #[inline]
    pub fn view_mut<'a, T: Pod>(&self, buffer: &'a mut [T]) -> Result<ViewMut<'a>> {
        self.view_mut_at(buffer, 0, 1)
    }

    /// [`view_at`](Self::view_at), to receive into.
    #[inline]
    pub fn view_mut_at<'a, T: Pod>(&self, buffer: &'a mut [T], origin: usize, count: usize) -> Result<ViewMut<'a>> {
        let region = Binding::exclusive(buffer).region(self.layout(count)?, origin)?;
        ViewMut::new(self.message(region, count).over::<T>())
    }

    #[inline(always)]
    pub(crate) fn message<'a>(&self, region: Region<'a>, count: usize) -> Message<'a> {
        Message { region, signature: self.facts().signature.repeat(count), makeup: self.facts().makeup, backing: None }
    }
}

macro_rules! common {
    ($($view:ident),*) => {$(
        impl $view<'_> {
            /// The bytes in the packed stream.
            pub fn len(&self) -> usize {
                self.message.len()
            }

            /// Whether the stream has no bytes.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The compiled layout.
            pub fn layout(&self) -> &Layout {
                self.message.region.layout()
            }
        }

        impl std::fmt::Debug for $view<'_> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_tuple(stringify!($view)).field(self.layout()).finish()
            }
        }
    )*};
}

common!(View, ViewMut);

impl<'a, T: Element> From<&'a T> for View<'a> {
    #[inline]
    fn from(element: &'a T) -> Self {
        std::slice::from_ref(element).into()
    }
}

impl<'a, T: Element> From<&'a mut T> for ViewMut<'a> {
    #[inline]
    fn from(element: &'a mut T) -> Self {
        std::slice::from_mut(element).into()
    }
}

impl<'a, T: Element> From<&'a mut [T]> for View<'a> {
    fn from(slice: &'a mut [T]) -> Self {
        Self::from(&*slice)
    }
}

impl<'a, T: Element> From<&'a Vec<T>> for View<'a> {
    fn from(vector: &'a Vec<T>) -> Self {
        vector.as_slice().into()
    }
}

impl<'a, T: Element> From<&'a mut Vec<T>> for ViewMut<'a> {
    fn from(vector: &'a mut Vec<T>) -> Self {
        vector.as_mut_slice().into()
    }
}

/// A view that is lent to a call can be used again.
impl<'a> From<&'a View<'_>> for View<'a> {
    fn from(view: &'a View<'_>) -> Self {
        view.clone()
    }
}

impl<'a> From<&'a ViewMut<'_>> for View<'a> {
    fn from(view: &'a ViewMut<'_>) -> Self {
        Self { message: view.message.clone() }
    }
}

impl<'a> From<&'a mut ViewMut<'_>> for ViewMut<'a> {
    fn from(view: &'a mut ViewMut<'_>) -> Self {
        Self { message: view.message.clone() }
    }
}
