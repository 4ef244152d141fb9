//! Reading a setting's value. An error is the values that are allowed.

use std::ops::RangeInclusive;
use std::time::Duration;

type Parsed<T> = Result<T, String>;

pub fn text(value: &str) -> Parsed<String> {
    Ok(value.to_owned())
}

pub fn names(value: &str) -> Parsed<Vec<String>> {
    let all: Vec<_> = value.split([',', ';', ' ']).filter(|name| !name.is_empty()).map(str::to_owned).collect();
    Some(all).filter(|all| !all.is_empty()).ok_or("names such as eth0,eth1".into())
}

pub fn or_auto<T>(parse: impl Fn(&str) -> Parsed<T>) -> impl Fn(&str) -> Parsed<Option<T>> {
    move |value| {
        let given = (!value.eq_ignore_ascii_case("auto")).then(|| parse(value));
        given.transpose().map_err(|allowed| format!("auto or {allowed}"))
    }
}

pub fn one_of<T: Copy>(choices: &[(&str, T)]) -> impl Fn(&str) -> Parsed<T> {
    move |value| {
        let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
        let names = || choices.iter().map(|choice| choice.0).collect::<Vec<_>>().join(", ");
        found.map(|choice| choice.1).ok_or_else(|| format!("one of {}", names()))
    }
}

pub fn switch(value: &str) -> Parsed<bool> {
    let (on, off) = (true, false);
    one_of(&[("1", on), ("0", off), ("on", on), ("off", off), ("true", on), ("false", off), ("yes", on), ("no", off)])(
        value,
    )
}

pub fn number(range: RangeInclusive<usize>) -> impl Fn(&str) -> Parsed<usize> {
    move |value| {
        let value = value.to_ascii_lowercase().replace('_', "");
        let parsed = value.strip_prefix("0x").map_or_else(|| value.parse(), |digits| usize::from_str_radix(digits, 16));
        parsed.ok().filter(|n| range.contains(n)).ok_or(format!("a number from {} to {}", range.start(), range.end()))
    }
}

pub fn bytes(range: RangeInclusive<usize>) -> impl Fn(&str) -> Parsed<usize> {
    move |value| {
        let size = parse_size::Config::new().with_binary().parse_size(value).ok().map(|size| size as usize);
        let allowed = || format!("a size such as 64KiB, from {} to {} bytes", range.start(), range.end());
        size.filter(|size| range.contains(size)).ok_or_else(allowed)
    }
}

/// A bare number is seconds, and 0 is no limit.
pub fn time(value: &str) -> Parsed<Option<Duration>> {
    let value = value.to_ascii_lowercase();
    let parsed = match value.parse() {
        _ if ["off", "none", "never"].contains(&value.as_str()) => return Ok(None),
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&value).ok(),
    };
    parsed.map(|time| Some(time).filter(|time| !time.is_zero())).ok_or("off, or a time such as 30, 30s or 5m".into())
}

pub fn limited_time(value: &str) -> Parsed<Duration> {
    let limited = time(value).ok().flatten().filter(|time| time.as_secs() <= 1 << 20);
    limited.ok_or("a time such as 30, 30s or 5m, of at most 12 days".into())
}

/// A time of the network's. It needs its unit, since nobody would mean seconds.
pub fn short_time(value: &str) -> Parsed<Duration> {
    let parsed = humantime::parse_duration(&value.to_lowercase().replace(['µ', 'μ'], "u")).ok();
    let parsed = parsed.filter(|time| (Duration::from_nanos(1)..=Duration::from_secs(1)).contains(time));
    parsed.ok_or("a time with a unit, such as 250ns or 1.3us, from 1ns to 1s".into())
}

/// Bits a second with a unit, as Gb/s.
pub fn rate(value: &str) -> Parsed<f64> {
    let (number, unit) = value.trim().split_at(value.trim().find(char::is_alphabetic).unwrap_or(0));
    let is_bytes = unit.contains('B') && unit.contains(char::is_lowercase) || unit.ends_with('B');
    let scale = match unit.to_ascii_lowercase().trim_end_matches("/s").trim_end_matches("ps").trim_end_matches("it") {
        "m" | "mb" => Some(1e-3),
        "g" | "gb" => Some(1.0),
        "t" | "tb" => Some(1e3),
        _ => None,
    };
    let rate = number.trim().parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale);
    let rate = rate.filter(|rate| (1e-3..=1e5).contains(rate) && !is_bytes);
    rate.ok_or("bits a second with a unit, such as 100Mb/s or 200G, from 1M to 100T".into())
}

/// A device, or one port of it.
#[derive(Clone, Debug)]
pub(crate) struct Named(String, Option<u8>);

impl Named {
    pub fn is(&self, device: &str, port: u8) -> bool {
        self.0.eq_ignore_ascii_case(device) && self.1.is_none_or(|wanted| wanted == port)
    }
}

impl std::fmt::Display for Named {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.0).and(self.1.map_or(Ok(()), |port| write!(f, ":{port}")))
    }
}

fn list<T>(value: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
    let items = value.split([',', ';', ' ']).filter(|item| !item.is_empty()).map(parse).collect::<Option<Vec<_>>>();
    items.filter(|items| !items.is_empty())
}

pub fn devices(value: &str) -> Parsed<Vec<Named>> {
    let named = |item: &str| match item.split_once(':') {
        Some((device, port)) => Some(Named(device.into(), Some(port.parse().ok()?))),
        None => Some(Named(item.into(), None)),
    };
    list(value, named).ok_or("a list of devices, such as mlx5_0,mlx5_1 or mlx5_0:1".into())
}

/// The ranks that share a cache and those of a NUMA domain. One number stands for both.
pub fn two_counts(value: &str) -> Parsed<[usize; 2]> {
    match list(value, |item| item.parse::<usize>().ok().filter(|&count| count > 0)).as_deref() {
        Some(&[both]) => Ok([both; 2]),
        Some(&[cache, domain]) if cache <= domain => Ok([cache, domain]),
        _ => Err("a number of ranks, or two rising ones such as 8,32".into()),
    }
}

pub fn cpus(value: &str) -> Parsed<Vec<usize>> {
    let range = |item: &str| {
        let (low, high) = item.split_once('-').unwrap_or((item, item));
        Some(low.parse().ok()?..=high.parse().ok()?).filter(|all| !all.is_empty() && *all.end() < 1024)
    };
    let ranges = list(value, range).ok_or("a list of CPUs from 0 to 1023, such as 62,63 or 60-63")?;
    Ok(ranges.into_iter().flatten().collect())
}

pub fn ports(value: &str) -> Parsed<RangeInclusive<u16>> {
    let (low, high) = value.split_once(['-', ':']).unwrap_or((value, value));
    match (low.trim().parse(), high.trim().parse()) {
        (Ok(low), Ok(high)) if 0 < low && low <= high => Ok(low..=high),
        _ => Err("a port, or a range such as 40000-40999".into()),
    }
}

/// Two sizes, either of which may be `never`.
pub fn group(value: &str) -> Parsed<std::net::Ipv4Addr> {
    let address = value.parse().ok().filter(std::net::Ipv4Addr::is_multicast);
    address.ok_or_else(|| "a multicast address, such as 239.192.0.1".into())
}

pub fn two_sizes(value: &str) -> Parsed<[usize; 2]> {
    let size = |text: &str| {
        if text.trim().eq_ignore_ascii_case("never") { Some(usize::MAX) } else { bytes(0..=1 << 40)(text.trim()).ok() }
    };
    let pair = value.split_once(',').and_then(|(a, b)| Some([size(a)?, size(b)?]));
    pair.filter(|[a, b]| a <= b).ok_or("two rising sizes, such as 64KiB,1MiB or 64KiB,never".into())
}
