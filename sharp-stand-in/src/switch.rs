//! The switches: a thread that hears from every rank of a team, and answers them all.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, UNIX_EPOCH};

use crate::collective::{FLOAT32, FLOAT64, Terms};
use crate::model;
use crate::sys::*;

fn address(name: u64) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("sharp-stand-in-{name:x}")).expect("the name is short")
}

fn send(stream: &mut UnixStream, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(&[&bytes.len().to_ne_bytes(), bytes].concat())
}

fn receive(stream: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut len = [0; size_of::<usize>()];
    stream.read_exact(&mut len)?;
    let mut bytes = vec![0; usize::from_ne_bytes(len)];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

/// Folds one element into another, both in little-endian order.
fn fold(terms: &Terms, total: &mut [u8], other: &[u8]) {
    let widen = |bytes: &[u8]| {
        let fill = if terms.datatype < 5 && bytes[bytes.len() - 1] >= 0x80 { 0xff } else { 0 };
        i128::from_le_bytes(std::array::from_fn(|i| bytes.get(i).copied().unwrap_or(fill)))
    };
    let (a, b) = (widen(total), widen(other));
    let result = match (terms.datatype, terms.op) {
        (FLOAT32, UCC_OP_SUM) => (f32::from_bits(a as u32) + f32::from_bits(b as u32)).to_bits().into(),
        (FLOAT64, UCC_OP_SUM) => (f64::from_bits(a as u64) + f64::from_bits(b as u64)).to_bits().into(),
        (FLOAT32 | FLOAT64, op) => panic!("op {op} on floats does not treat NaNs as zcoll does"),
        (_, UCC_OP_SUM) => a + b,
        (_, UCC_OP_MAX) => a.max(b),
        (_, UCC_OP_MIN) => a.min(b),
        (_, UCC_OP_LAND) => (a != 0 && b != 0).into(),
        (_, UCC_OP_LOR) => (a != 0 || b != 0).into(),
        (_, UCC_OP_LXOR) => ((a != 0) != (b != 0)).into(),
        (_, UCC_OP_BAND) => a & b,
        (_, UCC_OP_BOR) => a | b,
        (_, UCC_OP_BXOR) => a ^ b,
        (_, op) => panic!("op {op} is not modelled"),
    };
    total.copy_from_slice(&result.to_le_bytes()[..total.len()]);
}

/// A rank's result, from what each rank gave.
fn result(terms: &Terms, rank: usize, given: &[&[u8]]) -> Vec<u8> {
    if matches!(terms.kind, UCC_COLL_TYPE_BCAST | UCC_COLL_TYPE_ALLGATHER) {
        return given.concat();
    }
    let start = if terms.kind == UCC_COLL_TYPE_REDUCE_SCATTER { rank * terms.len } else { 0 };
    let mut total = given[0][start..][..terms.len].to_vec();
    for other in &given[1..] {
        let pairs = total.chunks_mut(terms.unit()).zip(other[start..].chunks(terms.unit()));
        pairs.for_each(|(total, other)| fold(terms, total, other));
    }
    total
}

/// Starts the switch of a team, and returns its name. It ends when a rank leaves, or the ranks differ.
pub fn start(size: usize) -> u64 {
    let name = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id());
    let listener = UnixListener::bind_addr(&address(name)).expect("a socket for the switch");
    std::thread::spawn(move || -> io::Result<()> {
        let greet = |stream: io::Result<_>| stream.and_then(|mut stream| Ok((receive(&mut stream)?, stream)));
        let mut ranks = listener.incoming().take(size).map(greet).collect::<io::Result<Vec<_>>>()?;
        ranks.sort_by(|a, b| a.0.cmp(&b.0));
        loop {
            let mut each = || ranks.iter_mut().map(|rank| receive(&mut rank.1)).collect::<io::Result<Vec<_>>>();
            let (terms, given) = (each()?, each()?);
            if terms.iter().any(|theirs| *theirs != terms[0]) {
                return Ok(());
            }
            for (_, stream) in &mut ranks {
                given.iter().try_for_each(|bytes| send(stream, bytes))?;
            }
        }
    });
    name
}

/// A rank's link to the switch. Results come in the order of the requests, and never once the switch has ended.
pub struct Link {
    requests: Sender<(Terms, Vec<u8>)>,
    /// Each with the time at which the last rank's bytes had left it.
    results: Receiver<(Duration, Vec<u8>)>,
    next: Option<(Duration, Vec<u8>)>,
    /// When the bytes of the latest request will have left.
    free_at: Duration,
    pub bytes_sent: usize,
    /// A link that is broken takes requests, and answers none.
    pub is_broken: bool,
}

fn now() -> Duration {
    UNIX_EPOCH.elapsed().expect("the clock is set")
}

impl Link {
    pub fn join(name: u64, rank: usize, size: usize) -> Self {
        let mut stream = UnixStream::connect_addr(&address(name)).expect("the team's switch");
        let ((requests, asked), (answers, results)) = (channel::<(Terms, Vec<u8>)>(), channel());
        std::thread::spawn(move || -> io::Result<()> {
            send(&mut stream, &rank.to_be_bytes())?;
            for (terms, bytes) in asked {
                send(&mut stream, format!("{terms:?}").as_bytes()).and_then(|()| send(&mut stream, &bytes))?;
                let given = (0..size).map(|_| receive(&mut stream)).collect::<io::Result<Vec<_>>>()?;
                let (times, given): (Vec<_>, Vec<_>) = given.iter().filter_map(|it| it.split_first_chunk()).unzip();
                let last = times.into_iter().map(|&time| u64::from_ne_bytes(time)).fold(0, u64::max);
                let _ = answers.send((Duration::from_nanos(last), result(&terms, rank, &given)));
            }
            Ok(())
        });
        Self { requests, results, next: None, free_at: Duration::ZERO, bytes_sent: 0, is_broken: false }
    }

    pub fn request(&mut self, terms: Terms, bytes: &[u8]) {
        let on_wire = model().map_or(0.0, |(_, rate)| bytes.len() as f64 / rate);
        self.free_at = self.free_at.max(now()) + Duration::from_secs_f64(on_wire);
        self.bytes_sent += bytes.len();
        let _ = self.requests.send((terms, [&(self.free_at.as_nanos() as u64).to_ne_bytes(), bytes].concat()));
    }

    /// The next result, once it is due.
    pub fn result(&mut self) -> Option<Vec<u8>> {
        self.next = self.next.take().or_else(|| self.results.try_recv().ok());
        let is_due = |sent| !self.is_broken && model().is_none_or(|(delay, _)| now() >= sent + delay);
        self.next.take_if(|(sent, _)| is_due(*sent)).map(|(_, result)| result)
    }
}
