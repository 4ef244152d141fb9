//! Particular types: their bounds, their notation, and their limits.

use zcoll::{Contents, Datatype, Error, Primitive, RecvConvertor, Run, SendConvertor};

fn parse(text: &str) -> Datatype {
    text.parse().unwrap()
}

fn refusal(text: &str) -> String {
    text.parse::<Datatype>().unwrap_err().to_string()
}

#[test]
fn raw_copies_take_the_start_of_the_stream_and_refuse_what_a_view_would() {
    let evens = Datatype::of::<u8>().vector(2, 1, 2).unwrap();
    let (mut memory, mut packed) = (*b"abcdef", [0; 5]);
    let twice = Datatype::of::<u8>().indexed_block(1, &[1, 1]).unwrap();
    // SAFETY: two instances of either type lie within the memory.
    unsafe {
        evens.pack_raw(memory.as_ptr().cast(), 2, &mut packed[..3]).unwrap();
        evens.unpack_raw(memory.as_mut_ptr().cast(), 1, b"XY").unwrap();
        assert!(evens.pack_raw(memory.as_ptr().cast(), 2, &mut packed).is_err());
        assert_eq!(twice.unpack_raw(memory.as_mut_ptr().cast(), 1, b"ZZ"), Err(zcoll::Error::Overlap));
    }
    assert_eq!((&memory, &packed), (b"XbYdef", b"acd\0\0"));
}

#[test]
fn complex_numbers_at_a_stride_that_is_no_multiple_of_their_size() {
    let doubles: Vec<f64> = (0..8).map(f64::from).collect();
    let packed: Vec<f64> = bytemuck::pod_collect_to_vec(&parse("hvector(3,1,24,c64)").pack(&doubles).unwrap());
    assert_eq!(packed, [0.0, 1.0, 3.0, 4.0, 6.0, 7.0]);
}

#[test]
fn unpacking_is_the_same_when_cut_at_each_byte() {
    let (datatype, stream) = (parse("vector(3,2,4,f64)"), [1.5f64, 2.5, 3.5, 4.5, 5.5, 6.5]);
    for cut in 0..=48 {
        let (mut buffer, (head, tail)) = ([-1.0; 10], bytemuck::bytes_of(&stream).split_at(cut));
        let mut convertor = RecvConvertor::new(datatype.view_mut(&mut buffer).unwrap());
        assert_eq!((convertor.unpack(head), convertor.unpack(tail), convertor.unpack(&[9])), (cut, 48 - cut, 0));
        assert_eq!(buffer, [1.5, 2.5, -1.0, -1.0, 3.5, 4.5, -1.0, -1.0, 5.5, 6.5]);
    }
}

#[test]
fn sizes_and_positions_pass_4_gib() {
    let datatype = parse("hvector(4097,1048576,0,byte)");
    assert_eq!(datatype.size(), 4_296_015_872);
    let layout = datatype.layout(1).unwrap();
    let mut cursor = layout.cursor();
    cursor.seek((1 << 32) + 5);
    assert_eq!(cursor.next(), Some(Run { offset: 5, len: 1_048_571 }));

    let (bytes, mut one): (Vec<u8>, _) = ((0..1 << 20).map(|i| i as u8).collect(), [0]);
    let mut convertor = SendConvertor::new(datatype.view(&bytes).unwrap());
    convertor.seek((1 << 32) + 5).unwrap();
    assert_eq!((convertor.pack(&mut one), one), (1, [5]));
    assert!(convertor.seek(datatype.size() + 1).is_err());
}

#[test]
fn bounds_follow_the_standard() {
    let cases = [
        // The standard's own example of the markers, and two of it in a row.
        ("struct([1,1,1],[-3,0,6],[lb,i32,ub])", [4, -3, 9, 0, 4]),
        ("contiguous(2,struct([1,1,1],[-3,0,6],[lb,i32,ub]))", [8, -3, 18, 0, 13]),
        ("struct([1,1],[0,20],[f64,ub])", [8, 0, 20, 0, 8]),
        ("struct([1,1],[-2,0],[lb,f64])", [8, -2, 16, 0, 8]),
        ("struct([1,1],[100,0],[i8,resized(0,4,i8)])", [2, 0, 4, 0, 101]),
        ("hvector(2,1,9,f64)", [16, 0, 24, 0, 17]),
        ("vector(3,1,-2,i16)", [6, -8, 10, -8, 10]),
        ("indexed([0,1],[-50,2],i32)", [4, 8, 4, 8, 4]),
        ("contiguous(3,resized(4,8,contiguous(0,f64)))", [0, 4, 24, 0, 0]),
        ("i16_i32", [6, 0, 8, 0, 8]),
        ("f64_i32", [12, 0, 16, 0, 12]),
        ("darray(3,2,[4],[block],[default],[3],c,i32)", [0, 0, 16, 0, 0]),
    ];
    for (text, expected) in cases {
        let each = parse(text);
        assert_eq!(
            [each.size() as isize, each.lb(), each.extent(), each.true_lb(), each.true_extent()],
            expected,
            "{text}"
        );
    }
}

#[test]
fn fortran_kinds_select_a_primitive_and_remember_their_arguments() {
    use Primitive::*;
    let kinds = [
        ("real(6,37)", F32),
        ("real(7,0)", F64),
        ("real(0,38)", F64),
        ("complex(15,307)", C64),
        ("integer(2)", I8),
        ("integer(10)", I64),
    ];
    for (text, primitive) in kinds {
        assert_eq!((parse(text).uniform(), parse(text).to_string().as_str()), (Some((primitive, 1)), text));
    }
    assert_eq!(parse("real(6,37)").contents(), &Contents::Real { precision: 6, range: 37 });
    assert!(refusal("real(16,0)").contains("the widest has 15 and 307"));
}

#[test]
fn text_as_people_type_it_gives_the_same_type() {
    let same = [
        ("\u{feff} Vector( 1_000 ,\r\n 1, +2, MPI_DOUBLE , ) # every other\n", "vector(1000,1,2,f64)"),
        ("INDEXED([1, 2,], [0, -4,], double)", "indexed([1,2],[0,-4],f64)"),
        (
            "struct([1,1,1,1],[0,8,16,24],[unsigned long long, long int, MPI_2INT, uint8_t])",
            "struct([1,1,1,1],[0,8,16,24],[u64,i64,i32_i32,u8])",
        ),
        (
            "MPI_Type_create_subarray([4],[2],[1],MPI_ORDER_FORTRAN,MPI_C_DOUBLE_COMPLEX)",
            "subarray([4],[2],[1],fortran,c64)",
        ),
        (
            "darray(2,1,[8],[MPI_DISTRIBUTE_CYCLIC],[MPI_DISTRIBUTE_DFLT_DARG],[2],C,Float)",
            "darray(2,1,[8],[cyclic],[default],[2],c,f32)",
        ),
    ];
    for (typed, plain) in same {
        assert_eq!(parse(typed).to_string(), plain);
    }
}

#[test]
fn an_error_points_at_its_column() {
    let faults = [
        ("vector(3,1,2,f46)", "line 1, column 14: `f46` is not a type; the nearest is `f16`"),
        ("vector(3,1 2,f64)", "line 1, column 12: expected `,` or `)`, but found `2`"),
        ("vector(3,\n  -1,2,f64)", "line 2, column 3: a count or length cannot be negative, as -1 is"),
        ("vector(3,1.5,2,f64)", "line 1, column 10: expected a whole number, but found `1.5`"),
        ("vector(3,1,2,f64", "line 1, column 17: expected `)` to close vector, but the text ends"),
        (
            "dup(indexed([1],[0,1],i8))",
            "line 1, column 5: indexed: there are 1 block lengths but 2 displacements; give as many of each",
        ),
        ("f64 f32", "line 1, column 5: expected the end of the layout, but found `f32`"),
        ("", "line 1, column 1: expected a type, such as f64 or vector(...), but the text ends"),
    ];
    for (text, message) in faults {
        assert_eq!(refusal(text), message);
    }
}

#[test]
fn a_layout_that_leaves_its_buffer_or_overlaps_is_refused() {
    let mut buffer = [0u8; 16];
    assert!(matches!(parse("vector(3,1,2,i32)").view(&buffer), Err(Error::OutOfBounds { high: 20, len: 16, .. })));
    assert!(matches!(parse("vector(2,1,-1,i32)").view(&buffer), Err(Error::OutOfBounds { low: -4, .. })));
    assert!(parse("vector(2,1,-1,i32)").view_at(&buffer, 4, 1).is_ok());
    assert!(
        parse("u8").view_at(&buffer, usize::MAX, 1).is_err() && parse("u64").view_at(&buffer, 0, usize::MAX).is_err()
    );
    let shrunken = parse("resized(0,2,i32)");
    assert!(shrunken.view_at(&buffer, 0, 2).is_ok() && shrunken.view_mut_at(&mut buffer, 0, 1).is_ok());
    assert_eq!(shrunken.view_mut_at(&mut buffer, 0, 2).unwrap_err(), Error::Overlap);
}

#[test]
fn huge_types_get_a_right_answer_or_a_clear_refusal() {
    assert!(
        refusal(&format!("{}u8{}", "dup(".repeat(100_000), ")".repeat(100_000)))
            .contains("more than 256 constructors deep")
    );
    assert!(refusal("contiguous(4611686018427387904,f64)").contains("do not fit in 64 bits"));
    assert!(refusal("contiguous(99999999999999999999999,f64)").contains("does not fit in 64 bits"));

    let cases = [
        ("vector(1000000000,1,2,vector(1000000000,1,2,u8))", 1_000_000_000_000_000_000, false),
        ("contiguous(1000000000,resized(0,2,vector(1000000000,1,2000000000,u8)))", 1_000_000_000_000_000_000, false),
        ("struct([1,1],[0,4],[vector(1000000000000,1,4,i32),vector(1000000000000,1,8,i16)])", 2_000_000_000_000, false),
        (
            "struct([1,1],[0,4000000002],[vector(1000000000000,1,4,i32),vector(1000000000000,1,8,i16)])",
            2_000_000_000_000,
            true,
        ),
    ];
    for (text, runs, overlaps) in cases {
        let layout = parse(text).layout(1).unwrap();
        assert_eq!((layout.runs(), layout.overlaps()), (runs, Ok(overlaps)), "{text}");
    }
}

#[test]
fn a_shared_subtree_is_worked_on_once() {
    let tower = || {
        (0..40).fold(Datatype::of::<u8>(), |below, _| {
            Datatype::structure(
                &[1, 1, 1],
                &[0, below.extent() + 1, below.extent() + 3],
                &[below.clone(), Datatype::of::<i8>(), below],
            )
            .unwrap()
        })
    };
    let (a, b) = (tower(), tower());
    assert!(a == b && a.signature() == b.signature() && format!("{a:?}").len() < 300);
    let layout = a.layout(1).unwrap();
    assert!(layout.size() == (1 << 41) - 1 && layout.to_string().len() < 10_000);
}
