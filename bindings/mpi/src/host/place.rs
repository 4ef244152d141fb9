//! This rank's place in a communicator of the program's MPI.

use std::sync::Arc;

use super::neighbourhood::Neighbourhood;
use super::{Handle, Host, ask};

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
