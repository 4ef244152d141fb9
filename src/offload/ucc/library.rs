//! Loading UCC, and its configuration.

use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};

use parking_lot::Mutex;

use super::sys::*;
use crate::error::{Error, Result, refuse};
use crate::settings::Settings;

/// The oldest version that has all the fields and functions in use here. A library older than the one asked for warns.
const VERSION: (u32, u32) = (1, 1);

/// Starting and ending UCC count the users of its memory pools with no lock, whatever the thread mode.
static STARTING_OR_ENDING: Mutex<()> = Mutex::new(());

/// Equal on ranks whose `UCC_*` variables are, but for those that only log or name a host's devices.
pub fn settings_digest() -> u32 {
    let all = std::env::vars_os().map(|(name, value)| (name.display().to_string(), value.display().to_string()));
    let is_own = |name: &str| ["LOG", "TRACE", "DEVICES"].iter().any(|word| name.contains(word));
    let shared = all.filter(|(name, _)| name.starts_with("UCC_") && !is_own(name));
    let hash = |(name, value)| siphasher::sip::SipHasher13::new().hash(format!("{name}={value}").as_bytes());
    shared.fold(0, |digest, each| digest ^ hash(each) as u32)
}

/// The initialised library.
pub(super) struct Opened {
    /// Its modules register handlers for the process's exit, so it is never unloaded.
    pub library: ManuallyDrop<Library>,
    pub handle: ucc_lib_h,
}

// SAFETY: the library is started with `UCC_THREAD_MULTIPLE`.
unsafe impl Send for Opened {}
// SAFETY: as above.
unsafe impl Sync for Opened {}

impl Opened {
    pub fn new(settings: &Settings) -> Result<Self> {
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
        let mut opened = Self { library: ManuallyDrop::new(library), handle: null_mut() };
        let wanted = ucc_lib_params_t {
            mask: UCC_LIB_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: UCC_THREAD_MULTIPLE,
            ..Default::default()
        };
        let mut config = null_mut();
        // SAFETY: each call gets room for the handle that it makes, and handles that are live.
        unsafe {
            let _alone = STARTING_OR_ENDING.lock();
            opened.check("read its settings", opened.library.ucc_lib_config_read(null(), null(), &mut config))?;
            let status = opened.library.ucc_init_version(VERSION.0, VERSION.1, &wanted, config, &mut opened.handle);
            opened.library.ucc_lib_config_release(config);
            opened.check("start", status)?;
        }
        Ok(opened)
    }

    /// A context's configuration, as the site and the environment have it.
    pub fn config(&self) -> Result<Config<'_>> {
        let mut handle = null_mut();
        // SAFETY: the library is live, and there is room for the handle.
        let status = unsafe { self.library.ucc_context_config_read(self.handle, null(), &mut handle) };
        self.check("read its settings", status).map(|()| Config { library: &self.library, handle })
    }

    /// `action` completes the sentence "UCC cannot ...".
    pub fn check(&self, action: &str, status: ucc_status_t) -> Result<()> {
        if status < UCC_OK {
            // SAFETY: it returns a static string for any status.
            let why = unsafe { CStr::from_ptr(self.library.ucc_status_string(status)) }.to_string_lossy();
            refuse!(Offload, "UCC cannot {action}: {why}; see its own log, or set ZCOLL_OFFLOAD=off");
        }
        Ok(())
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            let _alone = STARTING_OR_ENDING.lock();
            // SAFETY: it is live, and every context holds it, so none is left.
            unsafe { self.library.ucc_finalize(self.handle) };
        }
    }
}

pub(super) struct Config<'a> {
    library: &'a Library,
    pub handle: ucc_context_config_h,
}

impl Config<'_> {
    /// Returns whether the library has the layer.
    pub fn set(&self, layer: &CStr, name: &CStr, value: &CStr) -> bool {
        // SAFETY: the configuration is live, and the strings are copied.
        UCC_OK
            == unsafe {
                self.library.ucc_context_config_modify(self.handle, layer.as_ptr(), name.as_ptr(), value.as_ptr())
            }
    }
}

impl Drop for Config<'_> {
    fn drop(&mut self) {
        // SAFETY: it is live, and a context has copied what it needs of it.
        unsafe { self.library.ucc_context_config_release(self.handle) }
    }
}
