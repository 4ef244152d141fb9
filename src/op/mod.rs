//! Reduction operators, and their kernels over packed bytes.

mod fused;
mod kernel;
pub(crate) mod mean;
mod rules;
#[cfg(test)]
mod tests;
mod user;

pub(crate) use self::fused::{Fused, Sweep};
pub use self::user::UserOp;
pub(crate) use self::user::{is_within_closure, refuse_within_closure};
use crate::datatype::signature::{Signature, compatible};
use crate::datatype::{Makeup, Message, Primitive};
use crate::error::{Result, refuse};
use crate::isa::Isa;

/// How two elements combine.
///
/// The built-in ops work on any datatype of one primitive. Integers wrap. A floating-point result
/// is NaN if either operand is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Op {
    /// On integers, floats and complex numbers.
    Sum,
    /// On integers, floats and complex numbers.
    Product,
    /// On integers and floats.
    Min,
    /// On integers and floats.
    Max,
    /// On integers and `bool`. The result is 0 or 1.
    LogicalAnd,
    /// On integers and `bool`. The result is 0 or 1.
    LogicalOr,
    /// On integers and `bool`. The result is 0 or 1.
    LogicalXor,
    /// On integers and `byte`.
    BitAnd,
    /// On integers and `byte`.
    BitOr,
    /// On integers and `byte`.
    BitXor,
    /// On [`Located`](crate::Located) pairs: the least value, with the lowest index that has it.
    MinLoc,
    /// On [`Located`](crate::Located) pairs: the greatest value, with the lowest index that has it.
    MaxLoc,
    /// A closure, from [`Op::commutative`] or [`Op::ordered`].
    User(UserOp),
    /// The incoming element, for accumulates and local operations. No collective takes it.
    Replace,
    /// The element that is there, for accumulates and local operations. No collective takes it.
    NoOp,
    /// On floats and complex numbers, in collectives: the sum, divided by the number of ranks that went into it.
    Mean,
}

/// The names of the ops by their codes. The codes travel between ranks, so they never change.
const NAMES: [&str; 17] = [
    "sum",
    "product",
    "min",
    "max",
    "logical and",
    "logical or",
    "logical xor",
    "bitwise and",
    "bitwise or",
    "bitwise xor",
    "minloc",
    "maxloc",
    "a commutative closure",
    "an ordered closure",
    "replace",
    "no-op",
    "mean",
];

impl Op {
    #[inline]
    pub(crate) fn code(&self) -> u8 {
        match self {
            Self::Sum => 0,
            Self::Product => 1,
            Self::Min => 2,
            Self::Max => 3,
            Self::LogicalAnd => 4,
            Self::LogicalOr => 5,
            Self::LogicalXor => 6,
            Self::BitAnd => 7,
            Self::BitOr => 8,
            Self::BitXor => 9,
            Self::MinLoc => 10,
            Self::MaxLoc => 11,
            Self::User(user) => 13 - u8::from(user.inner().commutative),
            Self::Replace => 14,
            Self::NoOp => 15,
            Self::Mean => 16,
        }
    }

    /// The built-in op that has a code.
    #[inline]
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        use Op::*;
        const BUILT_IN: &[Op] = &[
            Sum, Product, Min, Max, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor, MinLoc, MaxLoc, Replace,
            NoOp,
        ];
        BUILT_IN.iter().find(|op| op.code() == code).cloned()
    }

    pub(crate) fn name_of(code: u8) -> &'static str {
        NAMES.get(usize::from(code)).unwrap_or(&"an unknown op")
    }

    /// Whether the op is defined on a primitive.
    pub fn supports(&self, primitive: Primitive) -> bool {
        match self {
            Self::User(user) => user.inner().signature == Signature::of(primitive),
            Self::Replace | Self::NoOp => true,
            Self::Mean => mean::Mean::of(primitive).is_some(),
            _ => kernel::select(self, primitive, Isa::Portable).is_some(),
        }
    }

    /// Fixes the op to the primitives of a message.
    #[inline(always)]
    pub(crate) fn bind(&self, message: &Message) -> Result<Reducer> {
        message.check_backing()?;
        let (unit, function) = match (self, message.makeup) {
            (Self::User(user), _) => (user.inner().unit_for(message)?, Function::User(user.clone())),
            (Self::Replace | Self::NoOp, _) => {
                refuse!(Argument, "{self} is for accumulates, and is no reduction; use bcast")
            }
            (Self::Mean, _) => {
                refuse!(Argument, "mean is for collectives, which know how many ranks to divide by; use sum")
            }
            (_, Makeup::Nothing) => return Ok(Reducer::default()),
            (op, Makeup::Only(primitive)) => match kernel::select(op, primitive, Isa::best()) {
                Some(kernel) => {
                    (primitive.size(), Function::Builtin(kernel, fused::select(op, primitive, Isa::best())))
                }
                None => return Err(op.undefined_on(primitive)),
            },
            (op, Makeup::Mixed) => {
                refuse!(
                    Argument,
                    "{op} needs a datatype of one primitive, and this one has several; use Op::commutative"
                )
            }
        };
        Ok(Reducer { unit, function })
    }

    #[cold]
    fn undefined_on(&self, primitive: Primitive) -> crate::Error {
        let allowed: Vec<_> =
            Primitive::ALL.iter().filter(|&&each| self.supports(each)).map(|each| each.name()).collect();
        crate::Error::Argument(format!("{self} is not defined on {primitive}; it takes {}", allowed.join(", ")))
    }
}

impl std::fmt::Display for Op {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(Self::name_of(self.code()))
    }
}

impl user::Inner {
    fn unit_for(&self, message: &Message) -> Result<usize> {
        if !(1..=Reducer::MAX_UNIT).contains(&self.unit) {
            refuse!(Argument, "an op's element must have 1 to {} bytes of data, not {}", Reducer::MAX_UNIT, self.unit);
        }
        let whole = self.signature.repeat(message.len() / self.unit);
        if !message.len().is_multiple_of(self.unit) || !compatible(whole.fingerprint(), message.signature.fingerprint())
        {
            refuse!(Argument, "the op takes {}, and the message is not a sequence of those", self.element);
        }
        Ok(self.unit)
    }
}

/// An op fixed to its operands' type.
#[derive(Clone)]
pub(crate) struct Reducer {
    /// Streams are cut only at multiples of this many bytes.
    pub unit: usize,
    function: Function,
}

#[derive(Clone)]
enum Function {
    Builtin(kernel::Kernel, Option<&'static Fused>),
    User(UserOp),
}

/// It does nothing.
impl Default for Reducer {
    fn default() -> Self {
        Self { unit: 1, function: Function::Builtin(|_, _, _, _| (), None) }
    }
}

impl Reducer {
    /// An element has to fit in the smallest staging slot.
    pub const MAX_UNIT: usize = 8 << 10;

    /// The loops that work on layouts where they lie, if the op has them.
    pub fn fused(&self) -> Option<&'static Fused> {
        if let Function::Builtin(_, fused) = self.function { fused } else { None }
    }

    pub fn is_closure(&self) -> bool {
        matches!(self.function, Function::User(_))
    }

    pub fn is_commutative(&self) -> bool {
        !matches!(&self.function, Function::User(user) if !user.inner().commutative)
    }

    /// `to = left op right` over `len` packed bytes, which are whole units at any alignment.
    /// It fails only if a closure panics.
    ///
    /// # Safety
    /// All three are valid for `len` bytes. `to` is one of the operands or overlaps neither.
    #[inline]
    pub unsafe fn apply(&self, to: *mut u8, left: *const u8, right: *const u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise is the one that both need.
        unsafe {
            match &self.function {
                Function::Builtin(kernel, _) => kernel(to, left, right, len),
                Function::User(user) => user.apply(to, left, right, len)?,
            }
        }
        Ok(())
    }
}
