//! Which route a call takes, and which algorithm runs each stage of it.
//!
//! Every rank has to choose alike, so both go only by what all share: the call, the packed size, the op,
//! the topology and the settings that were checked at start-up.

use super::algorithm::network::*;
use super::algorithm::shared::*;
use super::medium::{Network, Runner, Shared};
use super::outline::Outline;
use super::pattern::{Pattern, Priced};
use super::route::Builder;
use super::schedule::Cut;
use super::topology::Team;
use super::work::{Case, Duty, NEVER, Work};
use crate::engine::Kind::*;
use crate::error::Result;
use crate::settings::Family;

/// The work of the only stage of a call whose ranks are all in one team with a board.
#[inline(always)]
pub(super) fn on_one_board<'a>(call: &'a Outline<'a>, team: &'a Team) -> Work<'a> {
    let (mut input, output) = (call.input.data, call.output.data);
    let (task, cut) = match call.kind {
        Barrier | Fence | Local | Close | Shrink | Allreduce => (Duty::Allreduce, Cut::Whole),
        Bcast => (Duty::Bcast, Cut::Whole),
        Reduce => (Duty::Reduce, Cut::Whole),
        ReduceScatter | ReduceScatterv => (Duty::ReduceScatter, call.input.cut(output.len)),
        Scan => (Duty::Scan, Cut::Whole),
        Exscan => (Duty::Exscan, Cut::Whole),
        Allgather | Allgatherv | Split => {
            input = call.own_block();
            (Duty::Allgather, call.output.cut(input.len))
        }
        Gather => (Duty::Gather, Cut::Each(input.len)),
        Gatherv => (Duty::Gatherv, Cut::Whole),
        Scatter => (Duty::Scatter, Cut::Each(output.len)),
        Scatterv => (Duty::Scatterv, Cut::Whole),
        Alltoall => (Duty::Alltoall, Cut::Whole),
        Alltoallv => (Duty::Alltoallv, Cut::Whole),
    };
    Work {
        task,
        team,
        place: call.rank,
        root: call.root,
        input,
        output,
        cut,
        call,
        is_slice: false,
        is_whole_call: true,
    }
}

/// The first row that fits gives the stages.
#[rustfmt::skip]
pub(super) fn route(to: &mut Builder) {
    let call = to.call;
    let (input, output) = (call.input.data.len, call.output.data.len);
    // In one team every rank has a board with all the others, or is a node of its own.
    let (one_team, one_node) = (to.is_one_team(), to.fits_one_board());
    let is_long = output > call.terms.longest_post();
    match call.kind {
        _ if call.size == 1                                              => to.alone(),
        _ if one_team && one_node                                        => to.one_board(),

        Barrier | Allreduce if one_team                                  => to.flat(Duty::Allreduce, Cut::Whole),
        Barrier | Allreduce | Fence | Local | Close | Shrink             => to.allreduce(),
        Bcast if one_team                                                => to.flat(Duty::Bcast, Cut::Whole),
        Bcast                                                            => to.bcast(),
        Reduce if one_team                                               => to.flat(Duty::Reduce, Cut::Whole),
        Reduce                                                           => to.reduce(),
        ReduceScatter | ReduceScatterv if to.suits_shares()              => to.reduce_shares(),
        ReduceScatter | ReduceScatterv if one_team && to.suits_pairs()   => to.flat(Duty::ReduceScatter, call.input.cut(output)),
        ReduceScatter | ReduceScatterv                                   => to.allreduce_and_keep(),
        Scan if one_team                                                 => to.flat(Duty::Scan, Cut::Whole),
        Exscan if one_team                                               => to.flat(Duty::Exscan, Cut::Whole),
        Scan | Exscan                                                    => to.scan(),

        Allgather | Allgatherv | Split if !(one_node && is_long)         => to.allgather(),
        _ if one_node                                                    => to.one_board(),
        Gather if to.suits_leaders(input)                                => to.gather(),
        Gather | Gatherv                                                 => to.flat(Duty::Gatherv, Cut::Whole),
        Scatter if to.suits_leaders(output)                              => to.scatter(),
        Scatter | Scatterv                                               => to.flat(Duty::Scatterv, Cut::Whole),
        Alltoall if to.suits_leaders(input / call.size)                  => to.alltoall(),
        Alltoall if to.suits_relays()                                    => to.flat(Duty::Relay, Cut::Whole),
        Alltoallv if to.is_measured()                                    => to.alltoallv(),
        _                                                                => to.flat(Duty::Alltoallv, Cut::Whole),
    }
}

/// Declares a medium's algorithms: for each its name, its file, its tasks, and its family for `ZCOLL_ALGORITHM`.
macro_rules! algorithms {
    ($medium:ident, |$handle:ident: $type:ty, $work:ident| $arguments:tt, $($name:ident $file:ident [$($task:ident)*] $family:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(super) enum $medium { $($name),* }

        impl $medium {
            #[cfg(all(test, feature = "cli"))]
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// The cheapest of the family nearest to `wanted`, or the first of equals, if any can do the work.
            #[inline(always)]
            pub fn pick(case: &Case, wanted: Family) -> Option<(Self, Priced)> {
                let mut best = None;
                $(if matches!(case.work.task, $(Duty::$task)|*) {
                    let priced = Priced::from($file::cost(&Case { algorithm: Self::$name as u8, ..*case }));
                    if priced.cost == 0.0 && wanted == Family::Auto {
                        return Some((Self::$name, priced));
                    }
                    let rank = (distance(wanted, Family::$family), priced.cost);
                    if priced.cost < NEVER && best.is_none_or(|(_, least)| rank < least) {
                        best = Some(((Self::$name, priced), rank));
                    }
                })*
                best.map(|best| best.0)
            }

            pub async fn run(self, $handle: $type, $work: &Work<'_>) -> Result<()> {
                match self {
                    $(Self::$name => $file::run $arguments.await,)*
                }
            }
        }
    };
}

impl OnBoard {
    #[inline(always)]
    pub fn choose(work: &Work) -> Self {
        match work.task {
            _ if single_round::is_best(work) => Self::SingleRound,
            Duty::Gatherv | Duty::Scatterv | Duty::Alltoallv => Self::Streams,
            _ => Self::cheapest(&Work { ..*work }),
        }
    }

    fn cheapest(work: &Work) -> Self {
        let case = Case { work, net: *work.call.terms.model, uplink: 0.0, algorithm: 0, allows_any_order: false };
        Self::pick(&case, Family::Auto).expect("some algorithm does each task").0
    }
}

/// A family that has no algorithm for a task gives way to the next, or else to the last before it.
#[inline]
fn distance(wanted: Family, family: Family) -> u8 {
    match (wanted as u8, family as u8) {
        _ if wanted == Family::Auto => 0,
        (wanted, family) if family >= wanted => family - wanted,
        (wanted, family) => 3 + wanted - family,
    }
}

algorithms! {
    OnBoard, |board: &mut impl Shared, work| (board, work),
    SingleRound single_round [Allreduce Reduce ReduceScatter Scan Exscan Bcast Gather Scatter Allgather Alltoall] Auto;
    ReadAll     read_all     [Allreduce Reduce Scan Exscan]     Auto;
    Shares      shares       [Allreduce Reduce ReduceScatter]   Auto;
    OwnBlock    own_block    [ReduceScatter]                    Auto;
    Relay       relay        [Scan Exscan]                      Auto;
    FanOut      fan_out      [Bcast]                            Auto;
    Collect     collect      [Allgather Gather]                 Auto;
    Deal        deal         [Scatter]                          Auto;
    Streams     streams      [Alltoall Alltoallv Gatherv Scatterv] Auto;
}

algorithms! {
    OnNetwork, |runner: &mut Runner<'_, impl Network>, work| (runner, work),
    Tree     tree      [Bcast Reduce Gather Scatter]      Latency;
    Doubling doubling  [Allreduce Reduce]                 Latency;
    Halving  halving   [Allreduce Reduce Bcast]           Bandwidth;
    Blocks   blocks    [Allgather ReduceShares]           Latency;
    Spread   spread    [Allgather ReduceShares]           Bandwidth;
    Ring     ring      [Allreduce ReduceShares Allgather] Ring;
    Pairwise pairwise  [ReduceScatter]                    Bandwidth;
    Prefix   prefix    [Scan Exscan]                      Latency;
    Columns  columns   [Scan Exscan]                      Bandwidth;
    Chain    chain     [Bcast Reduce]                     Ring;
    TwoTrees two_trees [Bcast Reduce]                     Ring;
    Cascade  cascade   [Scan Exscan]                      Ring;
    Direct   direct    [Swap Alltoallv Gatherv Scatterv]  Bandwidth;
    Bruck    bruck     [Swap]                             Latency;
    Relayed  relayed   [Relay]                            Bandwidth;
}

impl OnNetwork {
    /// The bytes that it needs in each spare, if its input has at most `len`.
    pub fn spare(self, work: &Work, pattern: Pattern, len: usize) -> usize {
        match (self, work.task) {
            (_, Duty::Bcast | Duty::Allgather) => 0,
            (Self::Tree, Duty::Reduce) => work.segments(len).get(0).len(),
            (Self::Doubling | Self::Halving, _) => levels::spare(work, pattern, len),
            (Self::Blocks, _) => blocks::spare(work, pattern),
            (Self::Spread, _) => spread::spare(work),
            (Self::Prefix, _) => prefix::spare(work, pattern, len),
            (Self::Columns, _) => columns::spare(work, pattern, len),
            (Self::Relayed, _) => relayed::spare(work),
            (Self::Chain | Self::TwoTrees | Self::Cascade, Duty::Reduce | Duty::Exscan) => len.min(stream::spare(work)),
            _ => 0,
        }
    }

    /// The most members that come together in one of its rounds, unless it is a stream.
    #[cfg(feature = "cli")]
    pub fn radix(self, work: &Work, pattern: Pattern) -> Option<usize> {
        match self {
            Self::Doubling | Self::Halving | Self::Blocks => Some(widest_round(work.team, pattern)),
            Self::Tree | Self::Prefix | Self::Bruck => Some(pattern.radix.max(pattern.groups) as usize),
            Self::Spread | Self::Columns | Self::Direct => Some(work.size()),
            _ => None,
        }
    }
}
