//! Lines for the user, on standard error.

use std::io::Write;

pub fn say(text: impl std::fmt::Display) {
    // A closed standard error is no reason to fail the job.
    let _ = std::io::stderr().write_all(format!("zcoll: {text}\n").as_bytes());
}
