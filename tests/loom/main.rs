//! The shared-memory protocols under loom, which tries every ordering that the memory model allows.
//!
//! The library's own source files are compiled here over stand-ins whose atomics are loom's.
//! Payload moves by plain copies that loom cannot see, so a cell is touched beside each copy.

#[allow(dead_code)]
mod stand_ins;
#[allow(dead_code)]
#[path = "../../src/transport/header.rs"]
mod transport;
#[allow(dead_code)]
#[path = "../../src/transport/shm"]
mod shm {
    pub const LINE: usize = 128;

    pub mod cells;
    pub mod latch;
    pub mod ring;
    mod store_policy;
}

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::thread::{spawn, yield_now};

use self::shm::cells::{CELLS, Cells, Post, Stamp};
use self::shm::latch::{Latch, Refusal};
use self::shm::ring::{self, Ring};
use self::stand_ins::{Mapping, Segment, Word, convertor, isa, memory};
use self::transport::Header;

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

/// Two ranks' cells on one board, each twice: for its owner, and for the other rank.
fn cells() -> [[Cells; 2]; 2] {
    [0, 1].map(|_| {
        let cells = Cells { mapping: Arc::new(Mapping { segment: Segment::new(Cells::BYTES) }), at: 0, key: 7 };
        cells.open();
        [cells.clone(), cells]
    })
}

#[test]
fn a_ring_hands_over_each_packet_and_then_its_slot() {
    loom::model(|| {
        let (segment, payload) = (Segment::new(ring::bytes_for(1)), Plain::default());
        let (mut writer, mut reader, written) = (Ring::new(segment.clone()), Ring::new(segment), payload.clone());
        let thread = spawn(move || {
            for number in [1, 2] {
                wait(|| writer.try_write(&Header([2 * number; 6]), 200, |_| written.write(number)).then_some(()));
            }
        });
        for number in [1, 2] {
            wait(|| {
                reader
                    .try_read(|header, _| assert_eq!((header.0[5], payload.read()), (2 * number, number)))
                    .then_some(())
            });
        }
        thread.join().unwrap();
    });
}

#[test]
fn a_board_hands_over_each_post_and_then_its_cell() {
    loom::model(|| {
        let ([[poster, posts], [reader, count]], payload) = (cells(), Plain::default());
        let written = payload.clone();
        // The second round is the first that has the same cell.
        let thread = spawn(move || {
            for round in [0, CELLS] {
                wait(|| (count.done() + CELLS > round).then_some(()));
                written.write(round);
                poster.publish(round, Stamp { digest: round + 5, signature: round + 6 }, Post::Inline);
            }
        });
        for round in [0, CELLS] {
            let (stamp, _) = wait(|| posts.peek(round));
            assert_eq!([payload.read(), stamp.digest, stamp.signature], [round, round + 5, round + 6]);
            reader.set_done(round + 1);
        }
        thread.join().unwrap();
    });
}

#[test]
fn a_reader_never_accepts_what_was_written_after_a_post_was_taken_back() {
    loom::model(|| {
        // Here the race is allowed, and what counts is that it is noticed.
        let ([[poster, posts], _], memory) = (cells(), Arc::new(Word::new(1)));
        let owned = memory.clone();
        let thread = spawn(move || {
            poster.publish(0, Stamp::default(), Post::Lent { offset: 3, len: 4 });
            poster.revoke();
            owned.store(2, Relaxed);
            let next = Cells { key: 9, ..poster };
            next.open();
            next.publish(0, Stamp::default(), Post::Lent { offset: 5, len: 6 });
        });
        if let Some((_, post)) = posts.peek(0) {
            assert!(matches!(post, Post::Lent { offset: 3, len: 4 }));
            let seen = memory.load(Relaxed);
            assert!(seen == 1 || !posts.held());
        }
        thread.join().unwrap();
    });
}

#[test]
fn slots_go_to_another_board_only_when_their_reader_has_finished_or_closed() {
    for closes in [false, true] {
        loom::model(move || {
            let ([_, [reader, watched]], slot) = (cells(), Plain::default());
            let read = slot.clone();
            let thread = spawn(move || {
                assert_eq!(read.read(), 0);
                if closes { reader.close() } else { reader.set_done(1) }
            });
            wait(|| watched.is_past(1).then_some(()));
            slot.write(1);
            thread.join().unwrap();
        });
    }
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
        assert_eq!(updates, threads.map(|thread| u64::from(thread.join().unwrap())).iter().sum::<u64>());
    });
}
