//! The types that MPICH's `mpi_f08` makes for array sections, some of which do not describe the section.
//!
//! It takes an axis for contiguous if it continues the one before, although that one was strided. It also gives a
//! reduction one type for both buffers, however each lies. MPICH then refuses a built-in op on the type, and such a call
//! is left for it to refuse.

use std::cell::RefCell;
use std::collections::BTreeMap;

use parking_lot::Mutex;
use zcoll::{Contents, Datatype};

use super::types::{Flavour, Type};
use crate::host::{Handle, Host, Pointer, handle_at, loaded};

thread_local! {
    /// Those of the call that this thread is in. The layer frees them before it returns.
    static LIVE: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

/// Notes a type that has been committed, if that was by the layer itself. A program's own commits come from the
/// layer's exported functions, or from outside it.
pub unsafe fn note(handle: Pointer, caller: Pointer) {
    static CALLERS: Mutex<BTreeMap<usize, bool>> = Mutex::new(BTreeMap::new());
    let is_layer = || loaded::is_unnamed_code_of(caller, &["libmpifort", "libmpichfort"]);
    if Host::get().is_some() && *CALLERS.lock().entry(caller.addr()).or_insert_with(is_layer) {
        // SAFETY: the caller vouches for the handle.
        LIVE.with_borrow_mut(|live| live.push(unsafe { handle_at(handle, 0) }));
    }
}

pub unsafe fn forget(handle: Pointer) {
    if !handle.is_null() {
        // SAFETY: the program's promises.
        let _ = LIVE.try_with(|live| live.borrow_mut().retain(|&it| it != unsafe { handle_at(handle, 0) }));
    }
}

/// Whether a type is a section's, and may not be how each of a reduction's buffers lies.
#[cold]
pub unsafe fn is_doubtful(host: &Host, of: &Type, buffers: usize) -> bool {
    let live = LIVE.try_with(|live| live.borrow().clone()).unwrap_or_default();
    // SAFETY: the types are live.
    let import = |handle| unsafe { Type::find(host, handle)?.imported(host, Flavour::Primitives, 0) };
    let is_right = |datatype: &Datatype| {
        live.len() == buffers
            && live.iter().all(|&other| import(other) == Some(datatype))
            && !is_misbuilt(datatype, false)
    };
    live.contains(&of.handle) && !import(of.handle).is_some_and(is_right)
}

fn is_misbuilt(datatype: &Datatype, is_repeated: bool) -> bool {
    match datatype.contents() {
        Contents::Contiguous { count, of } => is_misbuilt(of, is_repeated || *count > 1),
        Contents::Hvector { of, .. } => is_repeated || is_misbuilt(of, false),
        Contents::Resized { of, .. } => is_misbuilt(of, is_repeated),
        _ => false,
    }
}
