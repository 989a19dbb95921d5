//! Pods under a NetworkPolicy, admin policies, a firewall, a QoS and an EgressIP, with the paths between them.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::{Lab, Namespace, Netns, PORT, Pod, Protocol};
use ovnkube_e2e::objects::{self, With, app};
use ovnkube_e2e::{Kind, side_by_side};
use serde_json::{Value, json};

use crate::probes::{self, Expected, Path, Tally};

const ADMIN_DENIES: &str = "admin policy denies";
const POLICY_DENIES: &str = "NetworkPolicy denies";
const NODE_PORT: u16 = 30080;
const EGRESS_IPS: [&str; 2] = ["172.18.0.101", "fd00:18::101"];
/// Off-link addresses of `ext`.
const OUTSIDE: [&str; 2] = ["198.51.100.1", "2001:db8::1"];
/// The firewall denies the first port there, and allows the second until that is revoked.
const CLOSED_PORT: u16 = 8081;
const REVOKED_PORT: u16 = 8082;

/// What may happen to each path during a step.
#[derive(Clone, Copy)]
pub struct Limits {
    lost: usize,
    /// The paths that may have wrong answers.
    open: &'static [&'static str],
}

impl Limits {
    /// Five seconds of probes may be lost. A node that loses its flows is away for longer.
    const STRICT: Self = Self {
        lost: 100,
        open: &[],
    };
    pub const OUTAGE: Self = Self {
        lost: usize::MAX,
        ..Self::STRICT
    };
    /// Whenever Go ovnkube's controller starts, also after itself, it empties the port groups that
    /// isolate pods and fills them again.
    pub const GO_STARTS: Self = Self {
        open: &[POLICY_DENIES],
        ..Self::STRICT
    };

    /// These limits if `applies`, and else the strict ones.
    pub fn only_if(self, applies: bool) -> Self {
        if applies { self } else { Self::STRICT }
    }
}

pub struct Workload<'a> {
    lab: &'a Lab,
    namespace: Namespace<'a>,
    cluster_ips: Vec<IpAddr>,
    paths: Vec<Path>,
    /// One path each that a NetworkPolicy, an admin policy and the firewall allow until revoked.
    revocable: Vec<Path>,
}

fn path(name: &'static str, from: &Netns, to: (IpAddr, u16), expected: Expected) -> Path {
    Path {
        name,
        from: from.clone(),
        to: to.into(),
        expected,
    }
}

/// Go ovnkube's plugin leaves checksum offload on, which the userspace datapath cannot handle.
fn run<const N: usize>(namespace: &Namespace, pods: [(&str, &str); N]) -> Result<[Pod; N]> {
    let pods = namespace.run(pods.map(|(name, node)| namespace.pod(name, node)))?;
    for pod in &pods {
        pod.netns.sh("ethtool -K eth0 tx off")?;
    }
    Ok(pods)
}

impl<'a> Workload<'a> {
    pub fn start(lab: &'a Lab) -> Result<Self> {
        use Expected::{Answer, AnswerAs, Silence};
        let (api, namespace, ext) = (lab.api()?, lab.namespace("work")?, lab.host("ext"));
        let outside = [OUTSIDE[0].parse::<IpAddr>()?, OUTSIDE[1].parse()?];
        let ports = [PORT, CLOSED_PORT, REVOKED_PORT];
        let listen = outside.map(|ip| ports.map(|port| SocketAddr::new(ip, port)));
        lab.serve_at(&ext, "outside", &listen.concat())?;
        let mut service = namespace
            .service("web")
            .with(json!({"spec": {"type": "NodePort"}}));
        for port in 0..2 {
            service["spec"]["ports"][port]["nodePort"] = NODE_PORT.into();
        }
        let cluster_ips = namespace.expose(&service)?;
        let [client, far, guest, stranger, _web, db, vault] = run(
            &namespace,
            [
                ("client-1", "n1"),
                ("client-2", "n2"),
                ("guest", "n1"),
                ("stranger", "n1"),
                ("web", "n2"),
                ("db", "n2"),
                ("vault", "n2"),
            ],
        )?;
        let (mut paths, mut revocable) = (Vec::new(), Vec::new());
        let (n1, ext) = (lab.host("n1"), ext.netns()?);
        for family in 0..2 {
            let at = |pod: &Pod| (pod.ips[family], PORT);
            let [service, node_port] = [
                (cluster_ips[family], 80),
                (lab.addresses(&n1)?[family], NODE_PORT),
            ];
            let (out, egress_ip) = (outside[family], AnswerAs(EGRESS_IPS[family].parse()?));
            paths.extend([
                path("NetworkPolicy allows", &client.netns, at(&db), Answer),
                path(POLICY_DENIES, &stranger.netns, at(&db), Silence),
                path("admin policy allows", &client.netns, at(&vault), Answer),
                path(ADMIN_DENIES, &stranger.netns, at(&vault), Silence),
                path("firewall allows", &stranger.netns, (out, PORT), Answer),
                path(
                    "firewall denies",
                    &stranger.netns,
                    (out, CLOSED_PORT),
                    Silence,
                ),
                path("EgressIP from n1", &client.netns, (out, PORT), egress_ip),
                path("EgressIP from n2", &far.netns, (out, PORT), egress_ip),
                path("cluster IP", &client.netns, service, Answer),
                path("cluster IP from a host", &n1.netns()?, service, Answer),
                path("node port", &ext, node_port, Answer),
            ]);
            revocable.extend([
                path("NetworkPolicy's guest", &guest.netns, at(&db), Answer),
                path("admin policy's guest", &guest.netns, at(&vault), Answer),
                path(
                    "firewall's second port",
                    &guest.netns,
                    (out, REVOKED_PORT),
                    Answer,
                ),
            ]);
        }
        let all = paths.iter().chain(&revocable);
        side_by_side(all, |it| it.from.reach(Protocol::Udp, it.to).map(drop))?;

        let assignable = json!({"metadata": {"labels": {"k8s.ovn.org/egress-assignable": ""}}});
        // Go ovnkube gives a node only one address of an object.
        for node in ["n1", "n2"] {
            api.patch(Kind::NODE, node, &assignable)?;
        }
        let own = json!({"matchLabels": {"kubernetes.io/metadata.name": namespace.name}});
        let spec = json!({"egressIPs": EGRESS_IPS, "namespaceSelector": own, "podSelector": app("client")});
        api.put_spec(Kind::EGRESS_IP, "clients", spec)?;
        let marks = json!({"egress": [{"dscp": 10, "podSelector": app("guest")}]});
        api.put_spec(Kind::EGRESS_QOS, &namespace.key("default"), marks)?;
        let workload = Self {
            lab,
            namespace,
            cluster_ips,
            paths,
            revocable,
        };
        workload.put_policies(false)?;
        side_by_side(&workload.paths, Path::wait_until_as_expected)?;
        Ok(workload)
    }

    fn put_policies(&self, admits_guest: bool) -> Result<()> {
        let (api, ns) = (self.lab.api()?, &self.namespace);
        let from = |name| json!({"podSelector": app("db"), "ingress": [{"from": [{"podSelector": app(name)}]}]});
        api.put_spec(Kind::NETWORK_POLICY, &ns.key("client"), from("client"))?;
        let pods = |name| json!({"pods": {"namespaceSelector": {}, "podSelector": app(name)}});
        let admin = |priority, action, peers: Value| json!({"priority": priority, "subject": pods("vault"), "ingress": [{"action": action, "from": peers}]});
        // Each of these decides against one of a lower rank.
        let everybody = json!([{"namespaces": {}}]);
        let denied = json!([pods("stranger"), pods("guest")]);
        api.put_spec(Kind::ADMIN_POLICY, "deny", admin(20, "Deny", denied))?;
        api.put_spec(Kind::ADMIN_POLICY, "allow", admin(30, "Allow", everybody))?;

        let rule = |action, cidr, port| json!({"type": action, "to": {"cidrSelector": cidr}, "ports": [{"protocol": "UDP", "port": port}]});
        let second = if admits_guest { "Allow" } else { "Deny" };
        let rules = ["198.51.100.0/24", "2001:db8::/64"].map(|cidr| {
            [
                rule(second, cidr, REVOKED_PORT),
                rule("Deny", cidr, CLOSED_PORT),
            ]
        });
        api.put_spec(
            Kind::EGRESS_FIREWALL,
            &ns.key("default"),
            json!({"egress": rules.concat()}),
        )?;

        if admits_guest {
            api.create(&objects::network_policy(&ns.key("guest"), from("guest")))?;
            let guest = admin(10, "Allow", json!([pods("guest")]));
            api.put_spec(Kind::ADMIN_POLICY, "guest", guest)?;
        } else if api.find(Kind::ADMIN_POLICY, "guest")?.is_some() {
            api.delete(Kind::NETWORK_POLICY, &ns.key("guest"))?;
            api.delete(Kind::ADMIN_POLICY, "guest")?;
        }
        Ok(())
    }

    /// Does `work` under probes, and prints what was lost. Fails if a path exceeds `limits`.
    fn probe(&self, name: &str, limits: Limits, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let tallies = probes::during(&self.paths, work)?;
        let sent: usize = tallies.iter().map(|it| it.sent).sum();
        println!("{name}: {sent} probes");
        let mut failed = Vec::new();
        for (path, Tally { lost, wrong, .. }) in self.paths.iter().zip(tallies) {
            if lost + wrong > 0 {
                println!(
                    "    {} at {}: {lost} lost, {wrong} wrong",
                    path.name, path.to
                );
            }
            if lost > limits.lost || wrong > 0 && !limits.open.contains(&path.name) {
                failed.push(path.name);
            }
        }
        ensure!(failed.is_empty(), "{name}: {failed:?}");
        Ok(())
    }

    /// Nothing denied may pass during `work`, no source may change, and few probes may be lost.
    /// Afterwards every path works, as does a new pod on each node.
    pub fn step(&self, name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.step_within(Limits::STRICT, name, work)
    }

    /// The same, with other limits.
    pub fn step_within(
        &self,
        limits: Limits,
        name: &str,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.probe(name, limits, || {
            work()?;
            side_by_side(&self.paths, Path::wait_until_as_expected)
        })?;
        for pod in run(&self.namespace, [("new-1", "n1"), ("new-2", "n2")])? {
            for &ip in &self.cluster_ips {
                pod.netns.reach(Protocol::Tcp, (ip, 80))?;
            }
            self.namespace.delete(&pod)?;
        }
        Ok(())
    }

    /// Shows that every node's flows follow the cluster.
    pub fn ensure_new_service_works(&self) -> Result<()> {
        let name = format!("new-{}", fastrand::u32(..));
        self.namespace.ensure_new_service_works(&name, "web")?;
        (self.lab.api()?).delete(Kind::SERVICE, &self.namespace.key(&name))
    }

    /// Allows three paths, does `meanwhile`, and revokes them. Each must then close.
    pub fn check_revocation(
        &self,
        name: &str,
        meanwhile: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.put_policies(true)?;
        side_by_side(&self.revocable, |it| {
            it.from.reach(Protocol::Udp, it.to).map(drop)
        })?;
        // A Go master that starts without `hand-back begin` replaces our admin rules with a gap.
        let limits = Limits {
            open: &[ADMIN_DENIES, POLICY_DENIES],
            ..Limits::OUTAGE
        };
        self.probe(name, limits, meanwhile)?;
        self.put_policies(false)?;
        let closed = self.revocable.iter().map(|it| Path {
            expected: Expected::Silence,
            ..it.clone()
        });
        side_by_side(closed.chain(self.paths.clone()), |it| {
            it.wait_until_as_expected()
        })
    }
}
