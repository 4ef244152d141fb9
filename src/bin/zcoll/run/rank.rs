//! One rank's process. It leads a process group, so that a wrapper script's children end with it.

use std::io::{self, IsTerminal};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, ChildStdout, Command, Stdio};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

pub struct Rank {
    child: Child,
    running: bool,
}

impl Rank {
    pub fn start(
        args: &super::Args,
        rank: usize,
        socket: UnixStream,
        cpus: Option<CpuSet>,
        port: u16,
    ) -> io::Result<Self> {
        let mut command = Command::new(&args.command[0]);
        command.args(&args.command[1..]).process_group(0);
        for (name, value) in [("PMI_RANK", rank), ("PMI_SIZE", args.ranks), ("PMI_FD", socket.as_raw_fd() as usize)] {
            command.env(name, value.to_string());
        }
        // These are for PyTorch. zcoll goes by PMI for as long as they match the last.
        for (name, value) in [("RANK", rank), ("WORLD_SIZE", args.ranks)] {
            command.env(name, value.to_string()).env(format!("LOCAL_{name}"), value.to_string());
        }
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
        command.env("PMI_ZCOLL_PLACE", format!("{rank} {}", args.ranks));
        command.env_remove("TORCHELASTIC_RUN_ID").env_remove("TORCHELASTIC_USE_AGENT_STORE");
        if args.label {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
            // Python would hold its lines back, now that they go to a pipe.
            command.env("PYTHONUNBUFFERED", "1");
        }
        // Only the foreground process group may read a terminal, so that input is passed on.
        command.stdin(match (rank, io::stdin().is_terminal()) {
            (0, true) => Stdio::piped(),
            (0, false) => Stdio::inherit(),
            _ => Stdio::null(),
        });
        let prepare = move || {
            fcntl(&socket, FcntlArg::F_SETFD(FdFlag::empty()))?;
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            SigSet::empty().thread_set_mask()?;
            Ok(cpus.map_or(Ok(()), |cpus| sched_setaffinity(Pid::from_raw(0), &cpus))?)
        };
        // SAFETY: between fork and exec it only makes system calls.
        let mut child = unsafe { command.pre_exec(prepare) }.spawn()?;
        if let Some(mut input) = child.stdin.take() {
            std::thread::spawn(move || io::copy(&mut io::stdin(), &mut input));
        }
        Ok(Self { child, running: true })
    }

    /// Its standard output and error, if they are to be labelled.
    pub fn output(&mut self) -> Option<(ChildStdout, ChildStderr)> {
        self.child.stdout.take().zip(self.child.stderr.take())
    }

    fn id(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn is_running(&self) -> bool {
        self.running
    }

    /// The exit status and words for it, the first time that the rank is seen to have ended.
    /// It is not reaped yet, so that its id cannot pass to a process that is not ours.
    pub fn newly_ended(&mut self) -> nix::Result<Option<(u8, String)>> {
        if !self.running {
            return Ok(None);
        }
        let ended = match waitid(Id::Pid(self.id()), WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT)
        {
            Ok(WaitStatus::Exited(_, code)) => (code as u8, format!("exited with status {code}")),
            Ok(WaitStatus::Signaled(_, signal, _)) => (128 + signal as u8, format!("was killed by {signal}")),
            Err(nix::Error::EINVAL) => (128, "was killed by a real-time signal".into()),
            other => return other.map(|_| None),
        };
        self.running = false;
        Ok(Some(ended))
    }

    pub fn signal(&self, signal: Signal) {
        let _ = killpg(self.id(), signal);
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if self.running {
            self.signal(Signal::SIGKILL);
        }
        let _ = self.child.wait();
    }
}
