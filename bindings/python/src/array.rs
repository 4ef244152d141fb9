//! A call's input or output. An array's elements, in C order of the view, are the message.

use std::borrow::Cow;
use std::ops::Range;
use std::ptr::{null, null_mut, with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::LazyLock;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use zcoll::{Datatype, Parts, PartsView, PartsViewMut, View, ViewMut};

use crate::dlpack;
use crate::errors::exception;
use crate::export::{self, Loan};
use crate::package::python;
use crate::rows::Rows;

enum Source {
    Nothing,
    /// An array, and the type of its elements unless it is so many of those in a row.
    Lent(Loan, Option<Datatype>),
    /// An input that may share memory with the output, and the room for its copy.
    Copied(Box<Array>, #[allow(dead_code)] Vec<u8>),
    /// A tuple: its arrays, one after another.
    Joined(Vec<Array>),
    /// A part for each rank, in these arrays.
    Parts(Vec<Array>, Parts),
}

pub struct Array {
    address: usize,
    datatype: Cow<'static, Datatype>,
    count: usize,
    source: Source,
    /// For memory on a GPU, the stream after whose work a call comes.
    stream: Option<usize>,
}

/// A view of an array, which comes after the array's stream if it has one.
macro_rules! ordered {
    ($array:expr, $view:expr) => {
        $view.map(|view| match $array.stream {
            Some(stream) => view.after_stream(with_exposed_provenance_mut(stream)),
            None => view,
        })
    };
}

impl Array {
    #[inline]
    pub fn output(object: Option<&Bound<PyAny>>) -> PyResult<Self> {
        object.map_or_else(|| Ok(Self::nothing()), |object| Self::new(object, None))
    }

    /// It is safe to read while `output` is written, once [`refresh`](Self::refresh) has been called.
    #[inline]
    pub fn input(object: Option<&Bound<PyAny>>, output: &Self) -> PyResult<Self> {
        object.map_or_else(|| Ok(Self::nothing()), |object| Self::new(object, Some(output)))
    }

    #[inline]
    fn nothing() -> Self {
        static BYTE: LazyLock<Datatype> = LazyLock::new(Datatype::of::<u8>);
        Self { address: 0, datatype: Cow::Borrowed(&BYTE), count: 0, source: Source::Nothing, stream: None }
    }

    /// A list or a tuple of arrays.
    fn several(object: &Bound<PyAny>, output: Option<&Self>) -> PyResult<Self> {
        let mut each: Vec<_> = object.try_iter()?.map(|object| Self::new(&object?, output)).collect::<PyResult<_>>()?;
        // A copy is on the host, and one call's parts cannot be both there and on a GPU.
        if each.iter().any(|array| matches!(array.source, Source::Copied(..))) {
            let on_host = |array: Self| if array.stream.is_some() { array.copied() } else { Ok(array) };
            each = each.into_iter().map(on_host).collect::<PyResult<_>>()?;
        }
        let (types, addresses): (Vec<_>, Vec<_>) =
            each.iter().map(|array| (Datatype::clone(&array.datatype), array.address as isize)).unzip();
        let counts: Vec<_> = each.iter().map(|array| array.count).collect();
        let stream = each.iter().find_map(|array| array.stream);
        Ok(if object.is_exact_instance_of::<PyList>() {
            let parts = Parts::new(&types, &counts, &addresses).map_err(exception)?;
            Self { source: Source::Parts(each, parts), stream, ..Self::nothing() }
        } else {
            let datatype = Cow::Owned(Datatype::structure(&counts, &addresses, &types).map_err(exception)?);
            Self { address: 0, datatype, count: 1, source: Source::Joined(each), stream }
        })
    }

    /// An array that is cut into parts. If it has gaps, its own library says where each part lies.
    fn cut(py: Python, rows: &Rows, output: Option<&Self>) -> PyResult<Self> {
        let whole = Self::new(rows.array.bind(py), output)?;
        if matches!(whole.source, Source::Lent(_, Some(_))) {
            return Self::several(PyList::new(py, rows.views(py)?)?.as_any(), output);
        }
        let (element, mut parts) = (&*whole.datatype, Parts::default());
        let row = whole.count.checked_div(rows.counts.iter().sum()).unwrap_or(0);
        let address = |start| whole.address as isize + (start * row) as isize * element.extent();
        parts.set(rows.each().map(|(start, count)| (element, count * row, address(start)))).map_err(exception)?;
        Ok(Self { stream: whole.stream, source: Source::Parts(vec![whole], parts), ..Self::nothing() })
    }

    fn new(object: &Bound<PyAny>, output: Option<&Self>) -> PyResult<Self> {
        if object.is_exact_instance_of::<PyList>() || object.is_exact_instance_of::<PyTuple>() {
            return Self::several(object, output);
        } else if let Ok(rows) = object.cast_exact::<Rows>() {
            return Self::cut(object.py(), rows.get(), output);
        }
        let (strided, loan) = export::read(object)?;
        let (datatype, count, element) = match strided.scattered {
            Some(whole) => (whole, 1, Some(strided.element)),
            None => (strided.element, strided.count, None),
        };
        let (datatype, source) = (Cow::Owned(datatype), Source::Lent(loan, element));
        let array = Self { address: strided.address, datatype, count, source, stream: strided.stream };
        match output {
            None if !strided.is_writable => Err(PyValueError::new_err(
                "the array is read-only, and this call writes to it; give a copy, or an `out` where the call takes one",
            )),
            Some(output) if output.may_touch(&array.span()) => array.copied(),
            _ => Ok(array),
        }
    }

    fn copied(self) -> PyResult<Self> {
        let Source::Lent(_, element) = &self.source else { return Ok(self) };
        let element = element.as_ref().unwrap_or(&self.datatype).clone();
        let count = self.count * self.datatype.size() / element.size().max(1);
        let mut room = Vec::<u8>::new();
        room.try_reserve_exact(count.saturating_mul(element.extent() as usize)).map_err(|_| {
            pyo3::exceptions::PyMemoryError::new_err("there is no memory to copy an input that overlaps the output")
        })?;
        Ok(Self {
            address: room.as_mut_ptr().expose_provenance(),
            datatype: Cow::Owned(element),
            count,
            source: Source::Copied(Box::new(self), room),
            stream: None,
        })
    }

    /// Fills the copies of arrays in the other byte order. The libraries of arrays on a GPU put the arrays' stream behind their
    /// work so far.
    pub fn catch_up(&self, py: Python) -> PyResult<()> {
        match &self.source {
            Source::Lent(Loan::Swapped { original, copy }, _) => {
                python!(py, "numpy", "copyto").call1((copy, original)).map(drop)
            }
            Source::Lent(Loan::OnGpu(array, _), _) => dlpack::hand_to_default_stream(array.bind(py)),
            Source::Copied(original, _) => original.catch_up(py),
            Source::Joined(each) | Source::Parts(each, _) => each.iter().try_for_each(|array| array.catch_up(py)),
            _ => Ok(()),
        }
    }

    /// Stores the result in any output that is in the other byte order.
    pub fn deliver(&self, py: Python) -> PyResult<()> {
        match &self.source {
            Source::Lent(Loan::Swapped { original, copy }, _) => {
                python!(py, "numpy", "copyto").call1((original, copy)).map(drop)
            }
            Source::Joined(each) | Source::Parts(each, _) => each.iter().try_for_each(|array| array.deliver(py)),
            _ => Ok(()),
        }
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
        let len = |more: usize| more * self.datatype.extent() as usize + self.datatype.true_extent() as usize;
        start..start + self.count.checked_sub(1).map_or(0, len)
    }

    fn may_touch(&self, other: &Range<usize>) -> bool {
        match &self.source {
            Source::Nothing => false,
            Source::Joined(each) | Source::Parts(each, _) => each.iter().any(|array| array.may_touch(other)),
            _ => self.span().start < other.end && other.start < self.span().end,
        }
    }

    pub fn is_nothing(&self) -> bool {
        matches!(self.source, Source::Nothing)
    }

    pub fn view(&self) -> zcoll::Result<View<'_>> {
        // SAFETY: the source keeps the memory. As in any call that releases the GIL, other threads have to leave it alone.
        unsafe { ordered!(self, self.datatype.view_raw(with_exposed_provenance(self.address), self.count)) }
    }

    /// Only for an output.
    pub fn view_mut(&self) -> zcoll::Result<ViewMut<'_>> {
        // SAFETY: as for `view`, and an output was seen to be writable.
        unsafe { ordered!(self, self.datatype.view_raw_mut(with_exposed_provenance_mut(self.address), self.count)) }
    }

    fn list(&self) -> zcoll::Result<&Parts> {
        match &self.source {
            Source::Parts(_, parts) => Ok(parts),
            _ => Err(zcoll::Error::Argument("the call needs a list with an array for each rank".into())),
        }
    }

    pub fn parts(&self) -> zcoll::Result<PartsView<'_>> {
        // SAFETY: as for `view`.
        unsafe { ordered!(self, self.list()?.view_raw(null())) }
    }

    pub fn parts_mut(&self) -> zcoll::Result<PartsViewMut<'_>> {
        // SAFETY: as for `view_mut`.
        unsafe { ordered!(self, self.list()?.view_raw_mut(null_mut())) }
    }
}
