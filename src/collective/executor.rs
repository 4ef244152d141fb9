//! Runs a schedule's steps on the transports.

use super::schedule::{Buf, Data, Runner, Step};
use super::topology::Team;
use super::{Operand, Plan};
use crate::convertor::copy;
use crate::datatype::Region;
use crate::engine::{Group, Kind, Pending, Transfers};
use crate::error::Result;
use crate::memory::{Access, Buffer};
use crate::p2p::{Fold, Payload, Tag};

/// A communicator's packed temporaries. They lie in a `Buffer`, so they are registered once.
#[derive(Default)]
pub(super) struct Temps {
    operand: Operand,
    each: usize,
    memory: Option<Buffer<u8>>,
}

impl Temps {
    const COUNT: usize = 3;

    /// Makes each at least `len` bytes long.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if len > self.each {
            // The old registration goes before the memory that it covers.
            *self = Self::default();
            let each = len.next_power_of_two().max(1 << 10);
            let memory = self.memory.insert(Buffer::zeroed(Self::COUNT * each)?);
            (self.operand, self.each) = (crate::ViewMut::from(memory).into(), each);
        }
        Ok(())
    }
}

/// What the steps of a call refer to.
#[derive(Clone, Copy)]
pub(super) struct Stage<'a> {
    pub group: &'a Group,
    pub plan: &'a Plan,
    pub temps: &'a Temps,
    pub digest: u64,
}

impl Stage<'_> {
    /// The operand that holds the data, and which part of it the data is.
    fn holder(&self, data: Data) -> (&Operand, Option<usize>) {
        match data.buf {
            Buf::Input => (self.plan.input(), None),
            Buf::Output => (&self.plan.output, None),
            Buf::Temp(_) => (&self.temps.operand, None),
            Buf::InputPart(rank) => (self.plan.input(), Some(rank)),
            Buf::OutputPart(rank) => (&self.plan.output, Some(rank)),
        }
    }

    pub fn region(&self, data: Data) -> Region {
        let start = data.start + if let Buf::Temp(index) = data.buf { index * self.temps.each } else { 0 };
        match self.holder(data) {
            (operand, Some(part)) => operand.part(part, self.group.size()),
            (operand, None) => operand.region().slice(start..start + data.len),
        }
    }

    fn signature(&self, data: Data) -> u64 {
        match self.holder(data) {
            // The shares of a reduction are checked as a whole.
            (Operand { parts: Some(parts), .. }, Some(part)) if self.plan.reducer.is_none() => parts.fingerprint(part),
            _ => self.plan.signature,
        }
    }

    fn payload(&self, data: Data, rank: usize) -> Payload {
        let (plan, (operand, part)) = (self.plan, self.holder(data));
        let only_read = match data.buf {
            Buf::Temp(_) => false,
            _ if matches!(plan.kind, Kind::Bcast | Kind::Reduce) && plan.input.is_none() => {
                (plan.kind == Kind::Bcast) == (plan.root == self.group.rank)
            }
            buf => matches!(buf, Buf::Input | Buf::InputPart(_)) && plan.input.is_some(),
        };
        let (region, access) = (self.region(data), if only_read { Access::Read } else { Access::Write });
        Payload { keys: operand.keys(self.group, Some(rank), part, &region, access), region }
    }
}

pub(super) struct Executor<'a> {
    stage: Stage<'a>,
    team: Team<'a>,
    transfers: Transfers<'a>,
}

/// A long local copy is made in pieces of this size, between which the transfers get a turn.
const COPY_PIECE: usize = 64 << 10;

impl<'a> Executor<'a> {
    pub fn new(stage: Stage<'a>, team: Team<'a>, pending: &'a mut Pending) -> Self {
        Self { stage, team, transfers: Transfers::new(stage.group, pending, stage.group.collective_context()) }
    }
}

impl Runner for Executor<'_> {
    fn rank(&self) -> usize {
        self.team.place
    }

    fn size(&self) -> usize {
        self.team.size
    }

    fn post(&mut self, step: Step) {
        let (stage, tag) = (&self.stage, Tag::Next(self.stage.digest));
        match step {
            Step::Send { to, data } => {
                let to = self.team.rank(to);
                let Payload { region, keys } = stage.payload(data, to);
                self.transfers.send(to, tag, stage.signature(data), &region, keys);
            }
            Step::Receive { from, data } => {
                let from = self.team.rank(from);
                self.transfers.receive(Some(from), tag, stage.signature(data), stage.payload(data, from), None);
            }
            Step::Fold { from, own, into, incoming_first } => {
                let reducer = stage.plan.reducer.clone().expect("only reductions fold");
                let fold = Fold { reducer, own: stage.region(own), incoming_first };
                let payload = Payload { region: stage.region(into), keys: None };
                self.transfers.receive(Some(self.team.rank(from)), tag, stage.plan.signature, payload, Some(fold));
            }
            Step::Copy { to, from } if to != from => {
                let (to, from) = (stage.region(to), stage.region(from));
                for at in (0..to.len()).step_by(COPY_PIECE) {
                    if at > 0 {
                        stage.group.engine.progress(false);
                    }
                    copy((&to, at), (&from, at), COPY_PIECE.min(to.len() - at));
                }
            }
            Step::Copy { .. } => {}
        }
    }

    async fn finish(&mut self) -> Result<()> {
        self.transfers.finish().await
    }
}
