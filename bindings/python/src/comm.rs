//! The communicator.

use std::slice::from_ref;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, MutexGuard, TryLockError};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use zcoll::{Call, Op, Settings, Status, View, ViewMut};

use crate::array::{Array, Arrays};
use crate::errors::{self, exception, wait};

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// A group of ranks. Every call takes any buffer or DLPack array, and a strided view is its own datatype.
#[pyclass(frozen, module = "zcoll")]
pub struct Comm {
    /// This process's rank, from 0.
    #[pyo3(get)]
    rank: usize,
    /// The number of ranks.
    #[pyo3(get)]
    size: usize,
    inner: Mutex<Option<zcoll::Comm>>,
}

fn named(op: &str) -> PyResult<Op> {
    Ok(match op.to_ascii_lowercase().as_str() {
        "sum" => Op::Sum,
        "prod" | "product" => Op::Product,
        "min" => Op::Min,
        "max" => Op::Max,
        "land" => Op::LogicalAnd,
        "lor" => Op::LogicalOr,
        "lxor" => Op::LogicalXor,
        "band" => Op::BitAnd,
        "bor" => Op::BitOr,
        "bxor" => Op::BitXor,
        _ => {
            return Err(PyValueError::new_err(format!(
                "there is no op {op:?}; the ops are sum, prod, min, max, land, lor, lxor, band, bor and bxor"
            )));
        }
    })
}

fn received(status: Status) -> (usize, u32, usize) {
    (status.source, status.tag, status.bytes)
}

impl Comm {
    fn new(comm: zcoll::Comm) -> Self {
        comm.job().on_idle(errors::check_signals);
        Self { rank: comm.rank(), size: comm.size(), inner: Mutex::new(Some(comm)) }
    }

    fn lock(&self) -> PyResult<MutexGuard<'_, Option<zcoll::Comm>>> {
        match self.inner.try_lock() {
            Ok(guard) if guard.is_some() => Ok(guard),
            Err(TryLockError::WouldBlock) => {
                Err(PyValueError::new_err("another thread is in a call on this communicator; give each thread a dup()"))
            }
            _ => Err(PyValueError::new_err("the communicator is closed")),
        }
    }

    fn with<T: Send>(&self, py: Python, call: impl FnOnce(&mut zcoll::Comm) -> zcoll::Result<T> + Send) -> PyResult<T> {
        let mut guard = self.lock()?;
        let comm = guard.as_mut().expect("a closed one is not locked");
        wait(py, || call(comm))
    }

    fn run(&self, py: Python, call: Call) -> PyResult<Status> {
        self.with(py, |comm| comm.run(call))
    }

    /// A call from one array into another.
    fn across(
        &self,
        data: Object,
        out: Object,
        call: impl for<'a> FnOnce(View<'a>, ViewMut<'a>) -> Call<'a>,
    ) -> PyResult<Status> {
        let output = Array::new(out)?;
        self.run(data.py(), call(Array::input(data, from_ref(&output))?.view()?, output.view_mut()?))
    }

    /// A call in place, or into `out`. It returns the array that has the result.
    fn reduction<'py>(
        &self,
        data: Object<'_, 'py>,
        out: Option<Object<'_, 'py>>,
        in_place: impl for<'a> FnOnce(ViewMut<'a>) -> Call<'a>,
        into: impl for<'a> FnOnce(View<'a>, ViewMut<'a>) -> Call<'a>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match out.filter(|out| !out.is(data)) {
            Some(out) => self.across(data, out, into).map(|_| out.clone()),
            None => self.run(data.py(), in_place(Array::new(data)?.view_mut()?)).map(|_| data.clone()),
        }
    }

    /// The argument that only the root needs.
    fn roots<'a, 'py>(&self, argument: Option<Object<'a, 'py>>, root: usize) -> PyResult<Option<Object<'a, 'py>>> {
        match argument {
            None if self.rank == root => Err(PyValueError::new_err("the root has to give both arrays")),
            _ => Ok(argument.filter(|_| self.rank == root)),
        }
    }
}

#[pymethods]
impl Comm {
    /// Collective. All the ranks of the job that `zcoll run`, `mpiexec`, `srun` or torchrun has started, or a job of one.
    #[staticmethod]
    fn world(py: Python) -> PyResult<Self> {
        // Start-up has no idle hook, so it runs on another thread while this one looks for signals.
        let (sender, receiver) = channel();
        let (_thread, receiver) =
            (std::thread::spawn(move || sender.send(zcoll::Comm::world()).is_ok()), Mutex::new(receiver));
        loop {
            match py.detach(|| receiver.lock().expect("nothing panics with it").recv_timeout(errors::SIGNAL_CHECKS)) {
                Err(RecvTimeoutError::Timeout) => py.check_signals()?,
                outcome => return outcome.expect("start-up does not panic").map(Self::new).map_err(exception),
            }
        }
    }

    /// Collective. The ranks of an mpi4py communicator, in their order there.
    #[staticmethod]
    fn from_mpi(comm: Object) -> PyResult<Self> {
        let (py, settings) = (comm.py(), Settings::from_env().map_err(exception)?);
        let (rank, size) = (comm.call_method0("Get_rank")?.extract()?, comm.call_method0("Get_size")?.extract()?);
        let theirs = comm.clone().unbind();
        let allgather = |mine: &[u8]| {
            Python::attach(|py| {
                Ok::<_, PyErr>(
                    theirs
                        .call_method1(py, "allgather", (PyBytes::new(py, mine),))?
                        .extract::<Vec<Vec<u8>>>(py)?
                        .concat(),
                )
            })
        };
        wait(py, || zcoll::Comm::from_allgather(rank, size, settings, allgather)).map(Self::new)
    }

    /// Collective. The same ranks, with calls of their own.
    fn dup(&self, py: Python) -> PyResult<Self> {
        self.with(py, zcoll::Comm::dup).map(Self::new)
    }

    /// Collective. The ranks that give the same colour, ordered by key.
    #[pyo3(signature = (colour, key = 0))]
    fn split(&self, py: Python, colour: i64, key: i64) -> PyResult<Self> {
        self.with(py, |comm| comm.split(colour as u64, key)).map(Self::new)
    }

    /// Collective among the survivors of a dead rank, who get a communicator that works.
    fn shrink(&self, py: Python) -> PyResult<Self> {
        self.with(py, zcoll::Comm::shrink).map(Self::new)
    }

    /// Collective. Ends the communicator, and raises if the ranks have differed in any call.
    fn close(&self, py: Python) -> PyResult<()> {
        let comm = self.lock()?.take().expect("a closed one is not locked");
        wait(py, || comm.close())
    }

    /// Returns when every rank has called it.
    fn barrier(&self, py: Python) -> PyResult<()> {
        self.run(py, Call::barrier()).map(drop)
    }

    /// Copies the root's data into every other rank's, and returns it.
    #[pyo3(signature = (data, root = 0))]
    fn bcast<'py>(&self, data: Object<'_, 'py>, root: usize) -> PyResult<Bound<'py, PyAny>> {
        let array = Array::new(data)?;
        let view = if self.rank == root { array.view_as_root() } else { array.view_mut() };
        self.run(data.py(), Call::bcast(view?, root)).map(|_| data.clone())
    }

    /// Combines every rank's data, in place or into `out`, and returns the result.
    #[pyo3(signature = (data, op = "sum", *, out = None))]
    fn allreduce<'py>(
        &self,
        data: Object<'_, 'py>,
        op: &str,
        out: Option<Object<'_, 'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let op = named(op)?;
        self.reduction(
            data,
            out,
            |data| Call::allreduce(data, op.clone()),
            |from, to| Call::allreduce_into(from, to, op.clone()),
        )
    }

    /// The same with the result on the root alone.
    #[pyo3(signature = (data, op = "sum", root = 0, *, out = None))]
    fn reduce<'py>(
        &self,
        data: Object<'_, 'py>,
        op: &str,
        root: usize,
        out: Option<Object<'_, 'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let op = named(op)?;
        if self.rank != root {
            self.run(data.py(), Call::reduce_into(Array::new(data)?.view()?, &mut [0u8; 0], op, root))?;
            return Ok(out.unwrap_or(data).clone());
        }
        self.reduction(
            data,
            out,
            |data| Call::reduce(data, op.clone(), root),
            |from, to| Call::reduce_into(from, to, op.clone(), root),
        )
    }

    /// The same over this rank and those below it.
    #[pyo3(signature = (data, op = "sum", *, out = None))]
    fn scan<'py>(&self, data: Object<'_, 'py>, op: &str, out: Option<Object<'_, 'py>>) -> PyResult<Bound<'py, PyAny>> {
        let op = named(op)?;
        self.reduction(data, out, |data| Call::scan(data, op.clone()), |from, to| Call::scan_into(from, to, op.clone()))
    }

    /// The same over the ranks below. Rank 0's output is not changed.
    #[pyo3(signature = (data, op = "sum", *, out = None))]
    fn exscan<'py>(
        &self,
        data: Object<'_, 'py>,
        op: &str,
        out: Option<Object<'_, 'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let op = named(op)?;
        self.reduction(
            data,
            out,
            |data| Call::exscan(data, op.clone()),
            |from, to| Call::exscan_into(from, to, op.clone()),
        )
    }

    /// Combines every rank's data, and puts an equal share of the result in each rank's `out`.
    #[pyo3(signature = (data, out, op = "sum"))]
    fn reduce_scatter(&self, data: Object, out: Object, op: &str) -> PyResult<()> {
        let op = named(op)?;
        self.across(data, out, |from, to| Call::reduce_scatter(from, to, op)).map(drop)
    }

    /// Puts every rank's data, in rank order, in the root's `out`.
    #[pyo3(signature = (data, out = None, root = 0))]
    fn gather(&self, data: Object, out: Option<Object>, root: usize) -> PyResult<()> {
        match self.roots(out, root)? {
            Some(out) => self.across(data, out, |from, to| Call::gather(from, to, root)),
            None => self.run(data.py(), Call::gather(Array::new(data)?.view()?, &mut [0u8; 0], root)),
        }
        .map(drop)
    }

    /// Puts an equal share of the root's data in each rank's `out`.
    #[pyo3(signature = (data, out, root = 0))]
    fn scatter(&self, data: Option<Object>, out: Object, root: usize) -> PyResult<()> {
        match self.roots(data, root)? {
            Some(data) => self.across(data, out, |from, to| Call::scatter(from, to, root)),
            None => self.run(out.py(), Call::scatter(&[0u8; 0], Array::new(out)?.view_mut()?, root)),
        }
        .map(drop)
    }

    /// Puts every rank's data, in rank order, in every rank's `out`.
    fn allgather(&self, data: Object, out: Object) -> PyResult<()> {
        self.across(data, out, |from, to| Call::allgather(from, to)).map(drop)
    }

    /// Sends an equal share of the data to each rank, and puts what each sends in `out`.
    fn alltoall(&self, data: Object, out: Object) -> PyResult<()> {
        self.across(data, out, |from, to| Call::alltoall(from, to)).map(drop)
    }

    /// A gather into a list of arrays, one of any size for each rank.
    #[pyo3(signature = (data, out = None, root = 0))]
    fn gatherv(&self, data: Object, out: Option<Object>, root: usize) -> PyResult<()> {
        let outputs = self.roots(out, root)?.map(|out| Arrays::new(out, &[])).transpose()?;
        let input = Array::input(data, outputs.as_ref().map_or(&[], |outputs| &outputs.each))?;
        self.run(data.py(), Call::gatherv(input.view()?, outputs.as_ref().map(Arrays::view_mut).transpose()?, root))
            .map(drop)
    }

    /// A scatter from a list of arrays.
    #[pyo3(signature = (data, out, root = 0))]
    fn scatterv(&self, data: Option<Object>, out: Object, root: usize) -> PyResult<()> {
        let output = Array::new(out)?;
        let inputs = self.roots(data, root)?.map(|data| Arrays::new(data, from_ref(&output))).transpose()?;
        self.run(out.py(), Call::scatterv(inputs.as_ref().map(Arrays::view).transpose()?, output.view_mut()?, root))
            .map(drop)
    }

    /// An allgather into a list of arrays.
    fn allgatherv(&self, data: Object, out: Object) -> PyResult<()> {
        let outputs = Arrays::new(out, &[])?;
        self.run(data.py(), Call::allgatherv(Array::input(data, &outputs.each)?.view()?, outputs.view_mut()?)).map(drop)
    }

    /// An alltoall between two lists of arrays.
    fn alltoallv(&self, data: Object, out: Object) -> PyResult<()> {
        let outputs = Arrays::new(out, &[])?;
        self.run(data.py(), Call::alltoallv(Arrays::new(data, &outputs.each)?.view()?, outputs.view_mut()?)).map(drop)
    }

    /// Sends a message.
    #[pyo3(signature = (data, dest, tag = 0))]
    fn send(&self, data: Object, dest: usize, tag: u32) -> PyResult<()> {
        self.run(data.py(), Call::send(Array::new(data)?.view()?, dest, tag)).map(drop)
    }

    /// Receives a message, and returns its source, tag and bytes. `None` takes any source or tag.
    #[pyo3(signature = (out, source = None, tag = None))]
    fn recv(&self, out: Object, source: Option<usize>, tag: Option<u32>) -> PyResult<(usize, u32, usize)> {
        self.run(out.py(), Call::recv(Array::new(out)?.view_mut()?, source, tag)).map(received)
    }

    /// A send and a receive at once.
    #[pyo3(signature = (data, dest, out, source = None, tag = 0))]
    fn sendrecv(
        &self,
        data: Object,
        dest: usize,
        out: Object,
        source: Option<usize>,
        tag: u32,
    ) -> PyResult<(usize, u32, usize)> {
        self.across(data, out, |from, to| Call::sendrecv(from, dest, to, source, tag)).map(received)
    }

    fn __repr__(&self) -> String {
        format!("<zcoll.Comm, rank {} of {}>", self.rank, self.size)
    }
}
