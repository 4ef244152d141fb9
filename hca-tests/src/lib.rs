//! Runs a job over this host's RDMA device, with a thread for each rank.
//!
//! With no device the tests fail. `ZCOLL_DEVICE` and the other settings apply as usual.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Barrier, Mutex, PoisonError};
use std::time::Duration;

use zcoll::{Comm, Settings};

const TIMEOUT: Duration = Duration::from_secs(240);

/// Runs `body` on each of `size` ranks, with `vars` on top of the environment.
pub fn job<T: Send>(size: usize, vars: &[(&str, &str)], body: impl Fn(Comm) -> T + Sync) -> Vec<T> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let ours = vars.iter().chain(&[("ZCOLL_TRANSPORT", "verbs")]).map(|&(name, value)| (name.into(), value.into()));
    let settings = Settings::from_vars(std::env::vars().chain(ours)).unwrap();
    let (board, everyone) = (Mutex::new(vec![Vec::new(); size]), Barrier::new(size));
    let rank = |rank: usize| {
        let comm = Comm::from_allgather(rank, size, settings.clone(), |mine| {
            board.lock().unwrap()[rank] = mine.to_vec();
            everyone.wait();
            let all = board.lock().map(|all| all.concat());
            everyone.wait();
            all
        });
        body(comm.unwrap())
    };
    let (alive, watched) = channel::<()>();
    std::thread::spawn(move || {
        if watched.recv_timeout(TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            std::process::abort();
        }
    });
    std::thread::scope(|threads| {
        let (_alive, rank) = (alive, &rank);
        let all: Vec<_> = (0..size).map(|index| threads.spawn(move || rank(index))).collect();
        all.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The same with one rail, for a test that counts registrations or needs every connection made from the start.
pub fn job_on_one_device<T: Send>(size: usize, vars: &[(&str, &str)], body: impl Fn(Comm) -> T + Sync) -> Vec<T> {
    let device = job(2, &[], |comm| match comm.fabric() {
        zcoll::Fabric::Verbs { device, port, .. } => format!("{device}:{port}"),
        other => panic!("the job runs on {other:?}"),
    });
    job(size, &[vars, &[("ZCOLL_DEVICE", &device[0])]].concat(), body)
}
