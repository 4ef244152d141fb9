//! Multicast on the device.

use hca_tests::job;

const LEN: u64 = 8 << 20;

#[test]
fn a_long_bcast_is_sent_about_once() {
    for size in [2, 4, 8] {
        let counters = job(size, &[("ZCOLL_OFFLOAD", "multicast")], |mut comm| {
            let mut data: Vec<_> = (0..LEN / 8).map(|i| i + comm.rank() as u64).collect();
            let before = comm.counters();
            comm.bcast(&mut data, 0).unwrap();
            assert!(data.into_iter().eq(0..LEN / 8));
            comm.counters() - before
        });
        let sum = |field: fn(&zcoll::Counters) -> u64| counters.iter().map(field).sum::<u64>();
        let (multicast, repaired) = (sum(|rank| rank.multicast_bytes), sum(|rank| rank.repair_bytes));
        println!("{size} ranks: {multicast} bytes multicast, {repaired} repaired");
        assert_eq!((multicast, sum(|rank| rank.offloaded_calls)), (LEN, size as u64));
        assert!(repaired < LEN / 100);
    }
}
