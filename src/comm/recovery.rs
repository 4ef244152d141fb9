//! Giving up on a communicator, and going on without the ranks that are lost.

use std::sync::Arc;

use super::Comm;
use crate::datatype::signature::ANY;
use crate::engine::{Group, Kind, Roll, Shrinking, Summary};
use crate::error::{Error, Result};

/// How far a communicator's shrinking has got.
#[derive(Default)]
pub(super) struct Recovery {
    /// The agreements that it has joined.
    count: u64,
    /// The one that it has yet to finish.
    unfinished: Option<Shrinking>,
    /// A communicator that was agreed on and has failed. Other ranks may have been given it, so the next shrink is of it.
    successor: Option<Box<Comm>>,
    /// The agreement that made it, if it has yet to be tried because its ranks are no majority.
    untried: Option<Agreed>,
    roll: Roll,
}

/// An agreement that has ended, and the communicator that it has made smaller.
struct Agreed {
    shrinking: Shrinking,
    old: Arc<Group>,
}

impl Comm {
    /// Fails the communicator on every rank, with a reason that their errors show. It is how a rank
    /// says that it cannot go on, as after an argument of a collective has been refused.
    ///
    /// It does not wait, and ends no process. A communicator that has failed keeps its first error.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// world.abort("the input file is missing");
    /// assert!(world.barrier().unwrap_err().to_string().contains("the input file is missing"));
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn abort(&self, reason: impl std::fmt::Display) {
        self.group.abort(format!("it was aborted: {reason}"));
    }

    /// Makes a communicator of the ranks that are left, in their order here, usually after this
    /// one has failed. Every rank that is alive and still has this communicator has to call it.
    ///
    /// All get the same ranks, also if more die meanwhile. One that dies just as the call ends
    /// fails the new communicator, which is then shrunk in turn. The result uses no offload.
    /// After an error, calling it again goes on from where it stopped, so the ranks never split.
    ///
    /// If the network splits, at most one side goes on: the one with more than half of the ranks that were not seen to
    /// end, or with half and the lowest. On any other this fails, and keeps failing.
    ///
    /// ```
    /// use zcoll::{Comm, Error, Op};
    ///
    /// let mut comm = Comm::world()?;
    /// let mut alive = 0;
    /// while let Err(Error::RankLost { .. }) = comm.allreduce_into(&1, &mut alive, Op::Sum) {
    ///     comm = comm.shrink()?;
    /// }
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn shrink(&mut self) -> Result<Self> {
        self.shrink_if(Roll::check_majority)
    }

    /// [`shrink`](Self::shrink), also where the ranks that are left are no majority. Every one of them has to call it.
    ///
    /// It is for a program that knows that the silent hosts are down, or that does no harm if it goes on twice. It may
    /// follow a `shrink` that has failed.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// let left = world.shrink().or_else(|_| world.shrink_anyway())?;
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn shrink_anyway(&mut self) -> Result<Self> {
        self.shrink_if(|_| Ok(()))
    }

    fn shrink_if(&mut self, may_go_on: fn(&Roll) -> Result<()>) -> Result<Self> {
        self.check_process()?;
        let mut has_stalled = false;
        loop {
            if self.recovery.untried.is_none() {
                let (mut successor, mut roll) =
                    (self.recovery.successor.take(), std::mem::take(&mut self.recovery.roll));
                let agreed = successor.as_deref_mut().unwrap_or(self).agree(&mut roll);
                (self.recovery.successor, self.recovery.roll) = (successor, roll);
                let (new, agreed) = agreed?;
                (self.recovery.successor, self.recovery.untried) = (Some(Box::new(new)), Some(agreed));
            }
            may_go_on(&self.recovery.roll)?;
            let Agreed { shrinking, old } = self.recovery.untried.take().expect("it was just put there");
            let new = self.recovery.successor.as_deref_mut().expect("an agreement makes one");
            match new.barrier() {
                Ok(()) => {
                    shrinking.forget(&old, &new.group);
                    self.recovery.roll = Roll::default();
                    return Ok(*self.recovery.successor.take().expect("it was just used"));
                }
                // If twice running no rank was left out, going round again would not help.
                Err(Error::RankLost { .. }) if new.size() < old.size() || !has_stalled => {
                    has_stalled = new.size() == old.size()
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Breaks this rank's connections as a fault would, and returns to how many ranks of other nodes they led. It is for
    /// the command alone.
    #[cfg(feature = "cli")]
    #[doc(hidden)]
    pub fn break_connections(&self) -> usize {
        self.group.engine.break_connections()
    }

    fn agree(&mut self, roll: &mut Roll) -> Result<(Self, Agreed)> {
        if self.recovery.unfinished.is_none() {
            // It counts as a collective, so that a rank which waits in another finds the mismatch.
            if let Ok(state) = self.take_state() {
                self.group.begin(&Summary::new(Kind::Shrink, None, None, 0, ANY, 0));
                self.state = Some(state);
            }
            self.recovery.count += 1;
        }
        let Recovery { count, unfinished, .. } = &mut self.recovery;
        let group = self.group.survivors(unfinished.get_or_insert_with(|| self.group.start_shrinking(*count)), roll)?;
        // This is the answer to any failure, which then needs no warning.
        let _ = self.group.check();
        let shrinking = unfinished.take().expect("it was just put there");
        Ok((Self::new(group, None), Agreed { shrinking, old: self.group.clone() }))
    }
}
