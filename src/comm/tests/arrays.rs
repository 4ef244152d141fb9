//! Arrays, padded structs, and halos on a grid.

use ndarray::{Array2, Array3, ShapeBuilder, arr1, s};

use super::*;
use crate::{Element, ErrorKind, Grid, Neighbours, Op, Parts};

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
struct Padded {
    x: f64,
    id: u32,
}
crate::element!(Padded { x, id });

#[test]
fn an_array_goes_in_logical_order_and_its_gaps_are_left() {
    for setup in Setup::all() {
        setup.run(3, |mut comm| {
            let number = |(i, j): (usize, usize)| (300 * i + j) as f64;
            let mut u = Array2::from_shape_fn((200, 300).set_f(comm.rank() == 1), number);
            comm.allreduce(u.slice_mut(s![.., 0]), Op::Sum).unwrap();
            comm.allreduce(&mut u, Op::Sum).unwrap();
            assert!(u.indexed_iter().all(|(at, &sum)| sum == number(at) * if at.1 == 0 { 9.0 } else { 3.0 }));

            let mut room = Array2::<f64>::zeros((100, 200));
            let turned = u.slice(s![..;-1, ..;3]).reversed_axes();
            if comm.rank() == 2 { comm.bcast_from(turned) } else { comm.bcast(&mut room, 2) }.unwrap();
            assert!(comm.rank() == 2 || room == turned);

            let (own, mut all) = (arr1(&[[comm.rank(), 7]]), Array2::from_elem((3, 4), [0usize; 2]));
            comm.allgather(own.broadcast(2).unwrap(), all.slice_mut(s![.., ..;2])).unwrap();
            assert_eq!(all.row(2), arr1(&[[2, 7], [0, 0], [2, 7], [0, 0]]));
        });
    }
}

#[test]
fn a_layout_over_padded_structs_is_taken_exactly_when_it_misses_the_padding() {
    let (mut rng, all, mut taken) = (fastrand::Rng::with_seed(3), [Padded { x: 0.0, id: 0 }; 400], 0);
    for _ in 0..5000 {
        let mut datatype = Datatype::of::<u32>();
        for _ in 0..rng.usize(1..4) {
            let mut step = || [16, 16, 16, 8, 4][rng.usize(..5)] * rng.isize(-4..5);
            let places = [step(), step(), step()];
            datatype = match rng.u8(..4) {
                0 => datatype.hvector(rng.usize(..5), 1, places[0]),
                1 => datatype.hindexed_block(1, &places),
                2 => datatype.hindexed(&[1, 2, 1], &places),
                _ => Datatype::structure(&[1, 1], &places[..2], &[datatype, Datatype::of::<f64>()]),
            }
            .unwrap();
        }
        let origin = 3200 + 4 * rng.usize(..3);
        let layout = datatype.layout(1).unwrap();
        let mut bytes = layout.cursor().flat_map(|run| run.offset..run.offset + run.len as isize);
        let is_clear = bytes.all(|byte| (origin as isize + byte) % 16 < 12);
        assert_eq!(datatype.view_elements_at(&all, origin, 1).is_ok(), is_clear, "{datatype} at {origin}");
        taken += usize::from(is_clear);
    }
    assert!((1000..4000).contains(&taken), "{taken}");
}

#[test]
fn padded_structs_go_in_parts_and_halos() {
    Setup::shm().run(3, |mut comm| {
        let (rank, of) = (comm.rank() as u32, Datatype::of::<Padded>());
        let outgoing: Vec<_> = (0..6).map(|id| Padded { x: rank.into(), id }).collect();
        let (parts, mut incoming) = (Parts::packed(&of, &[2; 3]).unwrap(), outgoing.clone());
        comm.alltoallv(parts.view_elements(&outgoing).unwrap(), parts.view_elements_mut(&mut incoming).unwrap())
            .unwrap();
        assert_eq!(incoming[5], Padded { x: 2.0, id: 2 * rank + 1 });

        let pattern: Neighbours = Grid::new(&comm, [0], [true]).unwrap().halo(1).pattern(&of, [6]).unwrap();
        let mut row = outgoing.clone();
        comm.exchange_elements(&pattern, &mut row).unwrap();
        assert_eq!(row[5], Padded { x: ((rank + 1) % 3).into(), id: 1 });
        comm.exchange_elements_into(&pattern, &outgoing, &mut incoming).unwrap();
        assert_eq!(incoming[0], Padded { x: ((rank + 2) % 3).into(), id: 4 });
    });
}

#[test]
fn a_halo_fills_each_ghost_from_its_owner() {
    fn check<T: Element + PartialEq + std::fmt::Debug>(comm: &mut Comm, has_corners: bool, make: fn(isize) -> T) {
        let (shape, widths, periodic) = ([9, 8, 7], [2, 1, 1], [true, false, true]);
        let grid = Grid::new(comm, [0; 3], periodic).unwrap();
        let share = grid.share(shape);
        let lens = [0, 1, 2].map(|axis| share[axis].len() + 2 * widths[axis]);
        let cell = |(i, j, k), is_filled: bool| {
            let at = [0, 1, 2].map(|axis| ([i, j, k][axis] + share[axis].start) as isize - widths[axis] as isize);
            let outside = (0..3).filter(|&axis| !share[axis].contains(&(at[axis] as usize))).count();
            let has_value = outside == 0 || (is_filled && (0..8).contains(&at[1]) && (has_corners || outside == 1));
            make(if has_value { at[0].rem_euclid(9) * 100 + at[1] * 10 + at[2].rem_euclid(7) } else { -1 })
        };
        let mut halo = if has_corners { grid.halo_with(widths) } else { grid.halo_with(widths).faces_only() };
        for is_fortran in [false, true, false] {
            let mut block = Array3::from_elem(lens.set_f(is_fortran), make(0));
            let mut block = block.slice_mut(s![.., ..;if comm.rank() == 1 { -1 } else { 1 }, ..]);
            block.assign(&Array3::from_shape_fn(lens, |at| cell(at, false)));
            match is_fortran {
                true => halo.exchange(comm, &mut block).unwrap(),
                false => halo
                    .exchange_while(comm, &mut block, |own| assert_eq!(own[[0; 3]], cell((2, 1, 1), false)))
                    .unwrap(),
            }
            assert_eq!(block, Array3::from_shape_fn(lens, |at| cell(at, true)));
        }
        let thin = halo.exchange(comm, &mut Array3::from_elem([5, 3, 3], make(0))).unwrap_err();
        assert!(thin.kind() == ErrorKind::Argument && thin.to_string().contains("axis 0"));
    }
    for (setup, size) in Setup::all().into_iter().zip([1, 4, 6, 8]) {
        setup.run(size, |mut comm| {
            check(&mut comm, true, |number| number as f64);
            check(&mut comm, false, |number| Padded { x: 0.5, id: number as u32 });
        });
    }
}
