//! Which provider a job uses. All ranks take the same way, or get the same error.

use std::sync::Arc;

use super::ucc;
use crate::bootstrap::Job;
use crate::engine::{Engine, fixed, unfixed};
use crate::error::{Error, Result, refuse};
use crate::settings::{Offloading, Settings};
use crate::transport::verbs::{self, Choice};

/// A job's provider, from which each communicator starts its own.
#[derive(Clone)]
pub(crate) enum Chosen {
    Ucc(Arc<ucc::Context>),
    Multicast,
}

/// Every rank gives a digest of its settings, or why it cannot go on. The first fault is everyone's.
fn agree(job: &mut Job, own: Result<u64, &Error>) -> Result<Result<(), String>> {
    const WHY: usize = 300;
    let why: [u8; WHY] = fixed(&own.err().map(Error::to_string).unwrap_or_default());
    let all = (job.allgather)(&[&own.unwrap_or(0).to_le_bytes()[..], &why].concat())?;
    let cards = || all.chunks(8 + WHY).map(|card| card.split_at(8)).enumerate();
    let failed =
        cards().find(|(_, card)| card.1[0] != 0).map(|(rank, card)| format!("on rank {rank}, {}", unfixed(card.1)));
    let differs = cards().find(|(_, card)| card.0 != &all[..8]);
    let differs =
        differs.map(|(rank, _)| format!("the UCC_* variables differ between ranks 0 and {rank}; set them alike"));
    Ok(failed.or(differs).map_or(Ok(()), Err))
}

fn start_ucc(engine: &Arc<Engine>, job: &mut Job, only_sharp: bool) -> Result<Result<ucc::Context, String>> {
    let opened = ucc::Opened::new(&engine.settings, only_sharp);
    if let Err(why) = agree(job, opened.as_ref().map(|_| ucc::settings_digest()))? {
        return Ok(Err(why));
    }
    let context = opened?.into_context(engine.clone(), job.rank, job.size, &mut job.allgather);
    match agree(job, context.as_ref().map(|_| 0))? {
        Ok(()) => context.map(Ok),
        Err(why) => Ok(Err(why)),
    }
}

impl Chosen {
    /// Collective over the job, through its start-up exchange.
    pub fn for_job(engine: &Arc<Engine>, job: &mut Job) -> Result<Option<Self>> {
        match engine.settings.offload {
            Offloading::Off => Ok(None),
            Offloading::Auto if engine.nodes.iter().all(|&node| node == 0) => Ok(None),
            Offloading::Auto => {
                let context = start_ucc(engine, job, true)?.inspect_err(|why| tracing::debug!("no offload: {why}"));
                Ok(context.ok().map(|context| Self::Ucc(Arc::new(context))))
            }
            Offloading::Ucc => match start_ucc(engine, job, false)? {
                Ok(context) => Ok(Some(Self::Ucc(Arc::new(context)))),
                Err(why) => refuse!(Offload, "ZCOLL_OFFLOAD is ucc, but {why}"),
            },
            Offloading::Multicast if engine.port.is_some() => Ok(Some(Self::Multicast)),
            Offloading::Multicast => refuse!(
                Offload,
                "ZCOLL_OFFLOAD is multicast, but the job uses {} and not verbs; see `zcoll info`, or on one host set ZCOLL_TRANSPORT=verbs",
                engine.fabric.name()
            ),
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Ucc(context) if context.only_sharp => "ucc (SHARP)",
            Self::Ucc(_) => "ucc",
            Self::Multicast => "multicast",
        }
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
    let ucc = ucc::Opened::new(settings, false).map(|opened| match opened.has_sharp_layer() {
        true => "the library has the layer that `auto` tries to start".to_owned(),
        false => "the library has no in-network layer, so `auto` does not take it".to_owned(),
    });
    let multicast = verbs::open_all().and_then(|all| Choice::make(&all, settings)).and_then(|choice| {
        let channel = verbs::Channel::join(&choice, fastrand::u64(..), 1, 0..0, settings)?;
        Ok(format!(
            "{} port {} joined a group, with packets of {} B",
            choice.hca.device().name,
            choice.port.number,
            channel.mtu
        ))
    });
    let info = |(name, found): (_, Result<String>)| ProviderInfo {
        name,
        usable: found.is_ok(),
        why: found.unwrap_or_else(|why| why.to_string()),
    };
    [("ucc", ucc), ("multicast", multicast)].map(info).into()
}
