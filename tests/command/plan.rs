//! `zcoll plan`.

use serde_json::Value;

use crate::run;

fn plan(call: &str) -> Value {
    serde_json::from_str(&run(&format!("zcoll plan {call} --json")).succeeds()).unwrap()
}

#[test]
fn a_short_alltoall_on_fat_nodes_needs_few_queue_pairs_and_a_long_one_a_pair_a_rank_for_each_node() {
    let short = plan("alltoall --nodes 16 --ranks-per-node 16 --bytes 8");
    assert_eq!(short["queue_pairs_per_node"].as_u64().map(|pairs| pairs < 16), Some(true), "{short}");
    assert!(short["locked_bytes_per_rank"].as_u64().unwrap() <= 8 << 20, "{short}");
    assert_eq!(plan("alltoall --nodes 4 --ranks-per-node 4 --bytes 1MiB")["queue_pairs_per_node"], 4 * 3);
}

#[test]
fn a_longer_delay_widens_the_rounds_and_a_longer_gap_narrows_them() {
    let call = "allreduce --nodes 64 --ranks-per-node 1 --bytes 8";
    let radix = |times| plan(&format!("{call} {times}"))["stages"][0]["radix"].as_u64().unwrap();
    assert_eq!(["--delay 1us --gap 1us", "--delay 1.25µs --gap 125ns"].map(radix), [2, 8]);
    let by_settings = run(&format!("ZCOLL_DELAY=1us ZCOLL_GAP=1us zcoll plan {call}")).succeeds();
    assert_eq!(by_settings, run(&format!("zcoll plan {call} --delay 1us --gap 1us")).succeeds());
    run(&format!("zcoll plan {call} --delay 5000")).fails_with("a time with a unit");
}

#[test]
fn more_rails_shorten_a_long_call() {
    for collective in ["allreduce", "bcast"] {
        let call = format!("{collective} --nodes 4 --ranks-per-node 8 --bytes 32MiB");
        let time = |rails| plan(&format!("{call} --rails {rails}"))["modelled_us"].as_f64().unwrap();
        assert!(time(4) < time(1), "{call}");
    }
}

#[test]
fn a_plan_takes_the_names_of_mpi_and_says_what_is_wrong_with_a_shape() {
    let shape = "--nodes 3 --ranks-per-node 2 --bytes 1k";
    assert_eq!(plan(&format!("MPI_Reduce_scatter {shape}")), plan(&format!("reduce_scatter {shape}")));
    assert!(run(&format!("zcoll plan bcast {shape}")).succeeds().contains("modelled time"));
    run(&format!("zcoll plan allreduse {shape}")).fails_with("take one of barrier, bcast, allreduce");
    run(&format!("zcoll plan bcast {shape} --rails 9")).fails_with("1 to 8 rails");
    run("zcoll plan bcast --nodes 0 --ranks-per-node 2 --bytes 8").fails_with("1 to 8192 nodes");
    run("zcoll plan bcast --nodes 2 --ranks-per-node 2").fails_with("--bytes");
}
