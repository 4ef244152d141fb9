//! Reductions, by name or as a Python function.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors;

#[pyclass(frozen, module = "zcoll._zcoll")]
pub struct Op(pub zcoll::Op);

#[pymethods]
impl Op {
    #[new]
    fn named(name: &str) -> PyResult<Self> {
        use zcoll::Op::*;
        Ok(Self(match name {
            "sum" => Sum,
            "prod" => Product,
            "avg" => Mean,
            "min" => Min,
            "max" => Max,
            "land" => LogicalAnd,
            "lor" => LogicalOr,
            "lxor" => LogicalXor,
            "band" => BitAnd,
            "bor" => BitOr,
            "bxor" => BitXor,
            "replace" => Replace,
            "no_op" => NoOp,
            _ => return Err(PyValueError::new_err(format!("there is no op {name:?} in the library"))),
        }))
    }

    /// `combine(left, right)` gets the bytes of many elements, and returns as many.
    #[staticmethod]
    fn on_bytes(unit: usize, combine: Py<PyAny>) -> Self {
        Self(zcoll::Op::on_bytes(unit, true, move |left, right| {
            let outcome = Python::attach(|py| {
                let result = combine.bind(py).call1((PyBytes::new(py, left), PyBytes::new(py, right)))?;
                right.copy_from_slice(result.cast::<PyBytes>()?.as_bytes());
                Ok(())
            });
            outcome.unwrap_or_else(errors::unwind)
        }))
    }
}
