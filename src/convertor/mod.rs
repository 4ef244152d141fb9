//! Convertors: between a typed buffer and its packed stream, a piece at a time.

mod elements;
mod fold;
mod kernel;
pub(crate) mod local;
mod mirrored;
#[cfg(test)]
mod tests;
mod transfer;
mod walk;

use bytemuck::Pod;

pub(crate) use self::elements::Elements;
pub(crate) use self::kernel::streaming::copy as copy_past_cache;
pub use self::local::ReduceConvertor;
pub(crate) use self::local::Update;
pub(crate) use self::transfer::{Place, append, combine, copy, copy_bytes};
use crate::datatype::{Binding, Datatype, Region, View, ViewMut};
use crate::error::{Context, Error, Result, refuse};

const GPU_HAS_FAILED: &str = "the buffer's GPU has failed";

/// Packs a typed buffer into pieces of any length.
///
/// ```
/// use zcoll::{Datatype, SendConvertor};
///
/// let numbers = [0u8, 1, 2, 3, 4, 5, 6, 7];
/// let mut convertor = SendConvertor::new(Datatype::of::<u8>().vector(4, 1, 2)?.view(&numbers)?);
/// let mut piece = [0; 3];
/// assert_eq!((convertor.pack(&mut piece), piece), (3, [0, 2, 4]));
/// assert_eq!(convertor.stage()?, [6]);
///
/// convertor.rebind(&numbers, 1)?;
/// assert_eq!(convertor.stage()?, [1, 3, 5, 7]);
/// # Ok::<(), zcoll::Error>(())
/// ```
pub struct SendConvertor<'a> {
    region: Region<'a>,
    position: usize,
}

/// Unpacks pieces of any length into a typed buffer. It never writes a gap.
///
/// ```
/// use zcoll::{Datatype, RecvConvertor};
///
/// // Two ranks' results lie in one temporary, and each goes to its own slot.
/// let gathered = [1, 2, 3, 4];
/// let (mut first, mut second) = ([0u8; 3], [0u8; 3]);
/// let mut convertor = RecvConvertor::new(Datatype::of::<u8>().vector(2, 1, 2)?.view_mut(&mut first)?);
/// convertor.process(&gathered, 0)?;
/// convertor.rebind(&mut second, 0)?;
/// convertor.process(&gathered, 2)?;
/// assert_eq!((first, second), ([1, 0, 2], [3, 0, 4]));
/// # Ok::<(), zcoll::Error>(())
/// ```
pub struct RecvConvertor<'a> {
    region: Region<'a>,
    position: usize,
}

macro_rules! common {
    ($($convertor:ident),*) => {$(
        impl $convertor<'_> {
            /// The packed byte that comes next.
            pub fn position(&self) -> usize {
                self.position
            }

            /// The bytes from the position to the end of the stream.
            #[inline]
            pub fn remaining(&self) -> usize {
                self.region.len() - self.position
            }

            /// Moves to any packed byte, without walking there.
            pub fn seek(&mut self, position: usize) -> Result<()> {
                if position > self.region.len() {
                    refuse!(Argument, "cannot seek to byte {position} of a stream of {}", self.region.len());
                }
                self.position = position;
                Ok(())
            }

            /// Takes up to `len` bytes of the stream, and returns where they start and how many they are.
            #[inline]
            fn advance(&mut self, len: usize) -> (usize, usize) {
                let taken = (self.position, len.min(self.remaining()));
                self.position += taken.1;
                taken
            }

            /// The part of a temporary that the rest of the stream takes.
            #[inline]
            fn part_of(&self, len: usize, offset: usize) -> Result<std::ops::Range<usize>> {
                match offset.checked_add(self.remaining()) {
                    Some(end) if end <= len => Ok(offset..end),
                    _ => Err(misfit(self.remaining(), offset, len)),
                }
            }

            fn temporary(&self) -> Result<Vec<u8>> {
                let mut temporary = Vec::new();
                temporary.try_reserve_exact(self.remaining()).cannot("stage the whole stream; convert it in pieces")?;
                temporary.resize(self.remaining(), 0);
                Ok(temporary)
            }
        }

        impl std::fmt::Debug for $convertor<'_> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($convertor)).field("layout", self.region.layout()).field("position", &self.position).finish()
            }
        }
    )*};
}

common!(SendConvertor, RecvConvertor);

#[cold]
fn misfit(bytes: usize, offset: usize, len: usize) -> Error {
    Error::Argument(format!("{bytes} bytes at offset {offset} do not fit a temporary of {len}"))
}

impl<'a> SendConvertor<'a> {
    /// A convertor at the start of the stream.
    #[inline]
    pub fn new(view: impl Into<View<'a>>) -> Self {
        Self { region: view.into().message.region, position: 0 }
    }

    /// Fills `piece` with the next bytes, and returns how many there were. It may stop inside an element.
    ///
    /// # Panics
    /// If the buffer is on a GPU that has failed. [`process`](Self::process) returns that as an error.
    #[inline]
    pub fn pack(&mut self, piece: &mut [u8]) -> usize {
        let (at, len) = self.advance(piece.len());
        self.region.pack_anywhere(at, &mut piece[..len]).expect(GPU_HAS_FAILED);
        len
    }

    /// Packs the rest of the stream into a new temporary.
    pub fn stage(&mut self) -> Result<Vec<u8>> {
        let mut temporary = self.temporary()?;
        self.process(&mut temporary, 0).map(|()| temporary)
    }

    /// Packs the rest of the stream into `temporary`, from `offset` on.
    #[inline]
    pub fn process(&mut self, temporary: &mut [u8], offset: usize) -> Result<()> {
        let part = self.part_of(temporary.len(), offset)?;
        let (at, _) = self.advance(part.len());
        self.region.pack_anywhere(at, &mut temporary[part])
    }

    /// Starts again with the same layout in another buffer, whose byte `origin` is offset 0.
    pub fn rebind<T: Pod>(&mut self, buffer: &'a [T], origin: usize) -> Result<()> {
        self.region = Binding::shared(buffer).region(self.region.layout().clone(), origin)?;
        self.position = 0;
        Ok(())
    }
}

impl<'a> RecvConvertor<'a> {
    /// A convertor at the start of the stream.
    #[inline]
    pub fn new(view: impl Into<ViewMut<'a>>) -> Self {
        Self { region: view.into().message.region, position: 0 }
    }

    /// Unpacks `piece` as the next bytes, and returns how many it took. It may stop inside an element.
    ///
    /// # Panics
    /// If the buffer is on a GPU that has failed. [`process`](Self::process) returns that as an error.
    #[inline]
    pub fn unpack(&mut self, piece: &[u8]) -> usize {
        let (at, len) = self.advance(piece.len());
        self.region.unpack_anywhere(at, &piece[..len]).expect(GPU_HAS_FAILED);
        len
    }

    /// A zeroed temporary for the rest of the stream, to receive into and then [`process`](Self::process).
    pub fn stage(&self) -> Result<Vec<u8>> {
        self.temporary()
    }

    /// Unpacks the rest of the stream from `temporary`, from `offset` on.
    #[inline]
    pub fn process(&mut self, temporary: &[u8], offset: usize) -> Result<()> {
        let part = self.part_of(temporary.len(), offset)?;
        let (at, _) = self.advance(part.len());
        self.region.unpack_anywhere(at, &temporary[part])
    }

    /// Starts again with the same layout in another buffer, whose byte `origin` is offset 0.
    pub fn rebind<T: Pod>(&mut self, buffer: &'a mut [T], origin: usize) -> Result<()> {
        self.region = Binding::exclusive(buffer).region(self.region.layout().clone(), origin)?;
        self.position = 0;
        Ok(())
    }
}

impl Datatype {
    /// Packs one instance from `buffer` into a new vector.
    ///
    /// ```
    /// let odd = zcoll::Datatype::of::<u8>().indexed_block(1, &[1, 3])?;
    /// assert_eq!(odd.pack(b"abcd")?, b"bd");
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn pack<T: Pod>(&self, buffer: &[T]) -> Result<Vec<u8>> {
        SendConvertor::new(self.view(buffer)?).stage()
    }
}
