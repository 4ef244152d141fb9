//! The communicator.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Weak};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use zcoll::{Comm, Job, Settings};

use crate::call::{Arguments, Described, Received, received};
use crate::errors::{self, drop_detached, exception, limit, wait};
use crate::numbers::{any_index, index};

/// The jobs that this process has joined through an allgather.
static JOBS: Mutex<Vec<Weak<Job>>> = Mutex::new(Vec::new());

/// Python need not free its objects when it ends, and what this rank has sent must still arrive.
pub fn leave_at_exit() {
    extern "C" fn leave() {
        // A forked child may have inherited the lock held.
        JOBS.try_lock().iter().flat_map(|jobs| jobs.iter()).filter_map(Weak::upgrade).for_each(|job| job.leave());
    }
    // SAFETY: the function uses nothing of Python's, and an extension is never unloaded.
    unsafe { pyo3::ffi::Py_AtExit(Some(leave)) };
}

/// The job is there to be left at exit.
type Open = (Comm, Arc<Job>);

/// What `zcoll.Comm` and the PyTorch backend make their calls on.
#[pyclass(frozen, module = "zcoll._zcoll")]
pub struct Core {
    #[pyo3(get)]
    pub rank: usize,
    #[pyo3(get)]
    pub size: usize,
    #[pyo3(get)]
    node: usize,
    #[pyo3(get)]
    local_rank: usize,
    #[pyo3(get)]
    local_size: usize,
    inner: Mutex<Option<Open>>,
}

impl Core {
    fn new(comm: Comm, job: Option<Arc<Job>>) -> Self {
        let job = job.unwrap_or_else(|| Arc::new(comm.job()));
        job.on_idle(errors::check_signals);
        let (rank, size, node, local_rank, local_size) =
            (comm.rank(), comm.size(), comm.node(), comm.local_rank(), comm.local_size());
        Self { rank, size, node, local_rank, local_size, inner: Mutex::new(Some((comm, job))) }
    }

    fn slot(&self) -> PyResult<MutexGuard<'_, Option<Open>>> {
        let taken =
            || PyValueError::new_err("another thread is in a call on this communicator; give each thread a dup()");
        self.inner.try_lock().ok_or_else(taken)
    }

    fn lock(&self) -> PyResult<MappedMutexGuard<'_, Open>> {
        MutexGuard::try_map(self.slot()?, Option::as_mut)
            .map_err(|_| PyValueError::new_err("the communicator is closed"))
    }

    /// Every use gives up the GIL, since another thread may hold the library's locks while it waits to run a Python op.
    pub fn with<T: Send>(&self, py: Python, call: impl FnOnce(&mut Comm) -> zcoll::Result<T> + Send) -> PyResult<T> {
        let comm = &mut self.lock()?.0;
        wait(py, || call(comm))
    }

    fn child(
        &self,
        py: Python,
        make: impl FnOnce(&mut Comm) -> zcoll::Result<Option<Comm>> + Send,
    ) -> PyResult<Option<Self>> {
        let (comm, job) = &mut *self.lock()?;
        wait(py, || Ok(make(comm)?.map(|child| Self::new(child, Some(job.clone())))))
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        drop_detached(self.inner.get_mut().take());
    }
}

#[pymethods]
impl Core {
    #[staticmethod]
    fn world(py: Python) -> PyResult<Self> {
        // Start-up has no idle hook, so it runs on another thread while this one looks for signals.
        let (sender, receiver) = channel();
        let (_thread, receiver) =
            (std::thread::spawn(move || sender.send(Comm::world()).is_ok()), Mutex::new(receiver));
        loop {
            match py.detach(|| receiver.lock().recv_timeout(errors::SIGNAL_CHECKS)) {
                Err(RecvTimeoutError::Timeout) => py.check_signals()?,
                outcome => return wait(py, || Ok(Self::new(outcome.expect("start-up does not panic")?, None))),
            }
        }
    }

    /// `allgather` returns every rank's bytes, joined. Ranks that all give a communicator of one job share its connections.
    #[staticmethod]
    fn from_allgather(
        py: Python,
        rank: usize,
        size: usize,
        allgather: Py<PyAny>,
        beside: Option<&Self>,
    ) -> PyResult<Self> {
        let settings = Settings::from_env().map_err(exception)?;
        let job = beside.and_then(|other| Some(other.lock().ok()?.1.clone()));
        let allgather =
            |mine: &[u8]| Python::attach(|py| allgather.call1(py, (PyBytes::new(py, mine),))?.extract::<Vec<u8>>(py));
        wait(py, || {
            let comm = Comm::from_allgather_in(job.as_deref(), rank, size, settings, allgather)?;
            let (job, mut jobs) = (Arc::new(comm.job()), JOBS.lock());
            jobs.retain(|job| job.strong_count() > 0);
            jobs.push(Arc::downgrade(&job));
            Ok(Self::new(comm, Some(job)))
        })
    }

    fn dup(&self, py: Python) -> PyResult<Option<Self>> {
        self.child(py, |comm| comm.dup().map(Some))
    }

    fn split(&self, py: Python, colour: Option<i64>, key: i64) -> PyResult<Option<Self>> {
        self.child(py, |comm| comm.split_some(colour.map(|colour| colour as u64), key))
    }

    fn shrink(&self, py: Python) -> PyResult<Option<Self>> {
        self.child(py, |comm| comm.shrink().map(Some))
    }

    fn shrink_anyway(&self, py: Python) -> PyResult<Option<Self>> {
        self.child(py, |comm| comm.shrink_anyway().map(Some))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        drop(self.lock()?);
        let inner = self.slot()?.take();
        wait(py, || inner.map_or(Ok(()), |(comm, _)| comm.close()))
    }

    fn abort(&self, py: Python, reason: &str) -> PyResult<()> {
        self.with(py, |comm| {
            comm.abort(reason);
            Ok(())
        })
    }

    fn set_name(&self, py: Python, name: &str) -> PyResult<()> {
        self.with(py, |comm| {
            comm.set_name(name);
            Ok(())
        })
    }

    fn set_timeout(&self, py: Python, seconds: Option<f64>) -> PyResult<()> {
        let limit = limit(seconds)?;
        self.with(py, |comm| {
            comm.set_timeout(limit);
            Ok(())
        })
    }

    /// It also gives the message's primitive, if there is just one.
    fn probe(&self, py: Python, source: Option<usize>, tag: Option<u32>) -> PyResult<(Received, Option<String>)> {
        let (status, primitive) = self.with(py, |comm| comm.probe_primitive(source, tag))?;
        Ok((received(status), primitive.map(|primitive| primitive.to_string())))
    }

    fn try_probe(&self, py: Python, source: Option<usize>, tag: Option<u32>) -> PyResult<Option<Received>> {
        Ok(self.with(py, |comm| comm.try_probe(source, tag))?.map(received))
    }

    /// Checks a rank. The role names it in the error.
    pub fn rank_in(&self, #[pyo3(from_py_with = index)] rank: i64, role: &str) -> PyResult<usize> {
        usize::try_from(rank).ok().filter(|&rank| rank < self.size).ok_or_else(|| {
            PyValueError::new_err(format!("the {role} is {rank}, and the ranks are 0 to {}", self.size - 1))
        })
    }

    pub fn source_in(&self, #[pyo3(from_py_with = any_index)] source: Option<i64>) -> PyResult<Option<usize>> {
        source.map(|source| self.rank_in(source, "source")).transpose()
    }

    pub fn run(&self, py: Python, arguments: Arguments) -> PyResult<Received> {
        let described = Described::new(arguments)?;
        described.catch_up(py)?;
        let status = self.with(py, |comm| described.input.refresh().and_then(|()| comm.run(described.call()?)))?;
        described.output.deliver(py).map(|()| received(status))
    }
}
