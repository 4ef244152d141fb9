//! A call's input or output: typed blocks of the program's memory, or a packed copy of them.

use std::ffi::c_int;
use std::sync::Arc;

use zcoll::{
    Datatype, Error, Parts, PartsView, PartsViewMut, Primitive, RecvConvertor, Result, SendConvertor, View, ViewMut,
};

use crate::call::{Shape, Side};
use crate::host::{Handle, Host, Pointer, handle_at, make, with_handle};
use crate::loaded;
use crate::types::{Flavour, Held, Type};

/// `count` instances of a type at a byte offset. An empty block may have no type.
#[derive(Clone, Default)]
pub struct Block {
    pub of: Option<Arc<Type>>,
    pub count: usize,
    pub offset: isize,
}

impl Block {
    /// `None` if the arguments are not valid.
    #[inline(always)]
    pub unsafe fn new(host: &Host, count: i64, handle: usize) -> Option<Self> {
        // SAFETY: the handle is valid if it is not null.
        let (of, count) = (unsafe { Type::find(host, handle) }, usize::try_from(count).ok()?);
        let is_valid = of.as_ref().map_or(count == 0, |of| count.checked_mul(of.size).is_some());
        is_valid.then_some(Self { of, count, offset: 0 })
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.of.as_ref().map_or(0, |of| of.size * self.count)
    }

    fn extent(&self) -> isize {
        self.of.as_ref().map_or(0, |of| of.extent)
    }

    /// The type in zcoll, if it has one.
    #[inline]
    pub unsafe fn datatype(&self, host: &Host, flavour: Flavour) -> Option<&Datatype> {
        static BYTE: std::sync::LazyLock<Datatype> = std::sync::LazyLock::new(|| Primitive::Byte.into());
        // SAFETY: the handle is still valid.
        self.of.as_ref().map_or(Some(&BYTE), |of| unsafe { of.imported(host, flavour, 0) })
    }

    /// Copies between the block and `packed` with our kernels, if they can do it.
    #[inline(always)]
    pub unsafe fn convert(&self, host: &Host, base: Pointer, packed: Pointer, packs: bool) -> Option<()> {
        // SAFETY: the caller vouches for both sides.
        unsafe {
            let (datatype, origin) = (self.datatype(host, Flavour::Bytes)?, base.wrapping_byte_offset(self.offset));
            match packs {
                _ if self.len() == 0 => 0,
                true => SendConvertor::new(datatype.view_raw(origin, self.count).ok()?)
                    .pack(std::slice::from_raw_parts_mut(packed.cast(), self.len())),
                false => RecvConvertor::new(datatype.view_raw_mut(origin, self.count).ok()?)
                    .unpack(std::slice::from_raw_parts(packed.cast(), self.len())),
            };
        }
        Some(())
    }

    /// The same, by the host if need be.
    pub unsafe fn convert_anyhow(&self, host: &Host, base: Pointer, packed: Pointer, packs: bool) -> Result<()> {
        // SAFETY: the caller vouches for both sides.
        let is_done = !loaded::has_gpu_runtime() && unsafe { self.convert(host, base, packed, packs) }.is_some();
        let Some(of) = self.of.as_ref().filter(|_| !is_done && self.len() > 0) else { return Ok(()) };
        let most = (c_int::MAX as usize / of.size).max(1);
        for first in (0..self.count).step_by(most) {
            let count = most.min(self.count - first);
            let (typed, packed) = (
                base.wrapping_byte_offset(self.offset + first as isize * of.extent),
                packed.wrapping_byte_add(first * of.size),
            );
            // SAFETY: these are parts of the two sides.
            let code = c_int::try_from(count * of.size)
                .map(|len| unsafe { convert_on_host(host, (typed, count as c_int, of.handle), (packed, len), packs) });
            if code != Ok(Some(0)) {
                return Err(Error::Argument("neither zcoll nor the host can pack the type; set ZCOLL_MPI=off".into()));
            }
        }
        Ok(())
    }
}

unsafe fn convert_on_host(
    host: &Host,
    (typed, count, of): (Pointer, c_int, Handle),
    (packed, len): (Pointer, c_int),
    packs: bool,
) -> Option<c_int> {
    let mpi = &host.mpi;
    // SAFETY: the caller vouches for both sides.
    unsafe {
        if !typed.is_null() {
            return Some(match packs {
                true => (mpi.Pack)(typed, count, of, packed, len, &mut 0, host.comm_self),
                false => (mpi.Unpack)(packed, len, &mut 0, typed, count, of, host.comm_self),
            });
        }
        // MPICH 4.0 refuses `MPI_BOTTOM` here, so the addresses become offsets from another place.
        let shifted = make(|new| (mpi.Type_create_hindexed_block)(1, count, &-(packed.addr() as isize), of, new))?;
        with_handle(shifted, |handle| {
            (mpi.Type_commit)(handle);
            let code = convert_on_host(host, (packed, 1, shifted), (packed, len), packs);
            (mpi.Type_free)(handle);
            code
        })
    }
}

#[derive(Clone)]
enum Blocks {
    One(Block),
    /// One for each rank.
    Each(Vec<Block>),
}

#[derive(Clone)]
pub struct Operand {
    base: Pointer,
    blocks: Blocks,
}

impl Default for Operand {
    fn default() -> Self {
        Self { base: std::ptr::null_mut(), blocks: Blocks::One(Block::default()) }
    }
}

impl Operand {
    /// A side with a part for each of `parts` ranks. `None` if the arguments are not valid.
    #[inline]
    pub unsafe fn new(host: &Host, &(base, shape): &Side, parts: usize) -> Option<Self> {
        let mut end = 0isize;
        // SAFETY: the arrays have an entry for each rank.
        let part = |rank| unsafe {
            let (block, offset) = match shape {
                Shape::Typed(_, _, types) if types.is_null() => return None,
                Shape::Typed(counts, offsets, types) => {
                    let count = counts.get(rank)?;
                    (
                        Block::new(host, count, if count == 0 { 0 } else { handle_at(types, rank) })?,
                        offsets.get(rank)? as isize,
                    )
                }
                Shape::Displaced(counts, places, of) => {
                    let block = Block::new(host, counts.get(rank)?, of)?;
                    let offset = (places.get(rank)? as isize).checked_mul(block.extent())?;
                    (block, offset)
                }
                Shape::Counted(counts, of) => {
                    let (block, offset) = (Block::new(host, counts.get(rank)?, of)?, end);
                    end = end.checked_add((block.count as isize).checked_mul(block.extent())?)?;
                    (block, offset)
                }
                Shape::Even(..) => return None,
            };
            Some(Block { offset, ..block })
        };
        let blocks = match shape {
            // SAFETY: the handle is valid if it is not null.
            Shape::Even(count, of) => Blocks::One(unsafe { Block::new(host, count.checked_mul(parts as i64)?, of) }?),
            _ => Blocks::Each((0..parts).map(part).collect::<Option<_>>()?),
        };
        (base.addr() != host.in_place).then_some(Self { base, blocks })
    }

    #[inline]
    pub fn blocks(&self) -> &[Block] {
        match &self.blocks {
            Blocks::One(block) => std::slice::from_ref(block),
            Blocks::Each(blocks) => blocks,
        }
    }

    /// A side of a neighbourhood call, with a part for each neighbour that `is_there`. With `is_shared` all get the same.
    #[inline]
    pub unsafe fn for_neighbours(host: &Host, side: &Side, is_there: &[bool], is_shared: bool) -> Option<Self> {
        let count = if is_shared { 1 } else { is_there.len() };
        // SAFETY: the arrays have an entry for each neighbour.
        let all = unsafe { Self::new(host, side, count) }?;
        let mut blocks = match all.blocks {
            Blocks::Each(blocks) => blocks,
            Blocks::One(_) => (0..is_there.len()).map(|nth| all.block(nth % count, count)).collect(),
        };
        let mut is_there = is_there.iter();
        blocks.retain(|_| is_there.next() == Some(&true));
        Some(Self { base: all.base, blocks: Blocks::Each(blocks) })
    }

    pub fn len(&self) -> usize {
        self.blocks().iter().map(Block::len).sum()
    }

    pub unsafe fn hold_types(&mut self, host: &'static Host, held: &mut Vec<Held>) {
        let blocks = match &mut self.blocks {
            Blocks::One(block) => std::slice::from_mut(block),
            Blocks::Each(blocks) => blocks,
        };
        for alike in blocks.chunk_by_mut(|a, b| a.of.as_ref().map(Arc::as_ptr) == b.of.as_ref().map(Arc::as_ptr)) {
            // SAFETY: the handle is still valid.
            if let Some((of, handle)) = alike[0].of.as_ref().and_then(|of| unsafe { of.held(host) }) {
                alike.iter_mut().for_each(|block| block.of = Some(of.clone()));
                held.push(handle);
            }
        }
    }

    /// One rank's part of `size`.
    pub fn part(&self, rank: usize, size: usize) -> Self {
        Self { base: self.base, blocks: Blocks::One(self.block(rank, size)) }
    }

    fn block(&self, rank: usize, size: usize) -> Block {
        match &self.blocks {
            Blocks::One(all) => Block {
                count: all.count / size,
                offset: (all.count / size * rank) as isize * all.extent(),
                ..all.clone()
            },
            Blocks::Each(blocks) => blocks[rank].clone(),
        }
    }

    /// A single block, moved to the start of another buffer.
    pub fn moved_to(&self, base: Pointer) -> Self {
        Self { base, blocks: Blocks::One(Block { offset: 0, ..self.blocks()[0].clone() }) }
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
    #[inline]
    pub unsafe fn described(&self, host: &Host, flavour: Flavour, recent: &mut RecentParts) -> Option<Described<'_>> {
        // SAFETY: the handles are still valid.
        unsafe {
            Some(match &self.blocks {
                Blocks::One(block) => Described::Whole(
                    self.base.wrapping_byte_offset(block.offset),
                    block.datatype(host, flavour)?,
                    block.count,
                ),
                Blocks::Each(blocks) => Described::Parts(self.base, recent.find(host, blocks, flavour)?),
            })
        }
    }

    /// A copy of the operand, as instances of `element` side by side.
    pub fn described_as_copy<'a>(&self, copy: &mut [u8], element: &'a Datatype) -> Result<Described<'a>> {
        let (base, counts) = (copy.as_mut_ptr().cast(), self.blocks().iter().map(|block| block.len() / element.size()));
        Ok(match self.blocks {
            Blocks::One(_) => Described::Whole(base, element, counts.sum()),
            Blocks::Each(_) => Described::Parts(base, Parts::packed(element, &counts.collect::<Vec<_>>())?),
        })
    }
}

/// An operand in zcoll's terms. Its views last for as long as the memory behind it does.
pub enum Described<'a> {
    Whole(Pointer, &'a Datatype, usize),
    Parts(Pointer, Parts),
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

    pub unsafe fn parts(&self) -> Result<PartsView<'static>> {
        let Self::Parts(origin, parts) = self else { unreachable!("the plan gives each kind its shapes") };
        // SAFETY: the caller vouches for the memory.
        unsafe { parts.view_raw(*origin) }
    }

    pub unsafe fn parts_mut(&self) -> Result<PartsViewMut<'static>> {
        let Self::Parts(origin, parts) = self else { unreachable!("the plan gives each kind its shapes") };
        // SAFETY: the caller vouches for the memory.
        unsafe { parts.view_raw_mut(*origin) }
    }
}

/// The parts of a communicator's latest `v` and `w` calls, since programs make the same few again and again.
#[derive(Default)]
pub struct RecentParts(Vec<(Flavour, Vec<Key>, Parts)>);

/// A block's type, count and offset.
type Key = (u64, usize, isize);

impl RecentParts {
    const KEPT: usize = 24;

    unsafe fn find(&mut self, host: &Host, blocks: &[Block], flavour: Flavour) -> Option<Parts> {
        let key =
            || blocks.iter().map(|block| (block.of.as_ref().map_or(0, |of| of.serial), block.count, block.offset));
        if let Some(index) = self.0.iter().position(|known| known.0 == flavour && known.1.iter().copied().eq(key())) {
            self.0[..=index].rotate_right(1);
            return Some(self.0[0].2.clone());
        }
        // SAFETY: the handles are still valid.
        let types: Vec<_> =
            blocks.iter().map(|block| unsafe { block.datatype(host, flavour) }.cloned()).collect::<Option<_>>()?;
        let (counts, offsets): (Vec<_>, Vec<_>) = blocks.iter().map(|block| (block.count, block.offset)).unzip();
        let parts = Parts::new(&types, &counts, &offsets).ok()?;
        self.0.truncate(Self::KEPT - 1);
        self.0.insert(0, (flavour, key().collect(), parts.clone()));
        Some(parts)
    }
}
