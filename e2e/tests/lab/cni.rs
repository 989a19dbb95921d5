//! Each CNI verb, through the real plugin and agent.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use ovnkube_e2e::lab::Host;
use ovnkube_e2e::{Kind, eventually, members};
use serde_json::{Value, json};

use crate::cni_runtime::{BarePod, Call, addresses, call_node, deliver, reach, shared_bare_lab};

#[test]
fn add_sets_up_what_the_annotation_says_in_every_version() -> Result<()> {
    let lab = &shared_bare_lab()?;
    let namespace = lab.namespace("versions")?;
    let versions = call_node(&lab.host("n1"), "VERSION", json!({}))?.result()?;
    assert_eq!(
        versions["supportedVersions"],
        json!(["0.3.1", "0.4.0", "1.0.0", "1.1.0"])
    );
    for (index, version) in members(&versions["supportedVersions"]).iter().enumerate() {
        let name = format!("p{index}");
        let pod = BarePod::create(lab, &namespace, &name, "n1")?;
        let result = pod.call("ADD", json!({"cniVersion": version}))?.result()?;
        let (api, key) = (lab.api()?, namespace.key(&name));
        let networks = api.wait_for_annotation(Kind::POD, &key, "k8s.ovn.org/pod-networks")?;
        let network = &networks["default"];

        assert_eq!(result["cniVersion"], *version);
        assert_eq!(result["interfaces"][0]["name"], pod.port());
        assert_eq!(result["interfaces"][1]["mac"], network["mac_address"]);
        for family in 0..2 {
            assert_eq!(
                result["ips"][family]["address"],
                network["ip_addresses"][family]
            );
            assert_eq!(
                result["ips"][family]["gateway"],
                network["gateway_ips"][family]
            );
        }
        let link: Value = serde_json::from_str(&pod.sh("ip -json link show eth0")?)?;
        assert_eq!(
            (&link[0]["mtu"], &link[0]["address"]),
            (&json!(1400), &network["mac_address"])
        );
        let installed = format!(
            "ovs-vsctl get Interface {} external_ids:ovn-installed",
            pod.port()
        );
        assert_eq!(pod.node.sh(&installed)?, "\"true\"");
        reach(&pod, &result)?;

        pod.del()?;
        assert_eq!(pod.parts()?, [""; 0]);
    }
    Ok(())
}

#[test]
fn a_chained_add_keeps_the_earlier_result_and_check_finds_each_fault() -> Result<()> {
    let lab = &shared_bare_lab()?;
    let namespace = lab.namespace("check")?;
    let pod = BarePod::create(lab, &namespace, "a", "n1")?;
    let earlier = json!({
        "interfaces": [{"name": "lo", "sandbox": "elsewhere"}],
        "ips": [{"interface": 0, "address": "127.0.0.1/8"}],
    });
    let result = pod.call("ADD", json!({"prevResult": earlier}))?.result()?;
    assert_eq!(result["ips"][0], earlier["ips"][0]);
    assert_eq!(result["ips"][1]["interface"], 2);

    let check = || pod.call("CHECK", json!({"prevResult": result}));
    assert_eq!(check()?.result()?, Value::Null);
    // The faults accumulate, so they are in the reverse of the order in which CHECK looks for them.
    for (damage, words) in [
        ("ip route del default", "lacks its route to 0.0.0.0/0"),
        ("ip -6 address flush dev eth0", "lacks address fd00:"),
        (
            "ip link set eth0 address 02:00:00:00:00:01",
            "no longer has MAC",
        ),
        ("ip link set eth0 down", "is missing or down"),
    ] {
        pod.sh(damage)?;
        check()?.fails(100, words)?;
    }
    pod.del()?;
    check()?.fails(100, "has no OVS port")
}

#[test]
fn gc_removes_all_but_the_valid_attachments() -> Result<()> {
    let lab = &shared_bare_lab()?;
    let namespace = lab.namespace("gc")?;
    let kept = BarePod::create(lab, &namespace, "kept", "n2")?;
    let stale = BarePod::create(lab, &namespace, "stale", "n2")?;
    let result = kept.add()?;
    stale.add()?;

    let valid = json!([{"containerID": kept.sandbox.id, "ifname": "eth0"}]);
    call_node(
        &kept.node,
        "GC",
        json!({"cni.dev/valid-attachments": valid}),
    )?
    .result()?;
    assert_eq!(stale.parts()?, [""; 0]);
    reach(&kept, &result)
}

#[test]
fn a_bad_namespace_or_a_taken_name_is_refused_and_changes_nothing() -> Result<()> {
    let lab = &shared_bare_lab()?;
    let namespace = lab.namespace("refused")?;
    let pod = BarePod::create(lab, &namespace, "a", "n1")?;
    let add_with = |variable: &str, value: &str| {
        let mut command = pod.sandbox.cni_command("ADD")?;
        command.env(variable, value);
        Call::start(command, &pod.node.cni_config()?)
    };
    add_with("CNI_NETNS", "/run/netns/absent")?.fails(4, "No such file")?;
    add_with("CNI_NETNS", "/run")?.fails(4, "not a namespace")?;
    add_with("CNI_NETNS", "/proc/1/ns/net")?.fails(4, "the host's own")?;
    add_with("CNI_IFNAME", "lo")?.fails(999, "File exists")?;
    assert_eq!(pod.parts()?, [""; 0]);

    let result = pod.add()?;
    pod.call("ADD", json!({}))?.fails(4, "connected already")?;
    add_with("CNI_IFNAME", "net1")?.fails(4, "connected already")?;
    let mut del = pod.sandbox.cni_command("DEL")?;
    del.env("CNI_IFNAME", "net1");
    Call::start(del, &pod.node.cni_config()?)?.result()?;
    reach(&pod, &result)
}

#[test]
fn a_pod_cannot_reach_its_node_around_ovn() -> Result<()> {
    let lab = &shared_bare_lab()?;
    let namespace = lab.namespace("around")?;
    let pod = BarePod::create(lab, &namespace, "a", "n1")?;
    let result = pod.add()?;
    let management = deliver(
        &pod.node.netns()?,
        (&pod.sandbox.netns()?, addresses(&result)?[0]),
    )?;
    eventually("a ping", || pod.sh(&format!("ping -c 1 -W 1 {management}")))?;
    // With its port out of OVN, only the host's own stack could answer.
    pod.node.sh(&format!("ovs-vsctl del-port {}", pod.port()))?;
    pod.sh("ip neighbour flush all")?;
    let report = pod.sh(&format!("ping -c 1 -W 1 {management} || true"))?;
    assert!(
        report.contains("1 packets transmitted, 0 received"),
        "{report}"
    );
    let learned = pod.sh(&format!("ip neighbour show {management}"))?;
    assert!(!learned.contains("lladdr"), "{learned}");
    Ok(())
}

/// One request to the agent's socket, as Go ovnkube's plugin frames it.
fn post(node: &Host, path: &str, length: usize, body: &str) -> Result<(String, Value)> {
    let socket = node.path("/run/ovn-kubernetes/cni/ovn-cni-server.sock")?;
    let mut stream = UnixStream::connect(socket)?;
    let head = format!("POST {path} HTTP/1.1\r\nHost: dummy\r\nContent-Length: {length}");
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    let body = response.split("\r\n\r\n").last().unwrap_or_default();
    Ok((response[9..12].to_owned(), serde_json::from_str(body)?))
}

#[test]
fn the_socket_is_roots_alone_and_speaks_go_ovnkubes_protocol() -> Result<()> {
    let lab = shared_bare_lab()?;
    let node = lab.host("n1");
    let modes = node.sh("cd /run/ovn-kubernetes/cni; stat -c %a . ovn-cni-server.sock")?;
    assert_eq!(modes, "700\n600");

    let del = json!({
        "env": {"CNI_COMMAND": "DEL", "CNI_CONTAINERID": "gone", "CNI_IFNAME": "eth0", "HOME": "/"},
        // {"cniVersion":"1.1.0"}
        "config": "eyJjbmlWZXJzaW9uIjoiMS4xLjAifQ==",
        "version": "",
    })
    .to_string();
    let (status, reply) = post(&node, "/", del.len(), &del)?;
    assert_eq!(status, "200");
    assert!(
        reply["Result"].is_object() && reply["KubeAuth"].is_object(),
        "{reply}"
    );
    assert_eq!(post(&node, "/metrics", 2, "{}")?.0, "200");

    let (status, error) = post(&node, "/", 1, "{")?;
    assert_eq!((status.as_str(), &error["code"]), ("400", &json!(6)));
    // The size alone is refused, before any of the body is sent.
    let (_, error) = post(&node, "/", (2 << 20) + 1, "")?;
    assert_eq!(error["msg"], "the request is over 2097152 bytes");
    call_node(&node, "STATUS", json!({}))?.result().map(drop)
}
