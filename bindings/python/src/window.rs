//! A window's bytes, and accesses to them.

use std::ffi::c_int;

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use zcoll::{Buffer, Lock, Target, Window};

use crate::array::Array;
use crate::comm::Core;
use crate::errors::{drop_detached, exception, wait};
use crate::export::Element;
use crate::op::Op;

/// A rank, the byte at which a view of its array starts, and the view's element, shape and strides.
type Place<'py> = (usize, usize, Bound<'py, Element>, Vec<usize>, Vec<isize>);

/// It exports this rank's bytes as a buffer, so they stay for as long as any array on them does.
#[pyclass(frozen, module = "zcoll._zcoll")]
pub struct Region {
    address: usize,
    len: usize,
    window: Mutex<Option<Window<u8>>>,
}

impl Region {
    fn with<T: Send>(&self, py: Python, call: impl FnOnce(&mut Window<u8>) -> zcoll::Result<T> + Send) -> PyResult<T> {
        let taken =
            || PyValueError::new_err("another thread is in a call on this window; guard it with a threading.Lock");
        let mut guard = self.window.try_lock().ok_or_else(taken)?;
        let window = guard.as_mut().expect("only dropping takes it");
        wait(py, || call(window))
    }

    fn at<T: Send>(
        &self,
        (rank, offset, element, shape, strides): Place,
        call: impl FnOnce(&mut Window<u8>, Target) -> zcoll::Result<T> + Send,
    ) -> PyResult<T> {
        let datatype = element.get().0.strided(&shape, &strides).map_err(exception)?;
        self.with(element.py(), |window| call(window, Target::new(rank, offset).with(&datatype)))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        drop_detached(self.window.get_mut().take());
    }
}

#[pymethods]
impl Region {
    #[new]
    fn new(py: Python, core: &Core, len: usize) -> PyResult<Self> {
        let mut buffer = Buffer::<u8>::zeroed(len).map_err(exception)?;
        let address = buffer.as_mut_ptr().expose_provenance();
        Ok(Self { address, len, window: Mutex::new(Some(core.with(py, |comm| comm.window(buffer))?)) })
    }

    unsafe fn __getbuffer__(this: Bound<Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        // SAFETY: the window keeps its bytes in place, and reaches them only through pointers.
        unsafe { crate::memory::export(this.as_any(), this.get().address, this.get().len, view, flags) }
    }

    /// A put, a get, or with an op an accumulate, which also fetches if there is an output.
    fn access(
        &self,
        place: Place,
        input: Option<&Bound<PyAny>>,
        output: Option<&Bound<PyAny>>,
        op: Option<&Op>,
    ) -> PyResult<()> {
        let (py, to) = (place.2.py(), Array::output(output)?);
        let from = Array::input(input, &to)?;
        self.at(place, |window, target| {
            from.refresh()?;
            match (op.map(|op| op.0.clone()), to.is_nothing()) {
                (None, true) => window.put(from.view()?, target),
                (None, false) => window.get(to.view_mut()?, target),
                (Some(op), true) => window.accumulate(from.view()?, target, op),
                (Some(op), false) => window.get_accumulate(from.view()?, to.view_mut()?, target, op),
            }
        })?;
        to.deliver(py)
    }

    fn compare_and_swap(
        &self,
        py: Python,
        rank: usize,
        offset: usize,
        expected: &[u8],
        new: &[u8],
    ) -> PyResult<Vec<u8>> {
        self.with(py, |window| window.compare_and_swap_bytes(expected, new, Target::new(rank, offset)))
    }

    fn flush(&self, py: Python, rank: Option<usize>) -> PyResult<()> {
        self.with(py, |window| match rank {
            Some(rank) => window.flush(rank),
            None => window.flush_all(),
        })
    }

    fn fence(&self, py: Python) -> PyResult<()> {
        self.with(py, Window::fence)
    }

    fn lock(&self, py: Python, rank: usize, is_shared: bool) -> PyResult<()> {
        self.with(py, |window| window.lock(rank, if is_shared { Lock::Shared } else { Lock::Exclusive }))
    }

    fn unlock(&self, py: Python, rank: usize) -> PyResult<()> {
        self.with(py, |window| window.unlock(rank))
    }
}
