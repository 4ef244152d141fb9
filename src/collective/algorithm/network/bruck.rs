//! Bruck's alltoall: in each round a member passes on the blocks whose distance has that round's bit. It wins
//! when there are many members and the blocks are short.
//!
//! Cost: ⌈log p⌉ (α + nβ / 2), and about n copied in each round.

use super::*;

pub fn cost(case: &Case) -> f64 {
    let copies = case.len() as f64 * case.net.per_reduced_byte;
    powers_below(case.size()).map(|_| case.net.send(case.len() / 2) + copies).sum()
}

/// The input is spoilt. Until the end, the output holds each round's two messages.
pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (&Work { input, output, place, .. }, size) = (work, work.size());
    let each = input.len / size;
    let blocks = |data: Data, first: usize, count: usize| data.slice(first * each..(first + count) * each);
    let travelling = |distance: usize| blocks(input, (place + distance) % size, 1);
    for bit in powers_below(size) {
        let moved = move || (0..size).filter(move |distance| distance & bit != 0).enumerate();
        let count = moved().count();
        moved().for_each(|(nth, distance)| {
            runner.post(Step::Copy { to: blocks(output, nth, 1), from: travelling(distance) })
        });
        let receive = Step::Receive { from: (place + size - bit) % size, data: blocks(output, count, count) };
        runner.round([receive, Step::Send { to: (place + bit) % size, data: blocks(output, 0, count) }]).await?;
        moved().for_each(|(nth, distance)| {
            runner.post(Step::Copy { to: travelling(distance), from: blocks(output, count + nth, 1) })
        });
    }
    for distance in 0..size {
        runner.post(Step::Copy { to: blocks(output, (place + size - distance) % size, 1), from: travelling(distance) });
    }
    Ok(())
}
