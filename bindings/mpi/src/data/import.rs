//! From the host's datatypes to zcoll's, through envelope and contents.
//!
//! MPIs disagree on bounds, so every node gets the host's own. A type whose size or true bounds
//! then come out otherwise than the host says is not imported, and the host packs it.

use std::ffi::c_int;

use zcoll::{Datatype, Distribution, Order, Primitive};

use super::types::{Flavour, Type, is_being_freed, while_freeing};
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

/// The combiner, and how many integers, addresses, large counts and types it has.
unsafe fn envelope(host: &Host, handle: Handle) -> Option<(isize, [i64; 4])> {
    // SAFETY: the handle is valid.
    let (combiner, counts) = unsafe {
        match host.mpi.Type_get_envelope_c {
            Some(large) => ask(|(combiner, [a, b, c, d]): &mut (c_int, [i64; 4])| large(handle, a, b, c, d, combiner))?,
            None => {
                let [combiner, a, b, d] = ask(|[combiner, a, b, d]: &mut [c_int; 4]| {
                    (host.mpi.Type_get_envelope)(handle, a, b, d, combiner)
                })?;
                (combiner, [a, b, 0, d].map(i64::from))
            }
        }
    };
    Some((combiner as isize, counts))
}

pub unsafe fn is_predefined(host: &Host, handle: Handle) -> Option<bool> {
    if is_being_freed(handle) {
        return Some(false);
    }
    // SAFETY: the handle is valid.
    let combiner = unsafe { envelope(host, handle) }?.0;
    let kinds = ["COMBINER_NAMED", "COMBINER_F90_REAL", "COMBINER_F90_COMPLEX", "COMBINER_F90_INTEGER"];
    Some(kinds.iter().any(|kind| host.constant(kind) == combiner))
}

pub unsafe fn import(host: &Host, of: &Type, flavour: Flavour, depth: usize) -> Option<Datatype> {
    if is_being_freed(of.handle) {
        return None;
    }
    // SAFETY: the handle is valid.
    let (combiner, counts) = unsafe { envelope(host, of.handle) }?;
    let is = |name: &str| host.constant(&format!("COMBINER_{name}")) == combiner;
    let is_named = |names: &str| names.split(' ').any(|name| host.handle(name) == of.handle);
    let kinds = [("F90_REAL", Class::Real), ("F90_COMPLEX", Class::Complex), ("F90_INTEGER", Class::Signed)];
    let datatype = if of.size == 0 {
        Datatype::from(Primitive::Byte).contiguous(0).ok()?
    } else if is("NAMED") {
        let class = NAMED.iter().find(|row| is_named(row.1)).map(|row| row.0);
        leaf(of, class.or(is_named("BYTE").then_some(Class::Just(Primitive::Byte))), flavour)?
    } else if let Some((_, class)) = kinds.into_iter().find(|kind| is(kind.0)) {
        leaf(of, Some(class), flavour)?
    } else {
        let large_at = if is("SUBARRAY") { 1 } else { 3 * usize::from(is("DARRAY")) };
        // SAFETY: the counts are from the envelope.
        let (numbers, children) = unsafe { contents(host, of.handle, counts, large_at, flavour, depth) }?;
        Arguments(&numbers).construct(host, &is, &children)?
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

/// The constructor's numbers in the order of its arguments, and its types. Any large counts come after `large_at` integers.
unsafe fn contents(
    host: &Host,
    handle: Handle,
    counts: [i64; 4],
    large_at: usize,
    flavour: Flavour,
    depth: usize,
) -> Option<(Vec<i64>, Vec<Datatype>)> {
    let [a, b, c, d] = counts;
    let (mut integers, mut addresses, mut large) = (vec![0; a as usize], vec![0; b as usize], vec![0; c as usize]);
    let mut handles: Vec<Handle> = vec![0; d as usize];
    let room = (integers.as_mut_ptr(), addresses.as_mut_ptr(), handles.as_mut_ptr().cast());
    // SAFETY: there is room for what the envelope said. Each child is valid until it is freed here.
    let children: Vec<_> = unsafe {
        let code = match host.mpi.Type_get_contents_c {
            Some(get) => get(handle, a, b, c, d, room.0, room.1, large.as_mut_ptr(), room.2),
            None => (host.mpi.Type_get_contents)(handle, a as c_int, b as c_int, d as c_int, room.0, room.1, room.2),
        };
        let child = |index| {
            let mut child = handle_at(room.2, index);
            let imported = Type::find(host, child)
                .filter(|_| depth < DEEPEST)
                .and_then(|child| child.imported(host, flavour, depth + 1).cloned());
            if is_predefined(host, child) == Some(false) {
                while_freeing(child, || (host.mpi.Type_free)((&raw mut child).cast()));
            }
            imported
        };
        (code == 0).then(|| (0..d as usize).map(child).collect())?
    };
    let mut numbers: Vec<_> = integers.into_iter().map(i64::from).chain(addresses).collect();

    numbers.splice(large_at..large_at, large);
    Some((numbers, children.into_iter().collect::<Option<_>>()?))
}

/// The numbers that have yet to be used.
struct Arguments<'a>(&'a [i64]);

impl Arguments<'_> {
    fn one<T: TryFrom<i64>>(&mut self) -> Option<T> {
        (*self.0.split_off_first()?).try_into().ok()
    }

    fn list<T: TryFrom<i64>>(&mut self, len: usize) -> Option<Vec<T>> {
        (0..len).map(|_| self.one()).collect()
    }

    fn order(&mut self, host: &Host) -> Option<Order> {
        Some(if self.one::<isize>()? == host.constant("ORDER_C") { Order::C } else { Order::Fortran })
    }

    fn construct(&mut self, host: &Host, is: &dyn Fn(&str) -> bool, children: &[Datatype]) -> Option<Datatype> {
        let of = children.first()?;
        // The caller sets the bounds.
        if is("DUP") || is("RESIZED") {
            return Some(of.clone());
        }
        let n = self.one()?;
        let made = match () {
            _ if is("CONTIGUOUS") => of.contiguous(n),
            _ if is("VECTOR") => of.vector(n, self.one()?, self.one()?),
            _ if is("HVECTOR") => of.hvector(n, self.one()?, self.one()?),
            _ if is("INDEXED") => of.indexed(&self.list(n)?, &self.list(n)?),
            _ if is("HINDEXED") => of.hindexed(&self.list(n)?, &self.list(n)?),
            _ if is("INDEXED_BLOCK") => of.indexed_block(self.one()?, &self.list(n)?),
            _ if is("HINDEXED_BLOCK") => of.hindexed_block(self.one()?, &self.list(n)?),
            _ if is("STRUCT") => Datatype::structure(&self.list(n)?, &self.list(n)?, children),
            _ if is("SUBARRAY") => of.subarray(&self.list(n)?, &self.list(n)?, &self.list(n)?, self.order(host)?),
            _ if is("DARRAY") => {
                let (rank, axes) = (self.one()?, self.one()?);
                let (sizes, ways, lens) = (self.list(axes)?, self.list::<isize>(axes)?, self.list::<isize>(axes)?);
                let distribution = |(way, len): (isize, isize)| {
                    let len = (len != host.constant("DISTRIBUTE_DFLT_DARG")).then_some(len as usize);
                    match () {
                        _ if way == host.constant("DISTRIBUTE_BLOCK") => Distribution::Block(len),
                        _ if way == host.constant("DISTRIBUTE_CYCLIC") => Distribution::Cyclic(len),
                        _ => Distribution::None,
                    }
                };
                let ways: Vec<_> = ways.into_iter().zip(lens).map(distribution).collect();
                of.darray(n, rank, &sizes, &ways, &self.list(axes)?, self.order(host)?)
            }
            _ => return None,
        };
        made.ok()
    }
}
