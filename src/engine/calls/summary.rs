//! A collective call in the few words that every rank must agree on.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use crate::datatype::signature::{Signature, compatible};
use crate::error::Error;
use crate::op::Op;

macro_rules! kinds {
    ($($kind:ident $name:literal,)*) => {
        /// The collectives.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(usize)]
        pub(crate) enum Kind { $($kind,)* }

        pub(super) const KINDS: &[(Kind, &str)] = &[$((Kind::$kind, $name),)*];
    };
}

kinds! {
    Barrier "barrier",
    Bcast "bcast",
    Allreduce "allreduce",
    Reduce "reduce",
    ReduceScatter "reduce_scatter",
    ReduceScatterv "reduce_scatterv",
    Scan "scan",
    Exscan "exscan",
    Gather "gather",
    Gatherv "gatherv",
    Scatter "scatter",
    Scatterv "scatterv",
    Allgather "allgather",
    Allgatherv "allgatherv",
    Alltoall "alltoall",
    Alltoallv "alltoallv",
    Split "split or dup",
    Fence "fence",
    Local "local access to a window",
    Close "close",
    Shrink "shrink",
}

impl Kind {
    pub fn name(self) -> &'static str {
        KINDS[self as usize].1
    }
}

pub(crate) const NO_ROOT: u32 = u32::MAX;
pub(crate) const NO_OP: u8 = u8::MAX;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Summary {
    pub(in crate::engine) kind: u8,
    pub(in crate::engine) op: u8,
    /// Streams are cut at multiples of it, so it has to agree even where the signature is not checked.
    unit: u16,
    pub(in crate::engine) root: u32,
    /// The packed size, or 0 where ranks need not agree on one.
    pub(in crate::engine) bytes: u64,
    pub signature: u64,
    /// Of this call and all before it on the communicator. Until it is recorded, of the counts of a `v` form.
    pub digest: u64,
}

impl Summary {
    /// `op` is a code and a unit.
    #[inline]
    pub fn new(
        kind: Kind,
        root: Option<usize>,
        op: Option<(u8, usize)>,
        bytes: usize,
        signature: u64,
        counts: u64,
    ) -> Self {
        let (op, unit) = op.unwrap_or((NO_OP, 0));
        let (unit, root) = (if bytes == 0 { 0 } else { unit as u16 }, root.map_or(NO_ROOT, |root| root as u32));
        Self { kind: kind as u8, op, unit, root, bytes: bytes as u64, signature, digest: counts }
    }

    #[inline]
    pub(in crate::engine) fn words(&self) -> [u64; 4] {
        bytemuck::cast(*self)
    }

    pub fn name(&self) -> &'static str {
        KINDS.get(usize::from(self.kind)).map_or("an unknown call", |kind| kind.1)
    }

    /// Whether a rank with this place cannot finish it before all have begun it.
    pub(in crate::engine) fn needs_all(&self, place: Option<usize>) -> bool {
        use Kind::*;
        match KINDS.get(usize::from(self.kind)).map(|kind| kind.0) {
            Some(Bcast | Scatter | Scatterv | Scan | Exscan | Local) | None => false,
            Some(Reduce | Gather | Gatherv) => place == Some(self.root as usize),
            _ => true,
        }
    }

    /// The error for two ranks' collectives of one number, from 1, that do not go together.
    pub(in crate::engine) fn against(&self, other: &Self, number: u64, [a, b]: [usize; 2]) -> Error {
        Error::Mismatch(match self.is_like(other) {
            false => format!("in collective {number}, rank {a} called {self} and rank {b} called {other}"),
            true => {
                format!("ranks {a} and {b} differ in the counts of collective {number}, {other}, or in an earlier call")
            }
        })
    }

    /// What is equal on all ranks in a call that has yet to be recorded, but for its root, as `len` of its bytes go.
    pub fn shape(&self, len: usize) -> [u64; 3] {
        let [first, _, _, counts] = Self { root: NO_ROOT, ..*self }.words();
        [first, len as u64, counts]
    }

    /// Whether the two are the same call. Their digests may still show that earlier ones were not.
    pub fn is_like(&self, other: &Self) -> bool {
        self.words()[..2] == other.words()[..2] && compatible(self.signature, other.signature)
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if self.bytes > 0 {
            write!(f, " of {}", Signature::describe(self.signature, self.bytes as usize))?;
        } else if self.op != NO_OP || self.kind == Kind::Bcast as u8 {
            f.write_str(" of nothing")?;
        }
        if self.op != NO_OP {
            write!(f, " with {}", Op::name_of(self.op))?;
        }
        if self.root != NO_ROOT {
            write!(f, " at root {}", self.root)?;
        }
        Ok(())
    }
}
