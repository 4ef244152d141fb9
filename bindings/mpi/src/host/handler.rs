//! Where the errors of a communicator's requests go. A request keeps its error handler after the communicator has been freed.

use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Handle, Host, make, with_handle};

pub struct Handler {
    comm: Handle,
    /// The communicator's `MPI_Errhandler`, once the program has begun to free the communicator.
    kept: Mutex<Option<Handle>>,
}

/// The handler that is owed an error, and the error's code.
pub struct Failure(pub Arc<Handler>, pub c_int);

impl Failure {
    pub fn raise(self, host: &Host) -> c_int {
        self.0.raise(host, self.1)
    }
}

impl Handler {
    pub fn new(comm: Handle) -> Arc<Self> {
        Arc::new(Self { comm, kept: Mutex::new(None) })
    }

    /// Makes the host's call that frees the communicator, and returns its code.
    pub fn outlast(&self, host: &Host, free: impl FnOnce() -> c_int) -> c_int {
        // SAFETY: the communicator is still live.
        *self.kept.lock() = make(|handler| unsafe { (host.mpi.Comm_get_errhandler)(self.comm, handler) });
        let code = free();
        if code != 0 {
            self.release(host);
        }
        code
    }

    fn release(&self, host: &Host) {
        let kept = self.kept.lock().take();
        // SAFETY: the reference to the handler is this library's own.
        kept.map(|handler| with_handle(handler, |handler| unsafe { (host.mpi.Errhandler_free)(handler) }));
    }

    /// Calls it, and returns the code. In place of a freed communicator it is given one of this rank alone.
    #[cold]
    pub fn raise(&self, host: &Host, code: c_int) -> c_int {
        let Some(handler) = *self.kept.lock() else { return host.raise_code(self.comm, code) };
        // SAFETY: the host is running, and the stand-in is freed once.
        unsafe {
            let Some(stand_in) = make(|new| (host.mpi.Comm_split)(host.comm_self, 0, 0, new)) else { return code };
            (host.mpi.Comm_set_errhandler)(stand_in, handler);
            host.raise_code(stand_in, code);
            with_handle(stand_in, |comm| (host.mpi.Comm_free)(comm));
        }
        code
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        Host::get().into_iter().for_each(|host| self.release(host));
    }
}
