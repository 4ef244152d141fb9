//! Giving up on a communicator, and going on without the ranks that are lost.

use super::Comm;
use crate::datatype::signature::ANY;
use crate::engine::{Kind, Shrinking, Summary};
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
        let rank = self.group.engine.rank;
        self.group.fail(Error::Failed(format!("on rank {rank} of the job, it was aborted: {reason}")));
    }

    /// Makes a communicator of the ranks that are left, in their order here, usually after this
    /// one has failed. Every rank that is alive and still has this communicator has to call it.
    ///
    /// All get the same ranks, also if more die meanwhile. One that dies just as the call ends
    /// fails the new communicator, which is then shrunk in turn. The result uses no offload.
    /// After an error, calling it again goes on from where it stopped, so the ranks never split.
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
        self.check_process()?;
        let mut has_stalled = false;
        loop {
            let mut successor = self.recovery.successor.take();
            let old = successor.as_deref_mut().unwrap_or(self);
            let (before, agreed) = (old.size(), old.agree());
            let (new, shrinking) = match agreed {
                Ok(agreed) => agreed,
                Err(error) => {
                    self.recovery.successor = successor;
                    return Err(error);
                }
            };
            let old = old.group.clone();
            let new = &mut **self.recovery.successor.insert(Box::new(new));
            match new.barrier() {
                Ok(()) => {
                    shrinking.forget(&old, &new.group);
                    return Ok(*self.recovery.successor.take().expect("it was just put there"));
                }
                // If twice running all ranks were alive, it is a link that is lost, and going round again would not help.
                Err(Error::RankLost { .. }) if new.size() < before || !has_stalled => {
                    has_stalled = new.size() == before
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn agree(&mut self) -> Result<(Self, Shrinking)> {
        if self.recovery.unfinished.is_none() {
            // It counts as a collective, so that a rank which waits in another finds the mismatch.
            if let Ok(state) = self.take_state() {
                self.group.begin(&Summary::new(Kind::Shrink, None, None, 0, ANY, 0));
                self.state = Some(state);
            }
            self.recovery.count += 1;
        }
        let Recovery { count, unfinished, .. } = &mut self.recovery;
        let group = self.group.survivors(unfinished.get_or_insert_with(|| self.group.start_shrinking(*count)))?;
        // This is the answer to any failure, which then needs no warning.
        let _ = self.group.check();
        Ok((Self::new(group, None), unfinished.take().expect("it was just put there")))
    }
}
