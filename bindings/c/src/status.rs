//! Errors as codes and messages, and the checks of pointers.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use zcoll::{Error, Result};

/// How a call went. The first four errors send nothing, and leave a communicator usable.
#[repr(C)]
#[allow(clippy::enum_variant_names, reason = "C has one namespace")]
#[derive(Clone, Copy)]
pub enum zcoll_status {
    ZcollOk = 0,
    ZcollErrorArgument = 1,
    /// The arguments or the text describe no type.
    ZcollErrorDatatype = 2,
    ZcollErrorOutOfBounds = 3,
    /// A layout that would be written names some byte twice.
    ZcollErrorOverlap = 4,
    ZcollErrorSetting = 5,
    ZcollErrorStartup = 6,
    ZcollErrorDevice = 7,
    ZcollErrorOffload = 8,
    ZcollErrorSystem = 9,
    /// A rank has died or left. zcoll_comm_shrink() gives a communicator of the others.
    ZcollErrorRankLost = 10,
    /// Ranks made calls that do not go together.
    ZcollErrorMismatch = 11,
    ZcollErrorTimeout = 12,
    /// The communicator was failed by an error elsewhere.
    ZcollErrorFailed = 13,
    /// A fault in zcoll itself.
    ZcollErrorInternal = 14,
}

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

/// The cause of this thread's last error, and its cure. It is valid until the thread's next error.
#[unsafe(no_mangle)]
pub extern "C" fn zcoll_last_error() -> *const c_char {
    LAST.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an exported function. No panic gets past it.
#[inline]
pub fn guard(work: impl FnOnce() -> Result<()>) -> zcoll_status {
    use zcoll_status::*;
    let (status, message) = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return ZcollOk,
        Err(_) => (ZcollErrorInternal, "zcoll has met a fault of its own; report what it printed".to_owned()),
        Ok(Err(error)) => {
            let status = match error {
                Error::Argument(_) => ZcollErrorArgument,
                Error::Datatype(_) | Error::Notation { .. } => ZcollErrorDatatype,
                Error::OutOfBounds { .. } => ZcollErrorOutOfBounds,
                Error::Overlap => ZcollErrorOverlap,
                Error::Setting(_) => ZcollErrorSetting,
                Error::Startup(_) => ZcollErrorStartup,
                Error::Device(_) | Error::NoVerbs(_) => ZcollErrorDevice,
                Error::Offload(_) => ZcollErrorOffload,
                Error::System(_) => ZcollErrorSystem,
                Error::RankLost { .. } => ZcollErrorRankLost,
                Error::Mismatch(_) => ZcollErrorMismatch,
                Error::Timeout(_) => ZcollErrorTimeout,
                _ => ZcollErrorFailed,
            };
            (status, error.to_string())
        }
    };
    let _ = LAST.try_with(|last| last.replace(CString::new(message.replace('\0', " ")).unwrap_or_default()));
    status
}

/// What a pointer argument points to.
#[inline]
pub fn given<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Error::Argument(format!("{name} is NULL")))
}

pub unsafe fn array<'a, T>(start: *const T, len: usize) -> Result<&'a [T]> {
    given((len == 0 || !start.is_null()).then_some(()), "an array")?;
    // SAFETY: the crate's contract.
    Ok(if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } })
}

/// Stores a new object through `out`, or null if it cannot be made.
pub unsafe fn create<T>(out: *mut *mut T, make: impl FnOnce() -> Result<T>) -> zcoll_status {
    guard(|| {
        given((!out.is_null()).then_some(()), "the place for the result")?;
        // SAFETY: the crate's contract.
        unsafe {
            out.write(std::ptr::null_mut());
            out.write(Box::into_raw(Box::new(make()?)));
        }
        Ok(())
    })
}

pub unsafe fn destroy<T>(object: *mut T) {
    // SAFETY: it came from `create`, and is not used again.
    let object = (!object.is_null()).then(|| unsafe { Box::from_raw(object) });
    let _ = catch_unwind(AssertUnwindSafe(|| drop(object)));
}
