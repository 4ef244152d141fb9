//! A collective call, checked against its communicator before any byte moves.

use std::sync::Arc;

use super::Operand;
use super::mirrors::Mirrors;
use crate::datatype::signature::{ANY, Signature, compatible};
use crate::engine::{Group, Kind, Summary};
use crate::error::{Error, Result, refuse};
use crate::offload::Lease;
use crate::op::mean::Mean;
use crate::op::{Op, Reducer};

pub(crate) struct Plan<'a> {
    pub(super) kind: Kind,
    /// `None` when the output is the input too.
    pub(super) input: Option<Operand<'a>>,
    pub(super) output: Operand<'a>,
    pub(super) op: Option<Op>,
    pub lease: Option<Arc<Lease>>,
    /// The op, fixed to the call's numbers. Like `mean`, `summary` and `signature`, it is filled in by `check`.
    pub(super) reducer: Option<Reducer>,
    /// Set for a mean, whose `op` then becomes the sum.
    pub(super) mean: Option<&'static Mean>,
    /// Set if a side is on a GPU. The call on the mirrors has them too, if it flows.
    pub(super) mirrors: Option<Arc<Mirrors>>,
    pub(super) root: usize,
    /// Whether the root is whichever rank makes this call.
    is_rooted_here: bool,
    pub(super) summary: Summary,
    /// The fingerprint that messages carry, other than those of parts with their own.
    pub(super) signature: u64,
}

impl<'a> Plan<'a> {
    #[inline]
    pub fn new(kind: Kind, input: Option<Operand<'a>>, output: Operand<'a>, op: Option<Op>, root: usize) -> Self {
        Self {
            kind,
            input,
            output,
            op,
            lease: None,
            reducer: None,
            mean: None,
            mirrors: None,
            root,
            is_rooted_here: false,
            summary: Summary::default(),
            signature: ANY,
        }
    }

    #[inline]
    pub fn rooted_here(self) -> Self {
        Self { is_rooted_here: true, ..self }
    }

    #[inline]
    pub(super) fn input(&self) -> &Operand<'a> {
        self.input.as_ref().unwrap_or(&self.output)
    }

    /// The bytes of the longer side.
    #[inline]
    pub fn len(&self) -> usize {
        self.input().len().max(self.output.len())
    }

    #[inline]
    pub fn is_on_gpu(&self) -> bool {
        self.mirrors.is_some()
    }

    /// A checked call with other memory for the same two streams.
    pub(super) fn with_sides<'b>(&self, input: Option<Operand<'b>>, output: Operand<'b>) -> Plan<'b> {
        let &Self { mean, summary, signature, .. } = self;
        Plan {
            reducer: self.reducer.clone(),
            mean,
            summary,
            signature,
            ..Plan::new(self.kind, input, output, self.op.clone(), self.root)
        }
    }

    pub fn has_closure(&self) -> bool {
        matches!(self.op, Some(Op::User(_)))
    }

    /// Checks the arguments, and works out what the other ranks have to agree with.
    #[inline]
    pub fn check(&mut self, group: &Group) -> Result<()> {
        self.check_arguments(group).map_err(left_out)
    }

    fn check_arguments(&mut self, group: &Group) -> Result<()> {
        use Kind::*;
        let kind = self.kind;
        if self.is_rooted_here {
            self.root = group.rank;
        }
        if let Some(Op::Mean) = self.op {
            let output = (kind != Reduce || group.rank == self.root).then_some(&self.output.message);
            (self.mean, self.op) = (Some(Mean::between(&self.input().message, output)?), Some(Op::Sum));
        }
        if let Some(op) = &self.op {
            if kind != Reduce || group.rank == self.root {
                self.output.message.check_backing()?;
            }
            self.reducer = Some(op.bind(&self.input().message)?);
        }
        if self.input().region().is_on_gpu() | self.output.region().is_on_gpu() {
            self.mirrors = Some(Arc::default());
        }
        // A bcast has one buffer to keep in the cache, and only one rank writes it.
        let (len, least) = (self.output.len(), group.engine.streamed_from);
        if len >= least && (kind != Bcast || len / 4 >= least) && (self.input.is_some() || self.op.is_none()) {
            self.output.message.region.stream();
        }
        let (input, output) = (self.input(), &self.output);
        let rooted = matches!(kind, Bcast | Reduce | Gather | Gatherv | Scatter | Scatterv);
        if rooted && self.root >= group.size() {
            refuse!(Argument, "the root is {}, but the ranks are 0 to {}", self.root, group.size() - 1);
        }
        let is_root = group.rank == self.root;
        // The side whose size and primitives every rank shares, and the side that has this rank's own.
        let (shared, own) = match kind {
            Barrier | Fence | Local | Close | Shrink | Bcast | Allreduce | Scan | Exscan | Reduce => {
                if self.input.is_some() && (kind != Reduce || is_root) {
                    self.alike(Stream::whole(input), Stream::whole(output))?;
                }
                (Some(input), input)
            }
            Gather | Gatherv | Scatter | Scatterv => {
                let (one, all) = if matches!(kind, Gather | Gatherv) { (input, output) } else { (output, input) };
                if is_root {
                    self.one_of_all(group, one, all)?;
                }
                (matches!(kind, Gather | Scatter).then_some(one), one)
            }
            Allgather | Allgatherv | Split => {
                self.one_of_all(group, input, output)?;
                (Some(output), output)
            }
            ReduceScatter | ReduceScatterv => {
                self.one_of_all(group, output, input)?;
                let unit = self.reducer.as_ref().map_or(1, |reducer| reducer.unit);
                if (0..group.size()).any(|rank| !input.range(rank, group.size()).len().is_multiple_of(unit)) {
                    refuse!(Argument, "each rank's share must be whole elements of {unit} bytes");
                }
                (Some(input), input)
            }
            Alltoall => {
                self.divisible(group, input)?;
                self.alike(Stream::whole(input), Stream::whole(output))?;
                (Some(input), input)
            }
            Alltoallv => {
                self.divisible(group, input).and(self.divisible(group, output))?;
                self.alike(Stream::part(input, group), Stream::part(output, group))?;
                (None, input)
            }
        };
        let signature = own.message.signature.fingerprint();
        let (bytes, agreed) = shared.map_or((0, ANY), |side| (side.len(), signature));
        let counts = shared.and_then(|side| side.parts.as_ref()).map_or(0, |parts| parts.sizes_digest());
        let op = self
            .op
            .as_ref()
            .zip(self.reducer.as_ref())
            .filter(|_| kind != Barrier)
            .map(|(op, reducer)| (self.mean.map_or(op, |_| &Op::Mean).code(), reducer.unit));
        self.summary = Summary::new(kind, rooted.then_some(self.root), op, bytes, agreed, counts);
        self.signature = signature;
        Ok(())
    }

    /// Checks a call that is one step of `whole`. Other ranks know it by that call's name, size and primitives.
    pub(super) fn within(mut self, whole: &Plan, group: &Group) -> Result<Self> {
        self.check(group)?;
        Ok(Self { summary: whole.summary, signature: whole.signature, ..self })
    }

    /// Makes a checked barrier one that meets only others of this kind.
    pub fn relabel(&mut self, kind: Kind) {
        self.summary = Summary::new(kind, None, None, 0, ANY, 0);
    }

    #[inline(always)]
    fn alike(&self, a: Stream, b: Stream) -> Result<()> {
        if a.len != b.len || !compatible(a.fingerprint, b.fingerprint) {
            refuse!(Argument, "{} has {a} on one side and {b} on the other; they must be the same", self.kind.name());
        }
        Ok(())
    }

    /// Checks that `all` has a part for each rank.
    #[inline(always)]
    fn divisible(&self, group: &Group, all: &Operand) -> Result<()> {
        let (name, size) = (self.kind.name(), group.size());
        match &all.parts {
            Some(parts) if parts.len() != size => {
                refuse!(Argument, "{name} needs a part for each of {size} ranks, not {}", parts.len())
            }
            None if matches!(self.kind, Kind::Gatherv | Kind::Scatterv) => {
                refuse!(Argument, "the root of {name} must give its parts")
            }
            None if !all.message.signature.divides_into(size) || !all.len().is_multiple_of(size) => {
                refuse!(Argument, "{name} cannot share {} equally among {size} ranks", Stream::whole(all))
            }
            _ => Ok(()),
        }
    }

    /// Checks that `one` is this rank's part of `all`, unless it is `all`, as in a call in place.
    #[inline(always)]
    fn one_of_all(&self, group: &Group, one: &Operand, all: &Operand) -> Result<()> {
        self.divisible(group, all)?;
        match all.parts {
            _ if std::ptr::eq(one, all) => Ok(()),
            Some(_) => self.alike(Stream::whole(one), Stream::part(all, group)),
            None if one.len() == all.len() / group.size() => {
                let fingerprint = one.message.signature.repeat(group.size()).fingerprint();
                self.alike(Stream { len: all.len(), fingerprint }, Stream::whole(all))
            }
            None => {
                let (name, one, all, size) = (self.kind.name(), Stream::whole(one), Stream::whole(all), group.size());
                refuse!(Argument, "{name} has {one} for each of {size} ranks, but {all} for them all")
            }
        }
    }
}

/// A rank that merely went on would meet the other ranks' call with its next one.
#[cold]
fn left_out(error: Error) -> Error {
    match error {
        Error::Argument(text) => Error::Argument(format!(
            "{text}. This rank has not taken part in the collective, and must call it again or abort"
        )),
        other => other,
    }
}

#[derive(Clone, Copy)]
struct Stream {
    len: usize,
    fingerprint: u64,
}

impl Stream {
    #[inline]
    fn whole(operand: &Operand) -> Self {
        Self { len: operand.len(), fingerprint: operand.message.signature.fingerprint() }
    }

    /// This rank's part.
    #[inline]
    fn part(operand: &Operand, group: &Group) -> Self {
        Self { len: operand.range(group.rank, group.size()).len(), fingerprint: operand.fingerprint(group.rank) }
    }
}

impl std::fmt::Display for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&Signature::describe(self.fingerprint, self.len))
    }
}
