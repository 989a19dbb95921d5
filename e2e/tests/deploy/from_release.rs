//! Upgrades from the last release, under traffic. `make test-upgrade` builds it and runs these.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{Host, Lab, Namespace, OVNKUBE, Options, PORT, Pod, Protocol, Role};
use ovnkube_e2e::objects::{self, With, key_of};
use ovnkube_e2e::{Chart, Kind, eventually, eventually_eq, product};
use serde_json::{Value, json};

use crate::cluster::{Cluster, FIRST_IMAGE, NEXT_IMAGE};
use crate::connections::{Connection, ForbiddenPath, TCP_PORT, broken_by};

const NODE_PORT: u16 = 30081;
const OUTSIDE_PORT: u16 = PORT + 77;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Central,
    Zones,
}

#[test]
fn programs_central() -> Result<()> {
    replace_the_programs(Mode::Central)
}

#[test]
fn programs_in_zones() -> Result<()> {
    replace_the_programs(Mode::Zones)
}

#[test]
fn chart_central() -> Result<()> {
    upgrade_the_chart(2, &[])
}

#[test]
fn chart_in_zones() -> Result<()> {
    upgrade_the_chart(2, &["mode=zones"])
}

#[test]
fn chart_with_three_members() -> Result<()> {
    upgrade_the_chart(3, &["database.members=3", "controller.replicas=2"])
}

/// A file that `e2e/build-release` has made.
fn released(file: &str) -> Result<PathBuf> {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("release");
    ensure!(path.join(file).exists(), "run `make test-upgrade`");
    Ok(path.join(file))
}

/// OVN stays as it is, and our programs are replaced one host at a time.
fn replace_the_programs(mode: Mode) -> Result<()> {
    let lab = Lab::start(Options {
        zones: mode == Mode::Zones,
        product: false,
        ..Options::default()
    })?;
    let (controller, agent) = match mode {
        Mode::Zones => (Role::ClusterManager, Role::Zone),
        Mode::Central => (Role::Master, Role::Node),
    };
    let mut hosts = vec![(lab.host("cp"), controller)];
    hosts.extend(lab.nodes().into_iter().map(|node| (node, agent)));
    for (host, role) in &hosts {
        let binary = install(host, *role == agent, |name| {
            released(&format!("bin/{name}"))
        })?;
        let flags = lab.product_flags(host, *role, &[])?;
        (host.daemon(OVNKUBE)).create([binary].into_iter().chain(flags))?;
    }
    let workload = Workload::start(&lab)?;

    workload.survives(|| {
        for (step, (host, role)) in hosts.iter().enumerate() {
            host.daemon(OVNKUBE).stop()?;
            install(host, *role == agent, product)?;
            host.daemon(OVNKUBE).restart()?;
            // Old and new programs must work together in between.
            workload.ensure_new_service_works(&format!("step-{step}"))?;
        }
        Ok(())
    })?;
    (hosts.iter()).try_for_each(|(host, _)| host.daemon(OVNKUBE).ensure_running())
}

/// Copies the programs that `find` names to `host`, and returns the path of `ovnkube-rs` there.
fn install(host: &Host, is_node: bool, find: impl Fn(&str) -> Result<PathBuf>) -> Result<String> {
    let copy = |name, folder: PathBuf| {
        // A running program cannot be overwritten, only replaced.
        let new = folder.join("new");
        fs::copy(find(name)?, &new)?;
        fs::rename(new, folder.join(name))?;
        anyhow::Ok(folder.join(name).display().to_string())
    };
    if is_node {
        copy("ovn-k8s-cni-overlay", host.dir().join("cni-bin"))?;
    }
    copy("ovnkube-rs", host.dir())
}

/// Upgrades from the release's chart and image to ours, OVN included, and then upgrades Open
/// vSwitch.
fn upgrade_the_chart(nodes: u8, values: &[&str]) -> Result<()> {
    let (chart, image) = (
        released("source/deploy/chart")?,
        released("image/image.tar")?,
    );
    let cluster = Cluster::install_from(&chart, &image, nodes, values)?;
    let workload = Workload::start(&cluster.lab)?;
    let secrets = || {
        let all = cluster.lab.api()?.list(Kind("v1", "Secret"))?.into_iter();
        let tls = all.filter(|secret| secret["type"] == "kubernetes.io/tls");
        let ours = tls.filter(|secret| secret["metadata"]["namespace"] == Chart::NAMESPACE);
        anyhow::Ok(Vec::from_iter(ours.map(|mut it| it["data"].take())))
    };
    let (certificates, switches) = (secrets()?, cluster.pods("ovs")?);
    let databases = match values.contains(&"mode=zones") {
        true => "node",
        false => "database",
    };
    ensure!(certificates.is_empty() == (databases == "node"));
    println!("released: {}", versions(&cluster)?);

    // On the kernel datapath the chart keeps the old Open vSwitch by default. On the userspace one
    // that would break new connections to node ports, so the chart refuses until `ovs.image` is
    // set.
    let refusal = cluster.chart.apply(&["image.tag=2"]).err();
    let refusal = format!("{:#}", refusal.context("the chart did not ask")?);
    ensure!(refusal.contains("add --set ovs.image="), "{refusal}");
    workload.survives(|| cluster.apply(&["image.tag=2", &format!("ovs.image={FIRST_IMAGE}")]))?;
    println!("upgraded: {}", versions(&cluster)?);
    ensure!(secrets()? == certificates, "the certificates changed");
    assert_eq!(cluster.pods("ovs")?, switches);
    for pod in cluster.pods(databases)? {
        for short in ["nb", "sb"] {
            let socket = format!("/run/ovn/ovn{short}_db.sock");
            let schema = format!("/usr/share/ovn/ovn-{short}.ovsschema");
            ensure_converted(&cluster, &pod, short, &socket, &schema)?;
        }
    }
    let controller = cluster.pods("controller")?;
    eventually("nothing to be stuck", || {
        cluster.sh(&controller[0], "controller", "ovnkube-rs status")
    })?;
    cluster.ensure_no_crash_or_refusal()?;

    // The userspace datapath's conntrack table is lost with ovs-vswitchd, so connections may break.
    println!("restarting Open vSwitch:");
    broken_by(&workload.connections, &workload.forbidden, || {
        cluster.apply(&[&format!("ovs.image={NEXT_IMAGE}")])?;
        workload.ensure_new_service_works("restarted")
    })?;
    println!("restarted: {}", versions(&cluster)?);
    for pod in cluster.pods("ovs")? {
        let schema = "/usr/share/openvswitch/vswitch.ovsschema";
        ensure_converted(&cluster, &pod, "ovs", "/run/openvswitch/db.sock", schema)?;
    }
    workload.check()
}

fn versions(cluster: &Cluster) -> Result<String> {
    let ask = "for daemon in ovn-controller /run/openvswitch/ovs-vswitchd.*.ctl; do
        ovn-appctl --target=$daemon version | head -n 1; done | sort -u | xargs";
    cluster.sh(&cluster.pod_on("node", "n1")?, "ovn-controller", ask)
}

/// The database on `socket` has the schema of the container's image.
fn ensure_converted(
    cluster: &Cluster,
    pod: &str,
    container: &str,
    socket: &str,
    schema: &str,
) -> Result<()> {
    let wanted = cluster.sh(
        pod,
        container,
        &format!("ovsdb-tool schema-version {schema}"),
    )?;
    let name = format!("$(ovsdb-tool schema-name {schema})");
    let ask = format!("ovsdb-client get-schema-version unix:{socket} {name}");
    eventually_eq(schema, wanted, || cluster.sh(pod, container, &ask))
}

/// Pods, a Service and policies, with connections through them in both families.
struct Workload<'a> {
    lab: &'a Lab,
    connections: Vec<Connection>,
    forbidden: Vec<ForbiddenPath>,
    /// Each pod with its [`addresses`] at the start.
    pods: Vec<(Pod, Value)>,
    namespace: Namespace<'a>,
}

impl<'a> Workload<'a> {
    fn start(lab: &'a Lab) -> Result<Self> {
        let (api, ns) = (lab.api()?, lab.namespace("upgrade")?);
        let port = json!({"port": 80, "targetPort": TCP_PORT, "nodePort": NODE_PORT});
        let service = json!({"spec": {"type": "NodePort", "ports": [port]}});
        let cluster_ips = ns.expose(&ns.service("web").with(service))?;
        let [client, stranger, web] = ns.run([
            ns.pod("client", "n1"),
            ns.pod("stranger", "n1"),
            ns.pod("web", "n2"),
        ])?;
        let (ext, n1) = (lab.host("ext"), lab.host("n1"));
        let (outside, outside_ips) = (ext.netns()?, lab.addresses(&ext)?);
        lab.serve(&ext, OUTSIDE_PORT)?;

        let mut forbidden = Vec::new();
        for (from, ips, port, server) in [
            (&stranger, &web.ips, PORT, &web.netns),
            (&client, &outside_ips, OUTSIDE_PORT, &outside),
        ] {
            for &ip in ips {
                let to = (ip, port).into();
                forbidden.push(ForbiddenPath::while_open(&from.netns, to, server)?);
            }
        }
        for (app, kind) in [("web", "Ingress"), ("client", "Egress")] {
            let spec = json!({
                "podSelector": objects::app(app),
                "policyTypes": [kind],
                kind.to_lowercase(): [{"ports": [{"port": TCP_PORT}]}],
            });
            api.create(&objects::network_policy(&ns.key(app), spec))?;
        }
        (forbidden.iter()).try_for_each(ForbiddenPath::wait_until_denied)?;

        let (pod, node_ips) = (&client.netns, lab.addresses(&n1)?);
        let mut connections = Vec::new();
        for (path, from, ips, port, server) in [
            ("pod to pod", pod, &web.ips, TCP_PORT, &web.netns),
            ("cluster IP", pod, &cluster_ips, 80, &web.netns),
            ("node port", &outside, &node_ips, NODE_PORT, &web.netns),
            ("to the outside", pod, &outside_ips, TCP_PORT, &outside),
        ] {
            ensure!(ips.len() == 2, "{path} lacks a family: {ips:?}");
            for &ip in ips {
                connections.extend(Connection::open(path, from, (ip, port).into(), server)?);
            }
        }
        let pods = [client, stranger, web].map(|pod| Ok((pod.clone(), addresses(lab, &pod)?)));
        Ok(Self {
            lab,
            connections,
            forbidden,
            pods: pods.into_iter().collect::<Result<_>>()?,
            namespace: ns,
        })
    }

    /// Shows that the controller, ovn-northd and each node's agent and ovn-controller are at work.
    fn ensure_new_service_works(&self, name: &str) -> Result<()> {
        self.namespace.ensure_new_service_works(name, "stranger")
    }

    /// No connection breaks, no policy opens, and no pod is renumbered.
    fn survives(&self, upgrade: impl FnOnce() -> Result<()>) -> Result<()> {
        let broken = broken_by(&self.connections, &self.forbidden, || {
            upgrade()?;
            self.check()
        })?;
        ensure!(broken.is_empty(), "{broken:#?}");
        Ok(())
    }

    /// The old pods have their addresses, and new ones get others and reach them. A pod starts only
    /// once its node's ovn-controller has written its flows, so all of those are at work again.
    fn check(&self) -> Result<()> {
        let ns = &self.namespace;
        let new = ns.run([ns.pod("new-1", "n1"), ns.pod("new-2", "n2")])?;
        for (pod, before) in &self.pods {
            assert_eq!(addresses(self.lab, pod)?, *before);
            assert!((new.iter().flat_map(|new| &new.ips)).all(|ip| !pod.ips.contains(ip)));
        }
        let client = self.pods.first().context("there is no pod")?;
        for pod in &new {
            for &ip in &client.0.ips {
                assert_eq!(pod.netns.reach(Protocol::Tcp, (ip, PORT))?.server, "client");
            }
        }
        new.iter().try_for_each(|pod| ns.delete(pod))
    }
}

/// What the annotation, the kubelet and the pod's own interface say.
fn addresses(lab: &Lab, pod: &Pod) -> Result<Value> {
    let (api, key) = (lab.api()?, key_of(&pod.object));
    let networks = api.wait_for_annotation(Kind::POD, &key, "k8s.ovn.org/pod-networks")?;
    let status = &api.get(Kind::POD, &key)?["status"];
    Ok(json!([
        networks["default"]["ip_addresses"],
        networks["default"]["mac_address"],
        status["podIPs"],
        status["containerStatuses"][0]["containerID"],
        pod.netns.sh("ip -brief address show eth0 scope global")?,
    ]))
}
