//! The names that people use for the primitives.

use crate::datatype::Primitive;

/// The primitive that a lower-case name means: ours, C's, Fortran's or NumPy's.
/// The caller has removed any `mpi_` in front.
pub(super) fn primitive(name: &str) -> Option<Primitive> {
    use Primitive::*;
    let name = name.strip_suffix("_t").unwrap_or(name);
    Primitive::ALL.iter().copied().find(|primitive| primitive.name() == name).or_else(|| {
        Some(match name {
            "packed" => Byte,
            "c_bool" | "cxx_bool" => Bool,
            "char" | "signed_char" | "character" | "int8" | "integer1" => I8,
            "short" | "int16" | "integer2" => I16,
            "int" | "integer" | "int32" | "integer4" => I32,
            "long" | "long_long" | "long_long_int" | "int64" | "integer8" | "aint" | "offset" | "count" | "isize" => {
                I64
            }
            "unsigned_char" | "uint8" => U8,
            "unsigned_short" | "uint16" => U16,
            "unsigned" | "unsigned_int" | "uint32" => U32,
            "unsigned_long" | "unsigned_long_long" | "uint64" | "size" | "usize" => U64,
            "half" | "float16" | "real2" => F16,
            "bfloat16" => Bf16,
            "float" | "float32" | "real" | "real4" => F32,
            "double" | "float64" | "double_precision" | "real8" => F64,
            "complex" | "c_complex" | "float_complex" | "c_float_complex" | "cxx_float_complex" => C32,
            "complex8" | "complex64" => C32,
            "double_complex" | "c_double_complex" | "cxx_double_complex" | "complex16" | "complex128" => C64,
            "float_int" => F32I32,
            "double_int" => F64I32,
            "long_int" => I64I32,
            "2int" | "2integer" => I32I32,
            "short_int" => I16I32,
            _ => return None,
        })
    })
}

const CONSTRUCTORS: [&str; 15] = [
    "contiguous",
    "vector",
    "hvector",
    "indexed",
    "hindexed",
    "indexed_block",
    "hindexed_block",
    "struct",
    "subarray",
    "darray",
    "resized",
    "dup",
    "real",
    "complex",
    "integer",
];

/// The known name nearest to one that is not known.
pub(super) fn nearest(name: &str) -> &'static str {
    let known = Primitive::ALL.iter().map(|primitive| primitive.name()).chain(["double", "float", "int"]);
    known.chain(CONSTRUCTORS).min_by_key(|known| strsim::damerau_levenshtein(known, name)).expect("there are names")
}
