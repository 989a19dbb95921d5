//! Multicast by namespace, with real packets.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail};
use ovnkube_e2e::lab::{Lab, Pod};
use ovnkube_e2e::{Kind, eventually, objects};
use serde_json::json;
use socket2::SockRef;

const ANNOTATION: &str = "k8s.ovn.org/multicast-enabled";
const PORT: u16 = 5000;
/// The last is a permanent group, which Go ovnkube lets every namespace send to.
const GROUPS: [&str; 3] = ["239.1.2.3", "ff3e::4321:1234", "ff05::4321:1235"];

/// A pod that has joined a group, and can send to it.
struct Member {
    name: String,
    socket: UdpSocket,
    group: IpAddr,
}

impl Member {
    fn join(pod: &Pod, group: IpAddr) -> Result<Self> {
        let socket = pod.netns.enter(|| {
            let socket = UdpSocket::bind((group, PORT))?;
            match group {
                IpAddr::V4(group) => {
                    socket.join_multicast_v4(&group, &Ipv4Addr::UNSPECIFIED)?;
                    socket.set_multicast_loop_v4(false)?;
                    socket.set_multicast_ttl_v4(8)?;
                }
                IpAddr::V6(group) => {
                    socket.join_multicast_v6(&group, 0)?;
                    socket.set_multicast_loop_v6(false)?;
                    SockRef::from(&socket).set_multicast_hops_v6(8)?;
                }
            }
            socket.set_nonblocking(true)?;
            Ok(socket)
        })?;
        let name = pod.name.clone();
        Ok(Self {
            name,
            socket,
            group,
        })
    }
}

/// Has every member send once, and returns what has arrived since the last call, as `FROM>TO`.
fn exchange(members: &[Member]) -> Result<BTreeSet<String>> {
    for Member {
        name,
        socket,
        group,
    } in members
    {
        socket.send_to(name.as_bytes(), SocketAddr::new(*group, PORT))?;
    }
    sleep(Duration::from_millis(200));
    let (mut arrived, mut buffer) = (BTreeSet::new(), [0; 64]);
    for Member { name, socket, .. } in members {
        while let Ok(length) = socket.recv(&mut buffer) {
            arrived.insert(format!("{}>{name}", str::from_utf8(&buffer[..length])?));
        }
    }
    Ok(arrived)
}

#[test]
fn multicast_stays_within_a_namespace_that_enables_it() -> Result<()> {
    let lab = Lab::shared()?;
    let api = lab.api()?;
    let [first, second] = [lab.namespace("multicast")?, lab.namespace("multicast")?];
    api.annotate(Kind::NAMESPACE, &first.name, ANNOTATION, Some("true"))?;
    let deny_all = json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]});
    api.create(&objects::network_policy(&first.key("deny-all"), deny_all))?;
    let ours = first.run([
        first.pod("a", "n1"),
        first.pod("b", "n1"),
        first.pod("c", "n2"),
    ])?;
    let theirs = second.run([second.pod("x", "n1"), second.pod("y", "n2")])?;
    let among_ours = ["a>b", "a>c", "b>a", "b>c", "c>a", "c>b"];
    let among_theirs = ["x>y", "y>x"];
    let within_each = [&among_ours[..], &among_theirs].concat();
    // `allowed` is what may arrive while a change is on its way.
    let expect = |wanted: &[&str], allowed: &[&str]| {
        GROUPS.into_iter().try_for_each(|group| {
            let address = group.parse()?;
            // Each attempt joins anew, since a report is dropped until its namespace is enabled.
            eventually(&format!("multicast to {group}"), || {
                let pods = ours.iter().chain(&theirs);
                let members =
                    Result::<Vec<_>>::from_iter(pods.map(|it| Member::join(it, address)))?;
                let mut arrived = BTreeSet::new();
                for _ in 0..20 {
                    arrived = exchange(&members)?;
                    assert!(
                        arrived.iter().all(|it| allowed.contains(&&**it)),
                        "{group}: {arrived:?}"
                    );
                    if arrived.iter().eq(wanted) {
                        return Ok(());
                    }
                }
                bail!("{arrived:?} arrived")
            })
        })
    };
    expect(&among_ours, &among_ours)?;
    api.annotate(Kind::NAMESPACE, &second.name, ANNOTATION, Some("true"))?;
    expect(&within_each, &within_each)?;
    api.annotate(Kind::NAMESPACE, &first.name, ANNOTATION, None)?;
    expect(&among_theirs, &within_each)
}
