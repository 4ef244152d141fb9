//! Bcast. The data goes out through the teams that stand for the root, and from the local leaders through the rest.

use super::*;

impl Builder<'_> {
    pub fn bcast(&mut self) {
        let data = self.call.output.data;
        self.cut_up(data.len);
        let path = self.path();
        let from_root = |this: &mut Self, level: Level| {
            if let Some(root) = this.root_in(level) {
                let data = Span(data, this.extent_in(level));
                this.push(Stage { root, ..stage(level, Duty::Bcast, data, data) });
            }
        };
        path.below().iter().for_each(|&level| from_root(self, level));
        self.across(&path, from_root);
        for &level in path.below().iter().rev() {
            if self.root_in(level).is_none() {
                self.outwards(level, data);
            }
        }
    }
}
