//! How to reach a job's ranks. Each keeps a copy in a memory file, which only its own user can open through `/proc`, and
//! which is there while the rank is stopped. It has a key that is good for questions alone.

use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;

use borsh::{BorshDeserialize, BorshSerialize};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::bootstrap::net;
use crate::error::{Context, Result, refuse};
use crate::fork::CloseInChild;
use crate::transport::control::Control;

/// The number goes up whenever a directory or an answer changes.
const FILE: &str = "zcoll-status-1";

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct RankAddress {
    pub pid: u32,
    /// The name of its Unix socket, if it is on this host.
    pub(super) name: Option<u64>,
    /// Otherwise its listener on each rail.
    pub(super) addresses: Vec<SocketAddr>,
}

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct Directory {
    /// Equal on all its ranks.
    pub job: u64,
    /// Whose copy it is.
    pub rank: u32,
    pub(super) host: u64,
    pub(super) key: [u8; 16],
    pub ranks: Vec<RankAddress>,
}

pub(crate) struct Published(#[allow(dead_code, reason = "they are only kept")] (CloseInChild, File));

impl Directory {
    pub(crate) fn of(control: &Control) -> Self {
        let entry = |rank| {
            let (pid, name, addresses) = control.listeners_of(rank);
            RankAddress { pid, name, addresses }
        };
        let (key, ranks) = (control.key_for_questions().0, (0..control.size()).map(entry).collect());
        Self {
            job: control.token(u64::MAX - 1),
            rank: control.rank as u32,
            host: net::host_id().unwrap_or(0),
            key,
            ranks,
        }
    }

    pub(crate) fn publish(&self) -> std::io::Result<Published> {
        let mut file = File::from(crate::descriptors::with_room(|| Ok(memfd_create(FILE, MFdFlags::MFD_CLOEXEC)?))?);
        file.write_all(&borsh::to_vec(self)?)?;
        Ok(Published((CloseInChild::new(&file), file)))
    }

    /// That of a process's largest job.
    pub fn of_process(pid: u32) -> Result<Self> {
        let descriptors = match std::fs::read_dir(format!("/proc/{pid}/fd")) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {
                refuse!(Argument, "there is no process {pid}; give that of a rank that lives, or none")
            }
            Err(cause) if cause.kind() == std::io::ErrorKind::PermissionDenied => {
                refuse!(Argument, "process {pid} is another user's; ask as that user")
            }
            listed => listed.cannot(format_args!("look into process {pid}"))?,
        };
        let name = format!("/memfd:{FILE} (deleted)");
        let ours = descriptors
            .flatten()
            .map(|it| it.path())
            .filter(|path| path.read_link().is_ok_and(|to| to.as_os_str() == &*name));
        let all = ours.filter_map(|path| borsh::from_slice::<Self>(&std::fs::read(path).ok()?).ok());
        let Some(largest) = all.max_by_key(|it| it.ranks.len()) else {
            refuse!(
                Argument,
                "process {pid} is in no job of several ranks on this version of zcoll; give a rank's own process id, or none"
            )
        };
        Ok(largest)
    }

    /// One for each of this user's jobs on this host, and the process that it is from.
    pub fn of_user() -> Result<Vec<(u32, Self)>> {
        let (processes, user) =
            (std::fs::read_dir("/proc").cannot("list the processes")?, nix::unistd::geteuid().as_raw());
        let own = processes.flatten().filter(|it| it.metadata().is_ok_and(|it| it.uid() == user));
        let pids = own.filter_map(|it| it.file_name().to_str()?.parse().ok());
        let mut all = Vec::from_iter(pids.filter_map(|pid| Some((pid, Self::of_process(pid).ok()?))));
        all.sort_by_cached_key(|(_, it)| (it.job, !it.is_within_reach(), it.rank));
        all.dedup_by_key(|(_, it)| it.job);
        Ok(all)
    }

    /// Whether this process is in the network namespace of the rank whose copy it is.
    pub fn is_within_reach(&self) -> bool {
        net::host_id() == Ok(self.host)
    }

    /// Equal for the ranks of one host.
    pub(super) fn host_of(&self, rank: usize) -> Option<std::net::IpAddr> {
        self.ranks[rank].addresses.first().map(SocketAddr::ip)
    }
}
