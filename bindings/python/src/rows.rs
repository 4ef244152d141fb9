//! An array that is cut along its first axis into a part for each rank.

use numpy::PyUntypedArrayMethods;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PySlice;

use crate::export::as_numpys;
use crate::numbers::index;

/// Checks that there is a count for each rank, and that none is negative.
#[pyfunction]
pub fn counted(counts: &Bound<PyAny>, ranks: usize) -> PyResult<Vec<usize>> {
    let given: Vec<_> = counts.try_iter()?.map(|count| index(&count?)).collect::<PyResult<_>>()?;
    if given.len() != ranks || given.iter().any(|&count| count < 0) {
        return Err(PyValueError::new_err(format!(
            "the counts are {given:?}; give one of 0 or more for each of the {ranks} ranks"
        )));
    }
    Ok(given.into_iter().map(|count| count as usize).collect())
}

/// Views of so many rows each, which together are the whole array.
#[pyfunction]
pub fn cut<'py>(array: &Bound<'py, PyAny>, counts: Vec<usize>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    Rows::new(array, counts)?.views(array.py())
}

#[pyclass(frozen, module = "zcoll._zcoll")]
pub struct Rows {
    pub array: Py<PyAny>,
    /// They add up to the length of the array's first axis.
    pub counts: Vec<usize>,
}

impl Rows {
    pub fn new(array: &Bound<PyAny>, counts: Vec<usize>) -> PyResult<Self> {
        let shape = || array.getattr("shape")?.extract::<Vec<usize>>();
        let rows = match as_numpys(array) {
            Some(array) => array.shape().first().copied(),
            None => shape()?.first().copied(),
        };
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        if rows.map(|rows| rows as u128) != Some(total) {
            let shape = pyo3::types::PyTuple::new(array.py(), shape()?)?;
            return Err(PyValueError::new_err(format!(
                "the counts add up to {total}, and the array has shape {shape}; they count along its first axis"
            )));
        }
        Ok(Self { array: array.clone().unbind(), counts })
    }

    /// The first row and the count of each part.
    pub fn each(&self) -> impl Iterator<Item = (usize, usize)> {
        self.counts.iter().scan(0, |start, &count| Some((std::mem::replace(start, *start + count), count)))
    }

    pub fn views<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let slice = |(start, count)| PySlice::new(py, start as isize, (start + count) as isize, 1);
        self.each().map(|part| self.array.bind(py).get_item(slice(part))).collect()
    }
}
