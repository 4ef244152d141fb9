//! Allreduce, reduce-scatter and allgather round a ring, as a stream. They win on long messages, for any number of
//! members. The reductions need a commutative op, and the order in which they combine an element depends on its place in
//! the message.
//!
//! Each link of the ring carries one piece a round, of one block after another, going backwards from where it starts.
//! So a piece is passed on as many rounds after it has come as the member's own block has pieces, and blocks of any
//! lengths keep every link busy.
//!
//! A rack's own blocks go round within it, from its last member to its first, and so cross no uplink twice. That would
//! leave the uplinks idle meanwhile. So with racks the message goes in **waves**, of which two are under way at a time.
//!
//! Cost: (p - 1) (α + sβ) or nβ, whichever is more, and twice that for the allreduce.

use std::ops::Range;

use super::*;
use crate::collective::schedule::Cut;

/// The fewest waves with racks, unless that would make pieces shorter than a quarter of a slot.
const WAVES: usize = 8;
/// Where a longer piece would not spare a copy, the message has about so many.
const PIECES: usize = 256;

/// How the blocks are cut. All members work it out alike.
struct Cutting<'a> {
    work: &'a Work<'a>,
    waves: usize,
    piece: usize,
    /// The steps that a link takes, in each of which it carries one block. Those before `p - 1` reduce.
    steps: Range<usize>,
}

impl<'a> Cutting<'a> {
    /// `shortest` is the length of the shortest block.
    fn new(work: &'a Work<'a>, shortest: usize) -> Self {
        let (size, len, terms) = (work.size(), work.whole().len, work.call.terms);
        let (mean, has_racks) = (len / size / LAG, work.team.tour.widest > 1);
        let longest = stream::piece_near(work, if terms.model.moves_memory { mean } else { len / PIECES });
        let waves = if has_racks { (mean / (terms.slot / 4)).clamp(1, WAVES).max(2 * mean / longest) } else { 1 };
        // A round takes as long as its longest piece, and every block has at least `LAG`.
        let piece = (shortest / LAG).max(mean / 2).div_ceil(waves).next_multiple_of(64).max(64).min(longest);
        let first = if work.task == Duty::Allgather { size - 1 } else { 0 };
        Self { work, waves, piece, steps: first..if work.task == Duty::ReduceShares { size - 1 } else { 2 * size - 2 } }
    }

    /// The pieces that the block at a stop has in each wave.
    fn count(&self, stop: usize) -> usize {
        self.work.block(self.work.team.tour.place(stop)).len().div_ceil(self.waves * self.piece).max(LAG)
    }
}

pub fn cost(case: &Case) -> f64 {
    let (work, net) = (case.work, case.net);
    if (work.task != Duty::Allgather && !case.allows_any_order) || (case.size() == 2 && work.task != Duty::ReduceShares)
    {
        return NEVER;
    }
    let (block, cutting) = (case.len() / case.size(), Cutting::new(work, case.len() / case.size()));
    let (piece, count) = (cutting.piece.min(block), block.div_ceil(cutting.piece));
    let hop = if work.task == Duty::Allgather { net.send(piece) } else { net.fold(piece) };
    // Two waves have twice as many pieces under way.
    let mean = block / count.max(1);
    let pace = net.wire(mean).max(stream::pace(case, mean) / cutting.waves.min(2) as f64);
    let step = (count as f64 * pace).max(cutting.waves.div_ceil(2) as f64 * hop);
    // A block that is longer than the others still has to go all the way round.
    let longest =
        if work.cut == Cut::Parts { net.wire(work.longest_block()) + (case.size() - 1) as f64 * hop } else { 0.0 };
    (cutting.steps.len() as f64 * step + hop - net.wire(piece)).max(longest)
}

/// Where the link from one stop to the next has got in a wave.
#[derive(Clone, Copy, Default)]
struct Walk {
    step: usize,
    piece: usize,
}

impl Walk {
    /// The step of this round, the stop of its block, and the piece's range. An empty piece is left out, but for a
    /// block's first.
    fn next(&mut self, cutting: &Cutting, link: usize, wave: usize) -> Option<(usize, usize, Range<usize>)> {
        let (work, step) = (cutting.work, cutting.steps.start + self.step);
        cutting.steps.contains(&step).then_some(())?;
        let stop = (link + 3 * work.size() - 1 - step) % work.size();
        let (block, count) = (work.block(work.team.tour.place(stop)), cutting.count(stop));
        let index = wave * count + self.piece;
        *self = if self.piece + 1 == count {
            Self { step: self.step + 1, piece: 0 }
        } else {
            Self { piece: self.piece + 1, ..*self }
        };
        let range = even_block(block.len(), work.call.unit, 0, cutting.waves * count, index);
        (index == 0 || !range.is_empty()).then_some((step, stop, block.start + range.start..block.start + range.end))
    }
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (size, tour, here) = (work.size(), &work.team.tour, work.team.tour.stop(work.place));
    let cutting = Cutting::new(work, (0..size).map(|block| work.block(block).len()).min().unwrap_or(0));
    let rounds = cutting.steps.len().div_ceil(size - 1) * (0..size).map(|stop| cutting.count(stop)).sum::<usize>();
    let (rack, apart) = (tour.group(tour.group_at(here)), rounds.div_ceil(2));
    // Both ends of a message take the links in the same order.
    let mut links = [here, here + size - 1, rack.end - 1, rack.start + size - 1].map(|link| link % size);
    links.sort_unstable();
    let mut walks = [[Walk::default(); 4]; 2];
    for round in 0..(cutting.waves + 1) * apart {
        if round.is_multiple_of(apart) {
            walks[round / apart % 2] = Default::default();
        }
        for wave in (round / apart).saturating_sub(1)..cutting.waves.min(round / apart + 1) {
            for (nth, &link) in links.iter().enumerate().filter(|&(nth, link)| !links[..nth].contains(link)) {
                let piece = walks[wave % 2][nth].next(&cutting, link, wave);
                piece.and_then(|piece| step(work, link, piece)).into_iter().for_each(|step| runner.post(step));
            }
        }
        runner.flow().await?;
    }
    runner.finish().await
}

/// What this member does, if anything, with a piece that is due on a link. Partial sums lie in the output.
fn step(work: &Work, link: usize, (step, block, range): (usize, usize, Range<usize>)) -> Option<Step> {
    let (size, tour, here) = (work.size(), &work.team.tour, work.team.tour.stop(work.place));
    let (next, reduces, home) = ((link + 1) % size, step < size - 1, tour.group(tour.group_at(block)));
    let (from, to) = match reduces {
        true if link == home.end - 1 => (link, home.start),
        false if next == home.start => (home.end - 1, next),
        _ => (link, next),
    };
    let (input, output) = (work.input.slice(range.clone()), work.output.slice(range));
    if from == here {
        // A sum starts after its owner, and again in the next rack.
        let starts = reduces && (step == 0 || here == home.end % size);
        return Some(Step::Pass { to: tour.place(to), data: if starts { input } else { output } });
    }
    // A rack's first member may have had the rack's own part of the sum already.
    let has_part = here == home.start && block != home.end - 1 && !home.contains(&from);
    let (from, own) = (tour.place(from), if has_part { output } else { input });
    (to == here).then_some(match reduces {
        true => Step::Fold { from, own, into: output, incoming_first: true },
        false => Step::Receive { from, data: output },
    })
}
