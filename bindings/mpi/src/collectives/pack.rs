//! `MPI_Pack` and `MPI_Unpack`. Both hosts' format is the plain stream, as zcoll's is.

use std::ffi::c_int;
use std::time::Instant;

use crate::calls::call::{Form, Kind};
use crate::calls::mode::{Mode, SETUP};
use crate::calls::reason::Reason;
use crate::calls::stats::{self, Outcome, Row};
use crate::data::block::Block;
use crate::data::types::Type;
use crate::host::inside::Inside;
use crate::host::{Handle, Host, Pointer, ask, clean, gpu};

/// The bytes up to which the host packs a type sooner than zcoll imports it. Such a type is imported when it comes again.
const TINY: i64 = 1024;

/// A buffer, a count and a type.
type Typed = (Pointer, i64, Handle);
/// A buffer and its length.
type Packed = (Pointer, i64);

#[inline]
pub unsafe fn convert<N: Copy + Into<i64> + TryFrom<i64>>(
    kind: Kind,
    typed: Typed,
    packed: Packed,
    position: *mut N,
    comm: Handle,
    on_host: &dyn Fn() -> c_int,
) -> c_int {
    let Some((_inside, host)) = Inside::enter().filter(|(_, host)| clean(comm) != host.comm_null) else {
        return on_host();
    };
    let start = SETUP.keeps_stats.then(Instant::now);
    // SAFETY: the program's promises.
    let taken = unsafe {
        position.as_mut().ok_or(Reason::Arguments).and_then(|position| take(host, kind, typed, packed, position))
    };
    let (outcome, code) =
        taken.map_or_else(|why| (Outcome::Passed(why), on_host()), |()| (Outcome::Handled("its kernels"), 0));
    if let Some(time) = start.map(|start| start.elapsed()) {
        // SAFETY: the call has found the type valid.
        let block = (code == 0).then(|| unsafe { Block::new(host, typed.1, typed.2) }).flatten();
        stats::record(Row::Call(kind, Form::Blocking, outcome), 1, block.map_or(0, |block| block.len()), time);
    }
    code
}

#[inline]
unsafe fn take<N: Copy + Into<i64> + TryFrom<i64>>(
    host: &Host,
    kind: Kind,
    typed: Typed,
    packed: Packed,
    position: &mut N,
) -> Result<(), Reason> {
    SETUP.admits(kind)?;
    match () {
        _ if SETUP.settings.is_none() => return Err(Reason::Settings),
        _ if gpu::may_have_memory() => return Err(Reason::Gpu),
        _ if SETUP.mode == Mode::Profile => return Err(Reason::Profile),
        // SAFETY: the handle is valid if it is not null.
        _ if Type::is_new(host, typed.2) && unsafe { is_tiny(host, typed) } => return Err(Reason::Tiny),
        _ => {}
    }
    // SAFETY: the handle is valid if it is not null.
    let (block, start) = (unsafe { Block::new(host, typed.1, typed.2) }.ok_or(Reason::Arguments)?, (*position).into());
    let is_valid = |&end: &i64| start >= 0 && end <= packed.1 && block.of.is_some() && !packed.0.is_null();
    // SAFETY: the handle is valid.
    unsafe { block.is_committed(host) }.then_some(()).ok_or(Reason::Arguments)?;
    let end = start.checked_add_unsigned(block.len() as u64).filter(is_valid).and_then(|end| N::try_from(end).ok());
    let end = end.filter(|_| !typed.0.is_null() || block.is_at_an_address()).ok_or(Reason::Arguments)?;
    // SAFETY: the stream fits its buffer.
    unsafe { block.convert(host, typed.0, packed.0.byte_add(start as usize), kind == Kind::Pack) }
        .ok_or(Reason::Layout)?;
    *position = end;
    Ok(())
}

/// Whether it is a few bytes on the host. Not every MPI can pack what is on a GPU.
unsafe fn is_tiny(host: &Host, (_, count, of): Typed) -> bool {
    // SAFETY: the handle is valid, since it is not null.
    let size = || ask(|size| unsafe { (host.mpi.Type_size_x)(of, size) });
    ![0, host.type_null].contains(&clean(of))
        && !zcoll::cuda::is_loaded()
        && size().is_some_and(|size| size.saturating_mul(count) <= TINY)
}
