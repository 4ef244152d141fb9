//! Telling a rank from the programs that it starts, which inherit its launcher's variables.
//!
//! The process that has joined holds an empty file whose name stands for those variables. A descendant finds it among
//! its own descriptors, or among an ancestor's if its own were closed.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::variable;

const PLACE: &str = "PMI_FD PMI_RANK PMI_SIZE PMIX_NAMESPACE PMIX_RANK RANK WORLD_SIZE MASTER_ADDR MASTER_PORT \
    TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT";

fn place() -> String {
    let values: Vec<_> = PLACE.split_whitespace().map(variable).collect();
    format!("zcoll-rank-{:x}", siphasher::sip::SipHasher13::new().hash(format!("{values:?}").as_bytes()))
}

/// Which socket `PMI_FD` is. A launcher within a rank can give the same variables, but not the same socket.
fn socket() -> Option<String> {
    let target = std::fs::read_link(format!("/proc/self/fd/{}", variable("PMI_FD")?)).ok()?;
    Some(target.to_str()?.strip_prefix("socket:")?.to_owned())
}

/// Marks this process as the one that has its launcher's place, for as long as the descriptor is open.
pub(crate) fn claim() -> Option<OwnedFd> {
    super::launcher()?;
    let name = format!("{} {} {}", place(), std::process::id(), socket().unwrap_or_default());
    memfd_create(name.as_str(), MFdFlags::empty()).ok()
}

/// Whether this process was started by the one that has its launcher's place.
pub(super) fn is_taken() -> bool {
    let (place, socket, own) = (format!("/memfd:{}", place()), socket(), std::process::id().to_string());
    let is_claim = |target: PathBuf| match target.to_string_lossy().split(' ').collect::<Vec<_>>()[..] {
        [name, holder, theirs, _] => name == place && holder != own && socket.as_ref().is_none_or(|it| it == theirs),
        _ => false,
    };
    let parent = |process: &String| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| Some(line.strip_prefix("PPid:")?.trim().to_owned()))
    };
    std::iter::successors(Some("self".to_owned()), parent)
        .flat_map(|process| std::fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten())
        .any(|descriptor| std::fs::read_link(descriptor.path()).is_ok_and(is_claim))
}
