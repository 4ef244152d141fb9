//! Reads the notation as people type it.

use std::str::FromStr;

use super::names;
use crate::datatype::{Contents, Datatype, Distribution, Order, too_deep};
use crate::error::{Error, Result};

/// ```
/// let typed: zcoll::Datatype = "Vector(1_000, 1, 2, MPI_DOUBLE,)".parse()?;
/// assert_eq!(typed.to_string(), "vector(1000,1,2,f64)");
/// # Ok::<(), zcoll::Error>(())
/// ```
impl FromStr for Datatype {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parser = Parser { text: text.strip_prefix('\u{feff}').unwrap_or(text), at: 0, depth: 0 };
        let datatype = parser.datatype()?;
        parser.eat(',');
        match parser.peek() {
            None => Ok(datatype),
            Some(_) => Err(parser.expected("the end of the layout")),
        }
    }
}

/// No name or number is longer, so a longer word is cut short in messages.
const LONGEST_WORD: usize = 64;

struct Parser<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn datatype(&mut self) -> Result<Datatype> {
        let (start, name) = self.name();
        if name.is_empty() {
            return Err(self.expected("a type, such as f64 or vector(...)"));
        }
        if !self.eat('(') {
            return match name.as_str() {
                "lb" => Ok(Datatype::lower_bound()),
                "ub" => Ok(Datatype::upper_bound()),
                _ => names::primitive(&name).map(Datatype::from).ok_or_else(|| self.unknown(start, &name)),
            };
        }
        // A Fortran kind is a leaf with parentheses, hence the extra level.
        if self.depth > Datatype::MAX_DEPTH {
            return Err(self.error(start, too_deep().to_string()));
        }
        self.depth += 1;
        let contents = self.arguments(start, &name)?;
        self.depth -= 1;
        if !self.eat(')') {
            return Err(self.expected(&format!("`)` to close {name}")));
        }
        Datatype::new(contents).map_err(|error| self.error(start, format!("{name}: {error}")))
    }

    fn arguments(&mut self, start: usize, name: &str) -> Result<Contents> {
        let name = name.strip_prefix("type_create_").or(name.strip_prefix("type_")).unwrap_or(name);
        // Each argument, and the comma after it.
        macro_rules! next {
            ([$read:ident]) => {
                self.argument(|parser| parser.list(Self::$read))?
            };
            ($read:ident) => {
                self.argument(Self::$read)?
            };
        }
        Ok(match name {
            "contiguous" => Contents::Contiguous { count: next!(count), of: next!(datatype) },
            "vector" => {
                Contents::Vector { count: next!(count), len: next!(count), stride: next!(offset), of: next!(datatype) }
            }
            "hvector" => {
                Contents::Hvector { count: next!(count), len: next!(count), stride: next!(offset), of: next!(datatype) }
            }
            "indexed" => {
                Contents::Indexed { lens: next!([count]), displacements: next!([offset]), of: next!(datatype) }
            }
            "hindexed" => {
                Contents::Hindexed { lens: next!([count]), displacements: next!([offset]), of: next!(datatype) }
            }
            "indexed_block" => {
                Contents::IndexedBlock { len: next!(count), displacements: next!([offset]), of: next!(datatype) }
            }
            "hindexed_block" => {
                Contents::HindexedBlock { len: next!(count), displacements: next!([offset]), of: next!(datatype) }
            }
            "struct" => {
                Contents::Struct { lens: next!([count]), displacements: next!([offset]), types: next!([datatype]) }
            }
            "subarray" => Contents::Subarray {
                sizes: next!([count]),
                subsizes: next!([count]),
                starts: next!([count]),
                order: next!(order),
                of: next!(datatype),
            },
            "darray" => Contents::Darray {
                size: next!(count),
                rank: next!(count),
                sizes: next!([count]),
                distributions: next!(distributions),
                grid: next!([count]),
                order: next!(order),
                of: next!(datatype),
            },
            "resized" => Contents::Resized { lb: next!(offset), extent: next!(offset), of: next!(datatype) },
            "dup" => Contents::Dup { of: next!(datatype) },
            "real" => Contents::Real { precision: next!(count), range: next!(count) },
            "complex" => Contents::Complex { precision: next!(count), range: next!(count) },
            "integer" => Contents::Integer { range: next!(count) },
            _ if names::primitive(name).is_some() => {
                return Err(self.error(start, format!("{name} takes no arguments")));
            }
            _ => return Err(self.unknown(start, name)),
        })
    }

    fn argument<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let value = read(self)?;
        if self.eat(',') || matches!(self.peek(), Some(')') | None) {
            Ok(value)
        } else {
            Err(self.expected("`,` or `)`"))
        }
    }

    fn list<T>(&mut self, read: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        if !self.eat('[') {
            return Err(self.expected("a list in square brackets"));
        }
        let mut items = Vec::new();
        while !self.eat(']') {
            items.push(read(self)?);
            if !self.eat(',') && self.peek() != Some(']') {
                return Err(self.expected("`,` or `]`"));
            }
        }
        Ok(items)
    }

    /// The list of ways and the list of block lengths that follows it.
    fn distributions(&mut self) -> Result<Vec<Distribution>> {
        let ways = self.argument(|parser| parser.list(Self::way))?;
        let start = self.skip_space();
        let lens = self.list(Self::block_len)?;
        if ways.len() != lens.len() {
            let message = format!(
                "there are {} distributions but {} block lengths; give as many of each",
                ways.len(),
                lens.len()
            );
            return Err(self.error(start, message));
        }
        Ok(ways.into_iter().zip(lens).map(|(way, len)| way(len)).collect())
    }

    fn way(&mut self) -> Result<fn(Option<usize>) -> Distribution> {
        let (start, name) = self.name();
        match name.trim_start_matches("distribute_") {
            "block" => Ok(Distribution::Block),
            "cyclic" => Ok(Distribution::Cyclic),
            "none" => Ok(|_| Distribution::None),
            _ => Err(self.back_to(start).expected("block, cyclic or none")),
        }
    }

    fn block_len(&mut self) -> Result<Option<usize>> {
        let (start, name) = self.name();
        match name.as_str() {
            "default" | "distribute_dflt_darg" => Ok(None),
            _ => self.back_to(start).count().map(Some),
        }
    }

    fn order(&mut self) -> Result<Order> {
        let (start, name) = self.name();
        match name.trim_start_matches("order_") {
            "c" => Ok(Order::C),
            "fortran" | "f" => Ok(Order::Fortran),
            _ => Err(self.back_to(start).expected("c or fortran")),
        }
    }

    fn count(&mut self) -> Result<usize> {
        let start = self.skip_space();
        let number = self.number()?;
        usize::try_from(number).map_err(|_| match number {
            ..0 => self.error(start, format!("a count or length cannot be negative, as {number} is")),
            _ => self.too_long(start),
        })
    }

    fn offset(&mut self) -> Result<isize> {
        let start = self.skip_space();
        isize::try_from(self.number()?).map_err(|_| self.too_long(start))
    }

    fn number(&mut self) -> Result<i128> {
        let start = self.skip_space();
        let negative = !self.eat('+') && (self.eat('-') || self.eat('\u{2212}'));
        let word = self.word();
        if !word.starts_with(|c: char| c.is_ascii_digit()) || !word.bytes().all(|b| b.is_ascii_digit() || b == b'_') {
            return Err(self.back_to(start).expected("a whole number"));
        }
        let mut digits = word.bytes().filter(u8::is_ascii_digit);
        let value = digits.try_fold(0u64, |value, digit| value.checked_mul(10)?.checked_add((digit - b'0').into()));
        let value = i128::from(value.ok_or_else(|| self.too_long(start))?);
        Ok(if negative { -value } else { value })
    }

    /// A name in lower case with no `mpi_`, and where it starts. The words of `unsigned long` are joined.
    fn name(&mut self) -> (usize, String) {
        let start = self.skip_space();
        let mut name = self.short_word().to_ascii_lowercase();
        loop {
            let before = self.at;
            let longer = format!("{name}_{}", self.short_word().to_ascii_lowercase());
            // In C, `long int` is one number. `long_int` is MPI's pair.
            match longer.as_str() {
                "long_int" | "short_int" | "unsigned_long_int" | "unsigned_short_int" => {}
                "float_int" | "double_int" => break self.at = before,
                _ if names::primitive(&longer).is_some() => name = longer,
                _ => break self.at = before,
            }
        }
        (start, name.strip_prefix("mpi_").map(str::to_owned).unwrap_or(name))
    }

    fn short_word(&mut self) -> &'a str {
        let word = self.word();
        &word[..word.len().min(LONGEST_WORD)]
    }

    fn word(&mut self) -> &'a str {
        let rest = &self.text[self.skip_space()..];
        let len = rest.bytes().take_while(|b| b.is_ascii_alphanumeric() || matches!(b, b'_' | b'.')).count();
        self.at += len;
        &rest[..len]
    }

    /// Skips white space and `#` comments, and returns the position after them.
    fn skip_space(&mut self) -> usize {
        let mut rest = self.text[self.at..].trim_start();
        while rest.starts_with('#') {
            rest = rest.trim_start_matches(|c| c != '\n').trim_start();
        }
        self.at = self.text.len() - rest.len();
        self.at
    }

    fn peek(&mut self) -> Option<char> {
        self.text[self.skip_space()..].chars().next()
    }

    fn eat(&mut self, wanted: char) -> bool {
        let found = self.peek() == Some(wanted);
        if found {
            self.at += wanted.len_utf8();
        }
        found
    }

    fn back_to(&mut self, at: usize) -> &mut Self {
        self.at = at;
        self
    }

    fn expected(&mut self, what: &str) -> Error {
        let start = self.skip_space();
        let found = match (self.peek(), self.short_word()) {
            (None, _) => "the text ends".to_owned(),
            (Some(mark), "") => format!("found `{}`", mark.escape_debug()),
            (_, word) => format!("found `{word}`"),
        };
        self.error(start, format!("expected {what}, but {found}"))
    }

    fn unknown(&self, start: usize, name: &str) -> Error {
        let message = match names::nearest(name) {
            nearest if nearest == name => format!("{name} needs its arguments, in parentheses"),
            nearest => format!("`{name}` is not a type; the nearest is `{nearest}`"),
        };
        self.error(start, message)
    }

    fn too_long(&self, start: usize) -> Error {
        self.error(start, "the number does not fit in 64 bits".into())
    }

    fn error(&self, at: usize, message: String) -> Error {
        let before = &self.text[..at];
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        Error::Notation { line: before.matches('\n').count() + 1, column, message }
    }
}
