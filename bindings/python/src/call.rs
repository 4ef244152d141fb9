//! One call of the library, with its arrays.

use std::borrow::Cow;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use zcoll::{Call, Error, Status};

use crate::array::Array;
use crate::op::Op;
use crate::package::python;

/// The Python side has these in a tuple, in this order.
pub struct Arguments<'py> {
    pub kind: Cow<'static, str>,
    pub input: Option<Bound<'py, PyAny>>,
    pub output: Option<Bound<'py, PyAny>>,
    pub op: zcoll::Op,
    /// The root or the destination.
    pub peer: usize,
    pub source: Option<usize>,
    pub tag: Option<u32>,
}

impl<'py> Arguments<'py> {
    #[inline]
    pub fn new(
        kind: &'static str,
        input: Option<Bound<'py, PyAny>>,
        output: Option<Bound<'py, PyAny>>,
        peer: usize,
    ) -> Self {
        Self { kind: kind.into(), input, output, op: zcoll::Op::NoOp, peer, source: None, tag: None }
    }
}

impl<'py> FromPyObject<'_, 'py> for Arguments<'py> {
    type Error = PyErr;

    fn extract(tuple: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (kind, input, output, op, peer, source, tag): (String, _, _, Option<Bound<Op>>, _, _, _) =
            tuple.extract()?;
        let op = op.map_or(zcoll::Op::NoOp, |op| op.get().0.clone());
        Ok(Self { kind: kind.into(), input, output, op, peer, source, tag })
    }
}

impl<'py> IntoPyObject<'py> for Arguments<'py> {
    type Target = PyTuple;
    type Output = Bound<'py, PyTuple>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        (self.kind, self.input, self.output, Op(self.op), self.peer, self.source, self.tag).into_pyobject(py)
    }
}

/// A message's source, tag and bytes.
pub type Received = (usize, u32, usize);

pub fn received(status: Status) -> Received {
    (status.source, status.tag, status.bytes)
}

/// What a call returns.
#[derive(Default)]
pub enum Returned<T> {
    #[default]
    Nothing,
    Array(T),
    Status,
}

impl<T> Returned<T> {
    pub fn map<'a, U>(&'a self, change: impl FnOnce(&'a T) -> U) -> Returned<U> {
        match self {
            Self::Nothing => Returned::Nothing,
            Self::Array(array) => Returned::Array(change(array)),
            Self::Status => Returned::Status,
        }
    }
}

impl<'py> Returned<&Bound<'py, PyAny>> {
    #[inline]
    pub fn object(self, py: Python<'py>, received: Received) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Nothing => Ok(py.None().into_bound(py)),
            Self::Array(array) => Ok(array.clone()),
            // A named tuple's own constructor is written in Python.
            Self::Status => {
                python!(py, "zcoll._call", "new_tuple").call1((python!(py, "zcoll._call", "Status"), received))
            }
        }
    }
}

pub struct Described {
    kind: Cow<'static, str>,
    pub input: Array,
    pub output: Array,
    op: zcoll::Op,
    peer: usize,
    source: Option<usize>,
    tag: Option<u32>,
}

impl Described {
    #[inline]
    pub fn new(Arguments { kind, input, output, op, peer, source, tag }: Arguments) -> PyResult<Self> {
        let output = Array::output(output.as_ref())?;
        Ok(Self { kind, input: Array::input(input.as_ref(), &output)?, output, op, peer, source, tag })
    }

    /// Makes the arrays ready for a run.
    #[inline]
    pub fn catch_up(&self, py: Python) -> PyResult<()> {
        self.input.catch_up(py).and_then(|()| self.output.catch_up(py))
    }

    /// A reduction with no input works in place on its output.
    pub fn call(&self) -> zcoll::Result<Call<'_>> {
        let (from, to, op, peer) = (&self.input, &self.output, self.op.clone(), self.peer);
        let (is_in_place, tag) = (from.is_nothing(), self.tag.unwrap_or(0));
        Ok(match &*self.kind {
            "barrier" => Call::barrier(),
            "bcast" if to.is_nothing() => Call::bcast_from(from.view()?),
            "bcast" => Call::bcast(to.view_mut()?, peer),
            "allreduce" if is_in_place => Call::allreduce(to.view_mut()?, op),
            "allreduce" => Call::allreduce_into(from.view()?, to.view_mut()?, op),
            "reduce" if is_in_place => Call::reduce(to.view_mut()?, op, peer),
            "reduce" => Call::reduce_into(from.view()?, to.view_mut()?, op, peer),
            "scan" if is_in_place => Call::scan(to.view_mut()?, op),
            "scan" => Call::scan_into(from.view()?, to.view_mut()?, op),
            "exscan" if is_in_place => Call::exscan(to.view_mut()?, op),
            "exscan" => Call::exscan_into(from.view()?, to.view_mut()?, op),
            "reduce_scatter" => Call::reduce_scatter(from.view()?, to.view_mut()?, op),
            "reduce_scatterv" => Call::reduce_scatterv(from.parts()?, to.view_mut()?, op),
            "gather" => Call::gather(from.view()?, to.view_mut()?, peer),
            "gatherv" => Call::gatherv(from.view()?, (!to.is_nothing()).then(|| to.parts_mut()).transpose()?, peer),
            "scatter" => Call::scatter(from.view()?, to.view_mut()?, peer),
            "scatterv" => Call::scatterv((!from.is_nothing()).then(|| from.parts()).transpose()?, to.view_mut()?, peer),
            "allgather" => Call::allgather(from.view()?, to.view_mut()?),
            "allgatherv" => Call::allgatherv(from.view()?, to.parts_mut()?),
            "alltoall" => Call::alltoall(from.view()?, to.view_mut()?),
            "alltoallv" => Call::alltoallv(from.parts()?, to.parts_mut()?),
            "send" => Call::send(from.view()?, peer, tag),
            "recv" => Call::recv(to.view_mut()?, self.source, self.tag),
            "sendrecv" => Call::sendrecv(from.view()?, peer, to.view_mut()?, self.source, tag),
            other => return Err(Error::Argument(format!("there is no call {other:?} in the library"))),
        })
    }
}
