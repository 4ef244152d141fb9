//! Multicast on the device.

use hca_tests::job;

const LEN: u64 = 8 << 20;

/// Makes one checked bcast, and gives the bytes that had to be sent again.
fn repaired_in_a_bcast(size: usize) -> u64 {
    let counters = job(size, &[("ZCOLL_OFFLOAD", "multicast")], |mut world| {
        let mut comm = world.dup_offloading(zcoll::Offloading::Multicast).unwrap();
        let mut data: Vec<_> = (0..LEN / 8).map(|i| i + comm.rank() as u64).collect();
        let before = comm.counters();
        comm.bcast(&mut data, 0).unwrap();
        assert!(data.into_iter().eq(0..LEN / 8));
        // A helper may have yet to repair.
        comm.barrier().unwrap();
        comm.counters() - before
    });
    let sum = |field: fn(&zcoll::Counters) -> u64| counters.iter().map(field).sum::<u64>();
    let (multicast, repaired) = (sum(|rank| rank.multicast_bytes), sum(|rank| rank.repair_bytes));
    println!("{size} ranks: {multicast} bytes multicast, {repaired} repaired");
    assert_eq!((multicast, sum(|rank| rank.offloaded_calls)), (LEN, size as u64));
    repaired
}

#[test]
fn a_long_bcast_is_sent_about_once() {
    for size in [2, 4, 8] {
        // A rank that is kept from its core really loses datagrams, so one bcast in three has to keep the limit.
        assert!((0..3).any(|_| repaired_in_a_bcast(size) < LEN / 100));
    }
}
