//! The devices, ports, GIDs and partitions that a rank could use, from the best down.
//!
//! A host may have ports for computing, for storage and for management, and nothing but their numbers tells which. So
//! ports that are alike form a **class**, and the class with the most bandwidth is the best.

use std::cmp::Reverse;
use std::sync::Arc;

use super::device::FULL_MEMBER;
use super::sys::IBV_PORT_ACTIVE;
use super::trial::fabric_sizes;
use super::{Gid, Hca, Port};
use crate::error::{Result, refuse};
use crate::settings::{Named, Settings};

/// A port that can be used, and the entries of its tables to use.
#[derive(Clone)]
pub(crate) struct Choice {
    pub hca: Arc<dyn Hca>,
    pub port: Port,
    pub gid: Gid,
    pub pkey_index: u16,
    /// The place of the port's class in the order. Nearness only decides within a class.
    class: usize,
}

fn partition(pkey: u16) -> u16 {
    pkey & !FULL_MEMBER
}

/// What a port says of itself, with the better first: whether it is hampered, whether it is RoCE, and its rate.
fn kind(port: &Port) -> ([bool; 2], bool, Reverse<u64>) {
    let is_unroutable = port.ethernet && port.gid.is_none_or(|gid| gid.is_link_local());
    ([port.is_limited(), is_unroutable], port.ethernet, Reverse(port.rate as u64))
}

/// The place of each port's class. `ports` are sorted by kind. Those of one kind are alike if each reaches as many of the
/// others, so rails that no switch joins still form one class.
fn classes(ports: &[Choice], settings: &Settings) -> Vec<usize> {
    let mut likenesses = Vec::new();
    for same in ports.chunk_by(|a, b| kind(&a.port) == kind(&b.port)) {
        let sizes = (same.len() > 2).then(|| fabric_sizes(same, settings)).flatten().unwrap_or(vec![1; same.len()]);
        likenesses.extend(sizes.into_iter().map(|size| (kind(&same[0].port), Reverse(size))));
    }
    let merit = |&own @ ((hampered, _, Reverse(rate)), _): &_| {
        (hampered, Reverse(rate * likenesses.iter().filter(|&&other| other == own).count() as u64), own)
    };
    likenesses.iter().map(|own| likenesses.iter().filter(|other| merit(other) < merit(own)).count()).collect()
}

/// DSCP 26, open to ECN marks. It is UCX's default, and the class that lossless RoCE fabrics are usually set up for.
const LOSSLESS_CLASS: u8 = 106;

impl Choice {
    /// The traffic class of this port's routed packets.
    pub(super) fn traffic_class(&self, settings: &Settings) -> u8 {
        let usual = if self.port.ethernet && self.gid.roce_v2 { LOSSLESS_CLASS } else { 0 };
        settings.traffic_class.map(|class| class as u8).or(self.port.site_class).unwrap_or(usual)
    }

    /// Looks at the port again, and returns whether it can be used. After a link has flapped, its GID may be at another
    /// index, and its LID may be another.
    pub(super) fn refresh(&mut self) -> bool {
        let Some(state) = self.hca.query(self.port.number).ok().filter(|it| it.state == IBV_PORT_ACTIVE) else {
            return false;
        };
        let is_same = |gid: &Gid| (gid.address, gid.roce_v2) == (self.gid.address, self.gid.roce_v2);
        let Some(gid) = self.hca.gids(self.port.number).into_iter().find(is_same) else { return false };
        (self.gid, self.port.lid) = (gid, state.lid);
        true
    }

    /// The most choices that a rank has.
    pub const MOST: usize = 8;

    /// What the settings allow, in an order that is the same on hosts of one kind. There is at least one.
    pub fn all(devices: &[Arc<dyn Hca>], settings: &Settings) -> Result<Vec<Self>> {
        let ports = || devices.iter().flat_map(|hca| hca.device().ports.iter().map(move |port| (hca, port)));
        let is_allowed = |(hca, port): &(&Arc<dyn Hca>, &Port)| {
            settings
                .device
                .as_ref()
                .is_none_or(|list| list.iter().any(|named| named.is(&hca.device().name, port.number)))
                && settings.port.is_none_or(|number| number == usize::from(port.number))
                && port.active
                && port.gid.is_some()
                && hca.device().lacks.is_none()
        };
        let mut usable: Vec<_> = ports().filter(is_allowed).collect();
        // A longer name comes later, so that mlx5_9 is before mlx5_10.
        usable.sort_by_key(|(hca, port)| (kind(port), hca.device().name.len(), &hca.device().name));
        let found: Vec<_> = usable.into_iter().map(|(hca, port)| Self::on_port(hca, port, settings)).collect();
        let classes = classes(&Vec::from_iter(found.iter().flatten().map(|choices| choices[0].clone())), settings);
        let mut ranked = Vec::from_iter(found.iter().flatten().zip(classes));
        ranked.sort_by_key(|&(_, class)| class);
        // Every port comes before any port's second partition.
        let nth =
            |n| ranked.iter().filter_map(move |&(choices, class)| Some(Self { class, ..Self::clone(choices.get(n)?) }));
        let all: Vec<_> = (0..Self::MOST).flat_map(nth).take(Self::MOST).collect();
        let is_absent = |named: &&Named| !ports().any(|(hca, port)| named.is(&hca.device().name, port.number));
        let absent = settings.device.iter().flatten().find(is_absent);
        if !all.is_empty() && absent.is_none() {
            return Ok(all);
        }
        found.into_iter().try_for_each(|outcome| outcome.map(drop))?;
        let describe = |(hca, port): (&Arc<dyn Hca>, &Port)| {
            let state = match hca.device().lacks {
                Some(what) => format!("lacks {what}"),
                None if !port.active => "down".into(),
                None if port.gid.is_none() => "has no address".into(),
                None => "active".into(),
            };
            format!("{} port {} ({state})", hca.device().name, port.number)
        };
        let asked =
            absent.or(settings.device.iter().flatten().next()).map_or(String::new(), |named| format!(" on {named}"));
        refuse!(
            Device,
            "there is no active RDMA port{asked} that zcoll can use; check the link, or set ZCOLL_DEVICE and ZCOLL_PORT from: {}",
            ports().map(describe).collect::<Vec<_>>().join(", ")
        )
    }

    /// One for each partition to try.
    fn on_port(hca: &Arc<dyn Hca>, port: &Port, settings: &Settings) -> Result<Vec<Self>> {
        let whose = format!("{} port {}", hca.device().name, port.number);
        let gid = match (settings.gid_index, port.gid) {
            (None, Some(best)) => best,
            (wanted, _) => {
                let gids = hca.gids(port.number);
                let have: Vec<_> =
                    gids.iter().map(|gid| format!("{} ({})", gid.index, gid.address.to_canonical())).collect();
                match gids.into_iter().find(|gid| Some(gid.index.into()) == wanted) {
                    Some(gid) => gid,
                    None => refuse!(Setting, "ZCOLL_GID_INDEX names no GID of {whose}, which has {}", have.join(", ")),
                }
            }
        };
        let entries = || port.pkeys.iter().copied().zip(0..).filter(|&(pkey, _)| partition(pkey) != 0);
        let is_wanted = |pkey| settings.pkey.is_none_or(|wanted| partition(wanted as u16) == partition(pkey));
        let mut wanted: Vec<_> = entries().filter(|&(pkey, _)| is_wanted(pkey)).collect();
        wanted.sort_by_key(|&(pkey, _)| pkey < FULL_MEMBER);
        match settings.pkey {
            Some(_) if wanted.is_empty() => {
                let have: Vec<_> = entries().map(|(pkey, _)| format!("{pkey:#06x}")).collect();
                refuse!(Setting, "ZCOLL_PKEY names no partition of {whose}, which is in {}", have.join(", "))
            }
            None if wanted.is_empty() => refuse!(Device, "{whose} is in no partition; check the subnet manager"),
            _ => {}
        }
        let choose = |(_, pkey_index)| Self { hca: hca.clone(), port: port.clone(), gid, pkey_index, class: 0 };
        Ok(wanted.into_iter().map(choose).collect())
    }

    /// The place among `all` of the best one that is nearest to this thread.
    pub fn nearest(all: &[Self]) -> usize {
        Self::nearest_to(crate::os::numa_node(), all)
    }

    pub(super) fn nearest_to(node: Option<usize>, all: &[Self]) -> usize {
        let is_near = |each: &Self| each.class == 0 && each.hca.device().numa_node == node;
        all.iter().position(is_near).unwrap_or(0)
    }

    /// How many of `all` are different ports that are as good as the first, and a bit for each that is near this thread.
    pub fn rails(all: &[Self]) -> [u8; 2] {
        let is_new = |place: usize| all[..place].iter().all(|earlier| earlier.to_string() != all[place].to_string());
        let count = (0..all.len()).take_while(|&place| all[place].class == 0 && is_new(place)).count();
        let node = crate::os::numa_node();
        let near =
            all[..count].iter().rev().fold(0, |bits, each| bits << 1 | u8::from(each.hca.device().numa_node == node));
        [count as u8, near]
    }

    pub(super) fn pkey(&self) -> u16 {
        self.port.pkeys[usize::from(self.pkey_index)]
    }

    pub fn is_limited(&self) -> bool {
        self.pkey() < FULL_MEMBER
    }
}

impl std::fmt::Display for Choice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} port {}", self.hca.device().name, self.port.number)
    }
}
