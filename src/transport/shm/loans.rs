//! Reading another process's memory through the kernel, where that is allowed.
//!
//! A process id may mean another process here, or none. So a lender shows a secret, which a reader has to find at the
//! address given before it reads anything else. Beside it is a count of recalls, which is read after the data.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use bytemuck::{Pod, Zeroable};

use crate::datatype::Region;

/// A run of a process's memory, which others may read until it is recalled.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Loan {
    process: u64,
    address: usize,
    seal_address: usize,
    seal: [u64; 2],
}

pub(crate) struct Loans {
    process: u32,
    /// The secret, and the count of recalls.
    seal: Box<[AtomicU64; 2]>,
    /// Whether each peer that has lent can be read.
    is_readable: HashMap<usize, bool>,
}

fn stretch(address: usize, len: usize) -> libc::iovec {
    libc::iovec { iov_base: std::ptr::with_exposed_provenance_mut(address), iov_len: len }
}

impl Loan {
    /// Reads the bytes from `at` on into `to`, and then returns the seal.
    ///
    /// # Safety
    /// `to` may be written.
    unsafe fn read(&self, at: usize, (to, len): (*mut u8, usize)) -> Option<[u64; 2]> {
        let (mut seal, width) = ([0u64; 2], size_of_val(&self.seal));
        let here = [stretch(to.expose_provenance(), len), stretch((&raw mut seal).expose_provenance(), width)];
        let there = [stretch(self.address + at, len), stretch(self.seal_address, width)];
        // SAFETY: it writes only the two stretches here.
        let read = unsafe { libc::process_vm_readv(self.process as i32, here.as_ptr(), 2, there.as_ptr(), 2, 0) };
        (read == (len + width) as isize).then_some(seal)
    }
}

impl Loans {
    pub(super) fn new(secret: u64) -> Self {
        Self {
            process: std::process::id(),
            seal: Box::new([secret, 0].map(AtomicU64::new)),
            is_readable: HashMap::new(),
        }
    }

    /// `None` unless the region is one run.
    pub fn lend(&self, region: &Region) -> Option<Loan> {
        (region.layout().runs() == 1).then(|| Loan {
            process: self.process.into(),
            address: region.run_at(0..region.len()).0.expose_provenance(),
            seal_address: self.seal.as_ptr().expose_provenance(),
            seal: self.seal.each_ref().map(|word| word.load(Relaxed)),
        })
    }

    /// Makes every read of an earlier loan fail, also one that is under way.
    pub fn recall(&self) {
        self.seal[1].fetch_add(1, SeqCst);
    }

    /// Copies a range of a loan to the same range of a region of one run. After `false`, that range may hold anything.
    pub fn read(&mut self, peer: usize, loan: &Loan, to: &Region, range: Range<usize>) -> bool {
        // SAFETY: nothing is written.
        let shows_secret =
            || unsafe { loan.read(0, (std::ptr::null_mut(), 0)) }.is_some_and(|it| it[0] == loan.seal[0]);
        let (at, run @ (_, len)) = (range.start, to.run_at(range.clone()));
        *self.is_readable.entry(peer).or_insert_with(shows_secret)
            && len == range.len()
            // SAFETY: the region's maker vouches for its runs.
            && unsafe { loan.read(at, run) } == Some(loan.seal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_loan_that_is_the_peers_and_still_stands_is_read() {
        let (lender, mut reader, data) = (Loans::new(7), Loans::new(8), Vec::from_iter(0..=255u8));
        let loan = Region::lend(&data, |region| lender.lend(region)).unwrap();
        let mut read = |peer, loan| {
            let mut room = vec![0; data.len()];
            (Region::lend_mut(&mut room, |to| reader.read(peer, &loan, to, 16..256)), room[16..] == data[16..])
        };
        assert_eq!(read(1, Loan { seal: [9, 0], ..loan }), (false, false));
        // An emulator may lack the system call.
        // SAFETY: it is given nothing to write.
        let has_call = unsafe { libc::process_vm_readv(lender.process as i32, [].as_ptr(), 0, [].as_ptr(), 0, 0) } == 0;
        assert_eq!(read(2, loan), (has_call, has_call));
        lender.recall();
        assert!(!read(2, loan).0);
    }
}
