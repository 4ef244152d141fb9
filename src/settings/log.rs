//! The log of a program that cannot install a `tracing` subscriber of its own.

use super::Settings;

/// Logs to standard error at the level of `ZCOLL_LOG`. A bad value is reported where the other settings are read.
pub fn log_to_stderr() {
    let level = Settings::from_env().unwrap_or_default().log_level();
    // It fails only if it has been done before.
    let _ = tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level).try_init();
}
