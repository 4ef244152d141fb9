//! The few calls to the operating system for which `std` and `nix` have no safe form.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use nix::sys::socket::{ControlMessageOwned, RecvMsg};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;

pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The NUMA node of the CPU that this thread is on.
pub(crate) fn numa_node() -> Option<usize> {
    let mut node: libc::c_uint = 0;
    // SAFETY: it writes one int, and the other arguments may be null.
    (unsafe { libc::syscall(libc::SYS_getcpu, 0usize, &raw mut node, 0usize) } == 0).then_some(node as usize)
}

pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler takes nothing, and cannot unwind.
    unsafe { libc::atexit(handler) };
}

/// Whether this thread is in the kernel's default scheduling class.
pub(crate) fn is_scheduled_ordinarily() -> bool {
    // SAFETY: it takes no pointer.
    unsafe { libc::sched_getscheduler(0) == libc::SCHED_OTHER }
}

/// Moves a thread into the batch class or out of it. A refusal costs speed alone.
pub(crate) fn schedule_as_batch(thread: Pid, is_batch: bool) {
    let class = if is_batch { libc::SCHED_BATCH } else { libc::SCHED_OTHER };
    // SAFETY: zeros are a parameter, which is only read.
    unsafe { libc::sched_setscheduler(thread.as_raw(), class, &std::mem::zeroed()) };
}

/// Wakes the threads of any process that sleep on a word with one of these bits.
pub(crate) fn futex_wake(word: &AtomicU32, bits: u32) {
    let none = std::ptr::null::<u8>();
    // SAFETY: waking only reads the address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE_BITSET, i32::MAX, none, none, bits) };
}

/// Sleeps while a word is as it was `seen`. The sleep may end for any reason.
pub(crate) fn futex_sleep(word: &AtomicU32, seen: u32, bits: u32, limit: Duration) {
    let end = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has this clock") + limit.into();
    let (end, none) = (std::ptr::from_ref(end.as_ref()), std::ptr::null::<u8>());
    // SAFETY: the word and the time outlive the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT_BITSET, seen, end, none, bits) };
}

/// The bytes that a TCP socket has taken, and that the peer's kernel has yet to acknowledge. That kernel keeps what it
/// has acknowledged until it is read, also after a reset.
pub(crate) fn unacknowledged(socket: &impl AsRawFd) -> usize {
    let mut queued: libc::c_int = 0;
    // SAFETY: this request writes one int, or leaves it.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
    queued as usize
}

/// How many segments with data a TCP socket has sent, and how many of them were lost. A resend that the peer reports as a
/// duplicate is taken off the second count again.
pub(crate) fn segments(socket: &impl AsRawFd) -> (u32, u32) {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the structure is all integers, and the kernel writes at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &raw mut len);
        info
    };
    (info.tcpi_data_segs_out, info.tcpi_total_retrans.wrapping_sub(info.tcpi_dsack_dups))
}

/// A copy of a descriptor that a launcher has named by its number, if that is open.
pub(crate) fn duplicate_by_number(descriptor: RawFd) -> Option<OwnedFd> {
    // SAFETY: the number is only duplicated, which fails cleanly if it is not open.
    (descriptor >= 0).then(|| unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned().ok())?
}

/// The last descriptor that has come with a message. There is none if this process is out of descriptors.
pub(crate) fn descriptor_of<S>(message: RecvMsg<S>) -> Option<OwnedFd> {
    let lists = message.cmsgs().into_iter().flatten();
    let all = lists.flat_map(|it| if let ControlMessageOwned::ScmRights(all) = it { all } else { Vec::new() });
    // SAFETY: the kernel has just made each of them, for this process alone.
    all.map(|raw| unsafe { OwnedFd::from_raw_fd(raw) }).reduce(|_, later| later)
}
