//! The native part of the Python package. It moves arrays, and has the calls that take one step. `python/zcoll` has the rest.

mod array;
mod bell;
mod call;
mod calls;
mod comm;
mod dlpack;
mod errors;
mod export;
mod memory;
mod numbers;
mod op;
mod package;
mod part;
mod rows;
mod task;
mod window;

use pyo3::prelude::*;

#[pymodule]
fn _zcoll(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("VERSION", zcoll::VERSION)?;
    module.add_function(wrap_pyfunction!(numbers::tag_of, module)?)?;
    module.add_function(wrap_pyfunction!(rows::counted, module)?)?;
    module.add_function(wrap_pyfunction!(rows::cut, module)?)?;
    module.add_class::<calls::Calls>()?;
    module.add_class::<comm::Core>()?;
    module.add_class::<export::Element>()?;
    module.add_class::<export::Foreign>()?;
    module.add_class::<memory::Memory>()?;
    module.add_class::<op::Op>()?;
    module.add_class::<bell::Bell>()?;
    module.add_class::<task::Task>()?;
    module.add_class::<window::Region>()?;
    zcoll::log_to_stderr();
    comm::leave_at_exit();
    errors::add(module)
}
