//! Scan and exscan in two steps. Each of some members gets one slice of every operand, works out all prefixes of that, and
//! sends each member its own. They win on medium messages. They keep rank order, but bracket it otherwise than doubling does.
//!
//! Cost: 2α + 2nβ + nγ, and at least the time of 2 (p - 1) messages.

use super::*;

fn cost_of(problem: &Problem, pattern: Pattern) -> f64 {
    let (size, slices) = (problem.size, pattern.slices as usize);
    let (bytes, width) = (problem.len.div_ceil(slices), problem.team.first_rack().len());
    // A rack sends to the holders outside it, and those inside it hear from all others.
    let crossing = (width * slices * (size - width)) as f64 / size as f64;
    let steps =
        [Problem::reducing, Problem::round].map(|step| step(problem, (size - 1) as f64, crossing, bytes).time());
    let fits = size * bytes <= problem.segment && size > 2 && !problem.is_reproducible;
    if fits { problem.with_peers(steps[0] + steps[1], size - 1) } else { NEVER }
}

pub fn cost(case: &Case) -> Priced {
    let counts = |problem: Problem| [1, problem.full_messages(problem.len).min(problem.size), problem.size];
    case.search(
        |problem| counts(problem).into_iter().map(|it| Pattern { slices: it as u32, ..Pattern::default() }),
        cost_of,
    )
}

pub fn spare(work: &Work, pattern: Pattern, len: usize) -> usize {
    work.size() * even_block(len, work.call.unit, 0, pattern.slices as usize, 0).len()
}

/// In an exscan, the first member's output is not touched.
pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (&Work { place, input, output, .. }, size, slices) = (work, work.size(), runner.pattern.slices as usize);
    let range = |slice| even_block(input.len, work.call.unit, 0, slices, slice);
    // The holders are spread evenly over the tour, and so over the racks.
    let holder = |slice: usize| work.team.tour.place(slice * size / slices);
    let own = (0..slices).find(|&slice| holder(slice) == place).map(range);
    let theirs =
        (0..slices).map(|nth| (nth + 1 + place * slices / size) % slices).filter(|&slice| holder(slice) != place);
    let prefix = |of: usize, len: usize| Buf::Spare(0).first(len).shifted(of * len);
    // An exscan has no use for the last operand, and gives the first member nothing.
    let (first, operands) = if work.task == Duty::Exscan { (1, size - 1) } else { (0, size) };

    for slice in theirs.clone().filter(|_| place < operands) {
        runner.post(Step::Send { to: holder(slice), data: input.slice(range(slice)) });
    }
    if let Some(own) = &own {
        runner.post(Step::Copy { to: prefix(place, own.len()), from: input.slice(own.clone()) });
        let sources = work.others().filter(|&from| from < operands);
        sources.for_each(|from| runner.post(Step::Receive { from, data: prefix(from, own.len()) }));
    }
    runner.finish().await?;

    if let Some(own) = own {
        let prefix = |of| prefix(of, own.len());
        (1..operands).try_for_each(|of| runner.network.reduce(prefix(of), prefix(of - 1), prefix(of)))?;
        if place >= first {
            runner.post(Step::Copy { to: output.slice(own.clone()), from: prefix(place - first) });
        }
        work.others().filter(|&to| to >= first).for_each(|to| runner.post(Step::Send { to, data: prefix(to - first) }));
    }
    for slice in theirs.filter(|_| place >= first) {
        runner.post(Step::Receive { from: holder(slice), data: output.slice(range(slice)) });
    }
    runner.finish().await
}
