//! Size, bounds and signature by the MPI standard, in checked arithmetic.

use super::form::{Axis, Form, Lens, too_large};
use super::signature::Signature;
use super::{Datatype, Primitive};
use crate::error::Result;

/// What is known of a type without compiling it.
#[derive(Clone, Copy)]
pub(super) struct Facts {
    pub size: usize,
    /// The lowest byte of data, and one past the highest.
    pub data: Option<(isize, isize)>,
    /// The lowest and the highest of the bounds of the parts.
    parts: Option<(isize, isize)>,
    /// Bounds set by a marker, `resized` or an array type. They outrank the data.
    set_lb: Option<isize>,
    set_ub: Option<isize>,
    align: usize,
    pub signature: Signature,
    pub makeup: Makeup,
}

/// Which primitives a type has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Makeup {
    Nothing,
    Only(Primitive),
    Mixed,
}

impl Makeup {
    #[inline]
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Nothing, only) | (only, Self::Nothing) => only,
            _ if self == other => self,
            _ => Self::Mixed,
        }
    }
}

fn fit(value: i128) -> Result<isize> {
    isize::try_from(value).map_err(|_| too_large())
}

fn hull(a: Option<(isize, isize)>, b: (isize, isize)) -> Option<(isize, isize)> {
    Some(a.map_or(b, |a| (a.0.min(b.0), a.1.max(b.1))))
}

/// The lowest and highest of `count` offsets that lie `stride` apart from 0.
fn reach(count: usize, stride: isize) -> Result<(i128, i128)> {
    let last = fit((count as i128 - 1).max(0) * stride as i128)? as i128;
    Ok((last.min(0), last.max(0)))
}

impl Facts {
    const NOTHING: Self = Self {
        size: 0,
        data: None,
        parts: None,
        set_lb: None,
        set_ub: None,
        align: 1,
        signature: Signature::EMPTY,
        makeup: Makeup::Nothing,
    };

    pub fn of(form: &Form) -> Result<Self> {
        let mut facts = Self::NOTHING;
        match *form {
            Form::Primitive(primitive) => {
                let end = primitive.paired_value().map_or(primitive.size(), |value| value.size().max(4) + 4);
                facts.size = primitive.size();
                facts.data = Some((0, end as isize));
                facts.parts = facts.data;
                facts.align = primitive.align();
                facts.signature = Signature::of(primitive);
                facts.makeup = Makeup::Only(primitive);
            }
            Form::Marker { upper } => {
                facts.parts = Some((0, 0));
                *(if upper { &mut facts.set_ub } else { &mut facts.set_lb }) = Some(0);
            }
            Form::Strided { count, len, stride, of } => {
                if count > 0 && len > 0 {
                    let (blocks, block) = (reach(count, stride)?, reach(len, of.extent())?);
                    facts.place(of, blocks.0 + block.0, blocks.1 + block.1)?;
                    facts.append(of, count as u128 * len as u128)?;
                }
            }
            Form::Listed { lens, displacements, scale, of } => facts.list(lens, displacements, scale, of)?,
            Form::Struct { lens, displacements, types } => {
                for ((&len, &at), of) in lens.iter().zip(displacements).zip(types) {
                    facts.list(Lens::All(len), &[at], 1, of)?;
                }
            }
            Form::Array { ref axes, of } => facts.array(axes, of)?,
            Form::Resized { lb, extent, of } => {
                facts = *of.facts();
                facts.set(lb, lb.checked_add(extent).ok_or_else(too_large)?);
            }
            Form::Same(of) => facts = *of.facts(),
        }
        if let Some((low, high)) = facts.data {
            high.checked_sub(low).ok_or_else(too_large)?;
        }
        Ok(facts)
    }

    /// The lower bound and the extent. Unless the upper bound was set, the extent is rounded up to
    /// the largest alignment of any primitive.
    pub fn bounds(&self) -> Result<(isize, isize)> {
        let (low, high) = self.parts.unwrap_or((0, 0));
        let lb = self.set_lb.unwrap_or(low);
        let extent = self.set_ub.unwrap_or(high) as i128 - lb as i128;
        let padding = if self.set_ub.is_some() { 0 } else { (-extent).rem_euclid(self.align as i128) };
        fit(lb as i128 + extent + padding)?;
        Ok((lb, fit(extent + padding)?))
    }

    fn set(&mut self, lb: isize, ub: isize) {
        (self.set_lb, self.set_ub, self.parts) = (Some(lb), Some(ub), Some((lb, ub)));
    }

    /// Takes in the bounds of copies of a type whose origins range from `low` to `high`.
    fn place(&mut self, of: &Datatype, low: i128, high: i128) -> Result<()> {
        let child = of.facts();
        let moved =
            |(from, to): (isize, isize)| Ok::<_, crate::Error>((fit(low + from as i128)?, fit(high + to as i128)?));
        if let Some(data) = child.data {
            // Compiling works with the origins and the distances between them.
            fit(low).and(fit(high)).and(fit(high - low))?;
            self.data = hull(self.data, moved(data)?);
        }
        if child.parts.is_some() {
            let (lb, ub) = moved((of.lb(), of.ub()))?;
            self.parts = hull(self.parts, (lb, ub));
            if child.set_lb.is_some() {
                self.set_lb = Some(self.set_lb.map_or(lb, |set| set.min(lb)));
            }
            if child.set_ub.is_some() {
                self.set_ub = Some(self.set_ub.map_or(ub, |set| set.max(ub)));
            }
        }
        Ok(())
    }

    /// Adds `copies` of a type to the end of the stream.
    fn append(&mut self, of: &Datatype, copies: u128) -> Result<()> {
        let child = of.facts();
        if child.size > 0 && copies > 0 {
            let size = copies.saturating_mul(child.size as u128).saturating_add(self.size as u128);
            self.size = isize::try_from(size).map_err(|_| too_large())? as usize;
            self.signature = self.signature.then(child.signature.repeat(copies as usize));
            self.makeup = self.makeup.and(child.makeup);
            self.align = self.align.max(child.align);
        }
        Ok(())
    }

    fn list(&mut self, lens: Lens, displacements: &[isize], scale: isize, of: &Datatype) -> Result<()> {
        let (mut low, mut high, mut copies) = (i128::MAX, i128::MIN, 0);
        let mut take = |at: isize, len: usize, times: usize| {
            if len > 0 {
                let (at, block) = (at as i128 * scale as i128, reach(len, of.extent())?);
                (low, high) = (low.min(at + block.0), high.max(at + block.1));
                copies += len as u128 * times as u128;
            }
            Ok::<_, crate::Error>(())
        };
        match lens {
            Lens::All(len) => {
                if let (Some(&least), Some(&most)) = (displacements.iter().min(), displacements.iter().max()) {
                    take(least, len, displacements.len())?;
                    take(most, len, 0)?;
                }
            }
            Lens::Each(lens) => displacements.iter().zip(lens).try_for_each(|(&at, &len)| take(at, len, 1))?,
        }
        if copies > 0 {
            self.place(of, low, high)?;
        }
        self.append(of, copies)
    }

    fn array(&mut self, axes: &[Axis], of: &Datatype) -> Result<()> {
        let (mut step, mut first, mut last, mut copies) = (of.extent(), 0, 0, 1u128);
        for axis in axes {
            let whole = fit(step as i128 * axis.size as i128)?;
            if axis.taken() > 0 {
                first += axis.start as i128 * step as i128;
                last += axis.last() as i128 * step as i128;
            }
            copies = copies.saturating_mul(axis.taken() as u128);
            step = whole;
        }
        if copies > 0 {
            self.place(of, first.min(last), first.max(last))?;
        }
        self.set(0, step);
        self.append(of, copies)
    }
}
