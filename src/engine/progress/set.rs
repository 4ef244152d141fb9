//! Finding a finished member of a list of requests. In a long list that takes no look at most of the others.
//!
//! While a member is being looked at, its transfers and its task learn its place in the list. They give that place as a
//! [hint](crate::p2p::finished) when they finish.

use std::cell::Cell;

use crate::p2p::finished::{self, NOWHERE};
use crate::status::clock;

/// A list of up to this length is simply looked through.
const SHORT: usize = 16;
/// After a look at a whole long list, hints alone are followed for this many times as long.
const PAUSE: u64 = 3;

thread_local! {
    /// The place of the member that this thread is looking at.
    static PLACE: Cell<u32> = const { Cell::new(NOWHERE) };
    /// How many hints this thread has followed, and the place after the member that it found last.
    static CURSOR: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

#[inline]
pub(crate) fn place_in_list() -> u32 {
    PLACE.get()
}

/// One call's search through a list. `look` gives a value for a member that has finished.
#[doc(hidden)]
pub struct Search {
    len: usize,
    /// When the whole list is next looked at. That finds what has no hint, and lets each member notice a failure.
    next_sweep: u64,
}

impl Search {
    #[inline]
    pub fn new(len: usize) -> Self {
        Self { len, next_sweep: 0 }
    }

    /// Whether the list is long enough for hints to be used.
    #[inline]
    pub fn is_long(&self) -> bool {
        self.len > SHORT
    }

    /// Follows the hints alone, so `None` does not mean that no member has finished.
    #[inline]
    pub fn guess<T>(&self, mut look: impl FnMut(usize) -> Option<T>) -> Option<T> {
        if !self.is_long() {
            return None;
        }
        // Members often finish in order, and may do so before they have been looked at.
        let (mut seen, next) = CURSOR.get();
        let hints = std::iter::from_fn(|| finished::next(&mut seen));
        let found = self.first(std::iter::once(next).chain(hints), &mut look);
        CURSOR.set((seen, CURSOR.get().1));
        found
    }

    /// The first call finds any member that has finished. A later call may leave one for the next few.
    #[inline]
    pub fn find<T>(&mut self, mut look: impl FnMut(usize) -> Option<T>) -> Option<T> {
        if !self.is_long() {
            return (0..self.len).find_map(look);
        }
        self.guess(&mut look).or_else(|| {
            let start = Some(clock::now()).filter(|&now| now >= self.next_sweep)?;
            let (found, end) = (self.first(0..self.len, &mut look), clock::now());
            self.next_sweep = end + PAUSE * (end - start);
            found
        })
    }

    fn first<T>(&self, places: impl Iterator<Item = usize>, look: &mut impl FnMut(usize) -> Option<T>) -> Option<T> {
        let found = places.filter(|&place| place < self.len).find_map(|place| {
            PLACE.set(place as u32);
            look(place).inspect(|_| CURSOR.set((CURSOR.get().0, place + 1)))
        });
        PLACE.set(NOWHERE);
        found
    }
}
