//! What has to hold of any type that a fuzzer gets accepted.

use zcoll::Datatype;

/// Encodes, compiles and walks the type.
pub fn examine(datatype: &Datatype) {
    let bytes = datatype.encode().unwrap();
    assert_eq!(Datatype::decode(&bytes), Ok((datatype.clone(), bytes.len())));
    let layout = datatype.layout(1).unwrap();
    assert_eq!(layout.size(), datatype.size());
    let mut cursor = layout.cursor();
    cursor.seek(layout.size() / 3);
    assert!(cursor.take(4).all(|run| layout.span().contains(&run.offset)));
}
