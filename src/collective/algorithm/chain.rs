//! Bcast along a chain, a segment at a time. It wins when there are many more segments than ranks.
//!
//! Cost, for k segments: (p - 2 + k) (α + nβ / k).

use super::Circle;
use crate::collective::schedule::{Data, Pieces, Runner, Step};
use crate::error::Result;

pub async fn bcast(runner: &mut impl Runner, data: Data, root: usize, segment: usize) -> Result<()> {
    let (circle, pieces) = (Circle::new(runner, root), Pieces::new(data.len, segment, 1));
    for turn in 0..=pieces.count() {
        if let Some((_, range)) = pieces.lagging(turn, 0).filter(|_| circle.place > 0) {
            runner.post(Step::Receive { from: circle.rank(circle.place - 1), data: data.slice(range) });
        }
        if let Some((_, range)) = pieces.lagging(turn, 1).filter(|_| circle.place + 1 < circle.size) {
            runner.post(Step::Send { to: circle.rank(circle.place + 1), data: data.slice(range) });
        }
        runner.finish().await?;
    }
    Ok(())
}
