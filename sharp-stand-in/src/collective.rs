//! How the SHARP layer reads a collective's arguments.

use std::ops::Range;

use crate::sys::*;

/// By UCC's number: the bytes of each datatype up to the complex ones.
const SIZES: [usize; 17] = [1, 2, 4, 8, 16, 1, 2, 4, 8, 16, 2, 4, 8, 2, 16, 8, 16];
pub const FLOAT32: u64 = 11;
pub const FLOAT64: u64 = 12;

/// What all ranks of a team have to agree on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Terms {
    pub kind: ucc_coll_type_t,
    pub datatype: u64,
    pub op: ucc_reduction_op_t,
    pub root: usize,
    /// The bytes of each rank's result.
    pub len: usize,
}

impl Terms {
    pub fn unit(&self) -> usize {
        SIZES[self.datatype as usize]
    }

    /// Whether the layer has the datatype and the op.
    pub fn is_supported(&self) -> bool {
        let has_bytes = !crate::variant_is("old");
        let has_datatype = matches!(self.datatype, 1..=3 | 6..=8 | FLOAT32 | FLOAT64) || self.unit() == 1 && has_bytes;
        match self.kind {
            UCC_COLL_TYPE_BARRIER => true,
            UCC_COLL_TYPE_BCAST => has_bytes || self.len.is_multiple_of(2),
            _ => has_datatype && self.op != UCC_OP_PROD,
        }
    }
}

pub struct Collective {
    pub terms: Terms,
    /// The addresses that it reads, and those that it writes.
    pub source: Range<usize>,
    pub target: Range<usize>,
}

impl Collective {
    /// # Safety
    /// The arguments' unions are initialised.
    pub unsafe fn new(arguments: &ucc_coll_args_t, rank: usize, size: usize) -> Self {
        // SAFETY: the caller's promise.
        let (src, dst, kind) = unsafe { (arguments.src.info, arguments.dst.info, arguments.coll_type) };
        let has_flags = arguments.mask & u64::from(UCC_COLL_ARGS_FIELD_FLAGS) != 0;
        let in_place = has_flags && arguments.flags & u64::from(UCC_COLL_ARGS_FLAG_IN_PLACE) != 0;
        let result = if kind == UCC_COLL_TYPE_BCAST { src } else { dst };
        let (datatype, root) = (result.datatype >> 3, arguments.root as usize);
        let len = if kind == UCC_COLL_TYPE_BARRIER { 0 } else { result.count as usize * SIZES[datatype as usize] };
        let (start, from) = (result.buffer.expose_provenance(), if in_place { dst } else { src });
        let (offset, read) = match kind {
            UCC_COLL_TYPE_BCAST => (0, if rank == root { len } else { 0 }),
            UCC_COLL_TYPE_ALLGATHER => (if in_place { rank * len / size } else { 0 }, len / size),
            // The count is of one rank's share, in place too.
            UCC_COLL_TYPE_REDUCE_SCATTER => (0, len * size),
            _ => (0, len),
        };
        let source = from.buffer.expose_provenance() + offset..from.buffer.addr() + offset + read;
        if matches!(kind, UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_ALLGATHER | UCC_COLL_TYPE_REDUCE_SCATTER) {
            let given = from.count as usize * SIZES[datatype as usize];
            assert!(offset + read <= given, "the layer would read {read} bytes of a buffer of {given}");
            assert!(in_place || source.end <= start || start + len <= source.start, "the two buffers overlap");
        }
        assert!(root < size, "the root is not in the team");
        let target = start..start + if kind == UCC_COLL_TYPE_BCAST && rank == root { 0 } else { len };
        Self { terms: Terms { kind, datatype, op: arguments.op, root, len }, source, target }
    }

    /// The layer registers both buffers, so it has to be possible to fault their pages in as a device would.
    pub fn check_bounds(&self) {
        for (addresses, advice) in [(&self.source, libc::MADV_POPULATE_READ), (&self.target, libc::MADV_POPULATE_WRITE)]
        {
            // SAFETY: neither call changes any memory.
            let is_mapped = addresses.is_empty()
                || unsafe {
                    let start = addresses.start - addresses.start % libc::sysconf(libc::_SC_PAGESIZE) as usize;
                    libc::madvise(std::ptr::without_provenance_mut(start), addresses.end - start, advice) == 0
                };
            assert!(is_mapped, "{addresses:x?} is not all mapped with the rights that the call needs");
        }
    }
}
