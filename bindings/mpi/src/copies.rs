//! Packed copies, which stand in for the sides of a call that zcoll cannot work on where they lie.

use zcoll::{Datatype, Primitive, RecvConvertor, Result, SendConvertor};

use crate::host::Host;
use crate::operand::{Described, Operand};
use crate::types::Held;

pub struct Copies {
    element: Datatype,
    input: Option<Side>,
    output: Option<Side>,
    /// Whether the program's output is to be written.
    writes: bool,
    held: Vec<Held>,
}

/// An operand, and its elements side by side.
struct Side(Operand, Vec<u8>);

impl Copies {
    pub unsafe fn new(
        host: &Host,
        element: Primitive,
        [input, output]: [Option<&Operand>; 2],
        writes: bool,
    ) -> Result<Box<Self>> {
        let element = Datatype::from(element);
        let side = |operand: &Operand| {
            Side(operand.clone(), vec![0; operand.len() / element.size() * element.extent() as usize])
        };
        let mut copies =
            Box::new(Self { input: input.map(side), output: output.map(side), element, writes, held: Vec::new() });
        // SAFETY: the program's promises.
        unsafe { copies.refill(host) }.map(|()| copies)
    }

    /// The copies of the input and of the output.
    pub fn described(&mut self) -> Result<[Option<Described<'_>>; 2]> {
        let [input, output] = [&mut self.input, &mut self.output]
            .map(|side| side.as_mut().map(|Side(operand, copy)| operand.described_as_copy(copy, &self.element)));
        Ok([input.transpose()?, output.transpose()?])
    }

    /// The program may free a type while a request uses it, and the host may yet have to pack it.
    pub unsafe fn hold_types(&mut self, host: &'static Host) {
        for Side(operand, _) in self.input.iter_mut().chain(&mut self.output) {
            // SAFETY: the handles are still valid.
            unsafe { operand.hold_types(host, &mut self.held) };
        }
    }

    /// Copies both sides from the program's memory. Only a value-index pair has padding that the stream lacks.
    pub unsafe fn refill(&mut self, host: &Host) -> Result<()> {
        for Side(operand, copy) in self.input.iter_mut().chain(&mut self.output) {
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

    /// Copies the result into the program's memory.
    pub unsafe fn deliver(&self, host: &Host) -> Result<()> {
        let Some(Side(operand, copy)) = self.output.as_ref().filter(|_| self.writes) else { return Ok(()) };
        let elements = self.element.view_at(copy, 0, operand.len() / self.element.size())?;
        let packed = (copy.len() != operand.len()).then(|| SendConvertor::new(elements).stage()).transpose()?;
        // SAFETY: the program's promises.
        unsafe { operand.unpack(host, packed.as_ref().unwrap_or(copy)) }
    }
}
