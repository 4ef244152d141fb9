//! Loading UCC, and a job's context.

use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::exchange::Exchange;
use super::sys::*;
use crate::engine::Engine;
use crate::error::{Error, Result, refuse};
use crate::offload::Allgather;
use crate::settings::Settings;

/// The version whose structures `sys` declares.
const VERSION: (u32, u32) = (1, 8);
/// The layers that run on hosts. With a score of 0 they take no collective, which leaves SHARP's alone.
const HOST_LAYERS: [&CStr; 7] = [c"tl/ucp", c"tl/shm", c"tl/mlx5", c"tl/cuda", c"tl/nccl", c"tl/rccl", c"tl/self"];

/// Equal on ranks whose `UCC_*` variables are, but for those that only log.
pub fn settings_digest() -> u64 {
    let all = std::env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let shared = all.filter(|each| each.starts_with("UCC_") && !each.contains("LOG") && !each.contains("TRACE"));
    shared.fold(0, |digest, each| digest ^ siphasher::sip::SipHasher13::new().hash(each.as_bytes()))
}

/// The initialised library, and the configuration of the context to come.
pub struct Opened {
    /// Its modules register handlers for the process's exit, so it is never unloaded.
    pub(super) library: ManuallyDrop<Library>,
    handle: ucc_lib_h,
    config: ucc_context_config_h,
    only_sharp: bool,
}

impl Opened {
    pub fn new(settings: &Settings, only_sharp: bool) -> Result<Self> {
        // UCC and UCX stay loaded even if a symbol is missing, since they have started by then.
        let flags = libc::RTLD_NOW | libc::RTLD_NODELETE;
        // SAFETY: the library of this name has the interface that `sys` declares.
        let loaded = unsafe {
            libloading::os::unix::Library::open(Some(&settings.ucc_library), flags)
                .and_then(|it| Library::from_library(it))
        };
        let library = loaded.map_err(|cause| {
            Error::Offload(format!("UCC cannot be loaded ({cause}); install it, or set ZCOLL_UCC_LIBRARY"))
        })?;
        let mut opened =
            Self { library: ManuallyDrop::new(library), handle: null_mut(), config: null_mut(), only_sharp };
        let wanted = ucc_lib_params_t {
            mask: UCC_LIB_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: UCC_THREAD_MULTIPLE,
            ..Default::default()
        };
        let mut config = null_mut();
        // SAFETY: each call gets room for the handle that it makes, and handles that are live.
        unsafe {
            opened.check("read its settings", opened.library.ucc_lib_config_read(null(), null(), &mut config))?;
            let status = opened.library.ucc_init_version(VERSION.0, VERSION.1, &wanted, config, &mut opened.handle);
            opened.library.ucc_lib_config_release(config);
            opened.check("start", status)?;
            let status = opened.library.ucc_context_config_read(opened.handle, null(), &mut opened.config);
            opened.check("read its settings", status)?;
        }
        if only_sharp {
            if !opened.has_sharp_layer() {
                refuse!(Offload, "UCC has no tl/sharp layer");
            }
            // A layer that is absent cannot be set, and takes nothing either.
            HOST_LAYERS.iter().for_each(|layer| _ = opened.set(layer, c"TUNE", c"0"));
        } else if std::env::var_os("UCC_TL_UCP_TUNE").is_none() {
            // With the default for short messages, each rank adds in its own order, and floats differ between ranks.
            opened.set(c"tl/ucp", c"TUNE", c"allreduce:@sra_knomial");
        }
        Ok(opened)
    }

    fn set(&self, layer: &CStr, name: &CStr, value: &CStr) -> ucc_status_t {
        // SAFETY: the configuration is live, and the strings are copied.
        unsafe { self.library.ucc_context_config_modify(self.config, layer.as_ptr(), name.as_ptr(), value.as_ptr()) }
    }

    /// Setting a layer's score fails if the layer is missing. This sets it as high as it goes.
    pub fn has_sharp_layer(&self) -> bool {
        self.set(c"tl/sharp", c"TUNE", c"inf") == UCC_OK
    }

    /// `action` completes the sentence "UCC cannot ...".
    pub(super) fn check(&self, action: &str, status: ucc_status_t) -> Result<()> {
        if status < UCC_OK {
            // SAFETY: it returns a static string for any status.
            let why = unsafe { CStr::from_ptr(self.library.ucc_status_string(status)) }.to_string_lossy();
            refuse!(Offload, "UCC cannot {action}: {why}; see its own log, or set ZCOLL_OFFLOAD=off");
        }
        Ok(())
    }

    /// Collective over the job.
    pub fn into_context(self, engine: Arc<Engine>, rank: usize, size: usize, allgather: Allgather) -> Result<Context> {
        let (exchange, mut handle) = (Exchange::new(size), null_mut());
        let wanted = ucc_context_params_t {
            mask: UCC_CONTEXT_PARAM_FIELD_OOB.into(),
            oob: exchange.describe(rank),
            ..Default::default()
        };
        exchange.serve(allgather, || {
            // SAFETY: the library and the configuration are live, and the exchange outlives the context.
            self.check("make a context", unsafe {
                self.library.ucc_context_create(self.handle, &wanted, self.config, &mut handle)
            })
        })?;
        Ok(Context {
            only_sharp: self.only_sharp,
            opened: ManuallyDrop::new(self),
            handle,
            is_stuck: false.into(),
            engine,
            _exchange: exchange,
        })
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // SAFETY: each is live unless it is null, and no context is left.
        unsafe {
            if !self.config.is_null() {
                self.library.ucc_context_config_release(self.config);
            }
            if !self.handle.is_null() {
                self.library.ucc_finalize(self.handle);
            }
        }
    }
}

pub(crate) struct Context {
    pub only_sharp: bool,
    pub(super) opened: ManuallyDrop<Opened>,
    pub(super) handle: ucc_context_h,
    /// Whether something on it was left unfinished.
    pub(super) is_stuck: AtomicBool,
    engine: Arc<Engine>,
    _exchange: Box<Exchange>,
}

// SAFETY: the library was started with `UCC_THREAD_MULTIPLE`.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Drop for Context {
    fn drop(&mut self) {
        // Destroying flushes each connection, which never ends if the peer is dead.
        if !self.is_stuck.load(Relaxed) && !self.engine.health.has_seen_failure() {
            // SAFETY: every team holds the context, so none is left. This is the last use of either.
            unsafe {
                self.opened.library.ucc_context_destroy(self.handle);
                ManuallyDrop::drop(&mut self.opened);
            }
        }
    }
}
