//! A hash of a type's sequence of primitives that composes under concatenation and repetition.

use super::Primitive;

/// The hash is a polynomial in `BASE`, modulo this Mersenne prime.
const PRIME: u64 = (1 << 61) - 1;
const BASE: u64 = 0x0b3c_5f71_d29e_4a87;

/// Set in the digest of one repeated primitive, whose code is then the low byte.
const UNIFORM: u64 = 1 << 63;

/// The highest bit in the fingerprint of mixed primitives, which then fits a short header. Two different sequences of one
/// size pass for each other once in a billion times.
const MIXED: u64 = 1 << 30;

/// The fingerprint of plain bytes, which match any stream of their size.
pub(crate) const ANY: u64 = 0;

/// Whether streams of one size with these fingerprints may be sent to each other.
#[inline]
pub(crate) fn compatible(a: u64, b: u64) -> bool {
    a == b || a == ANY || b == ANY
}

/// The only primitive of a stream with this fingerprint.
pub(crate) fn only_primitive(fingerprint: u64) -> Option<Primitive> {
    Primitive::ALL.get(fingerprint as u8 as usize).copied().filter(|_| fingerprint & UNIFORM != 0)
}

/// Whether a shorter stream may be the start of a longer one. Only streams of one primitive each
/// can be told apart.
pub(crate) fn begins(shorter: u64, longer: u64) -> bool {
    shorter & longer & UNIFORM == 0 || shorter as u8 == longer as u8
}

/// The bytes of a stream with this fingerprint, if it is of one primitive.
pub(crate) fn stream_len(fingerprint: u64) -> Option<u64> {
    let primitive = Primitive::ALL.get(fingerprint as u8 as usize).filter(|_| fingerprint & UNIFORM != 0)?;
    Some(((fingerprint & !UNIFORM) >> 8) * primitive.size() as u64)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signature {
    /// `count` of one primitive that is no pair. The common case needs no arithmetic.
    Uniform { primitive: Primitive, count: usize },
    /// Two or more primitives. `power` is `BASE` to the length of the sequence.
    Mixed { hash: u64, power: u64 },
}

impl Signature {
    pub const EMPTY: Self = Self::Uniform { primitive: Primitive::Byte, count: 0 };

    pub fn of(primitive: Primitive) -> Self {
        match primitive.paired_value() {
            Some(value) => Self::of(value).then(Self::of(Primitive::I32)),
            None => Self::Uniform { primitive, count: 1 },
        }
    }

    /// This sequence followed by another.
    #[inline]
    pub fn then(self, next: Self) -> Self {
        match (self, next) {
            (Self::EMPTY, only) | (only, Self::EMPTY) => only,
            (Self::Uniform { primitive, count }, Self::Uniform { primitive: same, count: more })
                if primitive == same =>
            {
                Self::Uniform { primitive, count: count + more }
            }
            _ => {
                let (hash, power) = join(self.polynomial(), next.polynomial());
                Self::Mixed { hash, power }
            }
        }
    }

    /// This sequence `times` times over. The caller has checked that the size fits.
    #[inline]
    pub fn repeat(self, times: usize) -> Self {
        match self {
            _ if times == 0 => Self::EMPTY,
            Self::Uniform { primitive, count } => Self::Uniform { primitive, count: count * times },
            Self::Mixed { hash, power } => {
                let (hash, power) = repeat((hash, power), times);
                Self::Mixed { hash, power }
            }
        }
    }

    /// Whether the sequence could be this many equal ones. Of a mixed one it is not known.
    #[inline]
    pub fn divides_into(self, pieces: usize) -> bool {
        !matches!(self, Self::Uniform { count, .. } if !count.is_multiple_of(pieces))
    }

    /// Equal whenever the sequences are.
    #[inline]
    pub fn digest(self) -> u64 {
        match self {
            Self::Uniform { primitive, count } => ((count as u64) << 8 | primitive as u64) | UNIFORM,
            Self::Mixed { hash, .. } => hash + 1,
        }
    }

    /// What a message carries for its receiver to check, with [`compatible`].
    #[inline]
    pub fn fingerprint(self) -> u64 {
        match self {
            Self::Uniform { primitive: Primitive::Byte, .. } => ANY,
            Self::Uniform { .. } => self.digest(),
            Self::Mixed { hash, .. } => hash & (MIXED - 1) | MIXED,
        }
    }

    /// Words for a stream of `bytes` bytes that had this fingerprint.
    pub fn describe(fingerprint: u64, bytes: usize) -> String {
        match only_primitive(fingerprint) {
            _ if fingerprint == ANY => format!("{bytes} bytes"),
            Some(primitive) => format!("{} {primitive}", bytes / primitive.size()),
            _ => format!("{bytes} bytes of mixed primitives (signature {fingerprint:x})"),
        }
    }

    fn polynomial(self) -> (u64, u64) {
        match self {
            Self::Uniform { primitive, count } => repeat((primitive as u64 + 1, BASE), count),
            Self::Mixed { hash, power } => (hash, power),
        }
    }
}

fn multiply(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    ((product as u64 & PRIME) + (product >> 61) as u64) % PRIME
}

fn join(a: (u64, u64), b: (u64, u64)) -> (u64, u64) {
    ((multiply(a.0, b.1) + b.0) % PRIME, multiply(a.1, b.1))
}

fn repeat(mut block: (u64, u64), mut times: usize) -> (u64, u64) {
    let mut all = (0, 1);
    while times > 0 {
        if times & 1 == 1 {
            all = join(all, block);
        }
        block = join(block, block);
        times >>= 1;
    }
    all
}
