//! The shared memory that a node's ranks hand each other, as descriptors on the control channel.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Health;
use crate::descriptors;
use crate::error::Result;
use crate::memory::Mapping;
use crate::transport::control::{Control, Event, Notice, Subject, descriptor_lost};

/// A node's segments are handed down a tree of this many branches, which bounds a rank's connections.
const HEIRS: usize = 32;

#[derive(Default)]
pub(crate) struct DescriptorExchange(pub Mutex<Held>);

#[derive(Default)]
pub(crate) struct Held {
    /// By context and sender. After a shrink, one may be from a rank that had other members in mind, and has died.
    segments: HashMap<(u64, usize), Result<OwnedFd>>,
    pub(in crate::engine) heaps: HashMap<usize, Result<Arc<OwnedFd>>>,
    /// The latest mapping of each of those heaps.
    pub(in crate::engine) mapped: HashMap<usize, Arc<Mapping>>,
    /// The ranks that have been given this rank's heap.
    pub(in crate::engine) lent_to: HashSet<usize>,
}

/// Of a node's `ranks`, which are in order, the one from which `rank` gets segments.
pub(crate) fn giver(ranks: &[usize], rank: usize) -> Option<usize> {
    ranks.partition_point(|&other| other < rank).checked_sub(1).map(|before| ranks[before / HEIRS])
}

/// The inverse of [`giver`].
fn heirs(ranks: &[usize], rank: usize) -> &[usize] {
    ranks[1..].chunks(HEIRS).nth(ranks.partition_point(|&other| other < rank)).unwrap_or_default()
}

/// Passes a context's segment on to this rank's heirs. `job_rank` translates `ranks` and `rank`.
pub(crate) fn hand_down(
    control: &Control,
    (context, descriptor): (u64, &OwnedFd),
    (ranks, rank): (&[usize], usize),
    job_rank: impl Fn(usize) -> usize,
) -> Result<()> {
    let pass = |heir, copy| control.pass(job_rank(heir), Notice::new(Subject::Segment, context, ()), copy);
    heirs(ranks, rank).iter().try_for_each(|&heir| descriptors::duplicate(descriptor).map(|copy| pass(heir, copy)))
}

impl DescriptorExchange {
    /// Runs on the control thread, and gives back an event that is not one of these.
    pub fn hear(&self, event: Event, health: &Health) -> Option<Event> {
        let Event::Notice { from, notice, descriptor } = event else { return Some(event) };
        let state = &mut *self.0.lock();
        match notice.subject() {
            Some(Subject::Segment) if !health.is_open(notice.context) => {}
            Some(Subject::Segment) => {
                drop(state.segments.insert((notice.context, from), descriptor.ok_or_else(descriptor_lost)))
            }
            Some(Subject::Heap) => drop(state.heaps.insert(from, descriptor.map(Arc::new).ok_or_else(descriptor_lost))),
            _ => return Some(Event::Notice { from, notice, descriptor }),
        }
        None
    }

    /// The segment that a rank of the job has sent for a context, once it has come.
    pub fn take(&self, context: u64, from: usize) -> Option<Result<OwnedFd>> {
        self.0.lock().segments.remove(&(context, from))
    }

    /// Drops what has come for a context that has closed.
    pub fn forget(&self, context: u64) {
        self.0.lock().segments.retain(|key, _| key.0 != context);
    }
}
