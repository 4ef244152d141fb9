//! What is known of each of the host's datatypes. It is worked out once, and kept in a table until the type ends.
//!
//! Under Open MPI a handle has one owner, so a type ends with `MPI_Type_free`. Other MPIs hand out the same handle again in
//! `MPI_Type_get_contents`, and there an attribute tells when the last owner has freed it. Open MPI's types get no
//! attribute, since that would cost as much as making the type.

use std::cell::{Cell, RefCell};
use std::collections::hash_map::Entry;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};
use zcoll::{Datatype, Error, Primitive, Result};

use super::import::{self, Envelope};
use crate::host::{Handle, Host, Pointer, ask, clean, copy_nothing, make, own, with_handle, zcoll_host_is_open_mpi};

/// Which of a type's two imports is wanted.
#[derive(Clone, Copy, PartialEq)]
pub enum Flavour {
    /// Every primitive is plain bytes. Working programs receive doubles as bytes, or `long` as `long long`.
    Bytes,
    /// With its primitives, for a reduction.
    Primitives,
}

pub struct Type {
    pub handle: Handle,
    /// Unlike the handle, it is never used again.
    pub serial: u64,
    pub is_predefined: bool,
    pub envelope: Envelope,
    pub size: usize,
    pub lb: isize,
    pub extent: isize,
    pub true_lb: isize,
    pub true_extent: isize,
    imports: [OnceLock<Option<Datatype>>; 2],
    /// It is set once the host has been seen to take the type.
    is_known_committed: AtomicBool,
    pub reducible: OnceLock<Option<Reducible>>,
}

/// How zcoll reduces a type.
#[derive(Clone, Copy)]
pub struct Reducible {
    pub primitive: Primitive,
    /// A bit for each of MPI's ops that is defined on it.
    pub ops: u32,
    /// Whether logical ops work on its bits.
    pub is_bitwise: bool,
}

static TABLE: Mutex<FxHashMap<Handle, Box<Type>>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));
/// Goes up whenever a type leaves the table, after which its handle may mean another.
static FREED: AtomicU64 = AtomicU64::new(0);
const RECENT: usize = 32;

/// A handle, the count of frees as of which it stands for a type, and that type.
type Recent = Cell<(Handle, u64, *const Type)>;

thread_local! {
    static LAST: [Recent; RECENT] = const { [const { Cell::new((0, u64::MAX, std::ptr::null())) }; RECENT] };
    /// The type for which [`Type::is_new`] was last true on this thread, until this thread frees it.
    static NEWEST: Cell<Handle> = const { Cell::new(0) };
    /// The type that is being freed, or 0.
    static FREEING: Cell<Handle> = const { Cell::new(0) };
    /// The types that callbacks have used meanwhile.
    #[allow(clippy::vec_box, reason = "they are lent out, and must not move")]
    static PASSING: RefCell<Vec<Box<Type>>> = const { RefCell::new(Vec::new()) };
}

/// Takes a derived type out of the table. A program may try to free a predefined one, which the host refuses.
pub fn forget(handle: Handle) {
    let removed = match TABLE.lock().entry(clean(handle)) {
        Entry::Occupied(known) if !known.get().is_predefined => Some(known.remove()),
        _ => None,
    };
    if removed.is_some() {
        FREED.fetch_add(1, Relaxed);
    }
}

/// Forgets any earlier type that had the handle of one that is about to be committed. A callback can have used that type
/// after the program had freed it.
pub unsafe fn before_commit(host: &Host, handle: Handle) {
    let is_known = TABLE.lock().contains_key(&clean(handle));
    // SAFETY: the handle is valid.
    if is_known && !unsafe { own::takes(host, 1, handle) } {
        forget(handle);
    }
}

/// Frees a handle of this library's own.
pub unsafe fn free(host: &Host, handle: Handle) {
    // SAFETY: the type is live, and nobody else's.
    while_freeing(handle, || with_handle(handle, |handle| unsafe { (host.mpi.Type_free)(handle) }));
    // Within a callback it was in no table, and its handle may be used again before the callback ends.
    FREED.fetch_add(1, Relaxed);
}

/// Frees a type. The program's callbacks may use it meanwhile, when its attributes can be neither read nor set.
pub fn while_freeing(handle: Handle, on_host: impl FnOnce() -> c_int) -> c_int {
    let handle = clean(handle);
    if NEWEST.get() == handle {
        NEWEST.set(0);
    }
    if zcoll_host_is_open_mpi == 1 {
        forget(handle);
    }
    let (outer, code) = (FREEING.replace(handle), on_host());
    FREEING.set(outer);
    if PASSING.try_with(|passing| outer == 0 && !passing.take().is_empty()) == Ok(true) {
        FREED.fetch_add(1, Relaxed);
    }
    code
}

/// Open MPI forgets how such a type was made before it runs the callbacks.
pub fn is_being_freed(handle: Handle) -> bool {
    FREEING.get() == clean(handle)
}

/// A handle of this library's own, which is freed with it, and any type that is lent out under it.
pub struct Held(&'static Host, Handle, Option<Arc<Type>>);

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: the type is live, and nobody else's.
        unsafe { free(self.0, self.1) };
    }
}

impl Type {
    /// The same type under a handle that the program cannot free. It lasts for as long as what is put in `held`.
    pub unsafe fn held(&'static self, host: &'static Host, held: &mut Vec<Held>) -> Result<&'static Self> {
        // SAFETY: the handle is still valid, and the caller keeps the copy.
        let mut copy = || unsafe {
            if self.is_predefined {
                return Some(self);
            }
            held.push(Held(host, make(|new| (host.mpi.Type_dup)(self.handle, new))?, None));
            let Held(_, handle, kept) = held.last_mut()?;
            Some(&*Arc::as_ptr(kept.insert(Self::measure(host, *handle)?.into())))
        };
        copy().ok_or_else(|| Error::System("the host cannot duplicate the type; free some others first".into()))
    }

    /// `None` if the handle is null. The type lasts only for as long as the handle is valid.
    #[inline(always)]
    pub unsafe fn find(host: &Host, handle: Handle) -> Option<&'static Self> {
        let (handle, freed) = (clean(handle), FREED.load(Relaxed));
        let recent = Self::recent(handle);
        // SAFETY: the handle is valid if it is not null, and no type has been freed since the entry was made.
        unsafe {
            match recent.get() {
                (known, as_of, found) if (known, as_of) == (handle, freed) => Some(&*found),
                _ => Self::look_up(host, handle).inspect(|&it| recent.set((handle, freed, it))),
            }
        }
    }

    /// Whether nothing is known of a type, and this is not the second time in a row that this thread asks about it.
    #[inline]
    pub fn is_new(handle: Handle) -> bool {
        let handle = clean(handle);
        let (known, as_of, _) = Self::recent(handle).get();
        (known, as_of) != (handle, FREED.load(Relaxed))
            && !TABLE.lock().contains_key(&handle)
            && NEWEST.replace(handle) != handle
    }

    #[inline(always)]
    fn recent<'a>(handle: Handle) -> &'a Recent {
        let index = ((handle as u32).wrapping_mul(0x9e37_79b9) >> (32 - RECENT.ilog2())) as usize;
        // SAFETY: the table has no destructor, so it lasts as long as the thread, which a `Cell` cannot leave.
        unsafe { &(*LAST.with(std::ptr::from_ref))[index] }
    }

    #[inline(never)]
    unsafe fn look_up(host: &Host, handle: Handle) -> Option<&'static Self> {
        unsafe extern "C" fn delete(handle: Handle, _: c_int, _: Pointer, _: Pointer) -> c_int {
            forget(handle);
            0
        }
        static KEY: OnceLock<Option<c_int>> = OnceLock::new();
        if handle == host.type_null || handle == 0 {
            return None;
        }
        // SAFETY: the handle is valid, and a box stays in the table or the list until its type has ended.
        // The host runs `delete` under a lock of its own, so the table is never locked during a call of the host.
        unsafe {
            let lent = |boxed: &Self| &*std::ptr::from_ref(boxed);
            if let Some(known) = TABLE.lock().get(&handle) {
                return Some(lent(known));
            }
            let (new, mpi) = (Self::measure(host, handle)?, &host.mpi);
            let found = lent(&new);
            if FREEING.get() != 0 && !found.is_predefined {
                return PASSING.try_with(|all| all.borrow_mut().push(new)).ok().map(|()| found);
            }
            match TABLE.lock().entry(handle) {
                Entry::Occupied(anothers) => return Some(lent(anothers.get())),
                Entry::Vacant(vacancy) => vacancy.insert(new),
            };
            if zcoll_host_is_open_mpi == 0 && !found.is_predefined {
                let key =
                    KEY.get_or_init(|| ask(|key| (mpi.Type_create_keyval)(copy_nothing, delete, key, null_mut())));
                if key.is_none_or(|key| (mpi.Type_set_attr)(handle, key, null_mut()) != 0) {
                    forget(handle);
                    return None;
                }
            }
            Some(found)
        }
    }

    unsafe fn measure(host: &Host, handle: Handle) -> Option<Box<Self>> {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let mpi = &host.mpi;
        // SAFETY: the handle is valid.
        let (envelope, size, bounds) = unsafe {
            let bounds = [mpi.Type_get_extent_x, mpi.Type_get_true_extent_x]
                .map(|query| ask(|(low, extent): &mut (i64, i64)| query(handle, low, extent)));
            (Envelope::of(host, handle)?, ask(|size| (mpi.Type_size_x)(handle, size))?, [bounds[0]?, bounds[1]?])
        };
        let is_predefined = envelope.is_predefined();
        let [(lb, extent), (true_lb, true_extent)] = bounds.map(|(low, extent)| (low as isize, extent as isize));
        let (serial, size) = (SERIAL.fetch_add(1, Relaxed), size.try_into().ok()?);
        let (imports, reducible) = Default::default();
        Some(Box::new(Self {
            handle,
            serial,
            is_predefined,
            envelope,
            size,
            lb,
            extent,
            true_lb,
            true_extent,
            imports,
            is_known_committed: (is_predefined || is_being_freed(handle)).into(),
            reducible,
        }))
    }

    /// Whether the host takes so many instances of it. With none, some hosts do not ask that it be committed.
    #[inline(always)]
    pub unsafe fn is_committed(&self, host: &Host, count: usize) -> bool {
        self.is_known_committed.load(Relaxed) || {
            // SAFETY: the handle is still valid.
            let is_taken = unsafe { own::takes(host, (count > 0).into(), self.handle) };
            self.is_known_committed.fetch_or(is_taken && count > 0, Relaxed);
            is_taken
        }
    }

    /// The same type in zcoll, if it can be imported. `depth` is how many imports are under way above this one.
    #[inline(always)]
    pub unsafe fn imported(&self, host: &Host, flavour: Flavour, depth: usize) -> Option<&Datatype> {
        // SAFETY: the handle is still valid.
        self.imports[flavour as usize].get_or_init(|| unsafe { import::import(host, self, flavour, depth) }).as_ref()
    }
}
