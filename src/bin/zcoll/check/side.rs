//! One buffer of a case: random layouts for its blocks, and the bytes that it should hold.

use fastrand::Rng;
use zcoll::{Datatype, Parts, Result};

use super::shape::Shape;
use super::values::{Element, mix};

pub struct CheckedBuffer {
    /// A layout for each block, from the start of the buffer.
    pub types: Vec<Datatype>,
    element: Element,
    /// Where each element of the stream lies.
    offsets: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl CheckedBuffer {
    /// A buffer of noise, with a layout for each of `counts`. Their runs have `run[0]` to `run[1]` elements.
    pub fn random(rng: &mut Rng, element: Element, counts: &[usize], run: [usize; 2]) -> Result<Self> {
        let (mut types, mut offsets, mut end) = (Vec::new(), Vec::new(), 0);
        for &count in counts {
            let shape = Shape::element(element.text, element.extent).random(rng, count, run, 2);
            let origin = end + rng.isize(0..9) - shape.low;
            types.push(format!("hindexed_block(1,[{origin}],{})", shape.text).parse()?);
            offsets.extend(shape.offsets.iter().map(|offset| (origin + offset) as usize));
            end = origin + shape.low + shape.extent;
        }
        let (seed, len) = (rng.u64(..), end as usize + 8);
        let bytes = (0..len.div_ceil(8)).flat_map(|word| mix(seed, word, 0).to_ne_bytes()).collect();
        Ok(Self { types, element, offsets, bytes })
    }

    pub fn parts(&self) -> Result<Parts> {
        Parts::of_types(&self.types)
    }

    /// Puts packed elements in their places, from the element `first` on.
    pub fn write(&mut self, first: usize, mut stream: &[u8]) {
        for offset in &self.offsets[first..] {
            for &(at, len) in self.element.fields {
                let Some(field) = stream.split_off(..len) else { return };
                self.bytes[offset + at..offset + at + len].copy_from_slice(field);
            }
        }
    }

    /// The first byte at which `got` is not as it should be, and the element there unless it is a gap.
    pub fn first_difference(&self, got: &[u8]) -> Option<(usize, Option<usize>)> {
        let byte = (got != self.bytes)
            .then(|| got.iter().zip(&self.bytes).position(|(got, wanted)| got != wanted))
            .flatten()?;
        let holds_it = |&offset: &usize| {
            self.element.fields.iter().any(|&(at, len)| (offset + at..offset + at + len).contains(&byte))
        };
        Some((byte, self.offsets.iter().position(holds_it)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_element_and_a_written_gap_are_both_found() {
        let element = Element { text: "i16_i32", extent: 8, fields: &[(0, 2), (4, 4)] };
        let side = CheckedBuffer::random(&mut Rng::with_seed(3), element, &[20], [1, 2]).unwrap();
        assert_eq!(side.first_difference(&side.bytes), None);
        for (byte, element) in [(side.offsets[7] + 5, Some(7)), (side.offsets[7] + 2, None)] {
            let mut got = side.bytes.clone();
            got[byte] ^= 1;
            assert_eq!(side.first_difference(&got), Some((byte, element)));
        }
    }
}
