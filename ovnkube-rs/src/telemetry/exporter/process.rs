//! The metrics that Prometheus' client libraries give for a process, read from `/proc`.

use std::fs;

use super::Samples;
use super::text::{field, number};

/// `USER_HZ`, the unit of the times in `/proc`.
const TICKS_PER_SECOND: f64 = 100.0;

/// Whatever cannot be read is left out. `pid` may be `self`.
pub(super) fn add(samples: &Samples, prefix: &str, pid: &str) {
    let read = |path: &str| fs::read_to_string(format!("/proc/{path}")).unwrap_or_default();
    let [stat, status, limits] =
        ["stat", "status", "limits"].map(|it| read(&format!("{pid}/{it}")));
    // proc(5) numbers the fields from 1. The second is the name, which may hold spaces.
    let (_, after_name) = stat.rsplit_once(") ").unwrap_or_default();
    let seconds =
        |index: usize| Some(number(after_name.split(' ').nth(index - 3)?)? / TICKS_PER_SECOND);
    let bytes = |key| Some(number(field(&status, key)?)? * 1024.0);
    let after = |text: &str, start| number(text.lines().find_map(|it| it.strip_prefix(start))?);
    let sum = |one: Option<f64>, other: Option<f64>| Some(one? + other?);
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).ok();
    for (name, value) in [
        ("cpu_seconds_total", sum(seconds(14), seconds(15))),
        (
            "start_time_seconds",
            sum(after(&read("stat"), "btime"), seconds(22)),
        ),
        ("resident_memory_bytes", bytes("VmRSS")),
        ("virtual_memory_bytes", bytes("VmSize")),
        ("open_fds", descriptors.map(|all| all.count() as f64)),
        ("max_fds", after(&limits, "Max open files")),
    ] {
        if let Some(value) = value {
            samples.add(&format!("{prefix}_{name}"), &[], value);
        }
    }
}

/// The size of the database file that the server `pid` has open. No command tells its path.
pub(super) fn database_size(pid: i32, file_name: &str) -> Option<u64> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
    let mut paths = descriptors.map(|entry| entry.path());
    let open = paths.find(|path| fs::read_link(path).is_ok_and(|it| it.ends_with(file_name)))?;
    Some(fs::metadata(open).ok()?.len())
}
