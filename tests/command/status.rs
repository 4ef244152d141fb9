//! `zcoll status` and `zcoll trace` on jobs that are stuck or slow. Each test starts this program again as four ranks.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use zcoll::{Call, Comm, Op};

use super::{ZCOLL, run, shell};

/// With a quote, markup and a terminal's escape.
const NAME: &str = "row \"<b>\x1b[2J";
const SCENARIOS: [(&str, fn()); 7] = [
    ("chain", chain),
    ("circle", circle),
    ("polling", polling),
    ("stopped", stopped),
    ("dead", dead),
    ("late", late),
    ("traced", traced),
];

fn be_rank(scenario: &str) -> zcoll::Result<()> {
    let mut world = Comm::world()?;
    let (rank, mut row) = (world.rank(), world.dup()?);
    row.set_name(NAME);
    world.barrier()?;
    println!("\nready {}", std::process::id());
    match (scenario, rank) {
        ("chain", 2) => std::thread::park(),
        ("chain", 0) => _ = world.recv(&mut 0u8, 2, 0)?,
        ("circle", 1) => row.barrier()?,
        ("circle", 0) => world.barrier()?,
        ("circle", _) => _ = world.recv(&mut 0u8, 0, 0)?,
        ("polling", 0) => while world.try_probe(1, 5)?.is_none() {},
        ("polling", _) => {
            // Each tests for the next rank, but only rank 3 does anything else between its tests.
            let mut receive = world.start([vec![0u8]], |[room]| Ok(Call::recv(room, (rank + 1) % 4, 5)));
            while receive.test()?.is_none() {
                std::thread::sleep(Duration::from_micros(if rank == 3 { 300 } else { 0 }));
            }
        }
        _ => {}
    }
    loop {
        std::thread::sleep(Duration::from_millis(if scenario == "late" && rank == 3 { 20 } else { 0 }));
        row.allreduce(&mut 1f64, Op::Sum)?;
    }
}

/// Whether this process was a rank, which ends only when it is killed.
fn was_rank() -> bool {
    std::env::var("SCENARIO").map(|scenario| (be_rank(&scenario), std::thread::park())).is_ok()
}

/// Runs a shell command on a node of `netns-cluster`, if this is its head.
fn on(node: usize, command: &str) -> Command {
    let ssh = std::env::var("CLUSTER_SSH");
    let mut started = Command::new(ssh.as_deref().unwrap_or("bash"));
    started.arg(if ssh.is_ok() { format!("node{node}") } else { "-c".into() }).arg(command);
    started
}

struct Job {
    ranks: Vec<Child>,
    pids: Vec<i32>,
}

impl Job {
    /// On a cluster the ranks are dealt over three nodes, and all but the first have clocks of their own.
    fn start(scenario: &str, settings: &str) -> Self {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let (program, test) = (std::env::current_exe().unwrap(), std::thread::current().name().unwrap().to_owned());
        let start = |rank: usize| {
            let (first, clock) = match std::env::var("CLUSTER_SSH") {
                Ok(_) => ("10.88.0.1", format!("unshare --time --monotonic {}", 1000 * (rank % 3))),
                Err(_) => ("127.0.0.1", String::new()),
            };
            let job = format!(
                "RANK={rank} WORLD_SIZE=4 MASTER_ADDR={first} MASTER_PORT={port} ZCOLL_JOB_KEY=secret-of-the-job"
            );
            let line = format!(
                "exec env SCENARIO={scenario} {job} {settings} {clock} '{}' {test} --exact --include-ignored --nocapture",
                program.display()
            );
            on(rank % 3, &line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        };
        let mut job = Self { ranks: (0..4).map(start).collect(), pids: Vec::new() };
        for rank in &mut job.ranks {
            let mut lines = BufReader::new(rank.stdout.as_mut().unwrap()).lines();
            job.pids.push(
                lines.find_map(|line| line.ok()?.strip_prefix("ready ")?.parse().ok()).expect("a rank has ended"),
            );
        }
        job
    }

    fn signal(&self, rank: usize, signal: Signal) {
        kill(Pid::from_raw(self.pids[rank]), signal).unwrap();
    }

    /// Asks on the host of rank 1, with its process id.
    fn status(&self, options: &str) -> String {
        let output = on(1, &format!("timeout 20 '{ZCOLL}' status {} {options}", self.pids[1])).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(
            output.status.success() && !text.contains(['\x1b']) && !text.contains("secret"),
            "{text}{:?}",
            output.stderr
        );
        text
    }

    /// The JSON, once it names these ranks in these words.
    fn held_up_by(&self, ranks: &[usize], words: &str) -> Value {
        let deadline = Instant::now() + Duration::from_secs(20);
        loop {
            std::thread::sleep(Duration::from_millis(700));
            let all: Value = serde_json::from_str(&self.status("--json")).unwrap();
            if all["holding_up"] == json!(ranks) && all["verdict"].as_str().unwrap().contains(words) {
                assert!(
                    (0..4)
                        .all(|rank| all["ranks"][rank]["pid"] == self.pids[rank] && all["ranks"][rank]["rank"] == rank)
                );
                return all;
            }
            assert!(Instant::now() < deadline, "{all}");
        }
    }

    /// Kills it, and returns what the ranks have said.
    fn end(&mut self) -> String {
        let mut said = String::new();
        self.ranks.iter_mut().for_each(|rank| _ = rank.kill());
        for mut rank in self.ranks.drain(..) {
            rank.wait().and_then(|_| rank.stderr.take().unwrap().read_to_string(&mut said)).unwrap();
        }
        said
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.end();
    }
}

fn chain() {
    let mut job = Job::start("chain", "ZCOLL_WARN_AFTER=600ms");
    let all = job.held_up_by(&[2], "has been outside any call");
    let field = |name| Value::from_iter((0..4).map(|rank| all["ranks"][rank][name].clone()));
    assert_eq!(field("call"), json!(["recv", "allreduce", null, "allreduce"]));
    assert_eq!(field("communicator"), json!(["world", NAME, null, NAME]));
    assert_eq!(field("waiting_for"), json!([[2], [0, 2], [], [0, 2]]));
    assert!((0..4).all(|rank| (0.4..25.0).contains(&all["ranks"][rank]["seconds"].as_f64().unwrap())), "{all}");
    assert!(std::env::var("CLUSTER_SSH").is_err() || field("host") == json!(["node0", "node1", "node2", "node0"]));
    let text = job.status("--calls 0");
    assert!(
        text.starts_with("Rank 2 on ") && text.contains("\n1,3 ") && text.contains("recv of up to 1 bytes from rank 2"),
        "{text}"
    );
    std::thread::sleep(Duration::from_secs(1));
    let said = job.end();
    assert!(
        said.matches("has waited 600ms").count() == 1
            && said.contains(&format!("(process {}) holds the job up", job.pids[2])),
        "{said}"
    );
}

fn circle() {
    Job::start("circle", "").held_up_by(&[0, 1], "circle");
}

fn polling() {
    let all = Job::start("polling", "").held_up_by(&[3], "has been outside any call");
    let field = |name| Value::from_iter((0..4).map(|rank| all["ranks"][rank][name].clone()));
    assert_eq!([field("call"), field("tag")], [json!(["probe", "recv", "recv", null]), json!([5, 5, 5, null])]);
}

fn stopped() {
    let job = Job::start("sums", "");
    for rank in [2, 1] {
        job.signal(rank, Signal::SIGSTOP);
        // Rank 1 is the one whose process id is given.
        let all = job.held_up_by(&[rank], "is stopped");
        assert!(all["ranks"][rank]["state"] == "stopped" && all["ranks"][0]["call"] == "allreduce", "{all}");
        job.signal(rank, Signal::SIGCONT);
    }
    std::thread::sleep(Duration::from_millis(300));
    assert!(!job.status("").contains("stopped"));
}

fn dead() {
    let job = Job::start("sums", "");
    job.signal(2, Signal::SIGKILL);
    assert_eq!(job.held_up_by(&[2], "is dead")["ranks"][2]["state"], "dead");
}

fn late() {
    let all = Job::start("late", "").held_up_by(&[3], "came last");
    assert!(all["late"][0]["rank"] == 3 && all["late"][0]["times"].as_u64() > Some(3), "{all}");
}

fn traced() {
    let folder = tempfile::tempdir().unwrap();
    let mut job = Job::start("late", &format!("ZCOLL_TRACE={}/new", folder.path().display()));
    std::thread::sleep(Duration::from_millis(1500));
    job.end();
    let text = shell(folder.path(), "truncate -s -5 new/*-1.* && zcoll trace new --plot").succeeds();
    assert!(text.lines().nth(1).unwrap().starts_with("Waiting for rank 3 ") && !text.contains("time of day"), "{text}");
    let read = |name| std::fs::read_to_string(folder.path().join("new").join(name)).unwrap();
    assert!(read("trace.svg").contains("waiting for rank 3"));
    let all: Value = serde_json::from_str(&read("trace.json")).unwrap();
    let sums = |pid| {
        all["traceEvents"].as_array().unwrap().iter().filter(move |it| it["name"] == "allreduce" && it["pid"] == pid)
    };
    let Value::Object(arguments) = &sums(1).next().unwrap()["args"] else { panic!("no arguments") };
    assert!(
        arguments["bytes"] == 8
            && arguments["communicator"] == NAME
            && arguments["algorithm"] != ""
            && arguments["path"] != ""
    );
    // No sum can end before the late rank has begun it, or begin after that rank's has ended.
    let times =
        |event: &Value| [event["ts"].as_f64().unwrap(), event["ts"].as_f64().unwrap() + event["dur"].as_f64().unwrap()];
    for pid in 1..4 {
        let mut pairs = sums(pid).map(times).zip(sums(4).map(times));
        assert!(pairs.clone().count() > 5 && pairs.all(|(own, late)| own[1] > late[0] - 5e3 && own[0] < late[1] + 5e3));
    }
}

fn run_scenarios() {
    for (name, scenario) in SCENARIOS {
        println!("{name}");
        scenario();
    }
}

#[test]
fn the_rank_that_holds_a_job_up_is_named_on_one_node() {
    if !was_rank() {
        let _turn = super::take_turn();
        run_scenarios();
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn the_rank_that_holds_a_job_up_is_named_across_network_namespaces() {
    if std::env::var("CLUSTER_SSH").is_err() {
        let (program, test) = (std::env::current_exe().unwrap(), std::thread::current().name().unwrap().to_owned());
        let cluster = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/cluster/netns-cluster");
        run(&format!("'{cluster}' --nodes 3 -- '{}' {test} --exact --ignored 1>&2", program.display())).succeeds();
    } else if !was_rank() {
        run_scenarios();
    }
}

#[test]
fn a_trace_that_cannot_be_written_stops_and_the_job_does_not() {
    if was_rank() {
        return;
    }
    let (_turn, folder) = (super::take_turn(), tempfile::tempdir().unwrap());
    let mut job = Job::start("late", &format!("ZCOLL_TRACE={}", folder.path().display()));
    // As on a full disk, the next write fails.
    job.held_up_by(&[3], "came last");
    run(&format!("prlimit --fsize=100 --pid {}", job.pids[0])).succeeds();
    job.held_up_by(&[3], "came last");
    assert_eq!(job.end().matches("stops its trace").count(), 1);
    let text = run("touch file; ZCOLL_TRACE=file/folder zcoll check -n 2 --cases 2 2>&1").succeeds();
    assert!(text.contains("stops its trace") && text.contains("0 failures"), "{text}");
}

/// Release c9b64c7 wrote these files, and printed these lines for them.
#[test]
fn a_trace_of_the_first_format_opens() {
    let samples = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/trace-1");
    let text = run(&format!("zcoll trace '{samples}' -o trace.json && grep -c '\"ph\":\"X\"' trace.json")).succeeds();
    assert_eq!(text, include_str!("../samples/trace-1/summary.txt"));
}

#[test]
fn what_is_no_job_and_no_trace_is_refused() {
    run("zcoll status $$").fails_with("is in no job");
    run("zcoll status 4194304").fails_with("there is no process");
    run("zcoll trace .").fails_with("has no trace");
    run("yes | head -c 999 >a.zcolltrace; zcoll trace .").fails_with("not a trace");
}
