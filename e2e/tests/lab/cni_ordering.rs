//! Calls that come late, twice, together, or for a pod that is no longer the same.

use std::fs;

use anyhow::Result;
use http::Method;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use ovnkube_e2e::objects::With;
use ovnkube_e2e::{Kind, eventually_eq};
use serde_json::json;

use crate::cni_runtime::{BarePod, Call, idle_bare_lab, reach, shared_bare_lab};

#[test]
fn a_late_or_repeated_del_spares_the_pods_successor() -> Result<()> {
    let lab = &shared_bare_lab()?;
    let namespace = lab.namespace("late")?;
    let old = BarePod::create(lab, &namespace, "web-0", "n1")?;
    old.add()?;
    lab.api()?.delete(Kind::POD, &namespace.key("web-0"))?;
    let first = BarePod::create(lab, &namespace, "web-0", "n1")?;
    reach(&first, &first.add()?)?;
    // The runtime gives the same pod a new sandbox before it clears the last one away.
    let second = BarePod::of(&first.node, first.object.clone())?;
    let result = second.add()?;

    old.sandbox.remove()?;
    for earlier in [&old, &first, &old, &first] {
        earlier.del()?;
        assert_eq!(earlier.parts()?, [""; 0]);
    }
    reach(&second, &result)?;
    second
        .call("CHECK", json!({"prevResult": result}))?
        .result()?;

    lab.api()?.delete(Kind::POD, &namespace.key("web-0"))?;
    second.del()?;
    assert_eq!(second.parts()?, [""; 0]);
    Ok(())
}

#[test]
fn a_static_pod_binds_as_its_mirror_and_other_mismatches_are_refused() -> Result<()> {
    let lab = &shared_bare_lab()?;
    let (namespace, node) = (lab.namespace("static")?, lab.host("n1"));
    let mut manifest = namespace.pod("a", "n1");
    manifest["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": "5a71c"});
    let mirror = lab.api()?.create(&manifest)?;
    let known_as =
        |metadata| BarePod::of(&node, mirror.clone().with(json!({"metadata": metadata})));

    let stranger = known_as(json!({"uid": "0ther"}))?;
    stranger.call("ADD", json!({}))?.fails(3, "another pod's")?;
    let unknown = known_as(json!({"name": "nobody"}))?;
    unknown.call("ADD", json!({}))?.fails(3, "does not exist")?;
    let elsewhere = BarePod::of(&node, lab.api()?.create(&namespace.pod("b", "n2"))?)?;
    elsewhere
        .call("ADD", json!({}))?
        .fails(3, "is on node \"n2\"")?;

    let pod = known_as(json!({"uid": "5a71c"}))?;
    reach(&pod, &pod.add()?)?;
    let version = format!(
        "ovs-vsctl get Interface {} external_ids:iface-id-ver",
        pod.port()
    );
    assert_eq!(
        node.sh(&version)?.trim_matches('"'),
        mirror["metadata"]["uid"]
    );
    Ok(())
}

#[test]
fn odd_names_and_ids_get_interfaces_of_their_own() -> Result<()> {
    let lab = &shared_bare_lab()?;
    let namespace = lab.namespace(&"n".repeat(56))?;
    let long = "x".repeat(252);
    let names = [
        &format!("{long}1"),
        &format!("{long}2"),
        "1abc",
        "a-b",
        "a.b",
    ];
    let mut connected = Vec::new();
    for (index, name) in names.iter().enumerate() {
        let manifest = namespace.pod(name, "n1");
        let object = lab
            .api()?
            .create(&manifest.with(json!({"metadata": {"labels": {"app": "a"}}})))?;
        let pod = BarePod::of(&lab.host("n1"), object)?;
        let mut add = pod.sandbox.cni_command("ADD")?;
        add.env("CNI_CONTAINERID", format!("the-same-first-fifteen-{index}"));
        let result = Call::start(add, &pod.node.cni_config()?)?.result()?;
        connected.push((pod, result));
    }
    connected
        .iter()
        .try_for_each(|(pod, result)| reach(pod, result))
}

#[test]
fn a_waiting_add_ends_and_undoes_its_work_when_it_has_no_more_point() -> Result<()> {
    let lab = idle_bare_lab()?;
    let (api, namespace) = (lab.api()?, lab.namespace("undo")?);
    lab.host("n1").daemon("ovn-controller").pause()?;
    let waiting = |name| -> Result<_> {
        let pod = BarePod::create(&lab, &namespace, name, "n1")?;
        let add = pod.call("ADD", json!({"addTimeoutSeconds": 600}))?;
        pod.wait_for_parts(&["port", "veth"])?;
        Ok((pod, add))
    };

    let (forced, add) = waiting("forced")?;
    api.delete(Kind::POD, &namespace.key("forced"))?;
    add.fails(3, "was deleted during ADD")?;

    let (terminating, add) = waiting("terminating")?;
    let path = format!("/api/v1/namespaces/{}/pods/terminating", namespace.name);
    api.request(Method::DELETE, &path, None)?;
    add.fails(3, "was deleted during ADD")?;

    let (overtaken, add) = waiting("overtaken")?;
    overtaken.del()?;
    add.fails(11, "abandoned")?;
    for pod in [forced, terminating, overtaken] {
        assert_eq!(pod.parts()?, [""; 0]);
    }

    // The plugin is the only child of the nsenter that was started.
    let (killed, add) = waiting("killed")?;
    let plugin = fs::read_to_string(format!("/proc/{0}/task/{0}/children", add.0.id()))?;
    kill(Pid::from_raw(plugin.trim().parse()?), Signal::SIGKILL)?;
    assert!(add.result().is_err());
    killed.wait_for_parts(&[])
}

#[test]
fn fifty_adds_overlap() -> Result<()> {
    let lab = idle_bare_lab()?;
    let (node, namespace) = (lab.host("n1"), lab.namespace("fifty")?);
    let create = |index| BarePod::create(&lab, &namespace, &format!("p{index}"), "n1");
    let pods: Vec<_> = (0..50).map(create).collect::<Result<_>>()?;

    // No ADD can finish here, so all fifty ports exist only if no ADD waits for another.
    node.daemon("ovn-controller").pause()?;
    let add = |pod: &BarePod| pod.call("ADD", json!({"addTimeoutSeconds": 600}));
    let adds: Vec<_> = pods.iter().map(add).collect::<Result<_>>()?;
    let count = "ovs-vsctl --columns=external_ids list Interface | grep -c sandbox= || true";
    eventually_eq("fifty ports", "50", || node.sh(count))?;
    node.daemon("ovn-controller").resume()?;
    for (pod, add) in pods.iter().zip(adds) {
        reach(pod, &add.result()?)?;
    }

    let del = |pod: &BarePod| pod.call("DEL", json!({}));
    for del in pods.iter().map(del).collect::<Result<Vec<_>>>()? {
        del.result()?;
    }
    assert_eq!(node.sh(count)?, "0");
    Ok(())
}
