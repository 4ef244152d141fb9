//! Non-blocking and persistent calls.

use std::ffi::c_int;

use zcoll::{Call, Error, Request, Result};

use crate::comm::{inner, zcoll_comm};
use crate::messages::{report, zcoll_received};
use crate::status::{array, create, given, guard, zcoll_status};

/// A call that goes on in the background. Each call `zcoll_X` has a form `zcoll_iX` that makes a request and starts
/// it, and a form `zcoll_X_init` that only makes it. The buffers are the request's from a start until it has
/// finished, and stay allocated until it is freed. Types, parts and ops may be freed at once.
pub struct zcoll_request(Bare);

/// The program owns the buffers.
type Bare = Request<Vec<u8>, 0>;

/// The index that zcoll_wait_any() gives if no request is running.
pub const ZCOLL_NONE: i64 = -1;

/// Exports each call as a blocking, a non-blocking and a persistent function.
macro_rules! calls {
    ($($(#[$doc:meta])* $name:ident $started:ident $init:ident($($argument:ident: $type:ty),*) $call:block)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(comm: Option<&mut zcoll_comm>, $($argument: $type),*) -> zcoll_status {
            #[allow(unused_unsafe)]
            // SAFETY: the crate's contract.
            unsafe { guard(|| inner(comm)?.run($call).map(drop)) }
        }

        calls!($started $init($($argument: $type),*) $call only);
    )*};
    ($started:ident $init:ident($($argument:ident: $type:ty),*) $call:block only) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $started(comm: Option<&mut zcoll_comm>, $($argument: $type,)* out: *mut *mut zcoll_request) -> zcoll_status {
            // SAFETY: the crate's contract.
            unsafe { request(comm, true, out, || Ok($call)) }
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $init(comm: Option<&mut zcoll_comm>, $($argument: $type,)* out: *mut *mut zcoll_request) -> zcoll_status {
            // SAFETY: the crate's contract.
            unsafe { request(comm, false, out, || Ok($call)) }
        }
    };
}
pub(crate) use calls;

pub unsafe fn request(
    comm: Option<&mut zcoll_comm>,
    starts: bool,
    out: *mut *mut zcoll_request,
    call: impl FnOnce() -> Result<Call<'static>>,
) -> zcoll_status {
    let make = || {
        let comm = inner(comm)?;
        let mut request = comm.prepare([], |[]| call());
        // Either reports a refusal.
        if starts {
            request.start(comm)?
        } else {
            request.test().map(drop)?
        }
        Ok(zcoll_request(request))
    };
    // SAFETY: the crate's contract.
    unsafe { create(out, make) }
}

fn given_request(request: Option<&mut zcoll_request>) -> Result<&mut Bare> {
    Ok(&mut given(request, "the request")?.0)
}

/// The requests of a list that are not null, and their indices.
unsafe fn listed<'a>(count: usize, list: *const *mut zcoll_request) -> Result<(Vec<usize>, Vec<&'a mut Bare>)> {
    // SAFETY: the crate's contract.
    let list = unsafe { array(list, count) }?;
    let mut sorted: Vec<_> = list.iter().filter(|request| !request.is_null()).collect();
    sorted.sort_unstable();
    if sorted.windows(2).any(|pair| pair[0] == pair[1]) {
        return Err(Error::Argument("the list has a request twice; give each once".into()));
    }
    // SAFETY: the crate's contract, and no two are the same.
    Ok(list.iter().enumerate().filter_map(|(index, it)| Some((index, &mut unsafe { it.as_mut() }?.0))).unzip())
}

/// Starts a request that is not running, on the communicator that made it.
/// All ranks start a communicator's collectives in the same order.
#[unsafe(no_mangle)]
pub extern "C" fn zcoll_start(comm: Option<&mut zcoll_comm>, request: Option<&mut zcoll_request>) -> zcoll_status {
    guard(|| given_request(request)?.start(inner(comm)?))
}

/// Waits for a request, which can then be started again or freed. `received` may be NULL, here and below.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_wait(
    request: Option<&mut zcoll_request>,
    received: *mut zcoll_received,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    guard(|| given_request(request)?.wait().map(|status| unsafe { report(status, received) }))
}

/// Does as zcoll_wait() if that need not wait, and sets `is_over` to whether it did.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_test(
    request: Option<&mut zcoll_request>,
    is_over: *mut c_int,
    received: *mut zcoll_received,
) -> zcoll_status {
    guard(|| {
        let is_over = given(std::ptr::NonNull::new(is_over), "the place for the result")?;
        let outcome = given_request(request)?.test();
        // SAFETY: the crate's contract.
        unsafe {
            is_over.write((!matches!(outcome, Ok(None))).into());
            outcome.map(|status| status.into_iter().for_each(|status| report(status, received)))
        }
    })
}

/// Waits for every request of a list that is not NULL, and returns the first error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_wait_all(count: usize, requests: *const *mut zcoll_request) -> zcoll_status {
    // SAFETY: the crate's contract.
    guard(|| zcoll::wait_all(&mut unsafe { listed(count, requests) }?.1).map(drop))
}

/// Waits for one running request of a list, and gives its index, also if it has failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_wait_any(
    count: usize,
    requests: *const *mut zcoll_request,
    index: *mut i64,
    received: *mut zcoll_received,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let index = given(std::ptr::NonNull::new(index), "the place for the result")?;
        index.write(ZCOLL_NONE);
        let (indices, mut requests) = listed(count, requests)?;
        let Some((nth, outcome)) = zcoll::wait_any(&mut requests) else { return Ok(()) };
        index.write(indices[nth] as i64);
        outcome.map(|status| report(status, received))
    })
}

/// Frees a request, or does nothing with NULL. One that is running is waited for, but an unmatched receive is taken back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_request_free(request: *mut zcoll_request) {
    // SAFETY: the crate's contract.
    let request = (!request.is_null()).then(|| unsafe { Box::from_raw(request) });
    // The buffers are the program's, so this has to wait even within an op.
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| request.map(|request| request.0.into_buffers())));
}
