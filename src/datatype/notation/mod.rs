//! The text notation, both ways. `docs/layouts.md` is its manual.

mod names;
mod parse;
mod print;
