//! Errors as exceptions, and Ctrl-C.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use zcoll::Idle;

pyo3::create_exception!(zcoll, Error, PyException, "The communicator has failed, or could not be made.");
pyo3::create_exception!(zcoll, RankLost, Error, "A rank has died or left. `rank` is its rank in the job.");
pyo3::create_exception!(zcoll, Mismatch, Error, "Ranks made calls that do not go together.");
pyo3::create_exception!(zcoll, Timeout, Error, "A rank waited for longer than the time limit.");

/// Looking for signals takes the GIL, so it is done only this often.
pub const SIGNAL_CHECKS: Duration = Duration::from_millis(50);

thread_local! {
    static LAST_CHECK: Cell<Option<Instant>> = const { Cell::new(None) };
    /// What a signal's handler has raised during this thread's call.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

pub fn add(module: &Bound<PyModule>) -> PyResult<()> {
    let py = module.py();
    [py.get_type::<Error>(), py.get_type::<RankLost>(), py.get_type::<Mismatch>(), py.get_type::<Timeout>()]
        .into_iter()
        .try_for_each(|class| module.add(class.name()?, class))
}

/// An error that sends nothing, and leaves the communicator usable, is a `ValueError`.
pub fn exception(error: zcoll::Error) -> PyErr {
    use zcoll::Error as E;
    let text = error.to_string();
    match error {
        E::Overlap => PyValueError::new_err("the output has elements that share memory; give it a copy"),
        _ if error.is_refusal() => PyValueError::new_err(text),
        E::RankLost { rank, .. } => Python::attach(|py| {
            let lost = RankLost::new_err(text);
            lost.value(py).setattr("rank", rank).err().unwrap_or(lost)
        }),
        E::Mismatch(_) => Mismatch::new_err(text),
        E::Timeout(_) => Timeout::new_err(text),
        _ => Error::new_err(text),
    }
}

/// The idle hook.
pub fn check_signals() -> Idle {
    let now = Instant::now();
    let last = LAST_CHECK.get().unwrap_or(now);
    LAST_CHECK.set(Some(if now - last < SIGNAL_CHECKS { last } else { now }));
    if now - last >= SIGNAL_CHECKS
        && let Some(Err(raised)) = Python::try_attach(|py| py.check_signals())
    {
        RAISED.set(Some(raised));
        return Idle::Interrupt;
    }
    Idle::Sleep
}

/// Ends the call in which an op's function has raised. Unwinding fails the communicator, so no rank takes a wrong result.
pub fn unwind(raised: PyErr) {
    resume_unwind(Box::new(raised))
}

/// Runs a call without the GIL. What a signal's handler or an op's function raises meanwhile ends it.
pub fn wait<T: Send>(py: Python, call: impl FnOnce() -> zcoll::Result<T> + Send) -> PyResult<T> {
    LAST_CHECK.set(None);
    match py.detach(|| catch_unwind(AssertUnwindSafe(call))) {
        Ok(outcome) => RAISED.take().map_or_else(|| outcome.map_err(exception), Err),
        Err(payload) => Err(*payload.downcast::<PyErr>().unwrap_or_else(|other| resume_unwind(other))),
    }
}

/// Dropping takes the library's locks, and their holder may be waiting for the GIL.
pub fn drop_detached(value: impl Send) {
    Python::try_attach(|py| py.detach(|| drop(value)));
}

/// A time limit in seconds. One that is too long to tell from none is none.
pub fn limit(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds.is_nan() || seconds < 0.0 => {
            Err(PyValueError::new_err(format!("a timeout of {seconds} is no length of time; give seconds, or None")))
        }
        _ => Ok(seconds.filter(|&seconds| seconds < 1e9).map(Duration::from_secs_f64)),
    }
}
