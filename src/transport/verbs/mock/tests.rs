//! Choosing ports and sharing out locked memory, on the mock, and the mock's own strictness.

use super::super::budget::{NARROW, WIDE};
use super::super::connecting::Card;
use super::super::connection::Connection;
use super::super::unconfirmed::Held;
use super::super::{Budget, Demand, VerbsLink};
use super::*;
use crate::memory::{Access, Registrar};
use crate::transport::control::{Event, Notice, Subject};
use crate::transport::{Arrival, Attempt, Failover, Header, Link};

fn first_choice(fabric: &Fabric, id: usize) -> Choice {
    Choice::all(&[fabric.device(id)], &Settings::default()).unwrap().remove(0)
}

/// The device, port, GID index and P_Key index that a rank on NUMA node 1 tries first, of three devices.
fn choose(config: Config, vars: &[(&str, &str)]) -> crate::Result<(String, u8, u8, u16)> {
    let fabric = Fabric::new(config);
    let all = Choice::all(&[0, 1, 2].map(|id| fabric.device(id)), &Settings::from_vars(vars.to_vec())?)?;
    let choice = &all[Choice::nearest_to(Some(1), &all)];
    Ok((choice.hca.device().name.clone(), choice.port.number, choice.gid.index, choice.pkey_index))
}

#[test]
fn a_rank_takes_the_nearest_device_an_active_port_and_a_routable_gid() {
    let config = Config { pkeys: Config::INFINIBAND.pkeys, ..Config::ROCE };
    assert_eq!(choose(config, &[]), Ok(("mock1".into(), 2, 5, 0)));
    let named = [("ZCOLL_DEVICE", "mock2"), ("ZCOLL_GID_INDEX", "1"), ("ZCOLL_PKEY", "0x5")];
    assert_eq!(choose(config, &named), Ok(("mock2".into(), 2, 1, 2)));
    for (setting, cure) in [
        (("ZCOLL_PORT", "1"), "mock0 port 2 (active)"),
        (("ZCOLL_GID_INDEX", "9"), "3 (10.0.0.1)"),
        (("ZCOLL_PKEY", "7"), "0x8005"),
    ] {
        assert!(choose(config, &[setting]).unwrap_err().to_string().contains(cure));
    }
}

#[test]
fn a_fast_port_comes_before_a_near_one_and_a_full_member_before_a_limited_one() {
    const SLOW: Profile = Profile { speed: 1, ..CONNECTX_INFINIBAND };
    let profile = |id| if id == 2 { &CONNECTX_INFINIBAND } else { &SLOW };
    let config = Config { profile, pkeys: |_| &[0x7fff, 0x0005, 0x8005], ..Config::INFINIBAND };
    assert_eq!(choose(config, &[]), Ok(("mock2".into(), 2, 0, 2)));
    assert_eq!(choose(config, &[("ZCOLL_PKEY", "5")]), Ok(("mock2".into(), 2, 0, 2)));
}

#[test]
fn a_queue_pair_pins_what_it_would_on_mlx5_and_asks_for_less_inline_data_where_it_must() {
    const MEAGRE: Profile = Profile { max_inline: 100, ..CONNECTX_ROCE };
    let fabric = Fabric::new(Config { profile: |id| [&CONNECTX_ROCE, &MEAGRE][id], ..Config::ROCE });
    let made = [(0, WIDE), (0, NARROW), (1, WIDE)].map(|(id, shape)| {
        let choice = first_choice(&fabric, id);
        let queues = choice.hca.clone().create_queues(8, 8).unwrap();
        let before = fabric.0.lock().pinned(id);
        let connection = Connection::new(&queues, &choice, shape).unwrap();
        (fabric.0.lock().pinned(id) - before, connection.inline)
    });
    assert_eq!(made, [(128 << 10, 256), (4 << 10, 124), (128 << 10, 100)]);
}

/// Two links, each of whose `peers` is connected to the other's peer of that number, after `meanwhile`.
fn linked<T>(fabric: &Fabric, peers: usize, meanwhile: impl Fn(&VerbsLink) -> T) -> crate::Result<[VerbsLink; 2]> {
    let fragment = Budget::new(fabric.device(0).locked_limit(), 1).fragment(peers, 1);
    let demand = Demand { size: peers, peers, links: 1, users: 1, fragment };
    let open = |id| VerbsLink::open(first_choice(fabric, id), demand, &Settings::default(), Arc::default());
    let mut links = [open(0)?, open(1)?];
    let _kept = links.each_ref().map(meanwhile);
    for peer in 0..peers {
        let addresses = [links[1].connection(peer)?.unwrap().address, links[0].connection(peer)?.unwrap().address];
        for (link, address) in links.iter_mut().zip(addresses) {
            let card = Card { attempt: Attempt::FIRST, address, unused: 0 };
            for notice in [Notice::new(Subject::QueuePair, 0, card), Notice::new(Subject::Ready, 0, ())] {
                link.hear(Event::Notice { from: peer, notice, descriptor: None })?;
            }
        }
    }
    Ok(links)
}

#[test]
fn a_rank_talks_to_a_thousand_peers_in_8_mib_even_if_buffers_have_taken_all_that_they_could() {
    const PEERS: usize = 1000;
    let (fabric, page) = (Fabric::new(Config { locked_memory: 8 << 20, ..Config::INFINIBAND }), [0u8; 64]);
    let addresses = page.as_ptr().addr()..page.as_ptr().addr() + 1;
    let hog = |link: &VerbsLink| {
        Vec::from_iter(std::iter::from_fn(|| link.cache.clone().register(addresses.clone(), Access::Read).ok()))
    };
    let [mut near, mut far] = linked(&fabric, PEERS, hog).unwrap();
    let (len, mut sent, mut received) = (|peer: usize| [8, 700, 4096][peer % 3], 0, vec![0; PEERS]);
    while !received.iter().copied().eq((0..PEERS).map(len)) {
        let header = Header([2; 6]);
        while sent < PEERS && near.try_send(sent, &header, len(sent), &mut |room| room.fill(sent as u8)).unwrap() {
            sent += 1;
        }
        near.poll(&mut |_| panic!("nothing comes back")).unwrap();
        let mut take = |arrival: Arrival| match arrival {
            Arrival::Packet { peer, payload, .. } | Arrival::More { peer, payload } => {
                assert!(payload.iter().all(|&byte| byte == peer as u8));
                received[peer] += payload.len();
            }
            _ => panic!("only packets come"),
        };
        far.poll(&mut take).unwrap();
    }
    assert_eq!(fabric.violations(), [""; 0]);
}

#[test]
fn the_completion_queue_has_room_for_every_send_when_all_queue_pairs_fail_at_once() {
    const PEERS: usize = 80;
    let fabric = Fabric::new(Config { locked_memory: 8 << 20, ..Config::INFINIBAND });
    let [mut near, _far] = linked(&fabric, PEERS, |_| ()).unwrap();
    (0..PEERS).for_each(|peer| while near.try_send(peer, &Header([2; 6]), 8, &mut |_| ()).unwrap() {});
    fabric.unplug(1);
    (0..1000).for_each(|_| drop(near.poll(&mut |_| ())));
    assert!(fabric.posted().len() > 1500 && fabric.violations().is_empty(), "{:?}", fabric.violations());
}

#[test]
fn a_receive_that_completes_late_is_counted_and_reported_when_its_path_is_closed() {
    let fabric = Fabric::new(Config { completing: 1000, ..Config::INFINIBAND });
    let ([mut near, mut far], mut packets) = (linked(&fabric, 1, |_| ()).unwrap(), 0);
    assert!(near.try_send(0, &Header([2; 6]), 5000, &mut |_| ()).unwrap());
    while near.headway(0).is_some() {
        near.poll(&mut |_| ()).unwrap();
    }
    let count = far.close(0, &mut |arrival| packets += u8::from(matches!(arrival, Arrival::Packet { .. }))).count;
    assert_eq!((count, packets), (1, 1));
}

#[test]
fn a_device_that_is_out_of_queue_pairs_says_how_many_it_has() {
    let error = linked(&Fabric::new(Config { max_qp: 0, ..Config::ROCE }), 6, |_| ()).err().unwrap().to_string();
    assert!(error.contains("queue pair (all its users share 0)"), "{error}");
}

#[test]
fn many_senders_to_a_rank_that_is_away_find_room_or_retry_once_a_millisecond() {
    // A tick is 10 µs, so each waits for 10 ms or more. Under the limit, 2,048 messages find a receive.
    for (locked_memory, peers, retries) in [(usize::MAX, 63, 0..=0), (8 << 20, 63, 0..=0), (8 << 20, 70, 1..=15 * 70)] {
        let fabric = Fabric::new(Config { locked_memory, ..Config::INFINIBAND });
        let [mut near, _far] = linked(&fabric, peers, |_| ()).unwrap();
        for peer in (0..32).flat_map(|_| 0..peers) {
            let mut send =
                || near.try_send(peer, &Header([2; 6]), 8, &mut |_| ()).unwrap() || near.poll(&mut |_| ()).is_err();
            assert!((0..100).any(|_| send()));
        }
        (0..1000).for_each(|_| drop(near.poll(&mut |_| ())));
        assert!(retries.contains(&fabric.receiver_not_ready()), "{}", fabric.receiver_not_ready());
    }
}

#[test]
fn the_mock_rejects_what_hardware_would() {
    let mut memory = [0u8; 64];
    let start = memory.as_mut_ptr().expose_provenance();
    let faults = [(0, 8, 99, "key"), (60, 8, 0, "outside"), (0, 0, 0, "empty"), (0, 8, 0, "remote")];
    for (offset, length, wrong_key, violation) in faults {
        let (fabric, settings) = (Fabric::new(Config::INFINIBAND), Settings::default());
        let [(a, queues, mut near), (b, _, mut far)] = [0, 1].map(|id| {
            let choice = first_choice(&fabric, id);
            let queues = choice.hca.clone().create_queues(8, 8).unwrap();
            let connection = Connection::new(&queues, &choice, WIDE).unwrap();
            (choice, queues, connection)
        });
        near.connect(&far.address, &a, &settings).and(far.connect(&near.address, &b, &settings)).unwrap();
        let keys = a.hca.clone().register(start..start + 64, 0).unwrap();
        let mut entry = ibv_sge { addr: (start + offset) as u64, length, lkey: keys.local_key() + wrong_key };
        let request = ibv_send_wr { sg_list: &mut entry, num_sge: 1, opcode: IBV_WR_RDMA_WRITE, ..Default::default() };
        // SAFETY: the memory outlives the fabric's use of it.
        let _ = unsafe { near.post(&mut [request], 0, Some(Held::Nothing)) };
        (0..10).for_each(|_| drop(queues.poll(&mut [ibv_wc::default()])));
        assert!(fabric.violations()[0].contains(violation), "{:?}", fabric.violations());
        // The pair is past the state in which it could be connected.
        assert!(near.connect(&far.address, &a, &settings).is_err());
    }
}

#[test]
fn a_device_warns_of_what_it_lacks_and_of_a_slow_or_limited_port() {
    const SLOW: Profile = Profile { speed: 1, ..CONNECTX_INFINIBAND };
    let profile = |id| [&CONNECTX_INFINIBAND, &SLOW, &CONNECTX_INFINIBAND, &profile::EFA][id];
    let fabric =
        Fabric::new(Config { profile, pkeys: |id| if id == 2 { &[0x7fff] } else { &[0xffff] }, ..Config::ROCE });
    let [fine, slow, limited, odd] = [0, 1, 2, 3].map(|id| fabric.device(id).device().warnings().concat());
    assert!(fine.is_empty() && slow.contains("mock1 port 2 runs at only 10 Gb/s"), "{fine} {slow}");
    assert!(limited.contains("limited member") && odd.contains("lacks RC"), "{limited} {odd}");
}
