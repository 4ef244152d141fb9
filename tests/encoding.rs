//! Datatypes as bytes: what has been stored stays readable, and the decoder trusts nothing.

use std::hash::{BuildHasher, RandomState};

use zcoll::Datatype;

/// Format 1. Every later version has to read these.
const SAMPLES: &[(&str, &str)] = &[
    ("f64", "5a540101000d"),
    ("vector(1000,1,-3,i32)", "5a540102000407e807017d00"),
    ("struct([1,2,1],[0,8,-16],[f64_i32,f64_i32,ub])", "5a5401030011020d030102010300086803000001"),
    ("resized(-8,64,indexed([3,1],[100,7],real(15,307)))", "5a540103030fb3020902030102e400a37f001078c80001"),
    (
        "darray(4,1,[8,8],[cyclic,block],[2,default],[2,2],fortran,subarray([4],[2],[1],c,bf16))",
        "5a540103000b0e01040102010100000f040102080802010200000202020101",
    ),
];

#[test]
fn stored_samples_are_read() {
    for (text, stored) in SAMPLES {
        let bytes = hex::decode(stored).unwrap();
        assert_eq!(Datatype::decode(&bytes), Ok((text.parse().unwrap(), bytes.len())), "{text}");
    }
}

#[test]
fn a_type_that_uses_its_child_twice_forty_times_over_stays_small() {
    let build = || {
        (0..40).fold(Datatype::of::<u8>(), |child, depth| {
            Datatype::structure(&[1, 1], &[0, child.extent() + depth + 1], &[child.clone(), child]).unwrap()
        })
    };
    let (bytes, hasher) = (build().encode().unwrap(), RandomState::new());
    let (decoded, used) = Datatype::decode(&bytes).unwrap();
    assert!(used == bytes.len() && used < 600);
    assert!(decoded == build() && hasher.hash_one(&decoded) == hasher.hash_one(build()));
    let layout = decoded.layout(1).unwrap();
    assert_eq!((layout.runs(), layout.overlaps()), (1 << 40, Ok(false)));
}

#[test]
fn a_million_entries_take_about_a_byte_each() {
    let list =
        Datatype::of::<f64>().indexed_block(1, &(0..1_000_000).map(|i| 9 * i + i % 7).collect::<Vec<_>>()).unwrap();
    let bytes = list.encode().unwrap();
    assert!(bytes.len() < 1_000_100 && Datatype::decode(&bytes).unwrap().0 == list);
}

#[test]
fn claims_past_the_limits_are_refused() {
    let nested: Vec<u8> = (0..300u16).flat_map(|child| [17, child as u8 | 0x80, (child >> 7) as u8]).collect();
    let faults: [(&[u8], &str); 8] = [
        (b"", "do not start with `ZT`"),
        (b"ZT\x02\x01", "in format 2"),
        (b"ZT\x01\x00", "no node"),
        (b"ZT\x01\xff\xff\xff\xff\x0f", "at most 131072 distinct parts"),
        (b"ZT\x01\x02\x00\x0d\x0b\x01\xff\xff\xff\xff\xff\xff\xff\x0f", "end too soon"),
        (b"ZT\x01\x01\x11\x00", "node 0 is used before"),
        (b"ZT\x01\x01\x00\x63", "no primitive 99"),
        (&[b"ZT\x01\xad\x02\x00\x0d", &nested[..]].concat(), "more than 256 constructors deep"),
    ];
    for (bytes, words) in faults {
        let error = Datatype::decode(bytes).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
