//! Layouts over slices of elements that may have padding.

use super::{Binding, Datatype, Element, Message, Parts, PartsView, PartsViewMut, Region, View, ViewMut};
use crate::error::{Result, refuse};
use crate::layout::Layout;

impl Datatype {
    /// [`view`](Self::view) of any [`Element`]s, such as structs with padding. The layout may touch only their fields.
    ///
    /// ```
    /// use zcoll::{Datatype, Element};
    ///
    /// #[derive(Clone, Copy, Element)]
    /// #[repr(C)]
    /// struct Particle { x: f64, id: u32 }
    ///
    /// let particles = [Particle { x: 0.5, id: 7 }; 4];
    /// let leaving = Datatype::of::<Particle>().indexed_block(1, &[0, 3])?;
    /// assert_eq!(leaving.view_elements(&particles)?.len(), 24);
    /// assert!(Datatype::of::<[f64; 2]>().view_elements(&particles).is_err());
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn view_elements<'a, T: Element>(&self, buffer: &'a [T]) -> Result<View<'a>> {
        self.view_elements_at(buffer, 0, 1)
    }

    /// [`view_at`](Self::view_at) of any [`Element`]s.
    pub fn view_elements_at<'a, T: Element>(&self, buffer: &'a [T], origin: usize, count: usize) -> Result<View<'a>> {
        // SAFETY: the view holds the borrow.
        unsafe { self.over_fields(buffer, origin, count) }.map(View::new)
    }

    /// [`view_elements`](Self::view_elements), to receive into.
    pub fn view_elements_mut<'a, T: Element>(&self, buffer: &'a mut [T]) -> Result<ViewMut<'a>> {
        self.view_elements_mut_at(buffer, 0, 1)
    }

    /// [`view_elements_at`](Self::view_elements_at), to receive into.
    pub fn view_elements_mut_at<'a, T: Element>(
        &self,
        buffer: &'a mut [T],
        origin: usize,
        count: usize,
    ) -> Result<ViewMut<'a>> {
        // SAFETY: the view holds the exclusive borrow, and any bits are valid in an element's fields.
        ViewMut::new(unsafe { self.over_fields(&raw mut *buffer, origin, count) }?)
    }

    /// # Safety
    /// The caller keeps the buffer borrowed for as long as the message is used.
    unsafe fn over_fields<T: Element>(&self, buffer: *const [T], origin: usize, count: usize) -> Result<Message> {
        // SAFETY: the caller's promise.
        Ok(self.message(unsafe { in_fields(self.layout(count)?, buffer, origin) }?, count).over::<T>())
    }
}

/// # Safety
/// The caller keeps the buffer borrowed for as long as the region is used.
unsafe fn in_fields<T: Element>(layout: Layout, buffer: *const [T], origin: usize) -> Result<Region> {
    let fields = T::describe().0;
    let has_padding = !fields.is_dense();
    // SAFETY: the caller's promise. If there is padding, gaps stay unread, and the runs are checked next.
    let region = unsafe { Binding::new(buffer, origin).region(layout, !has_padding)? };
    if has_padding
        && region.len() > 0
        && let Some(byte) = region.layout().first_padding(origin, fields.compiled(), fields.extent() as usize)
    {
        let name = std::any::type_name::<T>();
        refuse!(
            Argument,
            "the layout touches byte {byte} of a {name}, which is padding; build it from Datatype::of::<{name}>()"
        );
    }
    Ok(region)
}

impl Parts {
    /// [`view`](Self::view) of any [`Element`]s, such as structs with padding. The parts may touch only their fields.
    pub fn view_elements<'a, T: Element>(&self, buffer: &'a [T]) -> Result<PartsView<'a>> {
        // SAFETY: the view holds the borrow.
        let region = unsafe { in_fields(self.layout().clone(), buffer, 0) }?;
        Ok(PartsView(View::new(self.message(region).over::<T>()), self.clone()))
    }

    /// [`view_elements`](Self::view_elements), to receive into.
    pub fn view_elements_mut<'a, T: Element>(&self, buffer: &'a mut [T]) -> Result<PartsViewMut<'a>> {
        // SAFETY: the view holds the exclusive borrow, and any bits are valid in an element's fields.
        let region = unsafe { in_fields(self.layout().clone(), &raw mut *buffer, 0) }?;
        Ok(PartsViewMut(ViewMut::new(self.message(region).over::<T>())?, self.clone()))
    }

    /// A part for each slice, wherever they lie.
    pub(crate) fn of_slices<'a, T: Element>(slices: impl Iterator<Item = &'a [T]>) -> Result<PartsView<'a>> {
        // SAFETY: the view holds the borrows.
        let (message, parts) = unsafe { Self::of_addresses(slices.map(std::ptr::from_ref)) }?;
        Ok(PartsView(View::new(message), parts))
    }

    /// [`of_slices`](Self::of_slices), to receive into.
    pub(crate) fn of_vectors<T: Element>(vectors: &mut [Vec<T>]) -> Result<PartsViewMut<'_>> {
        let slices = vectors.iter_mut().map(|vector| (&raw mut **vector).cast_const());
        // SAFETY: the view holds the exclusive borrow.
        let (message, parts) = unsafe { Self::of_addresses(slices) }?;
        Ok(PartsViewMut(ViewMut::disjoint(message), parts))
    }

    /// # Safety
    /// The caller keeps the slices borrowed for as long as the message is used.
    unsafe fn of_addresses<T: Element>(slices: impl Iterator<Item = *const [T]>) -> Result<(Message, Self)> {
        let of = Datatype::of::<T>();
        let parts = Self::of(slices.map(|slice| (&of, slice.len(), slice.expose_provenance() as isize)))?;
        // SAFETY: the layout names the slices' elements by their addresses, and its gaps stay unread.
        let region = unsafe { Region::new(0, parts.layout().clone(), false) };
        Ok((parts.message(region), parts))
    }
}
