//! The compiled form as an indented outline.

use std::fmt::{self, Formatter};

use super::{Layout, Shape};

/// A shared graph can stand for more lines than any screen holds.
const MOST_LINES: usize = 40;

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        outline(self, f, 0, &mut 0)
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layout")
            .field("size", &self.size)
            .field("runs", &self.runs())
            .field("span", &self.span())
            .finish()
    }
}

fn outline(layout: &Layout, f: &mut Formatter<'_>, depth: usize, lines: &mut usize) -> fmt::Result {
    *lines += 1;
    if *lines > MOST_LINES {
        return if *lines == MOST_LINES + 1 { write!(f, "\n...") } else { Ok(()) };
    }
    write!(f, "{}{:indent$}", if depth > 0 { "\n" } else { "" }, "", indent = 2 * depth)?;
    if layout.first != 0 {
        write!(f, "at {}: ", layout.first)?;
    }
    let children = match layout.shape() {
        None => return write!(f, "a run of {} B", layout.size),
        Some(Shape::Runs { offsets, .. }) => {
            return write!(f, "{} listed runs, {} B in all", offsets.len(), layout.size);
        }
        Some(Shape::Stride { count, stride, child }) => {
            write!(f, "{count} times, {stride} B apart")?;
            std::slice::from_ref(child)
        }
        Some(Shape::Index { offsets, child }) => {
            write!(f, "at each of {} listed offsets", offsets.len())?;
            std::slice::from_ref(child)
        }
        Some(Shape::Concat { parts, .. }) => {
            write!(f, "{} parts in turn", parts.len())?;
            parts
        }
    };
    children.iter().try_for_each(|child| outline(child, f, depth + 1, lines))
}
