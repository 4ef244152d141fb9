//! A call's input or output: typed blocks of the program's memory.

use smallvec::SmallVec;
use zcoll::{Datatype, Parts, PartsView, PartsViewMut, Result, View, ViewMut};

use super::block::Block;
use super::parts::RecentParts;
use super::types::{Flavour, Type};
use crate::calls::call::{BufferArgs, Numbers, Shape};
use crate::host::{Host, Pointer, handle_at};

/// Where a side that has a block for each rank keeps them.
pub type Room = SmallVec<[Block; 16]>;

/// For an input and an output.
#[inline]
pub fn rooms() -> [Room; 2] {
    [Room::new(), Room::new()]
}

#[derive(Clone, Copy)]
pub enum Blocks<'a> {
    One(Block),
    /// One for each rank.
    Each(&'a [Block]),
}

#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub base: Pointer,
    pub blocks: Blocks<'a>,
}

impl Default for Operand<'_> {
    #[inline]
    fn default() -> Self {
        Self { base: std::ptr::null_mut(), blocks: Blocks::One(Block::default()) }
    }
}

/// Lists a block for each of `parts` ranks. `None` if the arguments are not valid.
#[inline(always)]
unsafe fn list(host: &Host, shape: &Shape, parts: usize, room: &mut Room) -> Option<()> {
    // SAFETY: the arrays have an entry for each rank, and the handles are valid if they are not null.
    unsafe {
        let number = |numbers: Numbers, rank| numbers.get(rank).map(|number| number as isize);
        match *shape {
            Shape::Typed(_, _, types) if types.is_null() && parts > 0 => return None,
            Shape::Typed(counts, offsets, types) => {
                for rank in 0..parts {
                    let count = counts.get(rank)?;
                    let of = if count == 0 { None } else { Type::find(host, handle_at(types, rank)) };
                    room.push(Block { offset: number(offsets, rank)?, ..Block::of(of, count)? });
                }
            }
            Shape::Displaced(counts, places, of) => {
                let of = Type::find(host, of);
                for rank in 0..parts {
                    let block = Block::of(of, counts.get(rank)?)?;
                    room.push(Block { offset: number(places, rank)?.checked_mul(block.extent())?, ..block });
                }
            }
            Shape::Counted(counts, of) => {
                side_by_side(Type::find(host, of), (0..parts).map(|it| counts.get(it)), room)?
            }
            Shape::Even(count, of) => side_by_side(Type::find(host, of), (0..parts).map(|_| Some(count)), room)?,
        }
    }
    Some(())
}

fn side_by_side(of: Option<&'static Type>, counts: impl Iterator<Item = Option<i64>>, room: &mut Room) -> Option<()> {
    let mut end = 0isize;
    for count in counts {
        let block = Block { offset: end, ..Block::of(of, count?)? };
        end = end.checked_add((block.count as isize).checked_mul(block.extent())?)?;
        room.push(block);
    }
    Some(())
}

impl<'a> Operand<'a> {
    /// A side with a part for each of `parts` ranks. `None` if the arguments are not valid.
    #[inline(always)]
    pub unsafe fn new(host: &Host, (base, shape): &BufferArgs, parts: usize, room: &'a mut Room) -> Option<Self> {
        // SAFETY: the program's promises.
        let blocks = unsafe {
            match *shape {
                Shape::Even(count, of) => Blocks::One(Block::new(host, count.checked_mul(parts as i64)?, of)?),
                _ => list(host, shape, parts, room).map(|()| Blocks::Each(room))?,
            }
        };
        (base.addr() != host.in_place).then_some(Self { base: *base, blocks })
    }

    /// A side of a neighbourhood call, with a part for each neighbour that `is_there`. With `is_shared` all get the same.
    #[inline]
    pub unsafe fn for_neighbours(
        host: &Host,
        (base, shape): &BufferArgs,
        is_there: &[bool],
        is_shared: bool,
        room: &'a mut Room,
    ) -> Option<Self> {
        // SAFETY: the arrays have an entry for each neighbour.
        unsafe { list(host, shape, if is_shared { 1 } else { is_there.len() }, room) }?;
        if is_shared {
            room.resize(is_there.len(), room[0]);
        }
        if is_there.contains(&false) {
            let mut is_there = is_there.iter();
            room.retain(|_| is_there.next() == Some(&true));
        }
        (base.addr() != host.in_place).then_some(Self { base: *base, blocks: Blocks::Each(room) })
    }

    #[inline]
    pub fn blocks(&self) -> &[Block] {
        match &self.blocks {
            Blocks::One(block) => std::slice::from_ref(block),
            Blocks::Each(blocks) => blocks,
        }
    }

    pub fn len(&self) -> usize {
        self.blocks().iter().map(Block::len).sum()
    }

    /// Whether the types of all its data have been committed.
    #[inline(always)]
    pub unsafe fn is_committed(&self, host: &Host) -> bool {
        // SAFETY: the handles are still valid.
        let is_committed = |block: &Block| block.count == 0 || unsafe { block.is_committed(host) };
        match self.blocks {
            Blocks::One(block) => is_committed(&block),
            Blocks::Each(blocks) => blocks.iter().all(is_committed),
        }
    }

    /// Whether it has data, but no buffer.
    #[inline(always)]
    pub fn is_missing(&self) -> bool {
        self.base.is_null()
            && match self.blocks {
                Blocks::One(block) => block.count > 0 && !block.is_at_an_address(),
                Blocks::Each(blocks) => !blocks.iter().all(Block::is_at_an_address),
            }
    }

    /// One rank's part of `size`.
    #[inline]
    pub fn part(self, rank: usize, size: usize) -> Self {
        let block = match self.blocks {
            Blocks::One(all) => {
                Block { count: all.count / size, offset: (all.count / size * rank) as isize * all.extent(), ..all }
            }
            Blocks::Each(blocks) => blocks[rank],
        };
        Self { base: self.base, blocks: Blocks::One(block) }
    }

    /// A single block, moved to the start of another buffer.
    #[inline]
    pub fn moved_to(self, base: Pointer) -> Self {
        Self { base, blocks: Blocks::One(Block { offset: 0, ..self.blocks()[0] }) }
    }

    pub unsafe fn pack(&self, host: &Host) -> Result<Vec<u8>> {
        let mut packed = vec![0; self.len()];
        // SAFETY: there is room for every block.
        unsafe { self.pack_into(host, &mut packed) }.map(|()| packed)
    }

    /// `packed` is as long as what `pack` gives.
    pub unsafe fn pack_into(&self, host: &Host, packed: &mut [u8]) -> Result<()> {
        // SAFETY: there is room for every block.
        unsafe { self.convert(host, packed.as_mut_ptr().cast(), true) }
    }

    /// `packed` is as long as what `pack` gives.
    pub unsafe fn unpack(&self, host: &Host, packed: &[u8]) -> Result<()> {
        // SAFETY: unpacking only reads it.
        unsafe { self.convert(host, packed.as_ptr().cast_mut().cast(), false) }
    }

    unsafe fn convert(&self, host: &Host, mut packed: Pointer, packs: bool) -> Result<()> {
        for block in self.blocks() {
            // SAFETY: the caller vouches for both sides.
            unsafe { block.convert_anyhow(host, self.base, packed, packs) }?;
            packed = packed.wrapping_byte_add(block.len());
        }
        Ok(())
    }

    /// The operand where it lies, if zcoll can import it.
    #[inline(always)]
    pub unsafe fn described<'b>(
        self,
        host: &Host,
        flavour: Flavour,
        recent: &'b mut RecentParts,
    ) -> Option<Described<'b>> {
        // SAFETY: the handles are still valid.
        unsafe {
            Some(match self.blocks {
                Blocks::One(block) => Described::Whole(
                    self.base.wrapping_byte_offset(block.offset),
                    block.datatype(host, flavour)?,
                    block.count,
                ),
                Blocks::Each(blocks) => Described::Parts(self.base, recent.find(host, blocks, flavour)?),
            })
        }
    }
}

/// An operand in zcoll's terms. Its views last for as long as the memory behind it does.
#[derive(Clone, Copy)]
pub enum Described<'a> {
    Whole(Pointer, &'a Datatype, usize),
    Parts(Pointer, &'a Parts),
}

impl Described<'_> {
    #[inline(always)]
    pub unsafe fn view(&self) -> Result<View<'static>> {
        let Self::Whole(origin, datatype, count) = self else { unreachable!("the plan gives each kind its shapes") };
        // SAFETY: the caller vouches for the memory.
        unsafe { datatype.view_raw(*origin, *count) }
    }

    #[inline(always)]
    pub unsafe fn view_mut(&self) -> Result<ViewMut<'static>> {
        let Self::Whole(origin, datatype, count) = self else { unreachable!("the plan gives each kind its shapes") };
        // SAFETY: the caller vouches for the memory.
        unsafe { datatype.view_raw_mut(*origin, *count) }
    }

    #[inline(always)]
    pub unsafe fn parts(&self) -> Result<PartsView<'static>> {
        let Self::Parts(origin, parts) = self else { unreachable!("the plan gives each kind its shapes") };
        // SAFETY: the caller vouches for the memory.
        unsafe { parts.view_raw(*origin) }
    }

    #[inline(always)]
    pub unsafe fn parts_mut(&self) -> Result<PartsViewMut<'static>> {
        let Self::Parts(origin, parts) = self else { unreachable!("the plan gives each kind its shapes") };
        // SAFETY: the caller vouches for the memory.
        unsafe { parts.view_raw_mut(*origin) }
    }
}
