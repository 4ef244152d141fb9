//! What every rank holds, and what an op makes of it, in arithmetic that needs no kernel.
//!
//! Floats hold small whole numbers, whose sums and products are exact in any order.

use fastrand::Rng;
use zcoll::{Op, bf16, f16};

/// An element: its layout, its extent, and the offset and length of each of its fields.
#[derive(Clone, Copy)]
pub struct Element {
    pub text: &'static str,
    pub extent: usize,
    pub fields: &'static [(usize, usize)],
}

const fn element(text: &'static str, extent: usize, fields: &'static [(usize, usize)]) -> Element {
    Element { text, extent, fields }
}

const INTEGERS: [Element; 8] = [
    element("u32", 4, &[(0, 4)]),
    element("i8", 1, &[(0, 1)]),
    element("u8", 1, &[(0, 1)]),
    element("i16", 2, &[(0, 2)]),
    element("u16", 2, &[(0, 2)]),
    element("i32", 4, &[(0, 4)]),
    element("i64", 8, &[(0, 8)]),
    element("u64", 8, &[(0, 8)]),
];
const FLOATS: [Element; 4] = [
    element("f64", 8, &[(0, 8)]),
    element("f32", 4, &[(0, 4)]),
    element("f16", 2, &[(0, 2)]),
    element("bf16", 2, &[(0, 2)]),
];
const COMPLEX: Element = element("c64", 16, &[(0, 16)]);
const PAIRS: [Element; 3] =
    [element("f32_i32", 8, &[(0, 8)]), element("f64_i32", 16, &[(0, 12)]), element("i16_i32", 8, &[(0, 2), (4, 4)])];
const RECORD: Element = element("struct([1,1,1],[0,8,16],[i32,f64,u8])", 24, &[(0, 4), (8, 9)]);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// The data is only moved, so it is any bits.
    None,
    Sum,
    Product,
    Min,
    Max,
    And,
    Or,
    Xor,
    BitAnd,
    BitOr,
    BitXor,
    MinLoc,
    MaxLoc,
    /// A closure that is not commutative.
    Compose,
}

/// Composes two maps x -> a x + b on 16 bits, each held as a above b.
fn compose(first: u32, second: u32) -> u32 {
    let ([a, b], [c, d]) = ([first >> 16, first & 0xffff], [second >> 16, second & 0xffff]);
    (a * c) << 16 | (b * c + d) & 0xffff
}

/// A hash of three numbers.
pub fn mix(seed: u64, a: usize, b: usize) -> u64 {
    let stir = |hash: u64, word: usize| (hash ^ hash >> 29 ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = stir(stir(stir(seed, a), b), 0);
    hash ^ hash >> 32
}

#[derive(Clone, Copy)]
pub struct Values {
    pub element: Element,
    pub rule: Rule,
    seed: u64,
    ranks: usize,
    is_integer: bool,
    is_signed: bool,
    /// The element's bytes in the stream.
    pub size: usize,
}

impl Values {
    /// With `dense`, elements side by side are one run.
    pub fn random(rng: &mut Rng, ranks: usize, reduces: bool, dense: bool) -> Self {
        use Rule::*;
        let (elements, rules): (&[Element], &[Rule]) = match rng.u8(..10) {
            0..3 => (&INTEGERS, &[Sum, Product, Min, Max, And, Or, Xor, BitAnd, BitOr, BitXor]),
            3..6 => (&FLOATS, &[Sum, Sum, Product, Min, Max]),
            6 => (&[COMPLEX], &[Sum]),
            7 if !reduces && !dense => (&[RECORD], &[None]),
            7 => (&PAIRS[..if dense { 1 } else { 3 }], &[MinLoc, MaxLoc]),
            _ => (&INTEGERS[..1], &[Compose]),
        };
        let (element, rule) =
            (elements[rng.usize(..elements.len())], if reduces { rules[rng.usize(..rules.len())] } else { None });
        let (is_integer, size) =
            (INTEGERS.iter().any(|each| each.text == element.text), element.fields.iter().map(|field| field.1).sum());
        Self { element, rule, seed: rng.u64(..), ranks, is_integer, is_signed: element.text.starts_with('i'), size }
    }

    pub fn op(&self) -> Op {
        match self.rule {
            Rule::None | Rule::Sum => Op::Sum,
            Rule::Product => Op::Product,
            Rule::Min => Op::Min,
            Rule::Max => Op::Max,
            Rule::And => Op::LogicalAnd,
            Rule::Or => Op::LogicalOr,
            Rule::Xor => Op::LogicalXor,
            Rule::BitAnd => Op::BitAnd,
            Rule::BitOr => Op::BitOr,
            Rule::BitXor => Op::BitXor,
            Rule::MinLoc => Op::MinLoc,
            Rule::MaxLoc => Op::MaxLoc,
            Rule::Compose => Op::ordered(compose),
        }
    }

    /// A rank's element, as a number. A pair is its value times 2^32, plus its index.
    fn number(&self, rank: usize, index: usize) -> i128 {
        let hash = mix(self.seed, rank, index);
        // With many ranks only a few take part in each element, which keeps results small and varied.
        let among = |few: usize| (rank + index) % self.ranks < few;
        match self.rule {
            Rule::None => (i128::from(hash) << 64) | i128::from(hash.rotate_left(17) ^ self.seed),
            Rule::MinLoc | Rule::MaxLoc => (i128::from(hash % 5) << 32) + i128::from(hash >> 48),
            Rule::And if !among(2) => 1,
            Rule::Or | Rule::BitOr if !among(2) => 0,
            Rule::BitAnd if !among(2) => -1,
            Rule::And | Rule::Or | Rule::Xor => i128::from(hash % 2 * (hash >> 58)),
            Rule::Compose => i128::from(hash as u32 | 1 << 16),
            _ if self.is_integer => {
                let (unused, bits) = (64 - 8 * self.size, hash | u64::from(self.rule == Rule::Product));
                if self.is_signed {
                    i128::from((bits << unused) as i64 >> unused)
                } else {
                    i128::from(bits << unused >> unused)
                }
            }
            Rule::Sum => i128::from(among(32)) * (i128::from(hash % 8) - 3),
            Rule::Product => [1, -1, 2, -3][hash as usize % if among(4) { 4 } else { 2 }],
            _ => i128::from(hash % 200) - 100,
        }
    }

    fn combine(&self, a: i128, b: i128) -> i128 {
        match self.rule {
            Rule::None | Rule::Sum => a + b,
            Rule::Product => a.wrapping_mul(b),
            Rule::Min | Rule::MinLoc => a.min(b),
            Rule::Max => a.max(b),
            Rule::MaxLoc => {
                if a >> 32 == b >> 32 {
                    a.min(b)
                } else {
                    a.max(b)
                }
            }
            Rule::And => (a != 0 && b != 0).into(),
            Rule::Or => (a != 0 || b != 0).into(),
            Rule::Xor => ((a != 0) != (b != 0)).into(),
            Rule::BitAnd => a & b,
            Rule::BitOr => a | b,
            Rule::BitXor => a ^ b,
            Rule::Compose => compose(a as u32, b as u32).into(),
        }
    }

    fn encode(&self, number: i128, stream: &mut Vec<u8>) {
        let (small, value, index) = (number as i64, (number >> 32) as i16, (number as i32).to_ne_bytes());
        match self.element.text {
            _ if self.is_integer || self.rule == Rule::None => {
                let skip = if cfg!(target_endian = "big") { 16 - self.size } else { 0 };
                stream.extend_from_slice(&number.to_ne_bytes()[skip..skip + self.size]);
            }
            "f64" => stream.extend((small as f64).to_ne_bytes()),
            "f32" => stream.extend((small as f32).to_ne_bytes()),
            "f16" => stream.extend(f16::from_f32(small as f32).to_ne_bytes()),
            "bf16" => stream.extend(bf16::from_f32(small as f32).to_ne_bytes()),
            "c64" => stream.extend([small, -2 * small].into_iter().flat_map(|part| (part as f64).to_ne_bytes())),
            "f32_i32" => stream.extend(f32::from(value).to_ne_bytes().into_iter().chain(index)),
            "f64_i32" => stream.extend(f64::from(value).to_ne_bytes().into_iter().chain(index)),
            _ => stream.extend(value.to_ne_bytes().into_iter().chain(index)),
        }
    }

    /// The packed elements at `indices`, combined over `ranks` in order. Those of one rank are its own.
    pub fn stream(&self, ranks: std::ops::Range<usize>, indices: std::ops::Range<usize>) -> Vec<u8> {
        let mut stream = Vec::with_capacity(indices.len() * self.size);
        for index in indices {
            let all = ranks.clone().map(|rank| self.number(rank, index)).reduce(|a, b| self.combine(a, b));
            self.encode(all.unwrap_or(0), &mut stream);
        }
        stream
    }
}
