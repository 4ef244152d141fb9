//! The native base of `zcoll.Request`. A listener and any number of the program's threads may use one at once.

use std::mem::replace;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard, ReentrantMutex};
use pyo3::exceptions::{PyBaseException, PyTimeoutError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::{PyTraverseError, PyVisit, intern};
use smallvec::SmallVec;
use zcoll::Status;

use crate::bell::Rope;
use crate::call::{Arguments, Returned, received};
use crate::comm::Core;
use crate::errors::{SIGNAL_CHECKS, limit};
use crate::package::python;
use crate::part::{Part, Request};

/// How long a listener moves one task on before it looks at the others.
const TURN: Duration = Duration::from_micros(500);

/// What the thread that starts the call or moves it on has to itself.
#[derive(Default)]
struct Work {
    parts: SmallVec<[Part; 1]>,
    /// The parts that have been started, and not yet seen to end.
    running: Range<usize>,
    /// The first error of this run.
    error: Option<PyErr>,
    returned: Returned<Py<PyAny>>,
}

/// What any thread may read meanwhile. No Python code runs while it is locked.
struct State {
    /// While the call runs, this has what is to be called at its end.
    callbacks: Option<Vec<Py<PyAny>>>,
    /// What the last run that has ended gave.
    outcome: Result<Py<PyAny>, Py<PyBaseException>>,
}

#[pyclass(frozen, subclass, weakref, module = "zcoll._zcoll")]
pub struct Task {
    core: Py<Core>,
    /// A `Call` of the Python side, with steps of its own before and after the parts.
    call: Option<Py<PyAny>>,
    work: Mutex<Work>,
    state: Mutex<State>,
    /// This is held while the listeners are told to follow a run or to stop, so that they are told in the right order.
    following: ReentrantMutex<()>,
}

/// The number by which the listeners know a task.
fn number(task: &Bound<Task>) -> u64 {
    task.as_ptr().addr() as u64
}

impl Task {
    /// Makes a `zcoll.Request` for one call of the library, and either starts or prepares it.
    pub fn of<'py>(
        core: &Bound<'py, Core>,
        arguments: Arguments,
        returned: Returned<&Bound<PyAny>>,
        starts: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, part) = (core.py(), Part::new(arguments)?);
        let request = python!(py, "zcoll._request", "Request").call1((core,))?;
        let task = request.cast::<Self>()?.get();
        let mut work = task.work.lock();
        work.parts.push(part);
        work.returned = returned.map(|&array| array.clone().unbind());
        if starts { task.begin(py, &mut work) } else { task.prepare(py, &mut work) }?;
        drop(work);
        Ok(request)
    }

    fn prepare(&self, py: Python, work: &mut Work) -> PyResult<()> {
        self.core.get().with(py, |comm| work.parts.iter_mut().try_for_each(|part| part.prepare(comm)))
    }

    fn begin(&self, py: Python, work: &mut Work) -> PyResult<()> {
        if let Some(call) = &self.call {
            call.call_method0(py, intern!(py, "begin"))?;
        }
        work.running = 0..0;
        let started = work.parts.iter_mut().try_for_each(|part| {
            part.start(py, self.core.get())?;
            work.running.end += 1;
            Ok(())
        });
        if !work.running.is_empty() {
            self.state.lock().callbacks = Some(Vec::new());
        }
        started
    }

    /// The work, unless another thread has had it for all of `patience`.
    fn work(&self, py: Python, patience: Duration) -> Option<MutexGuard<'_, Work>> {
        self.work.try_lock().or_else(|| {
            py.detach(|| drop(self.work.try_lock_for(patience)));
            self.work.try_lock()
        })
    }

    /// Moves the parts on by `step`. Returns whether the call has finished, or `None` if another thread has the work.
    fn advance(
        task: &Bound<Self>,
        patience: Duration,
        mut step: impl FnMut(&mut Request) -> Option<zcoll::Result<Status>> + Send,
    ) -> PyResult<Option<bool>> {
        let (py, this) = (task.py(), task.get());
        let work = this.is_running().then(|| this.work(py, patience)).flatten();
        let Some(mut work) = work.filter(|work| !work.running.is_empty()) else {
            return Ok((!this.is_running()).then_some(true));
        };
        let mut last = Status::default();
        for index in work.running.clone() {
            match work.parts[index].advance(py, &mut step)? {
                None => return Ok(Some(false)),
                Some(Ok(status)) => last = status,
                Some(Err(error)) => drop(work.error.get_or_insert(error)),
            }
            work.running.start += 1;
        }
        let result = match (work.error.take(), &this.call) {
            (Some(error), _) => Err(error),
            (None, Some(call)) => call.bind(py).call_method1(intern!(py, "finish"), (received(last),)),
            (None, None) => work.returned.map(|array| array.bind(py)).object(py, received(last)),
        };
        let ended = State { callbacks: None, outcome: result.map(Bound::unbind).map_err(|error| error.into_value(py)) };
        let following = this.following.lock_py_attached(py);
        let earlier = replace(&mut *this.state.lock(), ended);
        drop(work);
        if let Some(callbacks) = earlier.callbacks.filter(|callbacks| !callbacks.is_empty()) {
            python!(py, "zcoll._listeners", "listeners").call_method1("remove", (number(task),))?;
            drop(following);
            callbacks.iter().try_for_each(|callback| callback.call0(py).map(drop))?;
        }
        Ok(Some(true))
    }
}

#[pymethods]
impl Task {
    /// Checks all the parts of a call before any is started.
    #[new]
    #[pyo3(signature = (core, call=None))]
    fn new(py: Python, core: Py<Core>, call: Option<Py<PyAny>>) -> PyResult<Self> {
        let state = Mutex::new(State { callbacks: None, outcome: Ok(py.None()) });
        let task = Self { core, call, work: Mutex::default(), state, following: ReentrantMutex::new(()) };
        if let Some(call) = &task.call {
            let mut work = task.work.lock();
            for arguments in call.bind(py).getattr(intern!(py, "parts"))?.try_iter()? {
                work.parts.push(Part::new(arguments?.extract()?)?);
            }
            task.prepare(py, &mut work)?;
        }
        Ok(task)
    }

    /// Runs the call again, on what its arrays hold now. It returns the request.
    fn start(task: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        let (py, this) = (task.py(), task.get());
        let work = (!this.is_running()).then(|| this.work(py, SIGNAL_CHECKS)).flatten();
        let Some(mut work) = work.filter(|work| work.running.is_empty()) else {
            return Err(PyValueError::new_err("the request is running; wait for it before starting it again"));
        };
        this.begin(py, &mut work)?;
        drop(work);
        Ok(task)
    }

    /// Returns the call's result. After `timeout` seconds it raises TimeoutError, and the call goes on.
    #[pyo3(signature = (timeout=None))]
    fn wait(task: &Bound<Self>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let py = task.py();
        // A caller that counts down to a deadline of its own may have passed it.
        let deadline = limit(timeout.map(|seconds| seconds.clamp(0.0, f64::MAX)))?.map(|limit| Instant::now() + limit);
        let left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        loop {
            let patience = left().map_or(SIGNAL_CHECKS, |left| left.min(SIGNAL_CHECKS));
            let is_over = Self::advance(task, patience, |request| match left() {
                Some(left) => request.wait_timeout(left).transpose(),
                None => Some(request.wait()),
            })?;
            if is_over == Some(true) {
                return task.get()._outcome(py);
            }
            if let Some(seconds) = timeout.filter(|_| left() == Some(Duration::ZERO)) {
                return Err(PyTimeoutError::new_err(format!(
                    "the call has not finished after {seconds} s; it goes on, and can be waited for again"
                )));
            }
            py.check_signals()?;
        }
    }

    /// Returns or raises what the last run that has ended gave, even if another has been started.
    fn _outcome(&self, py: Python) -> PyResult<Py<PyAny>> {
        let outcome = self.state.lock().outcome.as_ref().map(|it| it.clone_ref(py)).map_err(|it| it.clone_ref(py));
        outcome.map_err(|error| PyErr::from_value(error.into_bound(py).into_any()))
    }

    /// Whether `wait` would return, or raise, at once.
    fn test(task: &Bound<Self>) -> PyResult<bool> {
        Ok(Self::advance(task, Duration::ZERO, |request| request.test().transpose())? == Some(true))
    }

    /// Whether it has been started, and no thread has yet seen it finish. Unlike `test`, it does none of the work.
    #[getter]
    fn is_running(&self) -> bool {
        self.state.lock().callbacks.is_some()
    }

    /// Calls it when the call has finished, on whichever thread sees that. It must not raise.
    fn when_done(task: &Bound<Self>, callback: &Bound<PyAny>) -> PyResult<()> {
        let following = task.get().following.lock_py_attached(task.py());
        let waiting = match &mut task.get().state.lock().callbacks {
            Some(callbacks) => {
                callbacks.push(callback.clone().unbind());
                callbacks.len()
            }
            None => 0,
        };
        match waiting {
            0 => {
                drop(following);
                callback.call0().map(drop)
            }
            1 => python!(task.py(), "zcoll._listeners", "listeners")
                .call_method1("add", (number(task), task.getattr("_watch")?))
                .map(drop),
            _ => Ok(()),
        }
    }

    /// A listener's look. Unless the call has finished, the bell will ring when it is worth another.
    fn _watch(task: &Bound<Self>) -> PyResult<()> {
        let listeners = python!(task.py(), "zcoll._listeners", "listeners");
        let rope = Rope::new(listeners.getattr("bell")?.cast()?.get(), number(task));
        let waker = Waker::from(rope.clone());
        let step = |request: &mut Request| match Pin::new(&mut *request).poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => Some(outcome),
            // The call needs this thread to move it: progress is off, or its op is Python's.
            Poll::Pending if rope.has_rung() => request.wait_timeout(TURN).transpose(),
            Poll::Pending => None,
        };
        if Self::advance(task, SIGNAL_CHECKS, step)?.is_none() {
            waker.wake();
        }
        Ok(())
    }

    /// An error's traceback leads back to the frames that hold the request.
    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.call)?;
        match self.state.try_lock().as_deref() {
            Some(State { outcome: Err(error), .. }) => visit.call(error),
            _ => Ok(()),
        }
    }
}
