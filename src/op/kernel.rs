//! One loop, compiled for each rule and instruction set.

use bytemuck::Pod;
use half::{bf16, f16};

use super::Op;
use super::rules::*;
use crate::datatype::Primitive;
use crate::isa::Isa;

/// `to = left op right` over a number of bytes. The contract is that of `Reducer::apply`.
pub(super) type Kernel = unsafe fn(*mut u8, *const u8, *const u8, usize);

/// Whole blocks are loaded before any is stored, so the compiler can vectorise although `to` may
/// be an operand.
#[inline(always)]
pub(super) unsafe fn portable<T: Pod, R: Rule<T>, const N: usize>(
    to: *mut u8,
    left: *const u8,
    right: *const u8,
    len: usize,
) {
    let (to, left, right, count) = (to.cast::<T>(), left.cast::<T>(), right.cast::<T>(), len / size_of::<T>());
    let mut i = 0;
    // SAFETY: every access is unaligned and within the `count` elements that the caller vouches for.
    unsafe {
        while i + N <= count {
            let (a, b) =
                (left.add(i).cast::<[T; N]>().read_unaligned(), right.add(i).cast::<[T; N]>().read_unaligned());
            to.add(i).cast::<[T; N]>().write_unaligned(R::block(a, b));
            i += N;
            // Without this the compiler vectorises across blocks, by gathering lanes, which is three times slower.
            std::hint::black_box(());
        }
        while N > 4 && i + 4 <= count {
            let (a, b) =
                (left.add(i).cast::<[T; 4]>().read_unaligned(), right.add(i).cast::<[T; 4]>().read_unaligned());
            to.add(i).cast::<[T; 4]>().write_unaligned(R::block(a, b));
            i += 4;
        }
        // The compiler would otherwise prepare a long vector loop for the last three.
        for i in (i..count).take(N.min(4)) {
            to.add(i).write_unaligned(R::one(left.add(i).read_unaligned(), right.add(i).read_unaligned()));
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn avx2<T: Pod, R: Rule<T>, const N: usize>(to: *mut u8, left: *const u8, right: *const u8, len: usize) {
    // SAFETY: the contract is the same.
    unsafe { portable::<T, R, N>(to, left, right, len) }
}

/// The kernel of a built-in op, if MPI defines the op on that primitive.
#[inline]
pub(super) fn select(op: &Op, primitive: Primitive, isa: Isa) -> Option<Kernel> {
    use Primitive::*;
    macro_rules! kernel {
        ($type:ty, $rule:ty) => {
            kernel!($type, $rule, { 64 / size_of::<$type>() })
        };
        ($type:ty, $rule:ty, $lanes:expr) => {
            match isa {
                Isa::Portable => portable::<$type, $rule, $lanes> as Kernel,
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2(_) | Isa::Avx512(_) => avx2::<$type, $rule, $lanes> as Kernel,
            }
        };
    }
    macro_rules! table {
        ($rule:ty: $($primitives:pat => $type:ty),+ $(; $halves:ty)?) => {
            match primitive {
                $($primitives => kernel!($type, $rule),)+
                $(F16 => kernel!(f16, $halves, 128), Bf16 => kernel!(bf16, $halves),)?
                _ => return None,
            }
        };
    }
    macro_rules! ordering {
        ($rule:ty) => {
            table!($rule: I8 => i8, I16 => i16, I32 => i32, I64 => i64, U8 => u8, U16 => u16, U32 => u32, U64 => u64,
                F32 => f32, F64 => f64; Widened<$rule>)
        };
    }
    macro_rules! logical {
        ($rule:ty) => {
            table!($rule: Bool | I8 | U8 => u8, I16 | U16 => u16, I32 | U32 => u32, I64 | U64 => u64)
        };
    }
    macro_rules! bitwise {
        ($rule:ty) => {
            table!($rule: Byte | I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64 => u8)
        };
    }
    macro_rules! located {
        ($rule:ty) => {
            table!($rule: F32I32 => Pair<f32>, F64I32 => Pair<f64>, I64I32 => Pair<i64>, I32I32 => Pair<i32>,
                I16I32 => Pair<i16>)
        };
    }
    Some(match op {
        Op::Sum => table!(Sum: I8 | U8 => u8, I16 | U16 => u16, I32 | U32 => u32, I64 | U64 => u64,
            F32 | C32 => f32, F64 | C64 => f64; Widened<Sum>),
        Op::Product => table!(Product: I8 | U8 => u8, I16 | U16 => u16, I32 | U32 => u32, I64 | U64 => u64,
            F32 => f32, F64 => f64, C32 => [f32; 2], C64 => [f64; 2]; Widened<Product>),
        Op::Min => ordering!(Min),
        Op::Max => ordering!(Max),
        Op::LogicalAnd => logical!(And),
        Op::LogicalOr => logical!(Or),
        Op::LogicalXor => logical!(Xor),
        Op::BitAnd => bitwise!(BitAnd),
        Op::BitOr => bitwise!(BitOr),
        Op::BitXor => bitwise!(BitXor),
        Op::MinLoc => located!(Loc<false>),
        Op::MaxLoc => located!(Loc<true>),
        Op::User(_) | Op::Replace | Op::NoOp | Op::Mean => return None,
    })
}
