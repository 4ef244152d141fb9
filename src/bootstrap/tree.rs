//! An allgather over a tree of sockets, so that each rank makes only a few launcher calls.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{SockAddr, Socket, Type};

use super::gate::{Gate, Key, Purpose};
use super::secret::CURE;
use super::{Store, net};
use crate::error::{Context, Error, Result, refuse};
use crate::settings::Settings;

const FAN_OUT: usize = 8;
/// Each of a rank's addresses is first called for no longer than this.
const GLANCE: Duration = Duration::from_millis(1500);

pub(super) struct Tree {
    pub rank: usize,
    pub size: usize,
    parent: Option<Edge>,
    children: Vec<Edge>,
}

/// In place of a length, it says that the words for a fault follow.
const FAULT: [u8; 4] = [0xff; 4];

/// A blocking connection to another rank.
pub(super) struct Edge {
    pub rank: usize,
    socket: Socket,
}

impl Edge {
    fn new(rank: usize, socket: Socket, settings: &Settings) -> Result<Self> {
        let patience = Some(settings.patience());
        let set = socket
            .set_nonblocking(false)
            .and(socket.set_read_timeout(patience))
            .and(socket.set_write_timeout(patience));
        set.cannot("set up a socket")?;
        Ok(Self { rank, socket })
    }

    /// Handshakes on a connection from `from` to `to`.
    pub fn open(socket: Socket, key: Key, from: usize, to: usize, settings: &Settings) -> Result<Self> {
        let edge = Self::new(to, socket, settings)?;
        edge.write(&key.handshake(from, to, Purpose::Startup)).map(|()| edge)
    }

    /// Calls a rank that is known to listen at all these addresses, of which some may be out of reach.
    pub fn dial(addresses: &[SockAddr], key: Key, from: usize, to: usize, settings: &Settings) -> Result<Self> {
        let mut failures = Vec::new();
        for patience in [GLANCE, settings.patience() / addresses.len().max(1) as u32] {
            failures.clear();
            for address in addresses {
                let socket = Socket::new(address.domain(), Type::STREAM, None).cannot("open a socket")?;
                let Err(cause) = socket.connect_timeout(address, patience) else {
                    return Self::open(socket, key, from, to, settings);
                };
                failures
                    .push(format!("{}: {cause}", address.as_socket().map_or("this host".into(), |it| it.to_string())));
            }
        }
        let failures = failures.join(", or at ");
        refuse!(Startup, "cannot reach rank {to} at {failures}; check ZCOLL_TCP_INTERFACE and ZCOLL_TCP_PORTS")
    }

    fn has_ended(&self) -> bool {
        let hung_up = PollFlags::from_bits_retain(libc::POLLRDHUP);
        poll(&mut [PollFd::new(self.socket.as_fd(), hung_up)], PollTimeout::ZERO) == Ok(1)
    }

    /// Why a rank whose connection has ended has left.
    fn last_words(&self) -> Error {
        loop {
            if let Err(error) = self.receive() {
                return error;
            }
        }
    }

    fn write(&self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            match self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL) {
                Ok(sent) => bytes = &bytes[sent..],
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => return Err(self.lost(&cause)),
            }
        }
        Ok(())
    }

    pub fn send(&self, bytes: &[u8]) -> Result<()> {
        self.write(&[&(bytes.len() as u32).to_le_bytes(), bytes].concat())
    }

    pub fn receive(&self) -> Result<Vec<u8>> {
        let mut len = [0; 4];
        (&self.socket).read_exact(&mut len).map_err(|cause| self.lost(&cause))?;
        if len == FAULT {
            return Err(Error::Startup(String::from_utf8_lossy(&self.receive()?).into_owned()));
        }
        let mut bytes = vec![0; u32::from_le_bytes(len) as usize];
        (&self.socket).read_exact(&mut bytes).map_err(|cause| self.lost(&cause))?;
        Ok(bytes)
    }

    fn lost(&self, cause: &io::Error) -> Error {
        Error::Startup(match cause.kind() {
            ErrorKind::WouldBlock => format!("rank {} did not answer in time; see ZCOLL_STARTUP_TIMEOUT", self.rank),
            _ => format!("rank {} left during start-up, or holds another key; see its output, and {CURE}", self.rank),
        })
    }
}

/// The subtrees under the one of these ranks, which starts at its head. Each is a run of ranks, so that most edges stay
/// within a node, and no node has to send a result to more than a few dozen others.
fn subtrees(Range { start, end }: Range<usize>) -> impl Iterator<Item = Range<usize>> + Clone {
    let each = (end - start - 1).div_ceil(FAN_OUT).max(1);
    (start + 1..end).step_by(each).map(move |first| first..end.min(first + each))
}

/// The subtrees that a rank is in, from the whole tree down to its own.
fn descent(rank: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::successors(Some(0..size), move |above| subtrees(above.clone()).find(|below| below.contains(&rank)))
}

/// A rank's parent, if it has one, and its children.
pub(super) fn neighbours(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let parent = descent(rank, size).map(|subtree| subtree.start).filter(|&head| head != rank).last();
    parent.into_iter().chain(children(rank, size))
}

fn children(rank: usize, size: usize) -> impl Iterator<Item = usize> + Clone {
    subtrees(descent(rank, size).last().expect("it is in the whole tree")).map(|subtree| subtree.start)
}

/// Tells the neighbours of a fault, so that every rank names the one at its root.
fn pass_on<'a>(error: &Error, edges: impl IntoIterator<Item = &'a Edge>) {
    let text = if let Error::Startup(text) = error { text.clone() } else { error.to_string() };
    for edge in edges {
        let _ = edge.write(&FAULT).and_then(|()| edge.send(text.as_bytes()));
    }
}

/// Waits for each of `ranks` to come through the gate, and gives it to `serve`. It returns the edges that
/// `serve` keeps, after the `known` ones. If one of those ends, so does the wait.
pub(super) fn accept(
    mut gate: Gate,
    ranks: BTreeSet<usize>,
    mut known: Vec<Edge>,
    settings: &Settings,
    serve: impl FnMut(Edge) -> Result<Option<Edge>>,
) -> Result<Vec<Edge>> {
    admit_all(&mut gate, ranks, &mut known, settings, serve).inspect_err(|error| pass_on(error, &known))?;
    Ok(known)
}

fn admit_all(
    gate: &mut Gate,
    mut ranks: BTreeSet<usize>,
    known: &mut Vec<Edge>,
    settings: &Settings,
    mut serve: impl FnMut(Edge) -> Result<Option<Edge>>,
) -> Result<()> {
    let deadline = Instant::now() + settings.patience();
    while !ranks.is_empty() {
        if Instant::now() > deadline {
            refuse!(
                Startup,
                "ranks {:?} did not connect in {} s; check that they started, and ZCOLL_TCP_INTERFACE; {CURE}",
                ranks.iter().take(8).collect::<Vec<_>>(),
                settings.patience().as_secs_f64()
            );
        }
        let _ = poll(&mut gate.descriptors().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect::<Vec<_>>(), 100u8);
        let callers = gate.admit();
        // Ranks that are at the gate get in first, so that they hear of the fault too.
        if let Some(edge) = known.iter().filter(|_| callers.is_empty()).find(|edge| edge.has_ended()) {
            return Err(edge.last_words());
        }
        for caller in callers {
            if !ranks.remove(&caller.rank) {
                refuse!(Startup, "a second process claims to be rank {}; give each its own rank", caller.rank);
            }
            known.extend(serve(Edge::new(caller.rank, caller.socket, settings)?)?);
        }
        if let Some(cause) = gate.shortage.as_ref().filter(|_| !gate.has_callers()) {
            return Err(crate::descriptors::refusal("let the other ranks connect", cause));
        }
    }
    Ok(())
}

impl Tree {
    /// `edges` lead to all of the rank's neighbours.
    pub fn new(rank: usize, size: usize, edges: Vec<Edge>) -> Self {
        let (mut above, children): (Vec<_>, _) = edges.into_iter().partition(|edge| edge.rank < rank);
        Self { rank, size, parent: above.pop(), children }
    }

    pub fn alone() -> Self {
        Self::new(0, 1, Vec::new())
    }

    /// Meets the neighbours through a launcher's store, which also carries the tree's key.
    pub fn over_store(store: &mut dyn Store, rank: usize, size: usize, settings: &Settings) -> Result<Self> {
        let children = children(rank, size);
        let host = format!("{:x}", net::host_id()?);
        store.put("host", &host)?;
        store.fence()?;

        // A TCP port is opened only for a child on another host.
        let (key, name) = (Key(net::random()?), net::random::<u64>()?);
        let (mut listeners, mut remote) = (vec![net::listen_locally(name)?], Vec::new());
        for child in children.clone() {
            if store.get(child, "host")? != host && listeners.len() == 1 {
                for interface in net::candidates(settings)? {
                    match net::listen_on(interface.ip, settings.tcp_ports.clone()) {
                        Ok((listener, address)) => _ = (listeners.push(listener), remote.push(address.to_string())),
                        Err(error) if remote.is_empty() => return Err(error),
                        Err(_) => {}
                    }
                }
            }
        }
        store.put("door", &hex::encode(format!("{host} {} {name} {}", hex::encode(key.0), remote.join(","))))?;
        store.fence()?;

        let parent = neighbours(rank, size).find(|&other| other < rank).map(|parent| {
            let Some((key, addresses)) = read_door(&store.get(parent, "door")?, &host) else {
                refuse!(Startup, "the launcher returned a damaged address for rank {parent}");
            };
            Edge::dial(&addresses, key, rank, parent, settings)
        });
        // The launcher knows of a child that has died, which a parent would wait for in vain.
        store.fence()?;
        let (gate, known) = (Gate::new(key, rank, listeners, &[]), Vec::from_iter(parent.transpose()?));
        Ok(Self::new(rank, size, accept(gate, children.collect(), known, settings, |edge| Ok(Some(edge)))?))
    }

    pub fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>> {
        self.gather_and_spread(mine).inspect_err(|error| pass_on(error, self.parent.iter().chain(&self.children)))
    }

    fn gather_and_spread(&self, mine: &[u8]) -> Result<Vec<u8>> {
        // Upwards go records of a rank and its bytes, in any order.
        let mut records = [&(self.rank as u32).to_le_bytes(), mine].concat();
        for child in &self.children {
            records.extend(child.receive()?);
        }
        let all = match &self.parent {
            // If the parent has left, it may have said why.
            Some(parent) => {
                let sent = parent.send(&records);
                parent.receive().and_then(|all| sent.map(|()| all))?
            }
            None if records.len() != self.size * (4 + mine.len()) => Vec::new(),
            None => {
                let mut sorted: Vec<_> = records.chunks(4 + mine.len()).filter_map(<[u8]>::split_first_chunk).collect();
                sorted.sort_by_key(|record| u32::from_le_bytes(*record.0));
                sorted.iter().flat_map(|record| record.1).copied().collect()
            }
        };
        // Some ranks may have the result already, so the exchange stands. A child that has left is missed in the next wait.
        self.children.iter().for_each(|child| _ = child.send(&all));
        if all.len() != self.size * mine.len() {
            refuse!(Startup, "the ranks differ in zcoll's protocol version; run the same build everywhere");
        }
        Ok(all)
    }
}

/// A parent's key, and the addresses at which a rank on `host` may reach it.
fn read_door(door: &str, host: &str) -> Option<(Key, Vec<SockAddr>)> {
    let door = String::from_utf8(hex::decode(door).ok()?).ok()?;
    let [its_host, key, name, remote] = door.split(' ').collect::<Vec<_>>()[..] else { return None };
    let addresses = if its_host == host {
        vec![net::local_address(name.parse().ok()?)]
    } else {
        let mut all: Vec<SocketAddr> = remote.split(',').map(|address| address.parse().ok()).collect::<Option<_>>()?;
        // An address that this host has too, such as that of a container bridge, would lead back here.
        all.sort_by_cached_key(|address| net::is_own(address.ip()));
        all.into_iter().map(SockAddr::from).collect()
    };
    Some((Key(hex::decode(key).ok()?.try_into().ok()?), addresses))
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::{Barrier, Mutex};

    use super::*;

    #[test]
    fn no_node_of_a_large_job_sends_a_result_to_more_than_a_few_dozen_others() {
        let (size, mut edges) = (1024 * 128, 0);
        for node in 0..1024 {
            let ranks = 128 * node..128 * (node + 1);
            let below = Vec::from_iter(ranks.clone().flat_map(|rank| children(rank, size).map(move |it| (rank, it))));
            assert!(below.iter().all(|&(parent, child)| neighbours(child, size).next() == Some(parent)));
            assert!(below.iter().filter(|edge| !ranks.contains(&edge.1)).count() <= 40);
            edges += below.len();
        }
        assert_eq!(edges, size - 1);
    }

    type Table = HashMap<(usize, String), String>;

    struct Counting<'a> {
        rank: usize,
        calls: usize,
        shared: &'a (Mutex<Table>, Barrier),
    }

    impl Store for Counting<'_> {
        fn put(&mut self, key: &str, value: &str) -> Result<()> {
            self.calls += 1;
            self.shared.0.lock().unwrap().insert((self.rank, key.into()), value.into());
            Ok(())
        }

        fn fence(&mut self) -> Result<()> {
            self.calls += 1;
            self.shared.1.wait();
            Ok(())
        }

        fn get(&mut self, rank: usize, key: &str) -> Result<String> {
            self.calls += 1;
            Ok(self.shared.0.lock().unwrap()[&(rank, key.into())].clone())
        }

        fn finish(&mut self) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn launcher_calls_grow_with_the_ranks_and_not_with_their_square() {
        const SIZE: usize = 200;
        let shared = &(Mutex::default(), Barrier::new(SIZE));
        let join = move |rank: usize| {
            let mut store = Counting { rank, calls: 0, shared };
            let mut tree = Tree::over_store(&mut store, rank, SIZE, &Settings::default()).unwrap();
            assert!(tree.allgather(&[rank as u8]).unwrap().into_iter().eq(0..SIZE as u8));
            store.calls
        };
        let calls: usize = std::thread::scope(|scope| {
            let ranks: Vec<_> = (0..SIZE).map(|rank| scope.spawn(move || join(rank))).collect();
            ranks.into_iter().map(|rank| rank.join().unwrap()).sum()
        });
        assert!(calls <= 7 * SIZE, "{calls} calls");
    }

    #[test]
    fn a_rank_that_leaves_while_others_are_awaited_is_named_beyond_its_parent() {
        let (key, name, settings) = (Key([1; 16]), net::random().unwrap(), Settings::default());
        let gate = Gate::new(key, 0, vec![net::listen_locally(name).unwrap()], &[]);
        let [first, second] =
            [1, 2].map(|rank| Edge::dial(&[net::local_address(name)], key, rank, 0, &settings).unwrap());
        first.send(b"its part of the first exchange").unwrap();
        drop(first);
        let wait = |gate, ranks, known| accept(gate, ranks, known, &settings, |edge| Ok(Some(edge))).err().unwrap();
        let on_parent = wait(gate, [1, 2, 3].into(), Vec::new());
        let on_sibling = wait(Gate::new(key, 2, Vec::new(), &[]), [4].into(), vec![second]);
        for error in [on_parent, on_sibling] {
            assert!(error.to_string().contains("rank 1 left"), "{error}");
        }
    }

    #[test]
    fn a_rank_that_leaves_once_it_has_given_its_part_fails_the_next_exchange() {
        let (settings, (here, there)) =
            (Settings::default(), Socket::pair(socket2::Domain::UNIX, Type::STREAM, None).unwrap());
        Edge::new(0, there, &settings).unwrap().send(&[1, 0, 0, 0, 11]).unwrap();
        let mut tree = Tree::new(0, 2, vec![Edge::new(1, here, &settings).unwrap()]);
        assert_eq!(tree.allgather(&[10]).unwrap(), [10, 11]);
        assert!(tree.allgather(&[10]).unwrap_err().to_string().contains("rank 1 left"));
    }
}
