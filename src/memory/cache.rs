//! Registering plain slices once, however often they are used.
//!
//! A registration is kept only while the kernel would tell of its pages leaving. Where it would
//! not, a slice is registered for one call.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::kept::{Kept, KeptRegistration};
use super::{Access, Registrar, Registration, page_size};
use crate::datatype::Region;
use crate::error::Result;

/// Finding that memory cannot be watched costs more than registering it, so it is not asked again for this long.
const REFUSAL_HOLDS: Duration = Duration::from_secs(1);

/// A device's registrar, with the registrations that it keeps.
pub(crate) struct Cache {
    device: Arc<dyn Registrar>,
    /// The most bytes kept.
    limit: usize,
    /// Started by the first slice.
    kept: OnceLock<Option<Arc<Kept>>>,
    refused: Mutex<Vec<(Range<usize>, Instant)>>,
}

/// Keys, and where they came from.
pub(crate) struct Found {
    pub keys: Arc<dyn Registration>,
    pub is_new: bool,
    /// Whether asking again finds them.
    pub is_kept: bool,
}

impl Cache {
    pub fn new(device: Arc<dyn Registrar>, limit: usize) -> Self {
        Self { device, limit, kept: OnceLock::new(), refused: Mutex::default() }
    }

    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Keys for a region's whole layout, with at least this access. If they cannot be kept, and only a `share` of the
    /// layout will be used, they are for that.
    pub fn keys_for(self: &Arc<Self>, region: &Region, share: Option<&Region>, access: Access) -> Result<Found> {
        let (span, page) = (region.span(), page_size());
        let pages = span.start / page * page..span.end.next_multiple_of(page);
        let start = || {
            let kept = Kept::of_this_process();
            kept.inspect_err(|cause| tracing::info!("registering slices for each call: userfaultfd: {cause}")).ok()
        };
        let kept = (pages.len() <= self.limit).then(|| self.kept.get_or_init(start).as_deref()).flatten();
        if let Some(keys) = kept.and_then(|kept| kept.find(self.id(), region, &pages)) {
            return Ok(Found { keys, is_new: false, is_kept: true });
        }
        let Some(kept) = kept.filter(|kept| self.watch(kept, &pages)) else {
            let span = share.map_or(span, Region::own_span);
            return Ok(Found { keys: self.clone().register(span, access)?, is_new: true, is_kept: false });
        };
        // Pages that are pinned only for reading can be shared ones, which the next store would replace.
        let keys = self.clone().register(pages.clone(), Access::Write)?;
        kept.keep(KeptRegistration::new(self.id(), pages, region, keys.clone()), self.limit);
        Ok(Found { keys, is_new: true, is_kept: true })
    }

    fn watch(&self, kept: &Kept, pages: &Range<usize>) -> bool {
        let mut refused = self.refused.lock();
        refused.retain(|refusal| refusal.1.elapsed() < REFUSAL_HOLDS);
        !refused.iter().any(|refusal| refusal.0 == *pages)
            && kept
                .watch(pages)
                .inspect_err(|cause| {
                    tracing::debug!("registering a slice for one call: {cause}");
                    refused.push((pages.clone(), Instant::now()));
                })
                .is_ok()
    }

    /// Does something that locks memory. While that fails, it drops the oldest registration not in use, and tries again.
    /// This device's go first, since the limit that was met may be the device's and not the process's.
    pub fn making_room<T, E>(&self, mut lock: impl FnMut() -> Result<T, E>) -> Result<T, E> {
        let is_own = |entry: &KeptRegistration| entry.owner == self.id() && entry.is_idle();
        loop {
            let outcome = lock();
            if outcome.is_ok() || !(self.evict(is_own) || self.evict(KeptRegistration::is_idle)) {
                return outcome;
            }
        }
    }

    fn evict(&self, wanted: impl Fn(&KeptRegistration) -> bool) -> bool {
        self.kept.get().and_then(Option::as_ref).is_some_and(|kept| kept.evict(wanted))
    }
}

impl Registrar for Cache {
    fn register(self: Arc<Self>, addresses: Range<usize>, access: Access) -> Result<Arc<dyn Registration>> {
        self.making_room(|| self.device.clone().register(addresses.clone(), access))
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        while self.evict(|entry| entry.owner == self.id()) {}
    }
}
