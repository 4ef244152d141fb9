//! The ranks and tags that a program gives.

use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::prelude::*;

/// An integer of any kind. One that is too large to hold becomes the largest, which is no rank or tag either.
pub fn index(object: &Bound<PyAny>) -> PyResult<i64> {
    let is_large = |error: &PyErr| error.is_instance_of::<PyOverflowError>(object.py());
    object.extract().or_else(|error| if is_large(&error) { Ok(i64::MAX) } else { Err(error) })
}

/// The same, or None for any.
pub fn any_index(object: &Bound<PyAny>) -> PyResult<Option<i64>> {
    (!object.is_none()).then(|| index(object)).transpose()
}

#[pyfunction]
pub fn tag_of(#[pyo3(from_py_with = any_index)] tag: Option<i64>) -> PyResult<Option<u32>> {
    let refusal =
        |tag| PyValueError::new_err(format!("the tag is {tag}; give one from 0 to 2**32 - 1, or None to receive any"));
    tag.map(|tag| tag.try_into().map_err(|_| refusal(tag))).transpose()
}
