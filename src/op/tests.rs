//! Every kernel of every instruction set, against arithmetic done one element at a time.

use bytemuck::pod_read_unaligned as read;
use half::{bf16, f16};

use super::*;

const BUILTIN: [Op; 12] = [
    Op::Sum,
    Op::Product,
    Op::Min,
    Op::Max,
    Op::LogicalAnd,
    Op::LogicalOr,
    Op::LogicalXor,
    Op::BitAnd,
    Op::BitOr,
    Op::BitXor,
    Op::MinLoc,
    Op::MaxLoc,
];

fn integer(primitive: Primitive, bytes: &[u8]) -> i128 {
    let negative = primitive.name().starts_with('i') && bytes[bytes.len() - 1] >= 128;
    let mut wide = [if negative { 255 } else { 0 }; 16];
    wide[..bytes.len()].copy_from_slice(bytes);
    i128::from_le_bytes(wide)
}

fn float(primitive: Primitive, bytes: &[u8]) -> Option<f64> {
    match primitive {
        Primitive::F16 => Some(read::<f16>(bytes).into()),
        Primitive::Bf16 => Some(read::<bf16>(bytes).into()),
        Primitive::F32 => Some(read::<f32>(bytes).into()),
        Primitive::F64 => Some(read(bytes)),
        _ => None,
    }
}

fn rounded(primitive: Primitive, value: f64) -> f64 {
    match primitive {
        Primitive::F16 => f16::from_f32(value as f32).into(),
        Primitive::Bf16 => bf16::from_f32(value as f32).into(),
        Primitive::F32 => (value as f32).into(),
        _ => value,
    }
}

fn is_right(op: &Op, primitive: Primitive, a: &[u8], b: &[u8], got: &[u8]) -> bool {
    let same = |x: f64, y: f64| x == y || (x.is_nan() && y.is_nan());
    if let Some(value) = primitive.paired_value() {
        let key = |pair: &[u8]| {
            let (head, index) = pair.split_at(value.size());
            let sign = if matches!(op, Op::MaxLoc) { -1 } else { 1 };
            match float(value, head) {
                Some(x) if x.is_nan() => (0, 0.0, 0, read::<i32>(index)),
                Some(x) => (1, x * sign as f64, 0, read(index)),
                None => (1, 0.0, integer(value, head) * sign, read(index)),
            }
        };
        return got == if key(a) <= key(b) { a } else { b };
    }
    if matches!(primitive, Primitive::C32 | Primitive::C64) {
        let part = if primitive == Primitive::C32 { Primitive::F32 } else { Primitive::F64 };
        let [(a, b), (c, d), got] = [a, b, got]
            .map(|z| z.split_at(part.size()))
            .map(|(re, im)| (float(part, re).unwrap(), float(part, im).unwrap()));
        let r = |x| rounded(part, x);
        let want = if matches!(op, Op::Sum) { (a + c, b + d) } else { (r(a * c) - r(b * d), r(a * d) + r(b * c)) };
        return same(got.0, r(want.0)) && same(got.1, r(want.1));
    }
    if let (Some(a), Some(b), Some(got)) = (float(primitive, a), float(primitive, b), float(primitive, got)) {
        let want = match op {
            _ if a.is_nan() || b.is_nan() => f64::NAN,
            Op::Sum => a + b,
            Op::Product => a * b,
            Op::Min => a.min(b),
            _ => a.max(b),
        };
        return same(got, rounded(primitive, want));
    }
    let (a, b) = (integer(primitive, a), integer(primitive, b));
    let want = match op {
        Op::Sum => a + b,
        Op::Product => a.wrapping_mul(b),
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::LogicalAnd => (a != 0 && b != 0).into(),
        Op::LogicalOr => (a != 0 || b != 0).into(),
        Op::LogicalXor => ((a != 0) != (b != 0)).into(),
        Op::BitAnd => a & b,
        Op::BitOr => a | b,
        _ => a ^ b,
    };
    got == &want.to_le_bytes()[..got.len()]
}

/// Random elements, among them zeros, NaNs with payloads, and repeats.
fn operand(rng: &mut fastrand::Rng, unit: usize, count: usize) -> Vec<u8> {
    let element = |_| {
        let kind = rng.u8(..6);
        let byte = |i| {
            if kind == 0 {
                0
            } else if kind == 1 && i > 0 {
                255
            } else {
                rng.u8(..)
            }
        };
        (0..unit).map(byte).collect::<Vec<_>>()
    };
    // The leading byte leaves every element unaligned.
    [0].into_iter().chain((0..count).flat_map(element)).collect()
}

#[test]
fn every_kernel_is_right_and_gives_the_same_bits_however_it_is_cut() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (op, &primitive) in BUILTIN.iter().flat_map(|op| Primitive::ALL.iter().map(move |each| (op, each))) {
        let Some(single) = kernel::select(op, primitive, Isa::Portable) else { continue };
        let unit = primitive.size();
        for (isa, count) in
            Isa::available().into_iter().flat_map(|isa| [0, 1, 7, 64, 131, 1000].map(|count| (isa, count)))
        {
            let (a, b) = (operand(&mut rng, unit, count), operand(&mut rng, unit, count));
            let mut all = a.clone();
            let to = all[1..].as_mut_ptr();
            // SAFETY: each holds `count` units.
            unsafe { kernel::select(op, primitive, isa).unwrap()(to, to, b[1..].as_ptr(), count * unit) };
            for ((a, b), got) in a[1..].chunks(unit).zip(b[1..].chunks(unit)).zip(all[1..].chunks(unit)) {
                let mut alone = vec![0; unit];
                // SAFETY: each holds one unit.
                unsafe { single(alone.as_mut_ptr(), a.as_ptr(), b.as_ptr(), unit) };
                assert!(is_right(op, primitive, a, b, got), "{op} on {primitive}, {isa:?}: {a:?} {b:?} gave {got:?}");
                assert_eq!(got, alone, "{op} on {primitive}, {isa:?}: {a:?} {b:?}");
            }
        }
    }
}

#[test]
fn ops_are_defined_where_mpi_defines_them() {
    let counts = BUILTIN.map(|op| Primitive::ALL.iter().filter(|&&each| op.supports(each)).count());
    assert_eq!(counts, [14, 14, 12, 12, 9, 9, 9, 9, 9, 9, 5, 5]);
    let error = Op::BitAnd.bind(&crate::View::from(&1.0f64).message).err().unwrap().to_string();
    assert!(error.starts_with("bitwise and is not defined on f64; it takes byte, i8,"), "{error}");
}
