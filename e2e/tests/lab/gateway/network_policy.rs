//! NetworkPolicy on every way that a Service leads to a pod.

use std::net::IpAddr;

use anyhow::Result;
use ipnetwork::IpNetwork;
use ovnkube_e2e::lab::PORT;
use ovnkube_e2e::objects::{app, network_policy};
use ovnkube_e2e::{Kind, side_by_side};
use serde_json::{Value, json};

use super::policies::external_local;
use super::scene::{Party, Scene};

pub fn guards_a_backend_behind_its_services(scene: &Scene) -> Result<()> {
    let Scene {
        api,
        ns,
        client,
        far,
        n2,
        cp,
        ext,
        ..
    } = scene;
    let [pod] = ns.run([ns.pod("guarded", "n1")])?;
    let backend = &Party::of_pod(pod.clone());
    let plain = scene.service("guarded", json!({}), &[backend])?;
    let local = scene.service("guarded-local", external_local(), &[backend])?;
    let direct = [backend.at(PORT), plain.cluster_ips.clone()].concat();
    let public = [
        plain.entrances(scene)?,
        plain.node_port(n2)?,
        local.entrances(scene)?,
    ]
    .concat();
    let every_way = [direct.clone(), public.clone()].concat();
    let calls = [
        (client, &every_way),
        (far, &every_way),
        (cp, &public),
        (ext, &public),
    ];
    side_by_side(calls, |(party, ways)| party.reaches(backend, ways))?;

    let key = ns.key("guard");
    let policy = |rules| {
        network_policy(
            &key,
            json!({"podSelector": app("guarded"), "ingress": rules}),
        )
    };
    api.create(&policy(json!([])))?;
    side_by_side(calls, |(party, ways)| party.is_denied(ways))?;

    let block = |&ip: &IpAddr| json!({"ipBlock": {"cidr": IpNetwork::from(ip)}});
    let outside = ext.ips.iter().chain(&scene.internet).map(block);
    let peers: Value = outside
        .chain([json!({"podSelector": app("client")})])
        .collect();
    api.patch(
        Kind::NETWORK_POLICY,
        &key,
        &policy(json!([{"from": peers}])),
    )?;
    client.reaches(backend, &direct)?;
    ext.reaches(backend, &local.entrances(scene)?)?;
    side_by_side([(far, &every_way), (cp, &public)], |(party, ways)| {
        party.is_denied(ways)
    })?;

    api.delete(Kind::NETWORK_POLICY, &key)?;
    ns.delete(&pod)
}
