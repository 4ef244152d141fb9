//! The ranks that make a call of the program's MPI together.

use crate::status::answer::progressions;

/// Parties with the same members count their collective calls together. Any of those calls may synchronise, so a
/// program has to make them in one order anyway, and the ranks need no exchange to agree on the count.
#[doc(hidden)]
pub struct Party {
    pub(in crate::engine) id: u64,
    pub(in crate::engine) name: String,
    pub(in crate::engine) members: Vec<[u32; 3]>,
    pub(in crate::engine) size: u32,
}

impl Party {
    /// `ranks` are the job's, in any order.
    pub fn new(name: String, ranks: &[u32]) -> Self {
        let members = progressions(ranks);
        let id = siphasher::sip::SipHasher13::new().hash(bytemuck::cast_slice(&members));
        Self { id, name, members, size: ranks.len() as u32 }
    }
}
