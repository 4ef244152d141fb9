//! Scan and exscan. Each team's total goes inwards, and what comes before the team comes back out.

use super::*;

/// A scan has several temporaries, so its segments are short enough for them all to stay in the cache.
const POSTS_IN_SEGMENT: usize = 2;

impl Builder<'_> {
    pub fn scan(&mut self) {
        self.arrange(Arrangement::Ordered);
        let (call, path) = (self.call, self.path());
        let wanted = call.terms.settings.segment.min(POSTS_IN_SEGMENT * call.terms.longest_post());
        self.route.segments = Pieces::new(call.input.data.len, wanted, call.unit);
        let temp = |this: &mut Self| Span(this.temp(this.route.segments.get(0).len()), Extent::Segment);
        let (input, output) = (Span(call.input.data, Extent::Segment), Span(call.output.data, Extent::Segment));
        // The combination of all that this rank stands for at each level, and of all ranks before those.
        let (mut totals, before, both) = ([input; Path::LONGEST + 1], temp(self), temp(self));
        for (index, &level) in path.below().iter().enumerate() {
            totals[index + 1] = temp(self);
            self.push(self.with_local_leaders(level, [Duty::Reduce; 2], totals[index], totals[index + 1]));
        }
        path.top.into_iter().for_each(|top| self.push(stage(top, Duty::Exscan, totals[path.count], before)));
        for (index, &level) in path.below().iter().enumerate().rev() {
            let mut own = totals[index];
            // The first member brings in what comes before the team, and an exscan leaves that member's output alone.
            if level.team.span().start > 0 {
                self.hand_to(level, 0, before, before);
                if level.place == 0 {
                    self.local(Local::Append(before.0), own, both);
                    own = both;
                }
            }
            self.push(stage(level, Duty::Exscan, own, before));
        }
        match (call.kind, call.rank) {
            (Kind::Exscan, 0) => {}
            (Kind::Exscan, _) => self.local(Local::Copy, before, output),
            (_, 0) => self.local(Local::Copy, input, output),
            _ => self.local(Local::Append(before.0), input, output),
        }
    }
}
