//! Random layouts, each with the offset of every element worked out by plain loops.
//!
//! Nothing here uses the library. A layout goes to it as text, and every part that is repeated
//! has its extent set outright, so the model needs none of the rules for bounds.

use fastrand::Rng;

/// A layout that names no byte twice.
#[derive(Clone)]
pub struct Shape {
    pub text: String,
    /// Where each element starts, in the order of the stream.
    pub offsets: Vec<isize>,
    /// The elements lie within `low..low + extent`.
    pub low: isize,
    pub extent: isize,
}

fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(","))
}

/// A random divisor of `n` from `least` up, or else `n`.
fn divisor(rng: &mut Rng, n: usize, least: usize, most: usize) -> usize {
    let all: Vec<_> = (least.max(1)..=most.min(n)).filter(|&each| n.is_multiple_of(each)).collect();
    rng.choice(all).unwrap_or(n.max(1))
}

impl Shape {
    pub fn element(text: &str, extent: usize) -> Self {
        Self { text: text.into(), offsets: vec![0], low: 0, extent: extent as isize }
    }

    /// A layout of `count` of these, whose runs have from `run[0]` to about `run[1]` of them.
    pub fn random(&self, rng: &mut Rng, count: usize, run: [usize; 2], depth: usize) -> Self {
        let len = divisor(rng, count, run[0], run[1]);
        let (blocks, item, e) = (count / len, &self.text, self.extent);
        let gap = rng.usize(1..=len.max(3));
        let rows = |stride: isize| {
            (0..blocks as isize).flat_map(move |block| (0..len as isize).map(move |i| block * stride + i * e))
        };
        match rng.u8(..if depth > 0 && count > 1 { 12 } else { 9 }) {
            0 if run[0] > 1 || count < 64 => {
                self.at(format!("contiguous({count},{item})"), (0..count as isize).map(|i| i * e))
            }
            0 | 1 => {
                let stride = (len + gap) as isize * if rng.bool() { 1 } else { -1 };
                self.at(format!("vector({blocks},{len},{stride},{item})"), rows(stride * e))
            }
            2 => {
                let stride = len as isize * e + gap as isize;
                self.at(format!("hvector({blocks},{len},{stride},{item})"), rows(stride))
            }
            3 | 4 => self.listed(rng, vec![len; blocks]),
            5 => {
                let (mut lens, mut left) = (vec![0], count);
                while left > 0 {
                    lens.push(rng.usize(run[0]..=run[1]).min(left));
                    left -= lens[lens.len() - 1];
                }
                self.listed(rng, lens)
            }
            6 => {
                // From the slowest axis to the fastest.
                let middle = divisor(rng, blocks, 1, blocks);
                let taken = [blocks / middle, middle, len];
                let starts = [rng.usize(..2), rng.usize(..2), rng.usize(..gap)];
                let sizes = [taken[0] + starts[0], middle + 1, len + gap];
                let index = |i: usize| {
                    ((i / len / middle + starts[0]) * sizes[1] + i / len % middle + starts[1]) * sizes[2]
                        + i % len
                        + starts[2]
                };
                let fortran = rng.bool();
                let [sizes, taken, starts] =
                    [sizes, taken, starts].map(|axes| if fortran { list(axes.into_iter().rev()) } else { list(axes) });
                let text =
                    format!("subarray({sizes},{taken},{starts},{},{item})", if fortran { "fortran" } else { "c" });
                self.at(text, (0..count).map(|i| index(i) as isize * e))
            }
            7 => {
                let (processes, rank) = (2, rng.usize(..2));
                let text = format!(
                    "darray({processes},{rank},[{}],[cyclic],[{len}],[{processes}],c,{item})",
                    count * processes
                );
                self.at(text, rows((len * processes) as isize * e).map(|offset| offset + (rank * len) as isize * e))
            }
            8 => {
                let columns = divisor(rng, blocks, 1, 64);
                let (height, width) = (blocks / columns, len as isize * e);
                let text =
                    format!("contiguous({columns},resized(0,{width},vector({height},{len},{},{item})))", columns * len);
                self.at(
                    text,
                    (0..count).map(|i| {
                        (i / len / height + i / len % height * columns) as isize * width + (i % len) as isize * e
                    }),
                )
            }
            9 => {
                // The second field comes first in memory.
                let split = if blocks > 1 { rng.usize(1..blocks) * len } else { count };
                let [a, b] = [split, count - split].map(|count| self.random(rng, count, run, depth - 1));
                let at = b.low + b.extent - a.low + gap as isize;
                let offsets = a.offsets.iter().map(|offset| offset + at).chain(b.offsets.iter().copied()).collect();
                Self::bounded(
                    format!("struct([1,1],[{at},0],[{},dup({})])", a.text, b.text),
                    offsets,
                    b.low..at + a.low + a.extent,
                )
            }
            _ => {
                let outer = divisor(rng, blocks, 2, 32);
                self.random(rng, count / outer, run, depth - 1).random(rng, outer, [1, 3], 0)
            }
        }
    }

    /// Blocks of these lengths, laid down in order or shuffled, with small gaps.
    fn listed(&self, rng: &mut Rng, lens: Vec<usize>) -> Self {
        let (in_bytes, mut order) = (rng.bool(), (0..lens.len()).collect::<Vec<_>>());
        if rng.bool() {
            rng.shuffle(&mut order);
        }
        let scale = if in_bytes { 1 } else { self.extent };
        let (mut places, mut next) = (vec![0; lens.len()], -rng.isize(0..4));
        for block in order {
            places[block] = next;
            next += lens[block] as isize * self.extent / scale + rng.isize(0..3);
        }
        let (h, item) = (if in_bytes { "h" } else { "" }, &self.text);
        let text = match lens.first() {
            Some(first) if lens.iter().all(|len| len == first) => {
                format!("{h}indexed_block({first},{},{item})", list(&places))
            }
            _ => format!("{h}indexed({},{},{item})", list(&lens), list(&places)),
        };
        self.at(
            text,
            places
                .iter()
                .zip(&lens)
                .flat_map(|(&place, &len)| (0..len as isize).map(move |i| place * scale + i * self.extent)),
        )
    }

    /// The layout `text`, which puts one of these at each of `origins`.
    fn at(&self, text: String, origins: impl Iterator<Item = isize>) -> Self {
        let origins: Vec<_> = origins.collect();
        let [lowest, highest] = [origins.iter().min(), origins.iter().max()].map(|origin| origin.copied().unwrap_or(0));
        let offsets =
            origins.iter().flat_map(|origin| self.offsets.iter().map(move |offset| origin + offset)).collect();
        Self::bounded(text, offsets, lowest + self.low..highest + self.low + self.extent)
    }

    fn bounded(text: String, offsets: Vec<isize>, bytes: std::ops::Range<isize>) -> Self {
        let (low, extent) = (bytes.start, bytes.end - bytes.start);
        Self { text: format!("resized({low},{extent},{text})"), offsets, low, extent }
    }
}
