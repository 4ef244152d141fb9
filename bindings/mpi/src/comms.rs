//! The zcoll communicator behind each of the host's. It is kept in an attribute.
//!
//! Making one takes blocking exchanges, which a non-blocking call must not. So it is made along with the host's
//! where that can be done, and otherwise at the first blocking collective.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use zcoll::{Comm, Job, Op};

use crate::host::{Handle, Host, Pointer, ask, clean, copy_nothing};
use crate::mode::SETUP;
use crate::neighbourhood::Neighbourhood;
use crate::parts::RecentParts;
use crate::stats::Reason;
use crate::{loaded, progress, say};

pub struct Attached {
    pub place: Place,
    pub state: State,
    /// Requests look here for whether the host's communicator still exists.
    pub handle: Arc<Handle>,
    pub transport: &'static str,
    /// Until its first blocking collective, the program may yet load a GPU runtime.
    is_early: bool,
}

/// This rank's place in a communicator.
#[derive(Clone)]
pub struct Place {
    pub rank: usize,
    pub size: usize,
    pub neighbourhood: Option<Arc<Neighbourhood>>,
}

impl Place {
    /// `None` for an intercommunicator.
    pub unsafe fn read(host: &Host, comm: Handle) -> Option<Self> {
        let queries = [host.mpi.Comm_test_inter, host.mpi.Comm_rank, host.mpi.Comm_size];
        // SAFETY: the handle is valid.
        unsafe {
            let facts = queries.map(|query| ask(|fact| query(comm, fact)).map(|fact| fact as usize));
            let [Some(0), Some(rank), Some(size)] = facts else { return None };
            Some(Self { rank, size, neighbourhood: Neighbourhood::read(host, comm, rank).map(Arc::new) })
        }
    }
}

impl Attached {
    fn new(place: Place, comm: Comm, handle: Handle, is_early: bool) -> Self {
        let transport = comm.fabric().name();
        Self { place, transport, state: State { comm, parts: Default::default() }, handle: handle.into(), is_early }
    }
}

/// How the host has made a communicator.
#[derive(Clone, Copy, PartialEq)]
pub enum Making {
    Duplicate,
    Part,
    /// With a topology, or of ranks that lie close together.
    Near,
}

pub struct State {
    pub comm: Comm,
    /// Of inputs and of outputs.
    pub parts: [RecentParts; 2],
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

/// For a call that may block. The result is the caller's alone until that call ends.
#[inline(always)]
pub unsafe fn find<'a>(host: &'static Host, comm: Handle) -> Result<&'a mut Attached, Reason> {
    // SAFETY: the handle is valid, and its attribute lives until the communicator is freed.
    unsafe {
        let attribute = &mut *known(host, comm)?.unwrap_or_else(|| store(host, comm, attach(host, comm, false)));
        if attribute.as_ref().is_ok_and(|attached| attached.is_early) {
            confirm(attribute);
        }
        attribute.as_mut().map_err(|why| *why)
    }
}

/// The same without waiting for any other rank.
#[inline(always)]
pub unsafe fn find_at_once<'a>(host: &'static Host, comm: Handle) -> Result<&'a mut Attached, Reason> {
    // SAFETY: as for `find`.
    unsafe {
        match known(host, comm)? {
            Some(attribute) => (*attribute).as_mut().map_err(|why| *why),
            None if Place::read(host, comm).is_none_or(|place| place.size == 1) => find(host, comm),
            None => Err(Reason::NotSetUp),
        }
    }
}

/// A failure stays with the communicator, for the call itself to report.
#[cold]
fn confirm(attribute: &mut Attribute) {
    let (Ok(attached), mut has_gpu) = (&mut *attribute, u8::from(loaded::has_gpu_runtime())) else { return };
    attached.is_early = false;
    if attached.state.comm.allreduce(&mut has_gpu, Op::Max).is_ok() && has_gpu == 1 {
        *attribute = Err(Reason::Gpu);
    }
}

#[inline(always)]
unsafe fn known(host: &Host, comm: Handle) -> Result<Option<*mut Attribute>, Reason> {
    let (comm, last) = (clean(comm), LAST.get());
    if (last.0, last.1) == (comm, FREED.load(Relaxed)) {
        return Ok(Some(last.2));
    }
    // SAFETY: the handle is valid if it is not null.
    unsafe { look_up(host, comm) }.ok_or(Reason::Arguments)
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
unsafe fn look_up(host: &Host, comm: Handle) -> Option<Option<*mut Attribute>> {
    let (mut stored, freed) = (null_mut(), FREED.load(Relaxed));
    // SAFETY: the handle is valid if it is not null.
    let found = unsafe {
        let key = key(host).filter(|_| comm != host.comm_null && comm != 0)?;
        ask(|found| (host.mpi.Comm_get_attr)(comm, key, &mut stored, found))?
    };
    Some((found != 0).then_some(stored.cast()).inspect(|&stored| LAST.set((comm, freed, stored))))
}

#[cold]
unsafe fn store(host: &Host, comm: Handle, attribute: Attribute) -> *mut Attribute {
    let attribute = Box::new(attribute);
    if let Ok(attached) = &*attribute {
        remember((&raw const *attribute).addr(), attached.state.comm.job());
    }
    let stored = Box::into_raw(attribute);
    // SAFETY: the handle is valid.
    unsafe { key(host).map(|key| (host.mpi.Comm_set_attr)(comm, key, stored.cast())) };
    LAST.set((clean(comm), FREED.load(Relaxed), stored));
    stored
}

/// Collective.
pub unsafe fn attach_early(host: &'static Host, comm: Handle) {
    // SAFETY: the handle is valid.
    unsafe { store(host, comm, attach(host, comm, true)) };
}

/// Collective, on a communicator that the host has just made. A provider is slow to start, and so is a job of its
/// own, so one that would need either is left to its first blocking collective, unless it is `Near`.
pub unsafe fn adopt(host: &'static Host, making: Making, parent: Handle, child: Handle) -> zcoll::Result<()> {
    // SAFETY: both handles are valid. All the parent's ranks make a duplicate, but not all need make a part.
    unsafe {
        let found = match making {
            Making::Duplicate => find(host, parent),
            _ if child == host.comm_null => return Ok(()),
            _ => find_at_once(host, parent),
        };
        match (making, found) {
            (Making::Near, Ok(_) | Err(Reason::NoVerbs)) => attach_early(host, child),
            (_, Ok(parent)) if parent.state.comm.provider().is_some() => {}
            (Making::Duplicate, Ok(Attached { place, state, .. })) => {
                store(host, child, Ok(Attached::new(place.clone(), state.comm.dup()?, child, false)));
            }
            (_, Ok(_)) => attach_early(host, child),
            (Making::Duplicate, Err(why @ (Reason::NoVerbs | Reason::Gpu | Reason::Settings))) => {
                store(host, child, Err(why));
            }
            (_, Err(_)) => {}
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
#[cold]
unsafe fn attach(host: &'static Host, comm: Handle, is_early: bool) -> Attribute {
    let (mpi, byte) = (&host.mpi, host.byte);
    // SAFETY: the handle is valid.
    let place @ Place { rank, size, .. } = unsafe { Place::read(host, comm) }.ok_or(Reason::Intercommunicator)?;
    let allgather = |mine: &[u8]| {
        let (mut all, len) = (vec![0u8; mine.len() * size], mine.len() as c_int);
        // SAFETY: there is room for every rank's bytes.
        let code =
            unsafe { (mpi.Allgather)(mine.as_ptr().cast(), len, byte, all.as_mut_ptr().cast(), len, byte, comm) };
        if code == 0 { Ok(all) } else { Err(format!("MPI error {code}")) }
    };
    let mine = [
        loaded::has_gpu_runtime().into(),
        SETUP.settings.is_some().into(),
        SETUP.mode as u32,
        SETUP.kinds,
        SETUP.has_progress.into(),
    ];
    let all: Vec<[u32; 5]> =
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
        Ok(made) if !has_failed => {
            made.job().on_idle(|| progress::turn(host));
            Ok(Attached::new(place, made, clean(comm), is_early))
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
