//! A crate that forbids `unsafe` can make elements in every way.
#![forbid(unsafe_code)]

use zcoll::{Datatype, Element};

#[derive(Clone, Copy)]
struct Listed {
    position: [f64; 3],
    id: u32,
}
zcoll::element!(Listed { position, id });

#[derive(Clone, Copy, Element)]
struct Derived(Listed, u8);

#[derive(Clone, Copy, Element)]
struct Generic<T>(T, u16);

/// It would be called in place of `Datatype::resized`, if the macros called that as a method.
#[allow(dead_code)]
trait Hijack: Sized {
    fn resized(self, _: isize, _: isize) -> zcoll::Result<Datatype> {
        Datatype::of::<u8>().contiguous(1 << 20)
    }
}
impl Hijack for Datatype {}

#[test]
fn the_macros_give_each_struct_its_fields() {
    let sizes = [Datatype::of::<Listed>(), Datatype::of::<Derived>(), Datatype::of::<Generic<Derived>>()];
    assert_eq!(sizes.map(|each| each.size()), [28, 29, 31]);
}
