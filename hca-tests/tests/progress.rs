//! Started calls on the device, while their rank makes no call.

use std::sync::Barrier;
use std::time::Duration;

use hca_tests::job;
use zcoll::{Call, Op};

/// How often the threads that watch the completion channels have gone to sleep.
fn poller_sleeps() -> usize {
    let threads = std::fs::read_dir("/proc/self/task").unwrap();
    let statuses = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("status")).ok());
    let count = |status: String| {
        status.split_once("voluntary_ctxt_switches:")?.1.split_whitespace().next()?.parse::<usize>().ok()
    };
    statuses.filter(|status| status.contains("zcoll-poller")).filter_map(count).sum()
}

#[test]
fn a_completion_wakes_a_rank_that_has_started_a_call() {
    let finished = Barrier::new(2);
    job(2, &[], |mut comm| {
        for count in [1, 1 << 18, 1] {
            if comm.rank() == 0 {
                let mut sum = comm.start([vec![1u32; count]], |[ones]| Ok(Call::allreduce(ones, Op::Sum)));
                let mut last = comm.start([vec![0u8; 1 << 20]], |[room]| Ok(Call::recv(room, 1, 0)));
                finished.wait();
                assert!(sum.wait().and(last.wait()).is_ok() && sum.into_buffers() == [vec![2; count]]);
            } else {
                std::thread::sleep(Duration::from_millis(500));
                let before = poller_sleeps();
                comm.allreduce(&mut vec![1u32; count], Op::Sum).unwrap();
                comm.send(&vec![1u8; 1 << 20], 0, 0).unwrap();
                let after = poller_sleeps();
                finished.wait();
                assert!(after > before);
            }
        }
    });
}
