//! The CNI commands, through the plugin and the named pipe.

use anyhow::Result;
use ovnkube_e2e::objects;
use serde_json::{Value, json};

use crate::cluster::{ADDRESS, NODE};
use crate::machine::{Machine, namespace, policies};
use crate::wine::INSTALLED;

/// A `runtimeConfig` with the capitalised keys that containerd sends.
pub fn runtime_config(host_port: u16) -> Value {
    json!({"runtimeConfig": {
        "dns": {"Servers": ["172.30.0.10"], "Searches": ["default.svc.cluster.local"], "Options": ["ndots:5"]},
        "portMappings": [{"HostPort": host_port, "ContainerPort": 53, "Protocol": "udp", "HostIP": ""}],
    }})
}

#[test]
fn add_check_and_del() -> Result<()> {
    let machine = Machine::start()?;
    let _agent = machine.start_agent(&[])?;
    let result = machine.run_pod("a", 1, runtime_config(5353))?;
    let ips = json!([{"address": "10.128.2.11/23", "gateway": "10.128.2.1", "interface": 0}]);
    assert_eq!(result["ips"], ips);
    assert_eq!(result["interfaces"][0]["name"], "eth0");

    let endpoint = machine.state()?.endpoint("10.128.2.11")?;
    assert_eq!(endpoint["HostComputeNamespace"], namespace(1));
    assert_eq!(endpoint["MacAddress"], "0A-58-0A-80-02-0B");
    let routes = json!([{"DestinationPrefix": "0.0.0.0/0", "NextHop": "10.128.2.1"}]);
    assert_eq!(endpoint["Routes"], routes);
    let dns = json!({"ServerList": ["172.30.0.10"], "Search": ["default.svc.cluster.local"], "Options": ["ndots:5"]});
    assert_eq!(endpoint["Dns"], dns);
    let nat = [
        json!({"Exceptions": ["10.128.0.0/14", "172.30.0.0/16"]}),
        json!({"Destinations": ["10.128.2.11"]}),
    ];
    assert_eq!(policies(&endpoint, "OutBoundNAT"), nat);
    for (kind, settings) in [
        (
            "SDNRoute",
            json!({"DestinationPrefix": "172.30.0.0/16", "NeedEncap": true}),
        ),
        ("ProviderAddress", json!({"ProviderAddress": ADDRESS})),
        (
            "PortMapping",
            json!({"Protocol": 17, "InternalPort": 53, "ExternalPort": 5353}),
        ),
    ] {
        assert_eq!(policies(&endpoint, kind), [settings]);
    }

    let check = json!({"prevResult": result});
    machine.succeeds("CHECK", "a", 1, check.clone())?;
    let mut other = check.clone();
    other["prevResult"]["ips"][0]["address"] = json!("10.128.2.12/23");
    assert_eq!(machine.fails("CHECK", "a", 1, other)?.0, 100);
    for _ in 0..2 {
        machine.succeeds("DEL", "a", 1, json!({}))?;
        assert_eq!(machine.state()?.addresses(0), [""; 0]);
    }
    assert_eq!(machine.fails("CHECK", "a", 1, check)?.0, 100);
    Ok(())
}

#[test]
fn a_new_sandbox_takes_the_address_and_a_late_del_leaves_it() -> Result<()> {
    let machine = Machine::start()?;
    let _agent = machine.start_agent(&[])?;
    machine.run_pod("a", 1, runtime_config(5353))?;
    for _ in 0..2 {
        machine.succeeds("ADD", "a", 2, runtime_config(5353))?;
    }
    machine.succeeds("DEL", "a", 1, json!({}))?;
    let endpoint = machine.state()?.endpoint("10.128.2.11")?;
    assert_eq!(endpoint["HostComputeNamespace"], namespace(2));
    Ok(())
}

#[test]
fn a_failed_add_says_why_and_leaves_nothing() -> Result<()> {
    let machine = Machine::start()?;
    let (code, message) = machine.fails("ADD", "a", 1, json!({}))?;
    assert!(code == 11 && message.contains("no node agent"), "{message}");

    let _agent = machine.start_agent(&[])?;
    machine.run_pod("a", 1, runtime_config(5353))?;
    machine.cluster.add_pod("b", 12)?;
    (machine.cluster.plane.api).create(&objects::pod("default/waiting", NODE))?;
    let sctp = json!({"runtimeConfig": {"portMappings": [{"hostPort": 9, "containerPort": 9, "protocol": "SCTP"}]}});
    for (pod, sandbox, config, wanted_code, words) in [
        ("b", 2, runtime_config(5353), 11, "0x803B0013"),
        ("b", 2, sctp, 7, "cannot map \"SCTP\""),
        ("b", 77, json!({}), 3, "namespace c0ffee00-"),
        ("nobody", 2, json!({}), 3, "does not exist"),
        (
            "waiting",
            2,
            json!({"addTimeoutSeconds": 1}),
            11,
            "pod-networks",
        ),
    ] {
        let (code, message) = machine.fails("ADD", pod, sandbox, config)?;
        assert!(
            code == wanted_code && message.contains(words),
            "{code} {message}"
        );
    }
    machine.edit(json!({"failing": {"HcnModifyNamespace": 0x803B_002E_u32}}))?;
    let (_, message) = machine.fails("ADD", "b", 2, json!({}))?;
    assert!(message.contains("a test asked for this"), "{message}");
    assert_eq!(machine.state()?.addresses(0), ["10.128.2.11"]);
    // An endpoint that cannot be taken out of its namespace still goes.
    machine.succeeds("DEL", "a", 1, json!({}))?;
    assert_eq!(machine.state()?.addresses(0), [""; 0]);
    Ok(())
}

#[test]
fn sandboxes_come_at_once_and_gc_keeps_only_the_valid() -> Result<()> {
    let machine = Machine::start()?;
    let _agent = machine.start_agent(&[])?;
    std::thread::scope(|threads| {
        let machine = &machine;
        let add = |n| threads.spawn(move || machine.run_pod(&format!("p{n}"), n, json!({})));
        let adds: Vec<_> = (1..=6).map(add).collect();
        adds.into_iter()
            .try_for_each(|add| add.join().unwrap().map(drop))
    })?;
    assert_eq!(machine.state()?.addresses(0).len(), 6);
    let valid = json!([{"containerID": "sandbox2", "ifname": "eth0"}]);
    machine.succeeds("GC", "", 0, json!({"cni.dev/valid-attachments": valid}))?;
    assert_eq!(machine.state()?.addresses(0), ["10.128.2.12"]);
    Ok(())
}

#[test]
fn the_pipe_is_for_administrators_and_for_one_agent() -> Result<()> {
    let machine = Machine::start()?;
    let _agent = machine.start_agent(&[])?;
    let pipe = r"\\.\pipe\ProtectedPrefix\Administrators\ovn-cni-server";
    let permissions = machine.run(&format!(r"{INSTALLED}\pipe-permissions.exe"), &[pipe])?;
    let entries = permissions.split_terminator(')');
    let trustees: Vec<_> = entries
        .filter_map(|entry| entry.rsplit(';').next())
        .collect();
    assert_eq!(trustees, ["SY", "BA"], "{permissions}");

    let mut second = machine.spawn_agent(&[])?;
    assert_eq!(second.wait()?.code(), Some(1));
    assert!(second.log()?.contains("no other running agent"));
    machine.succeeds("STATUS", "", 0, json!({})).map(drop)
}
