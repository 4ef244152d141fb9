//! UCC's functions. The callers of each keep the contract that `ucc.h` gives for it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{CStr, CString, c_char, c_void};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::ptr::{null_mut, with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use crate::collective::Collective;
use crate::sys::*;
use crate::{LONGEST_BCAST, scores, switch, variant_is};

/// The oldest minor version that sites are taken to have.
const OLDEST: u32 = 1;

#[derive(Clone)]
struct Config {
    host_tune: String,
    sharp_tune: String,
    devices: String,
}

struct Context {
    config: Config,
    /// Equal on all its ranks.
    name: u64,
    teams: Mutex<Vec<Arc<Team>>>,
    oob: ucc_oob_coll_t,
    /// It stands for the host layer's worker, which the other ranks need alive while they flush.
    _worker: UnixDatagram,
    workers: Vec<SocketAddr>,
}

fn worker_at(name: u64) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("sharp-stand-in-worker-{name:x}")).expect("the name is short")
}

struct Team {
    config: Config,
    rank: usize,
    size: usize,
    /// The link, if the SHARP layer has joined, and the requests under way.
    sharp: Option<Mutex<(switch::Link, VecDeque<Arc<Request>>)>>,
    requests: AtomicUsize,
    is_destroyed: AtomicBool,
}

#[repr(C)]
struct Request {
    status: AtomicI32,
    collective: Collective,
    team: Arc<Team>,
}

thread_local! {
    static CONTEXTS: RefCell<CString> = RefCell::default();
    static TEAMS: RefCell<Vec<Weak<Team>>> = RefCell::default();
    static ANSWER: RefCell<CString> = RefCell::default();
}

/// Acts on the link of each team that this thread has made, and lists the numbers that come of that.
fn on_links(act: fn(&mut switch::Link) -> usize) -> *const c_char {
    let of_team = |team: &Weak<Team>| Some(format!("{} ", act(&mut team.upgrade()?.sharp.as_ref()?.lock().unwrap().0)));
    let text: String = TEAMS.with_borrow(|teams| teams.iter().filter_map(of_team).collect());
    ANSWER.set(CString::new(text).expect("it has only digits and spaces"));
    ANSWER.with_borrow(|text| text.as_ptr())
}

/// The bytes that each of this thread's teams has sent. UCC has no such function.
#[unsafe(no_mangle)]
extern "C" fn stand_in_bytes() -> *const c_char {
    on_links(|link| link.bytes_sent)
}

/// Breaks the links of this thread's teams for good. UCC has no such function.
#[unsafe(no_mangle)]
extern "C" fn stand_in_break() -> *const c_char {
    on_links(|link| usize::from(std::mem::replace(&mut link.is_broken, true)))
}

/// For each context that this thread has made, its ranks and its SHARP devices. UCC has no such function.
#[unsafe(no_mangle)]
extern "C" fn stand_in_contexts() -> *const c_char {
    CONTEXTS.with_borrow(|text| text.as_ptr())
}

/// # Safety
/// `oob` works as `ucc.h` says.
unsafe fn allgather(oob: &ucc_oob_coll_t, mut own: [u64; 2]) -> Option<Vec<[u64; 2]>> {
    let (mut all, mut request) = (vec![[0; 2]; oob.n_oob_eps as usize], null_mut());
    // SAFETY: the caller's promise, and there is room for every rank's words.
    unsafe {
        let mut status =
            oob.allgather?((&raw mut own).cast(), all.as_mut_ptr().cast(), 16, oob.coll_info, &mut request);
        if status != UCC_OK {
            return None;
        }
        status = std::iter::repeat_with(|| oob.req_test.map(|test| test(request)))
            .flatten()
            .find(|&it| it != UCC_INPROGRESS)?;
        (oob.req_free?(request) == UCC_OK && status == UCC_OK).then_some(all)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_status_string(status: ucc_status_t) -> *const c_char {
    if status == UCC_ERR_NOT_SUPPORTED { c"not supported" } else { c"an error of the stand-in" }.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_config_read(_: *const c_char, _: *const c_char, config: &mut *mut u8) -> ucc_status_t {
    *config = std::ptr::dangling_mut();
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_config_release(_: *mut u8) {}

/// UCC has no lock here, and frees a pool twice when threads meet. The pause makes a meeting likely.
fn count_users() {
    static COUNTING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _alone = COUNTING.try_lock().expect("two threads start or end UCC at once");
    std::thread::sleep(std::time::Duration::from_millis(1));
}

#[unsafe(no_mangle)]
extern "C" fn ucc_init_version(
    major: u32,
    minor: u32,
    _: *const c_void,
    _: *mut u8,
    lib: &mut *mut u8,
) -> ucc_status_t {
    count_users();
    assert!(minor <= OLDEST, "UCC 1.{OLDEST} would warn on every rank that it is older than 1.{minor}");
    *lib = std::ptr::dangling_mut();
    if major == 1 { UCC_OK } else { UCC_ERR_NOT_SUPPORTED }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_finalize(_: *mut u8) -> ucc_status_t {
    count_users();
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_config_read(_: *mut u8, _: *const c_char, config: &mut *mut Config) -> ucc_status_t {
    let [host_tune, sharp_tune, devices] = ["UCP_TUNE", "SHARP_TUNE", "SHARP_DEVICES"]
        .map(|name| std::env::var(format!("UCC_TL_{name}")).unwrap_or_default());
    *config = Box::into_raw(Box::new(Config { host_tune, sharp_tune, devices }));
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_config_release(_: Box<Config>) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_context_config_modify(
    config: &mut Config,
    layer: *const c_char,
    name: *const c_char,
    value: *const c_char,
) -> ucc_status_t {
    // SAFETY: the three are strings.
    let [layer, name, value] = [layer, name, value].map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    *match (&*layer, &*name) {
        ("tl/ucp", "TUNE") => &mut config.host_tune,
        ("tl/sharp", "TUNE") => &mut config.sharp_tune,
        ("tl/sharp", "DEVICES") => &mut config.devices,
        _ => return UCC_ERR_NOT_FOUND,
    } = value.into();
    UCC_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_context_create(
    _: *mut u8,
    wanted: &ucc_context_params_t,
    config: &Config,
    context: &mut *mut Context,
) -> ucc_status_t {
    let own = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id());
    let _worker = UnixDatagram::bind_addr(&worker_at(own)).expect("the name is fresh");
    // SAFETY: the caller's promise.
    let Some(all) = (unsafe { allgather(&wanted.oob, [own, 0]) }) else { return UCC_ERR_NO_MESSAGE };
    let text = format!("{}[{} on {}]", CONTEXTS.take().to_string_lossy(), all.len(), config.devices);
    CONTEXTS.set(CString::new(text).expect("its parts were strings"));
    let (config, workers) = (config.clone(), all.iter().map(|theirs| worker_at(theirs[0])).collect());
    let made = Context { config, name: all[0][0], teams: Mutex::default(), oob: wanted.oob, _worker, workers };
    *context = Box::into_raw(Box::new(made));
    UCC_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_context_destroy(context: Box<Context>) -> ucc_status_t {
    assert!(context.teams.lock().unwrap().iter().all(|team| team.is_destroyed.load(SeqCst)), "a team is left");
    // The first rank is slow to flush, which the others have to wait out in the barrier.
    std::thread::sleep(std::time::Duration::from_millis(if context.oob.oob_ep == 0 { 20 } else { 0 }));
    for worker in &context.workers {
        UnixDatagram::unbound()
            .and_then(|it| it.connect_addr(worker))
            .expect("a worker has ended before a flush to it");
    }
    // SAFETY: the caller's promise at the context's making.
    unsafe { allgather(&context.oob, [0; 2]) }.map_or(UCC_ERR_NO_MESSAGE, |_| UCC_OK)
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_progress(context: &Context) -> ucc_status_t {
    let mut teams = context.teams.lock().unwrap();
    teams.retain(|team| !team.is_destroyed.load(SeqCst));
    for sharp in teams.iter().filter_map(|team| team.sharp.as_ref()) {
        let (link, under_way) = &mut *sharp.lock().unwrap();
        while let Some(result) = link.result() {
            let request = under_way.pop_front().expect("each result has a request");
            let target = &request.collective.target;
            request.collective.check_bounds();
            if !target.is_empty() {
                // SAFETY: the caller leaves the buffer to the request until it has ended.
                unsafe { with_exposed_provenance_mut::<u8>(target.start).copy_from(result.as_ptr(), target.len()) };
            }
            request.status.store(UCC_OK, SeqCst);
        }
    }
    UCC_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_team_create_post(
    context: &&Context,
    _: u32,
    wanted: &ucc_team_params_t,
    made: &mut *const Team,
) -> ucc_status_t {
    let (rank, size, config) = (wanted.oob.oob_ep as usize, wanted.oob.n_oob_eps as usize, context.config.clone());
    // A `TUNE` of plain 0 stops a layer's context, and the service team needs that of the host layer.
    if config.host_tune == "0" {
        return UCC_ERR_NO_MESSAGE;
    }
    let least = std::env::var("UCC_TL_SHARP_MIN_TEAM_SIZE").map_or(4, |text| text.parse().expect("a number"));
    let has_sharp = size >= least && config.sharp_tune != "0";
    let own = [context.name, if has_sharp && rank == 0 { switch::start(size) } else { 0 }];
    // SAFETY: the caller's promise.
    let Some(all) = (unsafe { allgather(&wanted.oob, own) }) else { return UCC_ERR_NO_MESSAGE };
    assert!(all.iter().all(|theirs| theirs[0] == context.name), "the ranks of a team are in different contexts");
    let sharp = has_sharp.then(|| Mutex::new((switch::Link::join(all[0][1], rank, size), VecDeque::new())));
    let team = Arc::new(Team { config, rank, size, sharp, requests: 0.into(), is_destroyed: false.into() });
    context.teams.lock().unwrap().push(team.clone());
    TEAMS.with_borrow_mut(|teams| teams.push(Arc::downgrade(&team)));
    *made = Arc::into_raw(team);
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_team_create_test(_: &Team) -> ucc_status_t {
    UCC_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_team_destroy(team: *const Team) -> ucc_status_t {
    // SAFETY: it came from `ucc_team_create_post`, and this is its last use.
    let team = unsafe { Arc::from_raw(team) };
    assert_eq!(team.requests.load(SeqCst), 0, "requests are left");
    team.is_destroyed.store(true, SeqCst);
    UCC_OK
}

/// # Safety
/// The pointer came from `Arc::into_raw`, and has not been given back.
unsafe fn share<T>(handle: *const T) -> Arc<T> {
    // SAFETY: the caller's promise.
    unsafe {
        Arc::increment_strong_count(handle);
        Arc::from_raw(handle)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_collective_init(
    arguments: &ucc_coll_args_t,
    made: &mut *const Request,
    team: *const Team,
) -> ucc_status_t {
    // SAFETY: the team is live, and the arguments are initialised.
    let (collective, team) = unsafe { (Collective::new(arguments, (*team).rank, (*team).size), share(team)) };
    let (terms, len) = (collective.terms, collective.terms.len as u64);
    if !(team.sharp.is_some() && scores::sharp_allows(&team.config.sharp_tune, terms.kind, len) && terms.is_supported())
    {
        assert!(!scores::allows(&team.config.host_tune, terms.kind, len), "{terms:?} would run on the host layer");
        return UCC_ERR_NOT_SUPPORTED;
    }
    team.requests.fetch_add(1, SeqCst);
    *made = Arc::into_raw(Arc::new(Request { status: UCC_OPERATION_INITIALIZED.into(), collective, team }));
    UCC_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_collective_post(request: *const Request) -> ucc_status_t {
    // SAFETY: the request is live.
    let request = unsafe { share(request) };
    let (Collective { terms, source, .. }, team) = (&request.collective, &request.team);
    assert_eq!(request.status.swap(UCC_INPROGRESS, SeqCst), UCC_OPERATION_INITIALIZED, "a request is posted twice");
    request.collective.check_bounds();
    let has_limit = !variant_is("uneven") || team.rank == team.size - 1;
    if terms.kind == UCC_COLL_TYPE_BCAST && terms.len > LONGEST_BCAST && has_limit {
        request.status.store(UCC_ERR_NOT_SUPPORTED, SeqCst);
        return UCC_ERR_NOT_SUPPORTED;
    }
    // SAFETY: the caller has given the buffer to the request.
    let read = || unsafe { std::slice::from_raw_parts(with_exposed_provenance(source.start), source.len()) };
    let (link, under_way) = &mut *team.sharp.as_ref().expect("only this layer takes requests").lock().unwrap();
    link.request(*terms, if source.is_empty() { &[] } else { read() });
    under_way.push_back(request.clone());
    UCC_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_collective_finalize(request: *const Request) -> ucc_status_t {
    // SAFETY: it came from `ucc_collective_init`, and this is its last use.
    let request = unsafe { Arc::from_raw(request) };
    assert_ne!(request.status.load(SeqCst), UCC_INPROGRESS, "a request is released while it runs");
    request.team.requests.fetch_sub(1, SeqCst);
    UCC_OK
}
