//! The built-in ops, and the program's own.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock};

use zcoll::{Datatype, Error, Op, RecvConvertor, Result, SendConvertor};

use crate::status::{given, guard, zcoll_status};
use crate::types::{datatype, zcoll_type};

/// One of the `ZCOLL_OP_` constants, which work on any type of one primitive, or what zcoll_op_new() gave.
pub type zcoll_op = u32;
pub const ZCOLL_OP_SUM: zcoll_op = 0;
pub const ZCOLL_OP_PRODUCT: zcoll_op = 1;
pub const ZCOLL_OP_MIN: zcoll_op = 2;
pub const ZCOLL_OP_MAX: zcoll_op = 3;
pub const ZCOLL_OP_LOGICAL_AND: zcoll_op = 4;
pub const ZCOLL_OP_LOGICAL_OR: zcoll_op = 5;
pub const ZCOLL_OP_LOGICAL_XOR: zcoll_op = 6;
pub const ZCOLL_OP_BIT_AND: zcoll_op = 7;
pub const ZCOLL_OP_BIT_OR: zcoll_op = 8;
pub const ZCOLL_OP_BIT_XOR: zcoll_op = 9;
pub const ZCOLL_OP_MINLOC: zcoll_op = 10;
pub const ZCOLL_OP_MAXLOC: zcoll_op = 11;
/// For windows only, as is the next.
pub const ZCOLL_OP_REPLACE: zcoll_op = 12;
pub const ZCOLL_OP_NO_OP: zcoll_op = 13;

/// Sets `right[i]` to `left[i]` combined with `right[i]`, for `count` elements. The left ones are from lower ranks.
pub type zcoll_op_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, left: *const c_void, right: *mut c_void, count: usize)>;

static OWN: RwLock<BTreeMap<zcoll_op, Op>> = RwLock::new(BTreeMap::new());
static NEXT: AtomicU32 = AtomicU32::new(1 << 10);

fn unknown(op: zcoll_op) -> Error {
    Error::Argument(format!(
        "there is no op {op}; use a ZCOLL_OP_ constant, or one from zcoll_op_new that is not freed"
    ))
}

#[inline]
pub fn chosen(op: zcoll_op) -> Result<Op> {
    Ok(match op {
        ZCOLL_OP_SUM => Op::Sum,
        ZCOLL_OP_PRODUCT => Op::Product,
        ZCOLL_OP_MIN => Op::Min,
        ZCOLL_OP_MAX => Op::Max,
        ZCOLL_OP_LOGICAL_AND => Op::LogicalAnd,
        ZCOLL_OP_LOGICAL_OR => Op::LogicalOr,
        ZCOLL_OP_LOGICAL_XOR => Op::LogicalXor,
        ZCOLL_OP_BIT_AND => Op::BitAnd,
        ZCOLL_OP_BIT_OR => Op::BitOr,
        ZCOLL_OP_BIT_XOR => Op::BitXor,
        ZCOLL_OP_MINLOC => Op::MinLoc,
        ZCOLL_OP_MAXLOC => Op::MaxLoc,
        ZCOLL_OP_REPLACE => Op::Replace,
        ZCOLL_OP_NO_OP => Op::NoOp,
        _ => OWN.read().unwrap_or_else(PoisonError::into_inner).get(&op).cloned().ok_or_else(|| unknown(op))?,
    })
}

/// Shows `combine` two packed operands as arrays of `element`, aligned as malloc would.
fn as_arrays(
    element: &Datatype,
    left: &[u8],
    right: &mut [u8],
    combine: impl Fn(&[u8], &mut [u8], usize),
) -> Result<()> {
    let count = left.len() / element.size();
    let len = count * element.extent() as usize;
    let mut room = vec![0u8; 2 * len + 32];
    let start = room.as_ptr().align_offset(16);
    let (first, second) = room[start..].split_at_mut(len.next_multiple_of(16));
    RecvConvertor::new(element.view_mut_at(first, 0, count)?).process(left, 0)?;
    RecvConvertor::new(element.view_mut_at(second, 0, count)?).process(right, 0)?;
    combine(first, second, count);
    SendConvertor::new(element.view_at(second, 0, count)?).process(right, 0)
}

/// An op from an associative function, on elements of up to 8 KiB whose data lies between 0 and their extent.
/// The function runs only on a thread that is in a call of zcoll's, and cannot make one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_op_new(
    function: zcoll_op_fn,
    context: *mut c_void,
    element: Option<&zcoll_type>,
    is_commutative: c_int,
    out: *mut zcoll_op,
) -> zcoll_status {
    guard(|| {
        let (function, element) = (given(function, "the function")?, datatype(element)?.clone());
        let (out, span) = (given(std::ptr::NonNull::new(out), "the place for the result")?, element.layout(1)?.span());
        if element.size() == 0 || span.start < 0 || span.end > element.extent() || element.layout(1)?.overlaps()? {
            return Err(Error::Argument("an op's element needs data, each byte once, between 0 and its extent".into()));
        }
        let context = context.expose_provenance();
        let op = Op::on_bytes(element.size(), is_commutative != 0, move |left, right| {
            // SAFETY: the crate's contract, and both arrays hold `count` elements.
            let combine = |left: &[u8], right: &mut [u8], count| unsafe {
                function(
                    std::ptr::with_exposed_provenance_mut(context),
                    left.as_ptr().cast(),
                    right.as_mut_ptr().cast(),
                    count,
                )
            };
            as_arrays(&element, left, right, combine).expect("the elements fit their extent");
        });
        let code = NEXT.fetch_update(Relaxed, Relaxed, |code| code.checked_add(1));
        let code = code.map_err(|_| Error::System("the process has used up its op codes; reuse ops".into()))?;
        OWN.write().unwrap_or_else(PoisonError::into_inner).insert(code, op);
        // SAFETY: the crate's contract.
        unsafe { out.write(code) };
        Ok(())
    })
}

/// Frees what zcoll_op_new() gave. Requests that use the op keep it.
#[unsafe(no_mangle)]
pub extern "C" fn zcoll_op_free(op: zcoll_op) -> zcoll_status {
    guard(|| OWN.write().unwrap_or_else(PoisonError::into_inner).remove(&op).map(drop).ok_or_else(|| unknown(op)))
}
