//! Where a Python object keeps its elements.

use numpy::npyffi::{_PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE};
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;
use zcoll::Datatype;

use crate::dlpack;
use crate::errors::exception;
use crate::package::{Answers, python};

/// NumPy sets this flag on the results of `broadcast_arrays`, which it lends to others as read-only.
const WARNS_ON_WRITE: i32 = 1 << 31;

/// A number for each axis.
type Axes<T> = SmallVec<[T; 4]>;

/// The type of an array's element, from zcoll's notation.
#[pyclass(frozen, module = "zcoll._zcoll")]
pub struct Element(pub Datatype);

#[pymethods]
impl Element {
    #[new]
    pub fn new(notation: &str) -> PyResult<Self> {
        notation.parse().map(Self).map_err(exception)
    }
}

/// An array as its owner describes it.
#[derive(Clone)]
pub struct Strided {
    pub address: usize,
    pub element: Datatype,
    /// How many elements there are.
    pub count: usize,
    /// The type of the whole array, unless its elements lie in a row.
    pub scattered: Option<Datatype>,
    pub is_writable: bool,
    /// For an array on a GPU, the stream after whose work a call comes.
    pub stream: Option<usize>,
}

impl Strided {
    #[inline]
    pub fn new(
        address: usize,
        element: Datatype,
        shape: &[usize],
        strides: &[isize],
        is_writable: bool,
    ) -> PyResult<Self> {
        let (mut count, mut is_row) = (1usize, shape.len() == strides.len());
        for (&len, &stride) in shape.iter().zip(strides).rev() {
            is_row &= len == 1 || (count as isize).checked_mul(element.extent()) == Some(stride);
            count = count.saturating_mul(len);
        }
        let scattered = (!is_row).then(|| element.strided(shape, strides)).transpose().map_err(exception)?;
        Ok(Self { address, element, count, scattered, is_writable, stream: None })
    }

    /// With a stream, the array is known to be on a GPU. The CPU must not be left to touch it for want of a driver.
    pub fn after_stream(self, stream: Option<usize>) -> PyResult<Self> {
        if stream.is_some() && !(zcoll::cuda::is_loaded() || zcoll::cuda::look()) {
            return Err(PyValueError::new_err(
                "the array is on a GPU, and zcoll takes only NVIDIA's, with a driver for CUDA 12 or later; copy it to the CPU",
            ));
        }
        Ok(Self { stream, ..self })
    }
}

/// Writable memory that `owner` keeps alive. This describes a tensor much faster than DLPack does.
#[pyclass(frozen, module = "zcoll._zcoll")]
pub struct Foreign {
    strided: Strided,
    owner: Py<PyAny>,
    shape: Axes<usize>,
    strides: Axes<isize>,
}

#[pymethods]
impl Foreign {
    /// The strides count elements. Only memory on a GPU has a stream.
    #[new]
    fn new(
        owner: Py<PyAny>,
        address: usize,
        element: &Element,
        shape: &Bound<PyTuple>,
        strides: &Bound<PyTuple>,
        stream: Option<usize>,
    ) -> PyResult<Self> {
        let width = element.0.size() as isize;
        let shape: Axes<usize> = shape.iter().map(|len| len.extract()).collect::<PyResult<_>>()?;
        let strides: Axes<_> =
            strides.iter().map(|stride| Ok(stride.extract::<isize>()? * width)).collect::<PyResult<_>>()?;
        Ok(Self {
            strided: Strided::new(address, element.0.clone(), &shape, &strides, true)?.after_stream(stream)?,
            owner,
            shape,
            strides,
        })
    }

    /// A part for each rank: so many rows each, or with no counts an equal share.
    fn cut(&self, py: Python, ranks: usize, mut counts: Vec<usize>) -> PyResult<Vec<Self>> {
        let rows = self.shape.first().copied();
        if counts.is_empty() {
            counts = vec![rows.unwrap_or(0) / ranks; ranks];
        }
        if counts.len() != ranks || rows.is_none() || counts.iter().copied().try_fold(0, usize::checked_add) != rows {
            return Err(PyValueError::new_err(format!(
                "a tensor of shape {:?} cannot be split into {counts:?} rows; give {ranks} sizes that add up to its length",
                self.shape
            )));
        }
        let Strided { ref element, mut address, stream, .. } = self.strided;
        let part = |count| {
            let (mut shape, strides) = (self.shape.clone(), self.strides.clone());
            shape[0] = count;
            let strided = Strided::new(address, element.clone(), &shape, &strides, true)?.after_stream(stream)?;
            address = address.wrapping_add_signed(count as isize * strides[0]);
            Ok(Self { strided, owner: self.owner.clone_ref(py), shape, strides })
        };
        counts.into_iter().map(part).collect()
    }
}

/// Keeps the memory where it is.
pub enum Loan {
    Buffer(Box<ffi::Py_buffer>),
    Object(#[allow(dead_code)] Py<PyAny>),
    /// An array in the other byte order, and the copy that stands in for it.
    Swapped {
        original: Py<PyAny>,
        copy: Py<PyAny>,
    },
    /// An array on a GPU, and its capsule.
    OnGpu(Py<PyAny>, #[allow(dead_code)] Py<PyAny>),
}

// SAFETY: a buffer is only ever released, which any thread may do while it is attached.
unsafe impl Send for Loan {}
// SAFETY: a shared loan gives access to nothing.
unsafe impl Sync for Loan {}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Self::Buffer(buffer) = self {
            // SAFETY: the buffer was filled in, and this thread is attached.
            Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut **buffer) });
        }
    }
}

pub fn read(object: &Bound<PyAny>) -> PyResult<(Strided, Loan)> {
    if let Some(array) = as_numpys(object) {
        return from_numpy(array);
    }
    if let Ok(foreign) = object.cast::<Foreign>() {
        return Ok((foreign.get().strided.clone(), Loan::Object(object.clone().unbind())));
    }
    // CuPy's arrays claim to be buffers, and then refuse.
    // SAFETY: it takes any object.
    if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0 && !object.hasattr("__cuda_array_interface__")? {
        from_buffer(object)
    } else if object.hasattr("__dlpack__")? {
        dlpack::read(object)
    } else {
        let kind = object.get_type().name()?;
        Err(PyTypeError::new_err(format!("zcoll takes a buffer or a DLPack array, not {kind}; try numpy.asarray")))
    }
}

/// The object, if it is NumPy's own array. A subclass may mean more than its elements, as a masked array does.
#[inline]
pub fn as_numpys<'a, 'py>(object: &'a Bound<'py, PyAny>) -> Option<&'a Bound<'py, PyUntypedArray>> {
    object.cast_exact().ok()
}

#[inline]
fn from_numpy(array: &Bound<PyUntypedArray>) -> PyResult<(Strided, Loan)> {
    /// A dtype in the other byte order has no element.
    static ELEMENTS: Answers<1, Option<Datatype>> = Answers::new();
    let (py, dtype) = (array.py(), array.dtype());
    let element = ELEMENTS.get([dtype.as_any()], || {
        let is_native = python!(py, "zcoll._dtypes", "native").call1((&dtype,))?.is_none();
        is_native.then(|| element_of(python!(py, "zcoll._dtypes", "element_of").call1((&dtype,))?)).transpose()
    })?;
    // SAFETY: the object is an array.
    let fields = unsafe { &*_PyArray_GET_ITEM_DATA(array.as_array_ptr()) };
    let (data, flags) = (fields.data, fields.flags);
    let is_writable = flags & (NPY_ARRAY_WRITEABLE | WARNS_ON_WRITE) == NPY_ARRAY_WRITEABLE;
    let Some(element) = element else { return swapped(array, is_writable) };
    let strided = Strided::new(data.expose_provenance(), element, array.shape(), array.strides(), is_writable)?;
    Ok((strided, Loan::Object(array.clone().into_any().unbind())))
}

#[cold]
fn swapped(array: &Bound<PyAny>, is_writable: bool) -> PyResult<(Strided, Loan)> {
    let copy = python!(array.py(), "zcoll._arrays", "in_native_order").call1((array,))?;
    let strided = Strided { is_writable, ..read(&copy)?.0 };
    Ok((strided, Loan::Swapped { original: array.clone().unbind(), copy: copy.unbind() }))
}

fn element_of(answer: Bound<PyAny>) -> PyResult<Datatype> {
    Ok(answer.cast_into::<Element>()?.get().0.clone())
}

fn from_buffer(object: &Bound<PyAny>) -> PyResult<(Strided, Loan)> {
    let element = element_of(python!(object.py(), "zcoll._dtypes", "element_of_buffer").call1((object,))?)?;
    let mut buffer = Box::new(ffi::Py_buffer::new());
    // SAFETY: an exporter that succeeds gives a length for each axis, and a stride unless it is in C order.
    unsafe {
        if ffi::PyObject_GetBuffer(object.as_ptr(), &mut *buffer, ffi::PyBUF_STRIDES) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        let list = |start: *mut isize| (0..buffer.ndim as usize).map(move |axis| *start.add(axis));
        let shape: Vec<_> = list(buffer.shape).map(|len| len as usize).collect();
        let strides: Vec<_> = match buffer.strides.is_null() {
            false => list(buffer.strides).collect(),
            true => c_order(&shape, buffer.itemsize as usize),
        };
        let (address, is_writable) = (buffer.buf.expose_provenance(), buffer.readonly == 0);
        let loan = Loan::Buffer(buffer);
        Ok((Strided::new(address, element, &shape, &strides, is_writable)?, loan))
    }
}

/// The strides of an array with no gaps.
pub fn c_order(shape: &[usize], width: usize) -> Vec<isize> {
    (1..=shape.len()).map(|axis| (shape[axis..].iter().product::<usize>() * width) as isize).collect()
}
