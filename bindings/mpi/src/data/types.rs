//! What is known of each of the host's datatypes. It is worked out once, and kept in a table until the type ends.
//!
//! Under Open MPI a handle has one owner, so a type ends with `MPI_Type_free`. Other MPIs hand out the same handle again in
//! `MPI_Type_get_contents`, and there an attribute tells when the last owner has freed it. Open MPI's types get no
//! attribute, since that would cost as much as making the type.
//!
//! Many libraries make a type for one message and free it. So what is known of a simple type outlasts it, and serves the
//! next that is made from the same arguments.

use std::cell::{Cell, RefCell};
use std::collections::hash_map::Entry;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use rustc_hash::{FxBuildHasher, FxHashMap};
use zcoll::{Datatype, Error, Primitive, Result};

use super::import;
use super::recipe::{Envelope, Recipe};
use crate::host::guarded::Guarded;
use crate::host::recent::{FOR_GOOD, Recent};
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
    /// Unlike the handle, it never comes to stand for another layout.
    pub serial: u64,
    pub is_predefined: bool,
    /// It has the arguments only if there is a digest.
    pub recipe: Recipe,
    /// That of the recipe, if it is simple and has only predefined types.
    pub digest: Option<u64>,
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

struct Table {
    live: FxHashMap<Handle, Box<Type>>,
    /// Simple types that have been freed. Each has the place that its digest gives, until another type takes that.
    retired: [Option<Box<Type>>; MOST_RETIRED],
}

static TABLE: Guarded<Table> =
    Guarded::new(Table { live: FxHashMap::with_hasher(FxBuildHasher), retired: [const { None }; MOST_RETIRED] });
/// Each retired type has at most about 3 KiB.
const MOST_RETIRED: usize = 2048;
/// Goes up whenever a type leaves the table, after which its handle may mean another.
static FREED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static RECENT: Recent<Type> = const { Recent::new() };
    /// The type for which [`Type::is_new`] was last true on this thread, until this thread frees it.
    static NEWEST: Cell<Handle> = const { Cell::new(0) };
    /// The type that is being freed, or 0.
    static FREEING: Cell<Handle> = const { Cell::new(0) };
    /// The types that callbacks have used meanwhile.
    #[allow(clippy::vec_box, reason = "they are lent out, and must not move")]
    static PASSING: RefCell<Vec<Box<Type>>> = const { RefCell::new(Vec::new()) };
}

impl Table {
    #[inline]
    fn with<R>(host: &Host, work: impl FnOnce(&mut Self) -> R) -> R {
        // SAFETY: only the program's calls use types, and no use of the table in this file calls the host.
        unsafe { TABLE.with(host, work) }
    }

    #[inline]
    fn retired(&mut self, digest: u64) -> &mut Option<Box<Type>> {
        &mut self.retired[digest as usize % MOST_RETIRED]
    }

    /// Ends what all threads remember of derived types. Only the holder of the table writes the count.
    fn count_free(&mut self) {
        FREED.store(FREED.load(Relaxed) + 1, Relaxed);
    }
}

/// Takes a derived type out of the table. A program may try to free a predefined one, which the host refuses.
#[inline]
pub fn forget(handle: Handle) {
    let Some(host) = Host::found() else { return };
    Table::with(host, |table| {
        let Entry::Occupied(known) = table.live.entry(clean(handle)) else { return };
        let Some(ended) = (!known.get().is_predefined).then(|| known.remove()) else { return };
        table.count_free();
        if let Some(digest) = ended.digest {
            *table.retired(digest) = Some(ended);
        }
    });
}

/// Forgets any earlier type that had the handle of one that is about to be committed. A callback can have used that type
/// after the program had freed it.
#[inline]
pub unsafe fn before_commit(host: &Host, handle: Handle) {
    // SAFETY: the handle is valid.
    if Table::with(host, |table| table.live.contains_key(&clean(handle))) && !unsafe { own::takes(host, 1, handle) } {
        forget(handle);
    }
}

/// Frees a handle of this library's own.
pub unsafe fn free(host: &Host, handle: Handle) {
    // SAFETY: the type is live, and nobody else's.
    while_freeing(handle, || with_handle(handle, |handle| unsafe { (host.mpi.Type_free)(handle) }));
    // Within a callback it was in no table, and its handle may be used again before the callback ends.
    Table::with(host, Table::count_free);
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
        Host::found().into_iter().for_each(|host| Table::with(host, Table::count_free));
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
            Some(&*Arc::as_ptr(kept.insert(Self::new(host, *handle)?.into())))
        };
        copy().ok_or_else(|| Error::System("the host cannot duplicate the type; free some others first".into()))
    }

    /// `None` if the handle is null. The type lasts only for as long as the handle is valid.
    #[inline(always)]
    pub unsafe fn find(host: &Host, handle: Handle) -> Option<&'static Self> {
        let (handle, freed) = (clean(handle), FREED.load(Relaxed));
        // SAFETY: the handle is valid if it is not null, and no type has been freed since the entry was made.
        unsafe {
            match RECENT.with(|recent| recent.get(handle, freed)) {
                Some(found) => Some(&*found),
                None => Self::look_up(host, handle).inspect(|&found| {
                    RECENT.with(|recent| recent.set(handle, if found.is_predefined { FOR_GOOD } else { freed }, found))
                }),
            }
        }
    }

    /// Whether nothing is known of a type, and this is not the second time in a row that this thread asks about it.
    #[inline]
    pub fn is_new(host: &Host, handle: Handle) -> bool {
        let handle = clean(handle);
        RECENT.with(|recent| recent.get(handle, FREED.load(Relaxed))).is_none()
            && !Table::with(host, |table| table.live.contains_key(&handle))
            && NEWEST.replace(handle) != handle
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
            if let Some(known) = Table::with(host, |table| table.live.get(&handle).map(|known| lent(known))) {
                return Some(known);
            }
            let (new, mpi) = (Self::new(host, handle)?, &host.mpi);
            let address = std::ptr::from_ref(&*new);
            if FREEING.get() != 0 && !new.is_predefined {
                return PASSING.try_with(|all| all.borrow_mut().push(new)).ok().map(|()| &*address);
            }
            let entered = Table::with(host, |table| lent(table.live.entry(handle).or_insert(new)));
            if !std::ptr::eq(entered, address) {
                return Some(entered);
            }
            if zcoll_host_is_open_mpi == 0 && !entered.is_predefined {
                let key =
                    KEY.get_or_init(|| ask(|key| (mpi.Type_create_keyval)(copy_nothing, delete, key, null_mut())));
                if key.is_none_or(|key| (mpi.Type_set_attr)(handle, key, null_mut()) != 0) {
                    forget(handle);
                    return None;
                }
            }
            Some(entered)
        }
    }

    /// A retired type that was made from the same arguments, or else a new one.
    #[inline]
    unsafe fn new(host: &Host, handle: Handle) -> Option<Box<Self>> {
        // SAFETY: the handle is valid, and so are those in its recipe until they are freed.
        unsafe {
            let envelope = if is_being_freed(handle) { Envelope::UNKNOWN } else { Envelope::of(host, handle)? };
            let (mut recipe, mut is_plain) = (Recipe::empty(envelope), envelope.is_simple());
            if is_plain {
                recipe.read(host, handle)?;
                for child in recipe.types().filter(|&child| !Self::is_predefined(host, child)) {
                    free(host, child);
                    is_plain = false;
                }
            }
            let digest = is_plain.then(|| recipe.digest());
            let take = |digest| Table::with(host, |table| table.retired(digest).take_if(|it| it.recipe == recipe));
            match digest.and_then(take) {
                Some(mut retired) => {
                    (retired.handle, retired.is_known_committed) = (handle, false.into());
                    Some(retired)
                }
                None => Self::measure(host, handle, &recipe, digest),
            }
        }
    }

    /// It does not enter a derived type in the table, which would take a look at all the types within it.
    #[inline]
    unsafe fn is_predefined(host: &Host, handle: Handle) -> bool {
        let is_known = RECENT.with(|recent| recent.get(handle, FOR_GOOD)).is_some();
        // SAFETY: the handle is valid.
        is_known || unsafe { Envelope::of(host, handle) }.is_none_or(|it| it.is_predefined())
    }

    #[inline(never)]
    unsafe fn measure(host: &Host, handle: Handle, recipe: &Recipe, digest: Option<u64>) -> Option<Box<Self>> {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let mpi = &host.mpi;
        // SAFETY: the handle is valid.
        let (size, bounds) = unsafe {
            let bounds = [mpi.Type_get_extent_x, mpi.Type_get_true_extent_x]
                .map(|query| ask(|(low, extent): &mut (i64, i64)| query(handle, low, extent)));
            (ask(|size| (mpi.Type_size_x)(handle, size))?, [bounds[0]?, bounds[1]?])
        };
        let is_predefined = recipe.envelope.is_predefined();
        let [(lb, extent), (true_lb, true_extent)] = bounds.map(|(low, extent)| (low as isize, extent as isize));
        let (serial, size) = (SERIAL.fetch_add(1, Relaxed), size.try_into().ok()?);
        let (imports, reducible) = Default::default();
        Some(Box::new(Self {
            handle,
            serial,
            is_predefined,
            recipe: recipe.clone(),
            digest,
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
            if is_taken && count > 0 {
                self.is_known_committed.store(true, Relaxed);
            }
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
