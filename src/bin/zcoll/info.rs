//! `zcoll info`.

use std::io::Write;

use anyhow::Result;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

pub fn main() -> Result<()> {
    let (settings, mut out) = (zcoll::Settings::from_env()?, std::io::stdout().lock());
    writeln!(out, "zcoll {}", env!("CARGO_PKG_VERSION"))?;
    let cpus = std::thread::available_parallelism()?;
    writeln!(
        out,
        "cpu: {}, {cpus} allowed, features [{}], {} kernels",
        std::env::consts::ARCH,
        features().join(" "),
        zcoll::kernels()
    )?;
    match getrlimit(Resource::RLIMIT_MEMLOCK)?.0 {
        RLIM_INFINITY => writeln!(out, "locked memory: unlimited")?,
        limit => writeln!(out, "locked memory: {} KiB", limit >> 10)?,
    }

    let devices = zcoll::devices();
    if let Err(why) = &devices {
        writeln!(out, "devices: none: {why}")?;
    }
    for device in devices.iter().flatten() {
        let zcoll::Device { name, max_sge, max_sge_rd, max_reads, max_qp_wr, .. } = device;
        let numa = device.numa_node.map_or(String::new(), |node| format!(", NUMA node {node}"));
        writeln!(
            out,
            "device {name}: max_sge {max_sge}, max_sge_rd {max_sge_rd}, {max_reads} reads in flight, max_qp_wr {max_qp_wr}{numa}"
        )?;
        for port @ zcoll::Port { number, rate, mtu, max_message, .. } in &device.ports {
            let state = if port.active { "active" } else { "down" };
            let layer = if port.ethernet { "RoCE".into() } else { format!("InfiniBand, LID {}", port.lid) };
            let gid =
                port.gid.map_or("no GID".into(), |gid| format!("GID {} ({})", gid.index, gid.address.to_canonical()));
            writeln!(
                out,
                "  port {number}: {state}, {layer}, {rate} Gb/s, MTU {mtu}, messages up to {max_message} B, {gid}"
            )?;
        }
    }

    for zcoll::ProviderInfo { name, usable, why, .. } in zcoll::providers(&settings) {
        writeln!(out, "offload {name}: {}: {why}", if usable { "usable" } else { "not usable" })?;
    }

    writeln!(out, "settings (* differs from the default):")?;
    for setting in settings.list() {
        let mark = if setting.value == setting.default { ' ' } else { '*' };
        writeln!(
            out,
            " {mark}{:<30} {}",
            format!("{}={}", setting.name, setting.value),
            setting.help.replace('`', "")
        )?;
    }
    Ok(())
}

/// The CPU's features that matter to the kernels.
fn features() -> Vec<&'static str> {
    #[cfg(target_arch = "x86_64")]
    let all = [("avx2", is_x86_feature_detected!("avx2")), ("f16c", is_x86_feature_detected!("f16c"))];
    #[cfg(target_arch = "aarch64")]
    let all = [("neon", true), ("fp16", std::arch::is_aarch64_feature_detected!("fp16"))];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let all: [(&str, bool); 0] = [];
    all.into_iter().filter(|feature| feature.1).map(|feature| feature.0).collect()
}
