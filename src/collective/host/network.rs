//! Runs an algorithm's steps on the transports.

use super::{Buffers, Offloaded};
use crate::collective::medium::Network;
use crate::collective::outline::Outline;
use crate::collective::schedule::{Buf, Data, Step};
use crate::collective::work::Work;
use crate::convertor::combine;
use crate::datatype::{Detach, Region};
use crate::engine::{Kind, Pending, Tickets};
use crate::error::Result;
use crate::memory::{Access, Scratch};
use crate::p2p::{Fold, Keys, Payload, Tag};

/// A long local copy is made in pieces of this size, between which the transfers get a turn.
const COPY_PIECE: usize = 64 << 10;

pub(in crate::collective) struct Messages<'a, 'offload> {
    buffers: &'a Buffers<'a>,
    call: &'a Outline<'a>,
    transfers: Tickets<'a>,
    /// The operands that wait for a closure. After the transfers, which write them.
    operands: Vec<Awaiting>,
    offload: Option<&'a mut Offloaded<'offload>>,
    /// The input and the output of the stage, if it has only a slice of the call's.
    slice: Option<[Data; 2]>,
}

/// A closure is the user's code, which must hold up nothing but its own call. So it is not applied as its operand
/// arrives, but by the call itself at the end of the round.
struct Awaiting {
    round: u32,
    incoming: Region<'static>,
    own: Data,
    into: Data,
    incoming_first: bool,
    room: Scratch,
}

impl<'a, 'offload> Messages<'a, 'offload> {
    #[inline]
    pub fn new(
        buffers: &'a Buffers<'a>,
        call: &'a Outline<'a>,
        pending: &'a mut Pending,
        offload: Option<&'a mut Offloaded<'offload>>,
    ) -> Self {
        Self {
            buffers,
            call,
            transfers: Tickets::new(buffers.group, pending, buffers.group.collective_context()),
            operands: Vec::new(),
            offload,
            slice: None,
        }
    }

    fn payload(&self, data: Data, rank: usize) -> Payload<'a> {
        let Buffers { plan, group, .. } = *self.buffers;
        let only_read = match data.buf {
            Buf::Spare(_) => false,
            _ if matches!(plan.kind, Kind::Bcast | Kind::Reduce) && plan.input.is_none() => {
                (plan.kind == Kind::Bcast) == (plan.root == group.rank)
            }
            buf => matches!(buf, Buf::Input | Buf::InputPart(_)) && plan.input.is_some(),
        };
        let (region, access) = (self.buffers.region(data), if only_read { Access::Read } else { Access::Write });
        let holds =
            |all: &Data| all.buf == data.buf && all.start <= data.start && data.start + data.len <= all.start + all.len;
        let share = || Some(self.buffers.region(self.slice?.into_iter().find(holds)?));
        let keys = match self.buffers.holder(data) {
            Some((operand, part)) if region.len() > group.engine.registry.longest_copied => {
                operand.register(group, Some(rank), part, (&region, share().as_ref()), access)
            }
            _ => Keys::None,
        };
        Payload { keys, region }
    }
}

impl Network for Messages<'_, '_> {
    async fn enter(&mut self, work: &Work<'_>, is_offloaded: bool) -> Result<bool> {
        self.slice = work.is_slice.then_some([work.input, work.output]);
        match self.offload.as_mut().filter(|_| is_offloaded) {
            Some(offload) => offload.run(self.buffers, work).await.map_err(|error| self.buffers.group.fail(error)),
            None => Ok(false),
        }
    }

    fn post(&mut self, step: Step) {
        let (buffers, call, tag) = (self.buffers, self.call, Tag::Next(self.buffers.stamp.digest));
        // A spare holds what other ranks have in their operands.
        let signature = |data: Data| {
            if matches!(data.buf, Buf::Spare(_)) { buffers.stamp.signature } else { call.fingerprint(data) }
        };
        match step {
            Step::Send { to, data } => {
                let Payload { region, keys } = self.payload(data, to);
                self.transfers.send(to, tag, signature(data), &region, keys);
            }
            Step::Pass { to, data } => {
                let Payload { region, keys } = self.payload(data, to);
                self.transfers.pass(to, tag, signature(data), &region, keys);
            }
            Step::Receive { from, data } => {
                self.transfers.receive(from, tag, signature(data), self.payload(data, from), None);
            }
            Step::Fold { from, own, into, incoming_first } if buffers.reducer().is_closure() => {
                let mut room = buffers.group.engine.scratches.take_plain(into.len);
                // SAFETY: the room is kept with the region until the round has ended, or the transfers have been dropped.
                let incoming = unsafe { Region::exclusive(&mut room.plain[..into.len]).detach() };
                let round = self.transfers.round;
                self.operands.push(Awaiting { round, incoming: incoming.clone(), own, into, incoming_first, room });
                let payload = Payload { region: incoming, keys: Keys::None };
                self.transfers.receive(from, tag, buffers.stamp.signature, payload, None);
            }
            Step::Fold { from, own, into, incoming_first } => {
                let fold = Fold { reducer: buffers.reducer().clone(), own: buffers.region(own), incoming_first };
                let payload = Payload { region: buffers.region(into), keys: Keys::None };
                self.transfers.receive(from, tag, buffers.stamp.signature, payload, Some(fold));
            }
            Step::Copy { to, from } if to != from => {
                for at in (0..to.len).step_by(COPY_PIECE) {
                    if at > 0 {
                        buffers.group.engine.progress(false);
                    }
                    let piece = at..to.len.min(at + COPY_PIECE);
                    buffers.copy(to.slice(piece.clone()), from.slice(piece));
                }
            }
            Step::Copy { .. } => {}
        }
    }

    fn reduce(&mut self, to: Data, left: Data, right: Data) -> Result<()> {
        let (buffers, [to, left, right]) = (self.buffers, [to, left, right].map(|data| self.buffers.region(data)));
        combine(buffers.reducer(), (&to, 0), (&left, 0), (&right, 0), to.len()).map_err(|it| buffers.group.fail(it))
    }

    async fn end_round(&mut self, running: usize) -> Result<()> {
        self.transfers.round += 1;
        let (buffers, oldest) = (self.buffers, self.transfers.round.saturating_sub(running as u32));
        if !self.transfers.is_empty() {
            self.transfers.finish_before(oldest, || Ok(())).await?;
        }
        let come = self.operands.partition_point(|operand| operand.round < oldest);
        for Awaiting { incoming, own, into, incoming_first, room, .. } in self.operands.drain(..come) {
            let (own, to) = (buffers.region(own), buffers.region(into));
            let [left, right] = if incoming_first { [&incoming, &own] } else { [&own, &incoming] };
            combine(buffers.reducer(), (&to, 0), (left, 0), (right, 0), into.len)
                .map_err(|it| buffers.group.fail(it))?;
            buffers.group.engine.scratches.give(room);
        }
        Ok(())
    }
}
