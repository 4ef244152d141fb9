//! The predefined types.

use crate::error::{Result, refuse};

macro_rules! primitives {
    ($($(#[$doc:meta])* $variant:ident $name:literal $size:literal $align:literal,)*) => {
        /// A predefined type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        // Views are moved by value on every call, and a field narrower than a word stalls those copies.
        #[repr(usize)]
        pub enum Primitive {
            $($(#[$doc])* $variant,)*
        }

        impl Primitive {
            /// Every primitive.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Its name in the notation.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// Its bytes in the packed stream, which has no padding.
            #[inline]
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size,)* }
            }

            pub(crate) const fn align(self) -> usize {
                match self { $(Self::$variant => $align,)* }
            }
        }
    };
}

primitives! {
    /** A byte with no meaning. A stream of them matches any stream of its size. */ Byte "byte" 1 1,
    /** A byte that is true unless it is zero. */ Bool "bool" 1 1,
    /** `i8`. */ I8 "i8" 1 1,
    /** `i16`. */ I16 "i16" 2 2,
    /** `i32`. */ I32 "i32" 4 4,
    /** `i64`. */ I64 "i64" 8 8,
    /** `u8`. */ U8 "u8" 1 1,
    /** `u16`. */ U16 "u16" 2 2,
    /** `u32`. */ U32 "u32" 4 4,
    /** `u64`. */ U64 "u64" 8 8,
    /** IEEE half precision. */ F16 "f16" 2 2,
    /** The upper half of an `f32`. */ Bf16 "bf16" 2 2,
    /** `f32`. */ F32 "f32" 4 4,
    /** `f64`. */ F64 "f64" 8 8,
    /** A complex number of two `f32`. */ C32 "c32" 8 4,
    /** A complex number of two `f64`. */ C64 "c64" 16 8,
    /** An `f32` and an index. */ F32I32 "f32_i32" 8 4,
    /** An `f64` and an index. */ F64I32 "f64_i32" 12 8,
    /** An `i64` and an index. */ I64I32 "i64_i32" 12 8,
    /** An `i32` and an index. */ I32I32 "i32_i32" 8 4,
    /** An `i16` and an index. */ I16I32 "i16_i32" 6 4,
}

impl Primitive {
    /// For a value-index pair, the type of the value. The index is an `i32` at the next aligned offset.
    pub(crate) const fn paired_value(self) -> Option<Self> {
        match self {
            Self::F32I32 => Some(Self::F32),
            Self::F64I32 => Some(Self::F64),
            Self::I64I32 => Some(Self::I64),
            Self::I32I32 => Some(Self::I32),
            Self::I16I32 => Some(Self::I16),
            _ => None,
        }
    }

    /// The narrowest real with this many decimal digits and this decimal exponent range.
    pub(crate) fn real_kind(precision: usize, range: usize) -> Result<Self> {
        match (precision, range) {
            (..=6, ..=37) => Ok(Self::F32),
            (..=15, ..=307) => Ok(Self::F64),
            _ => refuse!(Datatype, "no real has {precision} digits and range {range}; the widest has 15 and 307"),
        }
    }

    /// The narrowest integer that holds every number of `range` decimal digits.
    pub(crate) fn integer_kind(range: usize) -> Result<Self> {
        match range {
            ..=2 => Ok(Self::I8),
            3..=4 => Ok(Self::I16),
            5..=9 => Ok(Self::I32),
            10..=18 => Ok(Self::I64),
            _ => refuse!(Datatype, "no integer has range {range}; the widest has 18"),
        }
    }
}

impl std::fmt::Display for Primitive {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}
