//! `ZCOLL_MPI=verify`: runs a call on zcoll and then on the host, and compares. The program gets the host's result.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use zcoll::{Op, Primitive, Result};

use super::plan::{CallState, Plan};
use crate::calls::stats;
use crate::data::ops::Reduction;
use crate::data::types::Flavour;
use crate::host::Host;
use crate::say::say;

#[cold]
pub unsafe fn run(
    host: &'static Host,
    plan: Plan,
    state: &mut CallState,
    on_host: &dyn Fn() -> c_int,
) -> Result<c_int> {
    // SAFETY: the program's promises. The output is written only where the call itself would write it.
    unsafe {
        let (before, input) = (plan.output.pack(host)?, plan.input.as_ref().unwrap_or(&plan.output).pack(host)?);
        plan.run(host, state)?;
        if !plan.writes {
            return Ok(on_host());
        }
        let ours = plan.output.pack(host)?;
        plan.output.unpack(host, &before)?;
        let (code, theirs) = (on_host(), plan.output.pack(host)?);
        let rounds =
            matches!(plan.reduction, Some(Reduction::BuiltIn(Op::Sum | Op::Product, _) | Reduction::ProgramsOwn(..)));
        let datatype = plan.output.blocks()[0].datatype(host, Flavour::Primitives).filter(|_| rounds);
        let ranks = state.comm.size() as f64;
        let difference = match datatype.and_then(|datatype| datatype.uniform()).map(|uniform| uniform.0) {
            Some(Primitive::F32 | Primitive::C32) => {
                differ::<f32>([&ours, &theirs, &input], ranks * f64::from(f32::EPSILON))
            }
            Some(Primitive::F64 | Primitive::C64) => differ::<f64>([&ours, &theirs, &input], ranks * f64::EPSILON),
            _ => ours.iter().zip(&theirs).position(|(a, b)| a != b),
        };
        if let Some(byte) = difference.filter(|_| code == 0) {
            stats::MISMATCHES.fetch_add(1, Relaxed);
            let (name, rank, len) = (plan.kind.name(), state.comm.rank(), ours.len());
            say(format_args!(
                "verify: in {name}, rank {rank} gets another result than the host's, from packed byte {byte} of {len}"
            ));
        }
        Ok(code)
    }
}

/// The first byte at which two results differ by more than the order of combining explains.
/// Terms may cancel, so the allowance goes by the largest of them that this rank can see.
fn differ<T: bytemuck::Pod + Into<f64>>(streams: [&[u8]; 3], epsilon: f64) -> Option<usize> {
    let [ours, theirs, input] = streams
        .map(|stream| bytemuck::pod_collect_to_vec::<_, T>(stream).into_iter().map(T::into).collect::<Vec<f64>>());
    let scale =
        theirs.iter().chain(&input).filter(|value| value.is_finite()).fold(0.0, |scale, value| value.abs().max(scale));
    let is_near =
        |(a, b): (&f64, &f64)| a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= 16.0 * epsilon * scale;
    ours.iter().zip(&theirs).position(|pair| !is_near(pair)).map(|index| index * size_of::<T>())
}
