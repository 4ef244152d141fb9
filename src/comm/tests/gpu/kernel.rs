//! The kernel against the CPU's convertors.

use fastrand::Rng;

use super::*;

/// Packs and unpacks on the GPU, whole and in random pieces, with the packed stream at any alignment.
fn agrees_with_the_cpu(datatype: &Datatype, count: usize, rng: &mut Rng) {
    let (span, byte) = (datatype.layout(count).unwrap().span(), Datatype::from(Primitive::Byte));
    let origin = span.start.min(0).unsigned_abs().next_multiple_of(16) + [0, 0, 0, 1, 4, 8][rng.usize(..6)];
    let mut bytes = vec![0u8; origin + span.end.max(0) as usize];
    rng.fill(&mut bytes);
    let wanted = SendConvertor::new(datatype.view_at(&bytes, origin, count).unwrap()).stage().unwrap();
    let (len, shift) = (wanted.len(), [0, 0, 1, 2, 8][rng.usize(..5)]);
    let (memory, stream) = (upload(&bytes), upload(&vec![7u8; len + 32]));
    let (typed, packed) = (memory.origin().wrapping_byte_add(origin), stream.origin().wrapping_byte_add(shift));
    let mut cuts = Vec::from_iter((0..3).map(|_| rng.usize(..=len)).chain([0, len]));
    cuts.sort();
    let pieces = || cuts.windows(2).map(|ends| ends[0]..ends[1]);
    // SAFETY: the memory is as long as the bytes, and the stream has room after its shift.
    unsafe {
        let view = datatype.view_raw(typed, count).unwrap();
        copy(&view, byte.view_raw_mut(packed, len).unwrap()).unwrap();
        assert!(download::<u8>(&stream) == [&vec![7; shift], &wanted[..], &vec![7; 32 - shift]].concat(), "{datatype}");
        let (mut convertor, mut got) = (SendConvertor::new(view), vec![0; len]);
        pieces().for_each(|piece| assert_eq!(convertor.pack(&mut got[piece.clone()]), piece.len()));
        assert!(got == wanted, "{datatype} cut at {cuts:?}");

        let mut expected = vec![0x33u8; bytes.len()];
        let Ok(room) = datatype.view_mut_at(&mut expected, origin, count) else {
            return assert_eq!(datatype.view_raw_mut(typed, count).unwrap_err(), Error::Overlap);
        };
        RecvConvertor::new(room).unpack(&wanted);
        let blank = || memory.write(&vec![0x33; bytes.len()]).map(|()| datatype.view_raw_mut(typed, count).unwrap());
        copy(byte.view_raw(packed, len).unwrap(), blank().unwrap()).unwrap();
        assert!(download::<u8>(&memory) == expected, "{datatype}");
        let mut convertor = RecvConvertor::new(blank().unwrap());
        // Backwards, so that a store past the end of a piece would stay.
        for piece in pieces().rev() {
            convertor.seek(piece.start).unwrap();
            convertor.unpack(&wanted[piece]);
        }
        assert!(download::<u8>(&memory) == expected, "{datatype} cut at {cuts:?}");
    }
}

#[test]
fn arrays_with_their_axes_in_any_order_pack_and_unpack() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..150 {
        let (width, axes) = ([1, 2, 3, 4, 8, 16, 24, 63][rng.usize(..8)], rng.usize(1..=7));
        let longest = [5000, 150, 30, 10, 6, 4, 3][axes - 1];
        let mut step = width as isize;
        let mut each = Vec::from_iter((0..axes).map(|_| {
            let (len, stride) = (rng.usize(1..=longest), step * [1, 1, 2][rng.usize(..3)]);
            step = stride * len as isize;
            (len, if rng.u8(..8) == 0 { -stride } else { stride })
        }));
        rng.shuffle(&mut each);
        let (shape, strides): (Vec<_>, Vec<_>) = each.into_iter().unzip();
        let element = layout(&format!("contiguous({width},u8)"));
        agrees_with_the_cpu(&element.strided(&shape, &strides).unwrap(), 1, &mut rng);
    }
}

#[test]
fn lists_of_every_kind_pack_and_unpack() {
    let mut rng = Rng::with_seed(2);
    for text in [
        "resized(0,4096,contiguous(300,f32))",
        "resized(0,24,f64)",
        "indexed_block(3,[40,0,9,20,14],f32)",
        "indexed([3,1,4,1,5],[30,0,2,9,20],f64)",
        "struct([1,1,1],[0,8,16],[i32,f64,u8])",
        "struct([2,1,2],[900,0,400],[vector(3,2,5,i16),f64,indexed_block(1,[7,0,3],vector(3,1,2,i16))])",
        "hindexed_block(1,[4096,0,1600],vector(5,1,3,indexed([1,2],[0,3],c64)))",
    ] {
        for count in [1, 3, 700] {
            agrees_with_the_cpu(&layout(text), count, &mut rng);
        }
    }
}

#[test]
#[ignore = "needs the corpus"]
fn the_corpus_packs_and_unpacks() {
    let corpus = std::fs::read_to_string(std::env::var("CORPUS").expect("CORPUS names datatypes.jsonl")).unwrap();
    let mut rng = Rng::with_seed(3);
    assert!(corpus.lines().count() >= 600);
    for case in corpus.lines().map(|line| line.parse::<serde_json::Value>().unwrap()) {
        agrees_with_the_cpu(
            &layout(case["type"].as_str().unwrap()),
            case["count"].as_u64().unwrap() as usize,
            &mut rng,
        );
    }
}
