//! What the communicators of a rank share: the links, progress, waiting and liveness.

mod agreement;
mod call;
mod group;
mod handouts;
mod health;
mod lookout;
mod progress;
mod stall;
mod startup;
mod summons;
mod survivors;
mod task;
mod transfers;
mod wait;
mod witness;

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use self::call::{Kind, Summary};
pub(crate) use self::group::{Group, Unfinished};
use self::health::Health;
pub(crate) use self::health::{Standing, fixed, unfixed};
pub(crate) use self::progress::AWAKE;
pub(crate) use self::stall::{Wait, Waiting};
pub use self::startup::Fabric;
pub(crate) use self::startup::{Devices, Place};
pub(crate) use self::survivors::Shrinking;
pub(crate) use self::task::{Signal, Start, Task};
pub(crate) use self::transfers::{Pending, Transfers};
pub use self::wait::Idle;
pub(crate) use self::wait::{give_way, look_at};
pub(crate) use self::witness::Witness;
use crate::counters::{Ledger, Tally};
use crate::datatype::Region;
use crate::error::Result;
use crate::fork::Process;
use crate::memory::{Access, Cache, Keys, Registrar, Registration, Scratches, heap};
use crate::p2p::Endpoint;
use crate::settings::Settings;
use crate::sge::Policy;
use crate::transport::control::{self, Control};
use crate::transport::shm::{Stock, Waker};
use crate::transport::verbs::{Choice, Rails};

pub(crate) struct Engine {
    pub rank: usize,
    pub settings: Settings,
    /// The node of each rank of the job.
    pub nodes: Arc<[u32]>,
    /// Where on its node each runs.
    pub places: Vec<Place>,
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
    pub stock: Option<Arc<Stock>>,
    pub scratches: Scratches,
    handouts: Arc<handouts::Handouts>,
    /// An output this long is stored past the cache. Between nodes none is, since algorithms read it again.
    pub streamed_from: usize,
    /// On verbs, the port on which this rank reaches every other.
    pub port: Option<Choice>,
    pub rails: Rails,
    /// The registrations of each link.
    caches: Vec<Arc<Cache>>,
    /// Registrations are made on any thread.
    tally: Mutex<Arc<Tally>>,
    tasks: Arc<task::Tasks>,
    pub endpoint: Arc<Mutex<Endpoint>>,
    process: Process,
    /// It keeps the programs that this rank starts from taking its place.
    _claim: Option<std::os::fd::OwnedFd>,
    pub idle: Mutex<Option<wait::Hook>>,
    threads: Mutex<Option<(progress::ProgressThread, Option<control::Thread>)>>,
}

impl Engine {
    /// The verbs link by which a rank of the job is reached. With no rank, the one that reaches any, if one does.
    #[inline]
    pub fn link_to(&self, rank: Option<usize>) -> Option<usize> {
        match rank {
            Some(rank) => {
                (self.port.is_some() && self.nodes[rank] != self.nodes[self.rank]).then(|| self.rails.link_to(rank))
            }
            None => (self.caches.len() == 1).then_some(0),
        }
    }

    /// The way that a region's bytes would take on verbs.
    pub fn path(&self, region: &Region) -> crate::sge::Path {
        Policy::new(&self.settings).path(region.layout(), heap::offset_of(&region.span()).is_some())
    }

    /// A link's keys for a region's whole layout, if it is to go zero-copy. It is staged if registering fails.
    pub fn register(&self, link: usize, region: &Region, access: Access) -> Option<Keys> {
        let cache = self.caches.get(link)?;
        let goes_zero_copy = |registered| Policy::new(&self.settings).path(region.layout(), registered).is_zero_copy();
        if !goes_zero_copy(true) {
            return None;
        }
        let outcome = self
            .keys_of_buffer(link, &region.span(), Access::Write)
            .or_else(|| goes_zero_copy(false).then(|| cache.keys_for(region, access)))?;
        self.counted(outcome, "staging a buffer")
    }

    /// Keys by which other ranks' devices reach these addresses of a `Buffer`, if it can be registered.
    pub fn expose(&self, link: usize, addresses: &Range<usize>) -> Option<Arc<dyn Registration>> {
        self.counted(self.keys_of_buffer(link, addresses, Access::Window)?, "serving a window by messages")
            .map(|found| found.keys)
    }

    fn keys_of_buffer(&self, link: usize, addresses: &Range<usize>, access: Access) -> Option<Result<Keys>> {
        let outcome = heap::registration(addresses, &(self.caches.get(link)?.clone() as Arc<dyn Registrar>), access)?;
        Some(outcome.map(|(keys, is_new)| Keys { keys, is_new, is_kept: true }))
    }

    fn counted(&self, outcome: Result<Keys>, otherwise: &str) -> Option<Keys> {
        let found = outcome.inspect_err(|error| tracing::info!("{otherwise}: {error}")).ok()?;
        self.tally.lock().registrations.add(usize::from(found.is_new));
        Some(found)
    }

    /// Has the progress thread look often at running collectives, since a provider wakes nobody.
    pub fn note_provider(&self) {
        self.health.summons.has_provider.store(true, std::sync::atomic::Ordering::Relaxed);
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
        // After a failure, a peer may never read what is left.
        let patience = self.health.has_seen_failure().then_some(wait::PATIENCE).or(self.settings.timeout);
        // The lock may be held by the very call that the process is exiting from.
        let endpoint = || self.endpoint.try_lock_for(wait::PATIENCE);
        endpoint().iter_mut().for_each(|links| links.leave());
        self.drive(false, patience, || endpoint().is_none_or(|mut links| links.is_delivered(&gone)).then_some(()));
        drop(threads);
        self.health.fail_here(&crate::Error::Failed("this process has left the job".into()));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close();
    }
}
