//! A type's constructor and its arguments: MPI's envelope and contents in one value.

use super::{Datatype, Primitive};

/// Which end of an array's index varies fastest in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The last index.
    C,
    /// The first index.
    Fortran,
}

/// How one axis of a distributed array is dealt out to processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    /// One block each, of the given length or by default the shortest that covers the axis.
    Block(Option<usize>),
    /// Blocks of the given length, by default 1, dealt in turn.
    Cyclic(Option<usize>),
    /// Not distributed: every process has the whole axis.
    None,
}

/// How a type was made, with the arguments as they were given.
///
/// The variants and their fields are those of the constructors on [`Datatype`], where `of` is the
/// receiver. [`Datatype::new`] is the inverse of [`Datatype::contents`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Contents {
    Primitive(Primitive),
    LowerBound,
    UpperBound,
    Real {
        precision: usize,
        range: usize,
    },
    Complex {
        precision: usize,
        range: usize,
    },
    Integer {
        range: usize,
    },
    Contiguous {
        count: usize,
        of: Datatype,
    },
    Vector {
        count: usize,
        len: usize,
        stride: isize,
        of: Datatype,
    },
    Hvector {
        count: usize,
        len: usize,
        stride: isize,
        of: Datatype,
    },
    Indexed {
        lens: Vec<usize>,
        displacements: Vec<isize>,
        of: Datatype,
    },
    Hindexed {
        lens: Vec<usize>,
        displacements: Vec<isize>,
        of: Datatype,
    },
    IndexedBlock {
        len: usize,
        displacements: Vec<isize>,
        of: Datatype,
    },
    HindexedBlock {
        len: usize,
        displacements: Vec<isize>,
        of: Datatype,
    },
    Struct {
        lens: Vec<usize>,
        displacements: Vec<isize>,
        types: Vec<Datatype>,
    },
    Subarray {
        sizes: Vec<usize>,
        subsizes: Vec<usize>,
        starts: Vec<usize>,
        order: Order,
        of: Datatype,
    },
    Darray {
        size: usize,
        rank: usize,
        sizes: Vec<usize>,
        distributions: Vec<Distribution>,
        grid: Vec<usize>,
        order: Order,
        of: Datatype,
    },
    Resized {
        lb: isize,
        extent: isize,
        of: Datatype,
    },
    Dup {
        of: Datatype,
    },
}

impl Contents {
    /// The types from which this one was made.
    pub fn children(&self) -> &[Datatype] {
        match self {
            Self::Primitive(_) | Self::LowerBound | Self::UpperBound => &[],
            Self::Real { .. } | Self::Complex { .. } | Self::Integer { .. } => &[],
            Self::Struct { types, .. } => types,
            Self::Contiguous { of, .. }
            | Self::Vector { of, .. }
            | Self::Hvector { of, .. }
            | Self::Indexed { of, .. }
            | Self::Hindexed { of, .. }
            | Self::IndexedBlock { of, .. }
            | Self::HindexedBlock { of, .. }
            | Self::Subarray { of, .. }
            | Self::Darray { of, .. }
            | Self::Resized { of, .. }
            | Self::Dup { of } => std::slice::from_ref(of),
        }
    }
}
