//! The launcher's side of PMI-1: a table of keys, and a barrier.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

#[derive(Default)]
pub struct Server {
    /// `None` once a rank has closed its end.
    clients: Vec<Option<(BufReader<UnixStream>, Vec<u8>)>>,
    table: HashMap<String, String>,
    in_barrier: Vec<usize>,
    /// A rank that will never reach another barrier.
    ended: Option<usize>,
}

impl Server {
    /// Returns the next rank's end of its connection.
    pub fn add_rank(&mut self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        self.clients.push(Some((BufReader::new(ours), Vec::new())));
        Ok(theirs)
    }

    pub fn rank_ended(&mut self, rank: usize) {
        self.ended.get_or_insert(rank);
    }

    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.clients.iter().flatten().map(|client| client.0.get_ref().as_fd())
    }

    /// Answers the commands that have come. It never blocks.
    pub fn serve(&mut self) {
        for rank in 0..self.clients.len() {
            while let Some((socket, line)) = &mut self.clients[rank] {
                match socket.read_until(b'\n', line) {
                    Ok(_) if line.ends_with(b"\n") => {
                        let command = std::mem::take(line);
                        self.obey(rank, &String::from_utf8_lossy(&command));
                    }
                    Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => break,
                    _ => self.clients[rank] = None,
                }
            }
        }
        let reply = match self.ended {
            _ if self.in_barrier.len() == self.clients.len() => "barrier_out rc=0".to_owned(),
            Some(rank) => format!("barrier_out rc=-1 msg=rank_{rank}_ended_before_it_joined_the_job"),
            None => return,
        };
        std::mem::take(&mut self.in_barrier).into_iter().for_each(|rank| self.reply(rank, &reply));
    }

    fn obey(&mut self, rank: usize, command: &str) {
        let fields: HashMap<_, _> = command.split_whitespace().filter_map(|field| field.split_once('=')).collect();
        let field = |name| fields.get(name).copied().unwrap_or_default();
        let reply = match field("cmd") {
            "init" => "response_to_init pmi_version=1 pmi_subversion=1 rc=0".to_owned(),
            "get_my_kvsname" => "my_kvsname kvsname=zcoll rc=0".to_owned(),
            "put" => {
                self.table.insert(field("key").into(), field("value").into());
                "put_result rc=0".to_owned()
            }
            "get" => self
                .table
                .get(field("key"))
                .map_or("get_result rc=-1 msg=no_such_key".into(), |value| format!("get_result rc=0 value={value}")),
            "barrier_in" => return self.in_barrier.push(rank),
            "finalize" => "finalize_ack rc=0".to_owned(),
            _ => "error rc=-1 msg=zcoll_run_starts_zcoll_programs_only".to_owned(),
        };
        self.reply(rank, &reply);
    }

    /// A rank waits for each reply, so there is always room for it.
    fn reply(&mut self, rank: usize, reply: &str) {
        if let Some((socket, _)) = &mut self.clients[rank] {
            let _ = socket.get_mut().write_all(format!("cmd={reply}\n").as_bytes());
        }
    }
}
