//! A job's UCC, and the contexts of its leaders.
//!
//! A context is made by the first communicator whose leaders need it, and serves every later one whose
//! leaders are all in it, on the same port. It lasts as long as the job, since ending one needs its other ranks' progress.

use std::ffi::{CStr, CString};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::exchange::Exchange;
use super::library::{Config, Opened};
use super::sys::*;
use crate::datatype::signature::ANY;
use crate::engine::Group;
use crate::error::{Result, refuse};
use crate::offload::Allgather;
use crate::offload::vote::Voters;
use crate::settings::Settings;
use crate::transport::shm::Stamp;
use crate::transport::verbs::Choice;

/// The layers that run on hosts, besides `tl/ucp`.
const OTHER_HOST_LAYERS: [&CStr; 6] = [c"tl/shm", c"tl/mlx5", c"tl/cuda", c"tl/nccl", c"tl/rccl", c"tl/self"];
/// Each context takes a tree of the switches, so `auto` gives each port of a rank no more than these.
const MOST_CONTEXTS: usize = 8;

/// How long a leader waits for the others to end a context too.
const CLOSING: Duration = Duration::from_secs(2);

pub(crate) struct Ucc {
    pub only_sharp: bool,
    contexts: Mutex<Vec<Arc<Context>>>,
    opened: Arc<Opened>,
}

impl Ucc {
    pub fn load(settings: &Settings, only_sharp: bool) -> Result<Self> {
        Ok(Self { only_sharp, contexts: Mutex::default(), opened: Arc::new(Opened::new(settings)?) })
    }

    pub fn has_sharp_layer(&self) -> bool {
        self.opened.config().is_ok_and(|config| config.set(c"tl/sharp", c"DEVICES", c""))
    }

    /// The scores of the SHARP layer stay as the site has them.
    fn configure(&self, port: Option<&Choice>) -> Result<Config<'_>> {
        let (config, is_unset) = (self.opened.config()?, |name| std::env::var_os(name).is_none());
        if self.only_sharp {
            // A plain 0 would stop the layer, through which UCC forms its teams. This only keeps collectives from it.
            config.set(c"tl/ucp", c"TUNE", c"0-inf:0");
            OTHER_HOST_LAYERS.iter().for_each(|layer| _ = config.set(layer, c"TUNE", c"0"));
        } else if is_unset("UCC_TL_UCP_TUNE") {
            // With the default for short messages, each rank adds in its own order, and floats differ between ranks.
            config.set(c"tl/ucp", c"TUNE", c"allreduce:@sra_knomial");
        }
        let port = port.filter(|choice| !choice.port.ethernet && is_unset("UCC_TL_SHARP_DEVICES"));
        let name =
            port.and_then(|choice| CString::new(format!("{}:{}", choice.hca.device().name, choice.port.number)).ok());
        name.inspect(|name| _ = config.set(c"tl/sharp", c"DEVICES", name));
        Ok(config)
    }

    /// Collective over the leaders, for their team with this `ordinal`. `port` is a place among this rank's.
    pub(super) fn context_of(
        &self,
        leaders: &Group,
        (ordinal, port): (usize, usize),
        allgather: Allgather,
    ) -> Result<Arc<Context>> {
        let has_all =
            |context: &&Arc<Context>| leaders.members.iter().all(|rank| context.ranks.binary_search(rank).is_ok());
        let (found, count) = {
            let contexts = self.contexts.lock();
            let on_port = || contexts.iter().filter(|context| context.port == port);
            (on_port().find(has_all).cloned(), on_port().count())
        };
        // Another thread may be making one, so the leaders need not have found the same.
        let own = found.as_ref().map_or(0, |context| context.name).to_ne_bytes();
        let is_agreed = allgather(&own)?.chunks(own.len()).all(|theirs| theirs == own);
        match found.filter(|_| is_agreed) {
            Some(context) => Ok(context),
            None if self.only_sharp && count >= MOST_CONTEXTS => {
                refuse!(Offload, "this rank already leads in {MOST_CONTEXTS} different sets of nodes")
            }
            None => self
                .make_context(leaders, (ordinal, port), allgather)
                .inspect(|context| self.contexts.lock().push(context.clone())),
        }
    }

    fn make_context(
        &self,
        leaders: &Group,
        (ordinal, port): (usize, usize),
        allgather: Allgather,
    ) -> Result<Arc<Context>> {
        let (opened, config) = (&self.opened, self.configure(leaders.engine.ports.get(port))?);
        // The exchange below shows that every leader has opened it.
        let own_group = leaders.child(leaders.reserve(u64::MAX, ordinal as u64), leaders.members.clone());
        let (exchange, mut handle) = (Exchange::new(leaders.size()), null_mut());
        let wanted = ucc_context_params_t {
            mask: UCC_CONTEXT_PARAM_FIELD_OOB.into(),
            oob: exchange.describe(leaders.rank),
            ..Default::default()
        };
        exchange.serve(allgather, || {
            // SAFETY: the library and the configuration are live, and the exchange outlives the context.
            let status =
                unsafe { opened.library.ucc_context_create(opened.handle, &wanted, config.handle, &mut handle) };
            opened.check("make a context", status)
        })?;
        let mut ranks = leaders.members.to_vec();
        ranks.sort_unstable();
        Ok(Arc::new(Context {
            only_sharp: self.only_sharp,
            opened: ManuallyDrop::new(opened.clone()),
            handle,
            is_stuck: false.into(),
            name: leaders.collective_context(),
            ranks,
            port,
            leaders: own_group,
            exchange,
        }))
    }
}

pub(super) struct Context {
    pub only_sharp: bool,
    pub opened: ManuallyDrop<Arc<Opened>>,
    pub handle: ucc_context_h,
    /// Whether something on it was left unfinished.
    pub is_stuck: AtomicBool,
    /// The same on all its ranks, and never 0.
    name: u64,
    /// Of the job, in order.
    ranks: Vec<u32>,
    /// The place of its port among this rank's.
    port: usize,
    /// For meeting at its end.
    leaders: Group,
    exchange: Box<Exchange>,
}

// SAFETY: the library was started with `UCC_THREAD_MULTIPLE`.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// A barrier of the leaders, as a test to repeat until it has an answer: whether all have come in time.
    fn meeting(&self, digest: u64) -> impl FnMut() -> Option<bool> {
        let (leaders, deadline) = (&self.leaders, Instant::now() + CLOSING);
        let mut vote = Box::pin(async move {
            Voters::new(leaders, leaders).vote(leaders, Stamp { digest, signature: ANY }, true).await.is_ok()
        });
        move || crate::engine::look_at(vote.as_mut()).or_else(|| (Instant::now() > deadline).then_some(false))
    }
}

/// Destroying a context flushes its connections, which takes every other leader's progress and a worker that still
/// lives. So it is destroyed only if all leaders come to do so, and is otherwise left to the end of the process.
impl Drop for Context {
    fn drop(&mut self) {
        let (engine, library) = (&self.leaders.engine, &self.opened.library);
        if self.is_stuck.load(Relaxed) || self.leaders.check().is_err() || engine.has_seen_failure() {
            return;
        }
        let (mut before, handle) = (self.meeting(0), self.handle);
        let have_all_come = engine.drive(false, None, move || {
            // SAFETY: the context is live.
            unsafe { library.ucc_context_progress(handle) };
            before()
        });
        if have_all_come != Some(true) {
            return tracing::info!("leaving a context of UCC open, since not all of its leaders are ending it");
        }
        let (mut after, mut answer) = (self.meeting(4), None);
        let mut is_done = move || {
            answer = answer.or_else(|| engine.drive(false, Some(Duration::ZERO), &mut after));
            std::thread::yield_now();
            answer.is_some()
        };
        // SAFETY: every team holds the context, so none is left, and this is its last use.
        let destroy = || self.opened.check("end a context", unsafe { library.ucc_context_destroy(self.handle) });
        let _ = self.exchange.serve_barrier(&mut is_done, destroy);
        drop(is_done);
        // SAFETY: this is the field's last use.
        unsafe { ManuallyDrop::drop(&mut self.opened) };
    }
}
