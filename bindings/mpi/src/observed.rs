//! The host's calls in which a rank may wait for others.
//!
//! Each counts as a wait, during which the rank takes in messages without limit, and after which the program may know
//! that a receive with no request is over. Those that need other ranks are also shown to `zcoll status` and the trace.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use zcoll::{Comm, Observer, Party};

use crate::host::{Handle, Host, Pointer, ask, clean, handle_at, make, with_handle};
use crate::transfers::channels::WAITS;
use crate::transfers::orphans;

/// What a call is made on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Object {
    Comm(Handle),
    Window(Handle),
    /// Its handle is a pointer in every MPI.
    File(Handle),
    Group(Handle),
}

/// The ranks of an object.
struct Ranks {
    party: Arc<Party>,
    /// The rank in the world of each rank that a call can name.
    peers: Vec<c_int>,
}

/// It exists while zcoll has the world, whose ranks are then the job's.
static OBSERVER: RwLock<Option<Arc<Observer>>> = RwLock::new(None);
/// The live objects that stem from the world. A communicator's ranks are looked up on first use.
static OBJECTS: Mutex<BTreeMap<Object, Option<Arc<Ranks>>>> = Mutex::new(BTreeMap::new());

impl Object {
    fn key(self) -> Self {
        match self {
            Self::Comm(handle) => Self::Comm(clean(handle)),
            Self::Window(handle) => Self::Window(clean(handle)),
            other => other,
        }
    }

    /// The object of the same kind whose handle a variable holds.
    pub unsafe fn at(kind: fn(Handle) -> Self, variable: Pointer) -> Self {
        // SAFETY: the caller vouches for the variable, unless it is null.
        kind(unsafe {
            match kind(0) {
                _ if variable.is_null() || Host::get().is_none() => 0,
                Self::File(_) => *variable.cast(),
                _ => handle_at(variable, 0),
            }
        })
    }

    /// Enters a communicator that has just been made or renamed.
    pub fn enter(self) {
        OBJECTS.lock().insert(self.key(), None);
    }

    pub fn forget(self) {
        OBJECTS.lock().remove(&self.key());
    }

    /// Makes the collective call that frees it. It is forgotten first, since another thread may be given its handle.
    pub fn close(self, name: &'static str, on_host: impl FnOnce() -> c_int) -> c_int {
        meet(name, self, || {
            self.forget();
            on_host()
        })
    }

    pub fn is_known(self) -> bool {
        OBJECTS.lock().contains_key(&self.key())
    }

    /// Enters a window or a file that has been made on a communicator.
    pub fn inherit(self, comm: Handle) {
        if let Some(ranks) = Host::get().and_then(|host| Self::Comm(comm).ranks(host)) {
            OBJECTS.lock().insert(self.key(), Some(ranks));
        }
    }

    fn ranks(self, host: &Host) -> Option<Arc<Ranks>> {
        if let Self::Group(group) = self {
            // SAFETY: the program has given the group with a communicator that stems from the world.
            return Some(Ranks::new("a group".into(), unsafe { in_the_world(host, group) }?, &[]));
        }
        let (known, Self::Comm(comm) | Self::Window(comm) | Self::File(comm) | Self::Group(comm)) =
            (OBJECTS.lock().get(&self.key())?.clone(), self.key());
        known.or_else(|| {
            // SAFETY: only a live communicator is entered with no ranks.
            unsafe { Ranks::of(host, comm) }.inspect(|it| _ = OBJECTS.lock().insert(self.key(), Some(it.clone())))
        })
    }
}

impl Ranks {
    fn new(name: String, peers: Vec<c_int>, others: &[c_int]) -> Arc<Self> {
        // A rank of another launch is undefined in the world, which is negative.
        let members = BTreeSet::from_iter(peers.iter().chain(others).filter_map(|&rank| u32::try_from(rank).ok()));
        Arc::new(Self { party: Party::new(name, &Vec::from_iter(members)).into(), peers })
    }

    unsafe fn of(host: &Host, comm: Handle) -> Option<Arc<Self>> {
        // SAFETY: the handle is valid, and each group is freed once.
        unsafe {
            let ranks = |query: unsafe extern "C-unwind" fn(Handle, Pointer) -> c_int| {
                let group = make(|group| query(comm, group))?;
                (in_the_world(host, group), with_handle(group, |group| (host.mpi.Group_free)(group))).0
            };
            let (local, name) = (ranks(host.mpi.Comm_group)?, host.name_of(host.mpi.Comm_get_name, comm));
            let name = name.unwrap_or_else(|| format!("a communicator of {} ranks", local.len()));
            Some(match ask(|is_inter| (host.mpi.Comm_test_inter)(comm, is_inter))? {
                0 => Self::new(name, local, &[]),
                _ => Self::new(name, ranks(host.mpi.Comm_remote_group)?, &local),
            })
        }
    }
}

unsafe fn in_the_world(host: &Host, group: Handle) -> Option<Vec<c_int>> {
    // SAFETY: the group is valid, both arrays have an entry for each of its ranks, and the world's group is freed once.
    unsafe {
        let (size, mpi) = (ask(|size| (host.mpi.Group_size)(group, size))?, &host.mpi);
        let (own, mut theirs) = (Vec::from_iter(0..size), vec![0; size as usize]);
        let world = make(|world| (mpi.Comm_group)(host.comm_world, world))?;
        let code = (mpi.Group_translate_ranks)(group, size, own.as_ptr(), world, theirs.as_mut_ptr());
        with_handle(world, |world| (mpi.Group_free)(world));
        (code == 0).then_some(theirs)
    }
}

/// Starts to show the calls, now that start-up is over, or with `None` stops.
pub fn show_to(world: Option<&Comm>) {
    *OBSERVER.write() = world.map(|world| Arc::new(world.observer())).inspect(|observer| observer.note_start());
}

fn observer() -> Option<(Arc<Observer>, &'static Host)> {
    OBSERVER.read().clone().zip(Host::get())
}

/// Makes a call that needs no other rank, or none for long.
#[inline]
pub fn call<T>(on_host: impl FnOnce() -> T) -> T {
    let value = WAITS.during(on_host);
    Host::get().into_iter().for_each(orphans::sweep_some);
    value
}

/// Makes a collective call.
pub fn meet<T>(name: &'static str, object: Object, on_host: impl FnOnce() -> T) -> T {
    let Some((observer, host)) = observer() else { return call(on_host) };
    call(|| match object.ranks(host) {
        Some(ranks) => observer.meet(name, &ranks.party, on_host),
        None => observer.wait((name, None), None, None, on_host),
    })
}

/// Makes a call that waits for one of an object's ranks. A negative `peer` or `tag` stands for any.
pub fn wait<T>(
    name: &'static str,
    object: Option<Object>,
    (peer, tag): (c_int, c_int),
    on_host: impl FnOnce() -> T,
) -> T {
    let Some((observer, host)) = observer() else { return call(on_host) };
    let ranks = object.and_then(|object| object.ranks(host));
    let rank = ranks.as_ref().and_then(|ranks| usize::try_from(*ranks.peers.get(peer as usize)?).ok());
    call(|| observer.wait((name, tag.try_into().ok()), ranks.as_ref().map(|ranks| &ranks.party), rank, on_host))
}

/// Makes a test or a probe, which leaves a value other than 0 at `flag` if it finds anything.
pub unsafe fn poll(name: &'static str, flag: *const c_int, on_host: impl FnOnce() -> c_int) -> c_int {
    let Some((observer, _)) = observer() else { return call(on_host) };
    let mut code = 0;
    observer.poll(name, || {
        code = call(on_host);
        // SAFETY: the host has stored to the flag if it has succeeded.
        code != 0 || flag.is_null() || unsafe { *flag } != 0
    });
    code
}
