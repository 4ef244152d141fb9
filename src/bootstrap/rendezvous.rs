//! Meeting at rank 0, for launchers that give only `RANK`, `WORLD_SIZE` and `MASTER_ADDR`.
//!
//! torchrun holds `MASTER_PORT` itself, so rank 0 takes the first free port of a short range
//! beyond it. The others try each port and say nothing until they hear this job's banner.

use std::io::Read;
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::gate::{Gate, Key};
use super::tree::{Edge, Tree, accept, patience};
use super::{net, number, place, variable};
use crate::error::{Result, refuse};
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

    if rank > 0 {
        let Some(stream) = find(&addresses, &ports, &banner, settings) else {
            refuse!(
                Startup,
                "rank 0 did not answer at {master}, ports {ports:?}, in {} s; check MASTER_ADDR, MASTER_PORT and WORLD_SIZE",
                patience(settings).as_secs_f64()
            );
        };
        return Ok(Tree {
            rank,
            size,
            parent: Some(Edge::open(stream.into(), key, rank, 0, settings)?),
            children: Vec::new(),
        });
    }
    let mut outcomes: Vec<_> = addresses.iter().map(|&ip| net::listen_on(ip, Some(ports.clone()))).collect();
    // Many hosts map their own name to a loopback address, which is not what other hosts get for it.
    let named = master.parse::<IpAddr>().is_err() && !master.eq_ignore_ascii_case("localhost");
    if named && addresses.iter().all(IpAddr::is_loopback) {
        outcomes.push(net::own_address(settings).and_then(|ip| net::listen_on(ip, Some(ports.clone()))));
    }
    if let Some(Err(cause)) = outcomes.first().filter(|_| outcomes.iter().all(Result::is_err)) {
        refuse!(Startup, "{cause}; MASTER_ADDR has to be the host of rank 0");
    }
    let gate = Gate::new(key, 0, outcomes.into_iter().flatten().map(|listener| listener.0).collect(), &banner);
    Ok(Tree { rank, size, parent: None, children: accept(gate, 1..size, settings)? })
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
    let deadline = Instant::now() + patience(settings);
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
