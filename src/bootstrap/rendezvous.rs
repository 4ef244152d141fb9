//! Meeting at rank 0, for launchers that give only `RANK`, `WORLD_SIZE` and `MASTER_ADDR`.
//!
//! torchrun holds `MASTER_PORT` itself, so rank 0 takes the first free port of a short range
//! beyond it. The others try each port and say nothing until they hear this job's banner.
//! Rank 0 only introduces each to its neighbours in the tree, and hangs up on all but its own.
//!
//! The user's secret outlives the job. So the key is made from it and from the banner, which has rank 0's port and
//! fresh random bytes: a handshake that a stranger has collected opens nothing else. Rank 0 proves itself in return.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use socket2::Socket;

use super::gate::{Gate, Key};
use super::tree::{Edge, Tree, accept, neighbours};
use super::{net, number, place, secret, variable};
use crate::error::{Context, Result, refuse};
use crate::settings::Settings;

/// Jobs side by side often have consecutive master ports, so ours lie well past them.
const PORT_OFFSET: u16 = 1000;
const PORTS: u16 = 8;
const TORCH_PORT: u16 = 29500;
const BANNER_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Banner {
    job: [u8; 16],
    port: [u8; 2],
    salt: [u8; 16],
}

impl Banner {
    fn key(&self, secret: &str) -> Key {
        Key::derive(&format!("{self:?} {secret}"))
    }
}

/// Rank 0's answer to a caller's challenge.
fn proof(key: Key, challenge: &str) -> String {
    hex::encode(Key::derive(&format!("{:?} {challenge}", key.0)).0)
}

pub(super) fn meet(settings: &Settings) -> Result<Tree> {
    let (rank, size) = place("RANK", "WORLD_SIZE")?;
    if size == 1 {
        return Ok(Tree::alone());
    }
    let Some(master) = variable("MASTER_ADDR") else {
        refuse!(Startup, "RANK and WORLD_SIZE are set but MASTER_ADDR is not; set it to the host of rank 0");
    };
    let master = master.trim_matches(['[', ']']);
    let master_port = variable("MASTER_PORT").map_or(Ok(TORCH_PORT), |_| number::<u16>("MASTER_PORT"))?;
    let first =
        master_port.checked_add(PORT_OFFSET + PORTS).map_or_else(|| master_port - PORT_OFFSET, |end| end - PORTS);
    let ports = match &settings.tcp_ports {
        Some(range) => *range.start()..=range.start().saturating_add(PORTS - 1).min(*range.end()),
        None => first..=first + PORTS - 1,
    };
    let addresses: Vec<IpAddr> = match (master, 0).to_socket_addrs() {
        Ok(found) => found.map(|address| address.ip()).collect(),
        Err(cause) => refuse!(Startup, "cannot resolve MASTER_ADDR, `{master}`: {cause}"),
    };
    let run = ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"].map(variable);
    let (job, secret) = (Key::derive(&format!("{master_port} {size} {run:?}")).0, secret::find(settings)?);

    // Many hosts map their own name to a loopback address, which is not what other hosts get for it.
    let is_alias = master.parse::<IpAddr>().is_err()
        && !master.eq_ignore_ascii_case("localhost")
        && addresses.iter().all(IpAddr::is_loopback);

    if rank > 0 {
        let Some((stream, banner)) = find(&addresses, &ports, &job, settings) else {
            refuse!(
                Startup,
                "rank 0 did not answer at {master}, ports {ports:?}, in {} s; check MASTER_ADDR, MASTER_PORT and WORLD_SIZE",
                settings.patience().as_secs_f64()
            );
        };
        let seen = stream.local_addr().cannot("read a socket's address")?.ip();
        let is_chosen = is_alias || settings.tcp_interface.is_some();
        let ip = if is_chosen { net::interfaces(settings).map_or(seen, |all| all[0].ip) } else { seen };
        return report(stream, ip, banner.key(&secret), (rank, size), settings)
            .map(|edges| Tree::new(rank, size, edges));
    }
    let outward = net::candidates(settings).into_iter().flatten().filter(|_| is_alias).map(|interface| interface.ip);
    let (listeners, port) = listen(addresses.into_iter().chain(outward).collect(), ports)?;
    let banner = Banner { job, port: port.to_be_bytes(), salt: net::random()? };
    let (key, mut doors) = (banner.key(&secret), HashMap::new());
    let gate = Gate::new(key, 0, listeners, bytemuck::bytes_of(&banner));
    let introduce = |edge: Edge| {
        let said = String::from_utf8_lossy(&edge.receive()?).into_owned();
        let (challenge, door) = said.split_once(' ').unwrap_or_default();
        doors.insert(edge.rank, door.to_owned());
        edge.send(proof(key, challenge).as_bytes())?;
        let earlier = neighbours(edge.rank, size).filter_map(|other| Some(format!("{other} {}\n", doors.get(&other)?)));
        edge.send(earlier.collect::<String>().as_bytes())?;
        Ok(neighbours(0, size).any(|child| child == edge.rank).then_some(edge))
    };
    accept(gate, (1..size).collect(), Vec::new(), settings, introduce).map(|edges| Tree::new(0, size, edges))
}

/// Listens on the first port that nobody else has on any of this host's addresses among those given.
fn listen(addresses: BTreeSet<IpAddr>, ports: RangeInclusive<u16>) -> Result<(Vec<Socket>, u16)> {
    let is_in_use = |outcome: &io::Result<_>| outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::AddrInUse);
    for port in ports.clone() {
        let outcomes: Vec<_> = addresses.iter().map(|&ip| net::listen(&SocketAddr::new(ip, port).into())).collect();
        if let Some(Err(cause)) = outcomes.first().filter(|_| outcomes.iter().all(|it| it.is_err() && !is_in_use(it))) {
            refuse!(Startup, "cannot listen on {addresses:?}: {cause}; MASTER_ADDR has to be the host of rank 0");
        } else if !outcomes.iter().any(is_in_use) {
            return Ok((outcomes.into_iter().flatten().collect(), port));
        }
    }
    refuse!(Startup, "ports {ports:?} are all in use; choose another MASTER_PORT, or give a range in ZCOLL_TCP_PORTS")
}

/// Tells rank 0 where this rank listens, calls the neighbours that came earlier, and waits for the others.
fn report(
    stream: TcpStream,
    ip: IpAddr,
    key: Key,
    (rank, size): (usize, usize),
    settings: &Settings,
) -> Result<Vec<Edge>> {
    let mut awaited: BTreeSet<_> = neighbours(rank, size).collect();
    let (is_child, first) = (awaited.remove(&0), Edge::open(stream.into(), key, rank, 0, settings)?);
    let door = (!awaited.is_empty()).then(|| net::listen_on(ip, settings.tcp_ports.clone())).transpose()?;
    let challenge = hex::encode(net::random::<[u8; 16]>()?);
    let said = format!("{challenge} {}", door.as_ref().map_or(String::new(), |door| door.1.to_string()));
    if first.send(said.as_bytes()).and_then(|()| first.receive())? != proof(key, &challenge).as_bytes() {
        refuse!(Startup, "what answers as rank 0 does not hold the job's key; choose another MASTER_PORT");
    }
    let earlier = first.receive()?;
    let mut edges = Vec::from_iter(is_child.then_some(first));
    for line in String::from_utf8_lossy(&earlier).lines() {
        let parse = |(other, address): (&str, &str)| Some((other.parse().ok()?, address.parse::<SocketAddr>().ok()?));
        let Some((other, address)) = line.split_once(' ').and_then(parse) else {
            refuse!(Startup, "the ranks differ in zcoll's protocol version; run the same build everywhere");
        };
        awaited.remove(&other);
        edges.push(Edge::dial(&[address.into()], key, rank, other, settings)?);
    }
    let gate = Gate::new(key, rank, door.into_iter().map(|door| door.0).collect(), &[]);
    accept(gate, awaited, edges, settings, |edge| Ok(Some(edge)))
}

fn find(
    addresses: &[IpAddr],
    ports: &RangeInclusive<u16>,
    job: &[u8; 16],
    settings: &Settings,
) -> Option<(TcpStream, Banner)> {
    let try_port = |address: SocketAddr| {
        let (mut stream, mut heard) = (TcpStream::connect_timeout(&address, BANNER_WAIT).ok()?, Banner::zeroed());
        stream.set_read_timeout(Some(BANNER_WAIT)).ok()?;
        stream.read_exact(bytemuck::bytes_of_mut(&mut heard)).ok()?;
        (heard.job == *job && heard.port == address.port().to_be_bytes()).then_some((stream, heard))
    };
    let deadline = Instant::now() + settings.patience();
    while Instant::now() < deadline {
        let found = ports
            .clone()
            .flat_map(|port| addresses.iter().map(move |&ip| SocketAddr::new(ip, port)))
            .find_map(try_port);
        if found.is_some() {
            return found;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    None
}
