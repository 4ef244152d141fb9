//! Allgather by recursive multiplying, with every block in its final place from the start, and reduce-scatter as its
//! mirror image. They win unless blocks are long. In several rounds the reduce-scatter needs a commutative op.
//!
//! Cost, at radix k: log p / log k rounds of α and k - 1 messages, and nβ in all.

use super::groups::{Exchange, Groups, groupings};
use super::operands::Operands;
use super::*;

fn cost_of(problem: &Problem, pattern: Pattern) -> f64 {
    let (groups, reduces) = (Groups::new(problem.team, pattern), problem.task == Duty::ReduceShares);
    let (mean, mut time, mut peers) = (problem.len as f64 / problem.size as f64, 0.0, 0);
    for round in 0..groups.rounds {
        let (messages, crossing) = (groups.load(round, 0), groups.crossing(round, problem.size));
        let longest = mean * (problem.size.div_ceil(groups.count(round)) as f64 + problem.skew - 1.0);
        if reduces && (messages * longest > problem.segment as f64 || (groups.rounds > 1 && !problem.allows_any_order))
        {
            return NEVER;
        }
        let each = if reduces { Problem::reducing } else { Problem::round };
        (time, peers) = (time + each(problem, messages, crossing, longest as usize).time(), peers + messages as usize);
    }
    problem.with_peers(time, peers)
}

pub fn cost(case: &Case) -> Priced {
    case.search(|problem| groupings(problem.team, Grouping::Even), cost_of)
}

/// The blocks of a child.
fn blocks(work: &Work, exchange: Exchange, whole: Data, child: usize) -> Data {
    let places = exchange.span(child);
    whole.slice(work.start(places.start)..work.start(places.end))
}

/// What a member reduces in a round: its own child's blocks, from every member that it would serve in an allgather.
fn operands(work: &Work, exchange: Exchange, from: Data) -> Operands {
    let before = exchange.clients().filter(|&client| client < work.place).count();
    let [own, into] = [from, work.output].map(|whole| blocks(work, exchange, whole, exchange.own));
    Operands::new(exchange.clients().count() + 1, (before, own), into, Buf::Spare(0).first(0))
}

pub fn spare(work: &Work, pattern: Pattern) -> usize {
    let groups = &Groups::new(work.team, pattern);
    let needed =
        |round| operands(work, Exchange::new(groups, round, 0, &groups.path(work.place)), work.input).room_needed();
    (0..groups.rounds).map(needed).max().unwrap_or(0)
}

/// The partial sums of a reduce-scatter lie in the output.
pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let groups = &Groups::new(work.team, runner.pattern);
    let path = &groups.path(work.place);
    for step in 0..groups.rounds {
        if work.task == Duty::Allgather {
            let exchange = Exchange::new(groups, step, 0, path);
            let of = |child| blocks(work, exchange, work.output, child);
            let data = of(exchange.own);
            exchange.clients().for_each(|to| runner.post(Step::Send { to, data }));
            exchange
                .others()
                .for_each(|child| runner.post(Step::Receive { from: exchange.server(child), data: of(child) }));
            runner.finish().await?;
        } else {
            let (exchange, from) = (
                Exchange::new(groups, groups.rounds - 1 - step, 0, path),
                if step == 0 { work.input } else { work.output },
            );
            for child in exchange.others() {
                runner.post(Step::Send { to: exchange.server(child), data: blocks(work, exchange, from, child) });
            }
            let (operands, is_before) = (operands(work, exchange, from), |&client: &usize| client < work.place);
            operands.receive(
                runner,
                exchange.clients().filter(is_before).chain(exchange.clients().filter(|it| !is_before(it))),
            );
            runner.finish().await?;
            operands.combine(runner)?;
        }
    }
    Ok(())
}
