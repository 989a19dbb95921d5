//! The image and the chart, on labs whose nodes have only a kubelet and containerd.

mod cluster;
mod connections;
mod from_release;
mod traffic;

use anyhow::{Result, ensure};
use http::Method;
use ovnkube_e2e::{Chart, Kind, eventually};
use serde_json::json;

use crate::cluster::{Cluster, NEXT_IMAGE};
use crate::traffic::Workload;

#[test]
fn a_central_cluster_is_installed_upgraded_and_removed() -> Result<()> {
    let cluster = Cluster::install(2, &[])?;
    let workload = Workload::start(&cluster.lab)?;
    status_and_check_pass_in_the_pods(&cluster)?;
    only_the_right_certificates_open_a_database(&cluster)?;
    an_agent_can_change_only_its_own_node(&cluster)?;
    the_roles_suffice_for_a_firewall_with_a_name(&cluster)?;
    an_upgrade_loses_nothing(&cluster, &workload)?;

    let before = cluster.pods("ovs")?;
    let loss = workload.loss_during(|| cluster.apply(&[&format!("ovs.image={NEXT_IMAGE}")]))?;
    println!("restarting Open vSwitch on both nodes: {loss:?}");
    assert!(cluster.pods("ovs")?.iter().all(|pod| !before.contains(pod)));
    workload.check()?;

    drop(workload);
    removal_gives_the_uplinks_back(&cluster)
}

#[test]
fn a_cluster_with_zones_is_installed_and_upgraded() -> Result<()> {
    let cluster = Cluster::install(2, &["mode=zones"])?;
    assert_eq!(cluster.pods("database")?, [""; 0]);
    let workload = Workload::start(&cluster.lab)?;
    status_and_check_pass_in_the_pods(&cluster)?;
    an_agent_can_change_only_its_own_node(&cluster)?;
    the_roles_suffice_for_a_firewall_with_a_name(&cluster)?;
    an_upgrade_loses_nothing(&cluster, &workload)
}

#[test]
fn three_members_outlast_an_upgrade_and_the_loss_of_a_disk() -> Result<()> {
    let cluster = Cluster::install(3, &["database.members=3", "controller.replicas=2"])?;
    let workload = Workload::start(&cluster.lab)?;
    let founded = one_cluster_of_three(&cluster)?;
    an_upgrade_loses_nothing(&cluster, &workload)?;

    // Wipe the first member, which created the cluster and so is the one that might create another.
    cluster
        .lab
        .host("n1")
        .sh("rm /var/lib/ovnkube-rs/central/*.db")?;
    let member = cluster.pod_on("database", "n1")?;
    cluster.chart.kubectl(&["delete", "pod", &member])?;
    cluster.wait_for_rollout()?;
    assert_eq!(one_cluster_of_three(&cluster)?, founded);
    workload.check()
}

/// Returns the ids of the northbound and the southbound cluster.
fn one_cluster_of_three(cluster: &Cluster) -> Result<Vec<String>> {
    let id_of = |short, name| {
        let ask = format!("ovn-appctl -t /run/ovn/ovn{short}_db.ctl cluster/status {name}");
        let mut ids = Vec::new();
        for pod in cluster.pods("database")? {
            let status = cluster.sh(&pod, short, &ask)?;
            ensure!(status.contains("Status: cluster member"), "{status}");
            ensure!(status.matches(" at ssl:").count() == 3, "{status}");
            let id = status.lines().find(|line| line.starts_with("Cluster ID"));
            ids.extend(id.map(String::from));
        }
        ensure!(
            ids.len() == 3 && ids.iter().all(|id| *id == ids[0]),
            "{ids:?}"
        );
        Ok(ids.remove(0))
    };
    [("nb", "OVN_Northbound"), ("sb", "OVN_Southbound")]
        .into_iter()
        .map(|(short, name)| eventually("three members", || id_of(short, name)))
        .collect()
}

/// The commands of docs/operations.md.
fn status_and_check_pass_in_the_pods(cluster: &Cluster) -> Result<()> {
    let (controller, agent) = (cluster.pods("controller")?, cluster.pod_on("node", "n1")?);
    let status = eventually("nothing to be stuck", || {
        cluster.sh(&controller[0], "controller", "ovnkube-rs status")
    })?;
    let check = cluster.sh(&agent, "agent", "ovnkube-rs check")?;
    println!("{status}\n{check}");
    Ok(())
}

fn an_upgrade_loses_nothing(cluster: &Cluster, workload: &Workload) -> Result<()> {
    let others = || {
        let pods = ["controller", "database", "node"].map(|role| cluster.pods(role));
        anyhow::Ok(pods.into_iter().collect::<Result<Vec<_>>>()?.concat())
    };
    cluster.ensure_no_crash_or_refusal()?;
    let (switches, before) = (cluster.pods("ovs")?, others()?);
    let loss = workload.loss_during(|| {
        cluster.apply(&["image.tag=2"])?;
        // Starting new pods shows that each ovn-controller has restarted and writes flows again.
        workload
            .namespace
            .ensure_new_service_works("upgraded", "web")
    })?;
    assert_eq!(loss.packets, 0, "{loss:?}");
    workload.check()?;
    assert_eq!(cluster.pods("ovs")?, switches);
    assert!(others()?.iter().all(|pod| !before.contains(pod)));
    cluster.ensure_no_crash_or_refusal()
}

fn only_the_right_certificates_open_a_database(cluster: &Cluster) -> Result<()> {
    let pod = cluster.pod_on("node", "n2")?;
    let server = cluster.lab.addresses(&cluster.lab.host("n1"))?[0];
    let ask = |scheme: &str, port: u16, keys: &str| {
        let client = format!("ovsdb-client --timeout=60 -C /etc/ovn-tls/ca.crt {keys}");
        cluster.sh(
            &pod,
            "agent",
            &format!("{client} list-dbs {scheme}:{server}:{port}"),
        )
    };
    let own = "-p /etc/ovn-tls/tls.key -c /etc/ovn-tls/tls.crt";
    assert!(ask("ssl", 6642, own)?.contains("OVN_Southbound"));
    assert!(ask("ssl", 6641, own).is_err());

    let request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=ovnkube-control";
    cluster.sh(
        &pod,
        "agent",
        &format!("{request} -keyout /tmp/key -out /tmp/crt"),
    )?;
    for port in [6641, 6642] {
        assert!(ask("tcp", port, "").is_err());
        assert!(ask("ssl", port, "-p /tmp/key -c /tmp/crt").is_err());
    }
    Ok(())
}

fn an_agent_can_change_only_its_own_node(cluster: &Cluster) -> Result<()> {
    let (api, agent) = (cluster.lab.api()?, cluster.agent_of("n1")?);
    let patch = json!({"metadata": {"annotations": {"example.com/note": "changed"}}});
    let annotate = |object: &str| {
        let path = format!("/api/v1/{object}/status");
        agent.request(Method::PATCH, &path, Some(&patch))
    };
    annotate("nodes/n1")?;
    let refusal = format!("{:?}", annotate("nodes/n2").err());
    assert!(refusal.contains("only its own node"), "{refusal}");
    let remote = cluster.pod_on("node", "n2")?;
    let refusal = annotate(&format!("namespaces/{}/pods/{remote}", Chart::NAMESPACE));
    assert!(format!("{:?}", refusal.err()).contains("forbidden"));
    api.annotate(Kind::NODE, "n1", "example.com/note", None)
        .map(drop)
}

/// The chart's CRDs are there, the controller reports on a firewall, and each agent announces its DNS proxy.
fn the_roles_suffice_for_a_firewall_with_a_name(cluster: &Cluster) -> Result<()> {
    let (api, key) = (cluster.lab.api()?, "default/default");
    let rule = json!({"type": "Deny", "to": {"dnsName": "example.org"}});
    api.put_spec(Kind::EGRESS_FIREWALL, key, json!({"egress": [rule]}))?;
    eventually("the status and both proxies", || {
        let status = api.get(Kind::EGRESS_FIREWALL, key)?["status"].take();
        ensure!(
            status["status"] == "EgressFirewall Rules applied",
            "{status}"
        );
        let announcement =
            |node| api.get(Kind::DNS_ANSWERS, &format!("{}/{node}", Chart::NAMESPACE));
        ["n1", "n2"]
            .into_iter()
            .try_for_each(|node| announcement(node).map(drop))
    })?;
    let path = Kind::DNS_ANSWERS.path(&format!("{}/n2", Chart::NAMESPACE));
    let patch = json!({"metadata": {"labels": {"changed": "true"}}});
    let refusal = cluster
        .agent_of("n1")?
        .request(Method::PATCH, &path, Some(&patch));
    let refusal = format!("{:?}", refusal.err());
    assert!(
        refusal.contains("only its own node's DNS answers"),
        "{refusal}"
    );
    api.delete(Kind::EGRESS_FIREWALL, key)
}

/// The steps of docs/install.md.
fn removal_gives_the_uplinks_back(cluster: &Cluster) -> Result<()> {
    let lab = &cluster.lab;
    cluster.chart.uninstall()?;
    let agents = "--selector=app.kubernetes.io/component=node";
    (cluster.chart).kubectl(&["wait", "--for=delete", "pod", agents, "--timeout=5m"])?;
    for node in lab.nodes() {
        let pod = cluster.pod_on("ovs", node.name())?;
        cluster.sh(&pod, "ovs", "ovnkube --cleanup-node $NODE_NAME")?;
    }
    let now = ["delete", "daemonset", "ovnkube-ovs", "--cascade=foreground"];
    cluster.chart.kubectl(&now)?;
    for node in lab.nodes() {
        let address = lab.addresses(&node)?[0];
        assert!(
            node.sh("ip address show eth0")?
                .contains(&format!(" {address}/"))
        );
        lab.host("ext").sh(&format!("ping -c 1 -w 60 {address}"))?;
        assert!(node.cni_config().is_err());
    }
    let mut left = lab.api()?.list(Kind::POD)?;
    left.retain(|pod| pod["metadata"]["namespace"] == Chart::NAMESPACE);
    ensure!(left.is_empty(), "{left:?}");
    Ok(())
}
