//! Whether zcoll carries a communicator's messages. That is settled for good as the communicator is made.
//!
//! The table is apart from that of the collectives, since any number of threads may use an entry at once.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Deref;
use std::ptr::null;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use zcoll::{Comm, Mailbox, WaitCount};

use crate::calls::mode::{Mode, SETUP};
use crate::calls::reason::Reason;
use crate::calls::stats::{Outcome, Row};
use crate::host::handler::Handler;
use crate::host::place::Place;
use crate::host::recent::Recent;
use crate::host::{Handle, Host, clean};

/// It lasts as long as the communicator, or any request on it.
pub struct Channel {
    pub mailbox: Mailbox,
    pub size: usize,
    pub highest_tag: c_int,
    transport: &'static str,
    pub keeps_stats: bool,
    comm: Handle,
    pub handler: Arc<Handler>,
    /// Whether the program has attached a buffer to the communicator itself.
    pub has_buffer: AtomicBool,
}

/// A share in a channel. Each request has one, and an atomic count would be an eighth of a short message's time.
#[derive(Clone)]
pub enum Share {
    Threaded(Arc<Channel>),
    /// The program makes one call at a time.
    Serial(Rc<Channel>),
}

// SAFETY: a serial one is cloned and dropped only in the program's calls, which it keeps apart and in order.
unsafe impl Send for Share {}

impl Deref for Share {
    type Target = Channel;

    #[inline]
    fn deref(&self) -> &Channel {
        match self {
            Self::Threaded(channel) => channel,
            Self::Serial(channel) => channel,
        }
    }
}

type Routing = Result<Share, Reason>;

static TABLE: Mutex<BTreeMap<Handle, Box<Routing>>> = Mutex::new(BTreeMap::new());
/// Goes up whenever a communicator is freed, after which its handle may mean another.
static FREED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static RECENT: Recent<Routing> = const { Recent::new() };
}

impl Channel {
    fn share(host: &Host, comm: Handle, of: &Comm, handler: &Arc<Handler>) -> Share {
        let (mut bound, is_threaded) = (null(), host.is_threaded);
        // SAFETY: the host is running, and the attribute is an integer of its own.
        let bound = unsafe {
            (host.mpi.Comm_get_attr)(host.comm_world, host.constant("TAG_UB") as c_int, &mut bound, &mut 0);
            bound.as_ref()
        };
        let channel = Self {
            mailbox: of.mailbox(is_threaded, &WAITS),
            size: of.size(),
            highest_tag: bound.copied().unwrap_or(c_int::MAX),
            transport: of.fabric().name(),
            keeps_stats: SETUP.keeps_stats,
            comm,
            handler: handler.clone(),
            has_buffer: false.into(),
        };
        if is_threaded { Share::Threaded(channel.into()) } else { Share::Serial(channel.into()) }
    }

    pub fn row(&self, name: &'static str) -> Row {
        Row::Message(name, Outcome::Handled(self.transport))
    }

    /// The buffer that its buffered sends count against.
    pub fn buffer(&self) -> Buffer {
        Buffer(self.has_buffer.load(Relaxed).then_some(self.comm))
    }
}

/// Enters a communicator that has just been made, with what its ranks have agreed on.
pub fn open(host: &Host, comm: Handle, agreed: Result<(&Comm, &Arc<Handler>), Reason>) {
    let entry = SETUP.admits_messages().and(match (agreed, SETUP.mode) {
        (Err(Reason::NotSetUp), _) => Err(Reason::Late),
        (Ok(_), Mode::Profile) => Err(Reason::Profile),
        (Ok(_), Mode::Verify) => Err(Reason::Verify),
        (agreed, _) => agreed,
    });
    let entry = Box::new(entry.map(|(of, handler)| Channel::share(host, clean(comm), of, handler)));
    TABLE.lock().insert(clean(comm), entry);
}

pub fn close(comm: Handle) {
    let entry = TABLE.lock().remove(&clean(comm));
    FREED.fetch_add(1, Relaxed);
    drop(entry);
}

/// The result lasts until the communicator is freed.
#[inline]
pub unsafe fn find<'a>(comm: Handle) -> Result<&'a Share, Reason> {
    let comm = clean(comm);
    let entry = match RECENT.with(|recent| recent.get(comm, FREED.load(Relaxed))) {
        Some(entry) => entry,
        None => look_up(comm)?,
    };
    // SAFETY: no communicator has been freed since the entry was found.
    unsafe { &*entry }.as_ref().map_err(|why| *why)
}

#[cold]
fn look_up(comm: Handle) -> Result<*const Routing, Reason> {
    SETUP.admits_messages()?;
    let freed = FREED.load(Relaxed);
    let entry = std::ptr::from_ref(&**TABLE.lock().get(&comm).ok_or(Reason::Foreign)?);
    RECENT.with(|recent| recent.set(comm, freed, entry));
    Ok(entry)
}

/// The same reason, told more closely. It asks the host, so it is only for a call that the host has found valid.
pub unsafe fn explain(host: &Host, comm: Handle, why: Reason) -> Reason {
    // SAFETY: the handle is valid.
    if why == Reason::Late && unsafe { Place::read(host, comm) }.is_none() { Reason::Intercommunicator } else { why }
}

/// The attached buffer that a send would have used: a communicator's, or else the process's.
#[derive(Clone, Copy, PartialEq)]
pub struct Buffer(pub Option<Handle>);

pub static WAITS: WaitCount = WaitCount::new();
