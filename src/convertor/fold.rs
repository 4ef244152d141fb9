//! A walk that reduces into the memory, where it would otherwise unpack.

use std::ptr::with_exposed_provenance_mut;

use super::kernel::Axis;
use crate::op::{Fused, Sweep};

/// Where an operand's bytes are, as a distance from those that the walk is at.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    /// It has the result's layout, so the distance is from the memory.
    Typed(isize),
    /// From the stream.
    Packed(isize),
}

/// Its functions have the contracts of the copy kernels, for the result and both operands.
pub(super) struct Fold {
    pub fused: &'static Fused,
    pub operands: [Operand; 2],
}

impl Fold {
    #[inline]
    fn pick<T: Copy>(&self, in_memory: T, in_stream: T) -> [T; 3] {
        let [left, right] =
            self.operands.map(|operand| if let Operand::Typed(_) = operand { in_memory } else { in_stream });
        [in_memory, left, right]
    }

    #[inline]
    fn starts(&self, memory: *mut u8, packed: *mut u8) -> [*mut u8; 3] {
        let [left, right] = self.operands.map(|operand| match operand {
            Operand::Typed(distance) => with_exposed_provenance_mut(memory.addr().wrapping_add_signed(distance)),
            Operand::Packed(distance) => with_exposed_provenance_mut(packed.addr().wrapping_add_signed(distance)),
        });
        [memory, left, right]
    }

    #[inline]
    pub unsafe fn grid(&self, memory: *mut u8, packed: *mut u8, len: usize, inner: Axis, outer: Axis) {
        let sweep = |axis: Axis| Sweep { count: axis.count, steps: self.pick(axis.to, axis.from) };
        // SAFETY: the contract is passed on.
        unsafe { (self.fused.grid)(self.starts(memory, packed), len, sweep(inner), sweep(outer)) }
    }

    pub unsafe fn listed(&self, memory: *mut u8, offsets: &[isize], packed: *mut u8, step: usize, len: usize) {
        // SAFETY: the contract is passed on.
        unsafe { (self.fused.listed)(self.starts(memory, packed), len, offsets, self.pick(0, step as isize)) }
    }

    pub unsafe fn runs(&self, memory: *mut u8, offsets: &[isize], packed: *mut u8, first: usize, ends: &[usize]) {
        let mut start = first;
        for (&offset, &end) in offsets.iter().zip(ends) {
            // SAFETY: this is one of the runs named.
            unsafe {
                self.grid(
                    memory.wrapping_offset(offset),
                    packed.wrapping_add(start - first),
                    end - start,
                    Axis::ONCE,
                    Axis::ONCE,
                )
            };
            start = end;
        }
    }
}
