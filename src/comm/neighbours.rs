//! The pattern of a halo exchange.

use std::sync::Arc;

use super::messages::Messages;
use crate::collective::Operand;
use crate::datatype::{Datatype, Detach, Message, Parts, PartsView, PartsViewMut};
use crate::error::{Result, refuse};

/// Which parts of one buffer go to which ranks, and which come from them.
///
/// It is checked once that nothing received overlaps anything else sent or received. A part sent
/// with a tag meets the part received with that tag, so two ranks may be neighbours twice over,
/// and a rank may be its own. Only the ranks named take part.
///
/// ```
/// use zcoll::{Comm, Datatype, Neighbours};
///
/// let mut world = Comm::world()?;
/// let (left, right) = ((world.rank() + world.size() - 1) % world.size(), (world.rank() + 1) % world.size());
/// let cell = |index| Datatype::of::<f64>().indexed_block(1, &[index]);
/// let halo = Neighbours::new(
///     &[(left, 0, cell(1)?), (right, 1, cell(3)?)],
///     &[(right, 0, cell(4)?), (left, 1, cell(0)?)],
/// )?;
///
/// let mut row = [0.0, 1.0, 2.0, 3.0, 0.0];
/// world.exchange(&halo, &mut row)?;
/// assert_eq!(row, [3.0, 1.0, 2.0, 3.0, 1.0]);
/// # Ok::<(), zcoll::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Neighbours {
    ranks: NeighbourRanks,
    sends: Parts,
    receives: Parts,
    /// Whether the two sides may lie in one buffer.
    are_disjoint: bool,
}

/// The ranks and tags of [`Comm::neighbour_alltoallw`](crate::Comm::neighbour_alltoallw). It is cheap to clone.
#[derive(Clone, Debug)]
pub struct NeighbourRanks(Arc<Edges>);

#[derive(Debug)]
struct Edges {
    sends: Vec<(usize, u32)>,
    receives: Vec<(usize, u32)>,
    highest_rank: Option<usize>,
}

impl NeighbourRanks {
    /// Each entry is a rank and a tag. Parts that go between two ranks with the same tag meet in order.
    pub fn new(sends: &[(usize, u32)], receives: &[(usize, u32)]) -> Self {
        let highest_rank = sends.iter().chain(receives).map(|edge| edge.0).max();
        Self(Arc::new(Edges { sends: sends.into(), receives: receives.into(), highest_rank }))
    }

    pub(super) fn highest_rank(&self) -> Option<usize> {
        self.0.highest_rank
    }

    pub(super) fn sends(&self) -> &[(usize, u32)] {
        &self.0.sends
    }

    pub(super) fn receives(&self) -> &[(usize, u32)] {
        &self.0.receives
    }

    #[inline]
    pub(super) fn bind<'a>(&self, input: PartsView<'a>, output: PartsViewMut<'a>) -> Result<Messages<Operand<'a>>> {
        let (given, wanted) = ([input.1.len(), output.1.len()], [self.sends().len(), self.receives().len()]);
        if given != wanted {
            refuse!(Argument, "the parts to send and to receive number {given:?}, but the neighbours {wanted:?}");
        }
        Ok(Messages::Neighbours { edges: self.clone(), sends: input.into(), receives: output.into() })
    }
}

impl Neighbours {
    /// Each entry is a rank, a tag, and a layout from the start of the buffer.
    pub fn new(sends: &[(usize, u32, Datatype)], receives: &[(usize, u32, Datatype)]) -> Result<Self> {
        let pattern = Self::separate(sends, receives)?;
        if pattern.sends.layout().meets(pattern.receives.layout())? {
            refuse!(
                Argument,
                "a part that is received overlaps one that is sent; exchange one axis at a time to fill corners"
            );
        }
        Ok(Self { are_disjoint: true, ..pattern })
    }

    /// A pattern for [`exchange_into`](crate::Comm::exchange_into) alone. What is received is laid out from the
    /// start of a buffer of its own.
    pub fn separate(sends: &[(usize, u32, Datatype)], receives: &[(usize, u32, Datatype)]) -> Result<Self> {
        let [(to, sends), (from, receives)] = [sends, receives].map(|side| -> (Vec<_>, Vec<_>) {
            side.iter().map(|(rank, tag, datatype)| ((*rank, *tag), datatype.clone())).unzip()
        });
        let (sends, receives) = (Parts::of_types(&sends)?, Parts::of_types(&receives)?);
        receives.layout().check_disjoint()?;
        Ok(Self { ranks: NeighbourRanks::new(&to, &from), sends, receives, are_disjoint: false })
    }

    #[inline]
    pub(super) fn bind<'a, T>(
        &self,
        buffer: &'a mut [T],
        view: impl for<'b> FnOnce(&Parts, &'b [T]) -> Result<PartsView<'b>>,
        view_mut: impl FnOnce(&Parts, &'a mut [T]) -> Result<PartsViewMut<'a>>,
    ) -> Result<Messages<Operand<'a>>> {
        if !self.are_disjoint {
            refuse!(Argument, "the pattern is for two buffers; call exchange_into, or make it with Neighbours::new");
        }
        let PartsView(sent, parts) = view(&self.sends, buffer)?;
        let Message { region, signature, makeup, backing } = sent.message;
        // SAFETY: the buffer stays borrowed for `'a`, and nothing that is received overlaps what is sent.
        let region = unsafe { region.detach() };
        let mut sends = Operand::new(Message { region, signature, makeup, backing }, Some(parts));
        // The gaps of what is sent are being written meanwhile.
        sends.message.region.keep_out_of_gaps();
        Ok(Messages::Neighbours {
            edges: self.ranks.clone(),
            sends,
            receives: view_mut(&self.receives, buffer)?.into(),
        })
    }

    #[inline]
    pub(super) fn bind_apart<'a>(
        &self,
        view: impl FnOnce(&Parts) -> Result<PartsView<'a>>,
        view_mut: impl FnOnce(&Parts) -> Result<PartsViewMut<'a>>,
    ) -> Result<Messages<Operand<'a>>> {
        self.ranks.bind(view(&self.sends)?, view_mut(&self.receives)?)
    }

    /// The exchange with offset 0 at `origin`. It reads no gaps.
    ///
    /// # Safety
    /// The pattern is from [`new`](Self::new). For `'a`, nothing writes what it sends, or uses what it receives.
    #[cfg(feature = "ndarray")]
    pub(crate) unsafe fn call_at<'a>(&self, origin: *mut u8) -> Result<super::Call<'a>> {
        // SAFETY: the caller's promise, and the gaps are ruled out next.
        let (mut input, mut output) =
            unsafe { (self.sends.view_raw(origin.cast())?, self.receives.view_raw_mut(origin.cast())?) };
        input.0.message.region.keep_out_of_gaps();
        output.0.message.region.keep_out_of_gaps();
        Ok(super::Call::neighbour_alltoallw(&self.ranks, input, output))
    }
}
