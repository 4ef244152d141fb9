//! A mean, as one or more sums.
//!
//! A long one of `f32` or `f64` first asks whether any rank has a number so large that a sum could overflow. If none
//! has, it is summed where it lies. Every other is summed in its wide form, a segment at a time.

use std::ops::Range;

use super::{Operand, Plan, State};
use crate::datatype::{Datatype, Parts, ViewMut};
use crate::engine::{Group, Kind};
use crate::error::Result;
use crate::op::Op;
use crate::op::mean::{Count, Mean};

/// Up to this many bytes, sending twice as many costs less than a further round.
const SHORT: usize = 4 << 10;
/// The least that a round takes from each share. It is whole numbers of any kind.
const GRAIN: usize = 1 << 10;

impl State {
    pub(super) async fn average(&mut self, group: &Group, plan: &Plan<'_>, mean: &Mean) -> Result<()> {
        let ranks = group.size();
        let terms = match plan.kind {
            Kind::Reduce if group.rank != plan.root => 0,
            Kind::Scan => group.rank + 1,
            Kind::Exscan => group.rank,
            _ => ranks,
        };
        if let Some(plain) = mean.plain.as_ref().filter(|_| plan.input().len() > SHORT) {
            let mut is_safe = u8::from((plain.is_safe)(plan.input().region(), ranks));
            let vote = Plan::new(Kind::Allreduce, None, ViewMut::from(&mut is_safe).into(), Some(Op::Min), 0);
            self.run_plainly(group, &vote.within(plan, group)?).await?;
            if is_safe == 1 {
                self.run_plainly(group, plan).await?;
                (terms > 1).then(|| (plain.divide)(plan.output.region(), terms));
                return Ok(());
            }
        }
        self.average_widely(group, plan, mean, Count { ranks, terms }).await
    }

    async fn average_widely(&mut self, group: &Group, plan: &Plan<'_>, mean: &Mean, count: Count) -> Result<()> {
        let (input, number) = (plan.input(), Datatype::from(mean.wide));
        let is_shared_out = matches!(plan.kind, Kind::ReduceScatter | Kind::ReduceScatterv);
        let (shares, own) = if is_shared_out { (count.ranks, group.rank) } else { (1, 0) };
        let step = (group.engine.settings.segment / shares).next_multiple_of(GRAIN).max(GRAIN);
        let longest = (0..shares).map(|share| input.range(share, shares).len()).max().unwrap_or(0);
        let mut scratch = group.engine.scratches.take_plain(2 * (shares + 1) * step.min(longest));
        // A call on nothing has a round too, in which a mismatch shows.
        for done in (0..longest.max(1)).step_by(step) {
            let piece = |share| -> Range<usize> {
                let whole = input.range(share, shares);
                (whole.start + done).min(whole.end)..(whole.start + done + step).min(whole.end)
            };
            let mut filled = 0;
            for range in (0..shares).map(piece) {
                let len = 2 * range.len();
                (mean.widen)(input.region(), range, &mut scratch.plain[filled..][..len], count.ranks);
                filled += len;
            }
            let (terms, spare) = scratch.plain.split_at_mut(filled);
            let numbers = |bytes: usize| bytes / number.size();
            let (from, sums): (Option<Operand>, _) = match plan.kind {
                Kind::ReduceScatter => (Some(number.view_at(terms, 0, numbers(filled))?.into()), spare),
                Kind::ReduceScatterv => {
                    let counts: Vec<_> = (0..shares).map(|share| numbers(2 * piece(share).len())).collect();
                    (Some(Parts::packed(&number, &counts)?.view(terms)?.into()), spare)
                }
                _ => (None, terms),
            };
            let sums = &mut sums[..2 * piece(own).len()];
            let to = number.view_mut_at(sums, 0, numbers(sums.len()))?.into();
            let sum = Plan::new(plan.kind, from, to, Some(Op::Sum), plan.root);
            self.run_plainly(group, &sum.within(plan, group)?).await?;
            if count.terms > 0 {
                (mean.narrow)(sums, plan.output.region(), done, count);
            }
        }
        group.engine.scratches.give(scratch);
        Ok(())
    }
}
