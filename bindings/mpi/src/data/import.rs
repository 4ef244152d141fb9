//! From the host's datatypes to zcoll's, through envelope and contents.
//!
//! MPIs disagree on bounds, so every node gets the host's own. A type whose size or true bounds
//! then come out otherwise than the host says is not imported, and the host packs it.

use std::ffi::c_int;
use std::sync::OnceLock;

use smallvec::{SmallVec, smallvec};
use zcoll::{Contents, Datatype, Distribution, Order, Primitive};

use super::types::{self, Flavour, Type, is_being_freed};
use crate::host::{Handle, Host, ask, handle_at};

/// Far past what zcoll takes. It keeps the recursion within a thread's stack.
const DEEPEST: usize = 2 * Datatype::MAX_DEPTH;

#[derive(Clone, Copy)]
enum Class {
    Signed,
    Unsigned,
    Real,
    Complex,
    Just(Primitive),
}

/// Fortran's `logical`, which is reduced as an integer of its size.
pub const LOGICALS: &str = "LOGICAL LOGICAL1 LOGICAL2 LOGICAL4 LOGICAL8";

/// The predefined types that zcoll can reduce. Any other is moved as bytes.
const NAMED: [(Class, &str); 13] = [
    (Class::Signed, "SIGNED_CHAR SHORT INT LONG LONG_LONG INT8_T INT16_T INT32_T INT64_T AINT OFFSET COUNT"),
    (Class::Signed, "INTEGER INTEGER1 INTEGER2 INTEGER4 INTEGER8"),
    (Class::Signed, LOGICALS),
    (if std::ffi::c_char::MIN == 0 { Class::Unsigned } else { Class::Signed }, "CHAR"),
    (
        Class::Unsigned,
        "UNSIGNED_CHAR UNSIGNED_SHORT UNSIGNED UNSIGNED_LONG UNSIGNED_LONG_LONG UINT8_T UINT16_T UINT32_T UINT64_T",
    ),
    (Class::Real, "FLOAT DOUBLE REAL DOUBLE_PRECISION REAL4 REAL8"),
    (
        Class::Complex,
        "C_FLOAT_COMPLEX C_DOUBLE_COMPLEX CXX_FLOAT_COMPLEX CXX_DOUBLE_COMPLEX COMPLEX DOUBLE_COMPLEX COMPLEX8 COMPLEX16",
    ),
    (Class::Just(Primitive::Bool), "C_BOOL CXX_BOOL"),
    (Class::Just(Primitive::F32I32), "FLOAT_INT"),
    (Class::Just(Primitive::F64I32), "DOUBLE_INT"),
    (Class::Just(Primitive::I64I32), "LONG_INT"),
    (Class::Just(Primitive::I32I32), "2INT 2INTEGER"),
    (Class::Just(Primitive::I16I32), "SHORT_INT"),
];

impl Class {
    fn of_size(self, size: usize) -> Option<Primitive> {
        use Primitive::*;
        let members: &[Primitive] = match &self {
            Self::Signed => &[I8, I16, I32, I64],
            Self::Unsigned => &[U8, U16, U32, U64],
            Self::Real => &[F32, F64],
            Self::Complex => &[C32, C64],
            Self::Just(primitive) => std::slice::from_ref(primitive),
        };
        members.iter().copied().find(|primitive| primitive.size() == size)
    }
}

/// A predefined type of the host's that is this primitive.
pub fn named(host: &Host, primitive: Primitive) -> Option<Handle> {
    let all = NAMED.iter().flat_map(|(class, names)| names.split(' ').map(move |name| (*class, name)));
    all.chain([(Class::Just(Primitive::Byte), "BYTE")]).find_map(|(class, name)| {
        // SAFETY: a predefined handle is valid if it is not null.
        let of = unsafe { Type::find(host, host.handle(name)) }?;
        (class.of_size(of.size) == Some(primitive)).then_some(of.handle)
    })
}

/// How a type was made.
#[derive(Clone, Copy)]
enum Combiner {
    Named,
    /// One of Fortran's parameterised kinds.
    Kind(Class),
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
    ("F90_REAL", Combiner::Kind(Class::Real)),
    ("F90_COMPLEX", Combiner::Kind(Class::Complex)),
    ("F90_INTEGER", Combiner::Kind(Class::Signed)),
];

/// A type's combiner, and how many integers, addresses, large counts and types its constructor had.
#[derive(Clone, Copy)]
pub struct Envelope(Combiner, [i64; 4]);

impl Envelope {
    pub unsafe fn of(host: &Host, handle: Handle) -> Option<Self> {
        static CODES: OnceLock<[isize; COMBINERS.len()]> = OnceLock::new();
        if is_being_freed(handle) {
            return Some(Self(Combiner::Unknown, [0; 4]));
        }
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
        Some(Self(row.map_or(Combiner::Unknown, |row| COMBINERS[row].1), counts))
    }

    pub fn is_predefined(&self) -> bool {
        matches!(self.0, Combiner::Named | Combiner::Kind(_))
    }
}

pub unsafe fn import(host: &Host, of: &Type, flavour: Flavour, depth: usize) -> Option<Datatype> {
    let datatype = match of.envelope.0 {
        Combiner::Unknown => return None,
        _ if is_being_freed(of.handle) => return None,
        _ if of.size == 0 => Datatype::from(Primitive::Byte).contiguous(0).ok()?,
        Combiner::Named => {
            let is_named = |names: &str| names.split(' ').any(|name| host.handle(name) == of.handle);
            let class = NAMED.iter().find(|row| is_named(row.1)).map(|row| row.0);
            leaf(of, class.or(is_named("BYTE").then_some(Class::Just(Primitive::Byte))), flavour)?
        }
        Combiner::Kind(class) => leaf(of, Some(class), flavour)?,
        // SAFETY: the handle is valid.
        _ => unsafe { derived(host, of, flavour, depth) }?,
    };
    let is_placed = of.size == 0 || (datatype.true_lb(), datatype.true_extent()) == (of.true_lb, of.true_extent);
    let datatype = Some(datatype).filter(|datatype| datatype.size() == of.size && is_placed)?;
    if (datatype.lb(), datatype.extent()) == (of.lb, of.extent) {
        Some(datatype)
    } else {
        datatype.resized(of.lb, of.extent).ok()
    }
}

fn leaf(of: &Type, class: Option<Class>, flavour: Flavour) -> Option<Datatype> {
    let (primitive, byte) =
        (class.and_then(|class| class.of_size(of.size)).map(Datatype::from), Datatype::from(Primitive::Byte));
    match (flavour, primitive) {
        (Flavour::Primitives, primitive) => primitive,
        (Flavour::Bytes, Some(pair)) if pair.true_extent() != of.size as isize => {
            let (lens, offsets): (Vec<_>, Vec<_>) =
                pair.layout(1).ok()?.cursor().map(|run| (run.len, run.offset)).unzip();
            byte.hindexed(&lens, &offsets).ok()
        }
        (Flavour::Bytes, _) => byte.contiguous(of.size).ok(),
    }
}

/// Reads the arguments of a type's constructor, and gives them to zcoll's. Those of a simple type stay on the stack.
unsafe fn derived(host: &Host, of: &Type, flavour: Flavour, depth: usize) -> Option<Datatype> {
    let Envelope(combiner, [a, b, c, d]) = of.envelope;
    let mut integers: SmallVec<[c_int; 64]> = smallvec![0; a as usize];
    let mut wide: SmallVec<[i64; 32]> = smallvec![0; (b + c) as usize];
    let mut handles: SmallVec<[Handle; 4]> = smallvec![0; d as usize];
    let mut children = SmallVec::<[Datatype; 4]>::new();
    let room = (integers.as_mut_ptr(), wide.as_mut_ptr(), handles.as_mut_ptr().cast());
    // SAFETY: there is room for what the envelope said. Each child is valid until it is freed here.
    unsafe {
        let code = match host.mpi.Type_get_contents_c {
            Some(get) => get(of.handle, a, b, c, d, room.0, room.1, room.1.add(b as usize), room.2),
            None => (host.mpi.Type_get_contents)(of.handle, a as c_int, b as c_int, d as c_int, room.0, room.1, room.2),
        };
        (code == 0).then_some(())?;
        for child in (0..d as usize).filter_map(|index| Type::find(host, handle_at(room.2, index))) {
            if let Some(imported) = (depth < DEEPEST).then(|| child.imported(host, flavour, depth + 1)).flatten() {
                children.push(imported.clone());
            }
            if !child.is_predefined {
                types::free(host, child.handle);
            }
        }
    }
    (children.len() == d as usize).then_some(())?;
    // Any large counts come after the first few integers. A constructor has either those or addresses.
    let leading = match combiner {
        _ if c == 0 => integers.len(),
        Combiner::Subarray => 1,
        Combiner::Darray => 3,
        _ => 0,
    };
    let (before, after) = integers.split_at_checked(leading)?;
    let widen = |&integer: &c_int| i64::from(integer);
    Arguments(before.iter().map(widen).chain(wide.iter().copied()).chain(after.iter().map(widen)))
        .construct(host, combiner, children)
}

/// The numbers that have yet to be used, in the order of the constructor's arguments.
struct Arguments<I>(I);

impl<I: Iterator<Item = i64>> Arguments<I> {
    fn one<T: TryFrom<i64>>(&mut self) -> Option<T> {
        self.0.next()?.try_into().ok()
    }

    fn list<T: TryFrom<i64>>(&mut self, len: usize) -> Option<Vec<T>> {
        let mut list = Vec::with_capacity(len);
        for _ in 0..len {
            list.push(self.one()?);
        }
        Some(list)
    }

    fn order(&mut self, host: &Host) -> Option<Order> {
        Some(if self.one::<isize>()? == host.constant("ORDER_C") { Order::C } else { Order::Fortran })
    }

    fn distributions(&mut self, host: &Host, axes: usize) -> Option<Vec<Distribution>> {
        let (ways, lens) = (self.list::<isize>(axes)?, self.list::<isize>(axes)?);
        let distribution = |(way, len): (isize, isize)| {
            let len = (len != host.constant("DISTRIBUTE_DFLT_DARG")).then_some(len as usize);
            match () {
                _ if way == host.constant("DISTRIBUTE_BLOCK") => Distribution::Block(len),
                _ if way == host.constant("DISTRIBUTE_CYCLIC") => Distribution::Cyclic(len),
                _ => Distribution::None,
            }
        };
        Some(ways.into_iter().zip(lens).map(distribution).collect())
    }

    fn construct(&mut self, host: &Host, combiner: Combiner, mut types: SmallVec<[Datatype; 4]>) -> Option<Datatype> {
        // The caller sets the bounds.
        if let Combiner::Same = combiner {
            return types.pop();
        }
        let n = self.one()?;
        if let Combiner::Struct = combiner {
            let (lens, displacements) = (self.list(n)?, self.list(n)?);
            return Datatype::new(Contents::Struct { lens, displacements, types: types.into_vec() }).ok();
        }
        let of = types.pop()?;
        let contents = match combiner {
            Combiner::Contiguous => Contents::Contiguous { count: n, of },
            Combiner::Vector => Contents::Vector { count: n, len: self.one()?, stride: self.one()?, of },
            Combiner::Hvector => Contents::Hvector { count: n, len: self.one()?, stride: self.one()?, of },
            Combiner::Indexed => Contents::Indexed { lens: self.list(n)?, displacements: self.list(n)?, of },
            Combiner::Hindexed => Contents::Hindexed { lens: self.list(n)?, displacements: self.list(n)?, of },
            Combiner::IndexedBlock => Contents::IndexedBlock { len: self.one()?, displacements: self.list(n)?, of },
            Combiner::HindexedBlock => Contents::HindexedBlock { len: self.one()?, displacements: self.list(n)?, of },
            Combiner::Subarray => {
                let (sizes, subsizes, starts) = (self.list(n)?, self.list(n)?, self.list(n)?);
                Contents::Subarray { sizes, subsizes, starts, order: self.order(host)?, of }
            }
            Combiner::Darray => {
                let (rank, axes) = (self.one()?, self.one()?);
                let (sizes, distributions, grid) =
                    (self.list(axes)?, self.distributions(host, axes)?, self.list(axes)?);
                Contents::Darray { size: n, rank, sizes, distributions, grid, order: self.order(host)?, of }
            }
            _ => return None,
        };
        Datatype::new(contents).ok()
    }
}
