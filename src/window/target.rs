//! The place that an access names.

use crate::datatype::Datatype;

/// Where in which rank's window an access goes.
///
/// ```
/// use zcoll::{Datatype, Target};
///
/// let column = Datatype::of::<f64>().vector(100, 1, 100)?;
/// let elements = Target::new(3, 10); // from element 10 of rank 3 on, as many as the origin has
/// let third_column = Target::new(3, 2).with(&column);
/// # Ok::<(), zcoll::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    pub(super) rank: usize,
    pub(super) index: usize,
    pub(super) layout: Option<(&'a Datatype, usize)>,
}

impl<'a> Target<'a> {
    /// The window's own elements, side by side from element `index` on.
    pub fn new(rank: usize, index: usize) -> Self {
        Self { rank, index, layout: None }
    }

    /// One instance of a layout, whose offset 0 is at that element.
    pub fn with(self, datatype: &'a Datatype) -> Self {
        self.with_count(datatype, 1)
    }

    /// `count` instances of a layout, one extent apart.
    pub fn with_count(self, datatype: &'a Datatype, count: usize) -> Self {
        Self { layout: Some((datatype, count)), ..self }
    }
}
