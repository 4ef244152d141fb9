//! What `zcoll plan` shows: one call's stages, and what they come to in the simulator.

use std::time::Duration;

use super::*;
use crate::collective::route::Method;
use crate::error::refuse;
use crate::settings::Transport;

const MOST_NODES: usize = 8192;
const MOST_RANKS_PER_NODE: usize = 1024;
const MOST_RANKS: usize = 65536;
/// Every pair of ranks may have a message.
const MOST_RANKS_IN_ALLTOALL: usize = 8192;
/// Of all ranks' buffers together.
const MOST_BYTES: usize = 1 << 43;

pub(super) const KINDS: [Kind; 16] = {
    use Kind::*;
    [
        Barrier,
        Bcast,
        Allreduce,
        Reduce,
        ReduceScatter,
        ReduceScatterv,
        Scan,
        Exscan,
        Gather,
        Gatherv,
        Scatter,
        Scatterv,
        Allgather,
        Allgatherv,
        Alltoall,
        Alltoallv,
    ]
};

/// One of rank 0's stages.
pub struct StageShown {
    /// `local`, `board` or `network`.
    pub medium: &'static str,
    /// The members of its team.
    pub ranks: usize,
    /// What the team does.
    pub task: String,
    /// How it does that.
    pub algorithm: String,
    /// The most members that come together in a round, where it has rounds.
    pub radix: Option<usize>,
    /// The pieces whose rounds overlap, unless it is a stream.
    pub pieces: Option<usize>,
    /// Its longer side, in the first segment.
    pub bytes: usize,
}

/// Times are in nanoseconds.
pub struct Forecast {
    /// In the order in which a segment goes through them.
    pub stages: Vec<StageShown>,
    /// How often they run.
    pub segments: usize,
    /// The ranks of a node that talk to other nodes.
    pub leaders: usize,
    /// When the last rank has finished.
    pub time: f64,
    /// The least times that the network's latency, its bandwidth and a core's bandwidth allow.
    pub bounds: [f64; 3],
    /// The longest chain of posts and messages in which each waits for the last.
    pub rounds: usize,
    /// By any one rank.
    pub most_posts_read: usize,
    /// The fewest bytes that a rank has reduced from the posts of one round.
    pub shortest_share: Option<usize>,
    /// On the node with the most.
    pub queue_pairs_per_node: usize,
    /// For queues and staging, on the rank with the most.
    pub locked_bytes_per_rank: usize,
}

/// The cluster that a call is planned for.
#[derive(Clone, Copy)]
pub struct ClusterShape {
    /// How many nodes it has.
    pub nodes: usize,
    /// The ranks on each.
    pub per_node: usize,
    /// The ports of each.
    pub rails: usize,
    /// The nodes are dealt over so many racks in turn.
    pub racks: usize,
    /// The Gb/s of a port, unless it is the transport's usual one.
    pub rate: Option<f64>,
    /// The Gb/s of each rail of a rack's uplink, unless it is a port's.
    pub uplink: Option<f64>,
    /// How long the shortest message takes, unless it is the usual time.
    pub delay: Option<Duration>,
    /// The least time between two messages on a link, likewise.
    pub gap: Option<Duration>,
}

/// The share of a call's bytes that has to leave one of so many equal groups, which have `ranks` each.
fn leaving(kind: Kind, groups: usize, ranks: usize) -> f64 {
    use Kind::*;
    let elsewhere = 1.0 - 1.0 / groups as f64;
    match kind {
        Allreduce => 2.0 * elsewhere,
        Bcast | Reduce | Scan | Exscan => elsewhere.ceil(),
        Alltoall | Alltoallv => elsewhere * ranks as f64,
        _ => elsewhere,
    }
}

/// The least time in which one node's word reaches all, if each that has it tells another on every rail in every gap.
fn spreading(nodes: usize, rails: usize, model: Model) -> f64 {
    // Times that are not negative order as their bits do.
    let mut sends = BinaryHeap::from(vec![Reverse(0u64); rails]);
    (1..nodes).fold(0.0, |_, _| {
        let sent = sends.pop().map_or(0.0, |Reverse(bits)| f64::from_bits(bits));
        let next = std::iter::repeat_n(sent + model.latency, rails).chain([sent + model.per_message]);
        sends.extend(next.map(|time| Reverse(time.to_bits())));
        sent + model.latency
    })
}

/// The times under which no algorithm can get. `model` has the rate of one port.
fn bounds(call: &Outline, model: Model, shape: ClusterShape) -> [f64; 3] {
    let ClusterShape { nodes, per_node, rails, racks, uplink, .. } = shape;
    use Kind::*;
    let len = call.input.data.len.max(call.output.data.len) as f64;
    let (others, arithmetic) = (1.0 - 1.0 / per_node as f64, (1.0 - 1.0 / call.size as f64) * model.per_reduced_byte);
    // What a core must do to a byte, on average.
    let per_byte = match call.kind {
        // All but one of a node's operands are posted. So is the result, which all but one rank then unpack.
        Allreduce => arithmetic + (others + others.ceil()) * PER_COPIED_BYTE,
        ReduceScatter | ReduceScatterv | Reduce | Scan | Exscan => arithmetic + others * PER_COPIED_BYTE,
        Bcast => others.ceil() * PER_COPIED_BYTE,
        _ => PER_COPIED_BYTE / nodes as f64,
    };
    let of_rack = leaving(call.kind, racks, call.size / racks) * model.with_ports(uplink, 1).per_byte;
    let crossing = of_rack.max(leaving(call.kind, nodes, per_node) * model.per_byte);
    let latency = if nodes > 1 { spreading(nodes, rails, model) } else { others.ceil() * POST_LATENCY };
    [latency, len * crossing / rails as f64, len * per_byte]
}

impl Forecast {
    /// The names of the collectives.
    pub fn collectives() -> [&'static str; KINDS.len()] {
        KINDS.map(Kind::name)
    }

    /// Simulates a call in which each rank has `bytes`, or has that many for each rank.
    pub fn new(collective: &str, shape: ClusterShape, bytes: usize, settings: Settings) -> Result<Self> {
        let ClusterShape { nodes, per_node, rails, racks, rate, uplink, delay, gap } = shape;
        let Some(kind) = KINDS.into_iter().find(|kind| kind.name() == collective) else {
            refuse!(Argument, "there is no collective `{collective}`; take one of {}", Self::collectives().join(", "));
        };
        let is_alltoall = matches!(kind, Kind::Alltoall | Kind::Alltoallv);
        let (size, most) =
            (nodes.saturating_mul(per_node), if is_alltoall { MOST_RANKS_IN_ALLTOALL } else { MOST_RANKS });
        let counts = [
            ("nodes", nodes, MOST_NODES),
            ("ranks a node", per_node, MOST_RANKS_PER_NODE),
            ("ranks", size, most),
            ("rails", rails, 8),
            ("racks", racks, nodes),
        ];
        if let Some((what, count, most)) = counts.into_iter().find(|&(_, count, most)| !(1..=most).contains(&count)) {
            refuse!(Argument, "{collective} is simulated on 1 to {most} {what}, and not on {count}");
        }
        let model = if settings.transport == Transport::Tcp { Model::STREAMS } else { Model::REMOTE_MEMORY };
        let model = model.with_times(delay.or(settings.delay), gap.or(settings.gap));
        // A rank keeps to one rail only on verbs, and only if its node has a rank for each.
        let stripes = if model.moves_memory && per_node >= rails { 1 } else { rails };
        let port = model.with_ports(rate.or(settings.port_rate(stripes)), 1);
        let (sites, model) =
            (Vec::from_iter((0..size).map(|rank| (rank / per_node) as u32)), port.with_ports(None, stripes));
        let cluster =
            Cluster::new(&sites, (rails / stripes) as u32, settings, model).in_racks(|node| node % racks as u32);
        let cluster = Cluster { per_uplink_byte: port.with_ports(uplink, stripes).per_byte, ..cluster };
        let is_reduction = matches!(
            kind,
            Kind::Allreduce | Kind::Reduce | Kind::ReduceScatter | Kind::ReduceScatterv | Kind::Scan | Kind::Exscan
        );
        let (bytes, unit) = (
            if kind == Kind::Barrier { 0 } else { bytes },
            if is_reduction { 1 << bytes.trailing_zeros().min(3) } else { 1 },
        );
        let blocks = cluster.outline(kind, 0, 1, 1);
        let most = MOST_BYTES / size / blocks.input.data.len.max(blocks.output.data.len);
        // A short segment costs the simulator as much as a long one.
        let most = (most / (SLOT / cluster.settings.segment).max(1)).min(1 << 36);
        if bytes > most {
            refuse!(
                Argument,
                "on {size} ranks, {collective} is simulated with up to {most} bytes; give fewer bytes or ranks"
            );
        }
        let call = |rank| cluster.outline(kind, rank, bytes, unit);
        let ranks = simulate(&cluster, |_| Default::default(), call);

        let (route, first, end) = (&ranks[0].route, call(0), end_of(&ranks));
        let shown = |stage: &crate::collective::route::Stage| {
            let work = route.work(stage, 0, &first, &cluster.topology);
            let (medium, ranks, task) = match stage.method {
                Method::Local(_) => ("local", 1, "Copy".into()),
                Method::OnBoard(_) => ("board", work.size(), format!("{:?}", work.task)),
                Method::OnNetwork(..) => ("network", work.size(), format!("{:?}", work.task)),
            };
            let radix = if let Method::OnNetwork(it, _) = stage.method { it.radix(&work, stage.pattern) } else { None };
            StageShown {
                radix,
                pieces: radix.map(|_| {
                    if stage.pattern.piece > 0 { work.input.len.div_ceil(stage.pattern.piece).max(1) } else { 1 }
                }),
                medium,
                ranks,
                task,
                algorithm: stage.method.name(),
                bytes: work.input.len.max(work.output.len),
            }
        };
        let pairs = |node: &[Rank]| node.iter().map(|rank| stripes * rank.port.peers()).collect::<Vec<_>>();
        let pairs: Vec<_> =
            ranks.chunks(per_node).map(pairs).filter(|_| cluster.settings.transport != Transport::Tcp).collect();
        let most_pairs = pairs.iter().flatten().max().filter(|_| nodes > 1);
        Ok(Self {
            stages: route.stages.iter().map(shown).collect(),
            segments: route.segments.count(),
            leaders: ranks[..per_node].iter().filter(|rank| rank.port.peers() > 0).count(),
            time: end.time,
            bounds: if size == 1 { [0.0; 3] } else { bounds(&first, port, shape) },
            rounds: end.rounds,
            most_posts_read: ranks.iter().map(|rank| rank.posts_read).max().unwrap_or(0),
            shortest_share: ranks.iter().filter_map(|rank| rank.shortest_share).min(),
            queue_pairs_per_node: pairs.iter().map(|node| node.iter().sum()).max().unwrap_or(0),
            locked_bytes_per_rank: most_pairs
                .map_or(0, |&pairs| crate::transport::verbs::locked_for(size - per_node, pairs)),
        })
    }
}
