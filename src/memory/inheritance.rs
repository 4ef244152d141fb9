//! Giving a forked child its own copy of every `Buffer`.
//!
//! A buffer is a shared mapping, which a child does not get. Were it to map the file privately, it would
//! see its parent's later stores. So the copies are made before the fork, and the child moves them into place.

use std::cell::Cell;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::Once;

use memmap2::MmapMut;
use nix::unistd::{Whence, lseek};

use super::heap::Frozen;

struct Copies {
    _heap: Frozen,
    copies: Vec<Copy>,
}

struct Copy {
    addresses: Range<usize>,
    /// With no memory for a copy, the child has to make do with the file at this offset.
    contents: Result<MmapMut, (RawFd, usize)>,
}

thread_local! {
    /// From just before a fork until just after it.
    static COPIES: Cell<Option<Copies>> = const { Cell::new(None) };
}

pub(super) fn arrange() {
    static ARRANGED: Once = Once::new();
    // That registers a handler too, which must not first happen with the heap locked.
    crate::fork::Process::current();
    // SAFETY: the handlers take nothing, and do not unwind.
    ARRANGED.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
}

/// Pages that were never touched are holes in the file, and stay untouched in the copy.
fn copy(file: &File, stretch: Range<usize>) -> std::io::Result<MmapMut> {
    let (mut copy, mut at) = (MmapMut::map_anon(stretch.len())?, stretch.start);
    let seek = |from: usize, whence| {
        lseek(file, from as i64, whence).map_or(stretch.end, |found| stretch.end.min(found as usize))
    };
    while at < stretch.end {
        let start = seek(at, Whence::SeekData);
        at = seek(start, Whence::SeekHole);
        file.read_exact_at(&mut copy[start - stretch.start..at - stretch.start], start as u64)?;
    }
    Ok(copy)
}

extern "C" fn before() {
    let heap = Frozen::new();
    let copies = heap.buffers().map(|(file, addresses, offset)| Copy {
        contents: copy(file, offset..offset + addresses.len()).map_err(|_| (file.as_raw_fd(), offset)),
        addresses,
    });
    let copies = copies.collect();
    let _ = COPIES.try_with(|kept| kept.set(Some(Copies { _heap: heap, copies })));
}

extern "C" fn in_parent() {
    drop(COPIES.try_with(Cell::take));
}

extern "C" fn in_child() {
    let Ok(Some(Copies { copies, .. })) = COPIES.try_with(Cell::take) else { return };
    for Copy { addresses, contents } in copies {
        let (place, len) = (std::ptr::with_exposed_provenance_mut::<libc::c_void>(addresses.start), addresses.len());
        // SAFETY: the child has nothing at a buffer's addresses, and the copy is given up as it moves there.
        unsafe {
            match contents.map(std::mem::ManuallyDrop::new) {
                Ok(mut copy) => {
                    libc::mremap(copy.as_mut_ptr().cast(), len, len, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, place)
                }
                Err((file, offset)) => {
                    let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_NORESERVE);
                    libc::mmap(place, len, rights, flags | libc::MAP_FIXED, file, offset as i64)
                }
            }
        };
    }
}
