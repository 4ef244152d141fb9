//! A collective's arguments, in one shape for all of them and for both widths of count.

use std::ffi::{c_int, c_void};

use crate::host::{Handle, Pointer};

macro_rules! kinds {
    ($($kind:ident $name:literal),*) => {
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Kind { $($kind),* }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }
        }
    };
}

kinds!(
    Barrier "barrier", Bcast "bcast", Reduce "reduce", Allreduce "allreduce", ReduceScatter "reduce_scatter",
    ReduceScatterBlock "reduce_scatter_block", Scan "scan", Exscan "exscan", Gather "gather", Gatherv "gatherv",
    Scatter "scatter", Scatterv "scatterv", Allgather "allgather", Allgatherv "allgatherv", Alltoall "alltoall",
    Alltoallv "alltoallv", Alltoallw "alltoallw", NeighborAllgather "neighbor_allgather",
    NeighborAllgatherv "neighbor_allgatherv", NeighborAlltoall "neighbor_alltoall",
    NeighborAlltoallv "neighbor_alltoallv", NeighborAlltoallw "neighbor_alltoallw", Pack "pack", Unpack "unpack"
);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    Blocking,
    Started,
    Persistent,
}

impl Kind {
    pub fn name_as(self, form: Form) -> String {
        match form {
            Form::Blocking => self.name().into(),
            Form::Started => format!("i{}", self.name()),
            Form::Persistent => format!("{}_init", self.name()),
        }
    }
}

/// An array with an entry for each rank.
#[derive(Clone, Copy)]
pub enum Numbers {
    Narrow(*const c_int),
    Wide(*const i64),
}

impl From<*const c_int> for Numbers {
    fn from(array: *const c_int) -> Self {
        Self::Narrow(array)
    }
}

impl From<*const i64> for Numbers {
    fn from(array: *const i64) -> Self {
        Self::Wide(array)
    }
}

impl From<*const isize> for Numbers {
    fn from(array: *const isize) -> Self {
        Self::Wide(array.cast())
    }
}

impl Numbers {
    /// `None` if there is no array.
    #[inline]
    pub unsafe fn get(self, index: usize) -> Option<i64> {
        // SAFETY: the caller vouches for the array.
        unsafe {
            match self {
                Self::Narrow(array) => (!array.is_null()).then(|| (*array.add(index)).into()),
                Self::Wide(array) => (!array.is_null()).then(|| *array.add(index)),
            }
        }
    }
}

#[derive(Clone, Copy)]
pub enum Shape {
    /// A count and a type, for the whole or for each rank.
    Even(i64, Handle),
    /// Counts and a type, with the parts side by side.
    Counted(Numbers, Handle),
    /// Counts, displacements in extents, and a type.
    Displaced(Numbers, Numbers, Handle),
    /// Counts, displacements in bytes, and an array of types.
    Typed(Numbers, Numbers, *const c_void),
}

/// A buffer and its shape.
pub type BufferArgs = (Pointer, Shape);

pub const NOTHING: BufferArgs = (std::ptr::null_mut(), Shape::Even(0, 0));

/// Arguments that mean nothing on this rank may be garbage.
#[derive(Clone, Copy)]
pub struct Call {
    pub kind: Kind,
    pub send: BufferArgs,
    pub receive: BufferArgs,
    pub op: Option<Handle>,
    pub root: c_int,
    pub comm: Handle,
}
