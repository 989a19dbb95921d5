//! Random policies, pods and label changes, against an evaluator that shares no code with the product.

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, With, key_of};
use ovnkube_e2e::policy::random::Generator;
use ovnkube_e2e::policy::{Evaluator, Probe};
use ovnkube_e2e::{ControlPlane, Kind, Tracer, Verdict};
use serde_json::json;

use super::explain::explain;
use crate::expect::addresses_of;
use crate::sample_cluster::{self, number_from_env};

const NAMESPACES: [&str; 3] = ["x", "y", "z"];
const PODS: usize = 9;
const POLICIES: usize = 6;
const PROBES_A_ROUND: usize = 100;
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
    if plane.api.find(Kind::NETWORK_POLICY, key)?.is_none() {
        return plane
            .api
            .create(&objects::network_policy(key, spec))
            .map(drop);
    }
    let mut patch = json!({"spec": spec});
    for field in ["matchLabels", "matchExpressions"] {
        // Indexing sets a missing field to null, so that the merge patch removes the old value.
        let _ = &mut patch["spec"]["podSelector"][field];
    }
    plane.api.patch(Kind::NETWORK_POLICY, key, &patch).map(drop)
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
        None => trace.text.contains(r#"inport="rtoj-GR_"#),
    };
    ensure!(
        passed || trace.verdict == Verdict::Dropped,
        "{probe:?} went astray:\n{}",
        trace.text
    );
    Ok((passed, trace.text))
}

#[test]
fn ovn_and_explain_agree_with_the_evaluator_on_every_probe() -> Result<()> {
    let rounds = number_from_env("OVNKUBE_POLICY_PROBES", 600_usize)?.div_ceil(PROBES_A_ROUND);
    let mut generator = Generator(fastrand::Rng::with_seed(number_from_env(
        "OVNKUBE_POLICY_SEED",
        1,
    )?));
    let plane = ControlPlane::with_northd()?;
    let _controller = sample_cluster::start(&plane, &[])?;
    plane.add_node(0)?;
    plane.add_node(1)?;
    for name in NAMESPACES {
        let labels = json!({"metadata": {"labels": generator.labels()}});
        plane.api.create(&objects::namespace(name).with(labels))?;
    }
    (0..PODS).try_for_each(|index| add_pod(&plane, &mut generator, &key("pod", index)))?;
    (0..POLICIES)
        .try_for_each(|index| put_policy(&plane, &mut generator, &key("policy", index)))?;

    let mut allowed = 0;
    for round in 0..rounds {
        (0..8).try_for_each(|_| change_something(&plane, &mut generator))?;
        sample_cluster::converge(&plane)?;
        let (cluster, mut tracer) = (
            Evaluator::of(&plane.api)?,
            plane.ovn.tracer(PROBES_A_ROUND)?,
        );
        for number in 0..PROBES_A_ROUND {
            let probe = generator.probe(&cluster);
            let wanted = cluster.allows(probe);
            allowed += usize::from(wanted);
            let (passed, trace) = passes(&mut tracer, &cluster, probe)?;
            ensure!(
                passed == wanted,
                "round {round}: OVN says {passed} to {probe:?} under {}\n{trace}",
                json!(cluster.policies)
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
                    json!(cluster.policies)
                );
            }
        }
    }
    let probes = rounds * PROBES_A_ROUND;
    println!("{probes} probes in {rounds} rounds, {allowed} allowed, no disagreement");
    ensure!(
        (probes / 5..probes * 4 / 5).contains(&allowed),
        "too lopsided to prove much"
    );
    Ok(())
}
