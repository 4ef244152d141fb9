//! The origin's side of an access: on mapped memory, by RDMA, or in packets.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::access::{Access, GET, PUT, Terms};
use super::memory::{COUNTERS, Mapped};
use super::packet::*;
use super::server::{Awaited, Shared};
use super::types::Sent;
use crate::counters::Tally;
use crate::datatype::{Binding, Datatype, Detach, Region};
use crate::engine::{AWAKE, Group, Pending, Tickets, Wait, Waiting};
use crate::error::{Error, Result};
use crate::memory::Access as Rights;
use crate::p2p::{Payload, Remote};
use crate::sge::{Policy, Reach};
use crate::transport::shm::Refusal;

/// The most bytes worked on under a latch, so that other ranks get their turns.
const LATCHED: usize = 256 << 10;
/// The most packets whose old contents are on their way back, which bounds the target's queue.
const FETCHES: usize = 16;
/// The most bytes sent before a flush, which bounds what a target keeps while a neighbour holds its window.
const UNFLUSHED: usize = 2 << 20;
/// A packet holds a compare-and-swap whatever the eager limit.
const SHORTEST_PACKET: usize = 256;

const WAITING: Waiting = Waiting::In("window access");

/// How a rank's window is reached.
pub(super) enum Approach {
    Own,
    Neighbour(Mapped),
    /// The key is there if the device can reach the memory.
    Far {
        address: usize,
        key: Option<u32>,
        line: Mutex<Line>,
    },
}

/// The traffic to a far target. Operations hold it in turn, in the order in which they were started.
#[derive(Default)]
pub(super) struct Line {
    issued: u64,
    served: u64,
    types: Sent,
    /// The bytes of the packets that have gone, and are not known to have been carried out.
    unflushed: usize,
    /// Whether the device has written to it since. A write's completion does not show that the target sees its bytes.
    has_written: bool,
    last_woken: Option<Instant>,
}

pub(super) struct Origin {
    pub group: Arc<Group>,
    pub shared: Arc<Shared>,
    /// The length and route of each rank's window.
    pub targets: Vec<(usize, Approach)>,
    pub tally: Arc<Tally>,
}

/// A checked access and its buffers. One that it does not have is empty.
pub(super) struct Operation<'a> {
    pub rank: usize,
    pub terms: Terms,
    pub access: Access,
    pub datatype: &'a Datatype,
    pub input: Region<'a>,
    pub old: Region<'a>,
}

impl Origin {
    #[inline]
    pub fn mapped(&self, rank: usize) -> Option<&Mapped> {
        match &self.targets[rank].1 {
            Approach::Own => Some(&self.shared.own.mapped),
            Approach::Neighbour(mapped) => Some(mapped),
            Approach::Far { .. } => None,
        }
    }

    #[inline]
    pub fn check(&self, rank: usize, terms: &Terms, datatype: &Datatype) -> Result<Access> {
        match (self.mapped(rank), &self.targets[rank]) {
            (Some(mapped), _) => mapped.check(terms, datatype),
            (_, &(len, Approach::Far { address, .. })) => {
                terms.check(datatype, Binding::far(address, if terms.to_counters == 0 { len } else { COUNTERS }))
            }
            _ => unreachable!("a window that is not mapped is far"),
        }
    }

    /// Returns once the operation's buffers are done with. Only a datatype that cannot be encoded is an
    /// error that leaves the window usable.
    #[inline]
    pub async fn run(&self, operation: &Operation<'_>) -> Result<()> {
        self.group.check()?;
        match self.mapped(operation.rank) {
            _ if operation.terms.len == 0 => Ok(()),
            Some(mapped) => self.run_mapped(mapped, operation).await,
            None => Box::pin(async { self.turn(operation.rank).await?.run(operation).await }).await,
        }
    }

    async fn run_mapped(&self, mapped: &Mapped, operation: &Operation<'_>) -> Result<()> {
        let (group, step) = (&*self.group, LATCHED - LATCHED % operation.access.unit);
        for at in (0..operation.terms.len).step_by(step) {
            let take = || match mapped.latch().take(group.engine.rank) {
                Ok(held) => Wait::Ready(Some(held)),
                Err(Refusal::HeldBy(rank)) => Wait::For(rank),
                Err(Refusal::Closed) => Wait::Ready(None),
            };
            let Some(_held) = group.until(WAITING, take).await? else {
                let how = "has exited or failed, and its window is gone".into();
                let lost = Error::RankLost { rank: group.job_rank(operation.rank), how };
                return Err(Box::pin(group.fail_transfer(lost)).await);
            };
            let old = (operation.terms.fetches != 0).then_some((&operation.old, at));
            operation.access.apply(at, step.min(operation.terms.len - at), (&operation.input, at), old)?;
        }
        self.tally.zero_copy_bytes.add(operation.terms.len);
        Ok(())
    }

    /// Waits until all that has been started towards a rank has been carried out there.
    pub async fn flush(&self, rank: usize) -> Result<()> {
        self.group.check()?;
        if self.mapped(rank).is_none() {
            self.turn(rank).await?.flush().await?;
        }
        Ok(())
    }

    async fn turn(&self, rank: usize) -> Result<Turn<'_>> {
        let Approach::Far { address, key, line } = &self.targets[rank].1 else {
            unreachable!("only a far target has a line")
        };
        let (peer, ticket) = (self.group.job_rank(rank), line.lock().issued);
        line.lock().issued += 1;
        self.group
            .until(WAITING, || if line.lock().served == ticket { Wait::Ready(()) } else { Wait::For(peer) })
            .await?;
        Ok(Turn { origin: self, line, rank, peer, address: *address, key: *key })
    }
}

/// An operation's hold on a line.
struct Turn<'a> {
    origin: &'a Origin,
    line: &'a Mutex<Line>,
    /// The target in the window and in the job.
    rank: usize,
    peer: usize,
    address: usize,
    key: Option<u32>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.origin.shared.awaited.lock().remove(&self.peer);
        self.line.lock().served += 1;
    }
}

impl Turn<'_> {
    async fn run(&self, operation: &Operation<'_>) -> Result<()> {
        let engine = &self.origin.group.engine;
        let has_long_runs = Policy::new(&engine.settings).reach(operation.access.region.layout()) == Reach::Remote;
        let key = self.key.filter(|_| has_long_runs && matches!(operation.terms.action, PUT | GET));
        if let Some(key) = key.filter(|_| engine.endpoint.lock().can_read(self.peer)) {
            // The device would overtake packets that the target has yet to look at.
            self.flush_packets().await?;
            let (writes, remote) =
                (operation.terms.action == PUT, Remote { region: operation.access.region.clone(), key });
            if self.by_rdma(writes, if writes { &operation.input } else { &operation.old }, remote).await? {
                return Ok(());
            }
        }
        self.by_packets(operation).await
    }

    /// Returns `false` if the path that the key is for has been lost.
    async fn by_rdma(&self, writes: bool, region: &Region<'_>, remote: Remote) -> Result<bool> {
        let (group, mut pending, mut receipt) = (&*self.origin.group, Pending::default(), None);
        let (registry, link) = (&group.engine.registry, group.engine.registry.links_to(Some(self.peer)).start);
        let keys = registry.register(link..link + 1, region, None, if writes { Rights::Read } else { Rights::Local }).0;
        let mut transfers = Tickets::new(group, &mut pending, group.window_context());
        transfers.access(self.rank, writes, Payload { region: region.clone(), keys }, remote);
        let look = || match transfers.look(&mut receipt) {
            Wait::Ready(outcome) => Some(outcome.map_err(|(error, _)| error)),
            _ => None,
        };
        self.until(look).await?;
        let is_done = receipt.is_some_and(|receipt| receipt.len > 0);
        let mut line = self.line.lock();
        // A read comes after the writes before it. Where the path is lost, so does a packet.
        (line.has_written, line.unflushed) = (writes && is_done, line.unflushed + usize::from(!is_done));
        Ok(is_done)
    }

    async fn by_packets(&self, operation: &Operation<'_>) -> Result<()> {
        let (slot, len, fetches) =
            (self.define(operation.datatype).await?, operation.terms.len, operation.terms.fetches != 0);
        let step = self.payload() - self.payload() % operation.access.unit;
        if fetches {
            // SAFETY: this turn takes the room out again as it ends, which is within the operation.
            let room = unsafe { operation.old.clone().detach() };
            self.origin.shared.awaited.lock().insert(self.peer, Awaited { room, received: 0 });
        }
        for at in (0..len).step_by(step) {
            if fetches {
                self.received(at.saturating_sub(FETCHES * step)).await?;
            }
            let lead = Lead { kind: ACCESS, slot, at, len: step.min(len - at), terms: operation.terms };
            let input = operation.access.input_len(lead.len);
            self.send(lead, input, &mut |room| operation.input.pack(if input == 0 { 0 } else { at }, room)).await?;
            if !fetches && self.count_unflushed(LEAD + input) > UNFLUSHED {
                self.flush_packets().await?;
            }
        }
        if fetches {
            self.received(len).await?;
            self.line.lock().unflushed = 0;
        }
        Ok(())
    }

    fn count_unflushed(&self, bytes: usize) -> usize {
        let mut line = self.line.lock();
        line.unflushed += bytes;
        line.unflushed
    }

    /// The slot in which the target has a datatype, once it has been sent.
    async fn define(&self, datatype: &Datatype) -> Result<u32> {
        if let Some(slot) = self.line.lock().types.find(datatype) {
            return Ok(slot);
        }
        let bytes = datatype.encode()?;
        let evict = || self.line.lock().types.evict(bytes.len());
        while let Some(slot) = evict() {
            self.send(Lead { slot, ..Lead::of(DEFINE) }, 0, &mut |_| ()).await?;
        }
        let slot = self.line.lock().types.insert(datatype, bytes.len());
        let lead = Lead { slot, terms: Terms { len: bytes.len(), ..Terms::default() }, ..Lead::of(DEFINE) };
        for piece in bytes.chunks(self.payload()) {
            self.send(lead, piece.len(), &mut |room| room.copy_from_slice(piece)).await?;
        }
        Ok(slot)
    }

    async fn flush(&self) -> Result<()> {
        let (has_written, mut byte) = (self.line.lock().has_written, [0]);
        if let Some(key) = self.key.filter(|_| has_written) {
            let (own, far) = (Region::exclusive(&mut byte), Binding::far(self.address, 1).whole());
            self.by_rdma(false, &own, Remote { region: far, key }).await?;
        }
        self.flush_packets().await
    }

    async fn flush_packets(&self) -> Result<()> {
        if std::mem::take(&mut self.line.lock().unflushed) > 0 {
            self.origin.shared.awaited.lock().insert(self.peer, Awaited::default());
            self.send(Lead::of(FLUSH), 0, &mut |_| ()).await?;
            self.received(1).await?;
        }
        Ok(())
    }

    /// The most bytes after a lead.
    fn payload(&self) -> usize {
        let engine = &self.origin.group.engine;
        engine.endpoint.lock().capacity(self.peer).min(engine.settings.eager_limit.max(SHORTEST_PACKET)) - LEAD
    }

    async fn send(&self, lead: Lead, len: usize, fill: &mut (dyn FnMut(&mut [u8]) + Send)) -> Result<()> {
        let (group, mut write) = (&self.origin.group, |room: &mut [u8]| {
            room[..LEAD].copy_from_slice(bytemuck::bytes_of(&lead));
            fill(&mut room[LEAD..]);
        });
        self.wake();
        self.origin.tally.staged_bytes.add(len);
        self.until(|| {
            let sent = group.engine.endpoint.lock().post(self.peer, group.window_context(), LEAD + len, &mut write);
            sent.map(|sent| sent.then_some(())).transpose()
        })
        .await
    }

    async fn received(&self, len: usize) -> Result<()> {
        self.until(|| (self.origin.shared.awaited.lock()[&self.peer].received >= len).then_some(Ok(()))).await
    }

    /// Wakes the target's progress thread, unless it is sure to be awake.
    fn wake(&self) {
        let mut line = self.line.lock();
        if line.last_woken.is_none_or(|last| last.elapsed() > AWAKE / 2) {
            line.last_woken = Some(Instant::now());
            self.origin.group.engine.wake(self.peer);
        }
    }

    /// Waits for the target. Its thread is woken again whenever the wait has doubled, so that few
    /// notices pile up for one that is stopped. An error fails the window.
    async fn until(&self, mut look: impl FnMut() -> Option<Result<()>>) -> Result<()> {
        let (group, mut clock) = (&self.origin.group, None);
        let look = || {
            look().map(Wait::Ready).unwrap_or_else(|| {
                let (start, patience) = clock.get_or_insert_with(|| (Instant::now(), AWAKE / 2));
                if start.elapsed() > *patience {
                    *patience = 2 * start.elapsed();
                    self.wake();
                }
                Wait::For(self.peer)
            })
        };
        match group.until(WAITING, look).await? {
            Ok(()) => Ok(()),
            Err(error) => Err(Box::pin(group.fail_transfer(error)).await),
        }
    }
}
