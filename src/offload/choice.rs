//! Which provider a job uses. All ranks take the same way, or get the same error.

use std::sync::Arc;

use super::ucc::{self, Ucc};
use crate::bootstrap::{Launch, net};
use crate::engine::Engine;
use crate::error::{Error, Result, refuse};
use crate::settings::{Offloading, Settings, Transport};
use crate::transport::multicast::{Multicaster, Udp, group_address};
use crate::transport::verbs::{self, Choice};

/// A job's provider, from which each communicator starts its own.
#[derive(Clone)]
pub(crate) enum Chosen {
    Ucc(Arc<Ucc>),
    /// Unless it `is_forced`, it takes only the calls that it is modelled to win.
    Multicast {
        is_forced: bool,
    },
}

/// Loads UCC on every rank, since any may come to lead a node. Only a job that ends for lack of it hears why.
fn load_ucc(engine: &Engine, job: &mut Launch, only_sharp: bool) -> Result<Option<Ucc>> {
    let loaded = Ucc::load(&engine.settings, only_sharp).and_then(|ucc| match !only_sharp || ucc.has_sharp_layer() {
        true => Ok(ucc),
        false => Err(Error::Offload("UCC has no tl/sharp layer".into())),
    });
    let digests = job.exchange(&loaded.as_ref().map_or(0, |_| ucc::settings_digest() | 1))?;
    let own = loaded.as_ref().err().map(Error::to_string).unwrap_or_default();
    let why = match (digests.iter().position(|&each| each == 0), digests.iter().position(|&each| each != digests[0])) {
        (None, None) => return loaded.map(Some),
        (Some(rank), _) if only_sharp => format!("rank {rank} lacks SHARP. {own}"),
        (Some(rank), _) => job.reason_of(rank, &own)?,
        (_, Some(rank)) => format!("the UCC_* variables differ between ranks 0 and {rank}; set them alike"),
    };
    if !only_sharp {
        refuse!(Offload, "ZCOLL_OFFLOAD is ucc, but {why}");
    }
    tracing::debug!("no offload: {why}");
    Ok(None)
}

impl Chosen {
    /// Collective over the ranks of an exchange, which at start-up is the job's.
    pub fn agree(wish: Offloading, engine: &Engine, job: &mut Launch) -> Result<Option<Self>> {
        match wish {
            Offloading::Off => Ok(None),
            Offloading::Auto if engine.nodes.iter().all(|&node| node == 0) => Ok(None),
            wish @ (Offloading::Auto | Offloading::Ucc) => {
                Ok(load_ucc(engine, job, wish == Offloading::Auto)?.map(|ucc| Self::Ucc(Arc::new(ucc))))
            }
            Offloading::Multicast => Ok(Some(Self::Multicast { is_forced: false })),
        }
    }

    /// UCC as `auto` sets it up, whether or not it has the layer.
    #[cfg(test)]
    pub fn without_host_layers(settings: &Settings) -> Self {
        Self::Ucc(Arc::new(Ucc::load(settings, true).unwrap()))
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Ucc(ucc) if ucc.only_sharp => "ucc (SHARP)",
            Self::Ucc(_) => "ucc",
            Self::Multicast { .. } => "multicast",
        }
    }

    /// Whether it has to be paused when a path is lost. Multicast repairs what it loses over whichever paths are left.
    pub fn needs_every_path(&self) -> bool {
        matches!(self, Self::Ucc(_))
    }
}

/// An offload provider, as far as one host can tell.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProviderInfo {
    /// Its name in `ZCOLL_OFFLOAD`.
    pub name: &'static str,
    /// Whether it can start on this host.
    pub usable: bool,
    /// What was found, or what is missing.
    pub why: String,
}

/// The offload providers, and why each is or is not usable on this host.
pub fn providers(settings: &Settings) -> Vec<ProviderInfo> {
    let ucc = Ucc::load(settings, false).map(|ucc| match ucc.has_sharp_layer() {
        true => "the library has the layer that `auto` tries to start".to_owned(),
        false => "the library has no in-network layer, so `auto` does not take it".to_owned(),
    });
    let name = fastrand::u64(..);
    let on_verbs = verbs::open_all().and_then(|devices| Choice::all(&devices, settings)).ok();
    let multicast = match on_verbs.filter(|_| settings.transport != Transport::Tcp) {
        Some(all) => {
            let choice = &all[Choice::nearest(&all)];
            verbs::Channel::join(choice, name, settings).map(|channel| (choice.to_string(), channel.longest()))
        }
        None => net::interfaces(settings).and_then(|all| {
            let udp = Udp::join(group_address(name, settings), all[0].ip, false, settings)?;
            Ok((format!("UDP on {}", all[0].name), udp.longest()))
        }),
    };
    let multicast = multicast.map(|(port, longest)| format!("{port} joined a group, with packets of {longest} B"));
    let info = |(name, found): (_, Result<String>)| ProviderInfo {
        name,
        usable: found.is_ok(),
        why: found.unwrap_or_else(|why| why.to_string()),
    };
    [("ucc", ucc), ("multicast", multicast)].map(info).into()
}
