//! Parses the text of settings. An error says what was expected; the caller adds the setting's
//! name.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use ipnetwork::IpNetwork;
use smol_str::SmolStr;

use crate::net::{Family, Subnet};

pub(super) type Parsed<T> = Result<T, String>;

pub(super) fn boolean(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "on" | "1" => Ok(true),
        "false" | "f" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("{text:?} is neither true nor false")),
    }
}

pub(super) fn number<T>(range: RangeInclusive<T>) -> impl Fn(&str) -> Parsed<T>
where
    T: FromStr + PartialOrd + Display,
{
    move |text| {
        let number = text.trim().parse().ok().filter(|n| range.contains(n));
        let (least, most) = (range.start(), range.end());
        number.ok_or_else(|| format!("{text:?} is not a whole number from {least} to {most}"))
    }
}

/// Parses a limit, where 0 means no limit.
pub(super) fn limit(text: &str) -> Parsed<Option<u32>> {
    number(0..=u32::MAX)(text).map(|number| (number > 0).then_some(number))
}

pub(super) fn one_of<T: Copy>(choices: &[(&str, T)]) -> impl Fn(&str) -> Parsed<T> {
    move |text| {
        let mut all = choices.iter();
        let found = all.find(|(name, _)| name.eq_ignore_ascii_case(text));
        found.map(|&(_, value)| value).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            format!("{text:?} is not {}", names.join(" or "))
        })
    }
}

pub(super) fn list<T>(item: impl Fn(&str) -> Parsed<T>) -> impl Fn(&str) -> Parsed<Vec<T>> {
    const MAX_ITEMS: usize = 1024;
    move |text| {
        let items = text.split(',').map(str::trim);
        let items: Vec<_> = items.filter(|item| !item.is_empty()).collect();
        if !(1..=MAX_ITEMS).contains(&items.len()) {
            return Err(format!("the list must have 1 to {MAX_ITEMS} entries"));
        }
        items.into_iter().map(&item).collect()
    }
}

pub(super) fn one_per_family<T>(items: Vec<T>, family: impl Fn(&T) -> Family) -> Parsed<Vec<T>> {
    let count = |wanted: &Family| items.iter().filter(|item| family(item) == *wanted).count();
    match Family::ALL.into_iter().find(|wanted| count(wanted) > 1) {
        Some(family) => Err(format!("give at most one entry for {family}")),
        None => Ok(items),
    }
}

#[cfg(target_os = "linux")]
pub(super) fn address(text: &str) -> Parsed<std::net::IpAddr> {
    text.parse()
        .map_err(|_| format!("{text:?} is not an IP address"))
}

/// `address/prefix`, with any host bits cleared.
pub(super) fn cidr(text: &str) -> Parsed<IpNetwork> {
    let parts = text.split_once('/');
    let range = parts.and_then(|(address, prefix)| {
        IpNetwork::new(address.parse().ok()?, prefix.parse().ok()?).ok()
    });
    let problem = || format!("{text:?} is not a range such as 10.0.0.0/16 or fd00::/48");
    range.map(Subnet::truncated).ok_or_else(problem)
}

pub(super) fn port_range(text: &str) -> Parsed<RangeInclusive<u16>> {
    let parts = text.split_once('-');
    let (first, last) = parts.ok_or_else(|| format!("{text:?} is not FIRST-LAST"))?;
    let first = number(1..=u16::MAX)(first)?;
    Ok(first..=number(first..=u16::MAX)(last)?)
}

/// Seconds, or Go's notation such as `1m30s`; from a millisecond to a day.
pub(super) fn duration(text: &str) -> Parsed<Duration> {
    let seconds = match text.parse::<f64>() {
        // In its config file, Go ovnkube takes a timeout only as nanoseconds.
        Ok(nanoseconds) if nanoseconds >= 1e6 => Some(nanoseconds / 1e9),
        Ok(seconds) => Some(seconds),
        Err(_) => seconds_with_units(&text.to_ascii_lowercase()),
    };
    let seconds = seconds.filter(|seconds| (0.001..=86_400.0).contains(seconds));
    let problem = || format!("{text:?} is not a time from 1ms to 24h, such as 90 or 1m30s");
    seconds.map(Duration::from_secs_f64).ok_or_else(problem)
}

fn seconds_with_units(mut text: &str) -> Option<f64> {
    let mut seconds = 0.0;
    while !text.is_empty() {
        let (amount, rest) = text.split_at(text.find(char::is_alphabetic)?);
        let (unit, rest) = rest.split_at(rest.find(char::is_numeric).unwrap_or(rest.len()));
        let scale = match unit.trim() {
            "h" => 3600.0,
            "m" => 60.0,
            "s" => 1.0,
            "ms" => 1e-3,
            "us" | "µs" => 1e-6,
            "ns" => 1e-9,
            _ => return None,
        };
        seconds += scale * amount.trim().parse::<f64>().ok()?;
        text = rest;
    }
    Some(seconds)
}

/// Parses the name of a host, a Node, an interface or a program. It allows no character that is
/// special in a path or a firewall rule.
pub(super) fn name(text: &str) -> Parsed<&str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
    if starts_well && text.len() <= 253 && text.chars().all(allowed) {
        return Ok(text);
    }
    Err(format!(
        "{text:?} is not a name of up to 253 letters, digits, '-', '.' and '_'"
    ))
}

pub(super) fn namespace(text: &str) -> Parsed<SmolStr> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if text.len() <= 63 && text.chars().all(allowed) && text.trim_matches('-') == text {
        return Ok(text.into());
    }
    Err(format!(
        "{text:?} is not a namespace: up to 63 lower-case letters, digits and '-'"
    ))
}
