//! What `ovn-trace` says that packets do on the rows that the controller writes.

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{ControlPlane, Families, Kind, Verdict, eventually};
use serde_json::json;

use crate::expect::{add_pod, wait_for_event};

fn socket(address: &str, port: u16) -> Result<String> {
    Ok(std::net::SocketAddr::new(address.parse()?, port).to_string())
}

fn expect(
    plane: &ControlPlane,
    from: &str,
    protocol: &str,
    to: &str,
    verdict: &Verdict,
) -> Result<()> {
    eventually(
        &format!("{protocol} from {from} to {to} to be {verdict:?}"),
        || {
            let trace = plane.ovn.connect(from, protocol, to, &[])?;
            ensure!(trace.verdict == *verdict, "{}", trace.text);
            Ok(())
        },
    )
}

#[test]
fn pods_reach_each_other_their_host_and_services_in_every_family() -> Result<()> {
    for families in [Families::V4, Families::V6, Families::Dual] {
        let mut plane = ControlPlane::with_northd()?;
        plane.families = families;
        plane.add_node(0)?;
        plane.add_node(1)?;
        let _controller = plane.start_controller(&[])?;
        add_pod(&plane, "default/client", "node0")?;
        let server = add_pod(&plane, "default/server", "node1")?;
        let delivered = Verdict::to("default_server");
        for address in &server {
            expect(
                &plane,
                "default_client",
                "tcp",
                &socket(address, 8080)?,
                &delivered,
            )?;
            expect(
                &plane,
                "k8s-node0",
                "tcp",
                &socket(address, 8080)?,
                &delivered,
            )?;
        }
        for host in families.pick("172.18.0.10:22", "[fd00:172:18::a]:22") {
            expect(
                &plane,
                "default_client",
                "tcp",
                host,
                &Verdict::to("k8s-node0"),
            )?;
        }

        let protocols = ["TCP", "UDP", "SCTP"];
        let ports = |port: u16| {
            protocols
                .map(|name| json!({"name": name.to_lowercase(), "protocol": name, "port": port}))
        };
        let vips = families.pick("172.30.0.10", "fd00:172:30::10");
        plane.api.create(
            &objects::service("default/web", &vips).with(json!({"spec": {"ports": ports(80)}})),
        )?;
        for (index, (vip, backend)) in vips.iter().zip(&server).enumerate() {
            let (vip, slice) = (socket(vip, 80)?, format!("default/web-{index}"));
            expect(&plane, "default_client", "tcp", &vip, &Verdict::Rejected)?;
            plane.api.create(
                &objects::endpoint_slice(&slice, "web", &[backend])
                    .with(json!({"ports": ports(8080)})),
            )?;
            for protocol in protocols {
                expect(
                    &plane,
                    "default_client",
                    &protocol.to_lowercase(),
                    &vip,
                    &delivered,
                )?;
            }
            plane.api.delete(Kind::ENDPOINT_SLICE, &slice)?;
            expect(&plane, "default_client", "tcp", &vip, &Verdict::Rejected)?;
        }
    }
    Ok(())
}

#[test]
fn odd_but_legal_names_get_rows_of_their_own_that_ovn_can_parse() -> Result<()> {
    let plane = ControlPlane::with_northd()?;
    let (long_namespace, long_name) = ("n".repeat(63), "p".repeat(252));
    let nodes = ["1worker.example-one", "1worker.example-two"];
    for (index, node) in (0..).zip(nodes) {
        plane
            .api
            .create(&objects::node(node, index, plane.families))?;
    }
    for namespace in ["a", "a-b", "breth0", &long_namespace] {
        plane.api.create(&objects::namespace(namespace))?;
    }
    let _controller = plane.start_controller(&[])?;
    add_pod(&plane, "default/client", nodes[0])?;
    let long = ["1", "2"].map(|last| format!("{long_namespace}/{long_name}{last}"));
    for key in [
        "a/1abc", "a/a-b", "a/a.b", "a-b/c", "a/b-c", &long[0], &long[1],
    ] {
        let address = &add_pod(&plane, key, nodes[1])?[0];
        expect(
            &plane,
            "default_client",
            "tcp",
            &socket(address, 80)?,
            &Verdict::to(&key.replace('/', "_")),
        )?;
    }
    expect(
        &plane,
        "default_client",
        "tcp",
        "172.18.0.10:22",
        &Verdict::to(&format!("k8s-{}", nodes[0])),
    )?;

    // The names of this node and this pod collide with those of the cluster's own rows.
    plane
        .api
        .create(&objects::node("join", 2, plane.families))?;
    wait_for_event(&plane, Kind::NODE, "join", "ReservedNodeName")?;
    let namesake = format!("breth0/{}", nodes[0]);
    plane.api.create(&objects::pod(&namesake, nodes[0]))?;
    wait_for_event(&plane, Kind::POD, &namesake, "ReservedPodName")?;
    Ok(())
}
