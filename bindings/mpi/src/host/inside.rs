//! Whether a thread is within this library.

use std::cell::Cell;

use super::Host;

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Held while a thread is in this library. What the host calls meanwhile goes straight back to it.
pub struct Inside;

impl Inside {
    /// `None` if the call is none of our business.
    #[inline]
    pub fn enter() -> Option<(Self, &'static Host)> {
        let inside = (!IS_INSIDE.replace(true)).then(|| Self)?;
        Some((inside, Host::get()?))
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        IS_INSIDE.set(false);
    }
}
