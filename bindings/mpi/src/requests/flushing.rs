//! The request of a flush of an attached buffer.

use std::time::Duration;

use crate::host::{Handle, Host, ask, with_handle};
use crate::observed;
use crate::transfers::orphans::Flush;

/// A flush that has been started, of zcoll's sends and of the host's.
pub struct Flushing {
    pub ours: Flush,
    pub hosts: Handle,
}

impl Flushing {
    /// Waits for it, or with any limit only tests it. Returns whether it is over.
    pub fn settle(&mut self, host: &Host, limit: Option<Duration>) -> bool {
        let no_status = std::ptr::without_provenance_mut(host.no_status);
        // SAFETY: the request is live until the host has completed it, after which this is not called.
        with_handle(self.hosts, |request| unsafe {
            match limit {
                None => self.ours.wait(host, "MPI_Buffer_iflush"),
                Some(_) if self.ours.pending(host).inspect(|channel| channel.mailbox.turn()).is_some() => return false,
                Some(_) => return ask(|flag| (host.mpi.Test)(request, flag, no_status)) != Some(0),
            }
            observed::call(|| (host.mpi.Wait)(request, no_status));
            true
        })
    }
}
