//! Closures as ops.

use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::copy_nonoverlapping;
use std::sync::Arc;

use super::Op;
use crate::datatype::signature::Signature;
use crate::datatype::{Datatype, Element};
use crate::error::{Error, Result};
use crate::layout::Run;

/// Applies the closure to packed bytes. It is called only from [`UserOp::apply`].
type Erased = dyn Fn(*mut u8, *const u8, *const u8, usize) + Send + Sync;

thread_local! {
    static IS_INSIDE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether this thread is in a closure.
#[inline]
pub(crate) fn is_within_closure() -> bool {
    IS_INSIDE.get()
}

/// Fails within a closure.
#[inline(always)]
pub(crate) fn refuse_within_closure() -> Result<()> {
    #[cold]
    fn refusal() -> Error {
        Error::Argument("the closure of an op cannot make or wait for a call; do that after the reduction".into())
    }
    if IS_INSIDE.get() { Err(refusal()) } else { Ok(()) }
}

/// A closure made into an op. It is cheap to clone.
#[derive(Clone)]
pub struct UserOp(Arc<Inner>);

pub(super) struct Inner {
    pub(super) commutative: bool,
    pub(super) unit: usize,
    pub(super) signature: Signature,
    pub(super) element: &'static str,
    function: Box<Erased>,
}

impl Op {
    /// An op from an associative closure whose operands may be swapped.
    ///
    /// The message is any datatype whose primitives are a sequence of `T`. Every rank gets the
    /// same bits so long as the closure gives the same bits for the same operands. A call that
    /// it makes on a communicator is refused. If it panics, the collective fails.
    ///
    /// ```
    /// let farthest = zcoll::Op::commutative(|a: f64, b: f64| a.abs().max(b.abs()));
    /// zcoll::Comm::world()?.allreduce(&mut [-3.0, 2.0], farthest)?;
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn commutative<T: Element>(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::User(UserOp::new(true, combine))
    }

    /// Like [`commutative`](Self::commutative), but the left operand always comes from lower ranks.
    ///
    /// ```
    /// // Composes maps of the form x -> a x + b.
    /// let compose = zcoll::Op::ordered(|[a, b]: [i64; 2], [c, d]: [i64; 2]| [a * c, b * c + d]);
    /// zcoll::Comm::world()?.allreduce(&mut [2i64, 1], compose)?;
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn ordered<T: Element>(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::User(UserOp::new(false, combine))
    }

    /// An op on packed elements of `unit` bytes, up to 8 KiB, whose type is known only at run time.
    ///
    /// `combine(left, right)` gets many whole elements at any alignment, and leaves the result in `right`.
    pub fn on_bytes(
        unit: usize,
        commutative: bool,
        combine: impl Fn(&[u8], &mut [u8]) + Send + Sync + 'static,
    ) -> Self {
        let function = Box::new(move |to: *mut u8, left: *const u8, right: *const u8, len: usize| {
            // SAFETY: `apply`'s caller vouches for `len` bytes, and `to` is written only once the operands are done with.
            unsafe {
                // An operand may be on loan from a rank that fails and takes it back, so the closure gets copies.
                let mut both = Vec::<u8>::with_capacity(2 * len);
                copy_nonoverlapping(left, both.as_mut_ptr(), len);
                copy_nonoverlapping(right, both.as_mut_ptr().add(len), len);
                both.set_len(2 * len);
                let (left, result) = both.split_at_mut(len);
                combine(left, result);
                copy_nonoverlapping(result.as_ptr(), to, len);
            }
        });
        let signature = Signature::Uniform { primitive: crate::Primitive::Byte, count: unit };
        Self::User(UserOp(Arc::new(Inner { commutative, unit, signature, element: "packed elements", function })))
    }
}

impl UserOp {
    fn new<T: Element>(commutative: bool, combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        let datatype = Datatype::of::<T>();
        let (unit, dense) = (datatype.size(), datatype.is_dense());
        let fields: Vec<Run> = datatype.compiled().cursor().collect();
        let function = move |to: *mut u8, left: *const u8, right: *const u8, len: usize| {
            // SAFETY: `apply`'s caller vouches for `len` bytes, and any bits are valid in an element.
            unsafe {
                if dense {
                    let (to, left, right) = (to.cast::<T>(), left.cast::<T>(), right.cast::<T>());
                    for i in 0..len / unit {
                        to.add(i).write_unaligned(combine(left.add(i).read_unaligned(), right.add(i).read_unaligned()));
                    }
                } else {
                    for at in (0..len).step_by(unit) {
                        pack(
                            &fields,
                            &combine(unpack(&fields, left.add(at)), unpack(&fields, right.add(at))),
                            to.add(at),
                        );
                    }
                }
            }
        };
        let (signature, element) = (datatype.sequence(), std::any::type_name::<T>());
        Self(Arc::new(Inner { commutative, unit, signature, element, function: Box::new(function) }))
    }

    pub(super) fn inner(&self) -> &Inner {
        &self.0
    }

    /// A panic becomes an error, since it may happen while another call is driving this one.
    ///
    /// # Safety
    /// As for `Reducer::apply`.
    pub(super) unsafe fn apply(&self, to: *mut u8, left: *const u8, right: *const u8, len: usize) -> Result<()> {
        let was_inside = IS_INSIDE.replace(true);
        let outcome = catch_unwind(AssertUnwindSafe(|| (self.0.function)(to, left, right, len)));
        IS_INSIDE.set(was_inside);
        outcome.map_err(|_| Error::Failed("the closure of a user op panicked".into()))
    }
}

/// # Safety
/// `fields` are the runs of `T`, and `packed` holds one element.
unsafe fn unpack<T: Element>(fields: &[Run], mut packed: *const u8) -> T {
    // What the stream leaves out may be a field to Rust, as in `Located`.
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the runs lie within `T`, and the rest is padding or takes zeros.
    unsafe {
        for field in fields {
            copy_nonoverlapping(packed, value.as_mut_ptr().cast::<u8>().offset(field.offset), field.len);
            packed = packed.add(field.len);
        }
        value.assume_init()
    }
}

/// # Safety
/// `fields` are the runs of `T`, and `packed` has room for one element.
unsafe fn pack<T: Element>(fields: &[Run], value: &T, mut packed: *mut u8) {
    for field in fields {
        // SAFETY: the runs lie within `T`.
        unsafe {
            copy_nonoverlapping(std::ptr::from_ref(value).cast::<u8>().offset(field.offset), packed, field.len);
            packed = packed.add(field.len);
        }
    }
}

impl std::fmt::Debug for UserOp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("UserOp").field("element", &self.0.element).field("commutative", &self.0.commutative).finish()
    }
}
