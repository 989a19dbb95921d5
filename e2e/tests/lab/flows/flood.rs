//! A flood of denied packets, and what is left when a watcher or the agent is killed.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::{Lab, OVNKUBE};
use ovnkube_e2e::objects::network_policy;
use ovnkube_e2e::{Usage, eventually, eventually_eq, scrape};
use serde_json::{Value, json};

use super::{Watcher, udp_socket};

/// A burst of this many packets goes every 10 ms, at most this many times.
const BURST: u16 = 50;
const MOST_BURSTS: u16 = 1200;

#[test]
fn a_flood_is_counted_in_full_and_sampled_within_bounds_central_only() -> Result<()> {
    let lab = Lab::alone()?;
    let (api, node, workstation) = (lab.api()?, lab.host("n1"), lab.workstation()?);
    let agent = node.daemon(OVNKUBE);
    agent.restart_with(&["--metrics-bind-address=127.0.0.1:9410"])?;
    let (loud, quiet) = (lab.namespace("loud")?, lab.namespace("quiet")?);
    for (ns, direction) in [(&loud, "Egress"), (&quiet, "Ingress")] {
        let spec = json!({"podSelector": {}, "policyTypes": [direction]});
        api.create(&network_policy(&ns.key("deny"), spec))?;
    }
    let [flooder] = loud.run([loud.pod("flooder", "n1")])?;
    let [server, client] = quiet.run([quiet.pod("server", "n1"), quiet.pod("client", "n1")])?;
    let dropped = |namespace: &str, direction: &str| {
        let samples = (node.netns()?).enter(|| scrape(([127, 0, 0, 1], 9410).into()))?;
        let labels = format!(r#"direction="{direction}",namespace="{namespace}""#);
        let series = format!("ovnkube_node_dropped_packets_total{{{labels}}}");
        anyhow::Ok(samples.get(&series).map(|&it| it as u64))
    };
    eventually_eq("a count of 0", Some(0), || dropped(&quiet.name, "ingress"))?;
    let sampling = || node.sh("ovs-ofctl dump-flows br-int table=252 | grep -c controller || true");
    eventually_eq("no sampling", "0", sampling)?;

    let usage = Usage(agent.proc_dir()?);
    let peak_before = usage.peak_mebibytes()?;
    let watcher = Watcher::start(&workstation, "drops", "--nodes=n1 --verdict=dropped")?;
    let (flood, single) = (udp_socket(&flooder.netns)?, udp_socket(&client.netns)?);
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for burst in (0..MOST_BURSTS).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                for port in (1..=BURST).map(|it| burst * BURST + it) {
                    // A full queue is no fault of the product.
                    let _ = flood.send_to(b"!", SocketAddr::new(server.ips[0], port));
                }
                thread::sleep(Duration::from_millis(10));
            }
        });
        let meanwhile = || {
            quiet.run([quiet.pod("newcomer", "n1")])?;
            (0..3).try_for_each(|_| single.send_to(b"?", (server.ips[0], 9)).map(drop))?;
            anyhow::Ok(())
        };
        let outcome = meanwhile();
        is_over.store(true, Ordering::Relaxed);
        outcome
    })?;

    eventually("each drop to be shown or reported as missed", || {
        let lines = watcher.lines()?;
        let sum =
            |count: &dyn Fn(&Value) -> Option<u64>| lines.iter().filter_map(count).sum::<u64>();
        let shown_from = |pod: &str| {
            sum(&|it| {
                it["droppedPackets"]
                    .as_u64()
                    .filter(|_| it["source"]["name"] == pod)
            })
        };
        let (shown, missed) = (
            shown_from(&loud.key("flooder")),
            sum(&|it| it["missed"]["droppedPackets"].as_u64()),
        );
        let counted = dropped(&loud.name, "egress")?;
        let figures = format!("{shown} shown, {missed} missed, {counted:?} counted");
        ensure!(shown > 0 && missed > shown, "{figures}");
        ensure!(counted == Some(shown + missed), "{figures}");
        let others = (
            shown_from(&quiet.key("client")),
            dropped(&quiet.name, "ingress")?,
        );
        ensure!(others == (3, Some(3)), "the other namespace has {others:?}");
        Ok(())
    })?;
    // Most of a debug build's memory is its code, so the growth is what counts.
    let growth = usage.peak_mebibytes()? - peak_before;
    assert!(growth < 5.0, "the agent grew by {growth} MiB");

    assert_eq!(sampling()?, "16");
    agent.kill()?;
    drop(watcher);
    eventually_eq("the sampling to stop", "0", sampling)?;
    let on_node = "grep -ls 'flows.*--loca[l]' /proc/[0-9]*/cmdline || true";
    eventually_eq("the node's half to end", "", || node.sh(on_node))
}
