//! Bcast down a binomial tree. It wins on short messages, and on two ranks.
//!
//! Cost: ⌈log p⌉ (α + nβ).

use super::Circle;
use crate::collective::schedule::{Data, Runner, Step};
use crate::error::Result;

pub async fn bcast(runner: &mut impl Runner, data: Data, root: usize) -> Result<()> {
    let circle = Circle::new(runner, root);
    if circle.place > 0 {
        runner.round([Step::Receive { from: circle.rank(circle.place - circle.reach()), data }]).await?;
    }
    // One at a time, so that the largest subtree gets the whole link and starts first.
    for distance in circle.children() {
        runner.round([Step::Send { to: circle.rank(circle.place + distance), data }]).await?;
    }
    Ok(())
}
