//! What only whole processes can show: exits, stops, forks, signals, containers and long runs.
//!
//! Each test starts this program again as the ranks of a job, which run that test's body.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, kill, raise, sigaction};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use zcoll::{Buffer, Comm, Datatype, Error, Op, Target};

const PASSED: &str = "rank passed";
const BOTH: &[&str] = &["ZCOLL_TRANSPORT=auto", "ZCOLL_TRANSPORT=tcp"];

/// Runs a job for each of `settings`, in which `survivors` ranks have to get through `body`. Returns their standard errors.
fn jobs(ranks: usize, survivors: usize, settings: &[&str], body: impl FnOnce()) -> Vec<String> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    if zcoll::launched() {
        body();
        println!("{PASSED}");
        return Vec::new();
    }
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let job = |settings: &&str| {
        let mut command = Command::new("env");
        command.args(settings.split(' ')).args(["timeout", "150", env!("CARGO_BIN_EXE_zcoll"), "run", "--keep-going"]);
        command.args(["-n", &ranks.to_string(), "--"]).arg(std::env::current_exe().unwrap());
        let output = command
            .args([std::thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"])
            .output()
            .unwrap();
        let errors = String::from_utf8_lossy(&output.stderr).into_owned();
        assert_eq!(String::from_utf8_lossy(&output.stdout).matches(PASSED).count(), survivors, "{settings}: {errors}");
        errors
    };
    settings.iter().map(job).collect()
}

fn sum(comm: &mut Comm, len: usize) -> zcoll::Result<()> {
    let mut ones = vec![1u32; len];
    comm.allreduce(&mut ones, Op::Sum).map(|()| assert!(ones.iter().all(|&sum| sum as usize == comm.size())))
}

#[test]
fn a_rank_that_exits_or_panics_is_named() {
    let ways = ["WAY=exit", "WAY=panic", "WAY=exit ZCOLL_TRANSPORT=tcp", "WAY=panic ZCOLL_TRANSPORT=tcp"];
    jobs(4, 3, &ways, || {
        let mut world = Comm::world().unwrap();
        if world.rank() == 1 {
            assert_eq!(std::env::var("WAY").unwrap(), "exit");
            std::process::exit(0);
        }
        assert!(matches!(sum(&mut world, 100_000), Err(Error::RankLost { rank: 1, .. })));
    });
}

#[test]
fn the_first_cause_reaches_a_rank_whose_neighbours_have_all_left() {
    jobs(7, 6, BOTH, || {
        let mut world = Comm::world().unwrap();
        match world.rank() {
            1 => std::process::exit(0),
            // Rank 1 was their only link to the others, which fail and exit before these two call.
            3 | 4 => std::thread::sleep(Duration::from_millis(1500)),
            _ => {}
        }
        let source = if matches!(world.rank(), 3 | 4) { 6 } else { 1 };
        let outcome = world.recv(&mut 0u8, source, 0);
        assert!(matches!(outcome, Err(Error::RankLost { rank: 1, .. })), "{outcome:?}");
    });
}

#[test]
fn a_rank_that_is_killed_during_start_up_is_named() {
    let delays = [0, 300, 600, 1000, 1500, 2500, 4000].map(|micros| format!("DELAY={micros}"));
    jobs(3, 2, &delays.each_ref().map(String::as_str), || {
        if std::env::var("PMI_RANK").unwrap() == "1" {
            // By then the others are waiting, so the delay falls within the exchanges.
            std::thread::sleep(Duration::from_millis(50));
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_micros(std::env::var("DELAY").unwrap().parse().unwrap()));
                raise(Signal::SIGKILL)
            });
        }
        let error =
            Comm::world().and_then(|mut world| std::iter::repeat(()).try_for_each(|()| world.barrier())).unwrap_err();
        assert!(error.to_string().contains("rank 1 "), "{error}");
    });
}

#[test]
fn a_program_that_a_rank_starts_is_a_job_of_one() {
    jobs(2, 2, &["A=1"], || {
        let mut world = Comm::world().unwrap();
        // The second has lost its descriptors, as under Python's `subprocess`.
        let close = "for each in /proc/$$/fd/*; do n=${each##*/}; ((n < 3)) || exec {n}>&-; done;";
        for before in ["", close].into_iter().filter(|_| world.rank() == 1) {
            let script = format!("{before} $0 run -n 1 -- true && $0 check --cases 2 && $0 check --started --cases 2");
            let output = Command::new("bash").args(["-c", &script, env!("CARGO_BIN_EXE_zcoll")]).output().unwrap();
            let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
            assert!(["on 2 ranks", "on 1 rank", "job of one"].iter().all(|words| said.contains(words)), "{said}");
        }
        sum(&mut world, 4).unwrap();
    });
}

#[test]
fn a_stopped_rank_gets_one_warning_and_no_error() {
    let errors = jobs(2, 2, &["ZCOLL_WARN_AFTER=400ms", "ZCOLL_WARN_AFTER=0.4 ZCOLL_TRANSPORT=tcp"], || {
        let (mut world, mut process) = (Comm::world().unwrap(), std::process::id() as i32);
        world.bcast(&mut process, 1).unwrap();
        if world.rank() == 1 {
            raise(Signal::SIGSTOP).unwrap();
        } else {
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_secs(2));
                kill(Pid::from_raw(process), Signal::SIGCONT)
            });
        }
        sum(&mut world, 4).unwrap();
    });
    let warning = "rank 0 has waited 400ms in collective 2, allreduce of 4 u32 with sum, for rank 1 of the job";
    assert!(errors.iter().all(|text| text.matches(warning).count() == 1), "{errors:?}");
}

/// Runs `work` in a forked child, and returns the child and, to the parent, `value`.
fn in_child<T>(value: T, work: impl FnOnce(T)) -> (Pid, T) {
    // SAFETY: the C library's allocator works in a child, and the other threads hold no lock that it takes.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => (child, value),
        ForkResult::Child => {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(value)));
            std::process::exit(outcome.is_err().into())
        }
    }
}

#[test]
fn a_forked_child_gets_errors_and_harms_nothing() {
    jobs(2, 2, BOTH, || {
        let mut world = Comm::world().unwrap();
        let window = world.window(Buffer::from_slice(&[7u8]).unwrap()).unwrap();
        let request = world
            .start([Buffer::from_slice(&[1u8; 5000]).unwrap()], |[data]| Ok(zcoll::Call::allreduce(data, Op::Sum)));
        let (child, (mut world, mut window, mut request)) =
            in_child((world, window, request), |(mut world, mut window, mut request)| {
                let outcomes = [
                    world.barrier(),
                    window.put(&0u8, Target::new(0, 0)),
                    request.wait().map(drop),
                    Comm::world().map(drop),
                ];
                assert!(
                    outcomes
                        .iter()
                        .all(|outcome| outcome.as_ref().is_err_and(|error| error.to_string().contains("forked")))
                );
                Buffer::zeroed(1 << 20).unwrap().fill(9u8);
                std::mem::forget(Buffer::from_slice(&[9u8; 1 << 20]));
            });
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        request.wait().and_then(|_| sum(&mut world, 100_000)).unwrap();
        assert!(
            request.into_buffers()[0][..] == [2; 5000]
                && Buffer::<u8>::zeroed(1 << 20).unwrap().iter().all(|&byte| byte == 0)
        );
        assert_eq!(window.local(|own| own[0]), Ok(7));
    });
}

#[test]
fn a_forked_child_has_a_copy_of_each_buffer_as_it_was() {
    jobs(2, 2, &BOTH[..1], || {
        let (mut world, mut sparse) = (Comm::world().unwrap(), Buffer::<u8>::zeroed(1 << 30).unwrap());
        let mut sums = Buffer::from_slice(&[1u8; 100_000]).unwrap();
        world.allreduce(&mut sums, Op::Sum).unwrap();
        sparse[1 << 29] = 5;
        let (mut hears, tells) = std::io::pipe().unwrap();
        let (child, (mut sums, sparse)) = in_child((sums, sparse), |(mut sums, mut sparse)| {
            std::io::Read::read_exact(&mut hears, &mut [0]).unwrap();
            assert!(sums.iter().all(|&sum| sum == 2) && sparse[1 << 29] == 5 && sparse[9] == 0);
            (sums[0], sparse[9]) = (9, 9);
        });
        sums.fill(3);
        drop(sparse);
        (&tells).write_all(&[0]).unwrap();
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        assert!(sums.iter().all(|&byte| byte == 3));
    });
}

fn limit_open_files(soft: u64, hard: Option<u64>) {
    let hard = hard.unwrap_or(getrlimit(Resource::RLIMIT_NOFILE).unwrap().1);
    setrlimit(Resource::RLIMIT_NOFILE, soft, hard).unwrap();
}

fn open_files() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn everyone_sends(comm: &mut Comm) -> zcoll::Result<()> {
    let size = comm.size();
    (1..size)
        .try_for_each(|step| comm.sendrecv(&0u8, (comm.rank() + step) % size, &mut 0u8, None, step as u32).map(drop))
}

#[test]
fn the_soft_limit_on_open_files_is_raised_when_it_is_in_the_way() {
    jobs(12, 12, BOTH, || {
        let mut world = Comm::world().unwrap();
        limit_open_files(open_files() as u64, None);
        everyone_sends(&mut world).and_then(|()| sum(&mut world.shrink()?, 9)).unwrap();
    });
}

#[test]
fn a_rank_at_its_hard_limit_on_open_files_says_so_and_is_not_taken_for_dead() {
    jobs(6, 6, BOTH, || {
        let mut world = Comm::world().unwrap();
        limit_open_files(100, Some(100));
        let (open, is_short) = (|| std::fs::File::open("/dev/null").ok(), world.rank() == 5);
        let held: Vec<_> = std::iter::from_fn(open).take(if is_short { 100 } else { 0 }).collect();
        // No rank may connect before the files have run out. Making a folder takes no file.
        let sign = format!("{}/short-of-files-{}", env!("CARGO_TARGET_TMPDIR"), nix::unistd::getppid());
        is_short.then(|| std::fs::create_dir_all(&sign).unwrap());
        while !std::fs::exists(&sign).unwrap() {
            std::thread::sleep(Duration::from_millis(1));
        }
        let outcome = world.barrier().and_then(|()| everyone_sends(&mut world)).and_then(|()| world.barrier());
        assert!(matches!(&outcome, Err(Error::System(text)) if text.contains("100 open files")), "{outcome:?}");
        drop(held);
        // The shortage may not yet be known to have passed.
        let all = std::iter::repeat_with(|| world.shrink())
            .take(100)
            .find_map(|outcome| outcome.inspect_err(|_| std::thread::sleep(Duration::from_millis(20))).ok());
        assert_eq!(all.unwrap().size(), 6);
        is_short.then(|| std::fs::remove_dir(&sign).unwrap());
    });
}

#[test]
fn two_ranks_that_call_each_other_at_once_keep_one_socket_of_each_kind() {
    jobs(8, 8, &BOTH[1..], || {
        let mut world = Comm::world().unwrap();
        everyone_sends(&mut world).unwrap();
        // A wait for anyone asks each rank in turn.
        let mut never = world.start([vec![0u8]], |[room]| Ok(zcoll::Call::recv(room, None, 99)));
        assert_eq!(never.wait_timeout(Duration::from_secs(2)), Ok(None));
        let sockets =
            std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| std::fs::read_link(fd.ok()?.path()).ok());
        let sockets = sockets.filter(|target| target.to_string_lossy().starts_with("socket:")).count();
        // Two listeners, and the launcher's socket and its copy.
        assert!(sockets <= 2 * 7 + 4, "{sockets} sockets");
        world.barrier().unwrap();
    });
}

#[test]
fn a_limit_on_file_sizes_is_an_error_that_names_it() {
    jobs(2, 2, &BOTH[..1], || {
        setrlimit(Resource::RLIMIT_FSIZE, 1 << 20, 1 << 20).unwrap();
        for outcome in
            [Comm::world().and_then(|mut world| sum(&mut world, 999)), Buffer::<u8>::zeroed(2 << 20).map(drop)]
        {
            assert!(matches!(&outcome, Err(Error::System(text)) if text.contains("ulimit -f")), "{outcome:?}");
        }
    });
}

#[test]
fn a_child_that_lives_on_does_not_hide_its_parents_death() {
    jobs(2, 1, BOTH, || {
        let mut world = Comm::world().unwrap();
        if world.rank() == 1 {
            // The launcher ends it with the job.
            in_child((), |()| std::thread::sleep(Duration::from_secs(1000)));
            raise(Signal::SIGKILL).unwrap();
        }
        assert!(matches!(world.barrier(), Err(Error::RankLost { rank: 1, .. })));
    });
}

static CAUGHT: AtomicUsize = AtomicUsize::new(0);

/// Counts a signal, which interrupts system calls.
fn count(signal: Signal) {
    extern "C" fn handler(_: i32) {
        CAUGHT.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler only adds to an atomic.
    unsafe { sigaction(signal, &SigAction::new(SigHandler::Handler(handler), SaFlags::empty(), SigSet::empty())) }
        .unwrap();
}

#[test]
fn a_storm_of_signals_changes_nothing() {
    jobs(3, 3, BOTH, || {
        count(Signal::SIGUSR1);
        let (thread, (running, stopped)) = (nix::unistd::gettid().as_raw(), std::sync::mpsc::channel::<()>());
        std::thread::spawn(move || {
            while stopped.recv_timeout(Duration::from_micros(50)) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                // SAFETY: it takes no pointer.
                unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), thread, libc::SIGUSR1) };
            }
        });
        let mut world = Comm::world().unwrap();
        (0..60).for_each(|turn| sum(&mut world.dup().unwrap(), 1 << (turn % 20)).unwrap());
        drop(running);
        assert!(CAUGHT.load(Relaxed) > 10);
    });
}

/// Filters this thread's system calls.
fn confine(calls: &[libc::c_long], listed: SeccompAction, others: SeccompAction) {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let filter = SeccompFilter::new(rules, others, listed, std::env::consts::ARCH.try_into().unwrap()).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

#[test]
fn no_call_reads_or_writes_another_process_through_the_kernel() {
    jobs(3, 3, &BOTH[..1], || {
        let forbidden = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev, libc::SYS_ptrace];
        confine(&forbidden, SeccompAction::KillProcess, SeccompAction::Allow);
        let (mut world, mut blocks) = (Comm::world().unwrap(), vec![0; 3 << 18]);
        world.alltoall(&vec![world.rank(); 3 << 18], &mut blocks).and_then(|()| sum(&mut world, 1 << 20)).unwrap();
        assert!(blocks.iter().enumerate().all(|(i, &from)| from == i >> 18));
    });
}

#[test]
fn small_calls_make_no_system_call_once_warm() {
    jobs(2, 2, &BOTH[..1], || {
        let (mut world, halo, mut data) =
            (Comm::world().unwrap(), "vector(16,1,18,f64)".parse::<Datatype>().unwrap(), [0.0; 300]);
        let mut calls = || {
            let before = CAUGHT.load(Relaxed);
            for _ in 0..100 {
                world
                    .allreduce(&mut data[..8], Op::Sum)
                    .and_then(|()| world.bcast(halo.view_mut(&mut data)?, 1))
                    .unwrap();
            }
            CAUGHT.load(Relaxed) - before
        };
        calls();
        count(Signal::SIGSYS);
        let allowed = [libc::SYS_rt_sigreturn, libc::SYS_write, libc::SYS_exit_group];
        confine(&allowed, SeccompAction::Allow, SeccompAction::Trap);
        // A rank whose peer is kept off its CPU does yield, so the best of many runs counts.
        let fewest = (0..200).map(|_| calls()).min();
        let before = CAUGHT.load(Relaxed);
        std::thread::yield_now();
        if (fewest, CAUGHT.load(Relaxed) - before) == (Some(0), 1) {
            println!("{PASSED}");
        }
        // SAFETY: it ends the process, which the filter leaves no other way to do.
        unsafe { libc::_exit(0) }
    });
}

#[test]
fn strangers_at_a_listener_are_dropped() {
    let first = 30_000 + std::process::id() % 2000;
    jobs(2, 2, &[&format!("ZCOLL_TRANSPORT=tcp ZCOLL_TCP_PORTS={first}-{}", first + 19)], || {
        let mut world = Comm::world().unwrap();
        let own = std::fs::read_dir("/proc/self/fd").unwrap().find_map(|entry| {
            let number = entry.ok()?.file_name().to_str()?.parse().ok()?;
            let is_listening =
                nix::sys::socket::getpeername::<nix::sys::socket::SockaddrIn>(number) == Err(nix::Error::ENOTCONN);
            nix::sys::socket::getsockname::<nix::sys::socket::SockaddrIn>(number).ok().filter(|_| is_listening)
        });
        let strangers =
            [&b""[..], b"GET / HTTP/1.0\r\n\r\n", &[0xff; 5000]].into_iter().cycle().take(300).map(|opening| {
                let mut stranger = TcpStream::connect(std::net::SocketAddrV4::from(own.unwrap())).unwrap();
                let _ = stranger.write_all(opening);
                stranger
            });
        let _held: Vec<_> = strangers.collect();
        sum(&mut world, 100_000).unwrap();
    });
}

#[test]
fn an_idle_progress_thread_does_not_wake() {
    jobs(2, 2, &BOTH[1..], || {
        let mut world = Comm::world().unwrap();
        let mut window = world.window(Buffer::<u8>::zeroed(1).unwrap()).unwrap();
        window.fetch_and_op(1, Target::new(1 - world.rank(), 0), Op::Sum).and_then(|_| window.fence()).unwrap();
        let threads = std::fs::read_dir("/proc/self/task").unwrap().map(|thread| thread.unwrap().path().join("status"));
        let read = |status: &std::path::Path| std::fs::read_to_string(status).unwrap();
        let status = threads.into_iter().find(|status| read(status).contains("zcoll-progress")).unwrap();
        let switches = || read(&status).split_once("voluntary_ctxt_switches").unwrap().1.to_owned();
        let deadline = Instant::now() + Duration::from_secs(20);
        while switches() != (std::thread::sleep(Duration::from_millis(100)), switches()).1 {
            assert!(Instant::now() < deadline);
        }
        window.fence().unwrap();
    });
}

#[test]
fn a_root_that_runs_ahead_overwrites_nothing_unread() {
    jobs(2, 2, &BOTH[..1], || {
        let mut world = Comm::world().unwrap();
        for len in [1, 100] {
            world.barrier().unwrap();
            std::thread::sleep(Duration::from_millis(100 * world.rank() as u64));
            for turn in 1..1000u32 {
                let mut data = vec![if world.rank() == 0 { turn } else { 0 }; len];
                world.bcast(&mut data, 0).unwrap();
                assert_eq!(data, vec![turn; len]);
            }
        }
    });
}

#[test]
#[ignore = "takes a minute"]
fn a_million_collectives_and_ten_thousand_communicators_leave_nothing_behind() {
    jobs(2, 2, BOTH, || {
        let (mut world, column) = (Comm::world().unwrap(), "vector(50,1,3,u32)".parse::<Datatype>().unwrap());
        let (mut data, mut other) = (vec![0u32; 40_000], vec![0u32; 80_000]);
        let mut tenth = || {
            for turn in 0..100_000 {
                let len = if turn % 997 == 0 { 40_000 } else { 2 + turn % 64 * 2 };
                match turn % 100 {
                    0 if turn % 1000 == 0 => {
                        world.window(Buffer::<u8>::zeroed(9).unwrap()).and_then(|mut window| window.fence())
                    }
                    1 => world.split(0, turn as i64 % 3).and_then(|mut comm| sum(&mut comm, len)),
                    kind if kind % 5 == 0 => world.bcast(column.view_mut(&mut data).unwrap(), turn % 2),
                    kind if kind % 5 == 1 => world.allgather(&data[..len], &mut other[..2 * len]),
                    kind if kind % 5 == 2 => world.alltoall(&data[..len], &mut other[..len]),
                    kind if kind % 5 == 3 => world.scan(&mut data[..len], Op::Max),
                    _ => sum(&mut world, len),
                }
                .unwrap();
            }
            let read = |name| std::fs::read_to_string(format!("/proc/self/{name}")).unwrap();
            let pages = |field| read("statm").split(' ').nth(field).unwrap().parse::<usize>().unwrap();
            let (resident, shared, files) = (pages(1), pages(2), std::fs::read_dir("/proc/self/fd").unwrap().count());
            [resident - shared, shared, read("maps").lines().count(), files]
        };
        let [_, early, .., late] = [(); 10].map(|()| tenth());
        // Timing decides when a rank first needs a second or third ring of slots. The boards' cells, were they not
        // used again, would come to 9,000 pages.
        let allowed = [256, 4096, 8, 4];
        assert!((0..4).all(|i| late[i] < early[i] + allowed[i]), "{early:?} grew to {late:?}");
    });
}
