//! Bytes on their way out of a socket. A connection holds memory for them only while there are some.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use socket2::Socket;

use super::LONGEST_PACKET;
use super::journal::Chunks;
use crate::datatype::Region;
use crate::sge::gather;
use crate::transport::PREFIX;

/// The most spools' memory kept for reuse.
const KEPT: usize = 8;
const LINE: usize = 64;

/// What the connections share.
#[derive(Default)]
pub(super) struct Spares {
    memory: Vec<Vec<u8>>,
    pub chunks: Chunks,
    list: Vec<Run>,
}

/// An entry of a list for the kernel.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Run(libc::iovec);

// SAFETY: a list is written afresh before each use.
unsafe impl Send for Run {}

impl Run {
    /// The entries of one list. The kernel takes up to 1,024.
    const MOST: usize = 512;

    fn new(address: *mut u8, len: usize) -> Self {
        Self(libc::iovec { iov_base: address.cast(), iov_len: len })
    }
}

/// The list as `sendmsg` and `recvmsg` take it.
fn message(list: &mut [Run]) -> libc::msghdr {
    // SAFETY: zeros are a message with no address and no control data.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (list.as_mut_ptr().cast(), list.len() as _);
    message
}

impl Spares {
    /// Lets the kernel take a prefix and then the runs of a range. Returns how many bytes it has taken.
    pub fn send(&mut self, socket: &Socket, prefix: &[u8], region: &Region, range: Range<usize>) -> usize {
        region.check_rights(false);
        self.list.clear();
        self.list.extend((!prefix.is_empty()).then(|| Run::new(prefix.as_ptr().cast_mut(), prefix.len())));
        gather(region, range, Run::MOST, &mut self.list, Run::new);
        // SAFETY: the kernel only reads the prefix and the region's runs, and only during the call.
        let sent = unsafe { libc::sendmsg(socket.as_raw_fd(), &message(&mut self.list), libc::MSG_NOSIGNAL) };
        usize::try_from(sent).unwrap_or(0)
    }

    /// Lets the kernel store into the runs of a range. Returns how many bytes it has stored.
    pub fn receive(&mut self, socket: &Socket, region: &Region, range: Range<usize>) -> io::Result<usize> {
        region.check_rights(true);
        self.list.clear();
        gather(region, range, Run::MOST, &mut self.list, Run::new);
        // SAFETY: the kernel writes only the region's runs, and only during the call.
        let got = unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message(&mut self.list), 0) };
        usize::try_from(got).map_err(|_| io::Error::last_os_error())
    }
}

/// A queue of up to a whole packet. Only the pages that it comes to use are ever touched.
#[derive(Default)]
pub(super) struct Spool {
    memory: Vec<u8>,
    held: Range<usize>,
}

impl Spool {
    pub fn bytes(&self) -> &[u8] {
        &self.memory[self.held.clone()]
    }

    /// The `len` bytes after those held.
    pub fn room(&mut self, spares: &mut Spares, len: usize) -> &mut [u8] {
        if self.memory.is_empty() {
            self.memory = spares.memory.pop().unwrap_or_else(|| vec![0; LINE + PREFIX + LONGEST_PACKET]);
            self.held = self.first_line()..self.first_line();
        } else if self.held.start > LONGEST_PACKET / 8 || self.held.end + len > self.memory.len() {
            let first = self.first_line();
            self.memory.copy_within(self.held.clone(), first);
            self.held = first..first + self.held.len();
        }
        &mut self.memory[self.held.end..][..len]
    }

    fn first_line(&self) -> usize {
        self.memory.as_ptr().addr().wrapping_neg() % LINE
    }

    /// Adds the first `len` bytes of the room to those held.
    pub fn keep(&mut self, len: usize) {
        self.held.end += len;
    }

    /// Drops the first `len` bytes.
    pub fn pop(&mut self, spares: &mut Spares, len: usize) {
        self.held.start += len;
        if self.held.is_empty() {
            let Self { memory, .. } = std::mem::take(self);
            if !memory.is_empty() && spares.memory.len() < KEPT {
                spares.memory.push(memory);
            }
        }
    }
}
