//! Meeting at rank 0, for launchers that give only `RANK`, `WORLD_SIZE` and `MASTER_ADDR`.
//!
//! torchrun holds `MASTER_PORT` itself, so rank 0 takes the first free port of a short range
//! beyond it. The others try each port and say nothing until they hear this job's banner.
//! Rank 0 only introduces each to its neighbours in the tree, and hangs up on all but its own.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::gate::{Gate, Key};
use super::tree::{Edge, Tree, accept, neighbours};
use super::{net, number, place, variable};
use crate::error::{Context, Result, refuse};
use crate::settings::Settings;

/// Jobs side by side often have consecutive master ports, so ours lie well past them.
const PORT_OFFSET: u16 = 1000;
const PORTS: u16 = 8;
const TORCH_PORT: u16 = 29500;
const BANNER_WAIT: Duration = Duration::from_secs(2);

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
    let identity = format!("{master_port} {size} {run:?}");
    let banner = Key::derive(&identity).0;
    let key = Key::derive(&format!("{identity} {:?}", settings.job_key));

    // Many hosts map their own name to a loopback address, which is not what other hosts get for it.
    let is_alias = master.parse::<IpAddr>().is_err()
        && !master.eq_ignore_ascii_case("localhost")
        && addresses.iter().all(IpAddr::is_loopback);

    if rank > 0 {
        let Some(stream) = find(&addresses, &ports, &banner, settings) else {
            refuse!(
                Startup,
                "rank 0 did not answer at {master}, ports {ports:?}, in {} s; check MASTER_ADDR, MASTER_PORT and WORLD_SIZE",
                settings.patience().as_secs_f64()
            );
        };
        let seen = stream.local_addr().cannot("read a socket's address")?.ip();
        let is_chosen = is_alias || settings.tcp_interface.is_some();
        let ip = if is_chosen { net::own_address(settings).unwrap_or(seen) } else { seen };
        return report(stream, ip, key, (rank, size), settings).map(|edges| Tree::new(rank, size, edges));
    }
    let mut outcomes: Vec<_> = addresses.iter().map(|&ip| net::listen_on(ip, Some(ports.clone()))).collect();
    if is_alias {
        outcomes.push(net::own_address(settings).and_then(|ip| net::listen_on(ip, Some(ports.clone()))));
    }
    if let Some(Err(cause)) = outcomes.first().filter(|_| outcomes.iter().all(Result::is_err)) {
        refuse!(Startup, "{cause}; MASTER_ADDR has to be the host of rank 0");
    }
    let gate = Gate::new(key, 0, outcomes.into_iter().flatten().map(|listener| listener.0).collect(), &banner);
    let mut doors = HashMap::new();
    let introduce = |edge: Edge| {
        doors.insert(edge.rank, String::from_utf8_lossy(&edge.receive()?).into_owned());
        let earlier = neighbours(edge.rank, size).filter_map(|other| Some(format!("{other} {}\n", doors.get(&other)?)));
        edge.send(earlier.collect::<String>().as_bytes())?;
        Ok(neighbours(0, size).any(|child| child == edge.rank).then_some(edge))
    };
    accept(gate, (1..size).collect(), Vec::new(), settings, introduce).map(|edges| Tree::new(0, size, edges))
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
    first.send(door.as_ref().map_or(String::new(), |door| door.1.to_string()).as_bytes())?;
    let earlier = first.receive()?;
    let mut edges = Vec::from_iter(is_child.then_some(first));
    for line in String::from_utf8_lossy(&earlier).lines() {
        let parse = |(other, address): (&str, &str)| Some((other.parse().ok()?, address.parse::<SocketAddr>().ok()?));
        let Some((other, address)) = line.split_once(' ').and_then(parse) else {
            refuse!(Startup, "the ranks differ in zcoll's protocol version; run the same build everywhere");
        };
        awaited.remove(&other);
        edges.push(Edge::dial(&address.into(), key, rank, other, settings)?);
    }
    let gate = Gate::new(key, rank, door.into_iter().map(|door| door.0).collect(), &[]);
    accept(gate, awaited, edges, settings, |edge| Ok(Some(edge)))
}

fn find(
    addresses: &[IpAddr],
    ports: &RangeInclusive<u16>,
    banner: &[u8; 16],
    settings: &Settings,
) -> Option<TcpStream> {
    let try_port = |address: SocketAddr| {
        let (mut stream, mut heard) = (TcpStream::connect_timeout(&address, BANNER_WAIT).ok()?, [0; 16]);
        stream.set_read_timeout(Some(BANNER_WAIT)).and_then(|()| stream.read_exact(&mut heard)).ok()?;
        (heard == *banner).then_some(stream)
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
