//! Scan and exscan by recursive multiplying: in each round a member takes in the runs of operands that end where its own
//! begins, one from each of several members. They win on short messages. Any radix that is a power of two gives the same bits.
//!
//! Cost, at radix k: log p / log k rounds of α + (k - 1) (nβ + nγ).

use super::operands::Operands;
use super::*;
use crate::collective::pattern::radices;

/// Each round's distance, and how many members at its multiples a member sends to at most. An exscan is a scan of the
/// operands moved up by one member, which its first round does on the way.
fn rounds(size: usize, radix: usize, task: Duty) -> impl Iterator<Item = (usize, usize)> {
    let first = usize::from(task == Duty::Exscan);
    let distances =
        std::iter::successors(Some(1), move |distance| Some(distance * radix).filter(|next| next + first < size));
    distances.map(move |distance| match distance {
        1 => (1, (radix - 1 + first).min(size - 1)),
        _ => (distance, (radix - 1).min((size - 1 - first) / distance)),
    })
}

/// The bytes that are dealt with at a time, so that the operands of a round fit a spare.
fn segment(spare: usize, radix: u32, task: Duty) -> usize {
    (spare / (radix as usize - usize::from(task == Duty::Scan))).max(1)
}

fn cost_of(problem: &Problem, pattern: Pattern) -> f64 {
    let segments = problem.len.div_ceil(segment(problem.segment, pattern.radix, problem.task)).max(1);
    let (mut time, mut peers) = (0.0, 0);
    for (distance, messages) in rounds(problem.size, pattern.radix as usize, problem.task) {
        let crossing: usize = (1..=messages).map(|nth| problem.leaving(nth * distance, false)).sum();
        time += problem.reducing(messages as f64, crossing as f64, problem.len.div_ceil(segments)).time();
        peers += (2 * messages).min(problem.size - 1);
    }
    problem.with_peers(segments as f64 * time, peers)
}

pub fn cost(case: &Case) -> Priced {
    let is_allowed =
        |problem: &Problem, radix: usize| radix.is_power_of_two() || radix >= problem.size || !problem.is_reproducible;
    let pattern = |radix| Pattern { radix: radix as u32, ..Pattern::default() };
    case.search(|problem| radices(problem.size).filter(move |&radix| is_allowed(&problem, radix)).map(pattern), cost_of)
}

fn segments(work: &Work, pattern: Pattern, len: usize) -> Pieces {
    Pieces::new(len, segment(work.call.terms.settings.segment, pattern.radix, work.task), work.call.unit)
}

pub fn spare(work: &Work, pattern: Pattern, len: usize) -> usize {
    segments(work, pattern, len).get(0).len() * (pattern.radix as usize - usize::from(work.task == Duty::Scan))
}

/// In an exscan, the first member's output is not touched.
pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (place, size, first) = (work.place, work.size(), usize::from(work.task == Duty::Exscan));
    for range in segments(work, runner.pattern, work.input.len).iter() {
        let (mut own, output) = (work.input.slice(range.clone()), work.output.slice(range));
        for (distance, most) in rounds(size, runner.pattern.radix as usize, work.task) {
            // The members before this one have no part in the round.
            let start = if distance == 1 { 0 } else { first };
            let Some(before) = place.checked_sub(start) else { break };
            let (targets, sources) = (most.min((size - 1 - place) / distance), most.min(before / distance));
            (1..=targets).for_each(|nth| runner.post(Step::Send { to: place + nth * distance, data: own }));
            let kept = (start == first).then_some((sources, own));
            // What is being sent cannot be reduced into as the operand comes, so the result moves between two places.
            let into = if own == output && targets > 0 && sources == 1 { Buf::Spare(1).first(own.len) } else { output };
            let (count, room, is_into_sent) =
                (sources + usize::from(kept.is_some()), Buf::Spare(0).first(0), targets > 0 && own == into);
            let operands = Operands { count, own: kept, into, room, is_into_sent, is_from_end: true };
            operands.receive(runner, (1..=sources).rev().map(|nth| place - nth * distance));
            runner.finish().await?;
            if sources > 0 {
                operands.combine(runner)?;
                own = into;
            }
        }
        if place >= first {
            runner.post(Step::Copy { to: output, from: own });
        }
    }
    Ok(())
}
