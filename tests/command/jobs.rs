//! `run`, `check` and `bench`, with a process for each rank.

use super::*;

fn check(command: &str) -> serde_json::Value {
    let summary: serde_json::Value = run(command).succeeds().parse().unwrap();
    assert!(summary["failures"] == 0 && summary["staged_bytes"].as_u64() > Some(0), "{command}: {summary}");
    assert!(summary["window_ops"].as_u64() > Some(0), "{command}: {summary}");
    summary
}

#[test]
fn check_passes_on_shared_memory() {
    for ranks in [1, 2, 3, 5] {
        let summary = check(&format!("zcoll check -n {ranks} --seed {ranks} --json"));
        assert!(summary["cases"] == 115 && (ranks == 1 || summary["zero_copy_bytes"].as_u64() > Some(0)));
    }
    check("zcoll check -n 16 --cases 46 --json");
}

#[test]
fn check_passes_with_buffers_on_the_stand_in_for_a_gpu() {
    let start = format!("{}/cuda-stand-in/build . && LD_LIBRARY_PATH=.", env!("CARGO_MANIFEST_DIR"));
    check(&format!("{start} zcoll check --gpu -n 2 --json"));
    check(&format!("{start} ZCOLL_TRANSPORT=tcp ZCOLL_RANKS_PER_NODE=2 zcoll check --gpu -n 3 --seed 2 --json"));
}

#[test]
fn check_passes_between_uneven_nodes_under_every_algorithm() {
    for (seed, algorithm) in ["latency", "bandwidth", "ring"].into_iter().enumerate() {
        let settings =
            format!("ZCOLL_TRANSPORT=tcp ZCOLL_RANKS_PER_NODE=2 ZCOLL_ALGORITHM={algorithm} ZCOLL_SEGMENT=20000");
        check(&format!("{settings} zcoll check -n 5 --seed {seed} --json"));
    }
    check("ZCOLL_TRANSPORT=tcp ZCOLL_REPRODUCIBLE=1 ZCOLL_EAGER_LIMIT=0 zcoll check -n 3 --json");
}

#[test]
fn check_survives_the_faults_that_it_causes() {
    for settings in ["", "ZCOLL_TRANSPORT=tcp"] {
        assert_eq!(check(&format!("{settings} zcoll check -n 3 --faults --cases 3 --json"))["faults_survived"], 9);
    }
}

#[test]
fn check_joins_a_launchers_job() {
    check("zcoll run -n 3 -- zcoll check --cases 10 --json");
    let torchrun = |rank| {
        format!(
            "RANK={rank} WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT={} zcoll check --cases 10 --json",
            20_000 + std::process::id() % 9000
        )
    };
    check(&format!("{} & sleep 0.2; {} && wait $!", torchrun(1), torchrun(0)));
}

#[test]
fn torchruns_ranks_share_a_key_in_their_home_that_a_stranger_lacks() {
    let folder = tempfile::tempdir().unwrap();
    let job = format!("WORLD_SIZE=6 MASTER_ADDR=localhost MASTER_PORT={}", 19_000 + std::process::id() % 900);
    let script = |body: &str| {
        let rank = format!("rank() {{ HOME=$PWD/$1 RANK=$2 {job} zcoll check --cases 2; }}");
        shell(folder.path(), &format!("mkdir -p ours theirs; {rank}; {body}"))
    };
    let outcome = script("for r in 0 1 2 3 4; do rank ours $r & done; rank theirs 5 && exit 1; rank ours 5; wait");
    assert!(outcome.err.contains("copy ~/.zcoll-job-key"), "{}", outcome.err);
    assert!(outcome.succeeds().contains("on 6 ranks"));
    assert_eq!(script("stat -c '%a %n' ours/.z*").succeeds(), "600 ours/.zcoll-job-key\n");
    script("ZCOLL_STARTUP_TIMEOUT=0.3 rank ours 0").fails_with("set ZCOLL_JOB_KEY");
    script("chmod 644 ours/.z*; rank ours 0").fails_with("mode 600");
    script("rank nowhere 0").fails_with("or set ZCOLL_JOB_KEY");
}

#[test]
fn a_launcher_is_waited_for_only_as_long_as_the_setting_says() {
    run("ZCOLL_STARTUP_TIMEOUT=0.5 zcoll run -n 2 -- bash -c '((PMI_RANK)) || exec zcoll check; exec sleep 1000'")
        .fails_with("not all ranks have come after 0.5 s");
}

#[test]
fn a_count_of_ranks_is_refused_under_a_launcher_that_has_several() {
    for command in ["check", "bench", "tune"] {
        run(&format!("zcoll run -n 3 -- zcoll {command} -n 3")).fails_with("leave out -n");
    }
    run("SLURM_STEP_NUM_TASKS=2 zcoll check -n 2").fails_with("SLURM_STEP_NUM_TASKS is 2");
    check("zcoll run -n 1 -- zcoll check -n 2 --cases 10 --json");
}

#[test]
fn torchruns_ranks_do_not_all_hold_a_connection_to_the_first() {
    let job = format!("WORLD_SIZE=150 MASTER_ADDR=localhost MASTER_PORT={}", 10_000 + std::process::id() % 9000);
    let rank = format!("{job} ZCOLL_TRANSPORT=tcp ZCOLL_WARN_AFTER=off zcoll check --require shm 2>&1");
    // The requirement ends each rank once the job has started.
    let said = run(&format!("ulimit -n 64; for rank in {{0..149}}; do RANK=$rank {rank} & done; wait")).succeeds();
    assert!(said.contains("tcp, 127.0.0.1, 150 ranks"), "{said}");
}

#[test]
fn check_passes_on_sharp_whatever_the_site_and_the_switches_refuse() {
    let counts = |settings: &str| {
        let library = sharp_stand_in::path();
        let summary = check(&format!("ZCOLL_TRANSPORT=tcp ZCOLL_UCC_LIBRARY={library} {settings} --cases 46 --json"));
        ["offloaded_calls", "refused_calls"].map(|name| summary[name].as_u64().unwrap())
    };
    let usual = counts("zcoll check -n 4");
    assert!(usual[0] > 0 && usual[1] > 0, "{usual:?}");
    // The first also switches off the reduction that checks each call.
    for settings in ["UCC_TL_SHARP_TUNE=allreduce:0-4k:0", "SHARP_STAND_IN=old", "SHARP_STAND_IN=uneven"] {
        let fewer = counts(&format!("{settings} zcoll check -n 4"));
        assert!(
            (1..usual[0]).contains(&fewer[0]) && fewer[0] + fewer[1] == usual[0] + usual[1],
            "{settings}: {fewer:?}"
        );
    }
    assert!(counts("UCC_TL_SHARP_MIN_TEAM_SIZE=2 ZCOLL_RANKS_PER_NODE=2 zcoll check -n 3")[0] > 0);
    assert_eq!(counts("UCC_TL_SHARP_TUNE=0 zcoll check -n 4"), [0, 0]);
}

#[test]
fn a_fallback_is_announced_once_and_fails_a_requirement() {
    let outcome = run("ZCOLL_PORT=255 ZCOLL_RANKS_PER_NODE=2 zcoll check -n 4 --require verbs");
    assert_eq!(outcome.err.matches("using TCP between nodes").count(), 1);
    outcome.fails_with("verbs is required, but the job uses tcp");
    run("ZCOLL_TRANSPORT=verbs ZCOLL_PORT=255 zcoll check -n 2").fails_with("or unset ZCOLL_TRANSPORT");
}

#[test]
fn a_launcher_that_cannot_connect_its_tasks_is_an_error() {
    run("SLURM_STEP_NUM_TASKS=4 zcoll check").fails_with("srun --mpi=pmi2");
    run("RANK=2 WORLD_SIZE=2 MASTER_ADDR=localhost zcoll check").fails_with("ranks count from 0");
    run("zcoll run -n 2 -- bash -c '((PMI_RANK)) || exec zcoll check'").fails_with("rank 1 ended before it joined");
}

#[test]
fn a_killed_rank_is_named_by_every_survivor_with_a_replay_command() {
    for settings in ["", "ZCOLL_TRANSPORT=tcp"] {
        let victim = "if ((PMI_RANK == 1)); then until [ -s started ]; do sleep 0.1; done && kill -9 $$ & fi";
        let outcome = run(&format!(
            "{settings} zcoll run -n 3 --keep-going -- bash -c '{victim}; exec zcoll check --cases 100000' >started"
        ));
        assert_eq!(outcome.err.matches("rank 1 of the job").count(), 2, "{}", outcome.err);
        outcome.fails_with("replay with the same settings: zcoll check --seed 1 --first");
    }
}

#[test]
fn run_labels_lines_binds_on_request_and_sets_pytorchs_variables() {
    let sorted = |command: &str| run(&format!("set -o pipefail; {command} | sort")).succeeds();
    let places = sorted("zcoll run -np 2 --label -- sh -c 'printf \"$RANK $LOCAL_RANK\"; printf \" $WORLD_SIZE\"'");
    assert_eq!(places, "[0] 0 0 2\n[1] 1 1 2\n");
    let masters = sorted("zcoll run -n 2 -- sh -c 'echo ${MASTER_ADDR:?}:${MASTER_PORT:?}'");
    assert_eq!(masters.lines().next(), masters.lines().nth(1));

    let cpus = "grep Cpus_allowed_list /proc/self/status";
    assert_eq!(sorted(&format!("zcoll run -n 2 --unbound -- {cpus}")), sorted(cpus).repeat(2));
    run("zcoll run -n 2 --label -- sh -c 'echo broken >&2; exit 3'").fails_with("] broken");
}

#[test]
fn run_ends_every_rank_when_one_fails_or_on_an_interrupt() {
    // The output stays open for as long as any `sleep` lives, so a survivor would run into the timeout.
    let failing = "zcoll run -n 3 -- bash -c '((PMI_RANK == 1)) && exit 7; sleep 1000; true' | cat; exit $PIPESTATUS";
    assert_eq!(run(failing).fails_with("rank 1 exited with status 7"), 7);
    let interrupted = "zcoll run -n 2 -- bash -c 'trap \"\" INT; ((PMI_RANK)) && kill -INT $PPID; sleep 1000; true' | cat; exit $PIPESTATUS";
    assert_eq!(run(interrupted).status, 130);
    run("zcoll run -n 2 -- no-such-program").fails_with("cannot start no-such-program as rank 0");
}

#[test]
fn run_binds_ranks_to_cpus_of_their_own_when_they_fit() {
    let allowed = |ranks| {
        run(&format!("zcoll run -n {ranks} -- grep Cpus_allowed_list /proc/self/status | sort -u | wc -l")).succeeds()
    };
    let cpus: usize = run("nproc").succeeds().trim().parse().unwrap();
    assert_eq!([allowed(cpus), allowed(cpus + 1)], [format!("{cpus}\n"), "1\n".into()]);
}

#[test]
fn bench_prints_a_checked_row_for_each_case() {
    let csv = run(
        "zcoll bench unpack bcast_typed allreduce_typed accumulate_typed --type 'vector(64,3,-5,f32)' --heap --csv",
    )
    .succeeds();
    let rows: Vec<Vec<_>> = csv.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(rows[0], ["suite", "case", "bytes", "ranks", "median_ns", "memcpy_ns"]);
    assert_eq!(
        rows[1..].iter().map(|row| row[..4].join(" ")).collect::<Vec<_>>(),
        [
            "unpack custom 768 1",
            "bcast_typed custom 768 2",
            "allreduce_typed custom 768 2",
            "accumulate_typed custom 768 2"
        ]
    );
    assert!(rows[1..].iter().flat_map(|row| &row[4..]).all(|time| time.parse::<f64>().unwrap() > 0.0));
    assert_eq!(
        run("ZCOLL_TRANSPORT=tcp ZCOLL_RANKS_PER_NODE=2 zcoll bench pairs -n 5 --csv").succeeds().lines().count(),
        1 + 3
    );
}

#[test]
fn bench_offload_times_each_usable_provider_and_needs_several_nodes() {
    let csv = run("ZCOLL_TRANSPORT=tcp zcoll bench offload -n 2 --csv").succeeds();
    assert!(csv.lines().filter(|line| line.starts_with("multicast,bcast,")).count() >= 6, "{csv}");
    run("zcoll bench offload -n 2").fails_with("providers work between nodes");
}

#[test]
fn bench_draws_a_plot_in_which_names_stay_text() {
    let svg =
        run(r"printf '<b>&\tf64\tf64\n' >l; zcoll bench pack bcast --layouts l --plot p.svg >/dev/null && cat p.svg")
            .succeeds();
    assert!(["&lt;b&gt;&amp;", "bcast", "memcpy", "GB/s", "<polyline"].iter().all(|part| svg.contains(part)), "{svg}");
    run("zcoll bench --plot missing/p.svg").fails_with("cannot write missing/p.svg");
}

#[test]
fn tune_writes_a_file_that_a_job_can_use_if_all_its_ranks_do() {
    let folder = tempfile::tempdir().unwrap();
    let run =
        |command: &str| shell(folder.path(), &format!("export ZCOLL_TRANSPORT=tcp ZCOLL_RANKS_PER_NODE=2; {command}"));
    let file = run("zcoll tune -n 3 -o t.toml >/dev/null && cat t.toml").succeeds();
    assert!(
        ["version = 1", "node_segment = ", "\nsegment = ", "switch_nodes = 2", "bcast_switches = ["]
            .iter()
            .all(|line| file.contains(line))
    );
    assert!(["\ndelay = \"", "\ngap = \"", "\nrate = \""].iter().all(|line| file.contains(line)), "{file}");
    run("ZCOLL_TUNING=t.toml zcoll check -n 3 --cases 23").succeeds();
    run("zcoll run -n 2 -- bash -c '((PMI_RANK)) && export ZCOLL_TUNING=t.toml; exec zcoll check'")
        .fails_with("ZCOLL_TUNING differs");
    let log = run("ZCOLL_ALLREDUCE_SWITCHES=0,0 ZCOLL_LOG=debug zcoll check -n 5 --cases 1").err;
    assert!(log.lines().any(|line| line.contains("allreduce of 7 u64") && line.contains("algorithm Ring")), "{log}");
}
