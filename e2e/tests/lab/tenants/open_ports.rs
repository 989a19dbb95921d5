//! The ports that a tenant's pod opens on the default network.

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::{PORT, Protocol};
use ovnkube_e2e::objects::With;
use ovnkube_e2e::{eventually, side_by_side};
use serde_json::json;

use super::scene::{Calls, Scene};

pub fn a_cluster_ip_leads_to_them(scene: &Scene) -> Result<()> {
    let (namespace, stranger) = (&scene.tenants[1].namespace, &scene.tenants[0].client);
    let name = format!("open{}", u8::from(scene.is_in_shared_mode("n1")?));
    let open = json!([{"protocol": "tcp", "port": PORT}]).to_string();
    let annotations = json!({"k8s.ovn.org/open-default-ports": open});
    let pod = (namespace.pod(&name, "n1")).with(json!({"metadata": {"annotations": annotations}}));
    let [pod] = namespace.run([pod])?;
    let cluster_ips = namespace.expose(&namespace.service(&name))?;
    let direct = pod.ips.iter().map(|&ip| (ip, PORT));
    let targets = Vec::from_iter(direct.chain(cluster_ips.iter().map(|&ip| (ip, 80))));
    let callers = [&scene.plain.netns, &scene.n1.netns, &scene.n2.netns];
    let calls = (callers.iter().enumerate()).flat_map(|it| targets.iter().map(move |to| (it, *to)));
    side_by_side(calls, |((index, from), to)| {
        let what = format!("an answer from {to:?} to caller {index}");
        let answer = eventually(&what, || from.ask(Protocol::Tcp, to))?;
        ensure!(answer.server == name, "{answer:?}");
        let closed = from.ask(Protocol::Udp, to);
        ensure!(closed.is_err(), "{to:?} has UDP open: {closed:?}");
        Ok(())
    })?;
    let mut calls = Calls::default();
    calls.unanswered("another tenant", &stranger.netns, (&cluster_ips, 80));
    calls.make()
}
