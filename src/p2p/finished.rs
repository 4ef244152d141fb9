//! Hints that tell a wait for a long list which of its members have finished, so that it need not ask each.
//!
//! A member that has been looked at remembers its place in the list, and notes that place here when it finishes. The
//! log is shared by the whole process, and may overflow. That is harmless: a wait checks each hint, and now and then
//! looks at the whole list anyway.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

const KEPT: usize = 1024;

static PLACES: [AtomicU32; KEPT] = [const { AtomicU32::new(0) }; KEPT];
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// The place of a transfer or a task that is in no long list.
pub(crate) const NOWHERE: u32 = u32::MAX;

/// The place of one that is in no long list, but is being tested.
pub(crate) const TESTED: u32 = u32::MAX - 1;

/// How many hints there have been.
#[inline]
pub(crate) fn count() -> usize {
    COUNT.load(Relaxed)
}

#[inline]
pub(crate) fn note(place: u32) {
    if place != NOWHERE {
        PLACES[COUNT.fetch_add(1, Relaxed) % KEPT].store(place, Relaxed);
    }
}

/// The next hint for a reader that has `seen` so many.
pub(crate) fn next(seen: &mut usize) -> Option<usize> {
    let count = COUNT.load(Relaxed);
    *seen = count.saturating_sub(KEPT).max(*seen);
    (*seen < count).then(|| PLACES[std::mem::replace(seen, *seen + 1) % KEPT].load(Relaxed) as usize)
}
