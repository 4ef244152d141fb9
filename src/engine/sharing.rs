//! Sharing memory among the ranks of a node: a communicator's segments, and each rank's heap.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::engine::health::descriptor_exchange::{giver, hand_down};
use crate::engine::health::waits::Waiting;
use crate::engine::rank::group::Group;
use crate::engine::waiting::stall::Wait;
use crate::error::Result;
use crate::memory::{Mapping, Segment, heap};
use crate::transport::control::{Notice, Subject};

impl Group {
    /// Collective among `neighbours`, the ranks of this node: the first makes a segment, and all map it.
    pub async fn share(&self, neighbours: &[usize], len: usize) -> Result<Segment> {
        let context = self.comm_state.context;
        let (segment, descriptor) = match giver(neighbours, self.rank).map(|rank| self.job_rank(rank)) {
            None => Segment::create(len)?,
            Some(giver) => {
                let look =
                    || self.engine.descriptor_exchange.take(context, giver).map_or(Wait::For(giver), Wait::Ready);
                let descriptor = self.until(Waiting::Collective, look).await??;
                (Segment::open(&descriptor)?, descriptor)
            }
        };
        hand_down(&self.engine.control, (context, &descriptor), (neighbours, self.rank), |rank| self.job_rank(rank))?;
        Ok(segment)
    }

    /// Gives this process's heap to a rank of the job, once.
    pub fn lend_heap(&self, job_rank: usize) -> Result<()> {
        let (engine, state) = (&self.engine, &mut *self.engine.descriptor_exchange.0.lock());
        if !state.lent_to.contains(&job_rank) {
            engine.control.pass(job_rank, Notice::new(Subject::Heap, 0, ()), heap::descriptor()?);
            state.lent_to.insert(job_rank);
        }
        Ok(())
    }

    /// The heap of a rank of the job, which that rank has lent or is about to.
    pub async fn heap_of(&self, job_rank: usize) -> Result<Arc<OwnedFd>> {
        let look = || {
            self.engine
                .descriptor_exchange
                .0
                .lock()
                .heaps
                .get(&job_rank)
                .cloned()
                .map_or(Wait::For(job_rank), Wait::Ready)
        };
        self.until(Waiting::Collective, look).await?
    }

    /// That heap, mapped at least as far as `len`.
    pub async fn mapped_heap_of(&self, job_rank: usize, len: usize) -> Result<Arc<Mapping>> {
        let descriptor = self.heap_of(job_rank).await?;
        let mapped = &mut self.engine.descriptor_exchange.0.lock().mapped;
        if mapped.get(&job_rank).is_none_or(|mapping| mapping.segment.len() < len) {
            mapped.insert(job_rank, Arc::new(Mapping::new(Segment::open(&descriptor)?)));
        }
        Ok(mapped[&job_rank].clone())
    }
}
