//! The part of a communicator that the control thread sees.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::history::{History, Notes};
use super::verdict::Verdict;
use crate::error::Error;
use crate::transport::shm::Owner;

/// The part of a communicator that the control thread sees. It exists from before the call that
/// makes the communicator, so a context that is not known is one that has closed.
#[derive(Default)]
pub(crate) struct CommState {
    pub(in crate::engine) context: u64,
    /// The job's rank of each of the communicator's.
    pub(in crate::engine) members: OnceLock<Arc<[u32]>>,
    pub(in crate::engine) error: OnceLock<Error>,
    /// The error as the other ranks are told of it, if it has come from one of them or is the same on all.
    pub(in crate::engine) verdict: OnceLock<Box<Verdict>>,
    pub(in crate::engine) name: Mutex<String>,
    pub(in crate::engine) history: History,
    pub(in crate::engine) notes: Notes,
    /// The ranks that have closed it, and how many packets each had sent here by then.
    pub(in crate::engine) closed: Mutex<HashMap<usize, u64>>,
    /// How many services keep it open beside its group.
    pub(in crate::engine) other_holders: AtomicUsize,
    /// Whether the error has been given to a caller.
    pub(in crate::engine) is_reported: AtomicBool,
    /// Whether this rank has begun to shrink it. Its failure then explains no later one.
    pub(in crate::engine) is_shrunk: AtomicBool,
}

impl Owner for CommState {
    fn has_failed(&self) -> bool {
        self.error.get().is_some()
    }
}
