//! Coming up on clusters as they are: odd devices, fabrics that are not joined, partitions and limits.

use std::collections::BTreeSet;

use super::*;
use crate::transport::verbs::mock::profile::*;

/// A job whose ranks are nodes, with the transport left to it.
fn auto(config: Config) -> Setup {
    Setup::verbs(config).with("ZCOLL_TRANSPORT", "auto").with("ZCOLL_RANKS_PER_NODE", 1)
}

/// Each rank's device, or `tcp`, once every rank has reached every other.
fn links(setup: &Setup, size: usize) -> Vec<String> {
    setup.run(size, |mut comm| {
        let mut output = vec![99; size * 9000];
        comm.alltoall(&vec![comm.rank(); output.len()], &mut output).unwrap();
        assert!(output.iter().enumerate().all(|(i, &from)| from == i / 9000));
        match comm.fabric() {
            crate::Fabric::Verbs { device, .. } => device.clone(),
            other => other.name().into(),
        }
    })
}

#[test]
fn where_verbs_do_not_work_auto_takes_tcp_and_verbs_is_an_error_that_says_why() {
    let mixed = |id| if id == 2 { &CONNECTX_ROCE } else { &CONNECTX_INFINIBAND };
    let leaves_limited = |id| if id == 0 { &[0xffff][..] } else { &[0x7fff] };
    for (config, words) in [
        (Config { profile: |_| &EFA, ..Config::ROCE }, "mock0 port 2 (lacks RC queue pairs)"),
        (Config { profile: |_| &E810_ROCE, ..Config::ROCE }, "lacks a shared receive queue"),
        (Config { profile: |id| if id == 1 { &E810_IWARP } else { &CONNECTX_ROCE }, ..Config::ROCE }, "on rank 1, "),
        (Config { profile: mixed, ..Config::ROCE }, "one is on InfiniBand and one on RoCE"),
        (Config { fabric: |id| id / 2, ..Config::INFINIBAND }, "a trial transfer between ranks 0 and 2 failed"),
        (Config { pkeys: |_| &[0x7fff], ..Config::INFINIBAND }, "a trial transfer between ranks"),
        (Config { pkeys: leaves_limited, ..Config::INFINIBAND }, "both limited members"),
        (Config { locked_memory: 64 << 10, ..Config::ROCE }, "the locked-memory limit is 65536 bytes"),
        (Config { max_qp: 0, ..Config::ROCE }, "on rank 0, a trial transfer"),
    ] {
        assert_eq!(links(&auto(config), 3), ["tcp"; 3], "{words}");
        let errors = Setup::verbs(config).try_run(3, |_| Vec::new(), Result::unwrap_err);
        let is_right = |error: &Error| matches!(error, Error::Device(why) if why.contains(words));
        assert!(errors.iter().all(|error| is_right(error) && *error == errors[0]), "{errors:?}");
    }
}

#[test]
fn ranks_with_two_devices_land_on_one_fabric_however_they_are_cabled() {
    let two = |fabric| Setup { spare_devices: 1, ..auto(Config { fabric, ..Config::INFINIBAND }) };
    // Rails that are not joined; the cables of rank 2 crossed; and rank 4 cut off from the first rail.
    assert_eq!(links(&two(|id| id % 10), 5), ["mock0", "mock10", "mock20", "mock30", "mock40"]);
    let crossed = links(&two(|id| (id % 10) ^ usize::from(id / 10 == 2)), 3);
    assert!(crossed == ["mock0", "mock10", "mock21"] || crossed == ["mock1", "mock11", "mock20"], "{crossed:?}");
    let cut = two(|id| if id == 40 { 9 } else { id % 10 });
    assert_eq!(links(&cut, 5), ["mock1", "mock11", "mock21", "mock31", "mock41"]);
    assert!(cut.exchanged.load(Relaxed) < 100);
}

#[test]
fn a_server_with_eight_ports_for_computing_and_four_others_keeps_to_the_eight() {
    const MANAGEMENT: Profile = Profile { speed: 4, ..CONNECTX_ROCE };
    // As on a DGX H100, ports 1 and 7 are for storage, and 2 and 8 for management.
    fn kind(id: usize) -> usize {
        [0, 1, 2, 0, 0, 0, 0, 1, 2, 0, 0, 0][id % 100]
    }
    let infiniband =
        Config { profile: |id| if kind(id) == 2 { &MANAGEMENT } else { &CONNECTX_INFINIBAND }, ..Config::ROCE };
    for config in [
        Config { fabric: kind, ..infiniband },
        Config { fabric: |id| if kind(id) == 0 { 10 + id % 100 } else { kind(id) }, ..infiniband },
        Config {
            fabric: kind,
            profile: |id| [&CONNECTX_ROCE, &CONNECTX_INFINIBAND, &MANAGEMENT][kind(id)],
            ..infiniband
        },
    ] {
        let setup = Setup { spare_devices: 11, ..auto(config) }.with("ZCOLL_OFFLOAD", "off");
        setup.run(2, |mut comm| {
            let used = || BTreeSet::from_iter(setup.fabric().posted().iter().map(|posted| posted.device % 100));
            let mut data = vec![0u8; 4 << 20];
            (0..50).find(|_| comm.bcast(&mut data, 0).and(comm.allreduce_value(used().len(), Op::Min)).unwrap() >= 8);
            assert!(used().into_iter().eq([0, 3, 4, 5, 6, 9, 10, 11]), "{:?}", used());
        });
    }
}

#[test]
fn ranks_find_the_partition_in_which_they_can_talk() {
    let pkeys = |id| [&[0xffff, 0x8003, 0x8005][..], &[0x7fff, 0x8005], &[0x7fff, 0x8004, 0x8005]][id];
    assert_eq!(links(&auto(Config { pkeys, ..Config::INFINIBAND }), 3), ["mock0", "mock1", "mock2"]);
}

#[test]
fn a_job_whose_wide_queues_would_not_fit_runs_on_narrow_ones() {
    let setup = Setup::verbs(Config { locked_memory: 4 << 20, ..Config::INFINIBAND });
    assert!(links(&setup, 12).iter().all(|link| link.starts_with("mock")));
}

#[test]
fn start_up_exchanges_under_100_bytes_for_each_rank() {
    let no_device = Setup::shm().with("ZCOLL_RANKS_PER_NODE", 2);
    for setup in Setup::all().into_iter().chain([no_device]) {
        setup.run(4, drop);
        assert!((1..100).contains(&setup.exchanged.load(Relaxed)), "{:?}", setup.exchanged);
    }
}

#[test]
fn messages_have_relaxed_ordering_where_it_is_known_and_windows_never() {
    const WINDOW: usize = 7 << 16;
    for knows_relaxed_ordering in [true, false] {
        let setup = Setup::verbs(Config { knows_relaxed_ordering, ..Config::ROCE });
        setup.run(2, |mut comm| {
            let mut buffer = Buffer::<u8>::zeroed(WINDOW).unwrap();
            comm.bcast(&mut buffer, 0).unwrap();
            let _window = comm.window(buffer).unwrap();
            let regions = setup.fabric().regions();
            comm.barrier().unwrap();
            let strict: Vec<_> = regions.iter().filter(|region| !region.1).map(|region| region.0).collect();
            assert!(if knows_relaxed_ordering { strict == [WINDOW; 2] } else { strict.len() == regions.len() });
        });
    }
}

#[test]
fn multicast_joins_from_the_ports_ipv4_address_or_says_that_it_has_none() {
    for (config, cure) in [(Config::INFINIBAND, "the IPoIB interface"), (Config::ROCE, "the interface")] {
        let setup = |has_ipv4| Setup::verbs(Config { has_ipv4, ..config }).with("ZCOLL_OFFLOAD", "multicast");
        assert_eq!(setup(true).run(2, |comm| comm.provider()), [Some("multicast"); 2]);
        let errors = setup(false).try_run(2, |_| Vec::new(), |comm| comm.unwrap_err().to_string());
        assert!(
            errors.iter().all(|error| error.contains("needs an IPv4 address") && error.contains(cure)),
            "{errors:?}"
        );
    }
}
