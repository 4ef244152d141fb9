//! Windows on the device.

use hca_tests::job;
use zcoll::{Buffer, Datatype, Op, Target};

#[test]
fn long_runs_are_put_and_got_with_nothing_staged_at_either_end() {
    let rows: Datatype = "vector(16,4096,8192,u64)".parse().unwrap();
    let counters = job(2, &[], |mut comm| {
        let mut window = comm.window(Buffer::<u64>::zeroed(16 * 8192).unwrap()).unwrap();
        let (data, mut room): (Vec<u64>, _) = ((1..=1 << 16).collect(), vec![0; 1 << 16]);
        let (other, before) = (Target::new(1 - comm.rank(), 0).with(&rows), comm.counters());
        window.put(&data, other).and_then(|()| window.get(&mut room, other)).unwrap();
        assert!(room == data && window.local(|own| [own[4095], own[4096], own[8192]]) == Ok([4096, 0, 4097]));
        comm.counters() - before
    });
    assert!(counters.iter().all(|rank| rank.staged_bytes == 0 && rank.zero_copy_bytes == 8 << 16), "{counters:?}");
}

#[test]
fn a_target_that_makes_no_call_serves_accumulates() {
    let (strided, served): (Datatype, _) = ("vector(4,1,2,u64)".parse().unwrap(), std::sync::Barrier::new(3));
    job(3, &[], |mut comm| {
        let mut window = comm.window(Buffer::<u64>::zeroed(7).unwrap()).unwrap();
        for _ in 0..100 * comm.rank() {
            window.accumulate(&[1u64; 4], Target::new(0, 0).with(&strided), Op::Sum).unwrap();
        }
        window.flush(0).unwrap();
        served.wait();
        assert!(window.into_buffer().unwrap()[..] == [300, 0, 300, 0, 300, 0, 300] || comm.rank() > 0);
    });
}
