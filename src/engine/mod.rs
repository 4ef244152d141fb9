//! What the communicators of a rank share: the links, progress, waiting and liveness.

mod agreement;
mod answers;
mod biased;
mod call;
mod descriptor_exchange;
mod group;
mod health;
mod health_handle;
mod losses;
mod party;
mod paths;
mod poller;
mod polling;
mod progress;
mod progress_waker;
mod registry;
mod services;
mod set;
mod stall;
mod startup;
mod survivors;
mod tagged;
mod task;
mod tickets;
mod trace;
mod verdict;
mod vigil;
mod wait;
mod waits;
mod warning;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

pub(crate) use self::biased::{Lock, Locked};
pub(crate) use self::call::{Kind, Note, Summary};
pub(crate) use self::group::{Group, Unfinished};
pub(crate) use self::health::CommState;
use self::health::Health;
pub(crate) use self::health_handle::HealthHandle;
pub use self::party::Party;
pub(crate) use self::polling::test;
pub(crate) use self::progress::AWAKE;
pub(crate) use self::services::{Outlet, Service};
pub use self::set::Search;
pub(crate) use self::set::place_in_list;
pub(crate) use self::stall::{Wait, Waiting};
pub use self::startup::Fabric;
pub(crate) use self::startup::{Devices, Model, Place};
pub(crate) use self::survivors::{Roll, Shrinking};
pub use self::tagged::{Letter, Probed, Wanted};
pub(crate) use self::task::{Signal, Start, Task};
pub(crate) use self::tickets::{Pending, Tickets};
pub use self::vigil::Sought;
pub use self::wait::Idle;
pub(crate) use self::wait::{give_way, look_at};
pub(crate) use self::waits::Watch;
use crate::counters::Ledger;
use crate::fork::Process;
use crate::memory::Scratches;
use crate::p2p::{Endpoint, WaitCount};
use crate::settings::Settings;
use crate::transport::control::{self, Control};
use crate::transport::shm::{SlotPool, Waker};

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
    pub health: Arc<Health>,
    /// Whether this host has more ranks than CPUs for them, so that spinning would only be in the way.
    pub crowded: bool,
    /// The slots of a post in a long message: 1, 2 or 4. The ranks of a host agree on it.
    pub post_width: usize,
    /// What this rank has for boards, unless it is alone on its node.
    pub slot_pool: Option<Arc<SlotPool>>,
    pub scratches: Scratches,
    descriptor_exchange: Arc<descriptor_exchange::DescriptorExchange>,
    /// An output this long is stored past the cache. Between nodes none is, since algorithms read it again.
    pub streamed_from: usize,
    /// For offload providers: the device's port on which this rank reaches every other, if it has one.
    pub port: Option<startup::Port>,
    pub registry: registry::Registry,
    tasks: Arc<task::Tasks>,
    pub endpoint: Arc<Lock<Endpoint>>,
    /// After the endpoint, so that the queue pairs are gone before a window lets go of its memory.
    pub services: Arc<services::Services>,
    process: Process,
    /// It keeps the programs that this rank starts from taking its place.
    _claim: Option<std::os::fd::OwnedFd>,
    pub idle: Mutex<Option<wait::Hook>>,
    pub trace: Option<Arc<trace::Trace>>,
    /// The run of empty tests and probes that the rank is in, or was in last.
    polling: Mutex<vigil::Vigil>,
    /// Under an MPI program, where its waits are counted.
    wait_count: OnceLock<&'static WaitCount>,
    threads: Mutex<Option<Threads>>,
}

/// What ends as the rank leaves the job, in this order.
struct Threads {
    _progress: progress::ProgressThread,
    _writer: Option<trace::Writer>,
    _published: Option<crate::status::directory::Published>,
    _control: Option<control::Thread>,
}

impl Engine {
    /// Has the progress thread look often at running collectives, since a provider wakes nobody.
    pub fn note_provider(&self) {
        self.health.progress_waker.has_provider.store(true, std::sync::atomic::Ordering::Relaxed);
    }

    /// Notes that a wait, a test or a probe has found nothing.
    #[inline]
    fn note_empty_look(&self) {
        self.wait_count.get().into_iter().for_each(|waits| waits.note_look());
    }

    /// Has the progress thread move an MPI program's transfers on whenever the program leaves them alone for a while.
    pub fn keep_watch(&self, waits: &'static WaitCount) {
        if self.wait_count.set(waits).is_ok() {
            self.endpoint.lock().follow(waits);
            self.health.progress_waker.keeps_watch.store(true, std::sync::atomic::Ordering::SeqCst);
            biased::nominate(&self.endpoint);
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
            let start = Instant::now();
            let mut tries = std::iter::repeat_with(|| self.endpoint.try_lock().ok_or_else(std::thread::yield_now));
            let locked = tries.find(|tried| tried.is_ok() || start.elapsed() > wait::PATIENCE).and_then(Result::ok);
            let left = locked.map_or(0, |mut links| links.undelivered(&gone));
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
