//! How a call in the background tells the listening threads that it is worth a look.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::Wake;

use parking_lot::Mutex;
use pyo3::prelude::*;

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

/// A waker that rings a bell with one number.
pub struct Rope {
    bell: Sender<u64>,
    number: u64,
    has_rung: AtomicBool,
}

impl Rope {
    pub fn new(bell: &Bell, number: u64) -> Arc<Self> {
        Arc::new(Self { bell: bell.0.clone(), number, has_rung: AtomicBool::new(false) })
    }

    pub fn has_rung(&self) -> bool {
        self.has_rung.load(Relaxed)
    }
}

impl Wake for Rope {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Relaxed);
        // With the bell gone, nobody listens.
        self.bell.send(self.number).ok();
    }
}
