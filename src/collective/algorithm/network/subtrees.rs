//! Gather and scatter along a binomial tree whose subtrees are runs of places, so each message is one range.
//! It wins on short blocks, and the root talks to only ⌈log p⌉ others.
//!
//! Cost: ⌈log p⌉ α + nβ.

use super::*;

pub fn cost(case: &Case) -> f64 {
    case.net.eager_tree(case.size(), case.len())
}

/// Every member works in the whole.
pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (&Work { place, root, .. }, size, whole) = (work, work.size(), work.whole());
    let own = whole.slice(work.block(place));
    // The member that speaks for the aligned run of `width` places around one.
    let head = |place: usize, width: usize| if place / width == root / width { root } else { place - place % width };
    let step = |width: usize| {
        let other = (place ^ width) & !(width - 1);
        if head(place, width) != place || other >= size {
            return None;
        }
        let (peer, is_parent) = (head(other, width), head(place, 2 * width) == place);
        let first = if is_parent { other } else { other ^ width };
        let data = whole.slice(work.start(first)..work.start(size.min(first + width)));
        Some(if is_parent == (work.task == Duty::Gather) {
            Step::Receive { from: peer, data }
        } else {
            Step::Send { to: peer, data }
        })
    };
    if work.task == Duty::Gather {
        runner.post(Step::Copy { to: own, from: work.input });
    }
    let levels = size.next_power_of_two().ilog2();
    for level in 0..levels {
        if let Some(step) = step(1 << if work.task == Duty::Gather { level } else { levels - 1 - level }) {
            runner.round([step]).await?;
        }
    }
    if work.task == Duty::Scatter {
        runner.post(Step::Copy { to: work.output, from: own });
    }
    Ok(())
}
