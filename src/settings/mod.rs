//! The `ZCOLL_*` variables. One table gives each its name, default and help.

mod file;
#[cfg(feature = "log")]
mod log;
mod sources;
mod typed;
mod values;

use std::ops::RangeInclusive;
use std::time::Duration;

#[cfg(feature = "log")]
pub use self::log::log_to_stderr;
use self::sources::Sources;
pub use self::typed::{Family, Offloading, Transport};
pub(crate) use self::values::Named;
use self::values::*;
#[cfg(feature = "cli")]
pub use self::values::{rate, short_time};
use crate::error::{Error, Result};

/// How many settings have to agree between ranks.
pub(crate) const SHARED: usize = 14;

/// One setting and its value, for display.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// The environment variable.
    pub name: &'static str,
    /// The value in force.
    pub value: String,
    /// Where that came from: `the environment`, `the tuning file`, the path of the site's file, or `the default`.
    /// What a `with_` method has set counts as the environment's.
    pub origin: String,
    /// The value when neither a variable nor a file gives one.
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
}

macro_rules! settings {
    ($($field:ident: $type:ty = $name:literal, $default:literal, $parse:expr, $help:literal;)*) => {
        /// The settings of one rank: the site's defaults, the `ZCOLL_*` variables, and what the `with_` methods put in their place.
        #[derive(Clone, Debug)]
        pub struct Settings {
            $(pub(crate) $field: $type,)*
            /// How often a stalled operation looks into the rank that it waits for. Tests shorten it.
            pub(crate) stall: Duration,
            pub(crate) forbids_tcp: bool,
            sources: Sources,
        }

        const TABLE: &[(&str, &str, &str)] = &[$(($name, $default, $help),)*];

        impl Settings {
            fn parse(sources: Sources) -> Result<Self> {
                Ok(Self {
                    $($field: {
                        let text = sources.find($name).unwrap_or($default);
                        $parse(text).map_err(|allowed| {
                            let place = sources.file_of($name).map_or(String::new(), |file| format!(" in {file}"));
                            Error::Setting(format!("{} is `{text}`{place}, but must be {allowed}", $name))
                        })?
                    },)*
                    stall: Duration::from_millis(200),
                    forbids_tcp: false,
                    sources,
                })
            }
        }
    };
}

settings! {
    transport: Transport = "ZCOLL_TRANSPORT", "auto",
        one_of(&[("auto", Transport::Auto), ("shm", Transport::Shm), ("verbs", Transport::Verbs), ("tcp", Transport::Tcp)]),
        "`auto`, `shm`, `verbs` or `tcp`. With `verbs` or `tcp`, each rank counts as a node of its own";
    ranks_per_node: Option<usize> = "ZCOLL_RANKS_PER_NODE", "auto", or_auto(number(1..=1 << 20)),
        "Splits each host into pretend nodes of this many ranks";
    ranks_per_domain: Option<[usize; 2]> = "ZCOLL_RANKS_PER_DOMAIN", "auto", or_auto(two_counts),
        "Splits each node into pretend NUMA domains of this many ranks. `8,32` makes domains of 32, in which 8 share a cache";
    rack: Option<String> = "ZCOLL_RACK", "auto", or_auto(text),
        "The name of this rank's rack: the nodes that share a link to the rest. `auto` takes the lowest switch in `SLURM_TOPOLOGY_ADDR`";
    device: Option<Vec<Named>> = "ZCOLL_DEVICE", "auto", or_auto(devices),
        "The RDMA devices, such as `mlx5_0` or `mlx5_0,mlx5_2:1`. A node uses their best ports that reach the other ranks. `auto` allows every device";
    port: Option<usize> = "ZCOLL_PORT", "auto", or_auto(number(1..=255)),
        "The device's port. `auto` chooses it with the device";
    gid_index: Option<usize> = "ZCOLL_GID_INDEX", "auto", or_auto(number(0..=255)),
        "The entry of the GID table. `auto` prefers a routable RoCE v2 address";
    pkey: Option<usize> = "ZCOLL_PKEY", "auto", or_auto(number(1..=0xffff)),
        "The InfiniBand partition, such as `0x8001`. `auto` takes one that reaches the other ranks";
    service_level: usize = "ZCOLL_SERVICE_LEVEL", "0", number(0..=15), "The service level of queue pairs";
    traffic_class: Option<usize> = "ZCOLL_TRAFFIC_CLASS", "auto", or_auto(number(0..=255)),
        "The traffic class of routed packets. `auto` is the one that the site has set on the port, or else 106 on RoCE v2";
    qp_timeout: usize = "ZCOLL_QP_TIMEOUT", "18", number(1..=31),
        "A queue pair resends after 4.096 µs times 2 to this power";
    qp_retries: usize = "ZCOLL_QP_RETRIES", "6", number(0..=7),
        "Resends before a queue pair gives up. Soft-RoCE takes 7 to mean for ever";
    receive_queue: Option<usize> = "ZCOLL_RECEIVE_QUEUE", "auto", or_auto(number(1..=1 << 16)),
        "Packets in the shared receive queue. `auto` is 32 for each peer, from 128 to 4,095, as far as locked memory allows";
    tcp_interface: Option<Vec<String>> = "ZCOLL_TCP_INTERFACE", "auto", or_auto(names),
        "The network interfaces for TCP, such as `eth0` or `eth0,eth1`. Start-up uses the first. `auto` is all that join the hosts";
    tcp_ports: Option<RangeInclusive<u16>> = "ZCOLL_TCP_PORTS", "auto", or_auto(ports),
        "The ports to listen on, such as `40000-40999`";
    job_key: Option<String> = "ZCOLL_JOB_KEY", "auto", or_auto(text),
        "A secret shared by the ranks, for launchers that cannot pass one. `auto` is the one in `~/.zcoll-job-key`";
    startup_timeout: Duration = "ZCOLL_STARTUP_TIMEOUT", "300", limited_time,
        "How long to wait for the other ranks to connect: `300`, `300s` or `5m`";
    reconnect_timeout: Duration = "ZCOLL_RECONNECT_TIMEOUT", "60s", limited_time,
        "How long a rank may be out of reach, by a path, its host or the whole fabric, before it is given up";
    warn_after: Option<Duration> = "ZCOLL_WARN_AFTER", "60s", time,
        "A wait this long gets one warning for the whole job, which says who holds it up";
    trace: Option<String> = "ZCOLL_TRACE", "off", |given: &str| text(given).map(|folder| (given != "off").then_some(folder)),
        "A folder in which each rank records its calls, for `zcoll trace`";
    timeout: Option<Duration> = "ZCOLL_TIMEOUT", "off", time,
        "A wait this long is an error, which fails the communicator: `30`, `30s`, `5m` or `off`";
    progress: bool = "ZCOLL_PROGRESS", "on", switch,
        "`off` leaves started calls to stand still until their rank waits or tests";
    progress_cpus: Option<Vec<usize>> = "ZCOLL_PROGRESS_CPUS", "auto", or_auto(cpus),
        "The CPUs, such as `62,63` or `60-63`, on which the progress threads of a host run, one rank to each in turn. With `auto` a thread shares the CPUs of its rank";
    eager_limit: usize = "ZCOLL_EAGER_LIMIT", "256KiB", bytes(0..=256 << 10),
        "The longest message sent before its receiver is ready. It is at most 16 KiB in shared memory, or 64 for an MPI program, and 64 on verbs";
    local_run: usize = "ZCOLL_LOCAL_RUN", "2KiB", bytes(1..=1 << 40),
        "If the contiguous runs of a layout are this long on average, the device or the socket reads them where they lie";
    remote_run: usize = "ZCOLL_REMOTE_RUN", "16KiB", bytes(1..=1 << 40),
        "If those runs are this long on average, a peer may also read or write them directly";
    register_min: usize = "ZCOLL_REGISTER_MIN", "64KiB", bytes(0..=1 << 40),
        "The shortest message for which a plain slice is registered";
    register_cache: usize = "ZCOLL_REGISTER_CACHE", "4GiB", bytes(0..=1 << 50),
        "The most bytes of plain slices that stay registered between calls. `0` registers them for each call";
    algorithm: Family = "ZCOLL_ALGORITHM", "auto",
        one_of(&[("auto", Family::Auto), ("latency", Family::Latency), ("bandwidth", Family::Bandwidth), ("ring", Family::Ring)]),
        "`auto`, `latency`, `bandwidth` or `ring`: the algorithms used between nodes";
    delay: Option<Duration> = "ZCOLL_DELAY", "auto", or_auto(short_time),
        "How long a short message takes from node to node, such as `1.3us`, for the choice of algorithms. `auto` is 1.5 µs on verbs and 25 on TCP";
    gap: Option<Duration> = "ZCOLL_GAP", "auto", or_auto(short_time),
        "The least time between two messages of a rank, for the choice of algorithms. `auto` is 250 ns on verbs and 3 µs on TCP";
    rate: Option<f64> = "ZCOLL_RATE", "auto", or_auto(rate),
        "How fast a rank sends over all its rails, such as `200G`, for the choice of algorithms. `auto` goes by the lowest rate that any port claims";
    segment: usize = "ZCOLL_SEGMENT", "1MiB", bytes(1..=1 << 30),
        "The piece in which long messages are pipelined, and the size of an algorithm's temporary";
    node_segment: Option<usize> = "ZCOLL_NODE_SEGMENT", "auto", or_auto(bytes(16 << 10..=64 << 10)),
        "The piece in which long messages go through a node's shared memory. `auto` is an eighth of the level-2 cache";
    switch_nodes: Option<usize> = "ZCOLL_SWITCH_NODES", "auto", or_auto(number(2..=1 << 20)),
        "The node count at which the `*_SWITCHES` were measured. Other counts ignore them. `auto` is any";
    allreduce_switches: Option<[usize; 2]> = "ZCOLL_ALLREDUCE_SWITCHES", "auto", or_auto(two_sizes),
        "The sizes at which allreduce changes to `bandwidth` and to `ring`, such as `64KiB,never`. `auto` goes by a cost model";
    bcast_switches: Option<[usize; 2]> = "ZCOLL_BCAST_SWITCHES", "auto", or_auto(two_sizes),
        "The sizes at which bcast changes algorithm in the same way";
    allgather_switches: Option<[usize; 2]> = "ZCOLL_ALLGATHER_SWITCHES", "auto", or_auto(two_sizes),
        "The sizes of its output at which allgather changes algorithm in the same way";
    _tuning: Option<String> = "ZCOLL_TUNING", "auto", or_auto(text),
        "A file from `zcoll tune`, whose values take the place of the defaults";
    reproducible: bool = "ZCOLL_REPRODUCIBLE", "0", switch,
        "`1` makes floating-point reductions independent of the element count";
    offload: Offloading = "ZCOLL_OFFLOAD", "auto",
        one_of(&[("auto", Offloading::Auto), ("off", Offloading::Off), ("ucc", Offloading::Ucc), ("multicast", Offloading::Multicast)]),
        "`auto`, `off`, `ucc` or `multicast`. `auto` takes UCC if SHARP starts";
    multicast_group: Option<std::net::Ipv4Addr> = "ZCOLL_MULTICAST_GROUP", "auto", or_auto(group),
        "The one IPv4 group that multicast may use. `auto` gives each communicator its own, in `239.192.0.0/14`";
    ucc_library: String = "ZCOLL_UCC_LIBRARY", "libucc.so.1", text, "The name or path of UCC's library";
    mpi: String = "ZCOLL_MPI", "on", text,
        "For the preloaded library: `on`, `off`, `profile` or `verify`, and `collectives` or a list of the only collectives to take, such as `verify,bcast`";
    stats: bool = "ZCOLL_STATS", "0", switch, "For the preloaded library: `1` prints a report of its calls in `MPI_Finalize`";
    log: tracing::Level = "ZCOLL_LOG", "warn",
        |text: &str| text.parse().map_err(|_| "error, warn, info, debug or trace"),
        "How much goes to standard error. A Rust program uses its own `tracing` subscriber";
}

/// The setting whose name is most like this one.
fn nearest(name: &str) -> &'static str {
    let names = || TABLE.iter().map(|row| row.0);
    let most_like = || names().min_by_key(|known| strsim::damerau_levenshtein(known, name));
    names().find(|known| *known == name).or_else(most_like).expect("the table has rows")
}

impl Settings {
    /// The Gb/s that `ZCOLL_RATE` gives each of the rails that a rank uses at once.
    pub(crate) fn port_rate(&self, rails: usize) -> Option<f64> {
        self.rate.map(|rate| rate / rails as f64)
    }

    /// Reads the environment, and the site's defaults if there are any.
    pub fn from_env() -> Result<Self> {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let vars = std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value)));
        Self::parse(Sources::read(vars, sources::site_file())?)
    }

    /// Reads the given variables in place of the environment and the site's defaults.
    ///
    /// ```
    /// assert!(zcoll::Settings::from_vars([("ZCOLL_EAGER_LIMIT", "4k")]).is_ok());
    /// assert!(zcoll::Settings::from_vars([("ZCOLL_TRANSPORT", "pigeon")]).is_err());
    /// ```
    pub fn from_vars(vars: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> Result<Self> {
        Self::parse(Sources::read(vars, None)?)
    }

    /// A sentence on each `ZCOLL_*` variable that is no setting. A job prints them once, as it starts.
    pub fn warnings(&self) -> Vec<String> {
        let warning =
            |name: &String| format!("{name} is not a setting, and is ignored; the nearest is {}", nearest(name));
        self.sources.strays.iter().map(warning).collect()
    }

    /// Every setting with its value. The job's key is hidden.
    pub fn list(&self) -> Vec<Setting> {
        let setting = |&(name, default, help): &(&'static str, &'static str, _)| {
            let found = self.sources.find(name).map(|value| if name == "ZCOLL_JOB_KEY" { "(hidden)" } else { value });
            let origin = if found.is_some() { "the environment" } else { "the default" };
            let origin = self.sources.file_of(name).unwrap_or_else(|| origin.into());
            Setting { name, value: found.unwrap_or(default).to_owned(), origin, default, help }
        };
        TABLE.iter().map(setting).collect()
    }

    /// The level that `ZCOLL_LOG` asks for.
    pub fn log_level(&self) -> tracing::Level {
        self.log
    }

    /// What `ZCOLL_TRANSPORT` asks for.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// The text of `ZCOLL_MPI`.
    pub fn mpi(&self) -> &str {
        &self.mpi
    }

    /// Whether `ZCOLL_STATS` is set.
    pub fn stats(&self) -> bool {
        self.stats
    }

    /// Whether started calls go on while the program computes.
    pub fn progress(&self) -> bool {
        self.progress
    }

    /// `ZCOLL_STARTUP_TIMEOUT`, if it has been set.
    pub fn startup_timeout(&self) -> Option<Duration> {
        self.sources.find("ZCOLL_STARTUP_TIMEOUT").map(|_| self.startup_timeout)
    }

    /// Makes start-up fail on every rank where it would use TCP between nodes. All ranks have to ask for it.
    pub fn without_tcp(self) -> Self {
        Self { forbids_tcp: true, ..self }
    }

    /// The name of a setting that the two were not given alike.
    pub(crate) fn first_difference(&self, other: &Self) -> Option<&'static str> {
        TABLE.iter().map(|row| row.0).find(|name| self.sources.find(name) != other.sources.find(name))
    }

    /// How long start-up waits for another rank.
    pub(crate) fn patience(&self) -> Duration {
        self.startup_timeout.min(self.timeout.unwrap_or(Duration::MAX))
    }

    /// The settings that decide algorithms, which must therefore be the same on every rank.
    pub(crate) fn shared(&self) -> [(&'static str, u64); SHARED] {
        let digest =
            |value: &dyn std::fmt::Debug| siphasher::sip::SipHasher13::new().hash(format!("{value:?}").as_bytes());
        [
            ("the file in ZCOLL_TUNING", digest(&self.sources.tuned)),
            ("ZCOLL_NODE_SEGMENT", digest(&self.node_segment)),
            ("ZCOLL_SWITCH_NODES", digest(&self.switch_nodes)),
            ("ZCOLL_ALLREDUCE_SWITCHES", digest(&self.allreduce_switches)),
            ("ZCOLL_BCAST_SWITCHES", digest(&self.bcast_switches)),
            ("ZCOLL_ALLGATHER_SWITCHES", digest(&self.allgather_switches)),
            ("ZCOLL_DELAY, ZCOLL_GAP or ZCOLL_RATE", digest(&(self.delay, self.gap, self.rate))),
            ("ZCOLL_TRANSPORT", self.transport as u64),
            ("ZCOLL_RANKS_PER_NODE", self.ranks_per_node.unwrap_or(0) as u64),
            ("ZCOLL_RANKS_PER_DOMAIN", digest(&self.ranks_per_domain)),
            ("ZCOLL_ALGORITHM", self.algorithm as u64),
            ("ZCOLL_SEGMENT", self.segment as u64),
            ("ZCOLL_REPRODUCIBLE", self.reproducible as u64),
            ("ZCOLL_OFFLOAD", self.offload as u64),
        ]
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::parse(Sources::default()).expect("the defaults parse")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_units_do_not_matter() {
        for size in ["64k", "64KiB", "64 KB", "65536", " 65_536 "] {
            let settings = Settings::from_vars([("ZCOLL_SEGMENT", size), ("ZCOLL_TRANSPORT", "Verbs")]).unwrap();
            assert_eq!((settings.segment, settings.transport), (65536, Transport::Verbs));
        }
    }

    #[test]
    fn a_time_is_seconds_or_has_a_unit() {
        let timeout =
            |text| Settings::from_vars([("ZCOLL_TIMEOUT", text)]).map(|all| all.timeout.map(|time| time.as_millis()));
        let times =
            ["30", "30S", "30 s", "0.5", "5M", "1h30m", "0", "Off"].map(|text| timeout(text).unwrap().unwrap_or(0));
        assert_eq!(times, [30_000, 30_000, 30_000, 500, 300_000, 5_400_000, 0, 0]);
        assert!(["-1", "nan", "soon", "5 km"].into_iter().all(|text| timeout(text).is_err()));
    }

    #[test]
    fn a_bad_value_gets_the_values_allowed() {
        let error = Settings::from_vars([("ZCOLL_TRANSPORT", "ib")]).unwrap_err().to_string();
        assert_eq!(error, "ZCOLL_TRANSPORT is `ib`, but must be one of auto, shm, verbs, tcp");
    }

    #[test]
    fn the_key_is_never_shown() {
        let list = Settings::from_vars([("ZCOLL_JOB_KEY", "sesame")]).unwrap().list();
        assert!(list.iter().all(|setting| setting.value != "sesame"));
    }

    #[test]
    fn the_manual_has_every_row() {
        for (name, default, help) in TABLE {
            let row = format!("| `{name}` | `{default}` | {help} |");
            assert!(include_str!("../../docs/settings.md").contains(&row), "docs/settings.md lacks\n{row}");
        }
    }
}
