//! UCC's out-of-band allgather, served by a closure.

use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::sys::*;
use crate::error::{Error, Result};
use crate::offload::Allgather;

/// UCC keeps a pointer to it for as long as the context or team lives.
pub(super) struct Exchange {
    size: usize,
    /// A `Serving`, during [`serve`](Self::serve).
    serving: AtomicPtr<c_void>,
}

struct Serving<'a> {
    allgather: Allgather<'a>,
    /// Whether an exchange has ended. UCC goes on with its own progress until then.
    is_done: &'a mut dyn FnMut() -> bool,
    error: Option<Error>,
}

impl Exchange {
    pub fn new(size: usize) -> Box<Self> {
        Box::new(Self { size, serving: AtomicPtr::default() })
    }

    pub fn describe(&self, rank: usize) -> ucc_oob_coll_t {
        unsafe extern "C" fn free(_request: *mut c_void) -> ucc_status_t {
            UCC_OK
        }
        ucc_oob_coll_t {
            allgather: Some(allgather),
            req_test: Some(test),
            req_free: Some(free),
            coll_info: std::ptr::from_ref(self).cast_mut().cast(),
            n_oob_eps: self.size as u32,
            oob_ep: rank as u32,
        }
    }

    /// Runs `work`, during which UCC may exchange on this thread. An error of the exchange outranks its own.
    pub fn serve<T>(&self, allgather: Allgather, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.serve_with(Serving { allgather, is_done: &mut || true, error: None }, work)
    }

    /// Runs `work`, in which UCC exchanges only as a barrier. That lasts until `is_done`.
    pub fn serve_barrier(&self, is_done: &mut dyn FnMut() -> bool, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.serve_with(Serving { allgather: &mut |mine| Ok(mine.repeat(self.size)), is_done, error: None }, work)
    }

    fn serve_with<T>(&self, mut serving: Serving, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.serving.store((&raw mut serving).cast(), Relaxed);
        let outcome = work();
        self.serving.store(std::ptr::null_mut(), Relaxed);
        serving.error.map_or(outcome, Err)
    }
}

unsafe extern "C" fn allgather(
    from: *mut c_void,
    to: *mut c_void,
    len: usize,
    info: *mut c_void,
    request: *mut *mut c_void,
) -> ucc_status_t {
    // SAFETY: `info` is the exchange, and UCC gives `len` bytes and room for every rank's.
    unsafe {
        let (exchange, mine) = (&*info.cast::<Exchange>(), std::slice::from_raw_parts(from.cast::<u8>(), len).to_vec());
        let Some(serving) = exchange.serving.load(Relaxed).cast::<Serving>().as_mut() else {
            return UCC_ERR_NO_MESSAGE;
        };
        let Ok(all) = (serving.allgather)(&mine).map_err(|error| serving.error = Some(error)) else {
            return UCC_ERR_NO_MESSAGE;
        };
        std::ptr::copy_nonoverlapping(all.as_ptr(), to.cast(), all.len().min(len * exchange.size));
        *request = info;
    }
    UCC_OK
}

unsafe extern "C" fn test(request: *mut c_void) -> ucc_status_t {
    // SAFETY: a request is its exchange, and is tested on the thread that serves it.
    let serving = unsafe { (*request.cast::<Exchange>()).serving.load(Relaxed).cast::<Serving>().as_mut() };
    if serving.is_none_or(|serving| (serving.is_done)()) { UCC_OK } else { UCC_INPROGRESS }
}
