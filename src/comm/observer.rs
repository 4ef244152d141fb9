//! Shows `zcoll status` and the trace what a rank does in the program's MPI, for the preloaded library.

use std::sync::Arc;

use super::Comm;
use crate::engine::{Group, Party, Sought, Waiting, Watch, test};

/// It speaks of the ranks of the job, whichever communicator it was made from.
#[doc(hidden)]
pub struct Observer(Arc<Group>);

impl Comm {
    #[doc(hidden)]
    pub fn observer(&self) -> Observer {
        Observer(self.group.clone())
    }
}

impl Observer {
    /// Makes a collective call of a party. Meanwhile this rank waits for the members that have not entered it.
    pub fn meet<T>(&self, call: &'static str, party: &Arc<Party>, work: impl FnOnce() -> T) -> T {
        let _watch = Watch::foreign(&self.0, Waiting::In(call), Some(party), None, true);
        work()
    }

    /// Makes a call that waits for a rank, or else for any of a party or of the job.
    pub fn wait<T>(
        &self,
        (call, tag): (&'static str, Option<u32>),
        party: Option<&Arc<Party>>,
        rank: Option<usize>,
        work: impl FnOnce() -> T,
    ) -> T {
        let _watch = Watch::foreign(&self.0, Waiting::Message(call, tag), party, rank, false);
        work()
    }

    /// Makes a test or a probe, which returns whether it has found anything. A timeout shows in zcoll's next call.
    #[inline]
    pub fn poll(&self, call: &'static str, look: impl FnOnce() -> bool) {
        let _ = self.0.poll(|| look().then_some(((), None)), || Sought { call, ..Sought::default() });
    }

    /// Tests requests that show their own waits, as collectives do. The whole of `look` counts as time in the test.
    #[inline]
    pub fn test<T>(look: impl FnOnce() -> Option<T>) -> Option<T> {
        test(look)
    }

    /// Leaves the waits so far out of every verdict, since they were part of starting up.
    pub fn note_start(&self) {
        self.0.engine.forget_waits();
    }
}
