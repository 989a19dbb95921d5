//! Which packets get an egress address, which keep their own, and which are dropped.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{PORT, Pod, Protocol, Sandbox};
use ovnkube_e2e::{Kind, eventually, eventually_eq, product, side_by_side};

use super::scene::{
    ADDRESSES, Chatter, HOST_PORT, MORE_ADDRESSES, NAME, NODES, OUTSIDE, Scene, at,
};
use crate::forced_deletion::delete_by_force;

/// `holder` has the addresses already.
pub fn leaves_through(scene: &Scene, holder: &str) -> Result<()> {
    let Scene { lab, other, .. } = scene;
    scene.ensure_answered(&scene.clients)?;
    let ext = lab.addresses(&lab.host("ext"))?;
    let others_node = lab.addresses(&lab.host("n2"))?;
    for family in [0, 1] {
        let answer = other.netns.reach(Protocol::Tcp, (ext[family], PORT))?;
        ensure!(answer.client == others_node[family], "other: {answer:?}");
        let (leaves, text) = explain(scene, OUTSIDE[family])?;
        let line = text.lines().find(|line| line.contains("leaves:"));
        let address = ADDRESSES[family].to_string();
        ensure!(
            leaves && line.is_some_and(|it| it.contains(holder) && it.contains(&address)),
            "{text}"
        );
    }
    side_by_side(scene.clients.iter().zip(NODES), |(client, node)| {
        let check = || {
            for (to, address) in at(&ext, PORT).into_iter().zip(ADDRESSES) {
                let answer = client.netns.reach(Protocol::Tcp, to)?;
                ensure!(answer.client == address, "on the link: {answer:?}");
            }
            ensure_exempt(scene, client, node)
        };
        check().with_context(|| client.name.clone())
    })
}

fn ensure_exempt(scene: &Scene, client: &Pod, node: &str) -> Result<()> {
    let lab = scene.lab;
    for to in [at(&scene.other.ips, PORT), at(&scene.other_service, 80)].concat() {
        let answer = client.netns.reach(Protocol::Tcp, to)?;
        ensure!(client.ips.contains(&answer.client), "{to}: {answer:?}");
    }
    let own = lab.addresses(&lab.host(node))?;
    for host in lab.nodes() {
        for to in at(&lab.addresses(&host)?, PORT) {
            let answer = client.netns.reach(Protocol::Tcp, to)?;
            ensure!(
                own.contains(&answer.client) || client.ips.contains(&answer.client),
                "{to}: {answer:?}"
            );
        }
    }
    // The pod sees the outside client's own address here, so its replies look like egress.
    let ext = lab.addresses(&lab.host("ext"))?;
    for to in [at(&own, scene.node_port), at(&own, HOST_PORT)].concat() {
        let answer = scene.ext.reach(Protocol::Tcp, to)?;
        ensure!(
            answer.server == client.name && ext.contains(&answer.client),
            "{to}: {answer:?}"
        );
    }
    Ok(())
}

/// Whether `explain` says that the pod on `n1` reaches `to`, and all that it prints.
fn explain(scene: &Scene, to: IpAddr) -> Result<(bool, String)> {
    let (lab, pod) = (scene.lab, scene.namespace.key(&scene.clients[0].name));
    let families = lab.options.families;
    let output = (lab.host("cp").command(product("ovnkube-rs")?)?)
        .args(["explain", &pod, &to.to_string(), "--enable-egress-ip"])
        .arg(format!("--port={PORT}"))
        .arg(format!("--k8s-kubeconfig={}", lab.kubeconfig()))
        .arg(format!("--cluster-subnets={}", families.cluster_subnets()))
        .arg(format!("--k8s-service-cidrs={}", families.service_cidrs()))
        .output()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    Ok((output.status.success(), text))
}

/// Each pod sends from before it has an interface until it has lost it.
pub fn new_pods_never_use_another_address(scene: &Scene) -> Result<()> {
    let (lab, api) = (scene.lab, scene.lab.api()?);
    for round in 0..2 {
        let mut pods = Vec::new();
        for (node, port) in NODES.into_iter().zip(9000 + 10 * round..) {
            let name = format!("client-{port}");
            let object = api.create(&scene.namespace.pod(&name, node))?;
            let sandbox = Sandbox::create(&lab.host(node), &object)?;
            let chatter = Chatter::start(&sandbox.netns()?, port)?;
            sandbox.cni("ADD")?;
            pods.push((name, port, sandbox, chatter));
        }
        let mut seen = BTreeSet::new();
        let mut leak = Ok(());
        eventually("the new pods' packets", || {
            match scene.checked_capture() {
                Ok(captured) => seen.extend(captured.packets),
                Err(error) => leak = Err(error),
            }
            for (_, port, ..) in &pods {
                for (source, to) in ADDRESSES.into_iter().zip(OUTSIDE) {
                    ensure!(seen.contains(&(source, to, Some(*port))), "none to {to}");
                }
            }
            Ok(())
        })?;
        leak?;
        for ((name, _, sandbox, chatter), node) in pods.into_iter().zip(NODES) {
            let key = scene.namespace.key(&name);
            if round == 0 {
                // This is the kubelet's order.
                sandbox.cni("DEL")?;
                api.delete(Kind::POD, &key)?;
            } else {
                delete_by_force(lab, node, &key)?;
                sandbox.cni("DEL")?;
            }
            drop(chatter);
            sandbox.remove()?;
        }
    }
    Ok(())
}

pub fn is_dropped_without_an_address(scene: &Scene) -> Result<()> {
    let ensure_dropped = |to: IpAddr, reason: &str| {
        side_by_side(&scene.clients, |client| {
            eventually("a drop", || {
                client.netns.ensure_denied(Protocol::Udp, (to, PORT))
            })
        })?;
        // An unanswered packet might still have left.
        scene.checked_capture()?;
        let (leaves, text) = explain(scene, to)?;
        ensure!(!leaves && text.contains(reason), "{text}");
        let packets = scene.checked_capture()?.packets;
        ensure!(packets.iter().all(|it| it.1 != to), "{packets:?}");
        Ok(())
    };
    scene.set_addresses(&ADDRESSES[..1])?;
    eventually_eq("one address", &ADDRESSES[..1], || scene.held_by("n2"))?;
    wait_for_rows(scene, 1)?;
    ensure_dropped(OUTSIDE[1], "has no IPv6 address")?;
    let client = &scene.clients[0].netns;
    client.reach(Protocol::Tcp, (OUTSIDE[0], PORT))?;

    scene.set_assignable("n2", false)?;
    eventually_eq("no address", 0, || Ok(scene.held_by("n2")?.len()))?;
    eventually_eq("no assignment", 0, || Ok(scene.holders(NAME)?.len()))?;
    wait_for_rows(scene, 2)?;
    ensure_dropped(OUTSIDE[0], "no node holds")?;

    scene.set_addresses(&ADDRESSES)?;
    scene.set_assignable("n2", true)?;
    scene.wait_for_holder("n2")?;
    scene.ensure_answered(&scene.clients)
}

/// Waits until every node has the flows of this many policies that drop the selected pods' packets.
fn wait_for_rows(scene: &Scene, drops: usize) -> Result<()> {
    NODES.into_iter().try_for_each(|node| {
        let ovn = scene.lab.ovn_of(node);
        eventually_eq("the policies that drop", drops, || {
            let find = "--bare --columns=external_ids find Logical_Router_Policy action=drop";
            let rows = ovn.nbctl(&Vec::from_iter(find.split(' ')))?;
            let is_ours = |line: &&str| line.contains("egressips/main");
            Ok(rows.lines().filter(is_ours).count())
        })?;
        ovn.nbctl(&["--wait=hv", "sync"]).map(drop)
    })
}

pub fn uses_each_address(scene: &Scene) -> Result<()> {
    scene.set_assignable("n3", true)?;
    scene.set_addresses(&[ADDRESSES, MORE_ADDRESSES].concat())?;
    eventually_eq("the assignment", ["n2", "n2", "n3", "n3"], || {
        scene.holders(NAME)
    })?;
    let calls = (scene.clients.iter()).flat_map(|pod| [0, 1].map(|family| (pod, family)));
    side_by_side(calls, |(pod, family)| {
        let mut unused = BTreeSet::from([ADDRESSES[family], MORE_ADDRESSES[family]]);
        eventually("an answer to each address", || {
            for _ in 0..8 {
                let answer = pod.netns.ask(Protocol::Tcp, (OUTSIDE[family], PORT))?;
                unused.remove(&answer.client);
            }
            ensure!(unused.is_empty(), "{} never has {unused:?}", pod.name);
            Ok(())
        })
    })?;
    scene.set_addresses(&ADDRESSES)?;
    scene.wait_for_holder("n2")?;
    scene.set_assignable("n3", false)?;
    scene.ensure_answered(&scene.clients)
}
