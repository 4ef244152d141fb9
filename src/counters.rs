//! Counts of what the transports did.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What this rank has done since it joined the job, over all its communicators.
        ///
        /// Subtract one reading from a later one to see what a call did.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl std::ops::Sub for Counters {
            type Output = Self;

            fn sub(self, earlier: Self) -> Self {
                Self { $($name: self.$name.saturating_sub(earlier.$name),)* }
            }
        }

        /// One writer's share of the counters.
        #[derive(Default)]
        pub(crate) struct Tally {
            $(pub $name: Count,)*
        }

        impl Tally {
            fn add_to(&self, total: &mut Counters) {
                $(total.$name += self.$name.0.load(Relaxed);)*
            }
        }
    };
}

counters! {
    /// Payload bytes that the device, a socket or another rank took straight from the user's memory.
    zero_copy_bytes,
    /// Payload bytes that the device or a socket put straight into the user's memory.
    zero_copy_received_bytes,
    /// Payload bytes copied into or out of a staging area, when sending and when receiving.
    staged_bytes,
    /// Work requests posted to verbs send queues.
    work_requests,
    /// Scatter-gather entries in those work requests.
    entries,
    /// Registrations of user memory with the device.
    registrations,
    /// Collectives that went through an offload provider. Every rank of the communicator counts them.
    offloaded_calls,
    /// Collectives that the provider refused, and that ran on zcoll's algorithms. Every rank counts these too.
    refused_calls,
    /// Payload bytes sent by multicast.
    multicast_bytes,
    /// Payload bytes sent again over a reliable connection, because multicast had lost them.
    repair_bytes,
    /// Puts, gets, accumulates and swaps of which this rank was the origin.
    window_ops,
    /// Connections to other ranks that have been made again.
    reconnections,
    /// Paths to other nodes that have been lost.
    paths_lost,
    /// Paths to other nodes that have become far slower than the rest.
    paths_slow,
    /// Paths that were lost or slow, and have come back.
    paths_back,
}

/// A counter with one writer at a time, which spares the hot path a locked instruction.
#[derive(Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    #[inline]
    pub fn add(&self, amount: usize) {
        self.0.store(self.0.load(Relaxed) + amount as u64, Relaxed);
    }
}

/// All the tallies of a rank.
#[derive(Default)]
pub(crate) struct Ledger(Mutex<(Counters, Vec<Arc<Tally>>)>);

impl Ledger {
    /// Opens a tally for a new writer, and now and then folds away those whose writers are gone.
    pub fn open(&self) -> Arc<Tally> {
        let (retired, live) = &mut *self.0.lock();
        if live.len() == live.capacity() {
            live.retain_mut(|tally| Arc::get_mut(tally).map(|closed| closed.add_to(retired)).is_none());
            live.reserve(live.len());
        }
        let tally = Arc::<Tally>::default();
        live.push(tally.clone());
        tally
    }

    pub fn total(&self) -> Counters {
        let (retired, live) = &*self.0.lock();
        let mut total = *retired;
        live.iter().for_each(|tally| tally.add_to(&mut total));
        total
    }
}
