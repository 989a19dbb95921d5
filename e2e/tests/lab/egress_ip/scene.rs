//! The pods, the EgressIP and the outside host that all stages share.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, ensure};
use ipnetwork::IpNetwork;
use ovnkube_e2e::lab::{Capture, Captured, Lab, Namespace, Netns, PORT, Pod, Protocol};
use ovnkube_e2e::objects::{With, app};
use ovnkube_e2e::{Kind, eventually, eventually_eq, members, side_by_side};
use serde_json::{Value, json};

pub const NAME: &str = "main";
pub const ADDRESSES: [IpAddr; 2] = on_underlay(101, 0x101);
pub const MORE_ADDRESSES: [IpAddr; 2] = on_underlay(102, 0x102);
/// Off-link addresses of `ext`. Only selected pods send to them.
pub const OUTSIDE: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
];
pub const NODES: [&str; 3] = ["n1", "n2", "n3"];
/// The host port of each selected pod.
pub const HOST_PORT: u16 = 7001;

const fn on_underlay(v4: u8, v6: u16) -> [IpAddr; 2] {
    [
        IpAddr::V4(Ipv4Addr::new(172, 18, 0, v4)),
        IpAddr::V6(Ipv6Addr::new(0xfd00, 0x18, 0, 0, 0, 0, 0, v6)),
    ]
}

pub struct Scene<'a> {
    pub lab: &'a Lab,
    _chatter: Vec<Chatter>,
    pub namespace: Namespace<'a>,
    /// The selected pods, one on each of [`NODES`].
    pub clients: [Pod; 3],
    /// A pod on `n2` that is not selected.
    pub other: Pod,
    pub other_service: Vec<IpAddr>,
    /// It leads to the selected pods, with `externalTrafficPolicy: Local`.
    pub node_port: u16,
    pub ext: Netns,
    capture: Capture,
}

impl<'a> Scene<'a> {
    pub fn set_up(lab: &'a Lab) -> Result<Self> {
        let (api, namespace, ext) = (lab.api()?, lab.namespace("egress")?, lab.host("ext"));
        api.install_crds(&[Kind::EGRESS_IP])?;
        // Like a switch with a long-lived cache, `ext` learns of a move only if it is announced.
        ext.sh("for family in ipv4 ipv6; do
            sysctl -qw net.$family.neigh.eth0.base_reachable_time_ms=7200000 \
                net.$family.neigh.eth0.delay_first_probe_time=7200
        done")?;
        let listen = [&OUTSIDE[..], &lab.addresses(&ext)?].concat();
        lab.serve_at(&ext, "outside", &at(&listen, PORT))?;
        for node in lab.nodes() {
            lab.serve_at(&node, "all", &[(Ipv6Addr::UNSPECIFIED, PORT).into()])?;
        }
        let capture = Capture::start(&ext.netns()?)?;
        api.put_spec(Kind::EGRESS_IP, NAME, spec(&ADDRESSES, "client"))?;
        for node in NODES {
            eventually("the EgressIP's rows", || {
                let rows = lab.ovn_of(node).nbctl(&["list", "Logical_Router_Policy"])?;
                ensure!(rows.contains("egressips/main"), "they are missing");
                Ok(())
            })?;
        }

        let clients = namespace.run(NODES.map(|node| {
            let mut pod = namespace.pod(&format!("client-{node}"), node);
            pod["spec"]["containers"][0]["ports"][0]["hostPort"] = HOST_PORT.into();
            pod
        }))?;
        let chatter = clients.iter().map(|pod| Chatter::start(&pod.netns, PORT));
        let chatter = chatter.collect::<Result<_>>()?;
        let [other] = namespace.run([namespace.pod("other", "n2")])?;
        let local = json!({"spec": {"type": "NodePort", "externalTrafficPolicy": "Local"}});
        let mut service = api.create(&namespace.service("client").with(local))?;
        let scene = Self {
            lab,
            _chatter: chatter,
            clients,
            other,
            other_service: namespace.expose(&namespace.service("other"))?,
            node_port: serde_json::from_value(service["spec"]["ports"][0]["nodePort"].take())?,
            namespace,
            ext: ext.netns()?,
            capture,
        };
        scene.set_assignable("n2", true)?;
        scene.wait_for_holder("n2")?;
        Ok(scene)
    }

    pub fn set_assignable(&self, node: &str, is_assignable: bool) -> Result<()> {
        let labels = json!({"k8s.ovn.org/egress-assignable": is_assignable.then_some("yes")});
        let patch = json!({"metadata": {"labels": labels}});
        self.lab.api()?.patch(Kind::NODE, node, &patch).map(drop)
    }

    pub fn set_addresses(&self, addresses: &[IpAddr]) -> Result<()> {
        let patch = json!({"spec": {"egressIPs": addresses}});
        (self.lab.api()?.patch(Kind::EGRESS_IP, NAME, &patch)).map(drop)
    }

    /// The node of each item in an EgressIP's status, sorted.
    pub fn holders(&self, name: &str) -> Result<Vec<String>> {
        let object = self.lab.api()?.get(Kind::EGRESS_IP, name)?;
        let items = members(&object["status"]["items"]).iter();
        let mut nodes =
            Vec::from_iter(items.filter_map(|it| Some(it["node"].as_str()?.to_owned())));
        nodes.sort();
        Ok(nodes)
    }

    /// Waits until `node` is assigned both of [`ADDRESSES`], and has them on a link.
    pub fn wait_for_holder(&self, node: &str) -> Result<()> {
        eventually_eq("the assignment", [node; 2], || self.holders(NAME))?;
        eventually_eq("the addresses", ADDRESSES, || self.held_by(node))
    }

    /// Those of [`ADDRESSES`] that are on a link of `node`.
    pub fn held_by(&self, node: &str) -> Result<Vec<IpAddr>> {
        let listing = self.lab.host(node).sh("ip -o address")?;
        let is_held = |address: &IpAddr| listing.contains(&format!(" {address}/"));
        Ok(ADDRESSES.into_iter().filter(is_held).collect())
    }

    /// Waits until the outside answers these pods, by TCP and UDP, at [`ADDRESSES`].
    pub fn ensure_answered(&self, pods: &[Pod]) -> Result<()> {
        let calls = pods.iter().flat_map(|pod| [0, 1].map(|it| (pod, it)));
        side_by_side(calls, |(pod, family)| {
            [Protocol::Udp, Protocol::Tcp]
                .into_iter()
                .try_for_each(|protocol| {
                    eventually_eq(&pod.name, ADDRESSES[family], || {
                        Ok(pod.netns.ask(protocol, (OUTSIDE[family], PORT))?.client)
                    })
                })
        })
    }

    /// What `ext` has seen since the last call. It fails if a packet has had a wrong source.
    pub fn checked_capture(&self) -> Result<Captured> {
        let captured = self.capture.take()?;
        let inner = [
            "10.128.0.0/14",
            "fd00:10:128::/48",
            "100.64.0.0/16",
            "fd98::/64",
        ];
        let inner = inner.map(str::parse::<IpNetwork>);
        for (source, destination, port) in &captured.packets {
            let is_egress = ADDRESSES.contains(source) || MORE_ADDRESSES.contains(source);
            let is_inner = inner.iter().flatten().any(|it| it.contains(*source));
            ensure!(
                !is_inner && (is_egress || !OUTSIDE.contains(destination)),
                "a packet for {destination} left as {source}; its UDP port is {port:?}"
            );
        }
        Ok(captured)
    }
}

pub fn spec(addresses: &[IpAddr], selected: &str) -> Value {
    json!({"egressIPs": addresses, "namespaceSelector": {}, "podSelector": app(selected)})
}

pub fn at(addresses: &[IpAddr], port: u16) -> Vec<SocketAddr> {
    Vec::from_iter(addresses.iter().map(|&ip| SocketAddr::new(ip, port)))
}

/// Sends datagrams to [`OUTSIDE`], in one long flow and in many new ones, until it is dropped or
/// for 20 minutes. The namespace need have no interface yet.
pub struct Chatter(Option<(mpsc::Sender<()>, JoinHandle<Result<()>>)>);

impl Chatter {
    pub fn start(netns: &Netns, port: u16) -> Result<Self> {
        let (netns, (stop, stopped)) = (netns.clone(), mpsc::channel());
        let steady = netns.enter(|| Ok(UdpSocket::bind("[::]:0")?))?;
        let send = move || {
            for _ in 0..24_000 {
                for socket in [&steady, &UdpSocket::bind("[::]:0")?] {
                    for to in at(&OUTSIDE, port) {
                        // There may be no route yet.
                        let _ = socket.send_to(b"?", to);
                    }
                }
                let pause = Duration::from_millis(50);
                if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
            Ok(())
        };
        Ok(Self(Some((stop, thread::spawn(move || netns.enter(send))))))
    }
}

impl Drop for Chatter {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
