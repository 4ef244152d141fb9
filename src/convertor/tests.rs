//! The kernels of every instruction set, against a copy made run by run, between guard pages.

use memmap2::MmapMut;

use super::*;
use crate::isa::Isa;

/// Bytes that end, or else start, at a page which faults.
struct Guarded {
    map: MmapMut,
    range: std::ops::Range<usize>,
}

impl Guarded {
    fn new(len: usize, at_end: bool, rng: &mut fastrand::Rng) -> Self {
        let page = crate::memory::page_size();
        let inner = len.next_multiple_of(page);
        let mut map = MmapMut::map_anon(inner + 2 * page).unwrap();
        rng.fill(&mut map);
        for guard in [0, page + inner] {
            // SAFETY: the page is in the mapping, and `bytes` never covers it.
            assert_eq!(unsafe { libc::mprotect(map.as_mut_ptr().add(guard).cast(), page, libc::PROT_NONE) }, 0);
        }
        let start = if at_end { page + inner - len } else { page };
        Self { map, range: start..start + len }
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.map[self.range.clone()]
    }
}

fn shapes() -> Vec<String> {
    let mut all = Vec::new();
    for len in (1..=70).chain([96, 127, 128, 129, 130, 191, 200, 1000, 70_000]) {
        let count = 300.min(300_000 / len);
        all.extend([1, 2, len, 13].map(|gap| format!("vector({count},{len},{},byte)", len + gap)));
        all.push(format!("vector(9,{len},-{},byte)", len + 3));
        all.push(format!("indexed_block(1,[7,0,2,11,5,20,17],contiguous({len},byte))"));
        all.push(format!("hindexed([{len},1,{},300],[0,80000,160000,-400],byte)", len + 1));
    }
    for element in ["u8", "u16", "f32", "f64", "c64", "contiguous(3,f32)", "contiguous(4,f64)"] {
        let width = element.parse::<Datatype>().unwrap().size();
        for (rows, columns) in [(64, 64), (37, 150), (150, 19), (3, 200), (200, 2), (300, 21), (21, 300)] {
            all.push(format!("contiguous({columns},resized(0,{width},vector({rows},1,{columns},{element})))"));
        }
        all.push(format!("hvector(9,1,{width},vector(5,1,10,vector(20,1,9,{element})))"));
        all.push(format!("subarray([9,7,600],[4,5,300],[1,2,3],c,resized(0,{},{element}))", 2 * width));
    }
    let records = [
        "struct([1,1,1],[0,8,16],[i32,f64,u8])",
        "struct([1,1],[6,0],[u8,u16])",
        "f64_i32",
        "i16_i32",
        "vector(3,1,2,u8)",
        "hindexed([7,13,2],[20,0,-5],byte)",
        "hindexed([17,30],[0,19],byte)",
        "hindexed([3,5],[0,4],byte)",
        "hindexed([32,16,8,2],[0,33,50,70],byte)",
    ];
    for record in records.into_iter().chain(["resized(0,64,struct([3,1,1],[0,48,56],[f64,i32,i32]))"]) {
        all.push(format!("contiguous(500,{record})"));
        all.push(format!("indexed_block(1,[9,1,4,30,22,12,6,40,45],{record})"));
        all.push(format!("struct([200,1],[64,0],[{record},vector(12,1,2,u16)])"));
    }
    all
}

#[test]
fn every_kernel_copies_its_runs_and_touches_nothing_else() {
    let mut rng = fastrand::Rng::with_seed(2);
    for text in shapes() {
        let datatype: Datatype = text.parse().unwrap();
        let (span, origin, size) = (datatype.true_extent() as usize, -datatype.true_lb() as usize, datatype.size());
        let runs: Vec<_> = datatype.compiled().cursor().collect();
        let places: Vec<_> =
            runs.iter().flat_map(|run| (origin.wrapping_add_signed(run.offset)..).take(run.len)).collect();
        for (isa, at_end, whole) in
            Isa::available().into_iter().flat_map(|isa| [(isa, true, true), (isa, false, true), (isa, true, false)])
        {
            let start = if whole { 0 } else { rng.usize(..size) };
            let len = if whole { size } else { rng.usize(1..=size - start) };
            let (mut typed, mut stream) = (Guarded::new(span, at_end, &mut rng), Guarded::new(len, at_end, &mut rng));
            let places = &places[start..start + len];
            let walk = |typed: &mut Guarded, stream: &mut Guarded, pack: bool| {
                let origin = typed.bytes().as_mut_ptr().expose_provenance().wrapping_add(origin);
                // SAFETY: the layout spans `typed` exactly, and `stream` has `len` bytes.
                unsafe {
                    let (mut region, packed) = (
                        Region::new(
                            origin,
                            datatype.compiled().clone(),
                            crate::datatype::Rights::EXCLUSIVE.with_gaps(true),
                        ),
                        stream.bytes().as_mut_ptr(),
                    );
                    if matches!(isa, Isa::Portable) && at_end {
                        region.stream();
                    }
                    if pack {
                        region.walk::<true>(Some(isa), start, packed, len)
                    } else {
                        region.walk::<false>(Some(isa), start, packed, len)
                    }
                }
            };

            let mut expected = typed.bytes().to_vec();
            walk(&mut typed, &mut stream, true);
            assert!(places.iter().map(|&at| &expected[at]).eq(stream.bytes().iter()), "packing {text} with {isa:?}");

            rng.fill(stream.bytes());
            places.iter().zip(stream.bytes()).for_each(|(&at, byte)| expected[at] = *byte);
            walk(&mut typed, &mut stream, false);
            assert!(typed.bytes() == expected, "unpacking {text} with {isa:?}");
        }
    }
}

#[test]
fn every_reduction_stays_between_guard_pages() {
    use crate::{Op, Primitive};
    let mut rng = fastrand::Rng::with_seed(2);
    for (code, &primitive) in (0..12).flat_map(|code| Primitive::ALL.iter().map(move |primitive| (code, primitive))) {
        let Some(op) = Op::from_code(code).filter(|op| op.supports(primitive)) else { continue };
        for (count, stride, at_end) in [(1, 1, true), (301, 1, true), (301, 1, false), (301, 2, true), (150, -3, false)]
        {
            let datatype = Datatype::from(primitive).vector(count, 1, stride).unwrap();
            let (len, origin) = (datatype.true_extent() as usize, datatype.true_lb().unsigned_abs());
            let [mut from, mut into] = [0; 2].map(|_| Guarded::new(len, at_end, &mut rng));
            let mut expected = into.bytes().to_vec();
            let from = datatype.view_at(from.bytes(), origin, 1).unwrap();
            let mut by_bytes =
                ReduceConvertor::new(datatype.view_mut_at(&mut expected, origin, 1).unwrap(), op.clone()).unwrap();
            SendConvertor::new(&from)
                .stage()
                .unwrap()
                .chunks(1)
                .for_each(|byte| assert_eq!(by_bytes.reduce(byte), Ok(1)));
            crate::reduce(from, datatype.view_mut_at(into.bytes(), origin, 1).unwrap(), op.clone()).unwrap();
            assert!(into.bytes() == expected, "{op} on {datatype}");
        }
    }
}

#[test]
fn a_sum_between_layouts_gives_the_canonical_nan_wherever_it_falls() {
    for (block, nan_at) in (1..=5).flat_map(|block| (0..9 * block).map(move |at| (block, at))) {
        let datatype = Datatype::of::<f64>().vector(9, block, 6).unwrap();
        let (place, mut from, mut into) = (nan_at / block * 6 + nan_at % block, [1.0; 54], [2.0f64; 54]);
        from[place] = f64::NAN;
        crate::reduce(datatype.view(&from).unwrap(), datatype.view_mut(&mut into).unwrap(), crate::Op::Sum).unwrap();
        let expected = |i| if i == place { !0 } else { (2.0 + f64::from(i % 6 < block)).to_bits() };
        assert_eq!(into.map(f64::to_bits), std::array::from_fn(expected), "element {nan_at} in blocks of {block}");
    }
}

#[test]
fn any_three_layouts_combine_in_place_or_streamed() {
    const COUNT: usize = 24_000;
    let mut rng = fastrand::Rng::with_seed(3);
    let list: Vec<_> = (0..COUNT / 3).map(|i| (i * 7 + i * i % 4).to_string()).collect();
    let layouts = [
        "contiguous(24000,i64)".into(),
        "vector(24000,1,2,i64)".into(),
        "vector(12000,2,3,i64)".into(),
        "vector(240,100,101,i64)".into(),
        "vector(8,3000,3001,i64)".into(),
        "contiguous(150,resized(0,8,vector(160,1,150,i64)))".into(),
        "indexed([9000,1,14999],[20000,0,2],i64)".into(),
        format!("indexed_block(3,[{}],i64)", list.join(",")),
    ]
    .map(|text: String| text.parse::<Datatype>().unwrap());
    for _ in 0..300 {
        let to = rng.choice(&layouts).unwrap();
        let mut operand = || if rng.bool() { to } else { rng.choice(&layouts).unwrap() };
        let types = [to, operand(), operand()];
        let mut memory = types.map(|each| (0..each.true_extent() / 8).map(|_| rng.i64(-99..99)).collect::<Vec<_>>());
        let len = rng.usize(1..=COUNT);
        let (start, is_shifted) = (rng.usize(..=COUNT - len), rng.bool());
        let starts = [start, start, if is_shifted { rng.usize(..=COUNT - len) } else { start }];
        let [into, left, right] = [0, 1, 2].map(|i| {
            let all = types[i].compiled().cursor().flat_map(|run| (run.offset as usize / 8..).take(run.len / 8));
            all.skip(starts[i]).take(len).collect::<Vec<_>>()
        });
        let mut expected = memory[0].clone();
        (0..len).for_each(|i| expected[into[i]] = memory[1][left[i]] + memory[2][right[i]]);

        let mut views = types.iter().zip(&mut memory).map(|(each, data)| each.view_mut(data).unwrap());
        let mut messages = [(); 3].map(|()| views.next().unwrap().message);
        if rng.bool() {
            messages[0].region.stream();
        }
        let (reducer, [to, left, right]) =
            (crate::Op::Sum.bind(&messages[0]).unwrap(), [0, 1, 2].map(|i| (&messages[i].region, starts[i] * 8)));
        transfer::combine(&reducer, to, left, right, len * 8).unwrap();
        assert!(memory[0] == expected, "{len} from {starts:?} of {:?}", types.map(Datatype::true_extent));
    }
}
