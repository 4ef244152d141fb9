//! Writes the notation in its plain form.

use std::fmt::{self, Display, Formatter, Write};

use crate::datatype::{Contents, Datatype, Distribution, Order};

impl Display for Datatype {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.contents() {
            Contents::Primitive(primitive) => write!(f, "{primitive}"),
            Contents::LowerBound => f.write_str("lb"),
            Contents::UpperBound => f.write_str("ub"),
            Contents::Real { precision, range } => write!(f, "real({precision},{range})"),
            Contents::Complex { precision, range } => write!(f, "complex({precision},{range})"),
            Contents::Integer { range } => write!(f, "integer({range})"),
            Contents::Contiguous { count, of } => call(f, "contiguous", &[count, of]),
            Contents::Vector { count, len, stride, of } => call(f, "vector", &[count, len, stride, of]),
            Contents::Hvector { count, len, stride, of } => call(f, "hvector", &[count, len, stride, of]),
            Contents::Indexed { lens, displacements, of } => {
                call(f, "indexed", &[&List(lens), &List(displacements), of])
            }
            Contents::Hindexed { lens, displacements, of } => {
                call(f, "hindexed", &[&List(lens), &List(displacements), of])
            }
            Contents::IndexedBlock { len, displacements, of } => {
                call(f, "indexed_block", &[len, &List(displacements), of])
            }
            Contents::HindexedBlock { len, displacements, of } => {
                call(f, "hindexed_block", &[len, &List(displacements), of])
            }
            Contents::Struct { lens, displacements, types } => {
                call(f, "struct", &[&List(lens), &List(displacements), &List(types)])
            }
            Contents::Subarray { sizes, subsizes, starts, order, of } => {
                call(f, "subarray", &[&List(sizes), &List(subsizes), &List(starts), &order_name(*order), of])
            }
            Contents::Darray { size, rank, sizes, distributions, grid, order, of } => {
                let (ways, lens): (Vec<_>, Vec<_>) = distributions.iter().map(distribution_words).unzip();
                call(
                    f,
                    "darray",
                    &[size, rank, &List(sizes), &List(&ways), &List(&lens), &List(grid), &order_name(*order), of],
                )
            }
            Contents::Resized { lb, extent, of } => call(f, "resized", &[lb, extent, of]),
            Contents::Dup { of } => call(f, "dup", &[of]),
        }
    }
}

impl Datatype {
    /// The notation, cut off with `...` after `limit` characters. It is quick however long the whole is.
    pub fn abridged(&self, limit: usize) -> String {
        struct Bounded(String, usize);
        impl Write for Bounded {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                let room = self.1 - self.0.len();
                self.0.push_str(&text[..text.len().min(room)]);
                if text.len() > room { Err(fmt::Error) } else { Ok(()) }
            }
        }
        let mut text = Bounded(String::new(), limit);
        match write!(text, "{self}") {
            Ok(()) => text.0,
            Err(fmt::Error) => text.0 + "...",
        }
    }
}

struct List<'a, T>(&'a [T]);

impl<T: Display> Display for List<'_, T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        enclosed(f, '[', self.0, ']')
    }
}

fn call(f: &mut Formatter<'_>, name: &str, arguments: &[&dyn Display]) -> fmt::Result {
    f.write_str(name)?;
    enclosed(f, '(', arguments, ')')
}

fn enclosed(f: &mut Formatter<'_>, open: char, items: &[impl Display], close: char) -> fmt::Result {
    f.write_char(open)?;
    for (i, item) in items.iter().enumerate() {
        write!(f, "{}{item}", if i > 0 { "," } else { "" })?;
    }
    f.write_char(close)
}

fn order_name(order: Order) -> &'static str {
    match order {
        Order::C => "c",
        Order::Fortran => "fortran",
    }
}

fn distribution_words(distribution: &Distribution) -> (&'static str, String) {
    let (way, len) = match *distribution {
        Distribution::Block(len) => ("block", len),
        Distribution::Cyclic(len) => ("cyclic", len),
        Distribution::None => ("none", None),
    };
    (way, len.map_or("default".into(), |len| len.to_string()))
}
