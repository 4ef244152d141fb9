//! The state of one rank, which all its communicators share.

pub mod drive;
pub mod fabric;
pub mod group;
pub mod place;
pub mod registry;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use self::fabric::{Fabric, Model};
use self::place::Place;
use crate::counters::Ledger;
use crate::engine::calls::comm_state::CommState;
use crate::engine::calls::trace::{Trace, Writer};
use crate::engine::health::Health;
use crate::engine::health::descriptor_exchange::DescriptorExchange;
use crate::engine::health::timers::Vigil;
use crate::engine::progress::lock::EndpointLock;
use crate::engine::progress::services::Services;
use crate::engine::progress::tasks::Tasks;
use crate::engine::progress::thread::ProgressThread;
use crate::engine::progress::turns::PATIENCE;
use crate::fork::Process;
use crate::memory::Scratches;
use crate::p2p::WaitCount;
use crate::settings::Settings;
use crate::transport::control::{self, Control};
use crate::transport::shm::{SlotPool, Waker};
use crate::transport::verbs::Choice;

pub(crate) struct Engine {
    pub rank: usize,
    pub settings: Settings,
    /// The node of each rank of the job.
    pub nodes: Arc<[u32]>,
    /// Where on its node each runs.
    pub places: Vec<Place>,
    /// The rack of each node.
    pub racks: Vec<u32>,
    pub model: Model,
    pub fabric: Fabric,
    pub ledger: Ledger,
    pub control: Arc<Control>,
    pub waker: Arc<Waker>,
    pub(super) health: Arc<Health>,
    /// Whether this host has more ranks than CPUs for them, so that spinning would only be in the way.
    pub crowded: bool,
    /// How long a wait spins before it starts to yield: the least that any link asks for.
    pub spinning: std::time::Duration,
    /// The slots of a post in a long message: 1, 2 or 4. The ranks of a host agree on it.
    pub post_width: usize,
    /// What this rank has for boards, unless it is alone on its node.
    pub slot_pool: Option<Arc<SlotPool>>,
    pub scratches: Scratches,
    pub(super) descriptor_exchange: Arc<DescriptorExchange>,
    /// An output this long is stored past the cache. Between nodes none is, since algorithms read it again.
    pub streamed_from: usize,
    /// The ports that this rank uses, if it uses verbs. The first reaches every other rank, and the last is on its own rail.
    pub ports: Vec<Choice>,
    pub registry: registry::Registry,
    pub(super) tasks: Arc<Tasks>,
    pub endpoint: Arc<EndpointLock>,
    /// After the endpoint, so that the queue pairs are gone before a window lets go of its memory.
    pub services: Arc<Services>,
    pub(super) process: Process,
    /// It keeps the programs that this rank starts from taking its place.
    pub(super) _claim: Option<std::os::fd::OwnedFd>,
    pub idle: Mutex<Option<drive::Hook>>,
    pub trace: Option<Arc<Trace>>,
    /// The run of empty tests and probes that the rank is in, or was in last.
    pub(super) polling: Mutex<Vigil>,
    /// Under an MPI program, where its waits are counted.
    pub(super) wait_count: OnceLock<&'static WaitCount>,
    pub(super) threads: Mutex<Option<Threads>>,
}

/// What ends as the rank leaves the job, in this order.
pub(super) struct Threads {
    pub _progress: ProgressThread,
    pub _writer: Option<Writer>,
    pub _published: Option<crate::status::directory::Published>,
    pub _control: Option<control::Thread>,
}

impl Engine {
    /// Has the progress thread look often at running collectives, since a provider wakes nobody.
    pub fn note_provider(&self) {
        self.health.progress_waker.has_provider.store(true, std::sync::atomic::Ordering::Relaxed);
    }

    /// Wakes the progress thread of a rank of the job.
    pub fn wake(&self, rank: usize) {
        self.health.wake(rank);
    }

    /// Whether any rank has been lost, or any communicator has failed.
    pub fn has_seen_failure(&self) -> bool {
        self.health.has_seen_failure()
    }

    /// Closes a context that was reserved for a communicator which has not been made.
    pub fn close_context(&self, comm_state: &CommState) {
        self.health.close(comm_state);
    }

    /// Notes that a wait, a test or a probe has found nothing.
    #[inline]
    pub(super) fn note_empty_look(&self) {
        self.wait_count.get().into_iter().for_each(|waits| waits.note_look());
    }

    /// Has the progress thread move an MPI program's transfers on whenever the program leaves them alone for a while.
    pub fn keep_watch(&self, waits: &'static WaitCount) {
        if self.wait_count.set(waits).is_ok() {
            self.endpoint.lock().follow(waits);
            self.health.progress_waker.keeps_watch.store(true, std::sync::atomic::Ordering::SeqCst);
            self.health.wake_here();
        }
    }

    /// Whether this is a forked child's copy, which may only be leaked.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.process.has_forked()
    }

    /// Sees that what was sent has arrived, and says goodbye.
    pub fn close(&self) {
        let Some(threads) = (!self.is_inherited()).then(|| self.threads.lock().take()).flatten() else { return };
        let gone = |rank| self.health.is_gone(rank);
        // After a failure, a peer that is stopped may never read what is left. One that does has all the time that it takes.
        let after_failure = self.health.has_seen_failure().then_some(self.settings.reconnect_timeout);
        let patience = after_failure.into_iter().chain(self.settings.timeout).min();
        let (mut last, mut since) = (usize::MAX, Instant::now());
        self.services.leave();
        self.drive(false, None, || {
            // The lock may be held by the very call that the process is exiting from.
            let (start, serving) = (Instant::now(), self.services.delaying_exit());
            let mut tries = std::iter::repeat_with(|| self.endpoint.try_lock().ok_or_else(std::thread::yield_now));
            let locked = tries.find(|tried| tried.is_ok() || start.elapsed() > PATIENCE).and_then(Result::ok);
            let left = locked.map_or(0, |mut links| links.undelivered(&gone) + serving);
            if left != last {
                (last, since) = (left, Instant::now());
            }
            (left == 0 || patience.is_some_and(|patience| since.elapsed() > patience)).then_some(())
        });
        drop(threads);
        self.health.fail_here(&crate::Error::Failed("this process has left the job".into()));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close();
    }
}

impl Engine {
    /// How often the job has [lost paths](Health::note_trouble), as far as this rank has heard.
    #[inline]
    pub fn outages(&self) -> u64 {
        self.health.outages()
    }

    /// The count of [outages](Self::outages), unless this rank's own paths have had trouble within the time `quiet`.
    pub fn outages_if_calm(&self, quiet: std::time::Duration) -> Option<u64> {
        self.health.is_calm(quiet).then(|| self.outages())
    }

    /// Breaks this rank's connections as a fault would, and returns to how many ranks of other nodes they led.
    #[cfg(any(test, feature = "cli"))]
    pub fn break_connections(&self) -> usize {
        self.control.break_connections();
        self.endpoint.lock().break_connections()
    }
}

#[cfg(test)]
impl Engine {
    /// Looks to the other ranks as if this one had been killed, and makes its own calls end.
    pub fn crash(&self) {
        self.control.crash();
        drop(self.threads.lock().take());
        (0..self.control.size()).for_each(|rank| self.health.note_fate(rank, crate::transport::control::Fate::Died));
    }

    /// Fails every communicator here, as if the word were still on its way to the others.
    pub fn fail_quietly(&self) {
        self.health.fail_here(&crate::Error::Failed("a test".into()));
    }

    pub fn has_crashed(&self) -> bool {
        self.health.is_gone(self.rank)
    }
}
