//! A Windows host: its files, its made-up network, its agent and its CNI plugin.

use std::fs;
use std::sync::MutexGuard;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::objects::With;
use ovnkube_e2e::{Daemon, Run, eventually};
use serde_json::{Value, json};

use crate::cluster::{ADDRESS, Cluster, NODE};
use crate::wine::{INSTALLED, Wine};

pub const OVERLAY: &str = "OVNKubernetesHybridOverlayNetwork";
pub const BASE: &str = "BaseOVNKubernetesHybridOverlayNetwork";
pub const FILES: &str = r"C:\host\my files";
pub const CNI_CONFIG: &str = r"C:\host\my files\net d\10-ovn-kubernetes.conf";

/// A simulated Windows host. Declare it before its agents, so that they are dropped before it
/// releases the Wine prefix.
pub struct Machine {
    pub wine: MutexGuard<'static, Wine>,
    pub cluster: Cluster,
}

impl Machine {
    /// A host with two adapters, whose Node has its subnet.
    pub fn start() -> Result<Self> {
        let machine = Self::unregistered()?;
        machine.cluster.add_windows_node(NODE, ADDRESS)?;
        Ok(machine)
    }

    pub fn unregistered() -> Result<Self> {
        let wine = Wine::lock()?;
        for folder in [r"C:\host", r"C:\etc"] {
            fs::remove_dir_all(wine.path(folder)).ok();
        }
        fs::create_dir_all(wine.path(FILES))?;
        let namespaces = (1..=9).map(|sandbox| (namespace(sandbox), json!({})));
        let state = json!({
            "adapters": [
                {"index": 3, "name": "Storage", "address": "192.0.2.9", "mac": [2, 0, 0, 0, 0, 3]},
                {"index": 7, "name": "Réseau 2", "address": ADDRESS, "mac": [2, 0, 0, 0, 0, 7]},
            ],
            "routes": [
                route(7, "0.0.0.0", 0, "172.18.0.1"),
                route(7, "169.254.7.7", 32, "0.0.0.0"),
                route(7, "198.51.100.0", 24, "172.18.0.2"),
                route(3, "203.0.113.0", 24, "192.0.2.1"),
            ],
            "namespaces": namespaces.collect::<Value>(),
            "policy_history": {"10.128.2.11": []},
        });
        fs::write(wine.path(r"C:\host\state.json"), state.to_string())?;
        let cluster = Cluster::start()?;
        let machine = Self { wine, cluster };
        machine.write("kubeconfig", machine.cluster.kubeconfig()?.to_string())?;
        Ok(machine)
    }

    /// Writes a file in [`FILES`].
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.wine.path(FILES).join(name), bytes)?)
    }

    pub fn agent_argv(flags: &[&str]) -> Vec<String> {
        let usual = [
            format!(r"{INSTALLED}\ovnkube-rs.exe"),
            format!("--init-node={NODE}"),
            format!(r"--k8s-kubeconfig={FILES}\kubeconfig"),
            format!(r"--cni-conf-dir={FILES}\net d"),
            "--cluster-subnets=10.128.0.0/14/23".to_owned(),
            "--k8s-service-cidrs=172.30.0.0/16".to_owned(),
        ];
        let extra = flags.iter().map(|flag| (*flag).to_owned());
        usual.into_iter().chain(extra).collect()
    }

    pub fn spawn(&self, variables: &[&str], argv: &[impl AsRef<str>]) -> Result<Daemon> {
        let argv: Vec<_> = argv.iter().map(AsRef::as_ref).collect();
        let log = format!(r"{FILES}\agent.log");
        fs::remove_file(self.wine.path(&log)).ok();
        self.wine.spawn(&log, variables, &argv)
    }

    pub fn spawn_agent(&self, flags: &[&str]) -> Result<Daemon> {
        self.spawn(&[], &Self::agent_argv(flags))
    }

    /// Starts the agent, and waits until it accepts pods.
    pub fn start_agent(&self, flags: &[&str]) -> Result<Daemon> {
        ready(self.spawn_agent(flags)?)
    }

    /// Fails if the stand-in ever got a document that is outside the schema.
    pub fn state(&self) -> Result<State> {
        eventually("the stand-in to take an edit over", || {
            ensure!(!self.wine.path(r"C:\host\edit.json").exists(), "it waits");
            Ok(())
        })?;
        let state: Value =
            serde_json::from_slice(&fs::read(self.wine.path(r"C:\host\state.json"))?)?;
        assert_eq!(state["malformed"].get(0), None);
        Ok(State(state))
    }

    /// Replaces top-level fields of the state, as of the next call into the stand-in.
    pub fn edit(&self, fields: Value) -> Result<()> {
        let draft = self.wine.path(r"C:\host\edit.draft");
        fs::write(&draft, fields.to_string())?;
        Ok(fs::rename(&draft, draft.with_extension("json"))?)
    }

    /// What a reboot or a restart of the Host Network Service may do.
    pub fn lose_all_but_the_base_network(&self, more: Value) -> Result<()> {
        let base = self.state()?.network(BASE)?;
        let id = base["ID"].as_str().context("no id")?;
        let mut edit = json!({"networks": {id: base}, "endpoints": {}, "balancers": {}});
        for (field, value) in more.as_object().into_iter().flatten() {
            edit[field] = value.clone();
        }
        self.edit(edit)
    }

    /// Calls the plugin as containerd would for `pod`, whose namespace is `default` unless it has
    /// one. `Err` inside is a CNI error.
    pub fn cni(
        &self,
        verb: &str,
        pod: &str,
        sandbox: u8,
        more: Value,
    ) -> Result<Result<Value, Value>> {
        let config = json!({"cniVersion": "1.1.0", "name": "ovn-kubernetes"}).with(more);
        let (pod_namespace, pod) = pod.split_once('/').unwrap_or(("default", pod));
        let input = format!(r"{FILES}\input-{verb}-{sandbox}");
        fs::write(self.wine.path(&input), config.to_string())?;
        let output = (self.wine)
            .command(&format!(r"{INSTALLED}\ovn-k8s-cni-overlay.exe"))?
            .env("CNI_COMMAND", verb)
            .env("CNI_CONTAINERID", format!("sandbox{sandbox}"))
            .env("CNI_NETNS", namespace(sandbox).to_lowercase())
            .env("CNI_IFNAME", "eth0")
            .env(
                "CNI_ARGS",
                format!("K8S_POD_NAMESPACE={pod_namespace};K8S_POD_NAME={pod}"),
            )
            .stdin(fs::File::open(self.wine.path(&input))?)
            .output()?;
        let answer = match output.stdout.as_slice() {
            [] if output.status.success() => Value::Null,
            text => serde_json::from_slice(text).with_context(|| format!("{output:?}"))?,
        };
        Ok(match output.status.success() {
            true => Ok(answer),
            false => Err(answer),
        })
    }

    pub fn succeeds(&self, verb: &str, pod: &str, sandbox: u8, more: Value) -> Result<Value> {
        (self.cni(verb, pod, sandbox, more)?).map_err(|error| anyhow::anyhow!("{verb}: {error}"))
    }

    /// The code and the message of the error.
    pub fn fails(&self, verb: &str, pod: &str, sandbox: u8, more: Value) -> Result<(u64, String)> {
        let error = self.cni(verb, pod, sandbox, more)?.err();
        let error = error.with_context(|| format!("{verb} succeeded"))?;
        let message = error["msg"].as_str().unwrap_or_default().to_owned();
        Ok((error["code"].as_u64().unwrap_or_default(), message))
    }

    /// Creates a pod with the address 10.128.2.(10 + `sandbox`), and connects it.
    pub fn run_pod(&self, pod: &str, sandbox: u8, more: Value) -> Result<Value> {
        self.cluster.add_pod(pod, 10 + sandbox)?;
        self.succeeds("ADD", pod, sandbox, more)
    }

    pub fn run(&self, program: &str, args: &[&str]) -> Result<String> {
        self.wine.command(program)?.args(args).run()
    }
}

pub fn ready(mut agent: Daemon) -> Result<Daemon> {
    eventually("the agent to be ready", || match agent.ensure_running() {
        Ok(()) if agent.log()?.contains("is ready") => Ok(Ok(())),
        Ok(()) => Err(anyhow::anyhow!("it is not")),
        ended => Ok(ended),
    })??;
    Ok(agent)
}

pub fn namespace(sandbox: u8) -> String {
    format!("C0FFEE00-1111-2222-3333-{sandbox:012X}")
}

pub fn route(adapter: u32, destination: &str, prefix: u8, next_hop: &str) -> Value {
    json!({"adapter": adapter, "destination": destination, "prefix": prefix, "next_hop": next_hop, "metric": 5})
}

pub struct State(pub Value);

impl State {
    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.0[kind]
            .as_object()
            .into_iter()
            .flat_map(|it| it.values())
    }

    pub fn network(&self, name: &str) -> Result<Value> {
        let network = self.all("networks").find(|it| it["Name"] == name);
        network.cloned().with_context(|| format!("no {name}"))
    }

    pub fn endpoint(&self, address: &str) -> Result<Value> {
        let endpoint = (self.all("endpoints")).find(|it| address_of(it) == address);
        (endpoint.cloned()).with_context(|| format!("no endpoint has {address}"))
    }

    /// The sorted addresses of the local endpoints (0), or of the remote ones (1).
    pub fn addresses(&self, flags: u32) -> Vec<String> {
        let chosen = self.all("endpoints").filter(|it| it["Flags"] == flags);
        sorted(chosen.map(address_of))
    }

    /// Each as `VIP:PORT -> BACKEND,...:PORT`.
    pub fn balancers(&self) -> Vec<String> {
        let line = |balancer: &Value| {
            let ids = balancer["HostComputeEndpoints"]
                .as_array()
                .into_iter()
                .flatten();
            let endpoint = |id| &self.0["endpoints"][text(id).to_uppercase()];
            let backends = sorted(ids.map(endpoint).map(address_of)).join(",");
            let (vip, ports) = (
                text(&balancer["FrontendVIPs"][0]),
                &balancer["PortMappings"][0],
            );
            format!(
                "{vip}:{} -> {backends}:{}",
                ports["ExternalPort"], ports["InternalPort"]
            )
        };
        sorted(self.all("balancers").map(line))
    }

    /// Each as `SUBNET via HOST MAC`.
    pub fn peers(&self) -> Result<Vec<String>> {
        let keys = [
            "DestinationPrefix",
            "ProviderAddress",
            "DistributedRouterMacAddress",
        ];
        let line = |route: Value| {
            let [subnet, host, mac] = keys.map(|key| text(&route[key]));
            format!("{subnet} via {host} {mac}")
        };
        let routes = policies(&self.network(OVERLAY)?, "RemoteSubnetRoute");
        Ok(sorted(routes.into_iter().map(line)))
    }
}

/// The settings of an object's policies of one type.
pub fn policies(object: &Value, kind: &str) -> Vec<Value> {
    let all = object["Policies"].as_array().into_iter().flatten();
    let chosen = all.filter(|policy| policy["Type"] == kind);
    chosen.map(|policy| policy["Settings"].clone()).collect()
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn address_of(endpoint: &Value) -> String {
    text(&endpoint["IpConfigurations"][0]["IpAddress"])
}

fn sorted(lines: impl Iterator<Item = String>) -> Vec<String> {
    let mut lines: Vec<_> = lines.collect();
    lines.sort();
    lines
}
