//! Reading a DLPack capsule.

use std::ffi::c_void;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::export::{Element, Loan, Strided, c_order};

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    axes: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

/// Ordinary host memory, and that which CUDA or ROCm has pinned.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
/// A CUDA device's memory, and managed memory.
const CUDA_DEVICES: [i32; 2] = [2, 13];
/// CUDA's default stream, in DLPack and in the driver alike.
const DEFAULT_STREAM: usize = 1;
/// Read-only, or a copy, which there is no use in writing.
const NOT_WRITABLE: u64 = 1 | 2;

/// Has an array's library put the default stream behind the work on the array so far.
pub fn hand_to_default_stream(array: &Bound<PyAny>) -> PyResult<()> {
    array.call_method("__dlpack__", (), Some(&[("stream", DEFAULT_STREAM)].into_py_dict(array.py())?)).map(drop)
}

/// The capsule is left unconsumed, so it keeps the memory alive and frees the tensor itself.
pub fn read(object: &Bound<PyAny>) -> PyResult<(Strided, Loan)> {
    let py = object.py();
    // PyTorch does not export a tensor that tracks gradients. Its detached twin has the same memory.
    let tracks = object.getattr_opt("requires_grad")?.map_or(Ok(false), |flag| flag.is_truthy())?;
    let object = if tracks { object.call_method0("detach")? } else { object.clone() };
    let capsule = match object.call_method("__dlpack__", (), Some(&[("max_version", (1, 0))].into_py_dict(py)?)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => object.call_method0("__dlpack__")?,
        other => other?,
    };
    // SAFETY: a capsule of either name holds that structure, whose arrays have an entry for each axis.
    unsafe {
        let (tensor, flags) = match pyo3::ffi::PyCapsule_IsValid(capsule.as_ptr(), c"dltensor_versioned".as_ptr()) {
            0 => (pyo3::ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dltensor".as_ptr()).cast::<Tensor>().as_ref(), 0),
            _ => {
                let versioned = &*pyo3::ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dltensor_versioned".as_ptr())
                    .cast::<Versioned>();
                (Some(&versioned.tensor), versioned.flags)
            }
        };
        let tensor = tensor.ok_or_else(|| PyErr::fetch(py))?;
        let is_cuda = CUDA_DEVICES.contains(&tensor.device[0]);
        if !is_cuda && !HOST_DEVICES.contains(&tensor.device[0]) {
            return Err(PyValueError::new_err(
                "the array is on a device that is not CUDA's, which zcoll cannot use; copy it to the CPU",
            ));
        }
        let list = |start: *const i64| (0..tensor.axes as usize).map(move |axis| *start.add(axis) as isize);
        let (bits, width) = (tensor.bits, usize::from(tensor.bits / 8) * usize::from(tensor.lanes));
        let primitive = match (tensor.code, bits) {
            (0, 8 | 16 | 32 | 64) => format!("i{bits}"),
            (1, 8 | 16 | 32 | 64) => format!("u{bits}"),
            (2, 16 | 32 | 64) => format!("f{bits}"),
            (4, 16) => "bf16".into(),
            (5, 64 | 128) => format!("c{}", bits / 2),
            (6, 8) => "bool".into(),
            _ if bits % 8 == 0 => format!("contiguous({},byte)", bits / 8),
            _ => {
                return Err(PyValueError::new_err(format!(
                    "elements of {bits} bits have no address; view them as bytes"
                )));
            }
        };
        let shape: Vec<_> = list(tensor.shape).map(|len| len as usize).collect();
        let strides = match tensor.strides.is_null() {
            false => list(tensor.strides).map(|stride| stride * width as isize).collect(),
            true => c_order(&shape, width),
        };
        let (address, element) = (
            tensor.data.expose_provenance() + tensor.offset as usize,
            format!("contiguous({},{primitive})", tensor.lanes),
        );
        let strided = Strided::new(address, Element::new(&element)?.0, &shape, &strides, flags & NOT_WRITABLE == 0)?;
        Ok(match is_cuda {
            true => (strided.after_stream(Some(DEFAULT_STREAM))?, Loan::OnGpu(object.unbind(), capsule.unbind())),
            false => (strided, Loan::Object(capsule.unbind())),
        })
    }
}
