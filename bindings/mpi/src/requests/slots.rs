//! The handles of the requests that zcoll has taken.
//!
//! Each is that of a persistent request of the host's that is never started. So it converts to Fortran, and the host
//! passes over it in a list. A handle stays with its slot from one request to the next, so neither making a request
//! nor finding it takes a lock.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::HashMap;
use std::ffi::c_int;
use std::hash::BuildHasherDefault;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use parking_lot::Mutex;
use rustc_hash::FxHasher;
use zcoll::{Error, Result, Ticket};

use super::request::TakenCall;
use crate::host::{Handle, Host, Pointer, make, set_handle_at, with_handle};
use crate::transfers::channels::Channel;

/// The most spare slots that a thread keeps to itself.
const KEPT: usize = 256;
const RECENT_LEN: usize = 4096;

/// It is never freed.
#[derive(Default)]
pub struct Slot {
    /// It is 0 once the host has it back.
    handle: AtomicUsize,
    /// Whether the handle is that of a call of the program's, which frees it.
    is_borrowed: Cell<bool>,
    /// What `MPI_Cancel` ends. The entry keeps the channel alive.
    receive: Cell<Option<(*const Channel, Ticket)>>,
    /// It guards `receive` in a program with threads, where one may cancel while another ends the request.
    cancelling: Mutex<()>,
    entry: UnsafeCell<Option<TakenCall>>,
}

// SAFETY: only the thread that the program lets start or complete a request writes to its slot, and any other that
// reads `receive` holds the lock.
unsafe impl Sync for Slot {}

struct Table {
    slots: HashMap<Handle, &'static Slot, BuildHasherDefault<FxHasher>>,
    spare: Vec<&'static Slot>,
    /// Those that have no handle.
    bare: Vec<&'static Slot>,
}

static TABLE: Mutex<Table> =
    Mutex::new(Table { slots: HashMap::with_hasher(BuildHasherDefault::new()), spare: Vec::new(), bare: Vec::new() });
static RECENT: [AtomicPtr<Slot>; RECENT_LEN] = [const { AtomicPtr::new(null_mut()) }; RECENT_LEN];
static FINISHED: AtomicUsize = AtomicUsize::new(usize::MAX);
static ARE_ANY: AtomicBool = AtomicBool::new(false);

struct Spare(Vec<&'static Slot>);

impl Drop for Spare {
    fn drop(&mut self) {
        TABLE.lock().spare.append(&mut self.0);
    }
}

thread_local! {
    static SPARE: RefCell<Spare> = const { RefCell::new(Spare(Vec::new())) };
}

#[inline]
pub fn are_any() -> bool {
    ARE_ANY.load(Relaxed)
}

/// The one handle of all sends and collectives that have ended as they started.
#[inline]
pub fn finished() -> Handle {
    FINISHED.load(Relaxed)
}

/// Makes that handle, as the host starts.
pub fn start(host: &Host) {
    Slot::take(host).into_iter().for_each(|slot| FINISHED.store(slot.handle(), Relaxed));
}

impl Slot {
    /// An empty one.
    #[inline]
    pub fn take(host: &Host) -> Result<&'static Self> {
        match SPARE.try_with(|spare| spare.borrow_mut().0.pop()) {
            Ok(Some(slot)) => Ok(slot),
            _ => Self::take_shared(host),
        }
    }

    #[cold]
    fn take_shared(host: &Host) -> Result<&'static Self> {
        let fresh = || {
            // SAFETY: the host is running.
            make(|out| unsafe { (host.mpi.Recv_init)(null_mut(), 0, host.byte, host.nobody, 0, host.comm_self, out) })
        };
        let spare = TABLE.lock().spare.pop();
        let slot = spare.or_else(|| Some(Self::enter(fresh()?, false)));
        slot.ok_or_else(|| Error::System("the host has no request left; complete some first".into()))
    }

    /// An empty one under a handle of the host's.
    pub fn enter(handle: Handle, is_borrowed: bool) -> &'static Self {
        let mut table = TABLE.lock();
        let slot = table.bare.pop().unwrap_or_else(|| Box::leak(Box::default()));
        slot.is_borrowed.set(is_borrowed);
        slot.handle.store(handle, Release);
        table.slots.insert(handle, slot);
        ARE_ANY.store(true, Relaxed);
        slot
    }

    #[inline]
    pub fn find(handle: Handle) -> Option<&'static Self> {
        let recent = &RECENT[((handle as u32).wrapping_mul(0x9e37_79b9) >> (32 - RECENT_LEN.ilog2())) as usize];
        // SAFETY: slots are never freed.
        let known = unsafe { recent.load(Acquire).as_ref() }.filter(|it| it.handle() == handle && handle != 0);
        known.or_else(|| Self::look_up(handle, recent))
    }

    #[cold]
    fn look_up(handle: Handle, recent: &AtomicPtr<Self>) -> Option<&'static Self> {
        TABLE
            .lock()
            .slots
            .get(&handle)
            .copied()
            .inspect(|&slot| recent.store(std::ptr::from_ref(slot).cast_mut(), Release))
    }

    #[inline]
    pub fn handle(&self) -> Handle {
        self.handle.load(Acquire)
    }

    /// The caller has the request to itself, and keeps no other reference to the entry.
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn entry(&self) -> &mut Option<TakenCall> {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.entry.get() }
    }

    /// Puts an entry in an empty one, stores the handle at `out`, and returns the call's code.
    #[inline]
    pub unsafe fn fill(&self, entry: TakenCall, out: Pointer) -> c_int {
        // SAFETY: the slot is the caller's, who vouches for the room.
        unsafe {
            self.entry.get().write(Some(entry));
            set_handle_at(out, 0, self.handle());
        }
        0
    }

    #[inline]
    pub fn set_receive(&self, host: &Host, receive: Option<(*const Channel, Ticket)>) {
        let _lock = host.is_threaded.then(|| self.cancelling.lock());
        self.receive.set(receive);
    }

    /// Cancels its receive, if it has one that has not been matched.
    pub fn cancel(&self) {
        let _lock = self.cancelling.lock();
        // SAFETY: the entry lets go of the channel only after it has cleared this, which waits for the lock.
        self.receive.get().into_iter().for_each(|(channel, ticket)| unsafe { (*channel).mailbox.cancel(ticket) });
    }

    /// Empties it. Returns whether the host has yet to free the handle.
    #[inline(always)]
    pub unsafe fn give_back(&'static self, host: &Host) -> bool {
        self.set_receive(host, None);
        // SAFETY: the caller has the request to itself.
        unsafe { *self.entry() = None };
        let keep = |spare: &RefCell<Spare>| {
            Some(&mut spare.borrow_mut().0).filter(|it| it.len() < KEPT).map(|it| it.push(self))
        };
        let is_borrowed = self.is_borrowed.get();
        if is_borrowed || !matches!(SPARE.try_with(keep), Ok(Some(()))) {
            self.share(is_borrowed);
        }
        is_borrowed
    }

    #[cold]
    fn share(&'static self, loses_handle: bool) {
        let mut table = TABLE.lock();
        if loses_handle {
            table.slots.remove(&self.handle.swap(0, Release));
        }
        if loses_handle { &mut table.bare } else { &mut table.spare }.push(self);
    }
}

/// Gives the host the handles that are not in use, before it is finalised. No slot is taken after that.
pub fn finish(host: &Host) {
    FINISHED.store(usize::MAX, Relaxed);
    // SAFETY: no other thread is in a call.
    let unused = Vec::from_iter(TABLE.lock().slots.extract_if(|_, slot| unsafe { slot.entry() }.is_none()));
    for (handle, slot) in unused {
        slot.handle.store(0, Release);
        // SAFETY: the request is live, and nobody else's.
        with_handle(handle, |request| unsafe { (host.mpi.Request_free)(request) });
    }
}
