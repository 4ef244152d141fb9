//! The division that turns a sum into a mean.

use std::ops::ControlFlow;

use half::{bf16, f16};

use super::Op;
use crate::datatype::{Makeup, Message, Primitive, Region};
use crate::error::{Result, refuse};

/// Divides each number of a call's output by a number of ranks.
pub(crate) type Divider = fn(&Region, usize);

fn each<T>(output: &Region, change: impl Fn(T) -> T) {
    output.each_run(0..output.len(), |at, len| {
        for index in 0..len / size_of::<T>() {
            // SAFETY: the region is a destination of `T`s alone, so its runs are whole ones, and any bits are a float.
            unsafe {
                let at = at.cast::<T>().add(index);
                at.write_unaligned(change(at.read_unaligned()));
            }
        }
        ControlFlow::Continue(())
    });
}

pub(super) fn divider(primitive: Primitive) -> Option<Divider> {
    Some(match primitive {
        Primitive::F16 => |sums, ranks| each(sums, |sum: f16| f16::from_f32(sum.to_f32() / ranks as f32)),
        Primitive::Bf16 => |sums, ranks| each(sums, |sum: bf16| bf16::from_f32(sum.to_f32() / ranks as f32)),
        Primitive::F32 | Primitive::C32 => |sums, ranks| each(sums, |sum: f32| sum / ranks as f32),
        Primitive::F64 | Primitive::C64 => |sums, ranks| each(sums, |sum: f64| sum / ranks as f64),
        _ => return None,
    })
}

/// The divider for the result of a mean of `input`, which goes to `output` on this rank if anywhere.
#[cold]
pub(crate) fn divider_for(input: &Message, output: Option<&Message>) -> Result<Divider> {
    match input.makeup {
        Makeup::Nothing => Ok(|_, _| ()),
        Makeup::Only(_) if output.is_some_and(|output| output.len() > 0 && output.makeup != input.makeup) => {
            refuse!(Argument, "the output of a mean has to be the same kind of number as its input")
        }
        Makeup::Only(primitive) => divider(primitive).ok_or_else(|| Op::Mean.undefined_on(primitive)),
        Makeup::Mixed => refuse!(Argument, "mean needs a datatype of one primitive, and this one has several"),
    }
}
