//! From the host's datatypes to zcoll's, through envelope and contents.
//!
//! MPIs disagree on bounds, so every node gets the host's own. A type whose size or true bounds
//! then come out otherwise than the host says is not imported, and the host packs it.

use smallvec::SmallVec;
use zcoll::{Contents, Datatype, Distribution, Order, Primitive};

use super::recipe::{Combiner, Recipe};
use super::types::{self, Flavour, Type, is_being_freed};
use crate::host::{Handle, Host};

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

pub unsafe fn import(host: &Host, of: &Type, flavour: Flavour, depth: usize) -> Option<Datatype> {
    let datatype = match of.recipe.envelope.combiner {
        Combiner::Unknown => return None,
        _ if is_being_freed(of.handle) => return None,
        _ if of.size == 0 => Datatype::from(Primitive::Byte).contiguous(0).ok()?,
        Combiner::Named => {
            let is_named = |names: &str| names.split(' ').any(|name| host.handle(name) == of.handle);
            let class = NAMED.iter().find(|row| is_named(row.1)).map(|row| row.0);
            leaf(of, class.or(is_named("BYTE").then_some(Class::Just(Primitive::Byte))), flavour)?
        }
        Combiner::Real => leaf(of, Some(Class::Real), flavour)?,
        Combiner::Complex => leaf(of, Some(Class::Complex), flavour)?,
        Combiner::Integer => leaf(of, Some(Class::Signed), flavour)?,
        // SAFETY: its types are predefined.
        _ if of.digest.is_some() => unsafe { derived(host, &of.recipe, flavour, depth) }?,
        // SAFETY: the handle is valid.
        _ => unsafe {
            let mut recipe = Recipe::empty(of.recipe.envelope);
            recipe.read(host, of.handle)?;
            derived(host, &recipe, flavour, depth)?
        },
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

/// Gives the arguments of a type's constructor to zcoll's, and frees the types among them.
unsafe fn derived(host: &Host, recipe: &Recipe, flavour: Flavour, depth: usize) -> Option<Datatype> {
    let mut children = SmallVec::<[Datatype; 4]>::new();
    // SAFETY: each child is valid until it is freed here.
    unsafe {
        for child in recipe.types().filter_map(|handle| Type::find(host, handle)) {
            if let Some(imported) = (depth < DEEPEST).then(|| child.imported(host, flavour, depth + 1)).flatten() {
                children.push(imported.clone());
            }
            if !child.is_predefined {
                types::free(host, child.handle);
            }
        }
    }
    (children.len() == recipe.types().len()).then_some(())?;
    Arguments(recipe.numbers()).construct(host, recipe.envelope.combiner, children)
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
