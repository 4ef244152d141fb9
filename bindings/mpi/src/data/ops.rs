//! The host's ops as zcoll's.

use std::ffi::c_int;
use std::sync::OnceLock;

use zcoll::{Op, Primitive};

use super::block::Block;
use super::import::LOGICALS;
use super::types::{Flavour, Reducible, Type};
use crate::host::{Handle, Host, Pointer, ask, clean};

const WIDEST_ELEMENT: usize = 8 << 10;

/// MPI's ops, in the order of `NAMES`, which goes on with those that no collective takes.
const OPS: &[Op] = {
    use Op::*;
    &[Sum, Max, Min, Product, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor, MinLoc, MaxLoc]
};
const NAMES: &str = "SUM MAX MIN PROD LAND LOR LXOR BAND BOR BXOR MINLOC MAXLOC REPLACE NO_OP OP_NULL";

/// The places of the logical ops in `OPS`. Their bitwise forms follow them.
const LOGICAL_OPS: std::ops::Range<usize> = 4..7;

/// The name of a predefined op, without its `MPI_`.
pub fn name_of(host: &Host, op: Handle) -> Option<&'static str> {
    NAMES.split(' ').find(|name| host.handle(name) == clean(op))
}

#[cold]
unsafe fn reducible(host: &Host, of: &Type) -> Option<Reducible> {
    // SAFETY: the handle is valid.
    let primitive = unsafe { of.imported(host, Flavour::Primitives, 0) }?.uniform()?.0;
    let is_logical = LOGICALS.split(' ').any(|name| host.handle(name) == of.handle);
    let is_defined =
        |(index, op): (usize, &Op)| op.supports(primitive) && (!is_logical || LOGICAL_OPS.contains(&index));
    // Where Fortran's true is -1, as with Intel's compiler, only the bitwise ops keep it so.
    let is_bitwise = is_logical && {
        let (mut result, truth) = (0u64, u64::MAX);
        // SAFETY: both have room for one `logical` of any size.
        unsafe {
            (host.mpi.Reduce_local)(
                (&raw const truth).cast(),
                (&raw mut result).cast(),
                1,
                of.handle,
                host.handle("LOR"),
            )
        };
        result.count_ones() > 1
    };
    Some(Reducible {
        primitive,
        ops: OPS.iter().enumerate().rfold(0, |bits, op| bits << 1 | u32::from(is_defined(op))),
        is_bitwise,
    })
}

/// A reduction that zcoll can make.
#[derive(Clone, Copy)]
pub enum Reduction {
    BuiltIn(&'static Op, Primitive),
    /// It works on bytes. The flag says whether it is commutative.
    ProgramsOwn(Handle, &'static Type, bool),
}

impl Reduction {
    /// `None` if the host has to make it. The answer does not depend on where the type's elements lie.
    #[inline(always)]
    pub unsafe fn new(host: &Host, op: Handle, of: &'static Type) -> Option<Self> {
        static PREDEFINED: OnceLock<Vec<Handle>> = OnceLock::new();
        let predefined = PREDEFINED.get_or_init(|| NAMES.split(' ').map(|name| host.handle(name)).collect());
        let Some(index) = predefined.iter().position(|&known| known == clean(op)) else {
            let is_fit = (1..=WIDEST_ELEMENT).contains(&of.size) && op != 0;
            // SAFETY: the handle is valid.
            let commutative = is_fit.then(|| ask(|flag| unsafe { (host.mpi.Op_commutative)(op, flag) }))??;
            return Some(Self::ProgramsOwn(op, of, commutative != 0));
        };
        // SAFETY: the handle is valid.
        let Reducible { primitive, ops, is_bitwise } = (*of.reducible.get_or_init(|| unsafe { reducible(host, of) }))?;
        (ops >> index & 1 == 1)
            .then(|| Self::BuiltIn(&OPS[index + usize::from(is_bitwise) * LOGICAL_OPS.len()], primitive))
    }

    /// What a built-in op works on.
    #[inline]
    pub fn primitive(self) -> Option<Primitive> {
        if let Self::BuiltIn(_, primitive) = self { Some(primitive) } else { None }
    }

    /// It may be used until the program's call returns.
    #[inline]
    pub unsafe fn op(self, host: &'static Host) -> Op {
        match self {
            Self::BuiltIn(op, _) => op.clone(),
            // SAFETY: the caller's promise.
            Self::ProgramsOwn(op, of, commutative) => unsafe { programs_own(host, op, of, commutative) },
        }
    }
}

/// The host applies it, since only the host knows in which language it is written.
#[cold]
unsafe fn programs_own(host: &'static Host, op: Handle, of: &'static Type, commutative: bool) -> Op {
    let unit = of.size;
    Op::on_bytes(unit, commutative, move |left, right| {
        // The function gets elements as the program lays them out, a few at a time if they lie far apart.
        let most = ((1 << 20) / of.extent.unsigned_abs().max(unit)).max(1);
        for (left, right) in left.chunks(most * unit).zip(right.chunks_mut(most * unit)) {
            let block = Block { of: Some(of), count: left.len() / unit, offset: 0 };
            let [mut from, mut into] = [(); 2].map(|()| Scratch::new(of, block.count));
            // SAFETY: each scratch holds the block, and the op is valid until its collective ends.
            let is_done = unsafe {
                block.convert_anyhow(host, from.origin(), left.as_ptr().cast_mut().cast(), false).is_ok()
                    && block.convert_anyhow(host, into.origin(), right.as_mut_ptr().cast(), false).is_ok()
                    && (host.mpi.Reduce_local)(from.origin(), into.origin(), block.count as c_int, of.handle, op) == 0
                    && block.convert_anyhow(host, into.origin(), right.as_mut_ptr().cast(), true).is_ok()
            };
            assert!(is_done, "the host could not apply the program's op");
        }
    })
}

/// Room for some instances of a type, padding included, whose origin is aligned as `malloc` would.
struct Scratch {
    memory: Vec<u128>,
    low: isize,
}

impl Scratch {
    fn new(of: &Type, count: usize) -> Self {
        let reach = (count as isize - 1) * of.extent;
        let low = (of.true_lb + reach.min(0)) & !15;
        // A function in C may copy whole structs. A set bound can be far from the data, and is then no padding.
        let high = of.true_lb + of.true_extent + reach.max(0) + of.extent.abs().min(4096);
        let before = ((of.true_lb - of.lb).clamp(0, 4096) + 15) & !15;
        Self { memory: vec![0; ((high - low + before) as usize).div_ceil(16)], low: low - before }
    }

    fn origin(&mut self) -> Pointer {
        self.memory.as_mut_ptr().wrapping_byte_offset(-self.low).cast()
    }
}
