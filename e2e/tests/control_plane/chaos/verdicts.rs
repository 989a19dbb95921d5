//! Checks that a southbound database that has been through faults treats packets as a fresh one
//! does.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::key_of;
use ovnkube_e2e::policy::Probe;
use ovnkube_e2e::recording::Traced;
use ovnkube_e2e::{ControlPlane, Kind, Ovn};

use super::tenants;
use crate::expect::addresses_of;

/// Traces from every pod to every pod, every Service and the outside, and returns the number of
/// traces.
pub fn compare(plane: &ControlPlane, fresh: &Ovn) -> Result<usize> {
    let (mut probes, of_tenants) = (probes(plane)?, tenants::probes(plane)?);
    probes.extend(of_tenants.iter().map(|it| (it.port.clone(), it.probe)));
    let mut tracers = [plane.ovn.tracer(probes.len())?, fresh.tracer(probes.len())?];
    let mut fates = BTreeSet::new();
    for (port, probe) in &probes {
        let found = Traced::by(&mut tracers[0], port, *probe)?;
        let wanted = Traced::by(&mut tracers[1], port, *probe)?.fate;
        ensure!(found.fate == wanted, "{found}, and not {wanted}");
        let mut known = of_tenants.iter();
        let known = known.find(|it| it.port == *port && it.probe.destination == probe.destination);
        ensure!(
            known.is_none_or(|it| tenants::allows(it, &wanted)),
            "{found}, and not {known:?}"
        );
        fates.insert(wanted);
    }
    for fate in ["guarded_db", "dropped", "gateway"] {
        ensure!(fates.contains(fate), "no packet's fate was {fate}");
    }
    Ok(probes.len())
}

fn probes(plane: &ControlPlane) -> Result<Vec<(String, Probe)>> {
    let mut sources = Vec::new();
    let mut destinations: Vec<SocketAddr> = vec!["198.51.100.1:80".parse()?];
    for pod in plane
        .api
        .list(Kind::POD)?
        .into_iter()
        .filter(|it| !tenants::owns(it))
    {
        for address in addresses_of(plane, &key_of(&pod))? {
            let ip: IpAddr = address.parse()?;
            sources.push((key_of(&pod).replace('/', "_"), ip));
            destinations.push((ip, 8080).into());
        }
    }
    for service in plane.api.list(Kind::SERVICE)? {
        let ip = service["spec"]["clusterIP"].as_str().unwrap_or_default();
        destinations.push((ip.parse::<IpAddr>()?, 80).into());
    }
    let mut probes = Vec::new();
    for (port, source) in sources {
        let others = destinations.iter().filter(|to| to.ip() != source);
        for &destination in others.filter(|to| to.is_ipv4() == source.is_ipv4()) {
            let probe = Probe {
                source,
                destination,
                protocol: "tcp",
            };
            probes.push((port.clone(), probe));
        }
    }
    Ok(probes)
}
