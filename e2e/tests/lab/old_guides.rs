//! The command lines of old installation guides, as they were printed.

use std::fs;

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::{
    Host, HostDaemon, Lab, OVNKUBE, Options, PORT, Protocol, Uplink, is_timeout,
};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{Families, Kind, eventually, product};
use serde_json::json;

use crate::pods::assert_full_mesh;

const MASTER: &str = r#"ovnkube -k8s-kubeconfig kubeconfig.yaml -net-controller -loglevel=4 -k8s-apiserver="http://172.18.0.2:8080" -logfile="ovnkube.log" -init-master=cp -cluster-subnet="192.168.0.0/16" -service-cluster-ip-range="172.16.1.0/24" -nodeport -nb-address="tcp://172.18.0.2:6631" -sb-address="tcp://172.18.0.2:6632""#;
const NODE: &str = r#"ovnkube -k8s-kubeconfig kubeconfig.yaml -loglevel=4 -k8s-apiserver="http://172.18.0.2:8080" -init-node="NODE" -nodeport -nb-address="tcp://172.18.0.2:6631" -sb-address="tcp://172.18.0.2:6632" -init-gateways -gateway-interface="eth0" -gateway-nexthop="172.18.0.1" -service-cluster-ip-range=172.16.1.0/24 -cluster-subnet=192.168.0.0/16"#;
const KUBECONFIG: &str = "apiVersion: v1
kind: Config
current-context: default
clusters: [{name: default, cluster: {server: 'http://172.18.0.2:8080'}}]
contexts: [{name: default, context: {cluster: default, user: admin}}]
users: [{name: admin, user: {username: admin, password: secret}}]
";

fn start(host: &Host, line: &str) -> Result<HostDaemon> {
    let (dir, daemon) = (host.dir(), host.daemon(OVNKUBE));
    let script = format!("cd {}; PATH=$PWD:$PATH; exec {line}", dir.display());
    daemon.create(["sh", "-c", &script])?;
    Ok(daemon)
}

fn wait_for_log(daemon: &HostDaemon, text: &str) -> Result<()> {
    eventually(text, || {
        ensure!(daemon.log()?.contains(text), "{}", daemon.tail());
        Ok(())
    })
}

/// Plain HTTP before the API server, and databases that obey their `Connection` tables, as
/// `ovn-ctl` starts them.
fn set_up_legacy_endpoints(lab: &Lab) -> Result<()> {
    let cp = lab.host("cp");
    let kubeconfig = format!("--kubeconfig={}", lab.kubeconfig());
    let listen = ["--address=172.18.0.2", "--port=8080", "--accept-hosts=.*"];
    let proxy = ["kubectl", "proxy", &kubeconfig].into_iter().chain(listen);
    cp.daemon("plain-http").create(proxy)?;
    (cp.daemon("nb")).restart_with(&["--remote=db:OVN_Northbound,NB_Global,connections"])?;
    (cp.daemon("sb")).restart_with(&["--remote=db:OVN_Southbound,SB_Global,connections"])?;
    let range = objects::named(Kind("networking.k8s.io/v1", "ServiceCIDR"), "guide");
    (lab.api()?).create(&range.with(json!({"spec": {"cidrs": ["172.16.1.0/24"]}})))?;
    for host in lab.nodes().into_iter().chain([cp]) {
        fs::copy(product("ovnkube-rs")?, host.dir().join("ovnkube"))?;
        let plugin = "ovn-k8s-cni-overlay";
        fs::copy(product(plugin)?, host.dir().join("cni-bin").join(plugin))?;
        fs::write(host.dir().join("kubeconfig.yaml"), KUBECONFIG)?;
    }
    Ok(())
}

#[test]
fn the_two_linux_lines_make_a_working_cluster_central_only() -> Result<()> {
    let lab = Lab::start(Options {
        product: false,
        families: Families::V4,
        uplink: Uplink::Nic,
        ..Options::default()
    })?;
    set_up_legacy_endpoints(&lab)?;
    let cp = lab.host("cp");
    let listeners = || {
        let list = ["--bare", "--columns=target", "list", "Connection"];
        eventually("the databases", || {
            Ok([lab.ovn.nbctl(&list)?, lab.ovn.sbctl(&list)?])
        })
    };

    // The controller must not make the database listen without `-net-controller`, for another
    // host's address, or where something already answers.
    let master = start(&cp, &MASTER.replace("-net-controller", ""))?;
    wait_for_log(&master, "no connection to the northbound database")?;
    master.stop()?;
    let elsewhere = MASTER.replace("0.2:6631", "0.1:6631");
    let master = start(&cp, &elsewhere.replace(":6632", ":6642"))?;
    wait_for_log(&master, "172.18.0.1 is not an address of this host")?;
    wait_for_log(&master, "something answers at 172.18.0.2:6642")?;
    master.stop()?;
    assert_eq!(listeners()?, ["", ""]);

    assert!(
        lab.api()?
            .find(Kind::NAMESPACE, "ovn-kubernetes")?
            .is_none()
    );
    let master = start(&cp, MASTER)?;
    for node in lab.nodes() {
        start(&node, &NODE.replace("NODE", node.name()))?;
    }
    wait_for_log(&master, "Plain tcp has no authentication")?;
    for node in lab.nodes() {
        wait_for_log(&node.daemon(OVNKUBE), "is ready")?;
    }
    let ns = lab.namespace("guide")?;
    let spec = json!({"spec": {"type": "NodePort", "clusterIP": "172.16.1.10"}});
    let service = lab.api()?.create(&ns.service("web").with(spec))?;
    let pods = ns.run([ns.pod("client", "n1"), ns.pod("web", "n2")])?;
    assert!(pods[0].ips[0].to_string().starts_with("192.168."));
    assert_full_mesh(&pods)?;
    let by_cluster_ip = pods[0].netns.reach(Protocol::Tcp, ([172, 16, 1, 10], 80))?;
    assert_eq!(by_cluster_ip.server, "web");
    let node_port: u16 = serde_json::from_value(service["spec"]["ports"][0]["nodePort"].clone())?;
    let outside = lab.host("ext").netns()?;
    let by_node_port = outside.reach(Protocol::Tcp, ([172, 18, 0, 11], node_port))?;
    assert_eq!(by_node_port.server, "web");
    // A master that runs no agent cannot reach pods, as the documentation says.
    let silence = cp.netns()?.ask(Protocol::Tcp, (pods[1].ips[0], PORT));
    assert!(silence.as_ref().is_err_and(is_timeout), "{silence:?}");

    master.restart()?;
    wait_for_log(&master, "something answers at 172.18.0.2:6631")?;
    assert_eq!(
        listeners()?,
        ["ptcp:6631:172.18.0.2", "ptcp:6632:172.18.0.2"]
    );
    let log = fs::read_to_string(cp.dir().join("ovnkube.log"))?;
    assert!(log.contains("cp is the leader") && !log.contains("secret"));
    Ok(())
}
