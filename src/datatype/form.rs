//! Checks a constructor's arguments, and restates them in the few forms from which both the
//! bounds and the layout are worked out.

use super::{Contents, Datatype, Distribution, Order, Primitive};
use crate::error::{Error, Result, refuse};

pub(super) enum Form<'a> {
    Primitive(Primitive),
    Marker {
        upper: bool,
    },
    /// `count` blocks of `len` elements, `stride` bytes apart.
    Strided {
        count: usize,
        len: usize,
        stride: isize,
        of: &'a Datatype,
    },
    /// Blocks at `displacements`, which count in units of `scale` bytes.
    Listed {
        lens: Lens<'a>,
        displacements: &'a [isize],
        scale: isize,
        of: &'a Datatype,
    },
    Struct {
        lens: &'a [usize],
        displacements: &'a [isize],
        types: &'a [Datatype],
    },
    /// Part of an array, whose fastest axis comes first.
    Array {
        axes: Vec<Axis>,
        of: &'a Datatype,
    },
    Resized {
        lb: isize,
        extent: isize,
        of: &'a Datatype,
    },
    Same(&'a Datatype),
}

#[derive(Clone, Copy)]
pub(super) enum Lens<'a> {
    All(usize),
    Each(&'a [usize]),
}

/// The indices taken from an axis of `size`: `blocks` stretches of `len` that lie `period` apart
/// from `start`, and then one of `tail`.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub size: usize,
    pub start: usize,
    pub len: usize,
    pub period: usize,
    pub blocks: usize,
    pub tail: usize,
}

impl Axis {
    fn stretch(size: usize, start: usize, len: usize) -> Self {
        Self { size, start, len, period: 0, blocks: 1, tail: 0 }
    }

    pub fn taken(&self) -> usize {
        self.blocks * self.len + self.tail
    }

    /// The highest index taken, if any is.
    pub fn last(&self) -> usize {
        if self.tail > 0 {
            self.start + self.blocks * self.period + self.tail - 1
        } else {
            self.start + (self.blocks - 1) * self.period + self.len - 1
        }
    }
}

pub(super) fn too_large() -> Error {
    Error::Datatype(
        "the type's size or bounds do not fit in 64 bits; use smaller counts, strides or displacements".into(),
    )
}

impl Contents {
    pub(super) fn form(&self) -> Result<Form<'_>> {
        let listed = |lens, displacements, scale, of| Form::Listed { lens, displacements, scale, of };
        Ok(match self {
            Self::Primitive(primitive) => Form::Primitive(*primitive),
            Self::LowerBound => Form::Marker { upper: false },
            Self::UpperBound => Form::Marker { upper: true },
            Self::Real { precision, range } => Form::Primitive(Primitive::real_kind(*precision, *range)?),
            Self::Complex { precision, range } => Form::Primitive(match Primitive::real_kind(*precision, *range)? {
                Primitive::F32 => Primitive::C32,
                _ => Primitive::C64,
            }),
            Self::Integer { range } => Form::Primitive(Primitive::integer_kind(*range)?),
            Self::Contiguous { count, of } => Form::Strided { count: 1, len: *count, stride: 0, of },
            &Self::Vector { count, len, stride, ref of } => {
                let used = count > 1 && len > 0;
                let stride = if used { stride.checked_mul(of.extent()).ok_or_else(too_large)? } else { 0 };
                Form::Strided { count, len, stride, of }
            }
            &Self::Hvector { count, len, stride, ref of } => Form::Strided { count, len, stride, of },
            Self::Indexed { lens, displacements, of } | Self::Hindexed { lens, displacements, of } => {
                same_length(&[("block lengths", lens.len()), ("displacements", displacements.len())])?;
                let scale = if matches!(self, Self::Indexed { .. }) { of.extent() } else { 1 };
                listed(Lens::Each(lens), displacements, scale, of)
            }
            Self::IndexedBlock { len, displacements, of } => listed(Lens::All(*len), displacements, of.extent(), of),
            Self::HindexedBlock { len, displacements, of } => listed(Lens::All(*len), displacements, 1, of),
            Self::Struct { lens, displacements, types } => {
                same_length(&[
                    ("block lengths", lens.len()),
                    ("displacements", displacements.len()),
                    ("types", types.len()),
                ])?;
                Form::Struct { lens, displacements, types }
            }
            Self::Subarray { sizes, subsizes, starts, order, of } => {
                array(subarray(sizes, subsizes, starts)?, *order, of)?
            }
            Self::Darray { size, rank, sizes, distributions, grid, order, of } => {
                array(darray(*size, *rank, sizes, distributions, grid)?, *order, of)?
            }
            &Self::Resized { lb, extent, ref of } => Form::Resized { lb, extent, of },
            Self::Dup { of } => Form::Same(of),
        })
    }
}

pub(super) fn same_length(lists: &[(&str, usize)]) -> Result<()> {
    let (name, len) = lists[0];
    match lists.iter().find(|other| other.1 != len) {
        Some((other, count)) => refuse!(Datatype, "there are {len} {name} but {count} {other}; give as many of each"),
        None => Ok(()),
    }
}

fn array(mut axes: Vec<Axis>, order: Order, of: &Datatype) -> Result<Form<'_>> {
    if axes.is_empty() {
        refuse!(Datatype, "an array needs at least one dimension");
    }
    if order == Order::C {
        axes.reverse();
    }
    Ok(Form::Array { axes, of })
}

fn subarray(sizes: &[usize], subsizes: &[usize], starts: &[usize]) -> Result<Vec<Axis>> {
    same_length(&[("sizes", sizes.len()), ("subsizes", subsizes.len()), ("starts", starts.len())])?;
    let axis = |i: usize| {
        let (size, len, start) = (sizes[i], subsizes[i], starts[i]);
        if start.checked_add(len).is_none_or(|end| end > size) {
            refuse!(Datatype, "dimension {i} takes {len} elements from index {start}, but has only {size}");
        }
        Ok(Axis::stretch(size, start, len))
    };
    (0..sizes.len()).map(axis).collect()
}

fn darray(size: usize, rank: usize, sizes: &[usize], ways: &[Distribution], grid: &[usize]) -> Result<Vec<Axis>> {
    same_length(&[("sizes", sizes.len()), ("distributions", ways.len()), ("grid dimensions", grid.len())])?;
    if grid.iter().try_fold(1, |all: usize, &along| all.checked_mul(along)) != Some(size) {
        refuse!(Datatype, "the process grid {grid:?} must multiply to the number of processes, {size}");
    }
    if rank >= size {
        refuse!(Datatype, "rank {rank} is not among {size} processes; ranks count from 0");
    }
    // The process grid is in C order whatever the order of the array.
    let mut below = size;
    let axis = |i: usize| {
        let (size, along) = (sizes[i], grid[i]);
        below /= along;
        let len = match ways[i] {
            Distribution::None if along != 1 => {
                refuse!(Datatype, "dimension {i} is not distributed, so the process grid must be 1 there, not {along}")
            }
            Distribution::Block(Some(0)) | Distribution::Cyclic(Some(0)) => {
                refuse!(Datatype, "dimension {i} has blocks of length 0; give a positive length or the default")
            }
            Distribution::Block(Some(len)) if len.saturating_mul(along) < size => {
                refuse!(
                    Datatype,
                    "in dimension {i}, {along} blocks of {len} do not cover {size} elements; use longer blocks"
                )
            }
            Distribution::Block(Some(len)) | Distribution::Cyclic(Some(len)) => len,
            Distribution::None | Distribution::Block(None) => size.div_ceil(along).max(1),
            Distribution::Cyclic(None) => 1,
        };
        let (start, period) = (len.saturating_mul(rank / below % along), len.saturating_mul(along));
        let rest = size.saturating_sub(start);
        if rest <= period {
            return Ok(Axis::stretch(size, start.min(size), rest.min(len)));
        }
        let (periods, over) = (rest / period, rest % period);
        let (blocks, tail) = if over >= len { (periods + 1, 0) } else { (periods, over) };
        Ok(Axis { size, start, len, period, blocks, tail })
    };
    (0..sizes.len()).map(axis).collect()
}
