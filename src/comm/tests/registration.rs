//! When user memory is registered. The mock follows addresses and not pages, so `hca-tests` shows
//! that the bytes are right, and these show what is counted.

use std::ptr::null_mut;

use memmap2::{MmapMut, UncheckedAdvice};

use super::*;

const MIB: usize = 1 << 20;

/// The registrations that a rank makes to send itself `data`'s worth, by way of the other rank.
fn registrations(comm: &mut Comm, data: &mut [u8]) -> u64 {
    let before = comm.counters();
    (0..2).for_each(|root| comm.bcast(&mut *data, root).unwrap());
    let counted = comm.counters() - before;
    assert_eq!(counted.staged_bytes, 0);
    counted.registrations
}

#[test]
fn a_buffer_or_a_slice_is_registered_once_for_all_its_parts() {
    Setup::verbs(Config::ROCE).run(2, |mut comm| {
        let (mut buffer, mut slice) = (Buffer::<u8>::zeroed(MIB).unwrap(), vec![0u8; MIB]);
        for data in [&mut buffer[..], &mut slice] {
            assert_eq!([0, 0, 9999].map(|start| registrations(&mut comm, &mut data[start..])), [1, 0, 0]);
        }
    });
}

#[test]
fn a_slice_is_registered_for_each_message_where_it_could_go_stale_unseen() {
    let settings = [
        (Setup::verbs(Config { keeps_pages_across_fork: false, ..Config::ROCE }), false),
        (Setup::verbs(Config::ROCE).with("ZCOLL_REGISTER_CACHE", 0), false),
        (Setup::verbs(Config::ROCE), true),
    ];
    for (setup, is_in_a_file) in settings {
        setup.run(2, |mut comm| {
            let file = tempfile::tempfile().unwrap();
            file.set_len(MIB as u64).unwrap();
            // SAFETY: nothing else has the file.
            let mapped = || unsafe { memmap2::MmapOptions::new().map_copy(&file) };
            let mut data = if is_in_a_file { mapped() } else { MmapMut::map_anon(MIB) }.unwrap();
            assert_eq!([(); 2].map(|()| registrations(&mut comm, &mut data)), [2, 2]);
        });
    }
}

#[test]
fn a_slice_is_registered_again_when_any_of_its_pages_has_left() {
    Setup::verbs(Config::ROCE).run(2, |mut comm| {
        let mut data = MmapMut::map_anon(MIB).unwrap();
        let (start, private) = (data.as_mut_ptr(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        assert_eq!(registrations(&mut comm, &mut data), 1);
        for way in 0..3 {
            // SAFETY: each way leaves zeroed pages at the same addresses, which nothing borrows now.
            unsafe {
                match way {
                    0 => data.unchecked_advise_range(UncheckedAdvice::DontNeed, MIB / 2, 1 << 16).unwrap(),
                    1 => _ = libc::mmap(start.cast(), 1 << 16, 3, private | libc::MAP_FIXED, -1, 0),
                    _ => {
                        let (half, keep) = (start.add(MIB / 2).cast(), libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP);
                        libc::munmap(libc::mremap(half, 1 << 16, 1 << 16, keep, null_mut::<u8>()), 1 << 16);
                    }
                }
            }
            assert_eq!([(); 2].map(|()| registrations(&mut comm, &mut data)), [1, 0], "way {way}");
        }
    });
}

#[test]
fn a_slice_is_registered_again_when_shared_memory_has_been_put_over_it() {
    Setup::verbs(Config::ROCE).run(2, |mut comm| {
        for is_replaced_again in [true, false] {
            let mut data = MmapMut::map_anon(2 * MIB).unwrap();
            let (middle, len) = (data.as_mut_ptr().wrapping_add(MIB / 2).cast(), 1 << 16);
            assert_eq!([(); 2].map(|()| registrations(&mut comm, &mut data[..MIB])), [1, 0]);
            // SAFETY: each step leaves zeroed pages at the same addresses, which nothing borrows now.
            unsafe {
                let segment = libc::shmget(libc::IPC_PRIVATE, len, 0o600);
                assert_eq!(libc::shmat(segment, middle, libc::SHM_REMAP), middle);
                libc::shmctl(segment, libc::IPC_RMID, null_mut());
                if is_replaced_again {
                    libc::mmap(middle, len, 3, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED, -1, 0);
                }
            }
            if is_replaced_again {
                // This watches the new pages too.
                assert_eq!(registrations(&mut comm, &mut data[MIB / 2..][..MIB]), 1);
            }
            let expected = if is_replaced_again { [1, 0] } else { [2, 2] };
            assert_eq!([(); 2].map(|()| registrations(&mut comm, &mut data[..MIB])), expected);
        }
    });
}

#[test]
fn a_slice_that_spans_several_mappings_is_registered_once() {
    Setup::verbs(Config::ROCE).run(2, |mut comm| {
        let mut data = MmapMut::map_anon(MIB).unwrap();
        data.advise_range(memmap2::Advice::DontDump, 3 << 16, 1 << 16).unwrap();
        assert_eq!([(); 2].map(|()| registrations(&mut comm, &mut data)), [1, 0]);
    });
}

#[test]
fn freed_memory_is_unpinned_with_no_further_call() {
    let (setup, in_step) = (Setup::verbs(Config::ROCE), Barrier::new(2));
    setup.run(2, |mut comm| {
        comm.barrier().unwrap();
        in_step.wait();
        let (before, mut data) = (setup.fabric().live_objects(), MmapMut::map_anon(MIB).unwrap());
        in_step.wait();
        assert_eq!(registrations(&mut comm, &mut data), 1);
        drop(data);
        while setup.fabric().live_objects() > before {
            std::thread::yield_now();
        }
        in_step.wait();
    });
}

#[test]
fn the_oldest_registration_makes_way_under_either_limit() {
    let setups = [
        Setup::verbs(Config { locked_memory: 6 * MIB, ..Config::ROCE }),
        Setup::verbs(Config::ROCE).with("ZCOLL_REGISTER_CACHE", 2 * MIB),
    ];
    for setup in setups {
        setup.run(2, |mut comm| {
            let mut data = [(); 3].map(|()| MmapMut::map_anon(MIB).unwrap());
            let counts = [0, 1, 0, 2, 0, 1].map(|index| registrations(&mut comm, &mut data[index]));
            assert_eq!(counts, [1, 1, 0, 1, 0, 1]);
            assert_eq!(registrations(&mut comm, &mut Buffer::zeroed(2 * MIB).unwrap()), 1);
        });
    }
}

#[test]
fn a_layout_with_gaps_is_registered_once_and_vouches_for_no_other() {
    Setup::verbs(Config::ROCE).run(2, |mut comm| {
        let (rows, mut data) = (layout("vector(2,262144,786432,u8)"), vec![0u8; MIB]);
        (0..3).for_each(|_| comm.bcast(rows.view_mut(&mut data).unwrap(), 0).unwrap());
        assert_eq!(comm.counters().registrations, 1);
        assert_eq!(registrations(&mut comm, &mut data[MIB / 4..MIB / 2]), 1);
    });
}
