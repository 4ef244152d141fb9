//! A stand-in for libucc with a SHARP layer, for tests to name in `ZCOLL_UCC_LIBRARY`.
//!
//! It follows the source of UCC 1.8 in the service team, the scores, the least team size, the refusals
//! and the meaning of each count. A thread stands for the switches. The host layer only forms teams.
//! Misuse aborts the process, and so does a collective that would have run on the host layer.
//!
//! Besides `UCC_TL_UCP_TUNE` and `UCC_TL_SHARP_{TUNE,DEVICES,MIN_TEAM_SIZE}`, it reads `SHARP_STAND_IN`.
//! With `old` there, it has no 8-bit types. With `uneven`, only a team's last rank refuses a long bcast.
//! `SHARP_STAND_IN_MODEL` gives the switches [a delay and the links a rate](model).

mod collective;
mod exports;
mod scores;
mod switch;
#[allow(warnings, clippy::all, clippy::restriction)]
#[path = "../../src/offload/ucc/sys.rs"]
mod sys;

/// A longer bcast is refused when it is posted. The real limit lies in NVIDIA's library and in the switches.
pub const LONGEST_BCAST: usize = 128 << 10;

/// The shared library, which Cargo builds beside the test program that depends on this crate.
pub fn path() -> String {
    let deps = std::env::current_exe().expect("a test knows its program");
    deps.with_file_name("libsharp_stand_in.so").display().to_string()
}

/// The time through the switches, and the bytes a second that each rank of a team can send. The variable has
/// microseconds and Mb/s, such as `5000,50`.
pub fn model() -> Option<(std::time::Duration, f64)> {
    let text = std::env::var("SHARP_STAND_IN_MODEL").ok()?;
    let (delay, rate) = text.split_once(',').expect("a delay and a rate");
    let [delay, rate] = [delay, rate].map(|number| number.parse::<f64>().expect("a number"));
    Some((std::time::Duration::from_secs_f64(delay / 1e6), rate * 1e6 / 8.0))
}

fn variant_is(name: &str) -> bool {
    std::env::var("SHARP_STAND_IN").is_ok_and(|value| value == name)
}
