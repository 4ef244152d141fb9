//! The float type of the slice under a layout, so that its numbers are not reduced as another kind.

use std::any::TypeId;

use half::{bf16, f16};
use num_complex::Complex;

use super::{Makeup, Message, Primitive};
use crate::error::{Error, Result};

/// The reals that `T` is made of, if it is a float, a complex number, or a short array of either.
/// Any other type may stand for any bytes.
#[inline]
pub(crate) fn reals_of<T: 'static>() -> Option<Primitive> {
    macro_rules! is_made_of {
        ($($number:ty),*) => {
            $(is_made_of!(@ $number, 1 2 3 4 5 6 7 8 9 12 16 32 64))||*
        };
        (@ $number:ty, $($len:literal)*) => {
            TypeId::of::<T>() == TypeId::of::<$number>() $(|| TypeId::of::<T>() == TypeId::of::<[$number; $len]>())*
        };
    }
    match align_of::<T>() {
        2 if is_made_of!(f16) => Some(Primitive::F16),
        2 if is_made_of!(bf16) => Some(Primitive::Bf16),
        4 if is_made_of!(f32, Complex<f32>) => Some(Primitive::F32),
        8 if is_made_of!(f64, Complex<f64>) => Some(Primitive::F64),
        _ => None,
    }
}

impl Message<'_> {
    /// Notes the type of the slice that it lies in.
    #[inline]
    pub(super) fn over<T: 'static>(self) -> Self {
        Self { backing: reals_of::<T>(), ..self }
    }

    /// Fails if its numbers are not those of its slice, so that reducing them would give garbage.
    #[inline]
    pub fn check_backing(&self) -> Result<()> {
        match (self.makeup, self.backing) {
            (Makeup::Only(number), Some(reals)) if number != reals => check_numbers(number, reals),
            _ => Ok(()),
        }
    }
}

#[cold]
pub(crate) fn check_numbers(number: Primitive, reals: Primitive) -> Result<()> {
    use Primitive::*;
    let is_fit = match number {
        C32 => reals == F32,
        C64 => reals == F64,
        // Plain bytes are no number, and a pair's index has no float type to lie in.
        _ => number == reals || number == Byte || number.paired_value() == Some(reals),
    };
    let refusal = || {
        format!(
            "a layout of {number} over a slice of {reals} cannot be reduced; give both one type, or use a slice of bytes"
        )
    };
    if is_fit { Ok(()) } else { Err(Error::Argument(refusal())) }
}
