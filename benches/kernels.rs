//! Packing and unpacking for each kind of kernel, each beside a `memcpy` of as many bytes.

#![allow(missing_docs)]

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use zcoll::{Datatype, Flattener, RecvConvertor, SendConvertor};

fn scattered(points: usize) -> Vec<isize> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..).filter(|_| rng.u8(..8) == 0).take(points).collect()
}

fn convertors(criterion: &mut Criterion) {
    let written = [
        ("long rows", "vector(32,4096,8192,f64)"),
        ("short rows", "vector(4096,5,80,f64)"),
        ("every other f32", "vector(65536,1,2,f32)"),
        ("one byte in three", "vector(262144,1,3,u8)"),
        ("records", "contiguous(16384,struct([1,1,1],[0,8,16],[i32,f64,u8]))"),
        ("transpose", "contiguous(256,resized(0,8,vector(256,1,256,f64)))"),
    ];
    let listed = ("index list", Datatype::of::<f32>().indexed_block(1, &scattered(8192)).unwrap());
    for (name, datatype) in written.map(|(name, text)| (name, text.parse().unwrap())).into_iter().chain([listed]) {
        let mut typed = vec![1u8; (datatype.true_lb() + datatype.true_extent()) as usize];
        let mut packed = vec![0; datatype.size()];
        let mut group = criterion.benchmark_group(name);
        group.throughput(Throughput::Bytes(packed.len() as u64));
        group.bench_function("memcpy", |timer| {
            timer.iter(|| black_box(&mut packed).copy_from_slice(&typed[..datatype.size()]))
        });
        group.bench_function("pack", |timer| {
            timer.iter(|| SendConvertor::new(datatype.view(&typed).unwrap()).pack(&mut packed))
        });
        group.bench_function("unpack", |timer| {
            timer.iter(|| RecvConvertor::new(datatype.view_mut(&mut typed).unwrap()).unpack(&packed))
        });
    }
}

/// What zero-copy costs the CPU, beside the copy that it saves.
fn flattening(criterion: &mut Criterion) {
    let rows = Datatype::of::<f64>().vector(1024, 256, 512).unwrap();
    let (typed, mut packed) = (vec![1u8; rows.true_extent() as usize], vec![0; rows.size()]);
    let mut group = criterion.benchmark_group("runs of 2 KiB");
    group.throughput(Throughput::Bytes(packed.len() as u64));
    group
        .bench_function("memcpy", |timer| timer.iter(|| black_box(&mut packed).copy_from_slice(&typed[..rows.size()])));
    group.bench_function("flatten", |timer| {
        timer.iter(|| {
            let mut flattener = Flattener::new(rows.view(&typed).unwrap(), 1, 30, 1 << 30).unwrap();
            while black_box(flattener.next_list()).is_some() {}
        });
    });
}

/// Building and compiling, beside a copy of the list.
fn compiling(criterion: &mut Criterion) {
    let places = scattered(1_000_000);
    let mut group = criterion.benchmark_group("a million indices");
    group.bench_function("memcpy", |timer| timer.iter(|| black_box(&places).clone()));
    group.bench_function("compile", |timer| timer.iter(|| Datatype::of::<f64>().indexed_block(1, &places)?.layout(1)));
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = convertors, flattening, compiling
}
criterion_main!(benches);
