//! The most pods a second that the whole stack starts and deletes while new pods still get their
//! flows within a second.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use ovnkube_e2e::objects::{key_of, running};
use ovnkube_e2e::workload::Workload;
use ovnkube_e2e::{Api, Kind, side_by_side};

use crate::events::absent_apps;
use crate::figures::{Column, Figure, percentile};
use crate::stack::Stack;

const RATES: [u32; 8] = [1, 2, 5, 10, 20, 50, 100, 200];
const LIMIT: Duration = Duration::from_secs(1);
/// One connection alone cannot keep the higher rates.
const SENDERS: usize = 8;
/// How many pods each sender has at a time.
const PODS_PER_SENDER: usize = 4;

pub fn measure(stack: &Stack, duration: Duration, column: &mut Column) -> Result<()> {
    let (api, workload) = (&stack.cluster().server.api, stack.cluster().workload);
    let mut held = (0, Duration::ZERO);
    for rate in RATES {
        stack.settled_work()?;
        let started = Instant::now();
        let (times, load) = thread::scope(|scope| {
            let load = scope.spawn(|| {
                side_by_side(0..SENDERS, |sender| {
                    replace_pods(api, workload, sender, rate, duration)
                })?;
                anyhow::Ok(started.elapsed())
            });
            (start_pods(stack, rate, duration), load.join())
        });
        let load_time = load.map_err(|_| anyhow!("a sender panicked"))??;
        let slowest = percentile(&times?, 99);
        eprintln!("{rate} pods a second: p99 {slowest:.2?}, sent in {load_time:.2?}");
        if slowest >= LIMIT || load_time > duration + LIMIT {
            break;
        }
        held = (rate, slowest);
    }
    let figure = Figure("Pods a second, with p99 under a second", "");
    column.record(figure, held.0.into());
    column.record_time(Figure("That p99", "ms"), held.1);
    Ok(())
}

/// One sender's share of the load: pods under policies, on the other nodes.
fn replace_pods(
    api: &Api,
    workload: Workload,
    sender: usize,
    rate: u32,
    duration: Duration,
) -> Result<()> {
    let (started, mut keys) = (Instant::now(), Vec::new());
    let numbers = (sender..).step_by(SENDERS);
    let times = numbers.map(|number| (number, Duration::from_secs(number as u64) / rate));
    for (number, due) in times.take_while(|&(_, due)| due < duration) {
        sleep(due.saturating_sub(started.elapsed()));
        let node = (1 + number % workload.nodes.saturating_sub(1).max(1)) % workload.nodes;
        let app = number % workload.policies.max(1);
        let mut pod = workload.pod_of(app, &format!("churn{rate}-{number}"), node);
        // Another zone gives its pods their addresses. These are past those of the workload's pods.
        let index = (300 + number / workload.nodes % 200) * workload.nodes + node;
        if !workload.is_local(index) {
            pod["metadata"]["annotations"] = workload.pod(index)["metadata"]["annotations"].take();
        }
        api.create(&pod)?;
        if !workload.is_local(index) {
            let status = running(&[workload.pod_address(index).to_string()]);
            api.patch_status(Kind::POD, &key_of(&pod), &status)?;
        }
        keys.push(key_of(&pod));
        if keys.len() > PODS_PER_SENDER {
            api.delete(Kind::POD, &keys.remove(0))?;
        }
    }
    keys.iter().try_for_each(|key| api.delete(Kind::POD, key))
}

/// Starts and deletes pods under policies on the first node, one at a time, and times each start.
fn start_pods(stack: &Stack, rate: u32, duration: Duration) -> Result<Vec<Duration>> {
    let (workload, started) = (stack.cluster().workload, Instant::now());
    let app = absent_apps(workload).first().copied().unwrap_or(0);
    let mut times = Vec::new();
    while started.elapsed() < duration {
        let pod = workload.pod_of(app, &format!("probe{rate}-{}", times.len()), 0);
        let created = Instant::now();
        stack.start_pod(&pod)?;
        times.push(created.elapsed());
        stack.delete_pod(&pod)?;
        // At most five a second, so that they add little to the load.
        sleep((LIMIT / 5).saturating_sub(created.elapsed()));
    }
    Ok(times)
}
