//! Hearing from the kernel when pages leave this process, through a userfaultfd.
//!
//! Mappings are registered for write protection, and nothing is ever protected, so no fault comes.
//! What does come is an event for each `munmap`, `mremap`, `brk` or `madvise` that takes pages from
//! them, and the thread that made that call waits until the event has been read.
//!
//! `shmat(SHM_REMAP)` replaces a mapping with no event, but what it puts there is not watched, and that can be asked.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER};
use nix::errno::Errno;

use super::page_size;
use crate::fork::CloseInChild;

/// The reader's end. Dropping it ends all watching, and frees any thread that waits.
pub(super) struct Events {
    /// A child's copy would keep the watch going with nobody to read it.
    _mark: CloseInChild,
    descriptor: OwnedFd,
}

/// The other end. It may be used only while its [`Events`] lives.
#[derive(Clone, Copy)]
pub(super) struct Watcher(RawFd);

/// Needs no privilege, but a container's filter may refuse it.
pub(super) fn open() -> io::Result<(Events, Watcher)> {
    let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | UFFD_USER_MODE_ONLY as i32;
    // SAFETY: the call takes no pointer, and makes a descriptor for us alone.
    let descriptor =
        unsafe { OwnedFd::from_raw_fd(Errno::result(libc::syscall(libc::SYS_userfaultfd, flags))? as RawFd) };
    let watcher = Watcher(descriptor.as_raw_fd());
    let events = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
    // The last feature is asked for only to refuse kernels before 5.18, some of which miscount the events under way.
    let features = events | UFFD_FEATURE_PAGEFAULT_FLAG_WP | UFFD_FEATURE_EXACT_ADDRESS;
    watcher.request(UFFDIO_API, uffdio_api { api: UFFD_API, features: features.into(), ioctls: 0 })?;
    Ok((Events { _mark: CloseInChild::new(&descriptor), descriptor }, watcher))
}

const UFFD_API: u64 = 0xaa;

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Events {
    /// The addresses that the next event concerns, if one is waiting. It allocates nothing.
    pub fn next(&self) -> Option<[Range<usize>; 2]> {
        let mut event = [0u64; size_of::<uffd_msg>() / 8];
        let bytes = bytemuck::bytes_of_mut(&mut event);
        nix::unistd::read(self, bytes).ok()?;
        let is_move = u32::from(bytes[0]) == UFFD_EVENT_REMAP;
        // A move gives its source, destination and length, and the others a start and an end.
        let [_, first, second, len] = event.map(|word| word as usize);
        Some(if is_move { [first..first + len, second..second + len] } else { [first..second, 0..0] })
    }
}

/// What the kernel says of some pages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    Watched,
    Unwatched,
    /// Some pages have left whose event has not been read. Another thread can map the same addresses before the event
    /// is even queued, but the kernel refuses requests all that while.
    Behind,
}

impl Watcher {
    /// `argument` is the structure that the request takes.
    fn request<T>(self, request: u32, mut argument: T) -> nix::Result<()> {
        // SAFETY: none of the requests made here changes any memory but its argument.
        Errno::result(unsafe { libc::ioctl(self.0, request as _, &raw mut argument) }).map(drop)
    }

    /// Whether all of these pages are watched. It takes one system call if one mapping holds them.
    pub fn ask(self, pages: &Range<usize>) -> Verdict {
        // NumPy asks for huge pages from an array's second page on, which splits its mapping there.
        self.ask_or_split(pages.clone(), page_size())
    }

    /// The request cannot apply to anonymous memory, so it fails at once, with an error that tells whether one watched
    /// mapping holds the pages. If not, the first `first` bytes and the rest are asked about in turn.
    fn ask_or_split(self, pages: Range<usize>, first: usize) -> Verdict {
        let range = uffdio_range { start: pages.start as u64, len: pages.len() as u64 };
        match self.request(UFFDIO_CONTINUE, uffdio_continue { range, mode: 0, mapped: 0 }) {
            Err(Errno::EINVAL) => Verdict::Watched,
            Err(Errno::EAGAIN) => Verdict::Behind,
            Err(Errno::ENOENT) if first < pages.len() => {
                [pages.start..pages.start + first, pages.start + first..pages.end]
                    .into_iter()
                    .map(|part| self.ask_or_split(part.clone(), (part.len() / 2).next_multiple_of(page_size())))
                    .find(|&verdict| verdict != Verdict::Watched)
                    .unwrap_or(Verdict::Watched)
            }
            _ => Verdict::Unwatched,
        }
    }

    /// Starts to watch a whole mapping. To watch part of one would split it, and `mremap` refuses a range of several.
    pub fn watch(self, whole: &Range<usize>) -> io::Result<()> {
        let range = uffdio_range { start: whole.start as u64, len: whole.len() as u64 };
        const WRITE_PROTECTION: u64 = 1 << 1;
        Ok(self.request(UFFDIO_REGISTER, uffdio_register { range, mode: WRITE_PROTECTION, ioctls: 0 })?)
    }
}

/// The adjacent mappings that hold these pages, if all are private, anonymous and writable. Others can change with
/// no event, as when a file is cut short.
pub(super) fn private_mappings(pages: &Range<usize>) -> io::Result<Option<Vec<Range<usize>>>> {
    let (mut found, mut reached) = (Vec::new(), pages.start);
    for line in BufReader::new(File::open("/proc/self/maps")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split([' ', '-']);
        let [start, end] =
            [(); 2].map(|()| fields.next().and_then(|hex| usize::from_str_radix(hex, 16).ok()).unwrap_or(0));
        if end <= reached {
            continue;
        }
        let [_, rights, _, _, inode] = line.split(' ').take(5).collect::<Vec<_>>()[..] else { break };
        if start > reached || !rights.starts_with("rw") || !rights.ends_with('p') || inode != "0" {
            break;
        }
        found.push(start..end);
        reached = end;
        if end >= pages.end {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unmapping_shows_from_before_its_event_is_read() {
        let ((events, watcher), len) = (open().unwrap(), 1 << 20);
        // Rights that no other mapping has keep this one from merging with another test's.
        // SAFETY: it is a new mapping.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, 7, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0) };
        let pages = start.expose_provenance()..start.addr() + len;
        watcher.watch(&pages).unwrap();
        assert!(watcher.ask(&pages) == Verdict::Watched && events.next().is_none());
        // SAFETY: nothing uses the mapping.
        let unmapping = std::thread::spawn(move || unsafe {
            libc::munmap(std::ptr::with_exposed_provenance_mut(pages.start), len)
        });
        let mut ready = [nix::poll::PollFd::new(events.as_fd(), nix::poll::PollFlags::POLLIN)];
        assert_eq!((nix::poll::poll(&mut ready, 10_000u16), watcher.ask(&pages)), (Ok(1), Verdict::Behind));
        assert_eq!((events.next(), unmapping.join().unwrap()), (Some([pages.clone(), 0..0]), 0));
        assert_eq!(watcher.ask(&pages), Verdict::Unwatched);
    }
}
