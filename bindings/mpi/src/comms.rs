//! The zcoll communicator behind each of the host's. It is made with a duplicate or at the first collective, and
//! kept in an attribute.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use zcoll::{Comm, Job};

use crate::host::{Handle, Host, Pointer, ask, clean, copy_nothing};
use crate::mode::{Mode, SETUP};
use crate::operand::RecentParts;
use crate::stats::Reason;
use crate::{loaded, progress, say};

pub struct Attached {
    pub rank: usize,
    pub size: usize,
    /// `None` when profiling.
    pub state: Option<State>,
}

pub struct State {
    pub comm: Comm,
    pub parts: RecentParts,
}

type Attribute = Result<Attached, Reason>;

/// Goes up whenever a communicator is freed, after which its handle may mean another.
static FREED: AtomicU64 = AtomicU64::new(0);
/// The jobs in use, by the address of an attribute. At 0 is the largest so far, of which later
/// communicators become parts if they can. Where they cannot, each starts a job of its own.
static JOBS: Mutex<BTreeMap<usize, Job>> = Mutex::new(BTreeMap::new());

thread_local! {
    static LAST: Cell<(Handle, u64, *mut Attribute)> = const { Cell::new((0, u64::MAX, null_mut())) };
}

/// The result is the caller's alone until its collective ends.
#[inline]
pub unsafe fn find<'a>(host: &'static Host, comm: Handle) -> Result<&'a mut Attached, Reason> {
    let (comm, freed, mut last) = (clean(comm), FREED.load(Relaxed), LAST.get());
    // SAFETY: the handle is valid, and its attribute lives until the communicator is freed.
    unsafe {
        if (last.0, last.1) != (comm, freed) {
            last = (comm, freed, attribute(host, comm).ok_or(Reason::Arguments)?);
            LAST.set(last);
        }
        (*last.2).as_mut().map_err(|why| *why)
    }
}

unsafe extern "C" fn delete(_: Handle, _: c_int, attribute: Pointer, _: Pointer) -> c_int {
    FREED.fetch_add(1, Relaxed);
    let job = JOBS.lock().remove(&attribute.addr());
    // SAFETY: it is the box that was stored, and the host gives it back once.
    drop((unsafe { Box::from_raw(attribute.cast::<Attribute>()) }, job));
    0
}

unsafe fn key(host: &Host) -> Option<c_int> {
    static KEY: OnceLock<Option<c_int>> = OnceLock::new();
    // SAFETY: the host is running.
    *KEY.get_or_init(|| ask(|key| unsafe { (host.mpi.Comm_create_keyval)(copy_nothing, delete, key, null_mut()) }))
}

#[cold]
unsafe fn attribute(host: &'static Host, comm: Handle) -> Option<*mut Attribute> {
    let mut stored = null_mut();
    // SAFETY: the handle is valid if it is not null.
    unsafe {
        let key = key(host).filter(|_| comm != host.comm_null && comm != 0)?;
        match ask(|found| (host.mpi.Comm_get_attr)(comm, key, &mut stored, found))? {
            0 => Some(store(host, comm, key, attach(host, comm))),
            _ => Some(stored.cast()),
        }
    }
}

unsafe fn store(host: &Host, comm: Handle, key: c_int, attribute: Attribute) -> *mut Attribute {
    let attribute = Box::new(attribute);
    if let Ok(Attached { state: Some(state), .. }) = &*attribute {
        remember((&raw const *attribute).addr(), state.comm.job());
    }
    let stored = Box::into_raw(attribute);
    // SAFETY: the handle is valid.
    unsafe { (host.mpi.Comm_set_attr)(comm, key, stored.cast()) };
    stored
}

/// Gives the duplicate that the host has just made a duplicate of its parent's communicator, which takes one short
/// collective. One with a provider is left to its first collective, since a provider's start is slow.
pub unsafe fn inherit(host: &'static Host, parent: Handle, child: Handle) -> zcoll::Result<()> {
    // SAFETY: both handles are valid, and all the parent's ranks are in this call.
    unsafe {
        let (Ok(Attached { rank, size, state: Some(state) }), Some(key)) = (find(host, parent), key(host)) else {
            return Ok(());
        };
        if state.comm.provider().is_none() {
            let state = Some(State { comm: state.comm.dup()?, parts: RecentParts::default() });
            let stored = store(host, child, key, Ok(Attached { rank: *rank, size: *size, state }));
            LAST.set((child, FREED.load(Relaxed), stored));
        }
    }
    Ok(())
}

fn remember(address: usize, job: Job) {
    let mut jobs = JOBS.lock();
    if jobs.get(&0).is_none_or(|largest| largest.size() < job.size()) {
        jobs.insert(0, job.clone());
    }
    jobs.insert(address, job);
}

/// Collective, and every rank gets the same verdict.
unsafe fn attach(host: &'static Host, comm: Handle) -> Attribute {
    let (mpi, byte) = (&host.mpi, host.handle("BYTE"));
    // SAFETY: the handle is valid.
    let facts =
        [mpi.Comm_test_inter, mpi.Comm_rank, mpi.Comm_size].map(|query| ask(|fact| unsafe { query(comm, fact) }));
    let [Some(0), Some(rank), Some(size)] = facts.map(|fact| fact.map(|fact| fact as usize)) else {
        return Err(Reason::Intercommunicator);
    };
    if SETUP.mode == Mode::Profile {
        return if loaded::has_gpu_runtime() { Err(Reason::Gpu) } else { Ok(Attached { rank, size, state: None }) };
    }
    let allgather = |mine: &[u8]| {
        let (mut all, len) = (vec![0u8; mine.len() * size], mine.len() as c_int);
        // SAFETY: there is room for every rank's bytes.
        let code =
            unsafe { (mpi.Allgather)(mine.as_ptr().cast(), len, byte, all.as_mut_ptr().cast(), len, byte, comm) };
        if code == 0 { Ok(all) } else { Err(format!("MPI error {code}")) }
    };
    let mine = [loaded::has_gpu_runtime().into(), SETUP.settings.is_some().into(), SETUP.mode as u32, SETUP.kinds];
    let all: Vec<[u32; 4]> =
        bytemuck::pod_collect_to_vec(&allgather(bytemuck::bytes_of(&mine)).or(Err(Reason::NoStart))?);
    if all.iter().any(|theirs| theirs[0] == 1) {
        return Err(Reason::Gpu);
    }
    let settings =
        SETUP.settings.clone().filter(|_| all.iter().all(|theirs| *theirs == mine)).ok_or(Reason::Settings)?;

    let largest = JOBS.lock().get(&0).cloned();
    let made = Comm::from_allgather_in(largest.as_ref(), rank, size, settings, allgather);
    let has_failed = allgather(&[made.is_err().into()]).map_or(true, |all| all.contains(&1));
    match made {
        Ok(comm) if !has_failed => {
            comm.job().on_idle(|| progress::turn(host));
            Ok(Attached { rank, size, state: Some(State { comm, parts: RecentParts::default() }) })
        }
        Err(error) if error.is_lack_of_verbs() => Err(Reason::NoVerbs),
        other => {
            static SAID: std::sync::Once = std::sync::Once::new();
            if let (0, Err(error)) = (rank, other) {
                SAID.call_once(|| say(format_args!("{error}; calls go to the host MPI")));
            }
            Err(Reason::NoStart)
        }
    }
}

pub fn is_first_in_world(host: &Host) -> bool {
    // SAFETY: the host is running.
    ask(|rank| unsafe { (host.mpi.Comm_rank)(host.handle("COMM_WORLD"), rank) }) == Some(0)
}

/// The program need not have freed its communicators.
pub fn leave_all() {
    let jobs = std::mem::take(&mut *JOBS.lock());
    jobs.values().for_each(Job::leave);
}
