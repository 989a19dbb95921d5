//! A test's own namespace, and pods in it that run `lab-whoami`.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use http::Method;
use ipnetwork::IpNetwork;
use serde_json::{Value, json};

use super::image::{self, WHOAMI};
use super::kubernetes::is_ready;
use super::{Host, HostDaemon, IMAGE, Lab, Netns, PORT, Protocol, Sandbox};
use crate::objects::{self, With, key_of};
use crate::{Kind, eventually, members};

/// The prefix of the daemon names of pods that run without a kubelet.
pub(super) const BARE_POD_PREFIX: &str = "pod-";

/// A running pod.
#[derive(Clone, Debug)]
pub struct Pod {
    /// Its name, which is what its server answers with.
    pub name: String,
    /// Its addresses, IPv4 first.
    pub ips: Vec<IpAddr>,
    /// Its network namespace, to send probes from.
    pub netns: Netns,
    /// The object, as it was when the pod became ready.
    pub object: Value,
}

/// A Kubernetes namespace with a name of its own. Dropping it deletes it.
pub struct Namespace<'a> {
    /// Its name.
    pub name: String,
    lab: &'a Lab,
    /// The pods that run with no kubelet, by key.
    bare: Mutex<Vec<(String, Sandbox, HostDaemon)>>,
}

impl Lab {
    /// Creates a namespace whose name starts with `prefix`.
    pub fn namespace(&self, prefix: &str) -> Result<Namespace<'_>> {
        let name = format!("{prefix}-{:06x}", fastrand::u32(..1 << 24));
        let api = self.api()?;
        api.create(&objects::namespace(&name))?;
        let account = format!("{name}/default");
        eventually("a service account", || {
            api.get(Kind("v1", "ServiceAccount"), &account)
        })?;
        Ok(Namespace {
            name,
            lab: self,
            bare: Mutex::default(),
        })
    }

    /// Starts `lab-whoami` on a host's underlay addresses, under the host's name.
    pub fn serve(&self, host: &Host, port: u16) -> Result<HostDaemon> {
        let addresses = self.addresses(host)?.into_iter();
        let listen: Vec<_> = addresses.map(|ip| SocketAddr::new(ip, port)).collect();
        self.serve_at(host, &port.to_string(), &listen)
    }

    /// Like [`Lab::serve`], on any of the host's addresses. `label` tells its daemons apart.
    pub fn serve_at(&self, host: &Host, label: &str, listen: &[SocketAddr]) -> Result<HostDaemon> {
        let listen = listen.iter().map(SocketAddr::to_string);
        let argv = [
            image::whoami(self).display().to_string(),
            host.name().to_owned(),
        ];
        let daemon = host.daemon(&format!("whoami-{label}"));
        daemon.create(argv.into_iter().chain(listen))?;
        Ok(daemon)
    }

    /// Waits until a kubelet reports the pod `key` ready.
    pub fn wait_for_pod(&self, key: &str) -> Result<Pod> {
        let api = self.api()?;
        let ready = eventually(&format!("the pod {key} to be ready"), || {
            let pod = api.get(Kind::POD, key)?;
            ensure!(
                is_ready(&pod) && pod["status"]["podIP"].is_string(),
                "{}",
                pod["status"]
            );
            let netns = find_netns(&self.node_of(&pod)?, &pod)?;
            Ok((pod, netns))
        });
        let (object, netns) = ready.map_err(|error| {
            let events = api.events(Kind::POD, key).unwrap_or_default();
            let messages: Vec<_> = events.iter().map(|event| &event["message"]).collect();
            anyhow!("{error:#}\nevents: {messages:#?}")
        })?;
        Pod::new(object, netns)
    }

    fn node_of(&self, pod: &Value) -> Result<Host> {
        Ok(self.host(
            pod["spec"]["nodeName"]
                .as_str()
                .context("the pod has no node")?,
        ))
    }
}

impl Namespace<'_> {
    /// The key of an object in this namespace.
    pub fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.name)
    }

    /// The manifest of a pod on `node`, labelled `app=APP` if its name is `APP` or `APP-ANYTHING`.
    pub fn pod(&self, name: &str, node: &str) -> Value {
        objects::named(Kind::POD, &self.key(name)).with(json!({
            "metadata": {"labels": {"app": name.split('-').next()}},
            "spec": {
                "nodeName": node,
                "automountServiceAccountToken": false,
                "terminationGracePeriodSeconds": 1,
                "containers": [{
                    "name": "app",
                    "image": IMAGE,
                    "command": [WHOAMI, name, format!("[::]:{PORT}")],
                    "ports": [{"name": "http", "containerPort": PORT}],
                }],
            },
        }))
    }

    /// The manifest of a Service over the pods labelled `app=NAME`, on TCP and UDP port 80.
    pub fn service(&self, name: &str) -> Value {
        let port = |name, protocol| json!({"name": name, "protocol": protocol, "port": 80, "targetPort": PORT});
        objects::named(Kind::SERVICE, &self.key(name)).with(json!({"spec": {
            "selector": {"app": name},
            "ipFamilyPolicy": "PreferDualStack",
            "ports": [port("http", "TCP"), port("udp", "UDP")],
        }}))
    }

    /// Creates a Service, and returns its cluster addresses.
    pub fn expose(&self, service: &Value) -> Result<Vec<IpAddr>> {
        Ok(serde_json::from_value(
            self.lab.api()?.create(service)?["spec"]["clusterIPs"].take(),
        )?)
    }

    /// Shows that the controller, OVN and every agent are at work: a new NodePort Service leads to
    /// the pod `app`. A new pod would show it too, but on the userspace datapath any change of a
    /// host's interfaces can cost a tunnelled packet.
    pub fn ensure_new_service_works(&self, name: &str, app: &str) -> Result<()> {
        let spec = json!({"spec": {"type": "NodePort", "selector": {"app": app}}});
        let mut service = self.lab.api()?.create(&self.service(name).with(spec))?;
        let port: u16 = serde_json::from_value(service["spec"]["ports"][0]["nodePort"].take())?;
        let outside = self.lab.host("ext").netns()?;
        for node in self.lab.nodes().into_iter().filter(Host::is_on) {
            for address in self.lab.addresses(&node)? {
                let answer = outside.reach(Protocol::Tcp, (address, port))?;
                ensure!(answer.server == app, "{answer:?}");
            }
        }
        Ok(())
    }

    /// Creates pods all at once, and waits until each is ready and its server listens on [`PORT`].
    pub fn run<const N: usize>(&self, manifests: [Value; N]) -> Result<[Pod; N]> {
        let api = self.lab.api()?;
        let created: Vec<_> = manifests
            .iter()
            .map(|pod| api.create(pod))
            .collect::<Result<_>>()?;
        let mut pods = Vec::new();
        for object in &created {
            let pod = match self.lab.options.kubelets {
                true => self.lab.wait_for_pod(&key_of(object))?,
                false => self.run_bare(object)?,
            };
            pod.netns
                .reach(Protocol::Tcp, (Ipv4Addr::LOCALHOST, PORT))?;
            pods.push(pod);
        }
        pods.try_into().map_err(|_| anyhow!("a pod went missing"))
    }

    /// Deletes a pod as a user would, and waits until it is gone.
    pub fn delete(&self, pod: &Pod) -> Result<()> {
        let (api, key) = (self.lab.api()?, key_of(&pod.object));
        if !self.lab.options.kubelets {
            self.stop_bare(|bare| bare == key)?;
            return api.delete(Kind::POD, &key);
        }
        api.request(Method::DELETE, &Kind::POD.path(&key), None)?;
        eventually(&format!("the pod {key} to go"), || {
            ensure!(api.find(Kind::POD, &key)?.is_none(), "it is still there");
            Ok(())
        })
    }

    /// Does the kubelet's part: a sandbox, the plugin, the server and the status.
    fn run_bare(&self, object: &Value) -> Result<Pod> {
        let (node, key) = (self.lab.node_of(object)?, key_of(object));
        node.wait_for_agent()?;
        let sandbox = Sandbox::create(&node, object)?;
        let result: Value = serde_json::from_str(&sandbox.cni("ADD")?)?;
        let address = |ip: &Value| serde_json::from_value::<IpNetwork>(ip["address"].clone());
        // As for a runtime, only those of the first interface are the pod's.
        let ips = members(&result["ips"])
            .iter()
            .filter(|ip| ip["interface"] == result["ips"][0]["interface"])
            .map(|ip| Ok(address(ip)?.ip().to_string()));
        let status = objects::running(&ips.collect::<Result<Vec<_>>>()?);

        let server = node.daemon(&format!("{BARE_POD_PREFIX}{}", key.replace('/', "_")));
        server.create([
            "nsenter",
            &format!("--net={}", sandbox.file()),
            &image::whoami(self.lab).display().to_string(),
            objects::split_key(&key).1,
            &format!("[::]:{PORT}"),
        ])?;
        let netns = sandbox.netns()?;
        self.bare().push((key.clone(), sandbox, server));
        Pod::new(
            self.lab.api()?.patch_status(Kind::POD, &key, &status)?,
            netns,
        )
    }

    fn stop_bare(&self, chosen: impl Fn(&str) -> bool) -> Result<()> {
        for (_, sandbox, server) in self.bare().extract_if(.., |(key, ..)| chosen(key)) {
            // After a reboot the server and the sandbox are gone, and the agent removes the port by
            // itself.
            if !server.exists() {
                continue;
            }
            server.remove()?;
            sandbox.cni("DEL")?;
            sandbox.remove()?;
        }
        Ok(())
    }

    fn bare(&self) -> MutexGuard<'_, Vec<(String, Sandbox, HostDaemon)>> {
        self.bare.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn remove(&self) -> Result<()> {
        self.stop_bare(|_| true)?;
        let api = self.lab.api()?;
        let at_once = json!({"gracePeriodSeconds": 0});
        api.request(
            Method::DELETE,
            &Kind::POD.collection(Some(&self.name)),
            Some(&at_once),
        )?;
        api.delete(Kind::NAMESPACE, &self.name)
    }
}

impl Drop for Namespace<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.remove() {
            eprintln!("deleting the namespace {}: {error:#}", self.name);
        }
    }
}

impl Pod {
    pub(super) fn new(object: Value, netns: Netns) -> Result<Self> {
        let ips = members(&object["status"]["podIPs"]).iter();
        let ips = ips
            .map(|ip| serde_json::from_value(ip["ip"].clone()))
            .collect::<Result<_, _>>()?;
        let name = serde_json::from_value(object["metadata"]["name"].clone())?;
        Ok(Self {
            name,
            ips,
            netns,
            object,
        })
    }

    /// The name of its logical switch port.
    pub fn logical_port(&self) -> String {
        key_of(&self.object).replace('/', "_")
    }
}

/// The namespace of the oldest process in the pod's cgroup, which is its sandbox.
fn find_netns(node: &Host, pod: &Value) -> Result<Netns> {
    let metadata = &pod["metadata"];
    // The kubelet knows a static pod by its hash, not by the UID of its mirror.
    let uid = metadata["annotations"]["kubernetes.io/config.hash"]
        .as_str()
        .or(metadata["uid"].as_str());
    let group = format!("/pod{}/", uid.context("the pod has no UID")?);
    let proc = node.path("/proc")?;
    let pids = fs::read_dir(&proc)?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok());
    let groups = |pid| fs::read_to_string(proc.join(format!("{pid}/cgroup"))).unwrap_or_default();
    let mut in_pod: Vec<_> = pids.map(|pid| (pid, groups(pid))).collect();
    in_pod.retain(|(_, groups)| groups.contains(&group));
    // Just after a reboot, the status is still that of containers which no longer run.
    for status in members(&pod["status"]["containerStatuses"]) {
        let id = status["containerID"].as_str().unwrap_or_default();
        let id = id.trim_start_matches("containerd://");
        let runs = in_pod.iter().any(|(_, groups)| groups.contains(id));
        ensure!(runs, "the container {} does not run", status["name"]);
    }
    let oldest = in_pod.iter().min();
    let (pid, _) = oldest.with_context(|| format!("{} has no process", key_of(pod)))?;
    Ok(Netns(proc.join(format!("{pid}/ns/net"))))
}
