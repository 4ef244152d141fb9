//! The pattern of a halo exchange.

use std::sync::Arc;

use bytemuck::Pod;

use super::messages::Messages;
use crate::collective::Operand;
use crate::datatype::{Datatype, Parts};
use crate::error::{Error, Result, refuse};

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
pub struct Neighbours(Arc<[Side; 2]>);

#[derive(Debug)]
struct Side {
    /// The rank and tag of each part.
    edges: Vec<(usize, u32)>,
    parts: Parts,
}

impl Side {
    fn new(edges: &[(usize, u32, Datatype)]) -> Result<Self> {
        let (edges, types): (_, Vec<_>) =
            edges.iter().map(|(rank, tag, datatype)| ((*rank, *tag), datatype.clone())).unzip();
        Ok(Self { edges, parts: Parts::of_types(&types)? })
    }
}

impl Neighbours {
    /// Each entry is a rank, a tag, and a layout from the start of the buffer.
    pub fn new(sends: &[(usize, u32, Datatype)], receives: &[(usize, u32, Datatype)]) -> Result<Self> {
        let sides = [Side::new(sends)?, Side::new(receives)?];
        let [sent, received] = sides.each_ref().map(|side| side.parts.whole().compiled());
        if received.overlaps()? {
            return Err(Error::Overlap);
        }
        if sent.meets(received)? {
            refuse!(
                Argument,
                "a part that is received overlaps one that is sent; exchange one axis at a time to fill corners"
            );
        }
        Ok(Self(Arc::new(sides)))
    }

    pub(super) fn sends(&self) -> &[(usize, u32)] {
        &self.0[0].edges
    }

    pub(super) fn receives(&self) -> &[(usize, u32)] {
        &self.0[1].edges
    }

    /// The caller keeps the buffer exclusively borrowed for as long as the messages are used.
    pub(super) fn bind<T: Pod>(&self, buffer: &mut [T]) -> Result<Messages> {
        let mut sends = Operand::from(self.0[0].parts.view(buffer)?);
        // The gaps of what is sent are being written meanwhile.
        sends.message.region.keep_out_of_gaps();
        Ok(Messages::Neighbours { edges: self.clone(), sends, receives: self.0[1].parts.view_mut(buffer)?.into() })
    }
}
