//! Waiting for a condition.

use std::fmt::Debug;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

/// Long enough for a busy machine. Only a failing test waits this long.
/// `OVNKUBE_PATIENCE` gives another number of seconds, as an emulated machine needs.
pub(crate) fn patience() -> Duration {
    let given = std::env::var("OVNKUBE_PATIENCE").ok();
    Duration::from_secs(
        given
            .and_then(|seconds| seconds.parse().ok())
            .unwrap_or(120),
    )
}

/// Repeats `attempt` until it succeeds, or fails with its last error after two minutes.
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    within(patience(), what, attempt)
}

/// Repeats `read` until it gives `wanted`.
pub fn eventually_eq<T, W>(what: &str, wanted: W, mut read: impl FnMut() -> Result<T>) -> Result<()>
where
    T: PartialEq<W> + Debug,
    W: Debug,
{
    eventually(what, || ensure_eq(read()?, &wanted))
}

/// Repeats `read` until it gives `wanted` again. It waits less than half of the 120 s between the
/// agent's periodic checks, so if two repairs in a row pass, one was triggered by a notification.
pub fn repaired<T, W>(damage: &str, wanted: W, mut read: impl FnMut() -> Result<T>) -> Result<()>
where
    T: PartialEq<W> + Debug,
    W: Debug,
{
    let what = format!("the repair of `{damage}`");
    within(Duration::from_secs(45), &what, || {
        ensure_eq(read()?, &wanted)
    })
}

fn ensure_eq<T: PartialEq<W> + Debug, W: Debug>(found: T, wanted: &W) -> Result<()> {
    ensure!(found == *wanted, "found {found:#?}, wanted {wanted:#?}");
    Ok(())
}

/// Like [`eventually`], with a deadline of the caller's choice.
pub fn within<T>(limit: Duration, what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if start.elapsed() > limit => {
                return Err(error.context(format!("waited {limit:?} for {what}")));
            }
            // Quick conditions are noticed quickly, and slow ones cost little CPU.
            Err(_) => sleep(
                (start.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_millis(500)),
            ),
        }
    }
}

/// Runs `check` on every item at once, for checks that mostly wait. Every failure is reported.
pub fn side_by_side<T: Send>(
    items: impl IntoIterator<Item = T>,
    check: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let failures: Vec<_> = thread::scope(|scope| {
        let started = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| check(item))));
        let outcomes = started.into_iter().map(|thread| {
            thread
                .join()
                .unwrap_or_else(|_| Err(anyhow!("a check panicked")))
        });
        outcomes
            .filter_map(|outcome| Some(format!("{:#}", outcome.err()?)))
            .collect()
    });
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
