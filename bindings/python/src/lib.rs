//! The native part of the Python package.

mod array;
mod comm;
mod dlpack;
mod errors;
mod memory;

use pyo3::prelude::*;

#[pymodule]
fn _zcoll(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<comm::Comm>()?;
    module.add_class::<memory::Memory>()?;
    errors::add(module)
}
