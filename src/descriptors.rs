//! Opening descriptors under the process's limit on open files.

use std::fmt::Display;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::error::{Error, Result};

/// The soft limit.
pub(crate) fn limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft)
}

/// Doubles the soft limit as far as the hard one allows, and returns whether it rose. Programs that
/// use `select` count on a low one, so it is left alone until it is in the way.
fn raise() -> bool {
    getrlimit(Resource::RLIMIT_NOFILE).is_ok_and(|(soft, hard)| {
        soft < hard && setrlimit(Resource::RLIMIT_NOFILE, hard.min(2 * soft + 64), hard).is_ok()
    })
}

/// Does something that makes a descriptor, raising the soft limit if it has to.
pub(crate) fn with_room<T>(mut make: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match make() {
            Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) && raise() => {}
            outcome => return outcome,
        }
    }
}

/// Whether this host has run out of something, which says nothing of any other rank.
pub(crate) fn is_shortage(cause: &io::Error) -> bool {
    use libc::{EADDRNOTAVAIL, EMFILE, ENFILE, ENOBUFS, ENOMEM};
    matches!(cause.raw_os_error(), Some(EMFILE | ENFILE | ENOMEM | ENOBUFS | EADDRNOTAVAIL))
}

/// `action` completes the sentence "cannot ...".
pub(crate) fn refusal(action: impl Display, cause: &io::Error) -> Error {
    Error::System(match cause.raw_os_error() {
        Some(libc::EMFILE) => {
            format!("cannot {action}: this process is at its limit of {} open files; raise `ulimit -n`", limit())
        }
        Some(libc::ENFILE) => format!("cannot {action}: this host is at its limit of open files; raise fs.file-max"),
        _ => format!("cannot {action}: {cause}"),
    })
}

/// [`with_room`], with the error that names the limit.
pub(crate) fn open<T>(action: &str, make: impl FnMut() -> io::Result<T>) -> Result<T> {
    with_room(make).map_err(|cause| refusal(action, &cause))
}

/// A copy, to pass to another rank.
pub(crate) fn duplicate(descriptor: &impl AsFd) -> Result<OwnedFd> {
    open("share memory", || descriptor.as_fd().try_clone_to_owned())
}
