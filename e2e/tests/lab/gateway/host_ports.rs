//! `hostPort`, with no chained plugin.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;
use ovnkube_e2e::lab::PORT;
use serde_json::{Value, json};

use super::scene::{PodOrHost, Scene, at};
use super::udp::{self, Flow};

pub fn lead_to_the_pod_until_it_goes(scene: &Scene) -> Result<()> {
    let Scene {
        ns,
        client,
        far,
        n1,
        ext,
        ..
    } = scene;
    let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST)];
    let manifest = |name| {
        let mut pod = ns.pod(name, "n1");
        let bindings = [(7001, ""), (7002, &n1.ips[0].to_string()), (7003, "127.0.0.1")].map(|(port, ip)| {
            ["TCP", "UDP"].map(|protocol| json!({"containerPort": PORT, "hostPort": port, "hostIP": ip, "protocol": protocol}))
        });
        pod["spec"]["containers"][0]["ports"] = Value::from(bindings.concat());
        pod
    };

    let [pod] = ns.run([manifest("ported-first")])?;
    let first = PodOrHost::of_pod(pod.clone());
    ext.reaches_as(Some(&ext.ips), &first, &n1.at(7001))?;
    for insider in [n1, client, far, &first] {
        insider.reaches(&first, &n1.at(7001))?;
    }
    ext.reaches(&first, &n1.at(7002)[..1])?;
    ext.is_refused(&n1.at(7003))?;
    if n1.ips[0].is_ipv4() {
        n1.reaches(&first, &at(&loopback, 7003))?;
    }

    let mut flows = Flow::open_all(ext, &n1.at(7001))?;
    flows.extend(Flow::open_all(n1, &n1.at(7001))?);
    udp::wait_for(&flows, &first)?;
    ns.delete(&pod)?;
    let [pod] = ns.run([manifest("ported-second")])?;
    udp::wait_for(&flows, &PodOrHost::of_pod(pod.clone()))?;
    ns.delete(&pod)?;
    ext.is_refused(&n1.at(7001))
}
