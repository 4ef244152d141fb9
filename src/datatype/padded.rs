//! Layouts over slices of elements that may have padding.

use super::{Binding, Datatype, Element, Message, Parts, PartsView, PartsViewMut, Region, Rights, View, ViewMut};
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
        unsafe { self.over_fields(buffer, origin, count, Rights::SHARED) }.map(View::new)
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
        ViewMut::new(unsafe { self.over_fields(&raw mut *buffer, origin, count, Rights::EXCLUSIVE) }?)
    }

    /// # Safety
    /// For `'a`, the caller has the buffer borrowed as `rights` say.
    unsafe fn over_fields<'a, T: Element>(
        &self,
        buffer: *const [T],
        origin: usize,
        count: usize,
        rights: Rights,
    ) -> Result<Message<'a>> {
        // SAFETY: the caller's promise.
        Ok(self.message(unsafe { in_fields(self.layout(count)?, buffer, origin, rights) }?, count).over::<T>())
    }
}

/// # Safety
/// For `'a`, the caller has the buffer borrowed as `rights` say.
unsafe fn in_fields<'a, T: Element>(
    layout: Layout,
    buffer: *const [T],
    origin: usize,
    rights: Rights,
) -> Result<Region<'a>> {
    let fields = T::describe().0;
    let has_padding = !fields.is_dense();
    // SAFETY: the caller's promise. If there is padding, gaps stay unread, and the runs are checked next.
    let binding = unsafe {
        Binding::new(buffer.expose_provenance(), buffer.len() * size_of::<T>(), rights.with_gaps(!has_padding))
    };
    let region = binding.region(layout, origin)?;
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

impl Message<'_> {
    /// The elements of a slice.
    ///
    /// # Safety
    /// For the message's lifetime, the caller has the slice borrowed as `rights` say.
    #[inline(always)]
    pub(super) unsafe fn of_slice<T: Element>(slice: *const [T], rights: Rights) -> Self {
        let (datatype, each) = T::describe();
        let count = if size_of::<T>() == 0 { 0 } else { slice.len() * each };
        let layout = if datatype.is_dense() {
            Layout::run(0, count * datatype.size())
        } else {
            datatype.layout(count).expect("a slice's size fits in an isize")
        };
        // SAFETY: an element's datatype lies within it. Its gaps are padding, so they stay unread.
        datatype.message(unsafe { Region::new(slice.expose_provenance(), layout, rights) }, count)
    }
}

impl<'a, T: Element> From<&'a [T]> for View<'a> {
    #[inline]
    fn from(slice: &'a [T]) -> Self {
        // SAFETY: the view holds the borrow.
        Self::new(unsafe { Message::of_slice(slice, Rights::SHARED) })
    }
}

impl<'a, T: Element> From<&'a mut [T]> for ViewMut<'a> {
    #[inline]
    fn from(slice: &'a mut [T]) -> Self {
        // SAFETY: the view holds the exclusive borrow.
        Self::disjoint(unsafe { Message::of_slice(&raw mut *slice, Rights::EXCLUSIVE) })
    }
}

impl Parts {
    /// [`view`](Self::view) of any [`Element`]s, such as structs with padding. The parts may touch only their fields.
    pub fn view_elements<'a, T: Element>(&self, buffer: &'a [T]) -> Result<PartsView<'a>> {
        // SAFETY: the view holds the borrow.
        let region = unsafe { in_fields(self.layout().clone(), buffer, 0, Rights::SHARED) }?;
        Ok(PartsView(View::new(self.message(region).over::<T>()), self.clone()))
    }

    /// [`view_elements`](Self::view_elements), to receive into.
    pub fn view_elements_mut<'a, T: Element>(&self, buffer: &'a mut [T]) -> Result<PartsViewMut<'a>> {
        // SAFETY: the view holds the exclusive borrow, and any bits are valid in an element's fields.
        let region = unsafe { in_fields(self.layout().clone(), &raw mut *buffer, 0, Rights::EXCLUSIVE) }?;
        Ok(PartsViewMut(ViewMut::new(self.message(region).over::<T>())?, self.clone()))
    }

    /// A part for each slice, wherever they lie.
    pub(crate) fn of_slices<'a, T: Element>(slices: impl Iterator<Item = &'a [T]>) -> Result<PartsView<'a>> {
        // SAFETY: the view holds the borrows.
        let (message, parts) = unsafe { Self::of_addresses(slices.map(std::ptr::from_ref), Rights::SHARED) }?;
        Ok(PartsView(View::new(message), parts))
    }

    /// [`of_slices`](Self::of_slices), to receive into.
    pub(crate) fn of_vectors<T: Element>(vectors: &mut [Vec<T>]) -> Result<PartsViewMut<'_>> {
        let slices = vectors.iter_mut().map(|vector| (&raw mut **vector).cast_const());
        // SAFETY: the view holds the exclusive borrow.
        let (message, parts) = unsafe { Self::of_addresses(slices, Rights::EXCLUSIVE) }?;
        Ok(PartsViewMut(ViewMut::disjoint(message), parts))
    }

    /// # Safety
    /// For `'a`, the caller has the slices borrowed as `rights` say.
    unsafe fn of_addresses<'a, T: Element>(
        slices: impl Iterator<Item = *const [T]>,
        rights: Rights,
    ) -> Result<(Message<'a>, Self)> {
        let of = Datatype::of::<T>();
        let parts = Self::of(slices.map(|slice| (&of, slice.len(), slice.expose_provenance() as isize)))?;
        // SAFETY: the layout names the slices' elements by their addresses, and its gaps stay unread.
        let region = unsafe { Region::new(0, parts.layout().clone(), rights) };
        Ok((parts.message(region), parts))
    }
}
