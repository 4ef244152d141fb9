//! MPI's type constructors. Strides and displacements count in extents of `self`, except in the
//! `h` forms and `structure`, where they count in bytes.

use std::sync::LazyLock;

use super::{Contents, Datatype, Distribution, Element, Order, Primitive};
use crate::error::Result;

impl From<Primitive> for Datatype {
    fn from(primitive: Primitive) -> Self {
        Self::predefined(primitive).clone()
    }
}

impl Datatype {
    #[inline]
    pub(crate) fn predefined(primitive: Primitive) -> &'static Self {
        static ALL: LazyLock<Vec<Datatype>> =
            LazyLock::new(|| Primitive::ALL.iter().map(|&each| Datatype::leaf(Contents::Primitive(each))).collect());
        &ALL[primitive as usize]
    }

    fn leaf(contents: Contents) -> Self {
        Self::new(contents).expect("a leaf has no arguments to get wrong")
    }

    /// The type of one `T`.
    pub fn of<T: Element>() -> Self {
        match T::describe() {
            (datatype, 1) => datatype.clone(),
            (datatype, count) => datatype.contiguous(count).expect("an array's size fits in an isize"),
        }
    }

    /// The marker that sets the lower bound of a struct (`MPI_LB`).
    pub fn lower_bound() -> Self {
        Self::leaf(Contents::LowerBound)
    }

    /// The marker that sets the upper bound of a struct (`MPI_UB`).
    pub fn upper_bound() -> Self {
        Self::leaf(Contents::UpperBound)
    }

    /// Fortran's `real(selected_real_kind(precision, range))`. Pass 0 for either to leave it open.
    pub fn real(precision: usize, range: usize) -> Result<Self> {
        Self::new(Contents::Real { precision, range })
    }

    /// Fortran's `complex(selected_real_kind(precision, range))`.
    pub fn complex(precision: usize, range: usize) -> Result<Self> {
        Self::new(Contents::Complex { precision, range })
    }

    /// Fortran's `integer(selected_int_kind(range))`.
    pub fn integer(range: usize) -> Result<Self> {
        Self::new(Contents::Integer { range })
    }

    /// `count` instances, one extent apart.
    pub fn contiguous(&self, count: usize) -> Result<Self> {
        Self::new(Contents::Contiguous { count, of: self.clone() })
    }

    /// `count` blocks of `len` instances, whose starts lie `stride` extents apart.
    ///
    /// ```
    /// let column = zcoll::Datatype::of::<f32>().vector(4, 1, 10)?;
    /// assert_eq!((column.size(), column.extent()), (16, 124));
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn vector(&self, count: usize, len: usize, stride: isize) -> Result<Self> {
        Self::new(Contents::Vector { count, len, stride, of: self.clone() })
    }

    /// [`vector`](Self::vector) with the stride in bytes.
    pub fn hvector(&self, count: usize, len: usize, stride: isize) -> Result<Self> {
        Self::new(Contents::Hvector { count, len, stride, of: self.clone() })
    }

    /// A block of `lens[i]` instances at each of `displacements`, which count in extents.
    pub fn indexed(&self, lens: &[usize], displacements: &[isize]) -> Result<Self> {
        Self::new(Contents::Indexed { lens: lens.into(), displacements: displacements.into(), of: self.clone() })
    }

    /// [`indexed`](Self::indexed) with the displacements in bytes.
    pub fn hindexed(&self, lens: &[usize], displacements: &[isize]) -> Result<Self> {
        Self::new(Contents::Hindexed { lens: lens.into(), displacements: displacements.into(), of: self.clone() })
    }

    /// A block of `len` instances at each of `displacements`, which count in extents.
    pub fn indexed_block(&self, len: usize, displacements: &[isize]) -> Result<Self> {
        Self::new(Contents::IndexedBlock { len, displacements: displacements.into(), of: self.clone() })
    }

    /// [`indexed_block`](Self::indexed_block) with the displacements in bytes.
    pub fn hindexed_block(&self, len: usize, displacements: &[isize]) -> Result<Self> {
        Self::new(Contents::HindexedBlock { len, displacements: displacements.into(), of: self.clone() })
    }

    /// A block of `lens[i]` instances of `types[i]` at each of the byte `displacements`.
    ///
    /// ```
    /// use zcoll::Datatype;
    ///
    /// let record = Datatype::structure(&[1, 1], &[0, 8], &[Datatype::of::<f64>(), Datatype::of::<u8>()])?;
    /// assert_eq!((record.size(), record.extent()), (9, 16));
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn structure(lens: &[usize], displacements: &[isize], types: &[Self]) -> Result<Self> {
        Self::new(Contents::Struct { lens: lens.into(), displacements: displacements.into(), types: types.into() })
    }

    /// The box of `subsizes` at `starts` in an array of `sizes`. Its extent is the whole array's.
    pub fn subarray(&self, sizes: &[usize], subsizes: &[usize], starts: &[usize], order: Order) -> Result<Self> {
        let (sizes, subsizes, starts) = (sizes.into(), subsizes.into(), starts.into());
        Self::new(Contents::Subarray { sizes, subsizes, starts, order, of: self.clone() })
    }

    /// What process `rank` of `size` holds of an array of `sizes` that is dealt out over a process
    /// `grid`. Its extent is the whole array's.
    pub fn darray(
        &self,
        size: usize,
        rank: usize,
        sizes: &[usize],
        distributions: &[Distribution],
        grid: &[usize],
        order: Order,
    ) -> Result<Self> {
        let (sizes, distributions, grid) = (sizes.into(), distributions.into(), grid.into());
        Self::new(Contents::Darray { size, rank, sizes, distributions, grid, order, of: self.clone() })
    }

    /// The same data with the given lower bound and extent, in bytes.
    pub fn resized(&self, lb: isize, extent: isize) -> Result<Self> {
        Self::new(Contents::Resized { lb, extent, of: self.clone() })
    }

    /// The same type, recorded as a duplicate.
    pub fn dup(&self) -> Result<Self> {
        Self::new(Contents::Dup { of: self.clone() })
    }
}
