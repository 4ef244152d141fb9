//! `zcoll plan`: the stages of a call on a cluster of any shape, and what they cost in the simulator.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use zcoll::{ClusterShape, Forecast};

use crate::args;

#[derive(clap::Args)]
pub struct Args {
    /// Such as allreduce, bcast or alltoall
    collective: String,
    /// The number of nodes
    #[arg(long, value_parser = args::number)]
    nodes: usize,
    /// The ranks on each
    #[arg(long, value_name = "RANKS", value_parser = args::number)]
    ranks_per_node: usize,
    /// The message, such as 8 or 16MiB. In the gathers, scatters and alltoalls it is one rank's block
    #[arg(long, value_name = "SIZE", value_parser = args::bytes)]
    bytes: Option<usize>,
    /// The equally good ports of each node
    #[arg(long, default_value = "1", value_parser = args::number)]
    rails: usize,
    /// The racks, over which the nodes are dealt in turn
    #[arg(long, default_value = "1", value_parser = args::number)]
    racks: usize,
    /// A port's rate, such as 100Mb/s or 200G [default: 100G, or 10G with ZCOLL_TRANSPORT=tcp]
    #[arg(long, value_parser = rate)]
    rate: Option<f64>,
    /// The rate of a rack's link to the others, on each rail [default: a port's]
    #[arg(long, value_name = "RATE", value_parser = rate)]
    uplink: Option<f64>,
    /// How long a short message takes from node to node, such as 1.3us [default: 1.5us, or 25us with ZCOLL_TRANSPORT=tcp]
    #[arg(long, value_name = "TIME", value_parser = time)]
    delay: Option<Duration>,
    /// The least time between two messages on a link [default: 250ns, or 3us with ZCOLL_TRANSPORT=tcp]
    #[arg(long, value_name = "TIME", value_parser = time)]
    gap: Option<Duration>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn rate(text: &str) -> Result<f64> {
    zcoll::parse_rate(text).map_err(|allowed| anyhow::anyhow!("give {allowed}"))
}

fn time(text: &str) -> Result<Duration> {
    zcoll::parse_short_time(text).map_err(|allowed| anyhow::anyhow!("give {allowed}"))
}

/// Makes `reduce_scatter` of `ReduceScatter`, `Reduce-Scatter` or `MPI_Reduce_scatter`.
fn plain(name: &str) -> String {
    let letters = |name: &str| name.trim().to_ascii_lowercase().trim_start_matches("mpi_").replace(['_', '-', ' '], "");
    Forecast::collectives().into_iter().find(|known| letters(known) == letters(name)).unwrap_or(name).to_owned()
}

pub fn main(args: &Args) -> Result<()> {
    let &Args { nodes, ranks_per_node: per_node, rails, racks, rate, uplink, delay, gap, .. } = args;
    let (collective, shape) =
        (plain(&args.collective), ClusterShape { nodes, per_node, rails, racks, rate, uplink, delay, gap });
    let bytes = match args.bytes {
        None if collective != "barrier" => anyhow::bail!("give the size of the message, as in --bytes 1MiB"),
        bytes => bytes.unwrap_or(0),
    };
    let plan = Forecast::new(&collective, shape, bytes, zcoll::Settings::from_env()?)?;
    let ([latency, network, cores], time) = (plan.bounds.map(|bound| bound / 1e3), plan.time / 1e3);
    let (bound, out) = (latency.max(network).max(cores), &mut std::io::stdout().lock());
    if args.json {
        let stage = |it: &zcoll::StageShown| json!({"medium": it.medium, "ranks": it.ranks, "task": it.task, "algorithm": it.algorithm, "radix": it.radix, "pieces": it.pieces, "bytes": it.bytes});
        let report = json!({
            "collective": collective,
            "nodes": args.nodes,
            "ranks_per_node": args.ranks_per_node,
            "rails": args.rails,
            "racks": args.racks,
            "bytes": bytes,
            "stages": plan.stages.iter().map(stage).collect::<Vec<_>>(),
            "segments": plan.segments,
            "leaders_per_node": plan.leaders,
            "modelled_us": time,
            "bound_us": bound,
            "latency_bound_us": latency,
            "network_bound_us": network,
            "core_bound_us": cores,
            "rounds": plan.rounds,
            "most_posts_read": plan.most_posts_read,
            "shortest_share": plan.shortest_share,
            "queue_pairs_per_node": plan.queue_pairs_per_node,
            "locked_bytes_per_rank": plan.locked_bytes_per_rank,
        });
        return Ok(writeln!(out, "{report}")?);
    }
    writeln!(out, "medium    ranks  task           algorithm    radix pieces        bytes")?;
    for it @ zcoll::StageShown { medium, ranks, task, algorithm, bytes, .. } in &plan.stages {
        let [radix, pieces] =
            [it.radix, it.pieces].map(|count| count.map(|count| count.to_string()).unwrap_or_default());
        writeln!(out, "{medium:8} {ranks:6}  {task:14} {algorithm:12} {radix:>5} {pieces:>6} {bytes:12}")?;
    }
    let ratio = if bound > 0.0 { format!(", {:.2} times the bound", time / bound) } else { String::new() };
    let facts = [
        ("segments", plan.segments.to_string()),
        ("leaders a node", plan.leaders.to_string()),
        ("modelled time", format!("{time:.1} us{ratio}")),
        (
            "bound",
            format!(
                "{bound:.1} us (latency {latency:.1}, network bandwidth {network:.1}, a core's bandwidth {cores:.1})"
            ),
        ),
        ("rounds", plan.rounds.to_string()),
        ("most posts read", plan.most_posts_read.to_string()),
        ("queue pairs a node", plan.queue_pairs_per_node.to_string()),
        ("locked a rank", format!("{} KiB", plan.locked_bytes_per_rank >> 10)),
    ];
    writeln!(out)?;
    Ok(facts.iter().try_for_each(|(name, value)| writeln!(out, "{name:19} {value}"))?)
}
