//! Finding at start-up which interfaces join all the hosts, and how fast each is.
//!
//! The control channel's address is always a rail. Each further interface of rank 0 is matched on the other hosts by its
//! network, or else by its name. Every host then sends to the next for a moment, on all of them at once. What an
//! interface says of itself would not do: a container's bridge leads nowhere, and virtual ones all claim one speed.

use std::collections::HashMap;
use std::io::Read;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use socket2::{Socket, Type};

use super::{Rail, TcpLink};
use crate::bootstrap::gate::{Gate, Purpose};
use crate::bootstrap::{Launch, net};
use crate::error::{Result, warn};
use crate::settings::Settings;
use crate::transport::MOST_PATHS;
use crate::transport::control::{Control, OtherRail};

/// How long a host has to get through to the next, and for how long its rate is then measured.
const PATIENCE: Duration = Duration::from_millis(800);
const MEASURED: Duration = Duration::from_millis(60);
/// The sender's buffer. It bounds what is still queued on a slow link when the trial is over.
const IN_FLIGHT: usize = 64 << 10;
/// Rails within this factor of each other count as equal, since so short a trial cannot tell them apart.
const ALIKE: f64 = 1.3;

/// A listener, as the other ranks hear of it. Its port is 0 if there is none.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Door {
    ip: [u8; 16],
    port: u16,
    /// Hashes of its interface's network and name.
    network: u16,
    name: u16,
}

impl Door {
    fn open(interface: &net::Interface, settings: &Settings) -> Option<(Self, Socket)> {
        let (listener, address) = net::listen_on(interface.ip, settings.tcp_ports.clone()).ok()?;
        Some((Self::of(interface, address.port()), listener))
    }

    fn of(interface: &net::Interface, port: u16) -> Self {
        let hash = |text: &str| siphasher::sip::SipHasher13::new().hash(text.as_bytes()) as u16;
        let (network, name) = (hash(&interface.network.to_string()), hash(&interface.name));
        Self { ip: net::as_v6(interface.ip).octets(), port, network, name }
    }

    fn address(&self) -> SocketAddr {
        SocketAddr::new(IpAddr::from(Ipv6Addr::from(self.ip)).to_canonical(), self.port)
    }
}

/// For each rail, the place of every rank's door among its own. `hosts` has the first rank of each rank's host.
fn match_up(doors: &[&[Door]], hosts: &[u32]) -> Vec<Vec<usize>> {
    let mut owners = HashMap::<_, Option<u32>>::new();
    for (door, &host) in doors.iter().zip(hosts).flat_map(|(own, host)| own.iter().map(move |door| (door, host))) {
        owners.entry(door.ip).and_modify(|owner| *owner = owner.filter(|&it| it == host)).or_insert(Some(host));
    }
    let mut rails = vec![vec![0; doors.len()]];
    for wanted in &doors[0][1..] {
        let find = |(rank, own): (usize, &&[Door])| {
            // An address that two hosts have is each one's own bridge.
            let is_free = |&place: &usize| {
                own[place].port != 0 && owners[&own[place].ip].is_some() && rails.iter().all(|rail| rail[rank] != place)
            };
            let free = || (1..own.len()).filter(is_free);
            free()
                .find(|&place| own[place].network == wanted.network)
                .or(free().find(|&place| own[place].name == wanted.name))
        };
        let found = (wanted.port != 0).then(|| doors.iter().enumerate().map(find).collect::<Option<Vec<_>>>());
        rails.extend(found.flatten());
    }
    rails
}

/// The first rank of a host that is not on the network of one of `rank`'s doors, if most hosts are and `rank` is the first.
fn lacking(doors: &[&[Door]], hosts: &[u32], rank: usize, place: usize) -> Option<usize> {
    let (own, firsts) = (doors[rank][place], (0..hosts.len()).filter(|&rank| hosts[rank] as usize == rank));
    let is_on_it = |&other: &usize| {
        other == rank || doors[other].iter().any(|door| door.network == own.network && door.ip != own.ip)
    };
    let (with, without): (Vec<_>, Vec<_>) = firsts.partition(is_on_it);
    without.first().copied().filter(|_| with.len() > without.len() && with[0] == rank)
}

fn say_left_out(name: &str, why: std::fmt::Arguments) {
    warn(format_args!(
        "the rail of {name} is left out, since {why}; check it, or name the others in ZCOLL_TCP_INTERFACE"
    ));
}

/// Sends until the other end has seen enough.
fn flood(control: &Control, to: usize, address: SocketAddr) -> std::io::Result<()> {
    let (socket, start) = (Socket::new(socket2::Domain::for_address(address), Type::STREAM, None)?, Instant::now());
    socket.set_send_buffer_size(IN_FLIGHT).and(socket.set_write_timeout(Some(MEASURED)))?;
    socket.set_linger(Some(Duration::ZERO))?;
    socket.connect_timeout(&address.into(), PATIENCE)?;
    socket.send_with_flags(&control.key.handshake(control.rank, to, Purpose::Startup), libc::MSG_NOSIGNAL)?;
    let zeros = vec![0; IN_FLIGHT];
    while start.elapsed() < PATIENCE {
        socket
            .send_with_flags(&zeros, libc::MSG_NOSIGNAL)
            .or_else(|it| net::is_transient(&it).then_some(0).ok_or(it))?;
    }
    Ok(())
}

/// The bytes a second that come from the one caller.
fn measure(control: &Control, listener: &Socket) -> Option<f32> {
    let (mut gate, start) =
        (Gate::new(control.key, control.rank, vec![listener.try_clone().ok()?], &[]), Instant::now());
    let caller = loop {
        match gate.admit().pop() {
            None if start.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(1)),
            found => break found?.socket,
        }
    };
    caller.set_nonblocking(false).and(caller.set_read_timeout(Some(MEASURED))).ok()?;
    let mut room = vec![0; 4 * IN_FLIGHT];
    // What has piled up so far came in a burst, and does not count.
    let (_, start, mut bytes) = ((&caller).read(&mut room).ok()?, Instant::now(), 0);
    while start.elapsed() < MEASURED {
        bytes += (&caller).read(&mut room).unwrap_or(0);
    }
    Some(bytes as f32 / start.elapsed().as_secs_f32())
}

/// Collective. The rate of each rail, which is 0 unless it joins all hosts.
fn try_out(job: &mut Launch, control: &Control, hosts: &[u32], rails: &[Candidate]) -> Result<Vec<f64>> {
    let firsts: Vec<_> = (0..hosts.len()).filter(|&rank| hosts[rank] as usize == rank).collect();
    let mut own = vec![0.0; rails.len()];
    if let Ok(place) = firsts.binary_search(&job.rank) {
        let next = firsts[(place + 1) % firsts.len()];
        std::thread::scope(|scope| {
            // A rail for which there is no thread is left out.
            for (Candidate { listener, addresses, .. }, rate) in rails.iter().zip(&mut own) {
                let thread = std::thread::Builder::new;
                let _ = thread().spawn_scoped(scope, move || flood(control, next, addresses[next]));
                let _ = thread().spawn_scoped(scope, move || *rate = measure(control, listener).unwrap_or(0.0));
            }
        });
    }
    let all: Vec<f32> = bytemuck::pod_collect_to_vec(&job.gather(bytemuck::cast_slice(&own))?);
    let median = |rail| {
        let mut rates: Vec<_> = firsts.iter().map(|&rank| all[rank * own.len() + rail]).collect();
        rates.sort_by(f32::total_cmp);
        if rates[0] > 0.0 { f64::from(rates[rates.len() / 2]) } else { 0.0 }
    };
    for (rail, Candidate { name, .. }) in rails.iter().enumerate().skip(1).filter(|_| job.rank == 0) {
        if let Some(place) = firsts.iter().position(|&rank| all[rank * own.len() + rail] == 0.0) {
            let [from, to] =
                [place + firsts.len() - 1, place].map(|place| control.host_of(firsts[place % firsts.len()]));
            say_left_out(name, format_args!("it does not join {from} to {to}"));
        }
    }
    Ok((0..own.len()).map(median).collect())
}

/// An interface that every host seems to have.
struct Candidate {
    name: String,
    listener: Socket,
    addresses: Arc<[SocketAddr]>,
}

/// Collective. The control channel's interface with a second listener, and then the others. There are none if that is all.
fn find(job: &mut Launch, control: &Control, hosts: &[u32], settings: &Settings) -> Result<Vec<Candidate>> {
    if hosts.iter().all(|&host| host == 0) {
        return Ok(Vec::new());
    }
    let mut interfaces = net::interfaces(settings).unwrap_or_default();
    interfaces.sort_by_key(|interface| control.address_of(job.rank).is_none_or(|own| own.ip() != interface.ip));
    interfaces.truncate(MOST_PATHS);
    let counts = job.gather(&[interfaces.len() as u8])?;
    if counts.iter().all(|&count| count < 2) {
        return Ok(Vec::new());
    }
    let mut opened: Vec<_> = interfaces.iter().map(|interface| Door::open(interface, settings)).collect();
    opened.resize_with(counts.iter().copied().max().unwrap_or(0).into(), || None);
    let own: Vec<_> = opened.iter().map(|each| each.as_ref().map_or(Door::default(), |each| each.0)).collect();
    let all: Vec<Door> = bytemuck::pod_collect_to_vec(&job.gather(bytemuck::cast_slice(&own))?);
    let doors: Vec<_> = all.chunks(own.len()).collect();
    let rails = match_up(&doors, hosts);
    for (place, interface) in interfaces.iter().enumerate().filter(|it| rails.iter().all(|rail| rail[job.rank] != it.0))
    {
        if let Some(rank) = lacking(&doors, hosts, job.rank, place) {
            say_left_out(&interface.name, format_args!("{} is not on its network", control.host_of(rank)));
        }
    }
    if rails.len() == 1 || doors.iter().any(|theirs| theirs[0].port == 0) {
        return Ok(Vec::new());
    }
    let candidate = |places: Vec<usize>| {
        let addresses = doors.iter().zip(&places).map(|(theirs, &place)| theirs[place].address()).collect();
        let own = places[job.rank];
        Some(Candidate { name: interfaces[own].name.clone(), listener: opened[own].take()?.1, addresses })
    };
    Ok(rails.into_iter().filter_map(candidate).collect())
}

fn lend(control: &Control, candidates: impl Iterator<Item = Candidate>, is_proven: bool) {
    let part = |Candidate { listener, addresses, .. }| (OtherRail { addresses, is_proven }, listener);
    let (rails, listeners) = candidates.map(part).unzip();
    control.add_rails(rails, listeners);
}

/// Collective. Gives the control channel the further interfaces, in a job whose data goes another way.
pub(crate) fn open_for_control(job: &mut Launch, control: &Control, hosts: &[u32], settings: &Settings) -> Result<()> {
    find(job, control, hosts, settings).map(|candidates| lend(control, candidates.into_iter().skip(1), false))
}

/// Collective. A link for each rail, the fastest first. `hosts` has the first rank of each rank's host.
pub(crate) fn open_rails(
    job: &mut Launch,
    control: &Arc<Control>,
    hosts: &[u32],
    settings: &Settings,
) -> Result<Vec<TcpLink>> {
    let candidates = find(job, control, hosts, settings)?;
    if candidates.is_empty() {
        let name = net::name_of(control.address_of(job.rank).expect("a job of several nodes listens").ip());
        return Ok(vec![TcpLink::new(control.clone(), Rail { path: 0, name, addresses: None, rate: 0.0 })?]);
    }
    let mut rates = try_out(job, control, hosts, &candidates)?;
    let best = rates.iter().copied().fold(1.0, f64::max);
    rates.iter_mut().filter(|rate| **rate * ALIKE > best).for_each(|rate| *rate = best);
    // The control channel shows that the first works, however slowly.
    rates[0] = rates[0].max(best / 1000.0);

    let mut usable: Vec<_> = candidates.into_iter().enumerate().filter(|&(rail, _)| rates[rail] > 0.0).collect();
    usable.sort_by(|a, b| rates[b.0].total_cmp(&rates[a.0]));
    let open = |(path, (rail, Candidate { name, addresses, .. })): (usize, &(usize, Candidate))| {
        tracing::debug!("TCP rail {path} is at {}, with {:.0} Mb/s", addresses[job.rank].ip(), rates[*rail] * 8e-6);
        let addresses = (*rail > 0).then(|| addresses.clone());
        TcpLink::new(control.clone(), Rail { path: path as u8, name: name.clone(), addresses, rate: rates[*rail] })
    };
    let links = usable.iter().enumerate().map(open).collect();
    lend(control, usable.into_iter().filter(|each| each.0 > 0).map(|each| each.1), true);
    links
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interfaces_are_matched_by_network_then_by_name_and_bridges_are_left_out() {
        let host = |interfaces: &[(&str, [u8; 4])]| {
            let door = |&(name, ip @ [a, b, c, _]): &(&str, [u8; 4])| {
                Door::of(
                    &net::Interface {
                        name: name.into(),
                        ip: ip.into(),
                        network: [a, b, c, 0].into(),
                        has_carrier: true,
                    },
                    1,
                )
            };
            interfaces.iter().map(door).collect::<Vec<_>>()
        };
        let (bridge, management) = (("docker0", [172, 17, 0, 1]), |last| ("eno1", [10, 0, 0, last]));
        let a =
            host(&[management(1), bridge, ("ib0", [10, 1, 0, 1]), ("ens2", [10, 2, 1, 1]), ("tun0", [10, 9, 0, 1])]);
        let b = host(&[management(2), ("ens2", [10, 2, 2, 1]), bridge, ("ibp1s0", [10, 1, 0, 2])]);
        assert_eq!(match_up(&[&a, &b, &a], &[0, 1, 0]), [[0, 0, 0], [2, 3, 2], [3, 1, 3]]);
        let c = host(&[management(3), bridge]);
        assert_eq!([1, 2, 4].map(|place| lacking(&[&a, &b, &c], &[0, 1, 2], 0, place)), [None, Some(2), None]);
    }
}
