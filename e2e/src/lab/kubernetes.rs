//! The Kubernetes control plane on `cp`, and containerd and kubelet on each node.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ipnetwork::IpNetwork;
use serde_json::{Value, json};

use super::{CLUSTER_DOMAIN, Host, IMAGE, Lab, dns, image};
use crate::objects::{With, named};
use crate::{Kind, members};

/// The controllers that kube-controller-manager runs. Others are left out to save CPU.
const CONTROLLERS: &str = "endpointslice,endpointslicemirroring,garbagecollector,namespace,\
    serviceaccount,root-ca-cert-publisher";
const WORKLOAD_CONTROLLERS: &str = "daemonset,deployment,job,nodelifecycle,replicaset,statefulset";

/// The address at `offset` in each range of Services. The Service `kubernetes` has the first.
pub(super) fn service_addresses(lab: &Lab, offset: u8) -> Result<Vec<IpAddr>> {
    let nth = |range: &str| {
        let address = match range.parse()? {
            IpNetwork::V4(range) => range.nth(offset.into()).map(IpAddr::from),
            IpNetwork::V6(range) => range.nth(offset.into()).map(IpAddr::from),
        };
        address.context("the range is too small")
    };
    let ranges = lab.options.families.service_cidrs();
    ranges.split(',').map(nth).collect()
}

/// A unix socket that leads to the API server, as seen from outside the lab.
pub(super) fn api_socket(lab: &Lab) -> PathBuf {
    lab.host("cp").dir().join("run/kube-apiserver.sock")
}

/// The kubeconfig of `user`, for use inside the lab.
fn kubeconfig(lab: &Lab, user: &str) -> String {
    lab.pki().file(&format!("{user}.conf"))
}

impl Lab {
    /// An administrator's kubeconfig, for use on any host of the lab.
    pub fn kubeconfig(&self) -> String {
        kubeconfig(self, "admin")
    }
}

fn api_address(lab: &Lab) -> Result<SocketAddr> {
    Ok(SocketAddr::new(lab.control_address()?, 6443))
}

pub(super) fn start_api_server(lab: &Lab) -> Result<()> {
    let (cp, pki, address) = (lab.host("cp"), lab.pki(), api_address(lab)?);
    pki.write_kubeconfig(lab.kubeconfig().as_ref(), "admin", address)?;
    cp.daemon("etcd")
        .create(["etcd", "--data-dir=/var/lib/etcd", "--unsafe-no-fsync"])?;
    let argv = [
        "kube-apiserver".to_owned(),
        "--etcd-servers=http://127.0.0.1:2379".into(),
        format!("--bind-address={}", address.ip()),
        format!("--advertise-address={}", address.ip()),
        format!(
            "--service-cluster-ip-range={}",
            lab.options.families.service_cidrs()
        ),
        "--authorization-mode=Node,RBAC".into(),
        "--enable-admission-plugins=NodeRestriction".into(),
        "--enable-priority-and-fairness=false".into(),
        "--allow-privileged".into(),
        "--kubelet-preferred-address-types=InternalIP".into(),
        format!("--kubelet-certificate-authority={}", pki.file("ca.crt")),
        format!("--kubelet-client-certificate={}", pki.file("admin.crt")),
        format!("--kubelet-client-key={}", pki.file("admin.key")),
    ];
    cp.daemon("kube-apiserver")
        .create(argv.into_iter().chain(pki.api_server_flags()))?;
    let listen = "UNIX-LISTEN:/run/kube-apiserver.sock,backlog=128,fork,unlink-early";
    cp.daemon("api-socket")
        .create(["socat", listen, &format!("TCP:{address},nodelay")])
}

pub(super) fn wait_for_api_server(lab: &Lab) -> Result<()> {
    lab.wait_until("the API server", || lab.api()?.ensure_ready())
}

pub(super) fn start_controllers(lab: &Lab) -> Result<()> {
    let (cp, pki) = (lab.host("cp"), lab.pki());
    let kubeconfig = format!("--kubeconfig={}", lab.kubeconfig());
    let common = [&kubeconfig, "--leader-elect=false", "--secure-port=0"];
    let mut controllers = format!("--controllers={CONTROLLERS}");
    if lab.options.kubelets {
        controllers = format!("{controllers},{WORKLOAD_CONTROLLERS}");
        cp.daemon("kube-scheduler")
            .create(["kube-scheduler"].into_iter().chain(common))?;
    }
    let manager = [
        "kube-controller-manager",
        &controllers,
        &format!("--root-ca-file={}", pki.file("ca.crt")),
        // A busy machine must not look like a dead node.
        "--node-monitor-grace-period=10m",
    ];
    cp.daemon("kube-controller-manager")
        .create(manager.into_iter().chain(common))
}

pub(super) fn start_containerd(lab: &Lab, node: &Host) -> Result<()> {
    let config = format!(
        r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
# Root in a container often lacks CAP_SYS_RESOURCE, and could then start no pod.
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/opt/cni/bin"
conf_dir = "/etc/cni/net.d"
"#
    );
    fs::write(node.path("/etc/containerd.toml")?, config)?;
    node.sh("cp /usr/lib/cni/loopback /opt/cni/bin/")?;
    node.daemon("containerd")
        .create(["containerd", "--config=/etc/containerd.toml"])?;
    wait_for_containerd(lab, node)?;
    node.import_image(&image::archive(lab))
}

pub(super) fn wait_for_containerd(lab: &Lab, node: &Host) -> Result<()> {
    let socket = node.dir().join("run/containerd/containerd.sock");
    lab.wait_until("containerd", || Ok(socket.metadata().map(drop)?))
}

/// Registers the Node: by starting its kubelet, or without kubelets by creating the object
/// directly.
pub(super) fn register(lab: &Lab, node: &Host) -> Result<()> {
    let (api, name, addresses) = (lab.api()?, node.name(), lab.addresses(node)?);
    if lab.options.kubelets {
        start_kubelet(lab, node, &addresses)?;
        return lab
            .wait_until("the kubelet to register", || api.get(Kind::NODE, name))
            .map(drop);
    }
    let addresses = internal_ips(&addresses);
    api.create(&named(Kind::NODE, name).with(json!({
        "metadata": {"labels": {"kubernetes.io/os": "linux", "kubernetes.io/hostname": name}},
        "status": {"addresses": addresses, "conditions": [{"type": "Ready", "status": "True"}]},
    })))
    .map(drop)
}

/// Tells Kubernetes of a node's new addresses, as its operator would.
pub(super) fn follow_addresses(lab: &Lab, node: &Host) -> Result<()> {
    let addresses = lab.addresses(node)?;
    if lab.options.kubelets {
        node.daemon("kubelet").kill()?;
        return start_kubelet(lab, node, &addresses);
    }
    let status = json!({"addresses": internal_ips(&addresses)});
    (lab.api()?.patch_status(Kind::NODE, node.name(), &status)).map(drop)
}

fn internal_ips(addresses: &[IpAddr]) -> Value {
    let entry = |ip| json!({"type": "InternalIP", "address": ip});
    addresses.iter().map(entry).collect()
}

fn start_kubelet(lab: &Lab, node: &Host, addresses: &[IpAddr]) -> Result<()> {
    let (pki, name) = (lab.pki(), node.name());
    pki.issue(
        name,
        &format!("/O=system:nodes/CN=system:node:{name}"),
        addresses,
    )?;
    pki.write_kubeconfig(kubeconfig(lab, name).as_ref(), name, api_address(lab)?)?;
    let mut config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": pki.file("ca.crt")}},
        "tlsCertFile": pki.file(&format!("{name}.crt")),
        "tlsPrivateKeyFile": pki.file(&format!("{name}.key")),
        "staticPodPath": "/etc/kubernetes/manifests",
        // This interval also decides how soon a deleted mirror pod is recreated.
        "syncFrequency": "15s",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "cgroupDriver": "cgroupfs",
        "failCgroupV1": false,
        "failSwapOn": false,
        "makeIPTablesUtilChains": false,
        // These two values need no privilege that the lab may lack.
        "oomScoreAdj": 0,
        "maxOpenFiles": node.sh("ulimit -Hn")?.parse::<u64>()?,
        // The disk is the machine's, and there is no registry to fetch a collected image from.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
        "localStorageCapacityIsolation": false,
    });
    if lab.options.dns {
        config["clusterDNS"] = json!(dns::addresses(lab)?);
        config["clusterDomain"] = CLUSTER_DOMAIN.into();
    }
    fs::create_dir_all(node.path("/etc/kubernetes/manifests")?)?;
    fs::write(
        node.path("/etc/kubernetes/kubelet.json")?,
        config.to_string(),
    )?;
    let addresses: Vec<_> = addresses.iter().map(IpAddr::to_string).collect();
    node.daemon("kubelet").create([
        "kubelet",
        "--config=/etc/kubernetes/kubelet.json",
        &format!("--kubeconfig={}", kubeconfig(lab, name)),
        &format!("--node-ip={}", addresses.join(",")),
        "--housekeeping-interval=1m",
    ])
}

pub(super) fn wait_until_schedulable(lab: &Lab, node: &Host) -> Result<()> {
    lab.wait_until(&format!("{} to be ready", node.name()), || {
        let node = lab.api()?.get(Kind::NODE, node.name())?;
        let taints = members(&node["spec"]["taints"]);
        ensure!(
            is_ready(&node) && taints.is_empty(),
            "{taints:?} {}",
            node["status"]["conditions"]
        );
        Ok(())
    })
}

/// Whether a Node or a Pod is ready.
pub(super) fn is_ready(object: &Value) -> bool {
    let conditions = members(&object["status"]["conditions"]);
    conditions
        .iter()
        .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
