//! How one of the host's types was made: its combiner, and the arguments of its constructor.

use std::ffi::c_int;
use std::hash::BuildHasher;
use std::sync::OnceLock;

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::host::{Handle, Host, ask, handle_at};

#[derive(Clone, Copy, PartialEq)]
// A tag narrower than a word stalls every move of an envelope.
#[repr(usize)]
pub enum Combiner {
    Named,
    Vector,
    Indexed,
    Contiguous,
    Hvector,
    Hindexed,
    IndexedBlock,
    HindexedBlock,
    Struct,
    Subarray,
    Darray,
    /// A duplicate, or a type with other bounds.
    Same,
    /// Fortran's parameterised kinds.
    Real,
    Complex,
    Integer,
    Unknown,
}

const COMBINERS: [(&str, Combiner); 16] = [
    ("NAMED", Combiner::Named),
    ("VECTOR", Combiner::Vector),
    ("INDEXED", Combiner::Indexed),
    ("CONTIGUOUS", Combiner::Contiguous),
    ("HVECTOR", Combiner::Hvector),
    ("HINDEXED", Combiner::Hindexed),
    ("INDEXED_BLOCK", Combiner::IndexedBlock),
    ("HINDEXED_BLOCK", Combiner::HindexedBlock),
    ("STRUCT", Combiner::Struct),
    ("SUBARRAY", Combiner::Subarray),
    ("DARRAY", Combiner::Darray),
    ("DUP", Combiner::Same),
    ("RESIZED", Combiner::Same),
    ("F90_REAL", Combiner::Real),
    ("F90_COMPLEX", Combiner::Complex),
    ("F90_INTEGER", Combiner::Integer),
];

/// The 32-bit words of arguments up to which a type is simple, and its recipe needs no allocation.
const SIMPLE: usize = 64;

/// A type's combiner, and how many integers, addresses, large counts and types its constructor had.
#[derive(Clone, Copy, PartialEq)]
pub struct Envelope {
    pub combiner: Combiner,
    counts: [usize; 4],
}

impl Envelope {
    /// That of a type whose making the host has forgotten.
    pub const UNKNOWN: Self = Self { combiner: Combiner::Unknown, counts: [0; 4] };

    #[inline]
    pub unsafe fn of(host: &Host, handle: Handle) -> Option<Self> {
        static CODES: OnceLock<[isize; COMBINERS.len()]> = OnceLock::new();
        // SAFETY: the handle is valid.
        let (code, counts) = unsafe {
            match host.mpi.Type_get_envelope_c {
                Some(large) => ask(|(code, [a, b, c, d]): &mut (c_int, [i64; 4])| large(handle, a, b, c, d, code))?,
                None => {
                    let [code, a, b, d] =
                        ask(|[code, a, b, d]: &mut [c_int; 4]| (host.mpi.Type_get_envelope)(handle, a, b, d, code))?;
                    (code, [a, b, 0, d].map(i64::from))
                }
            }
        };
        let codes = CODES.get_or_init(|| COMBINERS.map(|(name, _)| host.constant(&format!("COMBINER_{name}"))));
        let row = codes.iter().position(|&known| known == code as isize);
        Some(Self {
            combiner: row.map_or(Combiner::Unknown, |row| COMBINERS[row].1),
            counts: counts.map(|it| it as usize),
        })
    }

    pub fn is_predefined(&self) -> bool {
        matches!(self.combiner, Combiner::Named | Combiner::Real | Combiner::Complex | Combiner::Integer)
    }

    /// Whether it is derived, from few arguments.
    pub fn is_simple(&self) -> bool {
        !self.is_predefined() && self.combiner != Combiner::Unknown && 2 * self.words() <= SIMPLE
    }

    /// The 64-bit words that hold the arguments.
    fn words(&self) -> usize {
        let [integers, addresses, large, types] = self.counts;
        integers.div_ceil(2) + addresses + large + types
    }
}

/// The arguments of a derived type's constructor. Whoever reads it has to free those of its types that are derived too.
#[derive(Clone, PartialEq)]
pub struct Recipe {
    pub envelope: Envelope,
    /// The types, the addresses, the large counts, and last the integers.
    words: SmallVec<[i64; SIMPLE / 2]>,
}

impl Recipe {
    pub fn empty(envelope: Envelope) -> Self {
        Self { envelope, words: SmallVec::new() }
    }

    /// Fills an empty one, which has the type's envelope.
    #[inline]
    pub unsafe fn read(&mut self, host: &Host, handle: Handle) -> Option<()> {
        let [a, b, c, d] = self.envelope.counts;
        self.words.resize(self.envelope.words(), 0);
        let types = self.words.as_mut_ptr();
        // SAFETY: the handle is valid, and there is room for what its envelope said.
        let code = unsafe {
            let (addresses, large, integers) = (types.add(d), types.add(d + b), types.add(d + b + c).cast());
            match host.mpi.Type_get_contents_c {
                Some(get) => {
                    get(handle, a as i64, b as i64, c as i64, d as i64, integers, addresses, large, types.cast())
                }
                None => (host.mpi.Type_get_contents)(
                    handle,
                    a as c_int,
                    b as c_int,
                    d as c_int,
                    integers,
                    addresses,
                    types.cast(),
                ),
            }
        };
        (code == 0).then_some(())
    }

    pub fn digest(&self) -> u64 {
        FxBuildHasher.hash_one((self.envelope.combiner as usize, &self.words[..]))
    }

    pub fn types(&self) -> impl ExactSizeIterator<Item = Handle> {
        // SAFETY: the words start with so many handles.
        (0..self.envelope.counts[3]).map(|index| unsafe { handle_at(self.words.as_ptr().cast(), index) })
    }

    /// The numbers, in the order of the constructor's arguments.
    pub fn numbers(&self) -> impl Iterator<Item = i64> {
        let [a, b, c, d] = self.envelope.counts;
        let (wide, integers) = self.words[d..].split_at(b + c);
        // Any large counts come after the first few integers. A constructor has either those or addresses.
        let leading = match self.envelope.combiner {
            _ if c == 0 => a,
            Combiner::Subarray => 1,
            Combiner::Darray => 3,
            _ => 0,
        };
        let (before, after) = bytemuck::cast_slice::<_, c_int>(integers)[..a].split_at(leading.min(a));
        let widen = |&integer: &c_int| i64::from(integer);
        before.iter().map(widen).chain(wide.iter().copied()).chain(after.iter().map(widen))
    }
}
