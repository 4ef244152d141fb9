//! A call's algorithms and path in words, for the log and for the trace.

use super::Plan;
use super::host::Offloaded;
use super::route::{Method, Route};
use crate::engine::{Fabric, Group};

fn algorithms(methods: impl Iterator<Item = Method>) -> String {
    Vec::from_iter(methods.filter(|method| !matches!(method, Method::Local(_))).map(Method::name)).join(" then ")
}

/// `detail` says why on verbs it is staged or not.
fn path(
    group: &Group,
    plan: &Plan,
    is_far: bool,
    offloaded: Option<&Offloaded>,
    detail: impl Fn() -> String,
) -> String {
    let engine = &group.engine;
    match offloaded {
        _ if !is_far => "in shared memory".into(),
        Some(offloaded) => format!("over {}, {}", engine.fabric.name(), offloaded.path(plan)),
        None if matches!(engine.fabric, Fabric::Tcp { .. }) => "over tcp, staged, but for long runs".into(),
        None if engine.ports.is_empty() => "over shm, staged".into(),
        None => format!("over verbs, {}", detail()),
    }
}

fn is_far(mut methods: impl Iterator<Item = Method>) -> bool {
    methods.any(|method| matches!(method, Method::OnNetwork(..)))
}

/// Whether calls are logged or traced.
#[inline]
pub(super) fn is_wanted(group: &Group) -> bool {
    group.engine.trace.is_some() || tracing::enabled!(tracing::Level::DEBUG)
}

/// Logs a call that is about to take a route.
#[inline]
pub(super) fn start(group: &Group, plan: &Plan, route: &Route, offloaded: Option<&Offloaded>) {
    if tracing::enabled!(tracing::Level::DEBUG) {
        log(group, plan, route, offloaded);
    }
}

/// Traces a call that has taken its route.
#[inline]
pub(super) fn end(group: &Group, plan: &Plan, route: &Route, offloaded: Option<&Offloaded>) {
    if group.engine.trace.is_some() {
        trace(group, plan, route, offloaded);
    }
}

#[cold]
fn log(group: &Group, plan: &Plan, route: &Route, offloaded: Option<&Offloaded>) {
    let methods = route.stages.iter().map(|stage| stage.method);
    let way = path(group, plan, is_far(methods.clone()), offloaded, || {
        group.engine.registry.path(plan.output.region()).to_string()
    });
    let (names, provider) = (algorithms(methods), offloaded.map_or("none", Offloaded::name));
    tracing::debug!("rank {}: {}: algorithm {names}, provider {provider}, {way}", group.rank, plan.summary);
}

#[inline(never)]
fn trace(group: &Group, plan: &Plan, route: &Route, offloaded: Option<&Offloaded>) {
    let methods = route.stages.iter().map(|stage| stage.method);
    let (Some(trace), is_far, name) = (&group.engine.trace, is_far(methods.clone()), plan.summary.name()) else {
        return;
    };
    let is_zero_copy = is_far && group.engine.registry.path(plan.output.region()).is_zero_copy();
    let provided = offloaded.map_or(0, |offloaded| offloaded.path(plan).len());
    let first = [name.as_ptr().addr(), name.len(), is_zero_copy.into(), provided]
        .into_iter()
        .fold(0, |key, word| key << 5 ^ word as u64);
    let key = methods
        .clone()
        .fold(first, |key, method| (key ^ method.code()).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29));
    trace.collective(&group.comm_state, plan.len(), key | 1 << 63, &|| {
        let way = path(group, plan, is_far, offloaded, || if is_zero_copy { "zero-copy" } else { "staged" }.into());
        format!("{name}\t{}\t{way}", algorithms(methods.clone()))
    });
}
