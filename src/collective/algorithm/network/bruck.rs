//! Bruck's alltoall: each round takes one digit of every block's distance, and a member passes on together the blocks that
//! have the same. It wins when there are many members and the blocks are short. With equal racks the first digit can be
//! the rack, so that no block crosses an uplink twice.
//!
//! Cost, at radix k: log p / log k rounds of α and k - 1 messages, with nβ sent and n copied in each.

use super::*;
use crate::collective::pattern::radices;
use crate::collective::topology::Team;

/// The weight and the radix of each digit. The first radix is in the pattern's `groups`.
fn digits(size: usize, pattern: Pattern) -> impl Iterator<Item = (usize, usize)> {
    let next = move |&(weight, radix): &(usize, usize)| {
        Some((weight * radix, pattern.radix as usize)).filter(|it| it.0 < size)
    };
    std::iter::successors(Some((1, pattern.groups as usize)), next)
}

/// By racks, positions go round the racks in turn.
fn place(team: &Team, pattern: Pattern, position: usize) -> usize {
    let (tour, position) = (&team.tour, position % team.members.len());
    if pattern.grouping == Grouping::Racks {
        tour.place(tour.group(position).start + position / tour.groups())
    } else {
        position
    }
}

fn cost_of(problem: &Problem, pattern: Pattern) -> f64 {
    let (size, mut time, mut peers) = (problem.size, 0.0, 0);
    for (weight, radix) in digits(size, pattern) {
        let messages = radix.min(size.div_ceil(weight)) - 1;
        let crossing = match pattern.grouping {
            Grouping::Racks => usize::from(weight == 1) * messages * problem.team.tour.widest,
            _ => (1..=messages).map(|digit| problem.leaving(digit * weight, true)).sum(),
        };
        let copies = problem.len as f64 * problem.net.per_reduced_byte;
        time += problem.round(messages as f64, crossing as f64, problem.len / (messages + 1)).time() + copies;
        peers += 2 * messages;
    }
    problem.with_peers(time, peers.min(size - 1))
}

fn patterns(problem: Problem) -> impl Iterator<Item = Pattern> {
    let tour = &problem.team.tour;
    let by_rack =
        (problem.team.spans_racks && tour.narrowest == tour.widest).then_some((Grouping::Racks, tour.groups()));
    let firsts = by_rack.into_iter().chain(radices(problem.size).map(|first| (Grouping::Even, first)));
    firsts.flat_map(move |(grouping, first)| {
        let pattern =
            move |radix| Pattern { grouping, groups: first as u32, radix: radix as u32, ..Pattern::default() };
        radices(problem.size.div_ceil(first).max(2)).map(pattern)
    })
}

pub fn cost(case: &Case) -> Priced {
    case.search(patterns, cost_of)
}

/// The blocks in the order of one digit of their distances.
#[derive(Clone, Copy)]
struct ByDigit {
    size: usize,
    weight: usize,
    radix: usize,
}

impl ByDigit {
    /// How many blocks have a lower digit.
    fn first(self, digit: usize) -> usize {
        let period = self.weight * self.radix;
        self.size / period * self.weight * digit + (self.size % period).min(digit * self.weight)
    }

    fn index(self, distance: usize) -> usize {
        let higher = distance / self.weight;
        self.first(higher % self.radix) + higher / self.radix * self.weight + distance % self.weight
    }
}

/// Each round sorts the blocks from the input into the output, and receives into the input, which is so spoilt.
pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (&Work { input, output, team, .. }, size, pattern) = (work, work.size(), runner.pattern);
    let (each, place) = (input.len / size, |position| place(team, pattern, position));
    let blocks = |data: Data, first: usize, end: usize| data.slice(first * each..end * each);
    let block = |data: Data, index: usize| blocks(data, index, index + 1);
    let own = (0..size).find(|&position| place(position) == work.place).expect("every member has a position");
    let mut last = None::<ByDigit>;
    let index =
        |last: Option<ByDigit>, distance| last.map_or_else(|| place(own + distance), |last| last.index(distance));
    for (weight, radix) in digits(size, pattern) {
        let order = ByDigit { size, weight, radix };
        for distance in 0..size {
            runner.post(Step::Copy {
                to: block(output, order.index(distance)),
                from: block(input, index(last, distance)),
            });
        }
        for digit in 0..radix.min(size.div_ceil(weight)) {
            let [sent, room] = [output, input].map(|data| blocks(data, order.first(digit), order.first(digit + 1)));
            if digit == 0 {
                runner.post(Step::Copy { to: room, from: sent });
            } else {
                runner.post(Step::Send { to: place(own + digit * weight), data: sent });
                runner.post(Step::Receive { from: place(own + size - digit * weight), data: room });
            }
        }
        runner.finish().await?;
        last = Some(order);
    }
    for distance in 0..size {
        runner.post(Step::Copy {
            to: block(output, place(own + size - distance)),
            from: block(input, index(last, distance)),
        });
    }
    Ok(())
}
