//! What may be given to UCC, and how it is described there.

use super::sys::*;
use crate::datatype::Primitive::{self, *};
use crate::datatype::Region;
use crate::offload::{Arithmetic, Collective, Piece};

/// UCC's op for each of our codes.
const OPS: [ucc_reduction_op_t; 10] = [
    UCC_OP_SUM,
    UCC_OP_PROD,
    UCC_OP_MIN,
    UCC_OP_MAX,
    UCC_OP_LAND,
    UCC_OP_LOR,
    UCC_OP_LXOR,
    UCC_OP_BAND,
    UCC_OP_BOR,
    UCC_OP_BXOR,
];
pub(super) const SUM: u8 = 0;
pub(super) const MAX: u8 = 3;

/// UCC's datatype, for the reductions that it is known to perform as zcoll does.
///
/// It reports success for others, and then leaves the output untouched or hangs. Its min and max
/// of floats drop NaNs, and it has no exact 16-bit floats. A test proves each pair that is here.
fn datatype(op: u8, primitive: Primitive) -> Option<ucc_datatype_t> {
    let number: u64 = match (primitive, op) {
        (I8, _) => 0,
        (I16, _) => 1,
        (I32, _) => 2,
        (I64, _) => 3,
        (U8, _) | (Bool, 4..=6) | (Byte, 7..=9) => 5,
        (U16, _) => 6,
        (U32, _) => 7,
        (U64, _) => 8,
        (F32, 0..=1) => 11,
        (F64, 0..=1) => 12,
        (C32, 0) => 15,
        (C64, 0) => 16,
        _ => return None,
    };
    // This is the macro `UCC_PREDEFINED_DT`.
    Some(number << 3)
}

pub fn may_take(arithmetic: Arithmetic) -> bool {
    arithmetic.is_none_or(|(op, primitive)| usize::from(op) < OPS.len() && datatype(op, primitive).is_some())
}

/// The arguments of a task that works in place. `root` is its place, and whether that is this leader's.
pub(super) fn in_place(
    task: Collective,
    arithmetic: Arithmetic,
    root: (usize, bool),
    data: *mut u8,
    len: usize,
) -> ucc_coll_args_t {
    let ((op, primitive), (root, is_root)) = (arithmetic.unwrap_or((SUM, U8)), root);
    let datatype = datatype(op, primitive).expect("only what is on the list is tried");
    let count = (len / primitive.size()) as u64;
    let buffer = ucc_coll_buffer_info_t { buffer: data.cast(), count, datatype, mem_type: UCC_MEMORY_TYPE_HOST };
    let (coll_type, is_flagged) = match task {
        Collective::Barrier => (UCC_COLL_TYPE_BARRIER, false),
        Collective::Bcast => (UCC_COLL_TYPE_BCAST, false),
        Collective::Allgather => (UCC_COLL_TYPE_ALLGATHER, true),
        Collective::Allreduce => (UCC_COLL_TYPE_ALLREDUCE, true),
        Collective::Reduce => (UCC_COLL_TYPE_REDUCE, is_root),
        // In place, the host layer takes the count for the whole and the SHARP layer for one share.
        Collective::ReduceScatter => (UCC_COLL_TYPE_REDUCE_SCATTER, false),
    };
    let mut arguments = ucc_coll_args_t {
        mask: UCC_COLL_ARGS_FIELD_FLAGS.into(),
        flags: if is_flagged { UCC_COLL_ARGS_FLAG_IN_PLACE.into() } else { 0 },
        coll_type,
        op: OPS[usize::from(op)],
        root: root as u64,
        ..Default::default()
    };
    (arguments.src.info, arguments.dst.info) = (buffer, buffer);
    arguments
}

/// The counts and displacements of an allgather whose blocks differ.
pub(super) type Blocks = [Vec<u64>; 2];

/// The arguments of a piece on the leader at `place`. With no `blocks`, an allgather moves the gaps between them too.
pub(super) fn of_piece(piece: &Piece, place: usize, blocks: Option<&mut Blocks>) -> ucc_coll_args_t {
    let address = |region: &Region| region.run_at(0..region.len()).0;
    let mut call = in_place(
        piece.task,
        piece.arithmetic,
        (piece.root, piece.root == place),
        address(piece.data),
        piece.data.len(),
    );
    if let Some((input, (_, primitive))) = piece.input.zip(piece.arithmetic) {
        (call.flags, call.src.info.buffer) = (0, address(input).cast());
        call.src.info.count = (input.len() / primitive.size()) as u64;
    }
    let stride = piece.data.len() / piece.lens.len();
    let is_uneven = piece.task == Collective::Allgather && piece.lens.iter().any(|&len| len != stride);
    if let Some([counts, displacements]) = blocks.filter(|_| is_uneven) {
        for (place, &len) in piece.lens.iter().enumerate() {
            (counts[place], displacements[place]) = (len as u64, (place * stride) as u64);
        }
        call.coll_type = UCC_COLL_TYPE_ALLGATHERV;
        call.flags |= u64::from(UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT);
        call.dst.info_v = ucc_coll_buffer_info_v_t {
            buffer: address(piece.data).cast(),
            counts: counts.as_mut_ptr(),
            displacements: displacements.as_mut_ptr(),
            datatype: datatype(SUM, U8).expect("bytes are on the list"),
            mem_type: UCC_MEMORY_TYPE_HOST,
        };
    }
    call
}
