//! How long the agent's largest clean-ups hold up a new rule or a health check.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use ovnkube_e2e::lab::{Host, Lab, Sandbox};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{Kind, eventually, http_get, side_by_side};
use serde_json::json;

use crate::figures::{Column, Figure};

const UDP_BACKENDS: u32 = 1000;
const CONNTRACK_ENTRIES: u32 = 100_000;
/// How long to keep measuring after a clean-up. The agent scans conntrack again after 1 and 3
/// seconds.
const FOLLOW_UP_TIME: Duration = Duration::from_secs(4);

pub fn measure(lab: &Lab, pods: &[&Sandbox], column: &mut Column) -> Result<()> {
    let (api, node) = (lab.api()?, lab.host("n1"));
    let mut probes = Probes {
        lab,
        node: node.clone(),
        next_port: 31_000,
    };
    let key = "default/many";
    let ports = json!([{"name": "dns", "protocol": "UDP", "port": 53, "nodePort": 30_953}]);
    let spec = json!({"spec": {"type": "NodePort", "ports": ports}});
    api.create(&objects::named(Kind::SERVICE, key).with(spec))?;
    let backends = (0..UDP_BACKENDS).map(|it| Ipv4Addr::from(0x0a82_0000 + it).to_string());
    let slice = objects::endpoint_slice("default/many-1", "many", &Vec::from_iter(backends));
    api.create(&slice.with(json!({"ports": [{"name": "dns", "protocol": "UDP", "port": 53}]})))?;
    track_connections(&node)?;
    probes.wait_for_rule(30_953)?;
    sleep(FOLLOW_UP_TIME);

    let [rule, health] = probes.longest_during(|| api.delete(Kind::SERVICE, key))?;
    column.record_time(
        Figure("Deleting 1,000 UDP backends: slowest new rule", "ms"),
        rule,
    );
    column.record_time(
        Figure("Deleting 1,000 UDP backends: slowest health check", "ms"),
        health,
    );
    let [rule, health] = probes.longest_during(|| {
        // Delete ten pods at a time, about as many as a kubelet does on a small node.
        (pods.chunks(10)).try_for_each(|pods| side_by_side(pods, |pod| pod.cni("DEL").map(drop)))
    })?;
    column.record_time(Figure("Draining 100 pods: slowest new rule", "ms"), rule);
    column.record_time(
        Figure("Draining 100 pods: slowest health check", "ms"),
        health,
    );
    Ok(())
}

/// Fills the node's own connection table, over its loopback.
fn track_connections(node: &Host) -> Result<()> {
    node.sh("sysctl -qw net.netfilter.nf_conntrack_udp_timeout=600")?;
    node.netns()?.enter(|| {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        for index in 0..CONNTRACK_ENTRIES {
            socket.send_to(b"?", (Ipv4Addr::from(0x7f01_0000 + index), 9))?;
        }
        Ok(())
    })?;
    let tracked: u32 = node
        .sh("sysctl -n net.netfilter.nf_conntrack_count")?
        .parse()?;
    ensure!(
        tracked >= CONNTRACK_ENTRIES,
        "the kernel tracks only {tracked} connections"
    );
    Ok(())
}

struct Probes<'a> {
    lab: &'a Lab,
    node: Host,
    next_port: u16,
}

impl Probes<'_> {
    /// The longest waits for a new node port's rule and for `/healthz`, while `work` runs and for
    /// `FOLLOW_UP_TIME` afterwards.
    fn longest_during(
        &mut self,
        work: impl FnOnce() -> Result<()> + Send,
    ) -> Result<[Duration; 2]> {
        let (netns, done) = (self.node.netns()?, AtomicBool::new(false));
        let longest = |probe: &mut dyn FnMut() -> Result<()>| {
            let mut longest = Duration::ZERO;
            while !done.load(Ordering::Relaxed) {
                let started = Instant::now();
                probe()?;
                longest = longest.max(started.elapsed());
                sleep(Duration::from_millis(100));
            }
            anyhow::Ok(longest)
        };
        let healthz = SocketAddr::from((Ipv4Addr::LOCALHOST, 10_256));
        scope(|scope| {
            let rule = scope.spawn(|| longest(&mut || self.add_node_port()));
            let health = scope
                .spawn(|| netns.enter(|| longest(&mut || http_get(healthz, "/healthz").map(drop))));
            let worked = work();
            sleep(FOLLOW_UP_TIME);
            done.store(true, Ordering::Relaxed);
            let [rule, health] =
                [rule, health].map(|it| it.join().map_err(|_| anyhow!("a probe panicked")));
            worked.and(Ok([rule??, health??]))
        })
    }

    fn add_node_port(&mut self) -> Result<()> {
        let port = self.next_port;
        self.next_port += 1;
        let spec = json!({"spec": {"type": "NodePort", "ports": [{"port": 80, "nodePort": port}]}});
        let service = objects::named(Kind::SERVICE, &format!("default/probe{port}"));
        self.lab.api()?.create(&service.with(spec))?;
        self.wait_for_rule(port)
    }

    fn wait_for_rule(&self, port: u16) -> Result<()> {
        let find = format!("nft list map inet ovnkube-rs-gateway ports4 | grep -w {port}");
        eventually("a node port's rule", || self.node.sh(&find).map(drop))
    }
}
