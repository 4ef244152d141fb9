//! Datatypes as bytes. `docs/layouts.md` has the format, which later versions have to go on reading.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{Contents, Datatype, Distribution, Inner, Order, Primitive};
use crate::error::{Error, Result, refuse};

const MAGIC: &[u8] = b"ZT";
const VERSION: u8 = 1;

/// One argument of a constructor.
trait Field: Sized {
    fn write(&self, writer: &mut Writer);
    fn read(reader: &mut Reader) -> Result<Self>;
}

macro_rules! constructors {
    ($($tag:literal $variant:ident { $($field:tt $name:ident),* })*) => {
        impl Field for Contents {
            fn write(&self, writer: &mut Writer) {
                match self {$(
                    Self::$variant { $($field: $name),* } => {
                        writer.number($tag);
                        $($name.write(writer);)*
                    }
                )*}
            }

            fn read(reader: &mut Reader) -> Result<Self> {
                Ok(match usize::read(reader)? {
                    $($tag => Self::$variant { $($field: Field::read(reader)?),* },)*
                    tag => return Err(damaged(format_args!("there is no constructor {tag}"))),
                })
            }
        }
    };
}

constructors! {
    0 Primitive { 0 a }
    1 LowerBound {}
    2 UpperBound {}
    3 Real { precision a, range b }
    4 Complex { precision a, range b }
    5 Integer { range a }
    6 Contiguous { count a, of b }
    7 Vector { count a, len b, stride c, of d }
    8 Hvector { count a, len b, stride c, of d }
    9 Indexed { lens a, displacements b, of c }
    10 Hindexed { lens a, displacements b, of c }
    11 IndexedBlock { len a, displacements b, of c }
    12 HindexedBlock { len a, displacements b, of c }
    13 Struct { lens a, displacements b, types c }
    14 Subarray { sizes a, subsizes b, starts c, order d, of e }
    15 Darray { size a, rank b, sizes c, distributions d, grid e, order f, of g }
    16 Resized { lb a, extent b, of c }
    17 Dup { of a }
}

/// Writes one node.
struct Writer<'a> {
    bytes: Vec<u8>,
    /// The number that stands for a child.
    name: &'a mut dyn FnMut(&Datatype) -> u64,
    /// The signed number before this one in its list.
    previous: isize,
}

impl Writer<'_> {
    fn node(of: &Datatype, name: &mut dyn FnMut(&Datatype) -> u64) -> Vec<u8> {
        let mut writer = Writer { bytes: Vec::new(), name, previous: 0 };
        of.contents().write(&mut writer);
        writer.bytes
    }

    fn number(&mut self, number: u64) {
        leb128::write::unsigned(&mut self.bytes, number).expect("a vector takes any bytes");
    }
}

struct Reader<'a> {
    rest: &'a [u8],
    nodes: Vec<Datatype>,
    previous: isize,
}

fn damaged(why: impl std::fmt::Display) -> Error {
    Error::Datatype(format!("the bytes are not an encoded datatype: {why}; pass what `Datatype::encode` gave, whole"))
}

fn cut_short() -> Error {
    damaged(format_args!("they end too soon, or go past the limit of {} bytes", Datatype::MAX_ENCODED_BYTES))
}

fn bad_number(cause: leb128::read::Error) -> Error {
    match cause {
        leb128::read::Error::Overflow => damaged("a number has over 64 bits"),
        leb128::read::Error::IoError(_) => cut_short(),
    }
}

fn too_many_nodes() -> Error {
    Error::Datatype(format!(
        "an encoded datatype has at most {} distinct parts; use index lists in place of so many types",
        Datatype::MAX_ENCODED_NODES
    ))
}

impl Field for usize {
    fn write(&self, writer: &mut Writer) {
        writer.number(*self as u64);
    }

    fn read(reader: &mut Reader) -> Result<Self> {
        Ok(leb128::read::unsigned(&mut reader.rest).map_err(bad_number)? as usize)
    }
}

impl Field for isize {
    fn write(&self, writer: &mut Writer) {
        let step = self.wrapping_sub(std::mem::replace(&mut writer.previous, *self));
        leb128::write::signed(&mut writer.bytes, step as i64).expect("a vector takes any bytes");
    }

    fn read(reader: &mut Reader) -> Result<Self> {
        let step = leb128::read::signed(&mut reader.rest).map_err(bad_number)?;
        reader.previous = reader.previous.wrapping_add(step as isize);
        Ok(reader.previous)
    }
}

impl<T: Field> Field for Vec<T> {
    fn write(&self, writer: &mut Writer) {
        self.len().write(writer);
        self.iter().for_each(|item| item.write(writer));
    }

    /// Every item takes a byte or more, so a length that the input cannot back is refused at once.
    fn read(reader: &mut Reader) -> Result<Self> {
        let len = usize::read(reader)?;
        if len > reader.rest.len() { Err(cut_short()) } else { (0..len).map(|_| T::read(reader)).collect() }
    }
}

impl Field for Datatype {
    fn write(&self, writer: &mut Writer) {
        let name = (writer.name)(self);
        writer.number(name);
    }

    fn read(reader: &mut Reader) -> Result<Self> {
        let index = usize::read(reader)?;
        reader.nodes.get(index).cloned().ok_or_else(|| damaged(format_args!("node {index} is used before it is given")))
    }
}

/// A number that picks one of `choices`.
fn one_of<T: Copy>(reader: &mut Reader, choices: &[T], what: &str) -> Result<T> {
    let index = usize::read(reader)?;
    choices.get(index).copied().ok_or_else(|| damaged(format_args!("there is no {what} {index}")))
}

impl Field for Primitive {
    fn write(&self, writer: &mut Writer) {
        writer.number(*self as u64);
    }

    fn read(reader: &mut Reader) -> Result<Self> {
        one_of(reader, Self::ALL, "primitive")
    }
}

impl Field for Order {
    fn write(&self, writer: &mut Writer) {
        writer.number(*self as u64);
    }

    fn read(reader: &mut Reader) -> Result<Self> {
        one_of(reader, &[Self::C, Self::Fortran], "order")
    }
}

impl Field for Distribution {
    fn write(&self, writer: &mut Writer) {
        let (way, len) = match *self {
            Self::Block(len) => (0, len),
            Self::Cyclic(len) => (1, len),
            Self::None => (2, None),
        };
        [way, len.unwrap_or(0)].iter().for_each(|number| number.write(writer));
    }

    fn read(reader: &mut Reader) -> Result<Self> {
        let ways: [fn(_) -> _; 3] = [Self::Block, Self::Cyclic, |_| Self::None];
        let way = one_of(reader, &ways, "distribution")?;
        Ok(way(Some(usize::read(reader)?).filter(|&len| len > 0)))
    }
}

/// The distinct nodes of a type, children first.
#[derive(Default)]
struct Nodes {
    by_address: HashMap<*const Inner, u64>,
    by_bytes: HashMap<Vec<u8>, u64>,
    bytes: Vec<u8>,
}

impl Nodes {
    fn add(&mut self, of: &Datatype) -> u64 {
        if let Some(&index) = self.by_address.get(&Arc::as_ptr(&of.0)) {
            return index;
        }
        let node = Writer::node(of, &mut |child| self.add(child));
        let next = self.by_bytes.len() as u64;
        let index = *self.by_bytes.entry(node).or_insert_with_key(|node| {
            self.bytes.extend_from_slice(node);
            next
        });
        self.by_address.insert(Arc::as_ptr(&of.0), index);
        index
    }
}

impl Datatype {
    /// The most distinct constructors in an encoded type.
    pub const MAX_ENCODED_NODES: usize = 1 << 17;
    /// The longest encoding. An index list takes one to three bytes for each entry.
    pub const MAX_ENCODED_BYTES: usize = 64 << 20;

    /// The type as bytes that any machine, and any later version, can [`decode`](Self::decode).
    /// Equal types give equal bytes, and a part that is used several times is written once.
    ///
    /// ```
    /// use zcoll::Datatype;
    ///
    /// let column = Datatype::of::<f64>().vector(1000, 1, 1000)?;
    /// let bytes = column.encode()?;
    /// assert_eq!(Datatype::decode(&bytes)?, (column, 13));
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut nodes = Nodes::default();
        nodes.add(self);
        if nodes.by_bytes.len() > Self::MAX_ENCODED_NODES {
            return Err(too_many_nodes());
        }
        let mut writer = Writer { bytes: [MAGIC, &[VERSION]].concat(), name: &mut |_| 0, previous: 0 };
        nodes.by_bytes.len().write(&mut writer);
        writer.bytes.append(&mut nodes.bytes);
        if writer.bytes.len() > Self::MAX_ENCODED_BYTES {
            refuse!(Datatype, "the type's encoding is over the limit of {} bytes; split it", Self::MAX_ENCODED_BYTES);
        }
        Ok(writer.bytes)
    }

    /// Reads the type at the start of `bytes`, and returns it with the number of bytes that it took.
    /// The bytes need not be trusted.
    pub fn decode(bytes: &[u8]) -> Result<(Self, usize)> {
        let bytes = &bytes[..bytes.len().min(Self::MAX_ENCODED_BYTES)];
        let rest = match bytes.strip_prefix(MAGIC) {
            Some([VERSION, rest @ ..]) => rest,
            Some([version, ..]) => {
                refuse!(Datatype, "the datatype is in format {version}, and this zcoll reads {VERSION}; upgrade it")
            }
            _ => return Err(damaged("they do not start with `ZT` and a version")),
        };
        let mut reader = Reader { rest, nodes: Vec::new(), previous: 0 };
        let count = usize::read(&mut reader)?;
        if count > Self::MAX_ENCODED_NODES {
            return Err(too_many_nodes());
        }
        for _ in 0..count {
            reader.previous = 0;
            let node = Self::new(Contents::read(&mut reader)?)?;
            reader.nodes.push(node);
        }
        Ok((reader.nodes.pop().ok_or_else(|| damaged("they have no node"))?, bytes.len() - reader.rest.len()))
    }

    /// A hash of the constructors and their arguments, worked out once for each node.
    fn structure_hash(&self) -> u64 {
        let hash = || siphasher::sip::SipHasher13::new().hash(&Writer::node(self, &mut Self::structure_hash));
        *self.0.hash.get_or_init(hash)
    }
}

impl Hash for Datatype {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.structure_hash());
    }
}
