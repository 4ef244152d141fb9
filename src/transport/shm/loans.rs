//! Reading another process's memory through the kernel, where that is allowed.
//!
//! A process id may mean another process here, or none. So a lender shows a secret, which a reader has to find at the
//! address given before it reads anything else.
//!
//! Under Yama's `ptrace_scope` of 1, a process is read only by the one other that it names. A lender names a peer that has
//! been barred, each time that it lends to it. It names nobody before that, which would undo what an MPI library has allowed.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use bytemuck::{Pod, Zeroable};

use crate::datatype::Region;

/// A run of a process's memory, which a peer may read until it is recalled.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Loan {
    process: u64,
    address: usize,
    secret_address: usize,
    secret: u64,
    /// How many recalls there had been before it.
    pub(super) recalls: u64,
}

pub(super) struct Lender {
    /// This process's id, below the number of the namespace in which that holds.
    pub process: u64,
    admitted: u64,
    secret: Box<u64>,
}

impl Lender {
    pub fn new(secret: u64) -> Self {
        let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(secret, |file| file.ino());
        Self { process: namespace << 32 | u64::from(std::process::id()), admitted: 0, secret: secret.into() }
    }

    /// Lets a peer's process read this one, in place of any other. An id from another namespace would name a stranger.
    pub fn admit(&mut self, process: u64) {
        if process >> 32 == self.process >> 32 && std::mem::replace(&mut self.admitted, process) != process {
            // SAFETY: the call takes only numbers. It fails where there is no Yama.
            unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(process as u32), 0, 0, 0) };
        }
    }

    /// `None` unless the region is one run.
    pub fn lend(&self, region: &Region, recalls: u64) -> Option<Loan> {
        (region.layout().runs() == 1).then(|| Loan {
            process: self.process,
            address: region.run_at(0..region.len()).0.expose_provenance(),
            secret_address: (&raw const *self.secret).expose_provenance(),
            secret: *self.secret,
            recalls,
        })
    }
}

impl Loan {
    /// Whether this process can read the lender's memory.
    pub(super) fn is_readable(&self) -> bool {
        let mut found = [0; 8];
        Self { address: self.secret_address, ..*self }.read(&Region::exclusive(&mut found), 0..8)
            && found == self.secret.to_ne_bytes()
    }

    /// Copies a range of it to the same range of a region of one run. After `false`, that range may hold anything.
    pub(super) fn read(&self, to: &Region, range: Range<usize>) -> bool {
        to.check_rights(true);
        let (run, len) = to.run_at(range.clone());
        let here = libc::iovec { iov_base: run.cast(), iov_len: len };
        let there = libc::iovec { iov_base: std::ptr::without_provenance_mut(self.address + range.start), ..here };
        // SAFETY: it writes only that run of the region.
        unsafe { libc::process_vm_readv(self.process as i32, &here, 1, &there, 1, 0) == range.len() as isize }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_process_that_has_the_secret_is_read() {
        let (lender, data, mut room) = (Lender::new(7), Vec::from_iter(0..=255u8), [0; 256]);
        let loan = lender.lend(&Region::shared(&data), 0).unwrap();
        assert!(!Loan { secret: 8, ..loan }.is_readable());
        // An emulator may lack the system call.
        let is_read = loan.read(&Region::exclusive(&mut room), 16..256);
        assert_eq!([loan.is_readable(), room[16..] == data[16..] && room[..16] == [0; 16]], [is_read; 2]);
    }
}
