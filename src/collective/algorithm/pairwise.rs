//! Reduce-scatter in which each rank sends each share straight to its owner. It wins on long
//! messages. It needs a commutative op, and each rank combines in its own order.
//!
//! Cost: (p - 1) α + nβ + nγ.

use crate::collective::schedule::{Data, Runner, Step};
use crate::error::Result;

/// There are at least two ranks.
pub async fn reduce_scatter(runner: &mut impl Runner, output: Data) -> Result<()> {
    let (rank, size) = (runner.rank(), runner.size());
    for distance in 1..size {
        let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
        let own = if distance == 1 { Data::input_part(rank) } else { output };
        runner
            .round([
                Step::Fold { from, own, into: output, incoming_first: true },
                Step::Send { to, data: Data::input_part(to) },
            ])
            .await?;
    }
    Ok(())
}
