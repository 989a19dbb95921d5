//! Random MultiNetworkPolicies, against the evaluator of NetworkPolicy.

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, With, key_of};
use ovnkube_e2e::policy::Evaluator;
use ovnkube_e2e::policy::random::Generator;
use ovnkube_e2e::{ControlPlane, Kind, Verdict};
use serde_json::json;

use super::{FLAGS, SHARED, address_on, attached_pod, layer2, with_two_nodes};
use crate::policy::explain::explain;
use crate::sample_cluster;

const NAMESPACES: [&str; 3] = ["x", "y", "z"];
const ROUNDS: usize = 2;
const PROBES_A_ROUND: usize = 100;
const EXPLAINED_A_ROUND: usize = 6;

#[test]
fn ovn_and_explain_agree_with_the_evaluator_on_multi_network_policies() -> Result<()> {
    let plane = with_two_nodes(ControlPlane::with_northd()?)?;
    let (api, mut generator) = (&plane.api, Generator(fastrand::Rng::with_seed(1)));
    let _controller = sample_cluster::start(&plane, &FLAGS)?;
    let network = layer2("Secondary", &["10.6.0.0/24", "fd06::/64"]);
    api.put_spec(
        SHARED,
        "net",
        json!({"namespaceSelector": {}, "network": network}),
    )?;
    for name in NAMESPACES {
        api.create(
            &objects::namespace(name).with(json!({"metadata": {"labels": generator.labels()}})),
        )?;
        // A NetworkPolicy has no say on a secondary network.
        api.create(&objects::network_policy(
            &format!("{name}/shut"),
            json!({"podSelector": {}}),
        ))?;
        for index in 0..3 {
            let key = format!("{name}/pod{index}");
            let mut pod = attached_pod(&key, generator.pick(&["node0", "node1"]), "net");
            pod["spec"]["containers"][0]["ports"] = generator.named_ports();
            api.create(&pod.with(json!({"metadata": {"labels": generator.labels()}})))?;
            address_on(&plane, &key, &format!("{name}/net"))?;
        }
    }
    let mut allowed = 0;
    for round in 0..ROUNDS {
        let mut cluster = Evaluator::on_network(api, "net")?;
        cluster.policies.clear();
        for (index, namespace) in NAMESPACES.iter().cycle().take(5).enumerate() {
            let (key, spec) = (
                format!("{namespace}/p{index}"),
                generator.policy(&cluster, &NAMESPACES),
            );
            // The API server fills in the defaults of a NetworkPolicy, and of no MultiNetworkPolicy.
            cluster
                .policies
                .push(api.put_spec(Kind::NETWORK_POLICY, &key, spec.clone())?);
            api.delete(Kind::NETWORK_POLICY, &key)?;
            api.put_spec(Kind::MULTI_NETWORK_POLICY, &key, spec)?;
            api.annotate(
                Kind::MULTI_NETWORK_POLICY,
                &key,
                "k8s.v1.cni.cncf.io/policy-for",
                Some("net"),
            )?;
        }
        sample_cluster::converge_with(&plane, &FLAGS)?;
        let port = |address| {
            let key = key_of(cluster.pod_at(address)?);
            let (namespace, name) = key.split_once('/')?;
            Some(format!("{namespace}.net_{namespace}_{name}"))
        };
        let between_pods = std::iter::repeat_with(|| generator.probe(&cluster))
            .filter_map(|probe| Some((probe, port(probe.source)?, port(probe.destination.ip())?)));
        let mut tracer = plane.ovn.tracer(PROBES_A_ROUND)?;
        for (number, (probe, from, to)) in between_pods.take(PROBES_A_ROUND).enumerate() {
            let (is_allowed, trace) = (cluster.allows(probe), tracer.send(&from, probe)?);
            allowed += usize::from(is_allowed);
            let wanted = if is_allowed {
                Verdict::to(&to)
            } else {
                Verdict::Dropped
            };
            let policies = || json!(cluster.policies);
            ensure!(
                trace.verdict == wanted,
                "round {round}: {probe:?} under {}\n{}",
                policies(),
                trace.text
            );
            if number < EXPLAINED_A_ROUND {
                let (address, port) = (probe.destination.ip(), probe.destination.port());
                let question = format!(
                    "{} {address} -p {port}/{} --network x/net",
                    probe.source, probe.protocol
                );
                let (status, answer) = explain(&plane, &format!("{question} {}", FLAGS.join(" ")))?;
                ensure!(
                    status == i32::from(!is_allowed),
                    "explain says {answer:#} under {}",
                    policies()
                );
            }
        }
    }
    let probes = ROUNDS * PROBES_A_ROUND;
    ensure!(
        (probes / 8..probes * 7 / 8).contains(&allowed),
        "{allowed} allowed is too lopsided to prove much"
    );
    Ok(())
}
