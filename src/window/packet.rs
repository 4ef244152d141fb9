//! What the ranks of a window send each other. Each packet starts with a [`Lead`].

use bytemuck::{Pod, Zeroable};

use super::access::Terms;

/// The next bytes of the encoded datatype for `slot`, of `terms.len` in all. None at all empties the slot.
pub(super) const DEFINE: u32 = 0;
/// `len` bytes of an access from `at` on, with its input. The target's datatype is in `slot`.
pub(super) const ACCESS: u32 = 1;
/// Asks for a `FLUSHED`.
pub(super) const FLUSH: u32 = 2;
/// The old contents from `at` on.
pub(super) const FETCHED: u32 = 3;
/// All that came before has been carried out.
pub(super) const FLUSHED: u32 = 4;
/// The target did not accept an access, for the reason that follows.
pub(super) const REFUSED: u32 = 5;
/// To the first rank: the sender has dropped the window.
pub(super) const DROPPED: u32 = 6;
/// From the first rank: all have.
pub(super) const RELEASE: u32 = 7;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Lead {
    pub kind: u32,
    pub slot: u32,
    pub at: usize,
    pub len: usize,
    pub terms: Terms,
}

pub(super) const LEAD: usize = size_of::<Lead>();

impl Lead {
    pub fn of(kind: u32) -> Self {
        Self { kind, ..Self::default() }
    }

    pub fn followed_by(&self, bytes: &[u8]) -> Vec<u8> {
        [bytemuck::bytes_of(self), bytes].concat()
    }
}
