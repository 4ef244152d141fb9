//! UCC's out-of-band allgather, served by a closure.

use std::ffi::c_void;
use std::ptr::NonNull;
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
    error: Option<Error>,
}

impl Exchange {
    pub fn new(size: usize) -> Box<Self> {
        Box::new(Self { size, serving: AtomicPtr::default() })
    }

    pub fn describe(&self, rank: usize) -> ucc_oob_coll_t {
        unsafe extern "C" fn finished(_request: *mut c_void) -> ucc_status_t {
            UCC_OK
        }
        ucc_oob_coll_t {
            allgather: Some(allgather),
            req_test: Some(finished),
            req_free: Some(finished),
            coll_info: std::ptr::from_ref(self).cast_mut().cast(),
            n_oob_eps: self.size as u32,
            oob_ep: rank as u32,
        }
    }

    /// Runs `work`, during which UCC may exchange on this thread. An error of the exchange outranks its own.
    pub fn serve<T>(&self, allgather: Allgather, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut serving = Serving { allgather, error: None };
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
        let all = match NonNull::new(exchange.serving.load(Relaxed).cast::<Serving>()) {
            // Destroying a context exchanges once more, as a barrier. Closing is not collective
            // here, and each connection has been flushed by then, so it is answered at once.
            None => mine.repeat(exchange.size),
            Some(mut serving) => match (serving.as_mut().allgather)(&mine) {
                Ok(all) => all,
                Err(error) => {
                    serving.as_mut().error = Some(error);
                    return UCC_ERR_NO_MESSAGE;
                }
            },
        };
        std::ptr::copy_nonoverlapping(all.as_ptr(), to.cast(), all.len().min(len * exchange.size));
        *request = info;
    }
    UCC_OK
}
