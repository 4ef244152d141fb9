//! One access to a window, and the checks that its origin and its target both make.

use bytemuck::{Pod, Zeroable};

use crate::convertor::{Place, Update, copy};
use crate::datatype::signature::{Signature, compatible};
use crate::datatype::{Binding, Datatype, Message, Region};
use crate::error::{Error, Result, refuse};
use crate::op::Op;

/// These follow the codes of the ops, which stand for accumulates.
pub(super) const PUT: u8 = 64;
pub(super) const GET: u8 = 65;
/// Its input is the value to compare with, and then the value to store.
pub(super) const SWAP: u8 = 66;
/// The widest element of a compare-and-swap.
pub(super) const WIDEST_SWAP: usize = 64;

/// All of an access but the target's datatype and the data.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Terms {
    pub action: u8,
    /// 1 if it is to the counters of the window's lock, and not to its data.
    pub to_counters: u8,
    /// 1 if the old contents go back to the origin.
    pub fetches: u8,
    pub unused: [u8; 5],
    /// The byte of the window that is the layout's offset 0, and the number of instances.
    pub origin: usize,
    pub count: usize,
    /// Of the origin's stream.
    pub len: usize,
    pub fingerprint: u64,
}

/// An access that has passed the checks.
pub(super) struct Access {
    pub region: Region<'static>,
    /// `None` for a compare-and-swap.
    update: Option<Update>,
    /// The stream is cut at multiples of this, which keeps each element whole.
    pub unit: usize,
}

impl Terms {
    /// Checks the access against a window.
    pub fn check(&self, datatype: &Datatype, window: Binding<'static>) -> Result<Access> {
        let region = window.region(datatype.layout(self.count)?, self.origin)?;
        let message = datatype.message(region, self.count);
        let fingerprint = message.signature.fingerprint();
        if self.len != message.len() || !compatible(self.fingerprint, fingerprint) {
            let origin = Signature::describe(self.fingerprint, self.len);
            let target = Signature::describe(fingerprint, message.len());
            refuse!(Argument, "the origin has {origin} and the target {target}; they must be the same");
        }
        let (update, unit) = self.update(datatype, &message)?;
        if !matches!(update, Some(Update::Keep)) && message.region.layout().overlaps()? {
            return Err(Error::Overlap);
        }
        Ok(Access { region: message.region, update, unit })
    }

    fn update(&self, datatype: &Datatype, message: &Message) -> Result<(Option<Update>, usize)> {
        Ok(match (self.action, Op::from_code(self.action), datatype.uniform()) {
            (PUT, ..) => (Some(Update::Replace), 1),
            (GET, ..) => (Some(Update::Keep), 1),
            (SWAP, ..) if self.len <= WIDEST_SWAP => (None, self.len.max(1)),
            (SWAP, ..) => refuse!(Argument, "compare_and_swap takes elements of up to {WIDEST_SWAP} bytes; use a lock"),
            (code, ..) if code == Op::Mean.code() => refuse!(Argument, "mean is for collectives; accumulate with sum"),
            (_, None, _) => refuse!(Argument, "a closure cannot travel to a target; accumulate with a built-in op"),
            (_, Some(op), Some((primitive, _))) => (Some(Update::new(&op, message)?), primitive.size()),
            _ if self.len == 0 => (Some(Update::Keep), 1),
            _ => refuse!(Argument, "an accumulate needs a datatype of one primitive; make one for each field"),
        })
    }
}

impl Access {
    /// The bytes of input for `len` bytes of the stream.
    pub fn input_len(&self, len: usize) -> usize {
        match self.update {
            None => 2 * len,
            Some(Update::Keep) => 0,
            Some(_) => len,
        }
    }

    /// Carries out `len` bytes of it from `at` on. The caller holds the latch.
    #[inline]
    pub fn apply(&self, at: usize, len: usize, input: Place, old: Option<Place>) -> Result<()> {
        let target = (&self.region, at);
        old.into_iter().for_each(|old| copy(old, target, len));
        let Some(update) = &self.update else {
            let [mut found, mut expected] = [[0; WIDEST_SWAP]; 2];
            self.region.pack(0, &mut found[..len]);
            input.0.pack(input.1, &mut expected[..len]);
            if found == expected {
                copy(target, (input.0, input.1 + len), len);
            }
            return Ok(());
        };
        update.apply(target, input, len)
    }
}
