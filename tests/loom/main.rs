//! The shared-memory protocols under loom, which tries every ordering that the memory model allows.
//!
//! The library's own source files are compiled here over stand-ins whose atomics are loom's.
//! Payload moves by plain copies that loom cannot see, so a cell is touched beside each copy.

#[allow(dead_code)]
mod stand_ins;
#[allow(dead_code)]
#[path = "../../src/transport/shm"]
mod shm {
    pub use crate::stand_ins::Waker;
    pub const LINE: usize = 128;

    pub mod board;
    pub mod latch;
    pub mod ring;
    mod store_policy;
}

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::thread::{spawn, yield_now};

use self::shm::board::{Board, Post, Stamp};
use self::shm::latch::{Latch, Refusal};
use self::shm::ring::{self, Ring};
use self::stand_ins::{Region, Segment, Word, convertor, datatype, memory, transport};

/// Stands for memory that is read and written with no atomics. Loom fails any race on it.
#[derive(Clone, Default)]
struct Plain(Arc<Cell>);

#[derive(Default)]
struct Cell(UnsafeCell<u64>);

// SAFETY: loom runs one thread at a time, and reports what would be a race.
unsafe impl Sync for Cell {}

impl Plain {
    fn read(&self) -> u64 {
        // SAFETY: as above.
        self.0.0.with(|value| unsafe { *value })
    }

    fn write(&self, new: u64) {
        // SAFETY: as above.
        self.0.0.with_mut(|value| unsafe { *value = new });
    }
}

fn wait<T>(mut look: impl FnMut() -> Option<T>) -> T {
    std::iter::repeat_with(|| look().ok_or_else(yield_now).ok()).flatten().next().unwrap()
}

fn boards() -> [Board; 2] {
    let segment = Segment::new(Board::bytes_for(2, 0));
    [0, 1].map(|me| Board::new(segment.clone(), me, 2, Arc::default()))
}

#[test]
fn a_ring_hands_over_each_packet_and_then_its_slot() {
    loom::model(|| {
        let (segment, payload) = (Segment::new(ring::bytes_for(1)), Plain::default());
        let (mut writer, mut reader, written) = (Ring::new(segment.clone()), Ring::new(segment), payload.clone());
        let thread = spawn(move || {
            for number in [1, 2] {
                wait(|| writer.try_write(&[number], 8, &mut |_| written.write(number)).then_some(()));
            }
        });
        for number in [1, 2] {
            wait(|| {
                reader.try_read(|header, _| assert_eq!((header, payload.read()), ([number], number))).then_some(())
            });
        }
        thread.join().unwrap();
    });
}

#[test]
fn a_board_hands_over_each_post_and_then_its_cell() {
    loom::model(|| {
        // The second round is the first that has the same cell.
        let rounds = [0, (1..).find(|&round| Board::room_for(round + 1) > 0).unwrap()];
        let ([mut writer, mut reader], payload) = (boards(), Plain::default());
        let written = payload.clone();
        let thread = spawn(move || {
            for round in rounds {
                wait(|| writer.laggard(Board::room_for(round + 1)).is_none().then_some(()));
                written.write(round);
                writer.post(round, Stamp { digest: round + 5, signature: round + 6 }, &Region, 0..8);
            }
        });
        for round in rounds {
            let (stamp, _) = wait(|| reader.peek(0, round));
            assert_eq!([payload.read(), stamp.digest, stamp.signature], [round, round + 5, round + 6]);
            reader.done_until(round + 1);
        }
        thread.join().unwrap();
    });
}

#[test]
fn a_reader_never_accepts_what_a_lender_wrote_after_failing() {
    loom::model(|| {
        // Here the race is allowed, and what counts is that it is noticed.
        let ([mut lender, reader], memory) = (boards(), Arc::new(Word::new(1)));
        let owned = memory.clone();
        let thread = spawn(move || {
            lender.publish(0, Stamp::default(), Post::Lent { offset: 3, len: 4 });
            drop(lender);
            owned.store(2, Relaxed);
        });
        assert!(matches!(wait(|| reader.peek(0, 0)).1, Post::Lent { offset: 3, len: 4 }));
        let seen = memory.load(Relaxed);
        assert!(seen == 1 || !reader.loan_held(0));
        thread.join().unwrap();
    });
}

#[test]
fn a_latch_admits_one_at_a_time_and_nobody_once_it_is_closed() {
    loom::model(|| {
        let (segment, window) = (Segment::new(128), Plain::default());
        let threads = [1, 2].map(|rank| {
            let (segment, window) = (segment.clone(), window.clone());
            spawn(move || Latch::at(&segment, 0).take(rank).map(|_held| window.write(window.read() + 1)).is_ok())
        });
        wait(|| (!matches!(Latch::at(&segment, 0).close(), Err(Refusal::HeldBy(_)))).then_some(()));
        let updates = window.read();
        assert_eq!(updates, threads.map(|thread| u64::from(thread.join().unwrap())).iter().sum());
    });
}
