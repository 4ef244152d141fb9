//! Bcast along a chain, a segment at a time. It wins when there are many more segments than ranks.
//!
//! Cost, for k segments: (p - 2 + k) (α + nβ / k).

use super::*;

pub fn cost(case: &Case) -> f64 {
    let pieces = case.work.segments(case.len());
    (case.size() + pieces.count() - 2) as f64 * case.net.send(pieces.get(0).len())
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (data, root) = (work.output, work.root);
    let (circle, pieces) = (Circle::new(runner, root), work.segments(data.len));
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
