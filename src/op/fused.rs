//! Reductions straight between layouts, which spare the copies through a scratch.
//!
//! Each pair of loops is compiled for each rule and instruction set, so only the common rules have them.

use bytemuck::Pod;

use super::Op;
use super::kernel::portable as flat;
use super::rules::*;
use crate::datatype::Primitive;
use crate::isa::Isa;

/// The result, the left operand and the right.
pub(crate) type Three<T> = [T; 3];

/// One loop: how often it goes round, and how far each of the three moves.
#[derive(Clone, Copy)]
pub(crate) struct Sweep {
    pub count: usize,
    pub steps: Three<isize>,
}

/// Both work on blocks of `len` bytes of whole elements, each with the contract of `Reducer::apply`.
#[derive(Clone, Copy)]
pub(crate) struct Fused {
    /// Two nested loops.
    pub grid: unsafe fn(at: Three<*mut u8>, len: usize, inner: Sweep, outer: Sweep),
    /// Block `i` is at `offsets[i]` for those of the three whose step is 0, and at `i` steps for the others.
    pub listed: unsafe fn(at: Three<*mut u8>, len: usize, offsets: &[isize], steps: Three<isize>),
}

#[inline(always)]
fn moved(at: Three<*mut u8>, by: Three<isize>) -> Three<*mut u8> {
    [0, 1, 2].map(|i| at[i].wrapping_offset(by[i]))
}

/// Short blocks go this many at a time, and all are loaded before any is stored.
const GROUP: usize = 4;

/// Reduces the `count` blocks that `next` gives, which have `N` elements, or with 0 any number.
#[inline(always)]
unsafe fn blocks<T: Pod, R: Rule<T>, const N: usize, const LANES: usize>(
    count: usize,
    len: usize,
    mut next: impl FnMut() -> Three<*mut u8>,
) {
    // SAFETY: the caller vouches for the blocks.
    unsafe {
        let reduce = |[_, left, right]: Three<*mut u8>, is_doubtful: &mut bool| {
            let (mut left, right) = (left.cast::<[T; N]>().read_unaligned(), right.cast::<[T; N]>().read_unaligned());
            // Pairs make a vector, and an odd element is left to scalar code.
            let odd = (N % 2 == 1).then(|| R::hasty(left[N - 1], right[N - 1]));
            left = R::block(left, right);
            if let Some((result, doubt)) = odd {
                (left[N - 1], *is_doubtful) = (result, *is_doubtful | doubt);
            }
            left
        };
        let groups = if N == 0 { 0 } else { count / GROUP };
        for _ in 0..groups {
            let (places @ [a, b, c, d], doubt) = ([next(), next(), next(), next()], &mut false);
            let results = [reduce(a, doubt), reduce(b, doubt), reduce(c, doubt), reduce(d, doubt)];
            if *doubt {
                for [to, left, right] in places {
                    with_care::<T, R>(to, left, right, size_of::<[T; N]>());
                }
                continue;
            }
            for i in 0..GROUP {
                places[i][0].cast::<[T; N]>().write_unaligned(results[i]);
            }
            // As in the flat loop, it keeps the compiler from gathering lanes.
            std::hint::black_box(());
        }
        for _ in groups * GROUP..count {
            let [to, left, right] = next();
            flat::<T, R, LANES>(to, left, right, if N == 0 { len } else { size_of::<[T; N]>() });
        }
    }
}

#[cold]
#[inline(never)]
unsafe fn with_care<T: Pod, R: Rule<T>>(to: *mut u8, left: *const u8, right: *const u8, len: usize) {
    // SAFETY: the caller vouches for the block.
    unsafe { flat::<T, R, 1>(to, left, right, len) }
}

#[inline(always)]
unsafe fn by_length<T: Pod, R: Rule<T>, const LANES: usize>(
    count: usize,
    len: usize,
    next: impl FnMut() -> Three<*mut u8>,
) {
    // SAFETY: the contract is passed on.
    unsafe {
        match len / size_of::<T>() {
            1 => blocks::<T, R, 1, LANES>(count, len, next),
            2 => blocks::<T, R, 2, LANES>(count, len, next),
            3 => blocks::<T, R, 3, LANES>(count, len, next),
            _ => blocks::<T, R, 0, LANES>(count, len, next),
        }
    }
}

#[inline(always)]
unsafe fn grid<T: Pod, R: Rule<T>, const LANES: usize>(
    mut row: Three<*mut u8>,
    len: usize,
    inner: Sweep,
    outer: Sweep,
) {
    for _ in 0..outer.count {
        let mut at = row;
        let next = || {
            let place = at;
            at = moved(at, inner.steps);
            place
        };
        // SAFETY: these are the blocks named.
        unsafe { by_length::<T, R, LANES>(inner.count, len, next) };
        row = moved(row, outer.steps);
    }
}

#[inline(always)]
unsafe fn listed<T: Pod, R: Rule<T>, const LANES: usize>(
    mut at: Three<*mut u8>,
    len: usize,
    offsets: &[isize],
    steps: Three<isize>,
) {
    let (masks, mut rest) = (steps.map(|step| -isize::from(step == 0)), offsets.as_ptr());
    // SAFETY: these are the blocks named, and `next` is called once for each offset.
    unsafe {
        let next = || {
            let (offset, start) = (*rest, at);
            (rest, at) = (rest.add(1), moved(at, [0, steps[1], steps[2]]));
            moved(start, [offset, offset & masks[1], offset & masks[2]])
        };
        by_length::<T, R, LANES>(offsets.len(), len, next);
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use super::*;

    #[target_feature(enable = "avx2")]
    pub unsafe fn grid<T: Pod, R: Rule<T>, const LANES: usize>(
        at: Three<*mut u8>,
        len: usize,
        inner: Sweep,
        outer: Sweep,
    ) {
        // SAFETY: the contract is the same.
        unsafe { super::grid::<T, R, LANES>(at, len, inner, outer) }
    }

    #[target_feature(enable = "avx2")]
    pub unsafe fn listed<T: Pod, R: Rule<T>, const LANES: usize>(
        at: Three<*mut u8>,
        len: usize,
        offsets: &[isize],
        steps: Three<isize>,
    ) {
        // SAFETY: the contract is the same.
        unsafe { super::listed::<T, R, LANES>(at, len, offsets, steps) }
    }
}

pub(super) fn select(op: &Op, primitive: Primitive, isa: Isa) -> Option<&'static Fused> {
    use Primitive::*;
    macro_rules! loops {
        ($type:ty, $rule:ty) => {{
            const LANES: usize = 64 / size_of::<$type>();
            match isa {
                Isa::Portable => &Fused { grid: grid::<$type, $rule, LANES>, listed: listed::<$type, $rule, LANES> },
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2(_) | Isa::Avx512(_) => {
                    &Fused { grid: avx2::grid::<$type, $rule, LANES>, listed: avx2::listed::<$type, $rule, LANES> }
                }
            }
        }};
    }
    Some(match (op, primitive) {
        (Op::Sum, F32 | C32) => loops!(f32, Sum),
        (Op::Sum, F64 | C64) => loops!(f64, Sum),
        (Op::Sum, I32 | U32) => loops!(u32, Sum),
        (Op::Sum, I64 | U64) => loops!(u64, Sum),
        (Op::Min, F64) => loops!(f64, Min),
        (Op::Max, F64) => loops!(f64, Max),
        _ => return None,
    })
}
