//! Where a Python object keeps its elements.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyTuple, PyType};
use zcoll::Datatype;

use crate::dlpack;
use crate::errors::exception;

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
    pub datatype: Datatype,
    pub is_writable: bool,
    /// For an array on a GPU, the stream after whose work a call comes.
    pub stream: Option<usize>,
}

impl Strided {
    pub fn new(
        address: usize,
        element: &Element,
        shape: &[usize],
        strides: &[isize],
        is_writable: bool,
    ) -> PyResult<Self> {
        let datatype = element.0.strided(shape, strides).map_err(exception)?;
        Ok(Self { address, element: element.0.clone(), datatype, is_writable, stream: None })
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
    shape: Vec<usize>,
    strides: Vec<isize>,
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
        let shape: Vec<usize> = shape.iter().map(|len| len.extract()).collect::<PyResult<_>>()?;
        let strides: Vec<_> =
            strides.iter().map(|stride| Ok(stride.extract::<isize>()? * width)).collect::<PyResult<_>>()?;
        Ok(Self {
            strided: Strided::new(address, element, &shape, &strides, true)?.after_stream(stream)?,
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
        let (element, mut address) = (Element(self.strided.element.clone()), self.strided.address);
        let part = |count| {
            let (shape, strides) = ([&[count], &self.shape[1..]].concat(), self.strides.clone());
            let strided = Strided::new(address, &element, &shape, &strides, true)?.after_stream(self.strided.stream)?;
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
    if let Ok(foreign) = object.cast::<Foreign>() {
        return Ok((foreign.get().strided.clone(), Loan::Object(object.clone().unbind())));
    }
    // CuPy's arrays claim to be buffers, and then refuse.
    let is_on_gpu = || Ok::<_, PyErr>(!is_numpys(object)? && object.hasattr("__cuda_array_interface__")?);
    // SAFETY: it takes any object.
    if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0 && !is_on_gpu()? {
        from_buffer(object)
    } else if object.hasattr("__dlpack__")? {
        dlpack::read(object)
    } else {
        let kind = object.get_type().name()?;
        Err(PyTypeError::new_err(format!("zcoll takes a buffer or a DLPack array, not {kind}; try numpy.asarray")))
    }
}

fn is_numpys(object: &Bound<PyAny>) -> PyResult<bool> {
    static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    object.is_instance(NDARRAY.import(object.py(), "numpy", "ndarray")?)
}

fn element_of<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Element>> {
    static OF_DTYPE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static OF_BUFFER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    let element = match is_numpys(object)? {
        true => {
            OF_DTYPE.import(py, "zcoll._dtypes", "element_of")?.call1((object.getattr(pyo3::intern!(py, "dtype"))?,))
        }
        false => OF_BUFFER.import(py, "zcoll._dtypes", "element_of_buffer")?.call1((object,)),
    };
    Ok(element?.cast_into()?)
}

fn from_buffer(object: &Bound<PyAny>) -> PyResult<(Strided, Loan)> {
    let (element, mut buffer) = (element_of(object)?, Box::new(ffi::Py_buffer::new()));
    // SAFETY: an exporter that succeeds gives a length for each axis, and a stride unless it is in C order.
    unsafe {
        // No format is asked for, since NumPy has none for dates.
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
        Ok((Strided::new(address, element.get(), &shape, &strides, is_writable)?, loan))
    }
}

/// The strides of an array with no gaps.
pub fn c_order(shape: &[usize], width: usize) -> Vec<isize> {
    (1..=shape.len()).map(|axis| (shape[axis..].iter().product::<usize>() * width) as isize).collect()
}
