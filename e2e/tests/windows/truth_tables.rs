//! Random policies of every kind, as the stand-in judges their ACLs, against an evaluator that shares
//! no code with the product.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Result, bail, ensure};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::policy::random::Generator;
use ovnkube_e2e::policy::{Evaluator, Probe};
use ovnkube_e2e::{Api, Kind, eventually};
use serde_json::json;

use crate::acl::{Acls, Direction, Packet};
use crate::cluster::NODE;
use crate::machine::Machine;

const NAMESPACES: [&str; 3] = ["x", "y", "z"];
const PODS: u8 = 6;
const PROBES_A_ROUND: usize = 300;
const CUSTOM_KINDS: [Kind; 4] = [
    Kind::ADMIN_POLICY,
    Kind::BASELINE_POLICY,
    Kind::CLUSTER_POLICY,
    Kind::EGRESS_FIREWALL,
];
/// A port from each range that the generator's ports can tell apart.
const EVERY_KIND_OF_PORT: [u16; 9] = [1, 2, 80, 81, 82, 83, 8080, 8081, 65535];

fn key(prefix: &str, index: u8) -> String {
    let namespace = NAMESPACES[usize::from(index) % NAMESPACES.len()];
    format!("{namespace}/{prefix}{index}")
}

fn number_from_env(name: &str, default: u64) -> Result<u64> {
    Ok(std::env::var(name).map_or(Ok(default), |text| text.parse())?)
}

fn change_something(api: &Api, generator: &mut Generator) -> Result<()> {
    let relabel = json!({"metadata": {"labels": generator.labels()}});
    let cluster = Evaluator::of(api)?;
    let (kind, index) = (generator.pick(&CUSTOM_KINDS), generator.0.u8(..PODS));
    let (kind, key, spec) = match (generator.0.u8(..12), kind) {
        (0, _) => {
            return (api.patch(Kind::NAMESPACE, generator.pick(&NAMESPACES), &relabel)).map(drop);
        }
        (1, _) => return api.patch(Kind::POD, &key("pod", index), &relabel).map(drop),
        (2, _) => return api.patch(Kind::NODE, "node1", &relabel).map(drop),
        (3..7, _) => {
            let spec = generator.policy(&cluster, &NAMESPACES);
            (Kind::NETWORK_POLICY, key("policy", index), spec)
        }
        (_, Kind::EGRESS_FIREWALL) => {
            let key = format!("{}/default", generator.pick(&NAMESPACES));
            (kind, key, generator.firewall(&cluster))
        }
        _ => {
            let name = match kind {
                Kind::BASELINE_POLICY => "default",
                _ => generator.pick(&["p", "q"]),
            };
            (
                kind,
                name.to_owned(),
                generator.admin_policy(kind, &cluster),
            )
        }
    };
    match generator.0.u8(..4) {
        0 if api.find(kind, &key)?.is_some() => api.delete(kind, &key),
        _ => api.put_spec(kind, &key, spec).map(drop),
    }
}

/// Windows matches no SCTP port, so SCTP passes only where every port is allowed.
fn should_pass(cluster: &Evaluator, probe: Probe) -> bool {
    let allows_port = |port| {
        let destination = SocketAddr::new(probe.destination.ip(), port);
        cluster.allows(Probe {
            destination,
            ..probe
        })
    };
    match probe.protocol {
        "sctp" => EVERY_KIND_OF_PORT.into_iter().all(allows_port),
        _ => cluster.allows(probe),
    }
}

fn passes(endpoints: &BTreeMap<Ipv4Addr, Acls>, probe: Probe) -> Result<bool> {
    let (IpAddr::V4(from), SocketAddr::V4(to)) = (probe.source, probe.destination) else {
        bail!("{probe:?} is not IPv4");
    };
    let (from, to) = ((from, 50_000), (*to.ip(), to.port()));
    let protocol = match probe.protocol {
        "tcp" => 6,
        "udp" => 17,
        _ => 132,
    };
    let ends = [(Direction::Out, from, to), (Direction::In, to, from)];
    Ok(ends.into_iter().all(|(direction, local, remote)| {
        let packet = Packet {
            direction,
            protocol,
            local,
            remote,
        };
        endpoints.get(&local.0).is_none_or(|it| it.allow(packet))
    }))
}

#[test]
fn the_acls_agree_with_the_evaluator_on_every_tier_and_the_firewall() -> Result<()> {
    let probes = usize::try_from(number_from_env("OVNKUBE_POLICY_PROBES", 3000)?)?;
    let seed = number_from_env("OVNKUBE_POLICY_SEED", 1)?;
    let mut generator = Generator(fastrand::Rng::with_seed(seed));
    let machine = Machine::start()?;
    let api = &machine.cluster.plane.api;
    api.install_crds(&CUSTOM_KINDS)?;
    machine.cluster.add_linux_node(1)?;
    for name in NAMESPACES {
        let labels = json!({"metadata": {"labels": generator.labels()}});
        api.create(&objects::namespace(name).with(labels))?;
    }
    let flags = ["--enable-admin-network-policy", "--enable-egress-firewall"];
    let _agent = machine.start_agent(&flags)?;
    for index in 0..PODS {
        let mut pod = objects::pod(&key("pod", index), NODE);
        pod["spec"]["containers"][0]["ports"] = generator.named_ports();
        let pod = pod.with(json!({"metadata": {"labels": generator.labels()}}));
        // Some addresses are adjacent, so that ranges both merge and split.
        let address = Ipv4Addr::new(10, 128, 2, 21 + index + index / 3);
        machine.cluster.add_addressed(pod, address)?;
        machine.succeeds("ADD", &key("pod", index), index + 1, json!({}))?;
    }

    let (rounds, mut allowed) = (probes.div_ceil(PROBES_A_ROUND), 0);
    for round in 0..rounds {
        (0..6).try_for_each(|_| change_something(api, &mut generator))?;
        let cluster = Evaluator::of(api)?;
        let probes = std::iter::repeat_with(|| generator.probe_or_one_to_a_node(&cluster));
        let probes = probes.filter(|it| it.source.is_ipv4()).take(PROBES_A_ROUND);
        let wanted = Vec::from_iter(probes.map(|probe| (probe, should_pass(&cluster, probe))));
        allowed += wanted.iter().filter(|(_, passes)| *passes).count();
        eventually(&format!("the ACLs of round {round}"), || {
            let (state, mut endpoints) = (machine.state()?, BTreeMap::new());
            for address in state.addresses(0) {
                let acls = Acls::read(&state.endpoint(&address)?["Policies"]);
                endpoints.insert(address.parse()?, acls.map_err(anyhow::Error::msg)?);
            }
            for &(probe, should_pass) in &wanted {
                ensure!(
                    passes(&endpoints, probe)? == should_pass,
                    "the evaluator says {should_pass} to {probe:?} under {}",
                    json!([cluster.policies, cluster.admin_policies, cluster.firewalls])
                );
            }
            Ok(())
        })?;
    }
    let probes = rounds * PROBES_A_ROUND;
    println!("{probes} probes in {rounds} rounds, {allowed} allowed, no disagreement");
    ensure!(
        (probes / 5..probes * 4 / 5).contains(&allowed),
        "too lopsided to prove much"
    );
    Ok(())
}
