//! ClusterIP Services as pods see them, with the EndpointSlices that Kubernetes itself writes.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use ovnkube_e2e::lab::{Lab, Pod, Protocol};
use ovnkube_e2e::{eventually, eventually_eq};

/// Each protocol, cluster IP and port at which a Service can be called.
fn frontends(cluster_ips: &[IpAddr]) -> impl Iterator<Item = (Protocol, (IpAddr, u16))> {
    assert!(!cluster_ips.is_empty());
    cluster_ips
        .iter()
        .flat_map(|&ip| [(Protocol::Tcp, (ip, 80)), (Protocol::Udp, (ip, 80))])
}

/// Waits until 32 calls in a row are answered by exactly `backends`, at every frontend.
fn wait_for_backends(client: &Pod, cluster_ips: &[IpAddr], backends: &[&str]) -> Result<()> {
    let backends: BTreeSet<_> = backends.iter().map(|&name| name.to_owned()).collect();
    frontends(cluster_ips).try_for_each(|(protocol, to)| {
        eventually_eq("the backends to answer", backends.clone(), || {
            (0..32)
                .map(|_| Ok(client.netns.ask(protocol, to)?.server))
                .collect::<Result<BTreeSet<_>>>()
        })
    })
}

#[test]
fn calls_spread_over_the_backends_and_keep_the_clients_address() -> Result<()> {
    let lab = Lab::shared()?;
    let ns = lab.namespace("spread")?;
    let cluster_ips = ns.expose(&ns.service("web"))?;
    let [client, near, _far] = ns.run([
        ns.pod("client", "n1"),
        ns.pod("web-near", "n1"),
        ns.pod("web-far", "n2"),
    ])?;
    assert_eq!(cluster_ips.len(), client.ips.len());
    wait_for_backends(&client, &cluster_ips, &["web-near", "web-far"])?;
    for (protocol, to) in frontends(&cluster_ips) {
        assert!(
            client
                .ips
                .contains(&client.netns.reach(protocol, to)?.client)
        );
    }

    ns.delete(&near)?;
    wait_for_backends(&client, &cluster_ips, &["web-far"])
}

#[test]
fn a_pod_reaches_itself_through_its_service() -> Result<()> {
    let lab = Lab::shared()?;
    let ns = lab.namespace("hairpin")?;
    for pod in ns.run([ns.pod("one", "n1"), ns.pod("two", "n2")])? {
        for (protocol, to) in frontends(&ns.expose(&ns.service(&pod.name))?) {
            let answer = pod.netns.reach(protocol, to)?;
            assert_eq!(answer.server, pod.name);
            // The source must be translated: a pod would answer its own address directly, and the
            // reply would miss the reverse NAT.
            assert!(!pod.ips.contains(&answer.client), "{answer:?}");
        }
    }
    Ok(())
}

#[test]
fn a_service_with_no_backend_refuses_until_it_has_one() -> Result<()> {
    let lab = Lab::shared()?;
    let ns = lab.namespace("empty")?;
    let cluster_ips = ns.expose(&ns.service("web"))?;
    let [client] = ns.run([ns.pod("client", "n1")])?;
    let wait_for_refusals = || {
        frontends(&cluster_ips).try_for_each(|(protocol, to)| {
            eventually("a refusal", || client.netns.ensure_refused(protocol, to))
        })
    };
    wait_for_refusals()?;

    let [web] = ns.run([ns.pod("web", "n2")])?;
    wait_for_backends(&client, &cluster_ips, &["web"])?;

    ns.delete(&web)?;
    wait_for_refusals()
}
