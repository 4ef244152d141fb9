//! A call's input or output. An array's elements, in C order of the view, are the message.

use std::ops::Range;
use std::ptr::{null, null_mut, with_exposed_provenance, with_exposed_provenance_mut};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use zcoll::{Datatype, Parts, PartsView, PartsViewMut, View, ViewMut};

use crate::errors::exception;
use crate::export::{self, Loan};

enum Source {
    Nothing,
    Lent(#[allow(dead_code)] Loan),
    /// An input that may share memory with the output, and the room for its copy.
    Copied(Box<Array>, #[allow(dead_code)] Vec<u8>),
    /// A tuple: its arrays, one after another.
    Joined(Vec<Array>),
    /// A list: an array for each rank.
    Parts(Vec<Array>, Parts),
}

pub struct Array {
    address: usize,
    datatype: Datatype,
    source: Source,
}

impl Array {
    pub fn output(object: &Bound<PyAny>) -> PyResult<Self> {
        Self::new(object, None)
    }

    /// It is safe to read while `output` is written, once [`refresh`](Self::refresh) has been called.
    pub fn input(object: &Bound<PyAny>, output: &Self) -> PyResult<Self> {
        Self::new(object, Some(output))
    }

    pub fn nothing() -> Self {
        Self { address: 0, datatype: Datatype::of::<u8>(), source: Source::Nothing }
    }

    fn new(object: &Bound<PyAny>, output: Option<&Self>) -> PyResult<Self> {
        if object.is_none() {
            return Ok(Self::nothing());
        }
        if object.is_exact_instance_of::<PyList>() || object.is_exact_instance_of::<PyTuple>() {
            let each: Vec<_> = object.try_iter()?.map(|object| Self::new(&object?, output)).collect::<PyResult<_>>()?;
            let (types, addresses): (Vec<_>, Vec<_>) =
                each.iter().map(|array| (array.datatype.clone(), array.address as isize)).unzip();
            let counts: Vec<_> = each.iter().map(Self::count).collect();
            return match object.is_exact_instance_of::<PyList>() {
                true => Parts::new(&types, &counts, &addresses)
                    .map(|parts| Self { source: Source::Parts(each, parts), ..Self::nothing() }),
                false => Datatype::structure(&counts, &addresses, &types).map(|datatype| Self {
                    address: 0,
                    datatype,
                    source: Source::Joined(each),
                }),
            }
            .map_err(exception);
        }
        let (strided, loan) = export::read(object)?;
        let array = Self { address: strided.address, datatype: strided.datatype, source: Source::Lent(loan) };
        match output {
            None if !strided.is_writable => Err(PyValueError::new_err(
                "the array is read-only, and this call writes to it; give a copy, or an `out` where the call takes one",
            )),
            Some(output) if output.may_touch(&array.span()) => array.copied(&strided.element),
            _ => Ok(array),
        }
    }

    fn copied(self, element: &Datatype) -> PyResult<Self> {
        let datatype =
            element.strided(&[self.datatype.size() / element.size().max(1)], &[element.extent()]).map_err(exception)?;
        let mut room = Vec::<u8>::new();
        room.try_reserve_exact((datatype.true_lb() + datatype.true_extent()) as usize).map_err(|_| {
            pyo3::exceptions::PyMemoryError::new_err("there is no memory to copy an input that overlaps the output")
        })?;
        Ok(Self {
            address: room.as_mut_ptr().expose_provenance(),
            datatype,
            source: Source::Copied(Box::new(self), room),
        })
    }

    /// Brings the copies of overlapping inputs up to date.
    pub fn refresh(&self) -> zcoll::Result<()> {
        match &self.source {
            Source::Copied(original, _) => zcoll::copy(original.view()?, self.view_mut()?).map(drop),
            Source::Joined(each) | Source::Parts(each, _) => each.iter().try_for_each(Self::refresh),
            _ => Ok(()),
        }
    }

    fn span(&self) -> Range<usize> {
        let start = self.address.wrapping_add_signed(self.datatype.true_lb());
        start..start + self.datatype.true_extent() as usize
    }

    fn may_touch(&self, other: &Range<usize>) -> bool {
        match &self.source {
            Source::Nothing => false,
            Source::Joined(each) | Source::Parts(each, _) => each.iter().any(|array| array.may_touch(other)),
            _ => self.span().start < other.end && other.start < self.span().end,
        }
    }

    fn count(&self) -> usize {
        usize::from(!matches!(self.source, Source::Nothing | Source::Parts(..)))
    }

    pub fn is_nothing(&self) -> bool {
        matches!(self.source, Source::Nothing)
    }

    pub fn view(&self) -> zcoll::Result<View<'_>> {
        // SAFETY: the source keeps the memory. As in any call that releases the GIL, other threads have to leave it alone.
        unsafe { self.datatype.view_raw(with_exposed_provenance(self.address), self.count()) }
    }

    /// Only for an output.
    pub fn view_mut(&self) -> zcoll::Result<ViewMut<'_>> {
        // SAFETY: as for `view`, and an output was seen to be writable.
        unsafe { self.datatype.view_raw_mut(with_exposed_provenance_mut(self.address), self.count()) }
    }

    fn list(&self) -> zcoll::Result<&Parts> {
        match &self.source {
            Source::Parts(_, parts) => Ok(parts),
            _ => Err(zcoll::Error::Argument("the call needs a list with an array for each rank".into())),
        }
    }

    pub fn parts(&self) -> zcoll::Result<PartsView<'_>> {
        // SAFETY: as for `view`.
        unsafe { self.list()?.view_raw(null()) }
    }

    pub fn parts_mut(&self) -> zcoll::Result<PartsViewMut<'_>> {
        // SAFETY: as for `view_mut`.
        unsafe { self.list()?.view_raw_mut(null_mut()) }
    }
}
