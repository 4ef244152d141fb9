//! Settings given in code. Each value becomes its variable's text, so that one table checks both.

use std::fmt::{Debug, Display};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use super::Settings;
use crate::error::Result;

/// How ranks reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory within a host. Between hosts, verbs where they work and otherwise TCP.
    Auto,
    /// Shared memory alone, for a job on one host.
    Shm,
    /// RDMA, with each rank treated as a node.
    Verbs,
    /// TCP, with each rank treated as a node.
    Tcp,
}

/// Which offload provider is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Offloading {
    /// UCC, if its in-network layer starts.
    Auto,
    /// None.
    Off,
    /// UCC, with whichever layers start.
    Ucc,
    /// Multicast on verbs or UDP, for bcast.
    Multicast,
}

/// A family of algorithms between nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// Whichever suits the size of the call.
    Auto,
    /// Those with the fewest steps.
    Latency,
    /// Those that send the fewest bytes in few steps.
    Bandwidth,
    /// Rings and chains, in which a node talks to two others only.
    Ring,
}

fn plain(value: impl Display) -> String {
    value.to_string()
}

fn variant(value: impl Debug) -> String {
    format!("{value:?}").to_lowercase()
}

fn time(limit: Option<Duration>) -> String {
    // A variable of 0 means no limit.
    limit.map_or("off".into(), |time| plain(humantime::format_duration(time.max(Duration::from_nanos(1)))))
}

fn list(items: impl IntoIterator<Item: Display>) -> String {
    items.into_iter().map(plain).collect::<Vec<_>>().join(",")
}

macro_rules! setters {
    ($($method:ident($value:ident: $type:ty) $name:literal = $text:expr;)*) => {
        /// Each of these takes the place of a variable, and refuses what that would refuse. Sizes are in bytes.
        impl Settings {$(
            #[doc = concat!("Sets `", $name, "`.")]
            pub fn $method(self, $value: $type) -> Result<Self> {
                self.with($name, $text)
            }
        )*}

        #[cfg(test)]
        const NAMES: &[&str] = &[$($name),*];
    };
}

setters! {
    with_transport(transport: Transport) "ZCOLL_TRANSPORT" = variant(transport);
    with_ranks_per_node(ranks: usize) "ZCOLL_RANKS_PER_NODE" = plain(ranks);
    with_ranks_per_domain(cache_and_domain: [usize; 2]) "ZCOLL_RANKS_PER_DOMAIN" = list(cache_and_domain);
    with_devices(names: &[&str]) "ZCOLL_DEVICE" = list(names);
    with_port(port: u8) "ZCOLL_PORT" = plain(port);
    with_gid_index(index: u8) "ZCOLL_GID_INDEX" = plain(index);
    with_pkey(key: u16) "ZCOLL_PKEY" = plain(key);
    with_service_level(level: u8) "ZCOLL_SERVICE_LEVEL" = plain(level);
    with_traffic_class(class: u8) "ZCOLL_TRAFFIC_CLASS" = plain(class);
    with_qp_timeout(power: u8) "ZCOLL_QP_TIMEOUT" = plain(power);
    with_qp_retries(retries: u8) "ZCOLL_QP_RETRIES" = plain(retries);
    with_receive_queue(packets: usize) "ZCOLL_RECEIVE_QUEUE" = plain(packets);
    with_tcp_interface(name: &str) "ZCOLL_TCP_INTERFACE" = plain(name);
    with_tcp_ports(ports: RangeInclusive<u16>) "ZCOLL_TCP_PORTS" = format!("{}-{}", ports.start(), ports.end());
    with_job_key(secret: &str) "ZCOLL_JOB_KEY" = plain(secret);
    with_startup_timeout(limit: Duration) "ZCOLL_STARTUP_TIMEOUT" = time(Some(limit));
    with_warn_after(wait: Option<Duration>) "ZCOLL_WARN_AFTER" = time(wait);
    with_trace(folder: &Path) "ZCOLL_TRACE" = plain(folder.display());
    with_timeout(limit: Option<Duration>) "ZCOLL_TIMEOUT" = time(limit);
    with_progress(is_on: bool) "ZCOLL_PROGRESS" = plain(is_on);
    with_progress_cpus(cpus: &[usize]) "ZCOLL_PROGRESS_CPUS" = list(cpus);
    with_eager_limit(bytes: usize) "ZCOLL_EAGER_LIMIT" = plain(bytes);
    with_local_run(bytes: usize) "ZCOLL_LOCAL_RUN" = plain(bytes);
    with_remote_run(bytes: usize) "ZCOLL_REMOTE_RUN" = plain(bytes);
    with_register_min(bytes: usize) "ZCOLL_REGISTER_MIN" = plain(bytes);
    with_register_cache(bytes: usize) "ZCOLL_REGISTER_CACHE" = plain(bytes);
    with_algorithm(family: Family) "ZCOLL_ALGORITHM" = variant(family);
    with_segment(bytes: usize) "ZCOLL_SEGMENT" = plain(bytes);
    with_node_segment(bytes: usize) "ZCOLL_NODE_SEGMENT" = plain(bytes);
    with_reproducible(is_on: bool) "ZCOLL_REPRODUCIBLE" = plain(is_on);
    with_offload(provider: Offloading) "ZCOLL_OFFLOAD" = variant(provider);
    with_ucc_library(library: &Path) "ZCOLL_UCC_LIBRARY" = plain(library.display());
}

impl Settings {
    /// Sets `ZCOLL_TUNING`. What has been set in any other way keeps its value.
    pub fn with_tuning(mut self, file: &Path) -> Result<Self> {
        let file = plain(file.display());
        self.sources.given.insert("ZCOLL_TUNING", file.clone());
        self.sources.read_tuning()?;
        self.with("ZCOLL_TUNING", file)
    }

    fn with(mut self, name: &'static str, text: String) -> Result<Self> {
        self.sources.given.insert(name, text);
        Ok(Self { stall: self.stall, forbids_tcp: self.forbids_tcp, ..Self::parse(self.sources)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_typed_value_is_checked_as_its_variable_is() -> Result<()> {
        assert!(NAMES.iter().all(|name| super::super::TABLE.iter().any(|row| row.0 == *name)));
        let limit = Duration::new(4000, 5);
        let set = Settings::from_vars([("ZCOLL_TRANSPORT", "verbs"), ("ZCOLL_STARTUP_TIMEOUT", "5m")])?.without_tcp();
        let set = set.with_transport(Transport::Tcp)?.with_timeout(Some(limit))?.with_progress_cpus(&[1, 3])?;
        assert_eq!((set.transport, set.timeout, set.startup_timeout.as_secs()), (Transport::Tcp, Some(limit), 300));
        assert!(set.forbids_tcp && set.progress_cpus == Some(vec![1, 3]));
        assert!(set.clone().with_timeout(Some(Duration::MAX))?.timeout > Some(limit));
        assert!(set.with_segment(0).unwrap_err().to_string().starts_with("ZCOLL_SEGMENT is `0`, but must be a size"));
        Ok(())
    }
}
