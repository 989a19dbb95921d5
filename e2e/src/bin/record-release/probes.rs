//! The packets whose `ovn-trace` verdicts are recorded.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::key_of;
use ovnkube_e2e::policy::{Evaluator, Probe};
use ovnkube_e2e::recording::Traced;
use ovnkube_e2e::{ControlPlane, Kind};

/// Addresses outside the cluster: in each family, one that the policies' `ipBlock`s admit and one
/// in their `except`.
const OUTSIDE: [&str; 4] = ["192.0.2.1", "192.0.2.200", "2001:db8::1", "2001:db8:1::1"];

/// Each has at most one backend for a client, since `ovn-trace` picks among several at random.
/// None has session affinity, since OVN drops the packet that starts a session.
const SERVICES: [&str; 5] = [
    "front/web",
    "front/windows",
    "back/db",
    "back/internal-local",
    "back/no-endpoints",
];

/// Traces from every pod and the outside to every other, and from this zone's pods to Services.
pub fn trace(plane: &ControlPlane) -> Result<Vec<Traced>> {
    let (cluster, dump) = (Evaluator::of(&plane.api)?, plane.ovn.dump()?);
    let port_of = |ip| {
        let port = key_of(cluster.pod_at(ip)?).replace('/', "_");
        dump.row("Logical_Switch_Port", &port).ok().map(|_| port)
    };
    let mut ends: Vec<IpAddr> = (cluster.pods.iter().flat_map(|(_, ips)| ips.clone())).collect();
    for ip in OUTSIDE {
        ends.push(ip.parse()?);
    }
    let mut cluster_ips = Vec::new();
    for key in SERVICES {
        let ips = plane.api.get(Kind::SERVICE, key)?["spec"]["clusterIPs"].take();
        cluster_ips.extend(serde_json::from_value::<Vec<IpAddr>>(ips)?);
    }

    let mut probes = Vec::new();
    for &source in &ends {
        let is_local = port_of(source).is_some();
        let mut add = |ip: IpAddr, protocol, port| {
            let destination = SocketAddr::new(ip, port);
            if ip != source && ip.is_ipv4() == source.is_ipv4() {
                probes.push(Probe {
                    source,
                    destination,
                    protocol,
                });
            }
        };
        for &ip in ends.iter().filter(|&&ip| is_local || port_of(ip).is_some()) {
            add(ip, "tcp", 8080);
            if port_of(ip).is_some_and(|port| port.starts_with("back_")) {
                add(ip, "udp", 53);
            }
        }
        (cluster_ips.iter().filter(|_| is_local)).for_each(|&ip| add(ip, "tcp", 80));
    }

    let mut tracer = plane.ovn.tracer(probes.len())?;
    let trace = |probe: Probe| {
        // A source with no logical port in this zone enters through a management port.
        let port = port_of(probe.source).unwrap_or("k8s-node0".to_owned());
        let traced = Traced::by(&mut tracer, &port, probe)?;
        // Check the verdict against the policies, so that a bug in the release is not recorded as
        // what later releases must do.
        let ends = [probe.source, probe.destination.ip()];
        let is_decided_in_this_zone = !cluster_ips.contains(&ends[1])
            && (ends.iter()).all(|&ip| port_of(ip).is_some() || cluster.pod_at(ip).is_none());
        ensure!(
            !is_decided_in_this_zone || cluster.allows(probe) == (traced.fate != "dropped"),
            "the policies say otherwise: {traced}"
        );
        Ok(traced)
    };
    probes.into_iter().map(trace).collect()
}
