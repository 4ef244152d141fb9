//! `zcoll info`.

mod warnings;

use std::io::Write;

use anyhow::Result;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object, on one line
    #[arg(long)]
    json: bool,
}

struct Facts {
    host: String,
    kernel: String,
    cpus: usize,
    /// In bytes, if there is a limit.
    locked: Option<u64>,
    devices: zcoll::Result<Vec<zcoll::Device>>,
    providers: Vec<zcoll::ProviderInfo>,
    settings: Vec<zcoll::Setting>,
    warnings: Vec<String>,
}

pub fn main(args: &Args) -> Result<()> {
    let (settings, system, devices) = (zcoll::Settings::from_env()?, nix::sys::utsname::uname()?, zcoll::devices());
    let [host, kernel] = [system.nodename(), system.release()].map(|text| text.display().to_string());
    settings.warnings().iter().for_each(|warning| crate::job::say(format_args!("zcoll: {warning}")));
    let facts = Facts {
        cpus: std::thread::available_parallelism()?.get(),
        locked: Some(getrlimit(Resource::RLIMIT_MEMLOCK)?.0).filter(|&limit| limit != RLIM_INFINITY),
        providers: zcoll::providers(&settings),
        settings: settings.list(),
        warnings: warnings::all(&kernel, devices.as_deref().unwrap_or_default())?,
        host,
        kernel,
        devices,
    };
    // One write, so that hosts' reports under a launcher do not run into each other.
    let mut text = Vec::new();
    if args.json {
        writeln!(text, "{}", as_json(&facts))?
    } else {
        print(&facts, &mut text)?
    }
    Ok(std::io::stdout().write_all(&text)?)
}

fn as_json(facts: &Facts) -> Value {
    let port = |port: &zcoll::Port| {
        json!({
            "number": port.number,
            "active": port.active,
            "link": if port.ethernet { "RoCE" } else { "InfiniBand" },
            "lid": port.lid,
            "rate": port.rate,
            "mtu": port.mtu,
            "max_message": port.max_message,
            "gid": port.gid.map(|gid| json!({ "index": gid.index, "address": gid.address.to_canonical().to_string() })),
            "pkeys": port.pkeys.iter().filter(|&&pkey| pkey != 0).map(|pkey| format!("{pkey:#06x}")).collect::<Value>(),
        })
    };
    let device = |device: &zcoll::Device| {
        json!({
            "name": device.name,
            "numa_node": device.numa_node,
            "max_sge": device.max_sge,
            "max_sge_rd": device.max_sge_rd,
            "max_reads": device.max_reads,
            "max_qp_wr": device.max_qp_wr,
            "max_qp": device.max_qp,
            "lacks": device.lacks,
            "ports": device.ports.iter().map(port).collect::<Value>(),
        })
    };
    let provider = |it: &zcoll::ProviderInfo| json!({ "name": it.name, "usable": it.usable, "why": it.why });
    json!({
        "host": facts.host,
        "version": zcoll::VERSION,
        "kernel": facts.kernel,
        "cpu": { "arch": std::env::consts::ARCH, "allowed": facts.cpus, "features": features(), "kernels": zcoll::kernels() },
        "locked_memory": facts.locked,
        "devices": facts.devices.iter().flatten().map(device).collect::<Value>(),
        "devices_error": facts.devices.as_ref().err().map(ToString::to_string),
        "offload": facts.providers.iter().map(provider).collect::<Value>(),
        "settings": facts.settings.iter().map(|setting| (setting.name, setting.value.as_str())).collect::<Value>(),
        "origins": facts.settings.iter().map(|setting| (setting.name, setting.origin.as_str())).collect::<Value>(),
        "warnings": facts.warnings,
    })
}

fn print(facts: &Facts, out: &mut impl Write) -> Result<()> {
    let Facts { host, kernel, cpus, devices, .. } = facts;
    writeln!(out, "zcoll {}\nhost: {host}, Linux {kernel}", zcoll::VERSION)?;
    writeln!(
        out,
        "cpu: {}, {cpus} allowed, features [{}], {} kernels",
        std::env::consts::ARCH,
        features().join(" "),
        zcoll::kernels()
    )?;
    match facts.locked {
        None => writeln!(out, "locked memory: unlimited")?,
        Some(limit) => writeln!(out, "locked memory: {} KiB", limit >> 10)?,
    }

    if let Err(why) = devices {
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

    for zcoll::ProviderInfo { name, usable, why, .. } in &facts.providers {
        writeln!(out, "offload {name}: {}: {why}", if *usable { "usable" } else { "not usable" })?;
    }
    facts.warnings.iter().try_for_each(|warning| writeln!(out, "warning: {warning}"))?;

    writeln!(out, "settings (* differs from the default, and brackets say where a value came from):")?;
    for setting in &facts.settings {
        let mark = if setting.value == setting.default { ' ' } else { '*' };
        let origin = if setting.origin == "the default" { String::new() } else { format!("[{}] ", setting.origin) };
        writeln!(
            out,
            " {mark}{:<30} {origin}{}",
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
