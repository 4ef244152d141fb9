//! A kept registration never leads the device to pages that have left their addresses.

use std::ptr::null_mut;

use hca_tests::job_on_one_device as job;
use zcoll::{Call, Comm};

const LEN: usize = 1 << 18;
const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// Maps `LEN` bytes at `at`, or with a null one anywhere.
///
/// # Safety
/// Nothing else has what is at `at`.
unsafe fn map(at: *mut u8, flags: i32, file: i32) -> *mut u8 {
    let flags = flags | if at.is_null() { 0 } else { libc::MAP_FIXED };
    // SAFETY: the caller's promise.
    let mapped = unsafe { libc::mmap(at.cast(), LEN, libc::PROT_READ | libc::PROT_WRITE, flags, file, 0) };
    assert_ne!(mapped, libc::MAP_FAILED);
    mapped.cast()
}

/// Sends new bytes each way through a mapping, and returns the registrations that it took.
fn both_ways(comm: &mut Comm, at: *mut u8, turn: u8) -> u64 {
    // SAFETY: the caller has just mapped it, and leaves it alone meanwhile.
    let (data, before) = (unsafe { std::slice::from_raw_parts_mut(at, LEN) }, comm.counters());
    for root in 0..2 {
        let value = |rank: usize| 4 * turn + 2 * root as u8 + rank as u8 + 1;
        data.fill(value(comm.rank()));
        comm.bcast(&mut *data, root).unwrap();
        assert!(data.iter().all(|&byte| byte == value(root)), "turn {turn}");
    }
    let counted = comm.counters() - before;
    assert_eq!(counted.staged_bytes, 0);
    counted.registrations
}

#[test]
fn pages_that_leave_take_their_registration_with_them() {
    job(2, &[], |mut comm| {
        // SAFETY: each way works on this rank's own mapping, and leaves one at the same addresses.
        unsafe {
            let at = map(null_mut(), PRIVATE, -1);
            assert_eq!(both_ways(&mut comm, at, 0), 1);
            for turn in 1..=12 {
                match turn % 4 {
                    0 => _ = map(at, PRIVATE, -1),
                    1 => assert_eq!(libc::madvise(at.add(LEN / 2).cast(), 1 << 16, libc::MADV_DONTNEED), 0),
                    2 => {
                        let onto = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
                        assert_eq!(libc::mremap(map(null_mut(), PRIVATE, -1).cast(), LEN, LEN, onto, at), at.cast());
                    }
                    _ => {
                        let keep = libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP;
                        assert_eq!(libc::munmap(libc::mremap(at.cast(), LEN, LEN, keep, null_mut::<u8>()), LEN), 0);
                    }
                }
                assert_eq!([0, 20].map(|more| both_ways(&mut comm, at, turn + more)), [1, 0], "turn {turn}");
            }
        }
    });
}

#[test]
fn shared_memory_that_is_put_over_a_slice_gets_the_bytes() {
    job(2, &[], |mut comm| {
        // SAFETY: the segment takes the place of part of this rank's own mapping.
        unsafe {
            let (at, segment) = (map(null_mut(), PRIVATE, -1), libc::shmget(libc::IPC_PRIVATE, LEN / 4, 0o600));
            assert_eq!([0, 1].map(|turn| both_ways(&mut comm, at, turn)), [1, 0]);
            assert_eq!(libc::shmat(segment, at.add(LEN / 2).cast(), libc::SHM_REMAP), at.add(LEN / 2).cast());
            libc::shmctl(segment, libc::IPC_RMID, null_mut());
            assert_eq!(both_ways(&mut comm, at, 2), 2);
        }
    });
}

#[test]
fn addresses_that_are_unmapped_and_used_again_are_registered_again() {
    job(2, &[], |mut comm| {
        let mut seen = std::collections::HashSet::new();
        for turn in 0..20 {
            // SAFETY: the mapping is new, and not used after it is unmapped.
            unsafe {
                let at = map(null_mut(), PRIVATE, -1);
                seen.insert(at);
                assert_eq!((both_ways(&mut comm, at, turn), libc::munmap(at.cast(), LEN)), (1, 0));
            }
        }
        assert!(seen.len() < 20);
    });
}

#[test]
fn a_fork_between_calls_costs_no_registration_and_no_byte() {
    job(2, &[], |mut comm| {
        // SAFETY: the child only stores to its own copy of the mapping, and then waits to be ended.
        unsafe {
            let at = map(null_mut(), PRIVATE, -1);
            assert_eq!(both_ways(&mut comm, at, 0), 1);
            let children = [false, true].map(|writes| match libc::fork() {
                0 => {
                    at.write_bytes(0, if writes { LEN } else { 0 });
                    libc::_exit(libc::sleep(200) as i32)
                }
                child => (child, both_ways(&mut comm, at, 1 + u8::from(writes))),
            });
            for (child, registrations) in children {
                assert!(child > 0 && libc::kill(child, libc::SIGKILL) == 0);
                assert_eq!((libc::waitpid(child, null_mut(), 0), registrations), (child, 0));
            }
        }
    });
}

#[test]
fn memory_that_was_first_sent_untouched_is_sent_as_it_is_later() {
    job(2, &[], |mut comm| {
        // SAFETY: the mapping is new, and never unmapped.
        let data = unsafe { std::slice::from_raw_parts_mut(map(null_mut(), PRIVATE, -1), LEN) };
        let mut room = vec![9u8; LEN];
        for value in [0, 5] {
            comm.sendrecv(&*data, 1 - comm.rank(), &mut room, None, 0).unwrap();
            assert!(room.iter().all(|&byte| byte == value));
            data.fill(5);
        }
    });
}

#[test]
fn a_file_that_is_cut_short_behind_a_mapping_is_not_kept() {
    job(2, &[], |mut comm| {
        for sharing in [libc::MAP_SHARED, libc::MAP_PRIVATE] {
            // SAFETY: the file and its mapping are new, and it has its length whenever the mapping is used.
            unsafe {
                let file = libc::memfd_create(c"test".as_ptr(), 0);
                let at = map(null_mut(), sharing, file);
                for turn in 0..2 {
                    assert_eq!([0, LEN as i64].map(|len| libc::ftruncate(file, len)), [0, 0]);
                    assert_eq!(both_ways(&mut comm, at, turn), 2);
                }
            }
        }
    });
}

#[test]
fn a_persistent_call_follows_its_buffer_to_new_pages() {
    job(2, &[], |mut comm| {
        let mut bcast = comm.prepare([vec![0u8; LEN]], |[data]| Ok(Call::bcast(data, 0)));
        for turn in 1..4 {
            let [data] = bcast.buffers().unwrap();
            let pages = data.as_mut_ptr().map_addr(|address| address.next_multiple_of(1 << 16));
            // SAFETY: these pages lie within the vector, for which zeros are as good as any bytes.
            assert_eq!(unsafe { libc::madvise(pages.cast(), 1 << 16, libc::MADV_DONTNEED) }, 0);
            data.fill(if comm.rank() == 0 { turn } else { 0 });
            bcast.start(&mut comm).and_then(|()| bcast.wait()).unwrap();
            assert!(bcast.buffers().unwrap()[0].iter().all(|&byte| byte == turn));
        }
    });
}
