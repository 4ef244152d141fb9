//! Bcast down a binomial tree. It wins on short messages, and on two ranks.
//!
//! Cost: ⌈log p⌉ (α + nβ).

use super::*;

pub fn cost(case: &Case) -> f64 {
    let (net, len, rounds) = (case.net, case.len(), case.size().next_power_of_two().ilog2());
    if len <= net.eager {
        net.eager_tree(case.size(), rounds as usize * len)
    } else {
        f64::from(rounds) * net.send(len)
    }
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (data, root) = (work.output, work.root);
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
