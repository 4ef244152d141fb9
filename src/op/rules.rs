//! What each built-in op does to two elements, written so that the compiler can vectorise it.
//!
//! Which NaN an addition returns depends on how the compiler ordered its operands, and so on
//! whether the element fell in a vector loop or in its tail. Ranks with different layouts would
//! then disagree, so arithmetic returns one canonical NaN.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// An op on elements of type `T`.
pub(super) trait Rule<T: Pod> {
    fn one(left: T, right: T) -> T;

    /// A result that is quicker in scalar code, and whether it may differ from that of `one`.
    #[inline(always)]
    fn hasty(left: T, right: T) -> (T, bool) {
        (Self::one(left, right), false)
    }

    #[inline(always)]
    fn block<const N: usize>(mut left: [T; N], right: [T; N]) -> [T; N] {
        for i in 0..N {
            left[i] = Self::one(left[i], right[i]);
        }
        left
    }
}

pub(super) struct Sum;
pub(super) struct Product;
pub(super) struct Min;
pub(super) struct Max;
pub(super) struct And;
pub(super) struct Or;
pub(super) struct Xor;
pub(super) struct BitAnd;
pub(super) struct BitOr;
pub(super) struct BitXor;

macro_rules! rule {
    ($rule:ty: $($type:ty),+ => canonical $operator:tt) => {$(
        impl Rule<$type> for $rule {
            #[inline(always)]
            fn one(left: $type, right: $type) -> $type {
                (left $operator right).canonical()
            }

            #[inline(always)]
            fn hasty(left: $type, right: $type) -> ($type, bool) {
                (left $operator right, (left $operator right).is_nan())
            }
        }
    )+};
    ($rule:ty: $($type:ty),+ => |$left:pat_param, $right:pat_param| $body:expr) => {$(
        impl Rule<$type> for $rule {
            #[inline(always)]
            fn one($left: $type, $right: $type) -> $type {
                $body
            }
        }
    )+};
}

// Wrapping arithmetic and the logical ops do not depend on the sign, so signed types use these too.
rule!(Sum: u8, u16, u32, u64 => |a, b| a.wrapping_add(b));
rule!(Product: u8, u16, u32, u64 => |a, b| a.wrapping_mul(b));
rule!(And: u8, u16, u32, u64 => |a, b| ((a != 0) & (b != 0)).into());
rule!(Or: u8, u16, u32, u64 => |a, b| ((a | b) != 0).into());
rule!(Xor: u8, u16, u32, u64 => |a, b| ((a != 0) ^ (b != 0)).into());
rule!(BitAnd: u8 => |a, b| a & b);
rule!(BitOr: u8 => |a, b| a | b);
rule!(BitXor: u8 => |a, b| a ^ b);
rule!(Min: u8, u16, u32, u64, i8, i16, i32, i64 => |a, b| a.min(b));
rule!(Max: u8, u16, u32, u64, i8, i16, i32, i64 => |a, b| a.max(b));

rule!(Sum: f32, f64 => canonical +);
rule!(Product: f32, f64 => canonical *);
rule!(Min: f32, f64 => |a, b| if (a <= b) | a.is_nan() { a } else { b });
rule!(Max: f32, f64 => |a, b| if (a >= b) | a.is_nan() { a } else { b });
rule!(Product: [f32; 2], [f64; 2] => |[a, b], [c, d]| [(a * c - b * d).canonical(), (a * d + b * c).canonical()]);

trait Canonical {
    fn canonical(self) -> Self;
}

macro_rules! canonical {
    ($($type:ty),*) => {$(
        impl Canonical for $type {
            #[inline(always)]
            fn canonical(self) -> Self {
                // All ones is a quiet NaN, and costs a comparison and an `or`.
                Self::from_bits(self.to_bits() | if self.is_nan() { !0 } else { 0 })
            }
        }
    )*};
}

canonical!(f32, f64);

/// A rule for `f32`, applied to a 16-bit float and rounded once.
pub(super) struct Widened<R>(PhantomData<R>);

impl<R: Rule<f32>> Rule<f16> for Widened<R> {
    #[inline(always)]
    fn one(left: f16, right: f16) -> f16 {
        f16::from_f32(R::one(left.to_f32(), right.to_f32()))
    }

    /// `half` converts whole slices with the CPU's own instructions where it has them.
    #[inline(always)]
    fn block<const N: usize>(mut left: [f16; N], right: [f16; N]) -> [f16; N] {
        let (mut a, mut b) = ([0.0; N], [0.0; N]);
        left.convert_to_f32_slice(&mut a);
        right.convert_to_f32_slice(&mut b);
        left.convert_from_f32_slice(&R::block(a, b));
        left
    }
}

impl<R: Rule<f32>> Rule<bf16> for Widened<R> {
    #[inline(always)]
    fn one(left: bf16, right: bf16) -> bf16 {
        bf16::from_f32_const(R::one(left.to_f32_const(), right.to_f32_const()))
    }
}

/// A value and its index as they lie in the packed stream.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(super) struct Pair<V>(V, i32);

/// Minloc, or with `MAX` maxloc. A NaN beats any number, as it does in min and max.
pub(super) struct Loc<const MAX: bool>;

impl<V: Pod + PartialOrd, const MAX: bool> Rule<Pair<V>> for Loc<MAX> {
    #[inline(always)]
    fn one(left: Pair<V>, right: Pair<V>) -> Pair<V> {
        let (a, b) = (left.0, right.0);
        let is_nan = |value: V| value.partial_cmp(&value).is_none();
        let beats = |x: V, y: V| (if MAX { x > y } else { x < y }) || (is_nan(x) && !is_nan(y));
        if beats(a, b) || (!beats(b, a) && left.1 <= right.1) { left } else { right }
    }
}
