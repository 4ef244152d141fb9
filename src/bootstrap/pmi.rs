//! The PMI-1 wire protocol, which MPICH's `mpiexec`, `srun --mpi=pmi2` and `zcoll run` serve.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::os::fd::{AsFd, RawFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use socket2::Socket;

use super::Store;
use crate::error::{Error, Result, refuse};

pub(super) struct Client {
    socket: BufReader<Socket>,
    rank: String,
    space: String,
    patience: Duration,
}

impl Client {
    pub fn connect(descriptor: RawFd, patience: Duration) -> Result<Self> {
        let copy = crate::os::duplicate_by_number(descriptor);
        let Some(socket) = copy.map(Socket::from).filter(|socket| socket.r#type().is_ok()) else {
            refuse!(
                Startup,
                "PMI_FD is {descriptor}, which is not an open socket; a wrapper must pass it on, or unset it"
            );
        };
        let mut client =
            Self { socket: BufReader::new(socket), rank: super::number("PMI_RANK")?, space: String::new(), patience };
        client.ask("init pmi_version=1 pmi_subversion=1")?;
        client.space = client.ask_for("get_my_kvsname", "kvsname")?;
        Ok(client)
    }

    /// Sends one line and reads one. Servers differ in the fields of a reply and in their order.
    fn ask(&mut self, command: &str) -> Result<HashMap<String, String>> {
        let verb = command.split(' ').next().unwrap_or_default();
        let mut reply = String::new();
        let sent = self.socket.get_ref().send_with_flags(format!("cmd={command}\n").as_bytes(), libc::MSG_NOSIGNAL);
        // A time limit on the socket itself would also bind whoever else has it.
        let (start, mut ready) = (Instant::now(), [PollFd::new(self.socket.get_ref().as_fd(), PollFlags::POLLIN)]);
        while sent.is_ok() && self.socket.buffer().is_empty() && poll(&mut ready, 100u8) != Ok(1) {
            if start.elapsed() > self.patience {
                return Err(super::too_late(self.patience));
            }
        }
        if !matches!(sent.and_then(|_| self.socket.read_line(&mut reply)), Ok(1..)) {
            refuse!(
                Startup,
                "the launcher hung up during `{verb}`; another rank has probably ended, so see its output"
            );
        }
        let pairs = reply.split_whitespace().filter_map(|field| field.split_once('='));
        let fields: HashMap<_, _> = pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
        if fields.get("rc").is_some_and(|code| code != "0") {
            let why = fields.get("msg").map_or(reply.trim().to_owned(), |words| words.replace('_', " "));
            refuse!(Startup, "the launcher refused `{verb}`: {why}");
        }
        Ok(fields)
    }

    fn ask_for(&mut self, command: &str, field: &str) -> Result<String> {
        self.ask(command)?.remove(field).ok_or_else(|| Error::Startup(format!("the launcher's reply has no {field}")))
    }
}

impl Store for Client {
    /// Our values stay under 512 characters, so a line fits Slurm's buffer and Hydra does not cut it.
    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        self.ask(&format!("put kvsname={} key=zcoll-{key}-{} value={value}", self.space, self.rank)).map(drop)
    }

    fn fence(&mut self) -> Result<()> {
        self.ask("barrier_in").map(drop)
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<String> {
        self.ask_for(&format!("get kvsname={} key=zcoll-{key}-{rank}", self.space), "value")
    }

    fn finish(&mut self) -> Result<()> {
        self.ask("finalize").map(drop)
    }
}
