//! Policies of each kind, on a layer 3 and a layer 2 network, beside a tenant that has none.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{PORT, Protocol};
use ovnkube_e2e::objects::app;
use ovnkube_e2e::{Kind, eventually};
use serde_json::{Value, json};

use super::scene::Scene;
use super::traffic::reach_default_services;
use crate::policy::{Probe, expect};

pub fn each_kind_applies_on_its_tenants_network(scene: &Scene) -> Result<()> {
    let api = scene.lab.api()?;
    let subjects = [&scene.tenants[0], &scene.tenants[2]];
    let names = subjects.map(|it| it.namespace.name.as_str());
    let selector = json!({"matchExpressions": [
        {"key": "kubernetes.io/metadata.name", "operator": "In", "values": names},
    ]});

    // The verdicts are the subjects': from the client to `web`, to n1 and to ext, and from ext to `web`.
    let check = |what: &str, verdicts: [bool; 4]| {
        let mut probes = Vec::new();
        for tenant in &scene.tenants {
            let (client, web) = (&tenant.client.netns, tenant.web.primary_ips()?);
            let targets = [
                (client, &web, PORT),
                (client, &scene.n1.ips, PORT),
                (client, &scene.ext.ips, PORT),
                (&scene.ext.netns, &scene.n2.ips, tenant.everywhere.node_port),
            ];
            for ((from, ips, port), verdict) in targets.into_iter().zip(verdicts) {
                probes.extend(ips.iter().map(|&ip| Probe {
                    label: tenant.namespace.name.clone(),
                    from,
                    protocol: Protocol::Tcp,
                    to: SocketAddr::new(ip, port),
                    answered: verdict || !names.contains(&tenant.namespace.name.as_str()),
                }));
            }
        }
        expect(what, &probes)
    };
    let with = |kind: Kind, keys: &[String], spec: Value, verdicts| -> Result<()> {
        for key in keys {
            api.put_spec(kind, key, spec.clone())?;
        }
        check(kind.1, verdicts)?;
        for tenant in subjects {
            reach_default_services(&tenant.client.netns).with_context(|| kind.1.to_owned())?;
        }
        keys.iter().try_for_each(|key| api.delete(kind, key))
    };
    let (in_each, once) = (
        subjects.map(|it| it.namespace.key("default")),
        ["tenants".to_owned()],
    );

    let from_client =
        json!({"podSelector": app("web"), "ingress": [{"from": [{"podSelector": app("client")}]}]});
    with(
        Kind::NETWORK_POLICY,
        &in_each,
        from_client,
        [true, true, true, false],
    )?;
    let admin = json!({
        "priority": 1,
        "subject": {"namespaces": selector},
        "ingress": [{"action": "Deny", "from": [{"namespaces": selector}]}],
    });
    with(Kind::ADMIN_POLICY, &once, admin, [false, true, true, true])?;
    let deny =
        ["0.0.0.0/0", "::/0"].map(|cidr| json!({"type": "Deny", "to": {"cidrSelector": cidr}}));
    with(
        Kind::EGRESS_FIREWALL,
        &in_each,
        json!({"egress": deny}),
        [true, false, false, true],
    )?;
    // A tenant's pods cannot use the next hop, and must not go past it.
    let hops = json!({"static": [{"ip": "172.18.0.1"}]});
    let route = json!({"from": {"namespaceSelector": selector}, "nextHops": hops});
    api.put_spec(Kind::EXTERNAL_ROUTE, &once[0], route.clone())?;
    eventually("the route's status", || {
        let status = api.get(Kind::EXTERNAL_ROUTE, &once[0])?["status"].take();
        let says_why = status["messages"].to_string().contains("primary network");
        ensure!(status["status"] == "Fail" && says_why, "{status}");
        Ok(())
    })?;
    with(
        Kind::EXTERNAL_ROUTE,
        &once,
        route,
        [true, true, false, true],
    )?;
    check("no policy", [true; 4])
}
