//! Calls the CNI plugin as a container runtime would, on labs that have no kubelet.

use std::io::Write;
use std::net::{IpAddr, UdpSocket};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ipnetwork::IpNetwork;
use ovnkube_e2e::lab::{Host, Lab, Namespace, Netns, Options, Sandbox, SharedLab};
use ovnkube_e2e::objects::With;
use ovnkube_e2e::{eventually, eventually_eq, members};
use serde_json::{Value, json};

pub fn bare_options(nodes: u8) -> Options {
    Options {
        nodes,
        kubelets: false,
        gateway_mode: String::new(),
        ..Options::default()
    }
}

static LAB: LazyLock<Result<Lab>> = LazyLock::new(|| Lab::start(bare_options(2)));

/// Tests share `n1`. `n2` is for the one test that collects all of a node's sandboxes.
pub fn shared_bare_lab() -> Result<SharedLab> {
    once_ready(SharedLab::take(&LAB, false)?)
}

/// The same lab with no other test and no sandbox on it, for a test that stops daemons.
pub fn idle_bare_lab() -> Result<SharedLab> {
    let lab = once_ready(SharedLab::take(&LAB, true)?)?;
    for node in lab.nodes() {
        call_node(&node, "GC", json!({"cni.dev/valid-attachments": []}))?.result()?;
    }
    Ok(lab)
}

/// Waits for every agent, since the previous test may have restarted them.
fn once_ready(lab: SharedLab) -> Result<SharedLab> {
    lab.nodes().iter().try_for_each(Host::wait_for_agent)?;
    Ok(lab)
}

/// A run of the plugin that may not have ended yet.
pub struct Call(pub Child);

impl Call {
    pub fn start(mut command: Command, config: &Value) -> Result<Self> {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut stdin = child.stdin.take().context("the plugin has no input")?;
        stdin.write_all(config.to_string().as_bytes())?;
        Ok(Self(child))
    }

    /// Waits for success, and returns the JSON that the plugin printed, or null.
    pub fn result(self) -> Result<Value> {
        self.finish(true)
    }

    /// Checks that it fails with this code, and with a message that holds `words`.
    pub fn fails(self, code: u32, words: &str) -> Result<()> {
        let error = self.finish(false)?;
        let says_so = error["msg"].as_str().is_some_and(|it| it.contains(words));
        ensure!(
            error["code"] == code && says_so,
            "wanted {code} and {words:?}, got {error}"
        );
        Ok(())
    }

    fn finish(self, success: bool) -> Result<Value> {
        let output = self.0.wait_with_output()?;
        let text = String::from_utf8(output.stdout)?;
        ensure!(
            output.status.success() == success,
            "the plugin ended with {}: {text}",
            output.status
        );
        Ok(match text.as_str() {
            "" => Value::Null,
            text => serde_json::from_str(text)?,
        })
    }
}

/// Runs a CNI command that needs no sandbox, such as STATUS or GC.
pub fn call_node(node: &Host, verb: &str, config: Value) -> Result<Call> {
    let base = json!({"cniVersion": "1.1.0", "name": "ovn-kubernetes"});
    Call::start(node.cni_command(verb)?, &base.with(config))
}

/// A pod and one sandbox of it.
pub struct BarePod {
    pub object: Value,
    pub sandbox: Sandbox,
    pub node: Host,
}

impl BarePod {
    pub fn create(lab: &Lab, namespace: &Namespace, name: &str, node: &str) -> Result<Self> {
        let object = lab.api()?.create(&namespace.pod(name, node))?;
        Self::of(&lab.host(node), object)
    }

    pub fn of(node: &Host, object: Value) -> Result<Self> {
        Ok(Self {
            sandbox: Sandbox::create(node, &object)?,
            object,
            node: node.clone(),
        })
    }

    /// Starts a CNI command, with `config` merged into the node's network configuration.
    pub fn call(&self, verb: &str, config: Value) -> Result<Call> {
        let config = self.node.cni_config()?.with(config);
        Call::start(self.sandbox.cni_command(verb)?, &config)
    }

    pub fn add(&self) -> Result<Value> {
        self.call("ADD", json!({}))?.result()
    }

    pub fn del(&self) -> Result<()> {
        self.call("DEL", json!({}))?.result().map(drop)
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        self.sandbox.netns()?.sh(script)
    }

    /// The name of its OVS port and of its veth's host end.
    pub fn port(&self) -> &str {
        &self.sandbox.id[..15]
    }

    /// Which of its OVS port and its veth exist.
    pub fn parts(&self) -> Result<Vec<&'static str>> {
        let has = |list| Ok::<_, anyhow::Error>(self.node.sh(list)?.contains(self.port()));
        let port = has("ovs-vsctl list-ports br-int")?.then_some("port");
        let veth = has("ip -brief link")?.then_some("veth");
        Ok(port.into_iter().chain(veth).collect())
    }

    pub fn wait_for_parts(&self, parts: &[&str]) -> Result<()> {
        eventually_eq("the sandbox's port and veth", parts, || self.parts())
    }
}

/// The addresses in a result of ADD.
pub fn addresses(result: &Value) -> Result<Vec<IpAddr>> {
    let read = |ip: &Value| Ok(serde_json::from_value::<IpNetwork>(ip["address"].clone())?.ip());
    members(&result["ips"]).iter().map(read).collect()
}

/// Waits until a datagram from `from` arrives at `to`, and returns its source as seen there.
pub fn deliver(from: &Netns, (to, address): (&Netns, IpAddr)) -> Result<IpAddr> {
    let receiver = to.enter(|| Ok(UdpSocket::bind((address, 0))?))?;
    receiver.set_read_timeout(Some(Duration::from_secs(1)))?;
    let any = if address.is_ipv4() {
        "0.0.0.0:0"
    } else {
        "[::]:0"
    };
    let sender = from.enter(|| Ok(UdpSocket::bind(any)?))?;
    eventually(&format!("a datagram at {address}"), || {
        sender.send_to(b"?", receiver.local_addr()?)?;
        Ok(receiver.recv_from(&mut [0])?.1.ip())
    })
}

/// Waits until the node reaches the pod at every address in `result`.
pub fn reach(pod: &BarePod, result: &Value) -> Result<()> {
    let addresses = addresses(result)?;
    ensure!(!addresses.is_empty(), "no address in {result}");
    for address in addresses {
        deliver(&pod.node.netns()?, (&pod.sandbox.netns()?, address))?;
    }
    Ok(())
}
