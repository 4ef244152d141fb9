//! PMIx, which Open MPI's `mpirun` and `srun --mpi=pmix` serve, through `libpmix` opened at run time.

#[allow(warnings, clippy::all, clippy::restriction)]
mod sys;

use std::ffi::{CStr, CString};
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::time::Duration;

use self::sys::*;
use super::Store;
use crate::error::{Context, Result, refuse};

const LIBRARY: &str = "libpmix.so.2";
/// `PMIX_RANK_WILDCARD`: the job as a whole.
const WHOLE_JOB: u32 = u32::MAX - 1;

pub(super) struct Client {
    /// The library starts threads and registers handlers, so it is never unloaded.
    library: ManuallyDrop<Library>,
    me: pmix_proc_t,
    patience: Duration,
}

/// Where the library may be. An MPI in a prefix of its own does not put its `lib` on the loader's
/// path, but its `bin` is on `PATH`.
fn candidates() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let beside_mpirun = std::env::split_paths(&path).filter(|bin| bin.join("mpirun").exists());
    [LIBRARY.into()].into_iter().chain(beside_mpirun.map(|bin| bin.join("../lib").join(LIBRARY))).collect()
}

impl Client {
    /// The client, with this process's rank and the job's size.
    pub fn connect(patience: Duration) -> Result<(Self, usize, usize)> {
        // SAFETY: the library of this name has the interface that `sys` declares.
        let Some(library) = candidates().into_iter().find_map(|path| unsafe { Library::new(path) }.ok()) else {
            refuse!(Startup, "the launcher speaks PMIx but {LIBRARY} was not found; add its folder to LD_LIBRARY_PATH");
        };
        let mut client = Self { library: ManuallyDrop::new(library), me: pmix_proc_t::default(), patience };
        // SAFETY: it fills in `me`, and takes no options.
        let status = unsafe { client.library.PMIx_Init(&mut client.me, null_mut(), 0) };
        client.check("Init", status)?;
        let key = CStr::from_bytes_with_nul(PMIX_JOB_SIZE).expect("it ends in a NUL");
        // SAFETY: `fetch` has checked the value's type.
        let size = unsafe { client.fetch(WHOLE_JOB, key, PMIX_UINT32)?.data.uint32 };
        let rank = client.me.rank;
        Ok((client, rank as usize, size as usize))
    }

    fn check(&self, call: &str, status: pmix_status_t) -> Result<()> {
        if status != PMIX_SUCCESS as pmix_status_t {
            // SAFETY: it returns a static string for any status.
            let why = unsafe { CStr::from_ptr(self.library.PMIx_Error_string(status)) }.to_string_lossy();
            refuse!(Startup, "PMIx_{call} failed with {why}; check that {LIBRARY} is the launcher's own");
        }
        Ok(())
    }

    fn fetch(&self, rank: u32, key: &CStr, kind: u32) -> Result<pmix_value_t> {
        let (whose, mut found) = (pmix_proc_t { rank, ..self.me }, null_mut());
        // SAFETY: the arguments outlive the call.
        self.check("Get", unsafe { self.library.PMIx_Get(&whose, key.as_ptr(), null(), 0, &mut found) })?;
        // SAFETY: on success `found` is a value from `malloc`, which is ours to free.
        let value = unsafe {
            let value = found.read();
            libc::free(found.cast());
            value
        };
        if u32::from(value.type_) != kind {
            refuse!(Startup, "PMIx returned a value of the wrong type for {key:?}");
        }
        Ok(value)
    }
}

fn c_key(key: &str) -> CString {
    CString::new(format!("zcoll.{key}")).expect("keys have no NUL")
}

impl Store for Client {
    fn put(&mut self, key: &str, text: &str) -> Result<()> {
        let text = CString::new(text).expect("values are hexadecimal");
        let mut value = pmix_value_t { type_: PMIX_STRING as _, ..Default::default() };
        value.data.string = text.as_ptr().cast_mut();
        // SAFETY: the library copies the key and the value.
        self.check("Put", unsafe { self.library.PMIx_Put(PMIX_GLOBAL as _, c_key(key).as_ptr(), &mut value) })?;
        // SAFETY: it takes no arguments.
        self.check("Commit", unsafe { self.library.PMIx_Commit() })
    }

    fn fence(&mut self) -> Result<()> {
        // A server need not heed a fence's own time limit, so a thread that can be left behind does the waiting.
        let (fence, (done, status)) = (self.library.PMIx_Fence, std::sync::mpsc::channel());
        // SAFETY: the library stays loaded, and no list of processes means the whole job.
        let wait = move || done.send(unsafe { fence(null(), 0, null(), 0) });
        std::thread::Builder::new().spawn(wait).cannot("start a thread")?;
        self.check("Fence", status.recv_timeout(self.patience).map_err(|_| super::too_late(self.patience))?)
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<String> {
        let value = self.fetch(rank as u32, &c_key(key), PMIX_STRING)?;
        // SAFETY: it is a string from `malloc`, which is ours to free.
        unsafe {
            let text = CStr::from_ptr(value.data.string).to_string_lossy().into_owned();
            libc::free(value.data.string.cast());
            Ok(text)
        }
    }

    fn finish(&mut self) -> Result<()> {
        // A value is fetched from its owner's server on demand, so all stay until all have fetched.
        self.fence()?;
        // SAFETY: it takes no options.
        self.check("Finalize", unsafe { self.library.PMIx_Finalize(null(), 0) })
    }
}
