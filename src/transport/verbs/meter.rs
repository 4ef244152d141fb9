//! How much memory a link locks on mlx5 under the usual limit, found by letting its budget spend against a count.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::budget::*;
use super::link::SEND_COMPLETIONS;
use crate::error::{Context, Result};
use crate::memory::{Access, Cache, Registrar, Registration};

const USUAL_LIMIT: usize = 8 << 20;
/// What an entry of the completion queue and of the shared receive queue pins. Both depths are rounded up to a power of two.
const COMPLETION: usize = 64;
const RECEIVE: usize = 32;

struct Meter(AtomicUsize);

struct Locked(Arc<Meter>, usize);

impl Meter {
    fn lock(&self, bytes: usize) -> io::Result<()> {
        let fitting = |locked| Some(locked + bytes).filter(|&locked| locked <= USUAL_LIMIT);
        self.0.fetch_update(Relaxed, Relaxed, fitting).map(drop).map_err(|_| io::ErrorKind::OutOfMemory.into())
    }
}

impl Registrar for Meter {
    fn register(self: Arc<Self>, addresses: Range<usize>, _: Access) -> Result<Arc<dyn Registration>> {
        self.lock(addresses.len()).cannot("lock memory")?;
        Ok(Arc::new(Locked(self, addresses.len())))
    }
}

impl Registration for Locked {
    fn local_key(&self) -> u32 {
        0
    }

    fn remote_key(&self) -> u32 {
        0
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Relaxed);
    }
}

/// For a rank that could reach so many `peers`, and has made so many queue `pairs`. Those that do not fit count too.
pub(crate) fn locked_for(peers: usize, pairs: usize) -> usize {
    let mut budget = Budget::new(Some(USUAL_LIMIT), 1);
    let fragment = budget.fragment(peers, 1);
    let receives = budget.receives(peers, 1, fragment);
    let pools = receives * receive_slot(fragment) + OFFERED_BLOCKS * OFFERED_BLOCK + OUTGOING_BLOCKS * OUTGOING_BLOCK;
    let completions = receives + SEND_COMPLETIONS + budget.stragglers(peers);
    let queues = COMPLETION * (completions + 1).next_power_of_two() + RECEIVE * (receives + 1).next_power_of_two();
    let meter = Arc::new(Meter(AtomicUsize::new(queues + pools)));
    budget.set_aside(peers, &(meter.clone() as Arc<dyn Registrar>));
    let cache = Cache::new(meter.clone(), 0);
    let unmade =
        (0..pairs).filter(|_| budget.make(&cache, |shape| meter.lock(shape.pins() + DOORBELL)).is_err()).count();
    meter.0.load(Relaxed) + unmade * (NARROW.pins() + DOORBELL)
}
