//! From a type to its layout. The bounds have been checked, so nothing here overflows.

use rustc_hash::FxHashMap;

use super::Datatype;
use super::form::{Axis, Form, Lens};
use crate::layout::{Layout, Run};

/// The layout of one instance of a type that has data.
pub(super) fn compile(form: &Form) -> Layout {
    match *form {
        Form::Primitive(primitive) => match primitive.paired_value() {
            None => Layout::run(0, primitive.size()),
            Some(value) => Layout::from_runs([
                Run { offset: 0, len: value.size() },
                Run { offset: value.size().max(4) as isize, len: 4 },
            ]),
        },
        Form::Marker { .. } => Layout::default(),
        Form::Strided { count, len, stride, of } => block(of, len).strided(count, stride),
        Form::Listed { lens: Lens::All(len), displacements, scale, of } => {
            block(of, len).indexed(displacements.iter().map(|at| at * scale).collect())
        }
        Form::Listed { lens: Lens::Each(lens), displacements, scale, of } => {
            let blocks =
                displacements.iter().zip(lens).filter(|block| *block.1 > 0).map(|(at, &len)| (at * scale, len));
            let element = of.compiled();
            if of.is_dense() {
                return Layout::from_runs(
                    blocks.map(|(at, len)| Run { offset: at + element.first, len: len * element.size }),
                );
            }
            let mut by_len = FxHashMap::default();
            let placed = |(at, len)| by_len.entry(len).or_insert_with(|| block(of, len)).clone().shifted(at);
            Layout::concat(blocks.map(placed).collect())
        }
        Form::Struct { lens, displacements, types } => {
            let fields = lens.iter().zip(displacements).zip(types);
            Layout::concat(fields.map(|((&len, &at), of)| block(of, len).shifted(at)).collect())
        }
        Form::Array { ref axes, of } => {
            let (mut layout, mut step) = (of.compiled().clone(), of.extent());
            for axis in axes {
                layout = along(axis, layout, step);
                step = step.wrapping_mul(axis.size as isize);
            }
            layout
        }
        Form::Resized { of, .. } | Form::Same(of) => of.compiled().clone(),
    }
}

/// `len` instances, one extent apart.
pub(super) fn block(of: &Datatype, len: usize) -> Layout {
    of.compiled().clone().strided(len, of.extent())
}

/// Repeats `row` at each index that the axis takes. Indices lie `step` bytes apart.
fn along(axis: &Axis, row: Layout, step: isize) -> Layout {
    let offset = |index: usize| step.wrapping_mul(index as isize);
    let row = row.shifted(offset(axis.start));
    let whole = row.clone().strided(axis.len, step).strided(axis.blocks, offset(axis.period));
    if axis.tail == 0 {
        return whole;
    }
    Layout::concat(vec![whole, row.shifted(offset(axis.blocks * axis.period)).strided(axis.tail, step)])
}
