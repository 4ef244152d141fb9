//! The two times in use: the host's monotonic clock, and a counter that is cheap enough to read in every call.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

pub(crate) use crate::isa::ticks;

/// Nanoseconds of the monotonic clock.
#[inline]
pub fn now() -> u64 {
    nanoseconds(clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has this clock").into())
}

pub const fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos() as u64
}

/// The latest stamp, or 0 if the process takes no rough ones.
static LATEST: AtomicU64 = AtomicU64::new(0);

/// The ticks, as the start of a call.
#[inline]
pub(crate) fn stamp() -> u64 {
    let now = ticks();
    if LATEST.load(Relaxed) != 0 {
        LATEST.store(now, Relaxed);
    }
    now
}

/// The start of a message. Reading the counter would take a sixth of a short one, so in a process that keeps the rough
/// stamps up to date, the stamp only follows the latest.
#[inline]
pub(crate) fn rough_stamp() -> u64 {
    let next = match LATEST.load(Relaxed) {
        0 => return ticks(),
        latest => latest + 1,
    };
    LATEST.store(next, Relaxed);
    next
}

/// Brings the rough stamps up to date.
pub(crate) fn catch_up() {
    LATEST.store(ticks(), Relaxed);
}

/// One moment on two clocks.
#[derive(Clone, Copy)]
pub struct Reading(pub u64, pub u64);

/// The ticks and the time before any call.
pub(crate) static FIRST: LazyLock<Reading> = LazyLock::new(Reading::now);

impl Reading {
    /// The best of a few tries, since the thread may lose its core between the two.
    pub(crate) fn now() -> Self {
        let tries = [(); 3].map(|()| (ticks(), now(), ticks()));
        let (before, time, after) = tries.into_iter().min_by_key(|it| it.2.wrapping_sub(it.0)).unwrap_or_default();
        Self(before.midpoint(after), time)
    }

    /// What the second clock shows when the first shows `value`, by the line through the readings on either side.
    /// They are in order. With only one, the two clocks keep the same pace.
    pub fn convert(readings: &[Self], value: u64) -> u64 {
        let next = readings.partition_point(|it| it.0 <= value).min(readings.len().saturating_sub(1)).max(1);
        let Some(&Self(from, to)) = readings.get(next - 1) else { return value };
        let between = |a: u64, b: u64| a.wrapping_sub(b) as i64 as f64;
        let later = readings.get(next).filter(|later| later.0 != from);
        let pace = later.map_or(1.0, |later| between(later.1, to) / between(later.0, from));
        to.saturating_add_signed((between(value, from) * pace) as i64)
    }
}
