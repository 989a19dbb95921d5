//! Objects that would expand past a limit, beside ordinary ones, under a memory cap.

use std::time::Instant;

use anyhow::Result;
use ovnkube_e2e::objects::{self, With, app, network_policy};
use ovnkube_e2e::{ControlPlane, Kind, Usage, Verdict, eventually_eq};
use serde_json::{Value, json};

use crate::expect::{addresses_of, wait_for_event};
use crate::policy::explain::explain;
use crate::sample_cluster::{GATEWAY, allow, labelled_pod};

/// 512 MiB of address space, much of which is the program's code and its threads' stacks.
const CAP: [&str; 2] = ["prlimit", "--as=536870912"];

fn many(count: usize, item: impl Fn(usize) -> Value) -> Value {
    (0..count).map(item).collect()
}

fn expect(
    plane: &ControlPlane,
    from: &str,
    to: &str,
    options: &[&str],
    verdict: Verdict,
) -> Result<()> {
    eventually_eq(&format!("{from} to {to}"), verdict, || {
        Ok(plane.ovn.connect(from, "tcp", to, options)?.verdict)
    })
}

/// A new pod, behind a new policy and a new Service, is reached by `tenant/caller`.
fn expect_others_served(plane: &ControlPlane, namespace: &str, cluster_ip: &str) -> Result<()> {
    let (api, key) = (&plane.api, format!("{namespace}/web"));
    api.create(&objects::namespace(namespace))?;
    api.create(&allow(&key, "caller"))?;
    api.create(&labelled_pod(&key, "node0", "web"))?;
    let backend = addresses_of(plane, &key)?.remove(0);
    api.create(&objects::service(&key, &[cluster_ip]))?;
    api.create(&objects::endpoint_slice(&key, "web", &[&backend]))?;
    let (vip, chosen) = (
        format!("{cluster_ip}:80"),
        format!("--lb-dst={backend}:8080"),
    );
    expect(
        plane,
        "tenant_caller",
        &vip,
        &[&chosen],
        Verdict::to(&format!("{namespace}_web")),
    )?;
    expect(
        plane,
        "tenant_caller",
        &format!("{backend}:81"),
        &[],
        Verdict::Dropped,
    )
}

#[test]
fn oversized_objects_are_refused_alone_under_a_memory_cap() -> Result<()> {
    let plane = ControlPlane::with_northd()?;
    let api = &plane.api;
    plane.add_node(0)?;
    let mut controller = plane.start_controller_under(&CAP, &GATEWAY)?;
    api.create(&objects::namespace("tenant"))?;
    for name in ["caller", "shut"] {
        api.create(&labelled_pod(&format!("tenant/{name}"), "node0", name))?;
    }
    let caller = format!("{}:8080", addresses_of(&plane, "tenant/caller")?[0]);
    expect(
        &plane,
        "tenant_shut",
        &caller,
        &[],
        Verdict::to("tenant_caller"),
    )?;
    let peak_before = Usage::of(&controller).peak_mebibytes()?;
    let cpu_before = Usage::of(&controller).cpu()?;

    // The policy's first rule would allow everything, if the policy were not refused.
    let peers = many(1500, |n| json!({"podSelector": app(&format!("a{n}"))}));
    let named = many(1500, |n| json!({"port": format!("p{n}")}));
    let spec = json!({"podSelector": app("shut"), "egress": [{}, {"to": peers, "ports": named}]});
    let ports = many(100, |n| json!({"name": format!("p{n}"), "port": 80 + n}));
    let outer = many(100, |n| format!("198.18.0.{n}").into());
    let service = objects::service("tenant/big", &["172.30.0.10"]);
    let addresses =
        Vec::from_iter((0..1000).map(|n| format!("10.129.{}.{}", n / 250, 3 + n % 250)));
    let slice = objects::endpoint_slice("tenant/big", "big", &addresses);
    api.create(&service.with(json!({"spec": {"ports": ports, "externalIPs": outer}})))?;
    api.create(&slice.with(json!({"ports": ports})))?;
    api.create(&network_policy("tenant/big", spec))?;
    let created = Instant::now();
    wait_for_event(
        &plane,
        Kind::NETWORK_POLICY,
        "tenant/big",
        "NetworkPolicyTooLarge",
    )?;
    wait_for_event(&plane, Kind::SERVICE, "tenant/big", "ServiceTooLarge")?;
    let usage = Usage::of(&controller);
    println!(
        "refused after {:?}, with {:?} of CPU; the peak went from {peak_before:.1} to {:.1} MiB",
        created.elapsed(),
        usage.cpu()?.saturating_sub(cpu_before),
        usage.peak_mebibytes()?
    );

    // The API server does not validate the node port of an ExternalName Service, and an invalid one
    // must not stall the watch.
    let ports = json!([{"port": 80, "nodePort": 99_999}]);
    let alias = json!({"spec": {"type": "ExternalName", "externalName": "example.invalid", "ports": ports}});
    api.create(&objects::named(Kind::SERVICE, "tenant/alias").with(alias))?;

    let expect_closed = || {
        expect(&plane, "tenant_shut", &caller, &[], Verdict::Dropped)?;
        expect(
            &plane,
            "tenant_caller",
            "172.30.0.10:80",
            &[],
            Verdict::Rejected,
        )
    };
    expect_others_served(&plane, "before", "172.30.0.11")?;
    expect_closed()?;
    for (question, status) in [
        ("tenant/shut tenant/caller -p 8080", 1),
        ("tenant/caller svc/tenant/big -p 80", 4),
    ] {
        let (found, answer) = explain(&plane, question)?;
        assert_eq!(found, status, "{answer:#}");
        assert!(
            answer["notes"].to_string().contains("too large"),
            "{answer:#}"
        );
    }

    controller.stop()?;
    controller.restart()?;
    expect_others_served(&plane, "after", "172.30.0.12")?;
    expect_closed()?;
    println!(
        "the second run's peak is {:.1} MiB",
        Usage::of(&controller).peak_mebibytes()?
    );
    controller.ensure_running()
}
