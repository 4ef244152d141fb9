//! Which route a call takes, and which algorithm runs each stage of it.
//!
//! Every rank has to choose alike, so both go only by what all share: the call, the packed size, the op,
//! the topology and the settings that were checked at start-up.

use super::algorithm::network::*;
use super::algorithm::shared::*;
use super::medium::{Network, Runner, Shared};
use super::route::Builder;
use super::work::{Case, Cut, NEVER, Task, Work};
use crate::engine::Kind::*;
use crate::error::Result;
use crate::settings::Family;

/// The first row that fits gives the stages.
#[inline]
pub(super) fn route(to: &mut Builder) {
    let call = to.call;
    let (input, output, is_one_team) = (call.input.data.len, call.output.data.len, to.is_one_team());
    match call.kind {
        _ if call.size == 1 => to.alone(),

        Barrier | Fence | Local | Close | Shrink | Allreduce if is_one_team && !to.ends_by_multicast() => {
            to.flat(Task::Allreduce, Cut::Whole)
        }
        Barrier | Fence | Local | Close | Shrink | Allreduce => to.allreduce(),
        Bcast if is_one_team => to.flat(Task::Bcast, Cut::Whole),
        Bcast => to.bcast(),
        Reduce if is_one_team => to.flat(Task::Reduce, Cut::Whole),
        Reduce => to.reduce(),
        ReduceScatter | ReduceScatterv if is_one_team && to.scatters_directly() => {
            to.flat(Task::ReduceScatter, to.cut_of(call.input, output))
        }
        ReduceScatter | ReduceScatterv => to.allreduce_and_keep(),
        Scan if is_one_team => to.flat(Task::Scan, Cut::Whole),
        Exscan if is_one_team => to.flat(Task::Exscan, Cut::Whole),
        Scan | Exscan => to.scan(),

        Allgather | Allgatherv | Split if to.is_one_board() && (is_one_team || output > call.terms.longest_post()) => {
            to.allgather_on_one_board()
        }
        Allgather | Allgatherv | Split => to.allgather(),
        Gather if to.is_one_board() => to.flat(Task::Gather, Cut::Each(input)),
        Gather if to.suits_leaders(input) => to.gather(),
        Gather | Gatherv => to.flat(Task::Gatherv, Cut::Whole),
        Scatter if to.is_one_board() => to.flat(Task::Scatter, Cut::Each(output)),
        Scatter if to.suits_leaders(output) => to.scatter(),
        Scatter | Scatterv => to.flat(Task::Scatterv, Cut::Whole),
        Alltoall if to.is_one_board() => to.flat(Task::Alltoall, Cut::Whole),
        Alltoall if to.suits_leaders(input / call.size) => to.alltoall(),
        Alltoallv if to.suits_leaders(0) => to.alltoallv(),
        Alltoall | Alltoallv => to.flat(Task::Alltoallv, Cut::Whole),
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

            /// The cheapest of the family nearest to `wanted`, with its cost.
            #[inline]
            pub fn pick(case: &Case, wanted: Family) -> (Self, f64) {
                let mut best = None;
                $(if matches!(case.work.task, $(Task::$task)|*) {
                    let cost = $file::cost(case);
                    let rank = (distance(wanted, Family::$family), cost);
                    if cost < NEVER && best.is_none_or(|(_, least)| rank < least) {
                        best = Some((Self::$name, rank));
                    }
                })*
                best.map(|(algorithm, (_, cost))| (algorithm, cost)).expect("some algorithm does each task")
            }

            #[inline(always)]
            pub async fn run(self, $handle: $type, $work: &Work<'_>) -> Result<()> {
                match self {
                    $(Self::$name => $file::run $arguments.await,)*
                }
            }
        }
    };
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
    ReadAll     read_all     [Allreduce Reduce Scan Exscan]     Auto;
    Shares      shares       [Allreduce Reduce ReduceScatter]   Auto;
    OwnBlock    own_block    [ReduceScatter]                    Auto;
    Relay       relay        [Scan Exscan]                      Auto;
    FanOut      fan_out      [Bcast]                            Auto;
    Collect     collect      [Allgather Gather]                 Auto;
    Deal        deal         [Scatter]                          Auto;
    SingleRound single_round [Alltoall]                         Auto;
    Streams     streams      [Alltoall Alltoallv Gatherv Scatterv] Auto;
}

algorithms! {
    OnNetwork, |network: &mut impl Network, work| (&mut Runner { network, work }, work),
    Doubling         doubling          [Allreduce]                         Latency;
    Tree             tree              [Reduce]                            Latency;
    Halving          halving           [Allreduce Reduce]                  Bandwidth;
    Ring             ring              [Allreduce ReduceShares Allgather]  Ring;
    Pairwise         pairwise          [ReduceScatter]                     Bandwidth;
    Prefix           prefix            [Scan Exscan]                       Latency;
    Binomial         binomial          [Bcast]                             Latency;
    ScatterAllgather scatter_allgather [Bcast]                             Bandwidth;
    Chain            chain             [Bcast]                             Ring;
    Dissemination    dissemination     [Allgather]                         Latency;
    Subtrees         subtrees          [Gather Scatter]                    Latency;
    Bruck            bruck             [Swap]                              Latency;
    Direct           direct            [Swap Alltoallv Gatherv Scatterv]   Bandwidth;
}
