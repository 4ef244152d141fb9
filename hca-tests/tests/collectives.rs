//! Collectives on the device, and the path that their bytes take.

use hca_tests::{job, job_on_one_device};
use zcoll::{Buffer, Call, Comm, Counters, Datatype, Error, Op};

const LONG: &str = "vector(64,4096,8192,f64)";
const MEDIUM: &str = "vector(1024,256,300,f64)";
const SHORT: &str = "vector(262144,1,2,f64)";

/// A buffer with `value(i)` in element `i` of the layout, and -1 in its gaps.
fn filled(datatype: &Datatype, value: impl Fn(usize) -> usize) -> Vec<f64> {
    let (mut buffer, layout) = (vec![-1.0; datatype.true_extent() as usize / 8], datatype.layout(1).unwrap());
    let places = layout.cursor().flat_map(|run| (run.offset as usize / 8..).take(run.len / 8));
    places.enumerate().for_each(|(i, place)| buffer[place] = value(i) as f64);
    buffer
}

fn bcast(mut comm: Comm, layout: &str, in_heap: bool) -> Counters {
    let datatype: Datatype = layout.parse().unwrap();
    let mut private = filled(&datatype, |i| i + comm.rank());
    let mut heap = Buffer::from_slice(&private).unwrap();
    let data: &mut [f64] = if in_heap { &mut heap } else { &mut private };
    comm.bcast(datatype.view_mut(data).unwrap(), 0).unwrap();
    assert!(data == filled(&datatype, |i| i));
    comm.counters()
}

#[test]
fn long_runs_stage_nothing_on_either_side() {
    for (size, in_heap) in [(2, false), (2, true), (3, false), (4, false)] {
        let counters = job(size, &[], |comm| bcast(comm, LONG, in_heap));
        assert!(counters.iter().all(|rank| rank.staged_bytes == 0), "{counters:?}");
        assert!(counters[0].zero_copy_bytes >= 2 << 20);
        assert!(counters[1..].iter().all(|rank| rank.zero_copy_received_bytes >= 2 << 20));
    }
}

#[test]
fn short_runs_are_all_staged() {
    for size in 2..=4 {
        for rank in job(size, &[], |comm| bcast(comm, "vector(32768,1,2,f64)", false)) {
            assert!(
                rank.staged_bytes >= 256 << 10 && rank.zero_copy_bytes + rank.zero_copy_received_bytes == 0,
                "{rank:?}"
            );
        }
    }
}

#[test]
fn each_side_decides_for_itself() {
    for layouts in [[MEDIUM, LONG], [LONG, MEDIUM], [MEDIUM, SHORT], [SHORT, MEDIUM]] {
        let counters = job(2, &[], |comm| {
            let own = layouts[comm.rank()];
            bcast(comm, own, false)
        });
        for (rank, layout) in counters.iter().zip(layouts) {
            assert_eq!(rank.staged_bytes, if layout == SHORT { 2 << 20 } else { 0 }, "{layouts:?}");
            assert!(layout != MEDIUM || rank.entries > 4 * rank.work_requests, "{layouts:?}: {rank:?}");
        }
    }
}

#[test]
fn a_typed_allreduce_is_right_under_every_algorithm_with_a_tiny_receive_queue() {
    for algorithm in ["latency", "bandwidth", "ring"] {
        job(3, &[("ZCOLL_ALGORITHM", algorithm), ("ZCOLL_RECEIVE_QUEUE", "2")], |mut comm| {
            let datatype: Datatype = [LONG, MEDIUM, SHORT][comm.rank()].parse().unwrap();
            let mut data = filled(&datatype, |i| i + comm.rank());
            comm.allreduce(datatype.view_mut(&mut data).unwrap(), Op::Sum).unwrap();
            assert!(data == filled(&datatype, |i| 3 * i + 3));
        });
    }
}

#[test]
fn read_only_memory_is_sent_zero_copy() {
    static CONSTANT: [u8; 1 << 17] = [7; 1 << 17];
    let counters = job(2, &[], |mut comm| {
        let mut room = vec![0; 1 << 17];
        comm.sendrecv(&CONSTANT, 1 - comm.rank(), &mut room, None, 0).unwrap();
        assert!(room == CONSTANT);
        comm.counters().staged_bytes
    });
    assert_eq!(counters, [0, 0]);
}

#[test]
fn an_abandoned_receive_is_not_written_afterwards() {
    let resumed = std::sync::Barrier::new(2);
    // With progress on, the message would have arrived before the receiver gives up.
    job_on_one_device(2, &[("ZCOLL_PROGRESS", "off")], |mut comm| {
        let mut data = vec![comm.rank() as u8 + 1; 1 << 20];
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            let mut send = comm.start([data], |[data]| Ok(Call::send(data, 1, 0)));
            // It makes no call until the receiver has given up on it.
            resumed.wait();
            let outcome = send.wait().and_then(|_| comm.barrier());
            resumed.wait();
            assert!(matches!(outcome, Err(Error::RankLost { rank: 1, .. })));
        } else {
            let abandon = std::panic::AssertUnwindSafe(|| {
                zcoll::scope(|scope| -> zcoll::Result<()> {
                    scope
                        .start(&mut comm, Call::recv(&mut data, 0, 0))?
                        .wait_timeout(std::time::Duration::from_millis(100))?;
                    std::panic::resume_unwind(Box::new(()))
                })
            });
            assert!(std::panic::catch_unwind(abandon).is_err());
            data.fill(2);
            resumed.wait();
            resumed.wait();
            assert!(data.iter().all(|&byte| byte == 2));
        }
    });
}
