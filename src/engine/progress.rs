//! The progress thread, which serves other ranks while this one computes.
//!
//! It sleeps with no time limit. A rank that needs it says so on the control channel, which works
//! alike for a device, a socket and a ring.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::Health;
use crate::error::{Context, Result};
use crate::p2p::Endpoint;

/// How long it stays awake with nothing to do.
pub(crate) const AWAKE: Duration = Duration::from_millis(4);
/// Its pause between looks while it is awake, which leaves the CPU to the program.
const NAP: Duration = Duration::from_micros(20);

/// Dropping it ends the thread.
pub(super) struct ProgressThread {
    stop: Arc<AtomicBool>,
    handle: Option<JoinHandle<()>>,
}

/// Gives the transfers and services a turn if the endpoint could be had, and returns whether anything happened.
#[inline]
pub(super) fn turn(endpoint: Option<MutexGuard<Endpoint>>, health: &Health) -> bool {
    let outcome =
        endpoint.map_or(Ok(false), |mut endpoint| endpoint.progress(|peer, error| health.note_broken(peer, error)));
    outcome.inspect_err(|error| health.fail_all(error)).unwrap_or(false)
}

impl ProgressThread {
    pub fn start(endpoint: Arc<Mutex<Endpoint>>, health: &Arc<Health>) -> Result<Self> {
        let stop = Arc::<AtomicBool>::default();
        let (stopped, state) = (stop.clone(), health.clone());
        let serve = move || {
            // Signals are the program's business, on its own threads.
            let _ = nix::sys::signal::SigSet::all().thread_block();
            while !stopped.load(Relaxed) {
                std::thread::park();
                let mut busy = Instant::now();
                while busy.elapsed() < AWAKE && !stopped.load(Relaxed) {
                    // A user's closure runs only on a thread that has called zcoll.
                    if turn(endpoint.try_lock().filter(|endpoint| !endpoint.may_run_closure()), &state) {
                        busy = Instant::now()
                    } else {
                        std::thread::sleep(NAP)
                    }
                }
            }
        };
        let handle = std::thread::Builder::new()
            .name("zcoll-progress".into())
            .spawn(serve)
            .cannot("start the progress thread")?;
        let _ = health.progress_thread.set(handle.thread().clone());
        Ok(Self { stop, handle: Some(handle) })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        if let Some(handle) = self.handle.take() {
            handle.thread().unpark();
            let _ = handle.join();
        }
    }
}
