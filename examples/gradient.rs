//! Data-parallel training: `zcoll run -n 4 -- target/release/examples/gradient`.
//!
//! Each rank has some of the samples of a linear model. A persistent request sums the gradient,
//! and the loss is worked out while it is under way.

use zcoll::{Buffer, Call, Comm, Op};

const FEATURES: usize = 4096;
const SAMPLES: usize = 48;
const RATE: f32 = 1e-3;

fn feature(sample: usize, index: usize) -> f32 {
    ((sample * index * index + index) % 97) as f32 / 48.0 - 1.0
}

fn error(weights: &[f32], sample: usize) -> f32 {
    weights.iter().enumerate().map(|(index, weight)| weight * feature(sample, index)).sum::<f32>() - (sample % 5) as f32
}

fn gradient(weights: &[f32], samples: impl Iterator<Item = usize>, sum: &mut [f32]) {
    sum.fill(0.0);
    for sample in samples {
        let error = error(weights, sample);
        sum.iter_mut().enumerate().for_each(|(index, slope)| *slope += error * feature(sample, index));
    }
}

fn descend(weights: &mut [f32], sum: &[f32]) {
    weights.iter_mut().zip(sum).for_each(|(weight, slope)| *weight -= RATE * slope / SAMPLES as f32);
}

fn main() -> zcoll::Result<()> {
    let mut world = Comm::world()?;
    let own = (world.rank()..SAMPLES).step_by(world.size());
    let mut sum = world.prepare([Buffer::<f32>::zeroed(FEATURES)?], |[slopes]| Ok(Call::allreduce(slopes, Op::Sum)));

    let (mut weights, mut serial, mut slopes, mut loss) =
        (vec![0.0; FEATURES], vec![0.0; FEATURES], vec![0.0; FEATURES], 0.0f32);
    for _ in 0..20 {
        gradient(&weights, own.clone(), sum.buffers()?[0]);
        sum.start(&mut world)?;
        loss = own.clone().map(|sample| error(&weights, sample).powi(2)).sum();
        sum.wait()?;
        descend(&mut weights, sum.buffers()?[0]);

        gradient(&serial, 0..SAMPLES, &mut slopes);
        descend(&mut serial, &slopes);
    }

    let largest = serial.iter().fold(0f32, |largest, weight| largest.max(weight.abs()));
    assert!(largest > 0.0 && weights.iter().zip(&serial).all(|(ours, serial)| (ours - serial).abs() < 1e-4 * largest));
    world.reduce(&mut loss, Op::Sum, 0)?;
    if world.rank() == 0 {
        println!("gradient: {} ranks match serial training; the loss is {:.3}", world.size(), loss / SAMPLES as f32);
    }
    Ok(())
}
