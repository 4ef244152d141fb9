//! The arithmetic of a mean, whose sum need not fit the type that the mean itself does.
//!
//! Each number has a wide form, of twice its size, in which no sum over the ranks overflows. For `f16` and `bf16`
//! that is an `f32`, which also keeps a long sum from losing its low bits. For `f32` and `f64` it is a pair: the
//! number itself if it is safe to sum, or else a scaled copy beside a zero. So a safe number gives the same bits in
//! either form.

use std::ops::Range;

use half::{bf16, f16};

use super::Op;
use crate::datatype::{Makeup, Message, Primitive, Region};
use crate::error::{Result, refuse};

/// The loops for one kind of real. `ranks` is the size of the communicator, and `terms` how many were summed.
pub(crate) struct Mean {
    /// What the wide form is made of.
    pub wide: Primitive,
    /// Writes the wide form of a range of the stream.
    pub widen: fn(&Region, Range<usize>, &mut [u8], usize),
    /// Writes the means of wide sums into the stream, from a position.
    pub narrow: fn(&[u8], &Region, usize, Count),
    /// For the types that can usually be summed as they are.
    pub plain: Option<Plain>,
}

pub(crate) struct Plain {
    /// Whether no sum of these numbers with others that are safe can overflow.
    pub is_safe: fn(&Region, usize) -> bool,
    pub divide: fn(&Region, usize),
}

#[derive(Clone, Copy)]
pub(crate) struct Count {
    pub ranks: usize,
    pub terms: usize,
}

/// Numbers pass through a buffer of this many bytes, which stays in the first cache.
const PIECE: usize = 4 << 10;

/// A power of two, so that dividing by it is exact. It leaves room for the rounding of a sum too.
fn scale(ranks: usize) -> f64 {
    2.0 * ranks.next_power_of_two() as f64
}

fn widen<T: bytemuck::Pod, W: bytemuck::Pod>(from: &Region, range: Range<usize>, to: &mut [u8], wide: impl Fn(T) -> W) {
    let mut buffer = [0u8; PIECE];
    for (start, to) in range.step_by(PIECE).zip(to.chunks_mut(2 * PIECE)) {
        let piece = &mut buffer[..to.len() / 2];
        from.pack(start, piece);
        for (number, to) in piece.chunks_exact(size_of::<T>()).zip(to.chunks_exact_mut(size_of::<W>())) {
            to.copy_from_slice(bytemuck::bytes_of(&wide(bytemuck::pod_read_unaligned(number))));
        }
    }
}

fn narrow<T: bytemuck::Pod, W: bytemuck::Pod>(from: &[u8], to: &Region, start: usize, mean: impl Fn(W) -> T) {
    let mut buffer = [0u8; PIECE];
    for (start, from) in (start..).step_by(PIECE).zip(from.chunks(2 * PIECE)) {
        let piece = &mut buffer[..from.len() / 2];
        for (sum, to) in from.chunks_exact(size_of::<W>()).zip(piece.chunks_exact_mut(size_of::<T>())) {
            to.copy_from_slice(bytemuck::bytes_of(&mean(bytemuck::pod_read_unaligned(sum))));
        }
        to.unpack(start, piece);
    }
}

/// Shows `visit` the numbers a piece at a time, and stores each piece for which it returns `true`.
fn each_piece<T: bytemuck::Pod>(numbers: &Region, mut visit: impl FnMut(&mut [T]) -> bool) {
    let mut buffer = [0u64; PIECE / 8];
    for start in (0..numbers.len()).step_by(PIECE) {
        let piece = &mut bytemuck::bytes_of_mut(&mut buffer)[..PIECE.min(numbers.len() - start)];
        numbers.pack(start, piece);
        if visit(bytemuck::cast_slice_mut(piece)) {
            numbers.unpack(start, piece);
        }
    }
}

macro_rules! short {
    ($type:ty) => {
        Mean {
            wide: Primitive::F32,
            widen: |from, range, to, ranks| {
                let shrink = (1.0 / scale(ranks)) as f32;
                widen(from, range, to, |number: $type| number.to_f32() * shrink)
            },
            narrow: |from, to, start, Count { ranks, terms }| {
                let divisor = (terms as f64 / scale(ranks)) as f32;
                narrow(from, to, start, |sum: f32| <$type>::from_f32(sum / divisor))
            },
            plain: None,
        }
    };
}

macro_rules! long {
    ($type:ty, $primitive:ident) => {{
        /// Infinities and NaNs sum rightly as they are.
        fn is_huge(number: $type, limit: $type) -> bool {
            (number.abs() > limit) & (number.abs() <= <$type>::MAX)
        }
        Mean {
            wide: Primitive::$primitive,
            widen: |from, range, to, ranks| {
                let scale = scale(ranks) as $type;
                let limit = <$type>::MAX / scale;
                widen(from, range, to, |it: $type| if is_huge(it, limit) { [0.0, it / scale] } else { [it, 0.0] })
            },
            narrow: |from, to, start, Count { ranks, terms }| {
                let (scale, terms) = (scale(ranks) as $type, terms as $type);
                narrow(from, to, start, |[safe, scaled]: [$type; 2]| match scaled == 0.0 || !safe.is_finite() {
                    true => safe / terms,
                    // Rounding must not carry a mean of finite numbers past the largest.
                    false => ((scaled + safe / scale) / terms * scale).clamp(<$type>::MIN, <$type>::MAX),
                })
            },
            plain: Some(Plain {
                is_safe: |numbers, ranks| {
                    let (limit, mut has_huge) = (<$type>::MAX / scale(ranks) as $type, false);
                    each_piece(numbers, |piece: &mut [$type]| {
                        piece.iter().for_each(|&number| has_huge |= is_huge(number, limit));
                        false
                    });
                    !has_huge
                },
                divide: |sums, terms| {
                    each_piece(sums, |piece: &mut [$type]| {
                        piece.iter_mut().for_each(|sum| *sum /= terms as $type);
                        true
                    })
                },
            }),
        }
    }};
}

impl Mean {
    pub(super) fn of(primitive: Primitive) -> Option<&'static Self> {
        Some(match primitive {
            Primitive::F16 => &const { short!(f16) },
            Primitive::Bf16 => &const { short!(bf16) },
            Primitive::F32 | Primitive::C32 => &const { long!(f32, F32) },
            Primitive::F64 | Primitive::C64 => &const { long!(f64, F64) },
            _ => return None,
        })
    }

    /// For a mean of `input`, which goes to `output` on this rank if anywhere.
    #[cold]
    pub fn between(input: &Message, output: Option<&Message>) -> Result<&'static Self> {
        let primitive = match input.makeup {
            Makeup::Nothing => Primitive::F32,
            Makeup::Only(_) if output.is_some_and(|output| output.len() > 0 && output.makeup != input.makeup) => {
                refuse!(Argument, "the output of a mean has to be the same kind of number as its input")
            }
            Makeup::Only(primitive) => primitive,
            Makeup::Mixed => refuse!(Argument, "mean needs a datatype of one primitive, and this one has several"),
        };
        Self::of(primitive).ok_or_else(|| Op::Mean.undefined_on(primitive))
    }
}
