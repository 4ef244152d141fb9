//! Building and compiling a long index list.

use anyhow::{Result, ensure};
use zcoll::Datatype;

use super::timing::{Bench, Row, pattern};

pub const ENTRIES: [usize; 2] = [1_000_000, 10_000_000];

pub fn measure(bench: &mut Bench, entries: usize) -> Result<Row> {
    let places: Vec<_> = (0..entries).map(|i| (8 * i) as isize + isize::from(pattern(0, i) % 7)).collect();
    let compile = || Datatype::of::<f64>().indexed_block(1, &places)?.layout(1);
    ensure!(compile()?.cursor().map(|run| run.offset).eq(places.iter().map(|place| 8 * place)), "the runs are wrong");
    bench.local(8 * entries, || compile().map(drop))
}
