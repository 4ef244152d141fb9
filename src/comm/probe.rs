//! Looking at a message before it is received.

use std::time::Duration;

use super::messages::no_rank;
use super::{Comm, Status};
use crate::datatype::Primitive;
use crate::datatype::signature::{ANY, only_primitive};
use crate::engine::{Sought, Wait, Waiting};
use crate::error::Result;
use crate::p2p::{Envelope, Receipt, Tag};

impl Comm {
    /// Waits for a message, and describes it without receiving it. `None` takes any source, or any tag.
    ///
    /// The next receive from that source with that tag gets this very message.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// world.send(&[1.5f64, 2.5], world.rank(), 7)?;
    /// let status = world.probe(None, None)?;
    /// assert_eq!((status.tag, status.count::<f64>()), (7, 2));
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn probe(&mut self, from: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Result<Status> {
        self.probe_primitive(from, tag).map(|found| found.0)
    }

    /// [`probe`](Self::probe), which also gives the message's primitive unless it is plain bytes or has several.
    pub fn probe_primitive(
        &mut self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<(Status, Option<Primitive>)> {
        let tag = tag.into();
        let wanted = self.wanted(from.into(), tag)?;
        let look = || match self.waiting(&wanted) {
            Some((found, source)) => Wait::Received(found, source),
            None => wanted.peer.map_or(Wait::ForAnyone, Wait::For),
        };
        self.group.engine.block_on(self.group.until(Waiting::Message("probe", tag), look))
    }

    /// [`probe`](Self::probe) that does not wait. It gives `None` if no such message has come yet.
    pub fn try_probe(&mut self, from: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Result<Option<Status>> {
        let tag = tag.into();
        let wanted = self.wanted(from.into(), tag)?;
        let look = || self.group.engine.drive(true, Some(Duration::ZERO), || self.waiting(&wanted));
        self.group.poll(
            || look().map(|(found, source)| (found.0, Some(source))),
            || Sought { call: "probe", tag, ranks: Vec::from_iter(wanted.peer), is_first_of_all: false },
        )
    }

    fn wanted(&self, from: Option<usize>, tag: Option<u32>) -> Result<Envelope> {
        self.check_process()?;
        let group = &*self.group;
        if let Some(rank) = from.filter(|&rank| rank >= group.size()) {
            return Err(no_rank(rank, group));
        }
        group.check()?;
        let (peer, tag) = (from.map(|rank| group.job_rank(rank)), tag.map_or(Tag::Any, |tag| Tag::Is(tag.into())));
        Ok(Envelope { peer, context: group.tagged_context(), tag, signature: ANY })
    }

    /// The first such message that has come, and its sender's rank in the job.
    fn waiting(&self, wanted: &Envelope) -> Option<((Status, Option<Primitive>), usize)> {
        let (receipt, fingerprint) = self.group.engine.endpoint.lock().probe(wanted)?;
        let status = Receipt { peer: self.group.rank_of(receipt.peer), ..receipt }.into();
        Some(((status, only_primitive(fingerprint)), receipt.peer))
    }
}
