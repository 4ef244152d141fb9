//! The Python part of the package, and what is remembered of its answers.

use parking_lot::Mutex;
use pyo3::prelude::*;

/// A function or a class of a module, which is imported once.
macro_rules! python {
    ($py:expr, $module:literal, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        FOUND.import($py, $module, $name)?
    }};
}
pub(crate) use python;

const REMEMBERED: usize = 64;

type Answer<const N: usize, T> = ([Py<PyAny>; N], T);

/// The latest answers to a question about `N` objects. They go by identity, so asking again runs no Python code.
pub struct Answers<const N: usize, T>(Mutex<[Option<Answer<N, T>>; REMEMBERED]>);

impl<const N: usize, T: Clone> Answers<N, T> {
    pub const fn new() -> Self {
        Self(Mutex::new([const { None }; REMEMBERED]))
    }

    /// An answer keeps its objects alive, so that no others can take their addresses.
    #[inline]
    pub fn get(&self, objects: [&Bound<PyAny>; N], ask: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let mix =
            |hash: u64, it: &&Bound<PyAny>| (hash ^ it.as_ptr().addr() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let index = (objects.iter().fold(0, mix) >> (64 - REMEMBERED.ilog2())) as usize;
        if let Some((known, answer)) = &self.0.lock()[index]
            && known.iter().zip(objects).all(|(known, object)| object.is(known))
        {
            return Ok(answer.clone());
        }
        let answer = ask()?;
        // Freeing an object can run any code, so the old answer is dropped after the lock.
        let _old = self.0.lock()[index].replace((objects.map(|it| it.clone().unbind()), answer.clone()));
        Ok(answer)
    }
}
