//! One call, as the Python side describes it.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use zcoll::{Call, Error, Status};

use crate::array::Array;
use crate::op::Op;

/// The kind, input, output and op; the root or destination; the source; and the tag.
pub type Arguments<'py> =
    (PyBackedStr, Bound<'py, PyAny>, Bound<'py, PyAny>, Option<Bound<'py, Op>>, usize, Option<usize>, Option<u32>);

/// A message's source, tag and bytes.
pub type Received = (usize, u32, usize);

pub fn received(status: Status) -> Received {
    (status.source, status.tag, status.bytes)
}

pub struct Described {
    kind: PyBackedStr,
    pub input: Array,
    output: Array,
    op: zcoll::Op,
    peer: usize,
    source: Option<usize>,
    tag: Option<u32>,
}

impl Described {
    pub fn new((kind, input, output, op, peer, source, tag): Arguments) -> PyResult<Self> {
        let (output, op) = (Array::output(&output)?, op.map_or(zcoll::Op::NoOp, |op| op.get().0.clone()));
        Ok(Self { kind, input: Array::input(&input, &output)?, output, op, peer, source, tag })
    }

    /// Puts the next run after the work so far on any arrays that are on a GPU.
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
