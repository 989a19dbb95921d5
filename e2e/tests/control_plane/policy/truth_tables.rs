//! Random policies, pods and label changes, against an evaluator that shares no code with the product.

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, With, key_of};
use ovnkube_e2e::policy::random::Generator;
use ovnkube_e2e::policy::{Evaluator, Probe};
use ovnkube_e2e::{ControlPlane, Kind, Tracer, Verdict};
use serde_json::json;

use super::explain::explain;
use super::{ADMIN_FLAGS, ADMIN_KINDS};
use crate::expect::addresses_of;
use crate::sample_cluster::{self, number_from_env};

const NAMESPACES: [&str; 3] = ["x", "y", "z"];
const PODS: usize = 9;
const POLICIES: usize = 6;
const FEWEST_PROBES_A_ROUND: usize = 100;
/// Each round starts a controller and a database, which takes longer than its probes.
const MOST_ROUNDS: usize = 200;
/// How many of each round's probes are also checked with `explain`.
const EXPLAINED_A_ROUND: usize = 8;

fn key(prefix: &str, index: usize) -> String {
    format!("{}/{prefix}{index}", NAMESPACES[index % NAMESPACES.len()])
}

fn add_pod(plane: &ControlPlane, generator: &mut Generator, key: &str) -> Result<()> {
    let mut pod = objects::pod(key, generator.pick(&["node0", "node1"]));
    pod["spec"]["containers"][0]["ports"] = generator.named_ports();
    plane
        .api
        .create(&pod.with(json!({"metadata": {"labels": generator.labels()}})))?;
    addresses_of(plane, key).map(drop)
}

fn put_policy(plane: &ControlPlane, generator: &mut Generator, key: &str) -> Result<()> {
    let spec = generator.policy(&Evaluator::of(&plane.api)?, &NAMESPACES);
    plane
        .api
        .put_spec(Kind::NETWORK_POLICY, key, spec)
        .map(drop)
}

/// Changes an admin policy, a firewall or a node's labels.
fn change_something_of_an_admin(plane: &ControlPlane, generator: &mut Generator) -> Result<()> {
    let (api, kind) = (&plane.api, generator.pick(&ADMIN_KINDS));
    let key = match kind {
        Kind::BASELINE_POLICY => "default".to_owned(),
        Kind::EGRESS_FIREWALL => format!("{}/default", generator.pick(&NAMESPACES)),
        _ => generator.pick(&["p", "q", "r"]).to_owned(),
    };
    let cluster = Evaluator::of(api)?;
    match (generator.0.u8(..6), kind) {
        (0, _) => {
            let relabel = json!({"metadata": {"labels": generator.labels()}});
            api.patch(Kind::NODE, generator.pick(&["node0", "node1"]), &relabel)
                .map(drop)
        }
        (1, _) if api.find(kind, &key)?.is_some() => api.delete(kind, &key),
        (_, Kind::EGRESS_FIREWALL) => api
            .put_spec(kind, &key, generator.firewall(&cluster))
            .map(drop),
        _ => api
            .put_spec(kind, &key, generator.admin_policy(kind, &cluster))
            .map(drop),
    }
}

fn change_something(plane: &ControlPlane, generator: &mut Generator) -> Result<()> {
    let (pod, policy) = (
        key("pod", generator.0.usize(..PODS)),
        key("policy", generator.0.usize(..POLICIES)),
    );
    let relabel = json!({"metadata": {"labels": generator.labels()}});
    match generator.0.u8(..8) {
        0 => plane
            .api
            .patch(Kind::NAMESPACE, generator.pick(&NAMESPACES), &relabel)
            .map(drop),
        1 | 2 => plane.api.patch(Kind::POD, &pod, &relabel).map(drop),
        3 => {
            plane.api.delete(Kind::POD, &pod)?;
            add_pod(plane, generator, &pod)
        }
        4 if plane.api.find(Kind::NETWORK_POLICY, &policy)?.is_some() => {
            plane.api.delete(Kind::NETWORK_POLICY, &policy)
        }
        _ => put_policy(plane, generator, &policy),
    }
}

/// Whether OVN lets the probe through. An outside source enters through a management port.
fn passes(tracer: &mut Tracer, cluster: &Evaluator, probe: Probe) -> Result<(bool, String)> {
    let port = |address| {
        cluster
            .pod_at(address)
            .map(|pod| key_of(pod).replace('/', "_"))
    };
    let trace = tracer.send(&port(probe.source).unwrap_or("k8s-node0".to_owned()), probe)?;
    let passed = match port(probe.destination.ip()) {
        Some(port) => trace.verdict == Verdict::to(&port),
        // A pod reaches its own node through the management port.
        None => {
            trace.text.contains(r#"inport="rtoj-GR_"#)
                || matches!(&trace.verdict, Verdict::Delivered(port) if port.starts_with("k8s-"))
        }
    };
    ensure!(
        passed || trace.verdict == Verdict::Dropped,
        "{probe:?} went astray:\n{}",
        trace.text
    );
    Ok((passed, trace.text))
}

#[test]
fn ovn_and_explain_agree_with_the_evaluator_on_network_policies() -> Result<()> {
    compare_with_the_evaluator(&[])
}

#[test]
fn ovn_and_explain_agree_with_the_evaluator_on_every_tier_and_the_firewall() -> Result<()> {
    compare_with_the_evaluator(&ADMIN_FLAGS)
}

fn compare_with_the_evaluator(flags: &[&str]) -> Result<()> {
    let wanted_probes = number_from_env("OVNKUBE_POLICY_PROBES", 600_usize)?;
    let probes_a_round = FEWEST_PROBES_A_ROUND.max(wanted_probes / MOST_ROUNDS);
    let rounds = wanted_probes.div_ceil(probes_a_round);
    let mut generator = Generator(fastrand::Rng::with_seed(number_from_env(
        "OVNKUBE_POLICY_SEED",
        1,
    )?));
    let plane = ControlPlane::with_northd()?;
    let has_admins = !flags.is_empty();
    if has_admins {
        plane.api.install_crds(&ADMIN_KINDS)?;
    }
    let _controller = sample_cluster::start(&plane, flags)?;
    plane.add_node(0)?;
    plane.add_node(1)?;
    for name in NAMESPACES {
        let labels = json!({"metadata": {"labels": generator.labels()}});
        plane.api.create(&objects::namespace(name).with(labels))?;
    }
    (0..PODS).try_for_each(|index| add_pod(&plane, &mut generator, &key("pod", index)))?;
    // Fewer NetworkPolicies leave more to the baseline tier.
    (0..if has_admins { 1 } else { POLICIES })
        .try_for_each(|index| put_policy(&plane, &mut generator, &key("policy", index)))?;

    let mut allowed = 0;
    for round in 0..rounds {
        (0..8).try_for_each(|_| change_something(&plane, &mut generator))?;
        for _ in (0..12).filter(|_| has_admins) {
            change_something_of_an_admin(&plane, &mut generator)?;
        }
        sample_cluster::converge_with(&plane, flags)?;
        let (cluster, mut tracer) = (
            Evaluator::of(&plane.api)?,
            plane.ovn.tracer(probes_a_round)?,
        );
        for number in 0..probes_a_round {
            let probe = generator.probe_or_one_to_a_node(&cluster);
            let wanted = cluster.allows(probe);
            allowed += usize::from(wanted);
            let (passed, trace) = passes(&mut tracer, &cluster, probe)?;
            ensure!(
                passed == wanted,
                "round {round}: OVN says {passed} to {probe:?} under {}\n{trace}",
                json!([
                    &cluster.policies,
                    &cluster.admin_policies,
                    &cluster.firewalls
                ])
            );
            if number < EXPLAINED_A_ROUND {
                let Probe {
                    source,
                    destination,
                    protocol,
                } = probe;
                let (status, answer) = explain(
                    &plane,
                    &format!(
                        "{source} {} -p {}/{protocol}",
                        destination.ip(),
                        destination.port()
                    ),
                )?;
                ensure!(
                    status == i32::from(!wanted),
                    "round {round}: explain says {answer:#} under {}",
                    json!([
                        &cluster.policies,
                        &cluster.admin_policies,
                        &cluster.firewalls
                    ])
                );
            }
        }
    }
    let probes = rounds * probes_a_round;
    println!("{probes} probes in {rounds} rounds, {allowed} allowed, no disagreement");
    ensure!(
        (probes / 5..probes * 4 / 5).contains(&allowed),
        "too lopsided to prove much"
    );
    Ok(())
}
