//! Asking many ranks at once. Each gets a connection, on which its control thread writes one answer.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use socket2::{SockAddr, Socket, Type};

use super::answer::{Answer, Question};
use super::clock;
use super::directory::Directory;
use crate::bootstrap::gate::{Key, Purpose};
use crate::bootstrap::net;
use crate::descriptors::{self, is_shortage};

/// A rank whose host has not answered by now is called on its next rail too.
const NEXT_RAIL: Duration = Duration::from_millis(150);

#[derive(Clone)]
pub enum Heard {
    /// With the asker's times at which the question left and the answer had come.
    Answer(Box<Answer>, [u64; 2]),
    /// Its host has taken the call, and its process has not.
    Stopped,
    /// Nothing listens there any more.
    Ended,
    Unreachable,
}

impl Heard {
    pub fn answer(&self) -> Option<&Answer> {
        if let Self::Answer(answer, _) = self { Some(answer) } else { None }
    }
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// The time for one rank, and for all.
    pub each: Duration,
    pub all: Duration,
    pub sockets: usize,
}

impl Limits {
    /// For a rank, whose descriptors are the job's.
    pub(crate) fn within_job() -> Self {
        let sockets = (descriptors::limit() as usize / 16).clamp(1, 64);
        Self { each: Duration::from_millis(400), all: Duration::from_secs(2), sockets }
    }
}

struct Call {
    rank: usize,
    rail: usize,
    socket: Socket,
    began: Instant,
    /// When the question left.
    asked: Option<u64>,
    has_successor: bool,
    bytes: Vec<u8>,
}

pub struct Survey {
    pub directory: Directory,
    /// The calls that stopped ranks have yet to take. New ones would fill their queues, and keep the job's own out.
    kept: HashMap<usize, Call>,
}

impl Survey {
    pub fn new(directory: Directory) -> Self {
        Self { directory, kept: HashMap::new() }
    }

    /// `None` if the rank has no such rail.
    fn dial(&mut self, rank: usize, rail: usize) -> Option<io::Result<Call>> {
        if let Some(kept) = self.kept.remove(&rank) {
            return Some(Ok(Call { began: Instant::now(), ..kept }));
        }
        let entry = &self.directory.ranks[rank];
        let local = entry.name.filter(|_| rail == 0).map(net::local_address);
        let address = local.or_else(|| entry.addresses.get(rail).map(|&it| SockAddr::from(it)))?;
        let socket = descriptors::with_room(|| Socket::new(address.domain(), Type::STREAM.nonblocking(), None));
        Some(socket.and_then(|socket| {
            // Long frames vanish on a link whose MTU is wrong, which is a fault that someone may well ask about.
            let _ = socket.set_tcp_mss(1200);
            match socket.connect(&address) {
                Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => Err(cause),
                _ => Ok(Call {
                    rank,
                    rail,
                    socket,
                    began: Instant::now(),
                    asked: None,
                    has_successor: false,
                    bytes: Vec::new(),
                }),
            }
        }))
    }

    /// Goes on with a call whose socket is ready. It is an error that would block until the answer is whole.
    fn advance(&self, call: &mut Call, question: Question) -> io::Result<Heard> {
        let asked = match call.asked {
            Some(asked) => asked,
            None => {
                let (handshake, asked) =
                    (Key(self.directory.key).handshake(0, call.rank, Purpose::Question(question as u8)), clock::now());
                call.socket.send_with_flags(&handshake, libc::MSG_NOSIGNAL)?;
                *call.asked.insert(asked)
            }
        };
        (&call.socket).read_to_end(&mut call.bytes)?;
        Ok(Heard::Answer(Box::new(borsh::from_slice(&call.bytes)?), [asked, clock::now()]))
    }

    /// What is heard from each of some ranks.
    pub fn ask(&mut self, ranks: std::ops::Range<usize>, question: Question, limits: Limits) -> Vec<Heard> {
        let (start, mut heard, mut calls) = (Instant::now(), vec![Heard::Unreachable; ranks.len()], Vec::<Call>::new());
        let mut queue = VecDeque::from_iter(ranks.clone().map(|rank| (rank, 0)));
        let mut note = |rank: usize, news: Heard| {
            let known = &mut heard[rank - ranks.start];
            (known.answer().is_none()).then(|| *known = news);
        };
        // A further rail's address may be a stranger's, so only the first shows that a rank has ended.
        let ending = |rail, cause: &io::Error| match cause.kind() {
            ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe if rail == 0 => {
                Some(Heard::Ended)
            }
            ErrorKind::WouldBlock => Some(Heard::Stopped),
            _ => None,
        };
        while !(calls.is_empty() && queue.is_empty()) {
            while let Some(&(rank, rail)) = queue.front().filter(|_| calls.len() < limits.sockets) {
                match self.dial(rank, rail) {
                    Some(Err(cause)) if is_shortage(&cause) && !calls.is_empty() => break,
                    Some(Err(cause)) => {
                        ending(rail, &cause).map_or_else(|| queue.push_back((rank, rail + 1)), |it| note(rank, it))
                    }
                    call => calls.extend(call.and_then(Result::ok)),
                }
                queue.pop_front();
            }
            let events = |call: &Call| if call.asked.is_some() { PollFlags::POLLIN } else { PollFlags::POLLOUT };
            let mut polled = Vec::from_iter(calls.iter().map(|call| PollFd::new(call.socket.as_fd(), events(call))));
            let _ = poll(&mut polled, if calls.is_empty() { 0u8 } else { 10 });
            let (ready, is_over) =
                (Vec::from_iter(polled.iter().map(|it| it.any() != Some(false))), start.elapsed() > limits.all);
            for (mut call, is_ready) in std::mem::take(&mut calls).into_iter().zip(ready) {
                let (outcome, age) = (is_ready.then(|| self.advance(&mut call, question)), call.began.elapsed());
                let has_failed = matches!(&outcome, Some(Err(cause)) if !net::is_transient(cause));
                if (has_failed || (call.asked.is_none() && age > NEXT_RAIL))
                    && !std::mem::replace(&mut call.has_successor, true)
                {
                    queue.push_front((call.rank, call.rail + 1));
                }
                match outcome {
                    Some(Ok(answer)) => note(call.rank, answer),
                    Some(Err(cause)) if has_failed => {
                        ending(call.rail, &cause).into_iter().for_each(|it| note(call.rank, it))
                    }
                    _ if age < limits.each && !is_over => calls.push(call),
                    _ if call.asked.is_none() => {}
                    _ => {
                        note(call.rank, Heard::Stopped);
                        self.kept.insert(call.rank, call);
                    }
                }
            }
            queue.retain(|_| !is_over);
        }
        heard
    }
}
