//! Registering a call's memory with the links that can work on it where it lies.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::counters::Tally;
use crate::datatype::Region;
use crate::error::Result;
use crate::memory::{Access, Cache, Found, Registrar, Registration, heap};
use crate::p2p::{Keys, Mirrored};
use crate::sge::{Path, Policy};
use crate::transport::Routes;

pub(crate) struct Registry {
    pub routes: Arc<Routes>,
    /// The registrations of each link, if the links move memory. Spare links have none, and stage everything.
    caches: Vec<Option<Arc<Cache>>>,
    policy: Policy,
    /// No message of up to this length is registered.
    pub longest_copied: usize,
    /// Registrations are made on any thread.
    tally: Mutex<Arc<Tally>>,
}

impl Registry {
    pub(in crate::engine) fn new(
        routes: Arc<Routes>,
        caches: Vec<Option<Arc<Cache>>>,
        policy: Policy,
        tally: Arc<Tally>,
    ) -> Self {
        let longest_copied = if caches.is_empty() { usize::MAX } else { policy.longest_copied() };
        Self { routes, caches, policy, longest_copied, tally: Mutex::new(tally) }
    }

    /// The links with memory that lead to a rank of the job, or with no rank to any.
    pub fn links_to(&self, rank: Option<usize>) -> Range<usize> {
        let usual = self.caches.len() - self.routes.spares;
        let links = rank.map_or(0..usual, |rank| self.routes.usual_links_to(rank));
        links.start.min(usual)..links.end.min(usual)
    }

    /// Whether the CPU copies all of a region, so that it needs no keys.
    #[inline(always)]
    pub fn is_copied(&self, region: &Region) -> bool {
        (region.len() <= self.longest_copied) & !region.is_on_gpu()
    }

    /// The way that a region's bytes would take on such a link.
    pub fn path(&self, region: &Region) -> Path {
        self.policy.path(region.layout(), heap::offset_of(&region.span()).is_some())
    }

    /// The links' keys for a region's whole layout, if it is to go zero-copy, and whether asking again would find
    /// them all. A link on which registering fails stages it. Keys that are not kept cover only the `share`, if there is one.
    ///
    /// The keys of a region on a GPU are its mirror. They are for one transfer, which has to be started with them at once.
    pub fn register(
        &self,
        links: Range<usize>,
        region: &Region,
        share: Option<&Region>,
        access: Access,
    ) -> (Keys, bool) {
        if region.is_on_gpu() && region.len() > 0 {
            let register = |slot: &Region| self.register(links, slot, None, access).0;
            // SAFETY: every caller starts the region's transfer with its keys, and keeps no keys that are said to be kept.
            let mirrored = unsafe { Mirrored::new(region, access == Access::Read, register) };
            return (Keys::Mirrored(Arc::new(mirrored)), true);
        }
        let goes_zero_copy = |registered| self.policy.path(region.layout(), registered).is_zero_copy();
        let (links, mut are_kept) = (if goes_zero_copy(true) { links } else { 0..0 }, true);
        let register = |link: usize| {
            let cache = self.caches[link].as_ref()?;
            let outcome = self.of_buffer(link, &region.span(), Access::Write);
            let outcome = outcome.or_else(|| goes_zero_copy(false).then(|| cache.keys_for(region, share, access)));
            let found = outcome.and_then(|outcome| self.counted(outcome, "staging a buffer"));
            are_kept &= found.as_ref().is_some_and(|found| found.is_kept);
            found.map(|found| found.keys)
        };
        let keys = if links.is_empty() { Keys::None } else { Keys::for_links(links, register) };
        (keys, are_kept)
    }

    /// The keys by which other ranks' devices reach these addresses of a `Buffer`, on each link that can be a first path.
    pub fn expose(&self, addresses: &Range<usize>) -> [Option<Arc<dyn Registration>>; 2] {
        [0, 1 + self.routes.spares].map(|link| {
            let is_first = link == 0 || self.routes.rails.second.is_some();
            let outcome = is_first.then(|| self.of_buffer(link, addresses, Access::Window))??;
            self.counted(outcome, "serving a window by messages").map(|found| found.keys)
        })
    }

    fn of_buffer(&self, link: usize, addresses: &Range<usize>, access: Access) -> Option<Result<Found>> {
        let outcome = heap::registration(addresses, &(self.caches.get(link)?.clone()? as Arc<dyn Registrar>), access)?;
        Some(outcome.map(|(keys, is_new)| Found { keys, is_new, is_kept: true }))
    }

    fn counted(&self, outcome: Result<Found>, otherwise: &str) -> Option<Found> {
        let found = outcome.inspect_err(|error| tracing::info!("{otherwise}: {error}")).ok()?;
        self.tally.lock().registrations.add(usize::from(found.is_new));
        Some(found)
    }
}
