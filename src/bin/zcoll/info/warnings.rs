//! What on this host will hurt a job.

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit};

/// Under this, queues are narrower and long messages may be staged.
const AMPLE_LOCKED: u64 = 256 << 20;
/// A rank of a small job stays under this many descriptors, and this much shared memory in one file.
const AMPLE_DESCRIPTORS: u64 = 1024;
const AMPLE_FILE: u64 = 1 << 30;

pub fn all(kernel: &str, devices: &[zcoll::Device]) -> Result<Vec<String>> {
    let locked = getrlimit(Resource::RLIMIT_MEMLOCK)?.0;
    // zcoll raises the soft limit on descriptors by itself.
    let (descriptors, file) = (getrlimit(Resource::RLIMIT_NOFILE)?.1, getrlimit(Resource::RLIMIT_FSIZE)?.0);
    let version: Vec<u32> = kernel.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    let of_host = [
        (locked < AMPLE_LOCKED).then(|| {
            format!("locked memory is limited to {} KiB, which is low for RDMA: long messages will be copied; raise `ulimit -l`", locked >> 10)
        }),
        (descriptors < AMPLE_DESCRIPTORS)
            .then(|| format!("open files are limited to {descriptors}, and each peer takes up to two; raise `ulimit -n`")),
        (file < AMPLE_FILE)
            .then(|| format!("files are limited to {} KiB, and so is shared memory; raise `ulimit -f`", file >> 10)),
        (version < vec![5, 12]).then(|| {
            format!("the kernel, {kernel}, is older than 5.12: a forked child cannot use memory that is registered")
        }),
        (version < vec![5, 18])
            .then(|| format!("the kernel, {kernel}, is older than 5.18: buffers are registered anew for each call")),
    ];
    Ok(of_host.into_iter().flatten().chain(devices.iter().flat_map(zcoll::Device::warnings)).collect())
}
