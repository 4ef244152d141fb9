//! A Python array as a typed buffer. Its elements, in C order of the view, are the message.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::CStr;
use std::ptr::{null, null_mut, with_exposed_provenance, with_exposed_provenance_mut};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use zcoll::{Datatype, Parts, PartsView, PartsViewMut, View, ViewMut};

use crate::dlpack;
use crate::errors::exception;

/// An array as its exporter describes it.
pub struct Strided {
    pub address: usize,
    /// In zcoll's notation.
    pub element: String,
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
    pub is_writable: bool,
}

/// Keeps the memory where it is.
enum Loan {
    Buffer(Box<ffi::Py_buffer>),
    Capsule(#[allow(dead_code)] Py<PyAny>),
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Self::Buffer(buffer) = self {
            // SAFETY: the buffer was filled in, and a loan cannot leave the thread that holds the GIL.
            unsafe { ffi::PyBuffer_Release(&mut **buffer) };
        }
    }
}

pub struct Array {
    address: usize,
    element: Datatype,
    datatype: Datatype,
    is_writable: bool,
    _loan: Loan,
}

/// A thread forgets the layouts that it has compiled when they are this many.
const REMEMBERED: usize = 256;

type Layouts = HashMap<(String, Vec<usize>, Vec<isize>), [Datatype; 2]>;

thread_local! {
    static LAYOUTS: RefCell<Layouts> = RefCell::default();
    /// The notation for each format and item size of the buffer protocol.
    static ELEMENTS: RefCell<HashMap<(Vec<u8>, isize), String>> = RefCell::default();
}

fn from_buffer(object: &Bound<PyAny>) -> PyResult<(Strided, Loan)> {
    let mut buffer = Box::new(ffi::Py_buffer::new());
    // SAFETY: an exporter that succeeds gives a format, and a length and a stride for each axis.
    unsafe {
        if ffi::PyObject_GetBuffer(object.as_ptr(), &mut *buffer, ffi::PyBUF_RECORDS_RO) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        let list = |start: *mut isize| (0..buffer.ndim as usize).map(move |axis| *start.add(axis));
        let shape: Vec<_> = list(buffer.shape).map(|len| len as usize).collect();
        let strides = match buffer.strides.is_null() {
            false => list(buffer.strides).collect(),
            true => (1..=shape.len())
                .map(|axis| shape[axis..].iter().product::<usize>() as isize * buffer.itemsize)
                .collect(),
        };
        let format = if buffer.format.is_null() { c"B" } else { CStr::from_ptr(buffer.format) };
        let (key, address, is_writable) =
            ((format.to_bytes().to_vec(), buffer.itemsize), buffer.buf.expose_provenance(), buffer.readonly == 0);
        let loan = Loan::Buffer(buffer);
        let element = match ELEMENTS.with_borrow(|known| known.get(&key).cloned()) {
            Some(element) => element,
            None => {
                let element: String =
                    object.py().import("zcoll._dtypes")?.call_method1("element_of", (object,))?.extract()?;
                ELEMENTS.with_borrow_mut(|known| known.insert(key, element.clone()));
                element
            }
        };
        Ok((Strided { address, element, shape, strides, is_writable }, loan))
    }
}

/// The type of an element, and that of the whole view.
fn compile(key: &(String, Vec<usize>, Vec<isize>)) -> zcoll::Result<[Datatype; 2]> {
    let element: Datatype = key.0.parse()?;
    let whole = key
        .1
        .iter()
        .zip(&key.2)
        .rev()
        .try_fold(element.clone(), |inner, (&len, &stride)| inner.hvector(len, 1, stride))?;
    Ok([element, whole])
}

impl Array {
    pub fn new(object: &Bound<PyAny>) -> PyResult<Self> {
        // SAFETY: it takes any object.
        let (strided, loan) = if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0 {
            from_buffer(object)?
        } else if object.hasattr("__dlpack__")? {
            dlpack::read(object).map(|(strided, capsule)| (strided, Loan::Capsule(capsule.unbind())))?
        } else {
            let kind = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "zcoll takes a buffer or a DLPack array, not {kind}; try numpy.asarray"
            )));
        };
        let key = (strided.element, strided.shape, strided.strides);
        let types = LAYOUTS.with_borrow_mut(|known| {
            if let Some(types) = known.get(&key) {
                return Ok(types.clone());
            }
            if known.len() == REMEMBERED {
                known.clear();
            }
            compile(&key).inspect(|types| drop(known.insert(key, types.clone())))
        });
        let [element, datatype] = types.map_err(exception)?;
        Ok(Self { address: strided.address, element, datatype, is_writable: strided.is_writable, _loan: loan })
    }

    pub fn view(&self) -> PyResult<View<'_>> {
        // SAFETY: the loan keeps the memory. As in any call that releases the GIL, other threads have to leave it alone.
        unsafe { self.datatype.view_raw(with_exposed_provenance(self.address), 1) }.map_err(exception)
    }

    pub fn view_mut(&self) -> PyResult<ViewMut<'_>> {
        self.check_writable()?;
        self.view_as_root()
    }

    /// For a call that takes an output, and on this rank only reads it.
    pub fn view_as_root(&self) -> PyResult<ViewMut<'_>> {
        // SAFETY: as for `view`.
        unsafe { self.datatype.view_raw_mut(with_exposed_provenance_mut(self.address), 1) }.map_err(exception)
    }

    fn check_writable(&self) -> PyResult<()> {
        if self.is_writable {
            Ok(())
        } else {
            Err(PyValueError::new_err("the array is read-only, and cannot be an output; give a copy"))
        }
    }

    fn span(&self) -> std::ops::Range<usize> {
        let start = self.address.wrapping_add_signed(self.datatype.true_lb());
        start..start + self.datatype.true_extent() as usize
    }

    /// An input that is safe to read while `outputs` are written: itself, or a copy if they may share memory.
    pub fn input(object: &Bound<PyAny>, outputs: &[Self]) -> PyResult<Self> {
        let input = Self::new(object)?;
        let ours = input.span();
        if !outputs.iter().map(Self::span).any(|theirs| ours.start < theirs.end && theirs.start < ours.end) {
            return Ok(input);
        }
        let (py, dense) = (
            object.py(),
            input.element.contiguous(input.datatype.size() / input.element.size().max(1)).map_err(exception)?,
        );
        let mut copy =
            Self::new(&py.import("numpy")?.call_method1("empty", (dense.true_lb() + dense.true_extent(), "u1"))?)?;
        copy.datatype = dense;
        zcoll::copy(input.view()?, copy.view_mut()?).map_err(exception)?;
        Ok(copy)
    }
}

/// An array for each rank.
pub struct Arrays {
    pub each: Vec<Array>,
    parts: Parts,
}

impl Arrays {
    /// Those that may share memory with `outputs` are copied.
    pub fn new(objects: &Bound<PyAny>, outputs: &[Array]) -> PyResult<Self> {
        let each: Vec<_> =
            objects.try_iter()?.map(|object| Array::input(&object?, outputs)).collect::<PyResult<_>>()?;
        let (types, addresses): (Vec<_>, Vec<_>) =
            each.iter().map(|array| (array.datatype.clone(), array.address as isize)).unzip();
        Ok(Self { parts: Parts::new(&types, &vec![1; types.len()], &addresses).map_err(exception)?, each })
    }

    pub fn view(&self) -> PyResult<PartsView<'_>> {
        // SAFETY: as for `Array::view`.
        unsafe { self.parts.view_raw(null()) }.map_err(exception)
    }

    pub fn view_mut(&self) -> PyResult<PartsViewMut<'_>> {
        self.each.iter().try_for_each(Array::check_writable)?;
        // SAFETY: as for `Array::view`.
        unsafe { self.parts.view_raw_mut(null_mut()) }.map_err(exception)
    }
}
