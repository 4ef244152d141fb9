//! Random types against a model that lists every primitive.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use zcoll::{
    Contents, Datatype, Distribution, Op, Order, Primitive, RecvConvertor, ReduceConvertor, Run, SendConvertor,
};

const PRIMITIVES: [Primitive; 5] = [Primitive::U8, Primitive::I16, Primitive::F32, Primitive::F64, Primitive::C64];

fn datatypes() -> impl Strategy<Value = Datatype> {
    prop::sample::select(&PRIMITIVES[..]).prop_map(Datatype::from).prop_recursive(3, 12, 3, |inner| {
        let blocks = || {
            prop::collection::vec((0..4usize, -20..60isize), 0..12)
                .prop_map(|all| all.into_iter().unzip::<_, _, Vec<_>, Vec<_>>())
        };
        let axes = prop::collection::vec((0..4usize, 0..3usize, 1..3usize), 1..3);
        let regular = (1..5isize, 1..6isize, -9..9isize, 5..40isize).prop_map(|(columns, rows, step, pitch)| {
            (0..rows * columns).map(|i| i / columns * pitch + i % columns * step).collect::<Vec<_>>()
        });
        prop_oneof![
            (inner.clone(), 0..20usize).prop_map(|(of, count)| of.contiguous(count)),
            (inner.clone(), 0..9usize, 0..4usize, -6..7isize)
                .prop_map(|(of, count, len, stride)| of.vector(count, len, stride)),
            (inner.clone(), 0..9usize, 0..4usize, -70..70isize)
                .prop_map(|(of, count, len, stride)| of.hvector(count, len, stride)),
            (inner.clone(), blocks()).prop_map(|(of, (lens, at))| of.indexed(&lens, &at)),
            (inner.clone(), blocks()).prop_map(|(of, (lens, at))| of.hindexed(&lens, &at)),
            (inner.clone(), 0..3usize, regular).prop_map(|(of, len, at)| of.indexed_block(len, &at)),
            (inner.clone(), -9..9isize, -9..40isize).prop_map(|(of, lb, extent)| of.resized(lb, extent)),
            (prop::collection::vec(inner.clone(), 1..4), blocks()).prop_map(|(types, (lens, at))| {
                Datatype::structure(&lens, &at, &types.into_iter().cycle().take(lens.len()).collect::<Vec<_>>())
            }),
            (inner.clone(), axes, any::<bool>()).prop_map(|(of, axes, fortran)| {
                let column = |pick: fn(&(usize, usize, usize)) -> usize| axes.iter().map(pick).collect::<Vec<_>>();
                let order = if fortran { Order::Fortran } else { Order::C };
                of.subarray(
                    &column(|axis| axis.0 + axis.1 + axis.2),
                    &column(|axis| axis.0),
                    &column(|axis| axis.1),
                    order,
                )
            }),
            (inner, 1..12usize, 1..4usize, 0..3usize).prop_map(|(of, size, len, rank)| {
                of.darray(3, rank, &[size], &[Distribution::Cyclic(Some(len))], &[3], Order::C)
            }),
        ]
        .prop_map(Result::unwrap)
        .prop_filter("small enough to list", |datatype| datatype.size() < 20_000)
    })
}

/// The type map: each primitive and its offset.
fn listed(datatype: &Datatype) -> Vec<(Primitive, isize)> {
    let block = |of: &Datatype, len: usize, at: isize| {
        let one = listed(of);
        (0..len as isize)
            .flat_map(|i| one.iter().map(move |&(what, offset)| (what, at + i * of.extent() + offset)))
            .collect::<Vec<_>>()
    };
    match datatype.contents() {
        Contents::Primitive(primitive) => vec![(*primitive, 0)],
        Contents::Contiguous { count, of } => block(of, *count, 0),
        Contents::Vector { count, len, stride, of } => {
            (0..*count as isize).flat_map(|i| block(of, *len, i * stride * of.extent())).collect()
        }
        Contents::Hvector { count, len, stride, of } => {
            (0..*count as isize).flat_map(|i| block(of, *len, i * stride)).collect()
        }
        Contents::Indexed { lens, displacements, of } => {
            lens.iter().zip(displacements).flat_map(|(&len, at)| block(of, len, at * of.extent())).collect()
        }
        Contents::Hindexed { lens, displacements, of } => {
            lens.iter().zip(displacements).flat_map(|(&len, &at)| block(of, len, at)).collect()
        }
        Contents::IndexedBlock { len, displacements, of } => {
            displacements.iter().flat_map(|at| block(of, *len, at * of.extent())).collect()
        }
        Contents::Struct { lens, displacements, types } => {
            (0..lens.len()).flat_map(|i| block(&types[i], lens[i], displacements[i])).collect()
        }
        Contents::Resized { of, .. } => listed(of),
        Contents::Subarray { sizes, subsizes, starts, order, of } => {
            let axes: Vec<_> =
                if *order == Order::C { (0..sizes.len()).rev().collect() } else { (0..sizes.len()).collect() };
            let is_taken = |&index: &usize| {
                let within = |rest: usize, &axis: &usize| {
                    (starts[axis]..starts[axis] + subsizes[axis])
                        .contains(&(rest % sizes[axis]))
                        .then(|| rest / sizes[axis])
                };
                axes.iter().try_fold(index, within).is_some()
            };
            (0..sizes.iter().product())
                .filter(is_taken)
                .flat_map(|index| block(of, 1, index as isize * of.extent()))
                .collect()
        }
        Contents::Darray { rank, sizes, distributions, of, .. } => {
            let Distribution::Cyclic(Some(len)) = distributions[0] else { unreachable!() };
            (0..sizes[0])
                .filter(|index| index / len % 3 == *rank)
                .flat_map(|index| block(of, 1, index as isize * of.extent()))
                .collect()
        }
        other => unreachable!("{other:?}"),
    }
}

/// The offset of each byte of the stream.
fn bytes(datatype: &Datatype) -> Vec<isize> {
    listed(datatype).into_iter().flat_map(|(what, offset)| (offset..).take(what.size())).collect()
}

proptest! {
    #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn runs_agree_in_batches_of_any_size_from_any_position(datatype in datatypes(), from in any::<prop::sample::Index>()) {
        let (layout, bytes) = (datatype.layout(1)?, bytes(&datatype));
        let runs = |bytes: &[isize]| bytes.chunk_by(|a, b| a + 1 == *b).map(|run| Run { offset: run[0], len: run.len() }).collect::<Vec<_>>();
        prop_assert_eq!(layout.runs(), runs(&bytes).len());
        prop_assert_eq!(layout.span(), bytes.iter().min().map_or(0, |low| *low)..bytes.iter().max().map_or(0, |high| high + 1));
        prop_assert_eq!(layout.span(), datatype.true_lb()..datatype.true_lb() + datatype.true_extent());
        for (start, size) in [0, from.index(bytes.len() + 1)].into_iter().flat_map(|start| [300, 10, 1].map(|size| (start, size))) {
            let (mut cursor, mut batch, mut all) = (layout.cursor(), vec![Run::default(); size], Vec::new());
            cursor.seek(start);
            while let filled @ 1.. = cursor.next_runs(&mut batch) {
                all.extend_from_slice(&batch[..filled]);
            }
            prop_assert_eq!(all, runs(&bytes[start..]));
        }
    }

    #[test]
    fn pieces_pack_and_unpack_as_the_model_says(datatype in datatypes(), piece in 1..500usize) {
        let origin = datatype.true_lb().min(0).unsigned_abs();
        let places: Vec<_> = bytes(&datatype).into_iter().map(|offset| origin.wrapping_add_signed(offset)).collect();
        let mut memory: Vec<u8> = (0..places.iter().max().map_or(0, |last| last + 1)).map(|i| (i * 131 + i / 256) as u8).collect();

        let (mut convertor, mut stream) = (SendConvertor::new(datatype.view_at(&memory, origin, 1)?), vec![0; places.len()]);
        stream.chunks_mut(piece).for_each(|piece| assert_eq!(convertor.pack(piece), piece.len()));
        prop_assert!(places.iter().map(|&place| memory[place]).eq(stream.iter().copied()));

        let overlaps = places.iter().collect::<std::collections::HashSet<_>>().len() < places.len();
        prop_assert_eq!(datatype.layout(1)?.overlaps()?, overlaps);
        if !overlaps {
            let mut expected = memory.clone();
            stream.iter_mut().zip(&places).for_each(|(byte, &place)| (*byte, expected[place]) = (!*byte, !*byte));
            let mut convertor = RecvConvertor::new(datatype.view_mut_at(&mut memory, origin, 1)?);
            stream.chunks(piece).for_each(|piece| assert_eq!(convertor.unpack(piece), piece.len()));
            prop_assert_eq!(memory, expected);
        }
    }

    #[test]
    fn parts_that_are_set_again_and_again_are_the_struct_of_their_blocks(
        types in prop::collection::vec(datatypes(), 3),
        seed: u64,
    ) {
        let (mut rng, mut parts, mut held) = (fastrand::Rng::with_seed(seed), zcoll::Parts::default(), None);
        let dense = [1, 2, 3].map(|len| Datatype::of::<f32>().contiguous(len).unwrap());
        for types in [&dense[..], &dense, &types, &types, &dense] {
            let (counts, mut end) = ([(); 3].map(|()| rng.usize(..4)), 0);
            let mut places = [0, 1, 2].map(|i| {
                let span = types[i].layout(counts[i]).unwrap().span();
                let start = end + [0, 0, 8, -4][rng.usize(..4)];
                end = start + span.len() as isize;
                start - span.start
            });
            let whole = Datatype::structure(&counts, &places, types)?;
            places.iter_mut().for_each(|place| *place -= whole.true_lb());
            let whole = Datatype::structure(&counts, &places, types)?.layout(1)?;
            parts.set((0..3).map(|i| (&types[i], counts[i], places[i])))?;

            let mut memory = vec![0u8; whole.span().len()];
            let runs = |parts: &zcoll::Parts| parts.layout().cursor().collect::<Vec<_>>();
            prop_assert_eq!(runs(&parts), whole.cursor().collect::<Vec<_>>());
            prop_assert_eq!((parts.layout().span(), parts.layout().runs()), (whole.span(), whole.runs()));
            prop_assert_eq!(parts.view_mut(&mut memory).is_err(), whole.overlaps()?);
            prop_assert_eq!(memory.pop().is_some(), parts.view(&memory).is_err());
            // A clone does not change with its original.
            prop_assert!(held.is_none_or(|(clone, before)| runs(&clone) == before));
            held = rng.bool().then(|| (parts.clone(), runs(&parts)));
        }
        prop_assert!(parts.set([(&dense[0], 1, 0), (&dense[0], 2, isize::MAX - 4)]).is_err() && parts.is_empty());
    }

    #[test]
    fn a_type_is_rebuilt_from_its_text_and_from_its_contents(datatype in datatypes()) {
        prop_assert_eq!(&datatype.to_string().parse::<Datatype>()?, &datatype);
        prop_assert_eq!(Datatype::new(datatype.contents().clone())?, datatype);
    }

    #[test]
    fn a_type_is_decoded_from_its_bytes_and_damaged_bytes_never_panic(datatype in datatypes(), at in any::<prop::sample::Index>(), byte: u8) {
        let mut bytes = datatype.encode()?;
        let (decoded, used) = Datatype::decode(&[&bytes[..], &[byte]].concat())?;
        let facts = |of: &Datatype| (of.lb(), of.extent(), of.signature());
        prop_assert_eq!((&decoded, facts(&decoded), used), (&datatype, facts(&datatype), bytes.len()));
        prop_assert!(Datatype::decode(&bytes[..at.index(used)]).is_err());
        bytes[at.index(used)] = byte;
        if let Ok((other, _)) = Datatype::decode(&bytes) {
            prop_assert_eq!(other.layout(1)?.size(), other.size());
        }
    }

    #[test]
    fn a_stream_cut_anywhere_reduces_as_a_typed_buffer_does(datatype in datatypes(), piece in 1..50usize) {
        let Some((Primitive::I16, count)) = datatype.uniform().filter(|_| datatype.layout(1).unwrap().overlaps() == Ok(false)) else { return Ok(()) };
        let (origin, backwards) = (datatype.true_lb().min(0).unsigned_abs(), Datatype::of::<i16>().vector(count, 1, -2)?);
        let memory: Vec<u8> = (0..origin as isize + datatype.true_lb() + datatype.true_extent()).map(|i| (i * 37) as u8).collect();
        let source: Vec<i16> = (0..2 * count).map(|i| (i * 1001) as i16).collect();
        let from = backwards.view_at(&source, 4 * (count - 1), 1)?;
        let (stream, mut expected) = (SendConvertor::new(&from).stage()?, memory.clone());
        for (i, (_, offset)) in listed(&datatype).into_iter().enumerate() {
            let place = expected[origin.wrapping_add_signed(offset)..].first_chunk_mut().unwrap();
            *place = i16::from_ne_bytes(*place).wrapping_add(source[2 * (count - 1 - i)]).to_ne_bytes();
        }
        let (mut streamed, mut typed) = (memory.clone(), memory);
        let mut convertor = ReduceConvertor::new(datatype.view_mut_at(&mut streamed, origin, 1)?, Op::Sum)?;
        stream.chunks(piece).for_each(|piece| assert_eq!(convertor.reduce(piece), Ok(piece.len())));
        zcoll::reduce(&from, datatype.view_mut_at(&mut typed, origin, 1)?, Op::Sum)?;
        prop_assert!(streamed == expected && typed == expected);
        zcoll::copy(&from, datatype.view_mut_at(&mut typed, origin, 1)?)?;
        prop_assert_eq!(SendConvertor::new(datatype.view_at(&typed, origin, 1)?).stage()?, stream);
    }

    #[test]
    fn signatures_are_equal_exactly_when_the_sequences_are(datatype in datatypes()) {
        let flat = |types: &[Datatype]| Datatype::structure(&vec![1; types.len()], &vec![0; types.len()], types).unwrap().signature();
        let mut sequence: Vec<_> = listed(&datatype).into_iter().map(|entry| Datatype::from(entry.0)).collect();
        prop_assert_eq!(flat(&sequence), datatype.signature());
        let original = sequence.clone();
        sequence.rotate_left(original.len().min(1));
        prop_assert_eq!(flat(&sequence) == datatype.signature(), sequence == original);
    }

    #[test]
    fn extreme_numbers_never_panic(datatype in datatypes(), choices in prop::collection::vec(0..40usize, 1..9)) {
        let extremes = ["4611686018427387904", "9223372036854775807", "-9223372036854775808", "18446744073709551615", "4294967296", "0"];
        let mut choices = choices.into_iter().cycle();
        let mut swap = |word: &str| word.parse::<i64>().ok().and_then(|_| extremes.get(choices.next()?)).map_or(word.to_owned(), |it| it.to_string());
        let text: Vec<_> = datatype.to_string().replace('(', "( ").replace('[', "[ ").replace(',', " , ").replace(']', " ]").split(' ').map(&mut swap).collect();
        if let Ok(layout) = text.concat().parse::<Datatype>().and_then(|extreme| extreme.layout(2)) {
            let mut cursor = layout.cursor();
            cursor.seek(layout.size() / 2);
            prop_assert!(cursor.take(3).all(|run| layout.span().contains(&run.offset)));
            prop_assert!(layout.overlaps() != Ok(false) || layout.size() <= layout.span().len());
        }
    }
}
