//! Which build this is.

/// The version with the commit that it was built from, such as `0.2.0 (1a2b3c4)`. All ranks of a job need the same.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (", env!("BUILT_COMMIT"), ")");
