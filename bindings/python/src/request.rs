//! A call that goes on in the background.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;
use zcoll::{Call, Status};

use crate::call::{Arguments, Described, Received, received};
use crate::comm::Core;
use crate::errors::{SIGNAL_CHECKS, drop_detached, exception, limit, wait};

/// How long a listener moves one task on before it looks at the others.
const TURN: Duration = Duration::from_micros(500);

type Request = zcoll::Request<Vec<u8>, 0>;

/// A queue of the numbers of tasks that are worth a look. The progress thread adds to it without the GIL.
#[pyclass(frozen, module = "zcoll._zcoll")]
pub struct Bell(Sender<u64>, Mutex<Receiver<u64>>);

#[pymethods]
impl Bell {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = channel();
        Self(sender, Mutex::new(receiver))
    }

    fn ring(&self, number: u64) {
        self.0.send(number).expect("the bell has the receiver");
    }

    fn wait(&self, py: Python) -> u64 {
        py.detach(|| self.1.lock().recv().expect("the bell has a sender"))
    }
}

struct Rope {
    bell: Sender<u64>,
    number: u64,
    has_rung: AtomicBool,
}

impl Wake for Rope {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Relaxed);
        // With the bell gone, nobody listens.
        self.bell.send(self.number).ok();
    }
}

enum Outcome {
    Running,
    Over(Option<zcoll::Result<Status>>),
}

/// The request comes first, so that it goes before the arrays that it points into.
struct Held {
    request: Mutex<Request>,
    described: Described,
    core: Py<Core>,
    outcome: Mutex<Outcome>,
}

#[pyclass(frozen, module = "zcoll._zcoll")]
pub struct Task(Option<Held>);

impl Task {
    fn held(&self) -> &Held {
        self.0.as_ref().expect("only dropping takes it")
    }

    /// Whether it has finished after `step`, or `None` if another thread has had the request for all of `patience`.
    fn look(
        &self,
        py: Python,
        patience: Duration,
        step: impl FnOnce(&mut Request) -> Option<zcoll::Result<Status>> + Send,
    ) -> PyResult<Option<bool>> {
        let Held { request, outcome, .. } = self.held();
        let is_over = || matches!(*outcome.lock(), Outcome::Over(_));
        wait(py, || {
            let Some(mut request) = request.try_lock_for(patience) else { return Ok(is_over().then_some(true)) };
            if !is_over()
                && let Some(ended) = step(&mut request)
            {
                *outcome.lock() = Outcome::Over(Some(ended));
            }
            Ok(Some(is_over()))
        })
    }
}

#[pymethods]
impl Task {
    #[new]
    fn new(py: Python, core: Py<Core>, arguments: Arguments) -> PyResult<Self> {
        let described = Described::new(arguments)?;
        let request = core.get().with(py, |comm| {
            // SAFETY: the call borrows the arrays' memory, which does not move, and `Held` keeps it for longer than the request.
            let call = unsafe { std::mem::transmute::<Call<'_>, Call<'static>>(described.call()?) };
            let mut request: Request = comm.prepare([], |[]| Ok(call));
            request.test().map(|_| request)
        })?;
        Ok(Self(Some(Held { request: Mutex::new(request), described, core, outcome: Mutex::new(Outcome::Over(None)) })))
    }

    fn start(&self, py: Python) -> PyResult<()> {
        let Held { request, described, core, outcome } = self.held();
        described.catch_up(py)?;
        core.get().with(py, |comm| {
            let mut request = request.lock();
            described.input.refresh().and_then(|()| request.start(comm))?;
            *outcome.lock() = Outcome::Running;
            Ok(())
        })
    }

    /// Returns whether it has finished. Several threads may wait at once.
    fn wait(&self, py: Python, seconds: Option<f64>) -> PyResult<bool> {
        let deadline = limit(seconds)?.map(|limit| Instant::now() + limit);
        let left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        loop {
            let patience = left().map_or(SIGNAL_CHECKS, |left| left.min(SIGNAL_CHECKS));
            let is_over = self.look(py, patience, |request| match left() {
                Some(left) => request.wait_timeout(left).transpose(),
                None => Some(request.wait()),
            })?;
            if is_over == Some(true) || left() == Some(Duration::ZERO) {
                return Ok(is_over == Some(true));
            }
            py.check_signals()?;
        }
    }

    /// Returns whether it has finished. If not, `bell` will ring with `number` when it is worth asking again.
    fn watch(&self, py: Python, bell: &Bell, number: u64) -> PyResult<bool> {
        let rope = Arc::new(Rope { bell: bell.0.clone(), number, has_rung: AtomicBool::new(false) });
        let waker = Waker::from(rope.clone());
        let is_over = self.look(py, SIGNAL_CHECKS, |request| {
            match Pin::new(&mut *request).poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(outcome) => Some(outcome),
                // It needs this thread to move it: progress is off, or its op is Python's.
                Poll::Pending if rope.has_rung.load(Relaxed) => request.wait_timeout(TURN).transpose(),
                Poll::Pending => None,
            }
        })?;
        if is_over.is_none() {
            waker.wake();
        }
        Ok(is_over == Some(true))
    }

    /// The outcome of a run that has finished, to the first who asks.
    fn take(&self, py: Python) -> PyResult<Option<Received>> {
        let outcome = match &mut *self.held().outcome.lock() {
            Outcome::Running => None,
            Outcome::Over(outcome) => outcome.take(),
        };
        let Some(status) = outcome.transpose().map_err(exception)? else { return Ok(None) };
        self.held().described.output.deliver(py).map(|()| Some(received(status)))
    }
}

/// Python keeps a running task until it has finished or the interpreter ends. To wait for it then could hang.
impl Drop for Task {
    fn drop(&mut self) {
        let Some(mut held) = self.0.take() else { return };
        if held.request.get_mut().buffers().is_err() {
            return std::mem::forget(held);
        }
        drop_detached(held.request);
    }
}
