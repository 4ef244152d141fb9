//! Rust types that can be sent as they are.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::fmt::Debug;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use num_complex::Complex;
use parking_lot::RwLock;

use super::{Datatype, Primitive};

/// A type whose slices are messages with no further description.
///
/// Numbers, complex numbers, [`Bool`], [`Located`] and arrays of them are elements.
/// [`#[derive(Element)]`](derive@crate::Element) or [`element!`](crate::element) makes a struct one, padding or not.
///
/// # Safety
/// `describe` must name each byte of the type that is not padding, once, with an extent that makes
/// up the type's size, and any bits in those bytes must be a valid value.
pub unsafe trait Element: Copy + Send + Sync + 'static {
    /// A datatype, and how many instances of it make one `Self`.
    #[doc(hidden)]
    fn describe() -> (&'static Datatype, usize);
}

macro_rules! predefined {
    ($($type:ty: $primitive:ident),*) => {$(
        // SAFETY: the primitive has the type's size and padding, and any bits are a value.
        unsafe impl Element for $type {
            #[inline]
            fn describe() -> (&'static Datatype, usize) {
                (Datatype::predefined(Primitive::$primitive), 1)
            }
        }
    )*};
}

predefined!(i8: I8, i16: I16, i32: I32, i64: I64, isize: I64, u8: U8, u16: U16, u32: U32, u64: U64, usize: U64);
predefined!(f16: F16, bf16: Bf16, f32: F32, f64: F64, Complex<f32>: C32, Complex<f64>: C64, Bool: Bool);
predefined!(Located<f32>: F32I32, Located<f64>: F64I32, Located<i64>: I64I32, Located<i32>: I32I32, Located<i16>: I16I32);

// SAFETY: an array is its elements with nothing between them.
unsafe impl<T: Element, const N: usize> Element for [T; N] {
    #[inline]
    fn describe() -> (&'static Datatype, usize) {
        let (datatype, count) = T::describe();
        (datatype, count * N)
    }
}

/// A truth value that any byte from another rank is safe in, as it would not be in a `bool`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bool(u8);

impl Bool {
    /// Lends `flags` to `work` as a slice that can be received into.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// let mut converged = [true, false];
    /// zcoll::Bool::with(&mut converged, |flags| world.allreduce(flags, zcoll::Op::LogicalAnd))?;
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn with<R>(flags: &mut [bool], work: impl FnOnce(&mut [Self]) -> R) -> R {
        struct Lent<'a>(&'a mut [Bool]);
        impl Drop for Lent<'_> {
            fn drop(&mut self) {
                self.0.iter_mut().for_each(|flag| flag.0 = flag.0.min(1));
            }
        }
        // SAFETY: the two types have one size, and `Lent` makes every byte 0 or 1 again before the
        // borrow ends, also when `work` panics.
        let lent = Lent(unsafe { std::slice::from_raw_parts_mut(flags.as_mut_ptr().cast(), flags.len()) });
        work(lent.0)
    }
}

impl From<bool> for Bool {
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

impl From<Bool> for bool {
    fn from(value: Bool) -> Self {
        value.0 != 0
    }
}

impl PartialEq for Bool {
    fn eq(&self, other: &Self) -> bool {
        bool::from(*self) == bool::from(*other)
    }
}

/// A value and an index, for [`Op::MinLoc`](crate::Op::MinLoc) and [`Op::MaxLoc`](crate::Op::MaxLoc).
/// It is laid out as the C struct is.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Located<V: PairValue> {
    /// What is compared.
    pub value: V,
    between: V::Between,
    /// Where it was found. Of equal values, the lowest index wins.
    pub index: i32,
    after: V::After,
}

impl<V: PairValue> Located<V> {
    /// Pairs a value with its index.
    pub fn new(value: V, index: i32) -> Self {
        Self { value, between: Zeroable::zeroed(), index, after: Zeroable::zeroed() }
    }
}

impl<V: PairValue> PartialEq for Located<V> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value && self.index == other.index
    }
}

// SAFETY: every field is `Pod`.
unsafe impl<V: PairValue> Zeroable for Located<V> {}
// SAFETY: every field is `Pod`, and `between` and `after` stand where the padding would.
unsafe impl<V: PairValue> Pod for Located<V> {}

mod sealed {
    pub trait Sealed {}
}

/// The types that MPI pairs with an index: `f32`, `f64`, `i16`, `i32` and `i64`.
pub trait PairValue: Pod + PartialEq + sealed::Sealed {
    #[doc(hidden)]
    type Between: Pod + Debug + Default + Send + Sync;
    #[doc(hidden)]
    type After: Pod + Debug + Default + Send + Sync;
}

macro_rules! pair_values {
    ($($type:ty: $between:literal $after:literal),*) => {$(
        impl sealed::Sealed for $type {}
        impl PairValue for $type {
            type Between = [u8; $between];
            type After = [u8; $after];
        }
        const _: () = assert!(size_of::<Located<$type>>() == size_of::<$type>() + $between + 4 + $after);
    )*};
}

pair_values!(f32: 0 0, f64: 0 4, i64: 0 4, i32: 0 0, i16: 2 0);

/// The datatype of the field that `select` picks.
#[doc(hidden)]
pub fn field_of<S, F: Element>(_select: fn(&S) -> *const F) -> Datatype {
    Datatype::of::<F>()
}

/// The datatype of a struct of `size` bytes, with fields of these types at these offsets.
#[doc(hidden)]
pub fn struct_of<const N: usize>(size: usize, offsets: [usize; N], types: [Datatype; N]) -> Datatype {
    Datatype::structure(&[1; N], &offsets.map(usize::cast_signed), &types)
        .and_then(|fields| fields.resized(0, size.cast_signed()))
        .expect("a struct's bounds fit in an isize")
}

/// The datatype of a generic struct, which is made once for each of its instances.
#[doc(hidden)]
pub fn datatype_once<F: FnOnce() -> Datatype + 'static>(make: F) -> &'static Datatype {
    static MADE: RwLock<BTreeMap<TypeId, &Datatype>> = RwLock::new(BTreeMap::new());
    // No other code can name the type of the closure, so none can plant a datatype for it.
    let key = TypeId::of::<F>();
    let known = MADE.read().get(&key).copied();
    known.unwrap_or_else(|| {
        let made = make();
        MADE.write().entry(key).or_insert_with(|| Box::leak(Box::new(made)))
    })
}

/// An element whose bits are all zero.
pub(crate) fn zeroed<T: Element>() -> T {
    // SAFETY: any bits are a valid element.
    unsafe { std::mem::zeroed() }
}

/// Makes a struct an [`Element`]. List every field; their order here is their order in the stream.
/// Padding is neither read nor written.
///
/// ```
/// #[derive(Clone, Copy)]
/// struct Particle { position: [f64; 3], id: u32 }
/// zcoll::element!(Particle { position, id });
///
/// let mut particles = vec![Particle { position: [0.0; 3], id: 7 }; 100];
/// zcoll::Comm::world()?.bcast(&mut particles, 0)?;
/// # Ok::<(), zcoll::Error>(())
/// ```
///
/// A field that cannot hold any bits is refused:
///
/// ```compile_fail
/// #[derive(Clone, Copy)]
/// struct Cell { alive: bool }
/// zcoll::element!(Cell { alive });
/// ```
///
/// So is a union, whose bytes need not all be there:
///
/// ```compile_fail
/// #[derive(Clone, Copy)]
/// union Word { whole: u64, low: u8 }
/// zcoll::element!(Word { whole });
/// ```
#[macro_export]
macro_rules! element {
    ($type:ident { $($field:tt),+ $(,)? }) => {
        // SAFETY: `@fields` names every field once.
        unsafe impl $crate::Element for $type {
            fn describe() -> (&'static $crate::Datatype, usize) {
                static DATATYPE: ::std::sync::OnceLock<$crate::Datatype> = ::std::sync::OnceLock::new();
                (::std::sync::OnceLock::get_or_init(&DATATYPE, || $crate::element!(@fields $($field)+)), 1)
            }
        }
    };
    (@fields $($field:tt)+) => {{
        // The pattern compiles only if each field is listed once, and `field_of` only if each is an element.
        let _ = |Self { $($field: _),+ }: Self| ();
        // A union would pass the pattern, but not this.
        let _ = |whole: Self| Self { ..whole };
        // No method is called here, since one of the caller's traits could take its place.
        let types = [$($crate::field_of(|whole: &Self| &raw const whole.$field)),+];
        $crate::struct_of(::std::mem::size_of::<Self>(), [$(::std::mem::offset_of!(Self, $field)),+], types)
    }};
}
