//! Bytes in the shared heap, as a buffer.

use std::ffi::c_int;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::errors::exception;

/// Zeroed bytes in zcoll's shared heap.
#[pyclass(frozen, module = "zcoll._zcoll")]
pub struct Memory {
    address: usize,
    len: usize,
    _buffer: zcoll::Buffer<u8>,
}

#[pymethods]
impl Memory {
    #[new]
    fn new(len: usize) -> PyResult<Self> {
        let mut buffer = zcoll::Buffer::<u8>::zeroed(len).map_err(exception)?;
        Ok(Self { address: buffer.as_mut_ptr().expose_provenance(), len, _buffer: buffer })
    }

    unsafe fn __getbuffer__(this: Bound<Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        // SAFETY: Rust makes no other use of the bytes.
        unsafe { export(this.as_any(), this.get().address, this.get().len, view, flags) }
    }
}

/// Fills in a view of `len` writable bytes.
///
/// # Safety
///
/// `view` is the one that Python gave, and the bytes stay for as long as `owner` does.
pub unsafe fn export(
    owner: &Bound<PyAny>,
    address: usize,
    len: usize,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    let start = std::ptr::with_exposed_provenance_mut(address);
    // SAFETY: the view holds a reference to the owner.
    let code = unsafe { ffi::PyBuffer_FillInfo(view, owner.as_ptr(), start, len as isize, 0, flags) };
    if code == 0 { Ok(()) } else { Err(PyErr::fetch(owner.py())) }
}
