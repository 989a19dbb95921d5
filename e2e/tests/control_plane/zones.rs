//! A cluster manager with no database, and a controller for each zone.

use anyhow::Result;
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{ControlPlane, Daemon, Databases, Kind, Ovn, Verdict, eventually_eq};
use serde_json::json;

use crate::expect::{POD_NETWORKS, add_pod, addresses_of, wait_for_event};
use crate::southbound::{machine, values};

pub fn add_node(plane: &ControlPlane, index: u16, zone: &str) -> Result<()> {
    let in_zone = json!({"metadata": {"annotations": {"k8s.ovn.org/zone-name": zone}}});
    let node = objects::node(&format!("node{index}"), index, plane.families).with(in_zone);
    plane.api.create(&node).map(drop)
}

pub fn start_manager(plane: &ControlPlane) -> Result<Daemon> {
    let no_database = "--nb-address=unix:/nonexistent";
    plane.start_controller(&[
        "--init-master=",
        "--init-cluster-manager=m",
        "--enable-interconnect",
        no_database,
    ])
}

pub fn start_zone(plane: &ControlPlane, zone: &str, ovn: &Ovn) -> Result<Daemon> {
    plane.start_controller(&[
        "--init-master=",
        "--init-ovnkube-controller=c",
        "--enable-interconnect",
        &format!("--zone={zone}"),
        &format!("--nb-address={}", ovn.nb),
        &format!("--sb-address={}", ovn.sb),
    ])
}

#[test]
fn each_zone_holds_its_own_nodes_and_reaches_the_others_over_the_transit_switch() -> Result<()> {
    let plane = ControlPlane::with_northd()?;
    let west = Databases::start()?;
    let (east, west) = (&plane.ovn, &west.ovn());
    for (index, zone) in [(0, "east"), (1, "east"), (2, "west")] {
        add_node(&plane, index, zone)?;
    }
    east.sbctl(&["chassis-add", "chassis-node0", "geneve", "172.18.0.10"])?;
    let _manager = start_manager(&plane)?;
    let _east = start_zone(&plane, "east", east)?;
    add_pod(&plane, "default/a", "node0")?;
    add_pod(&plane, "default/b", "node1")?;

    // Nobody but its own zone's controller gives a pod an address.
    plane.api.create(&objects::pod("default/far", "node2"))?;
    add_pod(&plane, "default/later", "node0")?;
    assert!(plane.api.get(Kind::POD, "default/far")?["metadata"]["annotations"].is_null());
    let _west = start_zone(&plane, "west", west)?;
    let far = addresses_of(&plane, "default/far")?;

    let transit = plane.api.wait_for_annotation(
        Kind::NODE,
        "node2",
        "k8s.ovn.org/node-transit-switch-port-ifaddr",
    )?;
    assert_eq!(
        transit,
        json!({"ipv4": "100.88.0.4/16", "ipv6": "fd97::4/64"})
    );
    let node_switches = |ovn: &Ovn| {
        let dump = ovn.dump()?;
        let names = dump
            .names("Logical_Switch")
            .into_iter()
            .filter(|name| name.starts_with("node"));
        Ok(Vec::from_iter(names.map(str::to_owned)))
    };
    eventually_eq("east's switches", ["node0", "node1"], || {
        node_switches(east)
    })?;
    eventually_eq("west's switches", ["node2"], || node_switches(west))?;
    for address in far {
        let to = std::net::SocketAddr::new(address.parse()?, 80).to_string();
        eventually_eq("the way to the far pod", Verdict::to("tstor-node2"), || {
            Ok(east.connect("default_a", "tcp", &to, &[])?.verdict)
        })?;
    }

    let remote = |ovn| values(ovn, "Chassis", "name", &["other_config:is-remote=true"]);
    let is_bound = || {
        let chassis = values(east, "Chassis", "_uuid", &["name=chassis-node2"])?;
        Ok(!chassis.is_empty()
            && chassis
                == values(
                    east,
                    "Port_Binding",
                    "chassis",
                    &["logical_port=tstor-node2"],
                )?)
    };
    eventually_eq(
        "west's remote chassis",
        ["chassis-node0", "chassis-node1"],
        || remote(west),
    )?;
    eventually_eq("the remote port to be bound", true, is_bound)?;
    assert_eq!(
        values(east, "Encap", "ip", &["chassis_name=chassis-node2"])?,
        ["172.18.0.12"]
    );
    east.sbctl(&["chassis-del", "chassis-node2"])?;
    eventually_eq("the chassis to be mended", true, is_bound)?;

    plane.api.delete(Kind::NODE, "node2")?;
    eventually_eq("the chassis to go", [""; 0], || remote(east))?;
    assert_eq!(values(east, "Chassis", "name", &[])?, ["chassis-node0"]);
    eventually_eq("its rows to go", false, || {
        Ok(east.nbctl(&["show"])?.contains("node2"))
    })
}

#[test]
fn of_two_nodes_with_one_system_id_the_older_has_the_chassis_and_the_row_outlasts_it() -> Result<()>
{
    let plane = ControlPlane::start()?;
    let in_west = json!({"metadata": {"annotations": {"k8s.ovn.org/zone-name": "west"}}});
    // Within one second of each other, the first by name counts as older.
    for index in [0, 1] {
        plane
            .api
            .create(&machine(&plane, index, "cloned").with(in_west.clone()))?;
    }
    let _controller = plane.start_controller(&["--enable-interconnect"])?;
    let message = wait_for_event(&plane, Kind::NODE, "node1", "ChassisConflict")?;
    assert!(
        message.contains("system-id cloned belongs to the older Node node0"),
        "{message}"
    );
    let read = |table, column| values(&plane.ovn, table, column, &[]);
    eventually_eq("the older node's address", ["172.18.0.10"], || {
        read("Encap", "ip")
    })?;
    let row = read("Chassis", "_uuid")?;

    plane.api.delete(Kind::NODE, "node0")?;
    eventually_eq("the survivor's address", ["172.18.0.11"], || {
        read("Encap", "ip")
    })?;
    assert_eq!(read("Chassis", "hostname")?, ["node1"]);
    assert_eq!(read("Chassis", "_uuid")?, row);
    Ok(())
}

#[test]
fn a_problem_is_reported_by_only_one_controller() -> Result<()> {
    let plane = ControlPlane::start()?;
    let west = Databases::start()?;
    add_node(&plane, 0, "east")?;
    add_node(&plane, 1, "west")?;
    let _controllers = [
        start_manager(&plane)?,
        start_zone(&plane, "east", &plane.ovn)?,
        start_zone(&plane, "west", &west.ovn())?,
    ];
    let broken = json!({"metadata": {"annotations": {POD_NETWORKS: "?"}}});
    // Each controller publishes its Events in order, so those of the second round come last.
    for round in ["first", "second"] {
        for node in ["node0", "node1"] {
            let key = format!("default/{round}-{node}");
            plane
                .api
                .create(&objects::pod(&key, node).with(broken.clone()))?;
            wait_for_event(&plane, Kind::POD, &key, "MalformedAnnotation")?;
        }
        let node = if round == "first" { "node0" } else { "node1" };
        plane
            .api
            .annotate(Kind::NODE, node, "k8s.ovn.org/host-cidrs", Some("?"))?;
        wait_for_event(&plane, Kind::NODE, node, "MalformedAnnotation")?;
    }
    for (kind, key) in [
        (Kind::NODE, "node0"),
        (Kind::POD, "default/first-node0"),
        (Kind::POD, "default/first-node1"),
    ] {
        assert_eq!(plane.api.events(kind, key)?.len(), 1, "{key}");
    }
    Ok(())
}

#[test]
fn a_controller_refuses_the_database_of_another_zone() -> Result<()> {
    let plane = ControlPlane::start()?;
    let mut east = start_zone(&plane, "east", &plane.ovn)?;
    east.wait_for_log("in sync")?;
    east.stop()?;
    for mut stranger in [
        start_zone(&plane, "west", &plane.ovn)?,
        plane.start_controller(&[])?,
    ] {
        assert!(!stranger.wait()?.success());
        assert!(stranger.log()?.contains("belongs to zone east"));
    }
    Ok(())
}
