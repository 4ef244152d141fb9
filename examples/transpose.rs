//! The transpose of a distributed FFT: `zcoll run -n 3 -- target/release/examples/transpose`.
//!
//! Each rank holds some rows of a matrix, and ends up with some rows of its transpose. The
//! receiving layouts walk down columns, so one call does it with no copy by the program.

use zcoll::{Comm, Complex, Datatype, Order, Parts};

const ROWS: usize = 300;
const COLUMNS: usize = 200;

fn main() -> zcoll::Result<()> {
    let mut world = Comm::world()?;
    let (rank, size) = (world.rank(), world.size());
    let share = |len: usize, rank: usize| rank * len / size..(rank + 1) * len / size;
    let (rows, columns) = (share(ROWS, rank), share(COLUMNS, rank));

    let point = Datatype::of::<Complex<f64>>();
    let column = point.vector(columns.len(), 1, ROWS as isize)?.resized(0, point.extent())?;
    let (mut sent, mut received) = (Vec::new(), Vec::new());
    for peer in 0..size {
        let (its_rows, its_columns) = (share(ROWS, peer), share(COLUMNS, peer));
        sent.push(point.subarray(
            &[rows.len(), COLUMNS],
            &[rows.len(), its_columns.len()],
            &[0, its_columns.start],
            Order::C,
        )?);
        received.push(column.indexed_block(its_rows.len(), &[its_rows.start as isize])?);
    }

    let entry = |row: usize, column: usize| Complex::new(row as f64, column as f64);
    let matrix: Vec<_> = rows.flat_map(|row| (0..COLUMNS).map(move |column| entry(row, column))).collect();
    let mut transposed = vec![Complex::<f64>::default(); columns.len() * ROWS];
    world.alltoallw(Parts::of_types(&sent)?.view(&matrix)?, Parts::of_types(&received)?.view_mut(&mut transposed)?)?;

    assert!(columns.flat_map(|column| (0..ROWS).map(move |row| entry(row, column))).eq(transposed));
    if rank == 0 {
        println!("transpose: {size} ranks match the serial transpose");
    }
    Ok(())
}
