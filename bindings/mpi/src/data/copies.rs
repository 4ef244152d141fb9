//! Packed copies, which stand in for the sides of a call that zcoll cannot work on where they lie.

use zcoll::{Datatype, Parts, Primitive, RecvConvertor, Result, SendConvertor};

use super::block::Block;
use super::operand::{Blocks, Described, Operand};
use super::types::Held;
use crate::host::{Host, Pointer};

pub struct Copies {
    element: Datatype,
    input: Option<CopiedSide>,
    output: Option<CopiedSide>,
    /// Whether the program's output is to be written.
    writes: bool,
    held: Vec<Held>,
}

/// An operand, and its elements side by side.
struct CopiedSide {
    base: Pointer,
    blocks: Vec<Block>,
    /// The blocks of the copy, if it has one for each rank.
    parts: Option<Parts>,
    copy: Vec<u8>,
}

impl CopiedSide {
    fn new(operand: Operand, element: &Datatype) -> Result<Self> {
        let counts = || operand.blocks().iter().map(|block| block.len() / element.size());
        let has_parts = matches!(operand.blocks, Blocks::Each(_));
        let parts = has_parts.then(|| Parts::packed(element, &counts().collect::<Vec<_>>())).transpose()?;
        let copy = vec![0; counts().sum::<usize>() * element.extent() as usize];
        Ok(Self { base: operand.base, blocks: operand.blocks().into(), parts, copy })
    }
}

impl Copies {
    /// Copies that hold zeros.
    pub fn empty(element: Primitive, sides: [Option<Operand>; 2], writes: bool) -> Result<Box<Self>> {
        let element = Datatype::from(element);
        let [input, output] = sides.map(|side| side.map(|operand| CopiedSide::new(operand, &element)).transpose());
        Ok(Box::new(Self { input: input?, output: output?, element, writes, held: Vec::new() }))
    }

    /// Copies that hold what the program's memory does.
    pub unsafe fn new(host: &Host, element: Primitive, sides: [Option<Operand>; 2], writes: bool) -> Result<Box<Self>> {
        let mut copies = Self::empty(element, sides, writes)?;
        // SAFETY: the program's promises.
        unsafe { copies.refill(host) }.map(|()| copies)
    }

    /// The copies of the input and of the output.
    pub fn described(&mut self) -> [Option<Described<'_>>; 2] {
        let element = &self.element;
        [&mut self.input, &mut self.output].map(|side| {
            side.as_mut().map(|CopiedSide { parts, copy, .. }| match parts {
                Some(parts) => Described::Parts(copy.as_mut_ptr().cast(), parts),
                None => Described::Whole(copy.as_mut_ptr().cast(), element, copy.len() / element.extent() as usize),
            })
        })
    }

    /// Where the copies of the input and of the output are. An empty one is at null.
    pub fn addresses(&mut self) -> [Option<usize>; 2] {
        let address =
            |side: &mut CopiedSide| if side.copy.is_empty() { 0 } else { side.copy.as_mut_ptr().expose_provenance() };
        [&mut self.input, &mut self.output].map(|side| side.as_mut().map(address))
    }

    /// The program may free a type while a request uses it, and the host may yet have to pack it.
    pub unsafe fn hold_types(&mut self, host: &'static Host) -> Result<()> {
        let address = |block: &Block| block.of.map(std::ptr::from_ref);
        for side in self.input.iter_mut().chain(&mut self.output) {
            for alike in side.blocks.chunk_by_mut(|a, b| address(a) == address(b)) {
                // SAFETY: the handle is still valid, and the copy goes with the blocks.
                let of = alike[0].of.map(|of| unsafe { of.held(host, &mut self.held) }).transpose()?;
                alike.iter_mut().for_each(|block| block.of = of);
            }
        }
        Ok(())
    }

    /// Copies both sides from the program's memory. Only a value-index pair has padding that the stream lacks.
    pub unsafe fn refill(&mut self, host: &Host) -> Result<()> {
        for CopiedSide { base, blocks, copy, .. } in self.input.iter_mut().chain(&mut self.output) {
            let operand = Operand { base: *base, blocks: Blocks::Each(blocks) };
            let count = operand.len() / self.element.size();
            // SAFETY: the program's promises.
            unsafe {
                if copy.len() == operand.len() {
                    operand.pack_into(host, copy)?;
                } else {
                    RecvConvertor::new(self.element.view_mut_at(copy, 0, count)?).process(&operand.pack(host)?, 0)?;
                }
            }
        }
        Ok(())
    }

    /// Copies the first bytes of an output of one block into the program's memory, and stores to no others.
    pub unsafe fn deliver_start(&self, host: &Host, len: usize) -> Result<()> {
        // SAFETY: the program's promises.
        self.output.iter().try_for_each(|it| unsafe { it.blocks[0].unpack_start(host, it.base, &it.copy[..len]) })
    }

    /// Copies the result into the program's memory.
    pub unsafe fn deliver(&self, host: &Host) -> Result<()> {
        let Some(CopiedSide { base, blocks, copy, .. }) = self.output.as_ref().filter(|_| self.writes) else {
            return Ok(());
        };
        let operand = Operand { base: *base, blocks: Blocks::Each(blocks) };
        let elements = self.element.view_at(copy, 0, operand.len() / self.element.size())?;
        let packed = (copy.len() != operand.len()).then(|| SendConvertor::new(elements).stage()).transpose()?;
        // SAFETY: the program's promises.
        unsafe { operand.unpack(host, packed.as_ref().unwrap_or(copy)) }
    }
}
