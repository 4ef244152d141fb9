//! What is known of each of the host's datatypes. It is worked out once, and kept in an attribute.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use zcoll::Datatype;

use crate::host::{Handle, Host, Pointer, ask, clean, copy_nothing, make, with_handle};
use crate::import;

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
    pub size: usize,
    pub lb: isize,
    pub extent: isize,
    pub true_lb: isize,
    pub true_extent: isize,
    imports: [OnceLock<Option<Datatype>>; 2],
}

/// Goes up whenever a type is freed, after which its handle may mean another.
static FREED: AtomicU64 = AtomicU64::new(0);
const RECENT: usize = 8;

thread_local! {
    /// The types that this thread used last, and the count of frees as of which they are right.
    static LAST: RefCell<(u64, Vec<Arc<Type>>)> = const { RefCell::new((0, Vec::new())) };
}

/// A type of this library's own, which is freed with it.
pub struct Held(pub &'static Host, pub Handle);

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: the type is live, and nobody else's.
        with_handle(self.1, |handle| unsafe { (self.0.mpi.Type_free)(handle) });
    }
}

impl Type {
    /// The same type under a handle that the program cannot free, unless it is predefined.
    pub unsafe fn held(&self, host: &'static Host) -> Option<(Arc<Self>, Held)> {
        // SAFETY: the handle is still valid.
        unsafe {
            let is_derived = !import::is_predefined(host, self.handle)?;
            let held = Held(host, is_derived.then(|| make(|new| (host.mpi.Type_dup)(self.handle, new)))??);
            Some((Self::measure(host, held.1)?, held))
        }
    }

    /// `None` if the handle is null.
    #[inline]
    pub unsafe fn find(host: &Host, handle: Handle) -> Option<Arc<Self>> {
        let (handle, freed) = (clean(handle), FREED.load(Relaxed));
        let recall = |last: &RefCell<(u64, Vec<Arc<Self>>)>| {
            let (as_of, types) = &mut *last.borrow_mut();
            if std::mem::replace(as_of, freed) != freed {
                types.clear();
            }
            types.iter().find(|known| known.handle == handle).cloned()
        };
        LAST.try_with(recall).ok().flatten().or_else(|| {
            // SAFETY: the handle is valid if it is not null.
            let found = unsafe { Self::look_up(host, handle) }?;
            let _ = LAST.try_with(|last| {
                let types = &mut last.borrow_mut().1;
                types.truncate(RECENT - 1);
                types.insert(0, found.clone());
            });
            Some(found)
        })
    }

    #[cold]
    unsafe fn look_up(host: &Host, handle: Handle) -> Option<Arc<Self>> {
        unsafe extern "C" fn delete(_: Handle, _: c_int, attribute: Pointer, _: Pointer) -> c_int {
            FREED.fetch_add(1, Relaxed);
            // SAFETY: it is the box that was stored, and the host gives it back once.
            drop(unsafe { Box::from_raw(attribute.cast::<Arc<Type>>()) });
            0
        }
        static KEY: OnceLock<Option<c_int>> = OnceLock::new();
        /// Predefined types are never freed. The lock also keeps two threads from setting one attribute.
        static PREDEFINED: Mutex<BTreeMap<Handle, Arc<Type>>> = Mutex::new(BTreeMap::new());
        if handle == host.type_null || handle == 0 {
            return None;
        }
        let (mut predefined, mpi, mut stored) = (PREDEFINED.lock(), &host.mpi, null_mut());
        if let Some(known) = predefined.get(&handle) {
            return Some(known.clone());
        }
        // SAFETY: the handle is valid, and an attribute under our key is a box of ours.
        unsafe {
            if import::is_predefined(host, handle)? {
                let found = Self::measure(host, handle)?;
                predefined.insert(handle, found.clone());
                return Some(found);
            }
            let key =
                (*KEY.get_or_init(|| ask(|key| (mpi.Type_create_keyval)(copy_nothing, delete, key, null_mut()))))?;
            if ask(|found| (mpi.Type_get_attr)(handle, key, &mut stored, found))? == 0 {
                stored = Box::into_raw(Box::new(Self::measure(host, handle)?)).cast();
                (mpi.Type_set_attr)(handle, key, stored);
            }
            Some((*stored.cast::<Arc<Self>>()).clone())
        }
    }

    unsafe fn measure(host: &Host, handle: Handle) -> Option<Arc<Self>> {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let mpi = &host.mpi;
        // SAFETY: the handle is valid.
        let (size, bounds) = unsafe {
            let bounds = [mpi.Type_get_extent_x, mpi.Type_get_true_extent_x]
                .map(|query| ask(|(low, extent): &mut (i64, i64)| query(handle, low, extent)));
            (ask(|size| (mpi.Type_size_x)(handle, size))?, [bounds[0]?, bounds[1]?])
        };
        let [(lb, extent), (true_lb, true_extent)] = bounds.map(|(low, extent)| (low as isize, extent as isize));
        let (serial, size) = (SERIAL.fetch_add(1, Relaxed), size.try_into().ok()?);
        Some(Arc::new(Self { handle, serial, size, lb, extent, true_lb, true_extent, imports: Default::default() }))
    }

    /// The same type in zcoll, if it can be imported. `depth` is how many imports are under way above this one.
    #[inline]
    pub unsafe fn imported(&self, host: &Host, flavour: Flavour, depth: usize) -> Option<&Datatype> {
        // SAFETY: the handle is still valid.
        self.imports[flavour as usize].get_or_init(|| unsafe { import::import(host, self, flavour, depth) }).as_ref()
    }
}
