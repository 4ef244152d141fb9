//! Looking at a message before it is received.

use super::{Comm, Status};
use crate::datatype::Primitive;
use crate::datatype::signature::only_primitive;
use crate::engine::Wanted;
use crate::error::Result;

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
        let found = self.group.probe(self.wanted(from.into(), tag.into())?, false)?;
        Ok((found.letter.into(), only_primitive(found.signature)))
    }

    /// [`probe`](Self::probe) that does not wait. It gives `None` if no such message has come yet.
    pub fn try_probe(&mut self, from: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Result<Option<Status>> {
        let found = self.group.try_probe(self.wanted(from.into(), tag.into())?, false, || ())?;
        Ok(found.map(|found| found.letter.into()))
    }

    fn wanted(&self, from: Option<usize>, tag: Option<u32>) -> Result<Wanted> {
        self.check_process()?;
        self.group.check_rank(from).map(|()| Wanted::first(from, tag))
    }
}
