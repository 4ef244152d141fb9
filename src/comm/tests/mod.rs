//! Whole jobs with a thread for each rank, on every transport. Verbs runs on the strict mock.

mod arrays;
mod boards;
mod chaos;
mod cluster;
mod collectives;
mod costs;
mod failover;
mod faults;
mod gpu;
mod mailbox;
mod messages;
mod multicast;
mod offload;
mod progress;
mod rails;
mod recovery;
mod registration;
mod requests;
mod sharp;
mod soundness;
mod streams;
mod values;
mod verbs;
mod windows;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Barrier, Mutex, PoisonError};
use std::time::Duration;

use crate::bootstrap::Launch;
use crate::transport::verbs::mock::{Config, Fabric, Loss};
use crate::*;

const TIMEOUT: Duration = Duration::from_secs(120);

/// How a job is set up.
#[derive(Clone, Default)]
struct Setup {
    vars: Vec<(&'static str, String)>,
    fabric: Option<Fabric>,
    /// Whether stalls are looked into at once, for tests that cause thousands.
    is_hasty: bool,
    /// How many devices each rank has besides its first. Those of rank 1 are 10, 11 and so on, or from 100 if many.
    spare_devices: usize,
    /// The bytes that rank 0 has given to the exchanges of start-up.
    exchanged: Arc<AtomicUsize>,
}

impl Setup {
    fn shm() -> Self {
        Self::default()
    }

    fn tcp() -> Self {
        Self::default().with("ZCOLL_TRANSPORT", "tcp")
    }

    fn verbs(config: Config) -> Self {
        Self { fabric: Some(Fabric::new(config)), ..Self::default() }.with("ZCOLL_TRANSPORT", "verbs")
    }

    /// Each transport alone, and shared memory under verbs.
    fn all() -> [Self; 4] {
        [
            Self::shm(),
            Self::tcp(),
            Self::verbs(Config::ROCE),
            Self::verbs(Config::INFINIBAND).with("ZCOLL_RANKS_PER_NODE", 2),
        ]
    }

    fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.vars.push((name, value.to_string()));
        self
    }

    fn fabric(&self) -> &Fabric {
        self.fabric.as_ref().unwrap()
    }

    /// Runs a job, and returns what each rank does. Nothing may break the mock's rules, or be left in it.
    fn run<T: Send>(&self, size: usize, rank: impl Fn(Comm) -> T + Sync) -> Vec<T> {
        self.try_run(size, |_| Vec::new(), |comm| rank(comm.unwrap()))
    }

    /// `extra` gives each rank settings of its own.
    fn try_run<T: Send>(
        &self,
        size: usize,
        extra: impl Fn(usize) -> Vec<(&'static str, String)> + Sync,
        body: impl Fn(Result<Comm>) -> T + Sync,
    ) -> Vec<T> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let (slots, barrier) = (Mutex::new(vec![Vec::new(); size]), Barrier::new(size));
        let start = |rank: usize| {
            let allgather = Box::new(|mine: &[u8]| {
                self.exchanged.fetch_add(if rank == 0 { mine.len() } else { 0 }, Relaxed);
                slots.lock().unwrap()[rank] = mine.to_vec();
                barrier.wait();
                let all = slots.lock().unwrap().concat();
                barrier.wait();
                Ok(all)
            });
            let mut settings = Settings::from_vars(self.vars.iter().cloned().chain(extra(rank)))?;
            if self.is_hasty {
                (settings.stall, settings.qp_timeout) = (settings.stall / 100, settings.qp_timeout - 7);
            }
            let devices = |fabric: &Fabric| match self.spare_devices {
                0 => vec![fabric.device(rank)],
                // Odd ranks are nearer to their second device, on a machine of one NUMA node.
                spare => {
                    let first = rank * if spare < 10 { 10 } else { 100 };
                    (0..=spare).map(|nth| fabric.device_on(first + nth, nth ^ (rank % 2))).collect()
                }
            };
            let mut job = Launch { rank, size, allgather };
            let started = Comm::start_rank(&mut job, settings, &|| Ok(self.fabric.iter().flat_map(devices).collect()));
            // The last exchange comes after every rank's trial.
            self.fabric.iter().for_each(|fabric| fabric.set_starting(false));
            started?.with_provider()
        };
        self.fabric.iter().for_each(|fabric| fabric.set_starting(true));
        let (name, (running, finished)) = (std::thread::current().name().map(str::to_owned), channel::<()>());
        let results = std::thread::scope(|scope| {
            let _running = running;
            scope.spawn(move || {
                if finished.recv_timeout(TIMEOUT) == Err(RecvTimeoutError::Timeout) {
                    crate::error::warn(format_args!("{name:?} hung"));
                    std::process::abort();
                }
            });
            let (start, body) = (&start, &body);
            let ranks: Vec<_> = (0..size).map(|rank| scope.spawn(move || body(start(rank)))).collect();
            ranks.into_iter().map(|rank| rank.join()).collect::<Vec<_>>()
        });
        if let Some(fabric) = &self.fabric {
            assert_eq!((fabric.violations(), fabric.live_objects()), (Vec::new(), 0));
        }
        results
            .into_iter()
            .map(|result| result.unwrap_or_else(|_| panic!("a rank failed with {:?}", self.vars)))
            .collect()
    }
}

fn layout(text: &str) -> Datatype {
    text.parse().unwrap()
}

/// The elements that a layout of `f64` names.
fn elements(datatype: &Datatype, buffer: &[f64]) -> Vec<f64> {
    bytemuck::pod_collect_to_vec(&datatype.pack(buffer).unwrap())
}

/// Puts `value(i)` in element `i` of a layout of `f64`, and -1 in the gaps.
fn filled(datatype: &Datatype, value: impl Fn(usize) -> f64) -> Vec<f64> {
    let mut buffer = vec![-1.0; datatype.true_extent() as usize / 8];
    let stream: Vec<f64> = (0..datatype.size() / 8).map(value).collect();
    RecvConvertor::new(datatype.view_mut(&mut buffer).unwrap()).unpack(bytemuck::cast_slice(&stream));
    buffer
}
