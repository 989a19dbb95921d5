//! What must never be reached. Each target is first shown to answer somebody who may call it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{PORT, Protocol, is_timeout};
use ovnkube_e2e::objects::{With, named};
use ovnkube_e2e::{Kind, eventually, side_by_side};
use serde_json::json;

use super::scene::{Calls, GENEVE_PORT, Scene, Tenant};

/// The addresses to which a host translates the tenant's node ports.
fn masquerade_addresses(scene: &Scene, tenant: &Tenant) -> Result<[IpAddr; 2]> {
    let definition =
        (scene.lab.api()?).get(Kind::ATTACHMENT_DEFINITION, &tenant.namespace.key("own"))?;
    let id = definition["metadata"]["annotations"]["k8s.ovn.org/network-id"].as_str();
    let offset = 10 + 2 * id.context("the network has no id")?.parse::<u16>()?;
    let [high, low] = offset.to_be_bytes();
    let v6 = Ipv6Addr::new(0xfd69, 0, 0, 0, 0, 0, 0, offset);
    Ok([Ipv4Addr::new(169, 254, high, low).into(), v6.into()])
}

/// The calls that a tenant's pods can try through their host.
fn add_calls_from_tenants<'a>(scene: &'a Scene, calls: &mut Calls<'a>) -> Result<()> {
    let (plain, plain_service) = (&scene.plain, (&scene.plain_service.cluster_ips[..], 80));
    calls.answered(
        "a default pod",
        &scene.n2.netns,
        (&plain.ips, PORT),
        &plain.name,
    );
    calls.answered(
        "a default Service",
        &plain.netns,
        plain_service,
        &plain.name,
    );
    for tenant in &scene.tenants {
        // The client sends these to its own router, and `web` through its locked port.
        let gateways = tenant.client.netns.sh(
            "for family in -4 -6; do ip $family route show default dev ovn-udn1 | grep -v fe80 | cut -d' ' -f3; done",
        )?;
        for (ip, via) in plain.ips.iter().zip(gateways.lines()) {
            (tenant.client.netns).sh(&format!("ip route replace {ip} via {via} dev ovn-udn1"))?;
        }
        for pod in [&tenant.web, &tenant.client] {
            let what = |to| format!("{} to {to}", pod.name);
            calls.unanswered(&what("a default pod"), &pod.netns, (&plain.ips, PORT));
            calls.unanswered(&what("a default Service"), &pod.netns, plain_service);
        }
        for other in (scene.tenants.iter()).filter(|it| it.web.name != tenant.web.name) {
            let (from, what) = (&tenant.web.netns, |to| {
                format!("{} to {}'s {to}", tenant.web.name, other.web.name)
            });
            for service in [&other.everywhere, &other.local, &other.direct] {
                calls.unanswered(&what("cluster IP"), from, (&service.cluster_ips, 80));
            }
            let masquerade = masquerade_addresses(scene, other)?;
            calls.unanswered(
                &what("masquerade address"),
                from,
                (&masquerade, other.everywhere.node_port),
            );
            calls.unanswered(&what("locked port"), from, (&other.web.ips, PORT));
        }
    }
    Ok(())
}

pub fn nothing_crosses_between_networks(scene: &Scene) -> Result<()> {
    let Scene {
        n1, n2, ext, plain, ..
    } = scene;
    let mut calls = Calls::default();
    add_calls_from_tenants(scene, &mut calls)?;
    for tenant in &scene.tenants {
        let (web, client) = (&tenant.web, &tenant.client);
        for service in [&tenant.everywhere, &tenant.local, &tenant.direct] {
            calls.answered(
                "its own Service",
                &client.netns,
                (&service.cluster_ips, 80),
                &web.name,
            );
            for (who, from) in [
                ("a default pod", &plain.netns),
                ("n1", &n1.netns),
                ("ext", &ext.netns),
            ] {
                let what = format!("{who} to {}'s cluster IP", web.name);
                calls.unanswered(&what, from, (&service.cluster_ips, 80));
            }
        }
        let (masquerade, port) = (
            masquerade_addresses(scene, tenant)?,
            tenant.everywhere.node_port,
        );
        calls.answered("its node port", &ext.netns, (&n1.ips, port), &web.name);
        for from in [&plain.netns, &ext.netns] {
            calls.unanswered("a masquerade address", from, (&masquerade, port));
        }
        // Only its own node may call a locked port, and only where the pod has a probe.
        calls.unanswered("a locked port from a pod", &plain.netns, (&web.ips, PORT));
        calls.unanswered(
            "a locked port from another node",
            &n2.netns,
            (&web.ips, PORT),
        );
        calls.unanswered(
            "a locked port with no probe",
            &n2.netns,
            (&client.ips, PORT),
        );
    }
    calls.make()?;

    let udp = Protocol::Udp;
    side_by_side(&ext.ips, |&ip| {
        ext.netns.reach(udp, (ip, GENEVE_PORT))?;
        let outcome = scene.tenants[0].web.netns.ask(udp, (ip, GENEVE_PORT));
        let is_lost = outcome.as_ref().is_err_and(is_timeout);
        ensure!(
            is_lost,
            "a tenant's call to the tunnels' port gave {outcome:?}"
        );
        Ok(())
    })
}

/// The agents must have been stopped.
pub fn it_holds_with_no_agent_and_no_rules(scene: &Scene) -> Result<()> {
    super::traffic::pods_reach_each_other_and_the_outside(scene)?;
    for node in scene.lab.nodes() {
        node.sh(
            "nft delete table inet ovnkube-rs-tenants; nft delete table inet ovnkube-rs-management",
        )?;
    }
    let mut calls = Calls::default();
    add_calls_from_tenants(scene, &mut calls)?;
    calls.make()
}

/// `ext` stands in for a node, since a real endpoint answers nothing either way.
pub fn no_default_pod_reaches_a_tunnel_endpoint(scene: &Scene) -> Result<()> {
    let (Scene { plain, ext, .. }, api) = (scene, scene.lab.api()?);
    let is_served = || {
        let mut ips = ext.ips.iter();
        ips.try_for_each(|&ip| {
            plain
                .netns
                .reach(Protocol::Udp, (ip, GENEVE_PORT))
                .map(drop)
        })
    };
    is_served()?;
    let annotations = json!({"k8s.ovn.org/node-encap-ips": json!(ext.ips).to_string()});
    api.create(
        &named(Kind::NODE, "endpoint").with(json!({"metadata": {"annotations": annotations}})),
    )?;
    side_by_side(&ext.ips, |&ip| {
        eventually("the tunnel endpoint to be out of reach", || {
            let outcome = plain.netns.ask(Protocol::Udp, (ip, GENEVE_PORT));
            ensure!(outcome.as_ref().is_err_and(is_timeout), "{outcome:?}");
            Ok(())
        })?;
        plain.netns.reach(Protocol::Udp, (ip, PORT)).map(drop)
    })?;
    api.delete(Kind::NODE, "endpoint")?;
    is_served()
}
