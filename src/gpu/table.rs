//! The lists of a layout as words in a GPU's memory, for `look_up` in the kernel.
//!
//! | Node | Words |
//! |---|---|
//! | Stride | 0, its child, the child's size and the reciprocal of that, the stride |
//! | Index | 1, the same three, the offsets |
//! | Runs | 2, the count, where each starts in the stream, the offsets |
//! | Concat | 3, the same, the children |

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::context::ContextId;
use super::job::reciprocal;
use super::lane::{Lane, Lanes};
use super::pool::{Block, Pool};
use crate::error::Result;
use crate::layout::{Layout, Shape};

/// How many layouts keep their tables.
const KEPT: usize = 256;

pub(super) struct Table {
    pub block: Block,
    /// Every bit that is set in any of its offsets and sizes.
    pub bits: usize,
}

/// A context's tables, with the latest in use last.
pub(super) struct Tables {
    context: ContextId,
    pool: Arc<Pool>,
    kept: Mutex<Vec<(Layout, Arc<Table>)>>,
}

impl Tables {
    pub fn new(context: ContextId) -> Self {
        Self { context, pool: Pool::on_gpu(context), kept: Mutex::default() }
    }

    /// The table of a layout that is not a single run. Its offsets count from the first packed byte.
    pub fn of(&self, layout: &Layout, lanes: &Arc<Lanes>) -> Result<Arc<Table>> {
        let mut kept = self.kept.lock();
        let entry = match kept.iter().rposition(|(known, _)| address(known) == address(layout)) {
            Some(place) => kept.remove(place),
            None => {
                kept.retain(|(known, _)| known.is_shared());
                let excess = kept.len().saturating_sub(KEPT - 1);
                kept.drain(..excess);
                (layout.clone(), Arc::new(self.upload(layout, lanes)?))
            }
        };
        let table = entry.1.clone();
        kept.push(entry);
        Ok(table)
    }

    fn upload(&self, layout: &Layout, lanes: &Arc<Lanes>) -> Result<Table> {
        let mut writer = Writer::default();
        writer.write(layout);
        let len = size_of_val(&writer.words[..]);
        let (block, driver) = (self.pool.take(len)?, self.context.enter()?);
        let mut lane = Lane::after(lanes, &driver, &[])?;
        // SAFETY: the block holds the words, and both outlive the lane.
        unsafe {
            (driver.cuMemcpyAsync)(block.address(), writer.words.as_ptr().expose_provenance(), len, lane.stream())
        }
        .or_cannot("copy a layout to the GPU")?;
        lane.wait().map(|()| Table { block, bits: writer.bits })
    }
}

/// What tells a node from every other that is alive.
fn address(layout: &Layout) -> Option<*const Shape> {
    layout.shape().map(std::ptr::from_ref)
}

#[derive(Default)]
struct Writer {
    words: Vec<usize>,
    bits: usize,
    /// A node may be a child many times over, and is written once.
    written: HashMap<*const Shape, usize>,
}

impl Writer {
    /// Returns the index of the layout's node, or 0 for a run. The first node is nobody's child.
    fn write(&mut self, layout: &Layout) -> usize {
        self.bits |= layout.size();
        let (Some(shape), node) = (layout.shape(), self.words.len()) else { return 0 };
        match *self.written.entry(shape).or_insert(node) {
            earlier if earlier != node => return earlier,
            _ => {}
        }
        match shape {
            Shape::Stride { stride, child, .. } => self.copies(0, &[*stride], child),
            Shape::Index { offsets, child } => self.copies(1, offsets, child),
            Shape::Runs { offsets, ends } => self.list(2, ends, offsets.iter().copied()),
            Shape::Concat { parts, ends } => {
                self.list(3, ends, parts.iter().map(|part| part.first));
                let children = self.words.len();
                self.words.resize(children + parts.len(), 0);
                for (place, part) in (children..).zip(parts) {
                    self.words[place] = self.write(part);
                }
            }
        }
        node
    }

    fn copies(&mut self, kind: usize, offsets: &[isize], child: &Layout) {
        let node = self.words.len();
        self.words.extend([kind, 0, child.size(), reciprocal(child.size())]);
        self.distances(offsets.iter().map(|&offset| offset as usize));
        self.words[node + 1] = self.write(child);
    }

    fn list(&mut self, kind: usize, ends: &[usize], offsets: impl Iterator<Item = isize>) {
        self.words.extend([kind, ends.len(), 0]);
        self.distances(ends[..ends.len() - 1].iter().copied().chain(offsets.map(|offset| offset as usize)));
    }

    fn distances(&mut self, bytes: impl Iterator<Item = usize>) {
        self.words.extend(bytes.inspect(|distance| self.bits |= distance));
    }
}
