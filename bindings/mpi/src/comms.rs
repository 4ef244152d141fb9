//! The zcoll communicator behind each of the host's.
//!
//! A communicator is entered in a table as it is made, if it stems from `MPI_COMM_WORLD` or `MPI_COMM_SELF` and has
//! only the world's ranks, which are known to have this library. Any other stays with the host. An attribute tells
//! when an entry's communicator ends. It is never read, since MPICH cannot be asked for one while it deletes them.
//!
//! Making one takes blocking exchanges, which a non-blocking call must not. So it is made along with the host's
//! where that can be done, and otherwise at the first blocking collective.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use zcoll::{Comm, Job, Op};

use crate::calls::mode::SETUP;
use crate::calls::reason::Reason;
use crate::host::handler::Handler;
use crate::host::place::Place;
use crate::host::recent::Recent;
use crate::host::{Handle, Host, Pointer, ask, clean, gpu, handle_at, make, progress, with_handle};
use crate::observed::{self, Object};
use crate::plans::plan::CallState;
use crate::plans::repeats::Repeats;
use crate::say::say;
use crate::transfers::{channels, orphans};

pub struct Attached {
    pub place: Place,
    pub state: CallState,
    pub repeats: Repeats,
    pub handler: Arc<Handler>,
    pub transport: &'static str,
    /// Until its first blocking collective, the program may yet load a GPU runtime.
    is_early: bool,
}

impl Attached {
    fn new(place: Place, comm: Comm, handle: Handle, is_early: bool) -> Self {
        let transport = comm.fabric().name();
        let (state, repeats) = (CallState { comm, parts: Default::default() }, Repeats::default());
        Self { place, transport, state, repeats, handler: Handler::new(handle), is_early }
    }
}

/// How the host has made a communicator.
#[derive(Clone, Copy, PartialEq)]
pub enum Making {
    Duplicate,
    Part,
    /// With a topology, or of ranks that lie close together.
    Near,
    /// A duplicate that is not finished yet.
    Started,
    Intercommunicator,
    Merged,
}

/// With `Reason::NotSetUp`, the ranks have yet to agree.
type Attachment = Result<Attached, Reason>;

/// The address of each communicator's boxed entry.
static TABLE: Mutex<BTreeMap<Handle, usize>> = Mutex::new(BTreeMap::new());
/// Goes up whenever a communicator is freed, after which its handle may mean another.
static FREED: AtomicU64 = AtomicU64::new(0);
/// The jobs in use, by the address of an entry. At 0 is the largest so far, of which later
/// communicators become parts if they can. Where they cannot, each starts a job of its own.
static JOBS: Mutex<BTreeMap<usize, Job>> = Mutex::new(BTreeMap::new());
/// Stops this library, once `MPI_Finalize` has run the program's callbacks.
static ON_FINALIZE: OnceLock<fn(&'static Host)> = OnceLock::new();

thread_local! {
    static RECENT: Recent<Attachment> = const { Recent::new() };
}

/// For a call that may block. The result is the caller's alone until that call ends.
#[inline]
pub unsafe fn find<'a>(host: &'static Host, comm: Handle) -> Result<&'a mut Attached, Reason> {
    // SAFETY: the handle is valid, and its entry lives until the communicator is freed.
    unsafe {
        let entry = &mut *known(comm)?;
        if matches!(entry, Err(Reason::NotSetUp) | Ok(Attached { is_early: true, .. })) {
            settle(host, comm, entry);
        }
        entry.as_mut().map_err(|why| *why)
    }
}

/// The same without waiting for any other rank.
#[inline(always)]
pub unsafe fn find_at_once<'a>(host: &'static Host, comm: Handle) -> Result<&'a mut Attached, Reason> {
    // SAFETY: as for `find`.
    unsafe {
        match &mut *known(comm)? {
            Err(Reason::NotSetUp) if Place::read(host, comm).is_none_or(|place| place.size == 1) => find(host, comm),
            entry => entry.as_mut().map_err(|why| *why),
        }
    }
}

/// Collective: what a communicator's first blocking call does first. A failure stays with it, for the call to report.
#[cold]
unsafe fn settle(host: &'static Host, comm: Handle, entry: &mut Attachment) {
    let (Ok(attached), mut has_gpu) = (&mut *entry, u8::from(gpu::is_in_use())) else {
        // SAFETY: the handle is valid.
        return fill(entry, unsafe { attach(host, comm, false) });
    };
    attached.is_early = false;
    if attached.state.comm.allreduce(&mut has_gpu, Op::Max).is_ok() && has_gpu == 1 {
        explain_absence(host, comm, Reason::Gpu.words(), GPU_CURE);
        *entry = Err(Reason::Gpu);
    }
}

#[inline]
fn known(comm: Handle) -> Result<*mut Attachment, Reason> {
    let comm = clean(comm);
    RECENT.with(|recent| recent.get(comm, FREED.load(Relaxed))).or_else(|| look_up(comm)).ok_or(Reason::Foreign)
}

#[cold]
fn look_up(comm: Handle) -> Option<*mut Attachment> {
    let freed = FREED.load(Relaxed);
    let entry = std::ptr::with_exposed_provenance_mut(*TABLE.lock().get(&comm)?);
    RECENT.with(|recent| recent.set(comm, freed, entry));
    Some(entry)
}

extern "C" fn copy(_: Handle, _: c_int, _: Pointer, _: Pointer, value: Pointer, is_copied: &mut c_int) -> c_int {
    // SAFETY: the host gives room for a pointer.
    unsafe { *value.cast::<Pointer>() = null_mut() };
    *is_copied = 1;
    0
}

/// `MPI_Finalize` starts with the attributes of `MPI_COMM_SELF`. Ours was set first, and so goes after the program's.
pub unsafe extern "C" fn delete(comm: Handle, _: c_int, _: Pointer, _: Pointer) -> c_int {
    channels::close(comm);
    Object::Comm(comm).forget();
    let removed = TABLE.lock().remove(&clean(comm));
    if let Some(address) = removed {
        FREED.fetch_add(1, Relaxed);
        let job = JOBS.lock().remove(&address);
        // SAFETY: it is the box that was entered, and has just left the table.
        drop((unsafe { Box::from_raw(std::ptr::with_exposed_provenance_mut::<Attachment>(address)) }, job));
    }
    if let (Some(host), Some(stop)) = (Host::get().filter(|host| clean(comm) == host.comm_self), ON_FINALIZE.get()) {
        stop(host);
    }
    0
}

/// A duplicate has the attribute from its parent.
unsafe fn enter(host: &Host, comm: Handle, has_attribute: bool, entry: Attachment) {
    static KEY: OnceLock<Option<c_int>> = OnceLock::new();
    let (mut boxed, mpi) = (Box::new(Err(Reason::NotSetUp)), &host.mpi);
    channels::open(host, comm, entry.as_ref().map(|it| (&it.state.comm, &it.handler)).map_err(|why| *why));
    Object::Comm(comm).enter();
    fill(&mut boxed, entry);
    TABLE.lock().insert(clean(comm), Box::into_raw(boxed).expose_provenance());
    // SAFETY: the host is running, and the handle is valid.
    unsafe {
        let key = KEY.get_or_init(|| ask(|key| (mpi.Comm_create_keyval)(copy, delete, key, null_mut())));
        key.filter(|_| !has_attribute).map(|key| (mpi.Comm_set_attr)(comm, key, null_mut()));
    }
}

fn fill(entry: &mut Attachment, value: Attachment) {
    if let Ok(attached) = &value {
        remember(std::ptr::from_mut(entry).addr(), attached.state.comm.job());
    }
    *entry = value;
}

/// Collective over the world, as the host starts.
pub unsafe fn start(host: &'static Host, on_finalize: fn(&'static Host)) {
    ON_FINALIZE.get_or_init(|| on_finalize);
    // SAFETY: the handles are valid.
    unsafe {
        enter(host, host.comm_world, false, attach(host, host.comm_world, true));
        // It is a part of the world's job, if that has one. A job of its own is left to its first blocking collective.
        let own = if JOBS.lock().is_empty() { Err(Reason::NotSetUp) } else { attach(host, host.comm_self, true) };
        enter(host, host.comm_self, false, own);
        observed::show_to(find_at_once(host, host.comm_world).ok().map(|world| &world.state.comm));
    }
}

/// Collective, on a communicator that the host has just made. A provider is slow to start, and so is a job of its
/// own, so one that would need either is left to its first blocking collective, unless it is `Near`.
pub unsafe fn adopt(host: &'static Host, making: Making, parent: Handle, child: Handle) -> zcoll::Result<()> {
    // SAFETY: both handles are valid. All the parent's ranks make a duplicate, but not all need make a part.
    unsafe {
        let found = match making {
            _ if child == host.comm_null => return Ok(()),
            Making::Duplicate => find(host, parent),
            Making::Part | Making::Near => find_at_once(host, parent),
            Making::Merged if !is_of_the_world(host, child, known(parent).is_ok()) => return Ok(()),
            _ => known(parent).and(Err(Reason::NotSetUp)),
        };
        let entry = match (making, found) {
            (_, Err(Reason::Foreign)) => return Ok(()),
            (Making::Near, Ok(_) | Err(Reason::NoVerbs)) => attach(host, child, true),
            (_, Ok(parent)) if parent.state.comm.provider().is_some() => Err(Reason::NotSetUp),
            (Making::Duplicate, Ok(Attached { place, state, .. })) => {
                Ok(Attached::new(place.clone(), state.comm.dup()?, child, false))
            }
            (_, Ok(_)) => attach(host, child, true),
            (Making::Duplicate, Err(why @ (Reason::NoVerbs | Reason::Gpu | Reason::Settings))) => Err(why),
            (_, Err(_)) => Err(Reason::NotSetUp),
        };
        enter(host, child, matches!(making, Making::Duplicate | Making::Started), entry);
    }
    Ok(())
}

/// Collective: whether all the ranks of a merged communicator are the world's, and know what it was merged from.
/// If it has a rank of another launch, every rank sees that by itself.
unsafe fn is_of_the_world(host: &Host, comm: Handle, knows_parent: bool) -> bool {
    let (mpi, byte) = (&host.mpi, host.byte);
    // SAFETY: the handles are valid, and each group is freed once.
    unsafe {
        let [ours, world] = [comm, host.comm_world].map(|of| make(|group| (mpi.Comm_group)(of, group)));
        let all = ours.zip(world).and_then(|(ours, world)| make(|group| (mpi.Group_union)(ours, world, group)));
        let sizes = [all, world].map(|group| group.and_then(|group| ask(|size| (mpi.Group_size)(group, size))));
        [ours, world, all].into_iter().flatten().for_each(|group| _ = with_handle(group, |it| (mpi.Group_free)(it)));
        let (mut knows, own) =
            (vec![0u8; ask(|size| (mpi.Comm_size)(comm, size)).unwrap_or(0) as usize], [knows_parent]);
        sizes[0] == sizes[1]
            && (mpi.Allgather)(own.as_ptr().cast(), 1, byte, knows.as_mut_ptr().cast(), 1, byte, comm) == 0
            && !knows.contains(&0)
    }
}

fn remember(address: usize, job: Job) {
    let mut jobs = JOBS.lock();
    if jobs.get(&0).is_none_or(|largest| largest.size() < job.size()) {
        jobs.insert(0, job.clone());
    }
    jobs.insert(address, job);
}

const GPU_CURE: &str =
    "zcoll takes only NVIDIA's, with a driver for CUDA 12 or later, so set ZCOLL_MPI=off for this program";

/// Says once for the job why the world's calls stay with the host, since nothing else would show it.
fn explain_absence(host: &Host, comm: Handle, why: impl std::fmt::Display, cure: &str) {
    if clean(comm) == host.comm_world && is_first_in_world(host) {
        say(format_args!("calls on MPI_COMM_WORLD stay with the program's MPI: {why}; {cure}"));
    }
}

/// Collective, and every rank gets the same verdict.
#[cold]
unsafe fn attach(host: &'static Host, comm: Handle, is_early: bool) -> Attachment {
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
        gpu::is_in_use().into(),
        SETUP.settings.is_some().into(),
        SETUP.mode as u32,
        SETUP.kinds,
        SETUP.has_progress.into(),
    ];
    let all = observed::meet("a communicator's first collective", Object::Comm(comm), || {
        allgather(bytemuck::bytes_of(&mine))
    });
    let all: Vec<[u32; 5]> = bytemuck::pod_collect_to_vec(&all.or(Err(Reason::NoStart))?);
    let stand_aside = |why: Reason, cure| {
        explain_absence(host, comm, why.words(), cure);
        why
    };
    if all.iter().any(|theirs| theirs[0] == 1) {
        return Err(stand_aside(Reason::Gpu, GPU_CURE));
    }
    let settings = SETUP.settings.clone().filter(|_| all.iter().all(|theirs| *theirs == mine));
    let cure = "give every rank valid settings, and the same ZCOLL_MPI and ZCOLL_PROGRESS";
    let settings = settings.ok_or_else(|| stand_aside(Reason::Settings, cure))?;

    let largest = JOBS.lock().get(&0).cloned();
    let made = Comm::from_allgather_in(largest.as_ref(), rank, size, settings, allgather);
    let has_failed = allgather(&[made.is_err().into()]).map_or(true, |all| all.contains(&1));
    match made {
        Ok(made) if !has_failed => {
            made.job().on_idle(progress::turn);
            // SAFETY: the handle is valid.
            unsafe { copy_name(host, comm, &made) };
            Ok(Attached::new(place, made, clean(comm), is_early))
        }
        Err(error) if error.is_lack_of_verbs() => {
            let cure = "set ZCOLL_TRANSPORT=tcp to carry them over TCP, or see `zcoll info` on each node";
            explain_absence(host, comm, error, cure);
            Err(Reason::NoVerbs)
        }
        other => {
            static SAID: std::sync::Once = std::sync::Once::new();
            if let (0, Err(error)) = (rank, other) {
                SAID.call_once(|| say(format_args!("{error}; calls go to the host MPI")));
            }
            Err(Reason::NoStart)
        }
    }
}

/// Gives zcoll's communicator the name of the host's, if that has one.
unsafe fn copy_name(host: &Host, from: Handle, to: &Comm) {
    // SAFETY: the handle is valid.
    unsafe { host.name_of(host.mpi.Comm_get_name, from) }.into_iter().for_each(|name| to.set_name(&name));
}

/// Passes on the code with which the host has named a communicator.
pub unsafe fn after_naming(code: c_int, comm: Handle) -> c_int {
    // SAFETY: the handle is valid, and its entry lives until the communicator is freed.
    unsafe {
        if let (0, Some(host), Ok(entry)) = (code, Host::get(), known(comm)) {
            (*entry).iter().for_each(|attached| copy_name(host, comm, &attached.state.comm));
            Object::Comm(comm).enter();
        }
    }
    code
}

/// Frees the communicator whose handle a variable holds.
pub unsafe fn free(variable: Pointer, on_host: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: the program's promises, and an entry lives until its communicator is freed.
    unsafe {
        let found = Host::get().filter(|_| !variable.is_null()).and_then(|host| {
            let comm = handle_at(variable, 0);
            let of_collectives = (*known(comm).ok()?).as_ref().map(|attached| &attached.handler);
            Some((host, of_collectives.or_else(|_| channels::find(comm).map(|it| &it.handler)).ok()?.clone()))
        });
        match found {
            Some((host, handler)) => handler.outlast(host, on_host),
            None => on_host(),
        }
    }
}

/// Frees it once its messages have finished, also those that have no request.
pub unsafe fn disconnect(variable: Pointer, on_host: impl FnOnce() -> c_int) -> c_int {
    const NAME: &str = "MPI_Comm_disconnect";
    let Some(host) = Host::get().filter(|_| !variable.is_null()) else { return on_host() };
    // SAFETY: the program's promises.
    unsafe {
        let comm = handle_at(variable, 0);
        if let Ok(Err(error)) = channels::find(comm).map(|channel| channel.mailbox.wait_for_all(NAME)) {
            say(format_args!("the MPI call comm_disconnect has failed: {error}"));
            return host.raise(comm);
        }
        orphans::sweep(host, usize::MAX);
        free(variable, || observed::meet(NAME, Object::Comm(comm), on_host))
    }
}

/// Gives every job a turn, and returns whether none can get further until another rank acts.
pub fn are_at_rest() -> bool {
    let jobs = Vec::from_iter(JOBS.lock().values().cloned());
    jobs.iter().filter(|job| !job.is_at_rest()).count() == 0
}

pub fn is_first_in_world(host: &Host) -> bool {
    // SAFETY: the host is running.
    ask(|rank| unsafe { (host.mpi.Comm_rank)(host.comm_world, rank) }) == Some(0)
}

/// The program need not have freed its communicators.
pub fn leave_all() {
    let jobs = std::mem::take(&mut *JOBS.lock());
    jobs.values().for_each(Job::leave);
}
