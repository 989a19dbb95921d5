//! Validates a runtime's request, and turns it into a typed call.

use std::fmt;
use std::time::Duration;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::{Code, Error, Request, VERSIONS};

/// Less than kubelet's two-minute timeout, so that the pod's Event shows our error, not a timeout.
const DEFAULT_ADD_TIMEOUT_SECONDS: u16 = 100;

/// What the runtime asks of the agent.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Call {
    /// Connect a sandbox to a network.
    Add(Sandbox),
    /// Disconnect an attachment from a network, if anything is left of it.
    Del(Network, Attachment),
    /// Verify that a sandbox is still as ADD left it.
    Check(Sandbox, Expected),
    /// Disconnect every attachment of a network except these.
    Gc(Network, Vec<Attachment>),
    /// Say whether ADD can work.
    Status,
}

/// The network that a call's configuration describes.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Network {
    /// The cluster's pod network. As in Go ovnkube, that is any configuration without a `topology`,
    /// whatever its `name`.
    Default,
    /// The `name` of a configuration that has a `topology`.
    Named(String),
}

/// One interface of one container. The agent keys its state by this.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Deserialize)]
#[non_exhaustive]
pub struct Attachment {
    /// The runtime's id of the sandbox.
    #[serde(rename = "containerID")]
    pub container: String,
    /// The interface's name inside it.
    #[serde(rename = "ifname")]
    pub interface: String,
}

impl Attachment {
    /// The attachment with this container id and interface name.
    pub fn new(container: impl Into<String>, interface: impl Into<String>) -> Self {
        Self {
            container: container.into(),
            interface: interface.into(),
        }
    }
}

impl fmt::Display for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of sandbox {}", self.interface, self.container)
    }
}

/// A pod's sandbox.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Sandbox {
    /// Its container and interface.
    pub attachment: Attachment,
    /// The network that the interface is on.
    pub network: Network,
    /// `netAttachDefName`: the NetworkAttachmentDefinition, as `NAMESPACE/NAME`. Only a named
    /// network has one.
    pub definition: Option<String>,
    /// Its network namespace: a path on Linux, a GUID on Windows.
    pub netns: String,
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub name: String,
    /// The pod's UID as kubelet knows it, where the runtime passes it.
    pub uid: Option<String>,
    /// The `bandwidth` capability.
    pub bandwidth: Bandwidth,
    /// The `dns` capability.
    pub dns: Dns,
    /// The `portMappings` capability.
    pub port_mappings: Vec<PortMapping>,
    /// How long ADD may wait.
    pub timeout: Duration,
}

/// Limits in bits a second; zero is none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Bandwidth {
    /// Towards the pod.
    // containerd capitalises the keys.
    #[serde(rename = "ingressRate", alias = "IngressRate")]
    pub ingress: u64,
    /// From the pod.
    #[serde(rename = "egressRate", alias = "EgressRate")]
    pub egress: u64,
}

/// How the sandbox resolves names.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Dns {
    /// The addresses of the servers.
    #[serde(alias = "Servers", deserialize_with = "or_default")]
    pub servers: Vec<String>,
    /// The domains to search.
    #[serde(alias = "Searches", deserialize_with = "or_default")]
    pub searches: Vec<String>,
    /// The resolver's options.
    #[serde(alias = "Options", deserialize_with = "or_default")]
    pub options: Vec<String>,
}

/// A port of the host that leads to the sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct PortMapping {
    /// The port on the host.
    #[serde(rename = "hostPort", alias = "HostPort")]
    pub host_port: u16,
    /// The port in the sandbox.
    #[serde(rename = "containerPort", alias = "ContainerPort")]
    pub container_port: u16,
    /// The protocol's name, in upper or lower case; empty for TCP.
    #[serde(default, alias = "Protocol")]
    pub protocol: String,
    /// Empty for every address of the host.
    #[serde(default, rename = "hostIP", alias = "HostIP")]
    pub host_ip: String,
}

/// What CHECK must find in a sandbox, according to `prevResult`.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Expected {
    /// The addresses of the attachment's interface.
    pub addresses: Vec<IpNetwork>,
    /// The destinations of the sandbox's routes.
    pub routes: Vec<IpNetwork>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Common {
    #[serde(default)]
    cni_version: String,
    // These two are untyped, so that DEL accepts a configuration that ADD refused.
    #[serde(default)]
    name: Value,
    #[serde(default)]
    topology: Value,
}

impl Common {
    fn network(&self) -> Network {
        match self.topology.as_str() {
            None | Some("") => Network::Default,
            Some(_) => Network::Named(self.name.as_str().unwrap_or_default().to_owned()),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    // Only read so that a value of another type is refused, and not taken for the default network.
    #[serde(rename = "topology")]
    _topology: Option<String>,
    net_attach_def_name: Option<String>,
    add_timeout_seconds: Option<u16>,
    runtime_config: Option<RuntimeConfig>,
    prev_result: Option<Previous>,
    #[serde(rename = "cni.dev/valid-attachments")]
    #[serde(default, deserialize_with = "null_is_empty")]
    valid_attachments: Option<Vec<Attachment>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RuntimeConfig {
    bandwidth: Option<Bandwidth>,
    dns: Option<Dns>,
    port_mappings: Option<Vec<PortMapping>>,
}

#[derive(Deserialize)]
struct Previous {
    interfaces: Option<Vec<PreviousInterface>>,
    ips: Option<Vec<PreviousIp>>,
    routes: Option<Vec<PreviousRoute>>,
}

#[derive(Deserialize)]
struct PreviousInterface {
    name: String,
    #[serde(default)]
    sandbox: String,
}

#[derive(Deserialize)]
struct PreviousIp {
    address: IpNetwork,
    interface: Option<i64>,
}

#[derive(Deserialize)]
struct PreviousRoute {
    dst: IpNetwork,
}

/// Go writes an empty list as null, which is not the same as leaving it out.
fn null_is_empty<'de, D: Deserializer<'de>>(list: D) -> Result<Option<Vec<Attachment>>, D::Error> {
    or_default(list).map(Some)
}

fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    value: D,
) -> Result<T, D::Error> {
    Option::deserialize(value).map(Option::unwrap_or_default)
}

impl Request {
    /// Checks the request against the specification.
    pub fn call(&self) -> Result<Call, Error> {
        let command = self.command();
        let introduced = match command {
            "ADD" | "DEL" => "0.3.1",
            "CHECK" => "0.4.0",
            "GC" | "STATUS" => "1.1.0",
            _ => return Err(self.invalid("CNI_COMMAND", "a CNI command")),
        };
        let common: Common = self.config()?;
        let cni_version = common.cni_version.as_str();
        let mut usable = VERSIONS.iter().skip_while(|known| **known != introduced);
        if !usable.any(|known| *known == cni_version) {
            let newest = VERSIONS[VERSIONS.len() - 1];
            let message =
                format!("{command} needs cniVersion {introduced} to {newest}, not {cni_version:?}");
            return Err(Error::new(Code::INCOMPATIBLE_VERSION, message));
        }
        match command {
            // DEL and GC read only the common fields, so that they succeed with a configuration
            // that ADD refused.
            "DEL" => return Ok(Call::Del(common.network(), self.attachment()?)),
            "STATUS" => return Ok(Call::Status),
            _ => {}
        }

        let config: Config = self.config()?;
        let missing = |key| Error::new(Code::INVALID_CONFIG, format!("{command} needs {key:?}"));
        match command {
            "ADD" => Ok(Call::Add(self.sandbox(common.network(), &config)?)),
            "CHECK" => {
                let sandbox = self.sandbox(common.network(), &config)?;
                let previous = config.prev_result.ok_or_else(|| missing("prevResult"))?;
                let expected = previous.expected_for(&sandbox.attachment.interface);
                Ok(Call::Check(sandbox, expected))
            }
            _ => (config.valid_attachments)
                .map(|valid| Call::Gc(common.network(), valid))
                .ok_or_else(|| missing("cni.dev/valid-attachments")),
        }
    }

    fn attachment(&self) -> Result<Attachment, Error> {
        let container = self.variable("CNI_CONTAINERID");
        if !is_identifier(container) {
            return Err(self.invalid("CNI_CONTAINERID", "a container id"));
        }
        let interface = self.variable("CNI_IFNAME");
        // The kernel would expand `%d` in an interface name to a number.
        let plain = |c: char| c.is_ascii_graphic() && !"/:%".contains(c);
        if matches!(interface, "" | "." | "..")
            || interface.len() > 15
            || !interface.chars().all(plain)
        {
            return Err(self.invalid("CNI_IFNAME", "an interface name"));
        }
        Ok(Attachment::new(container, interface))
    }

    fn sandbox(&self, network: Network, config: &Config) -> Result<Sandbox, Error> {
        let definition = match (&network, &config.net_attach_def_name) {
            (Network::Default, _) => None,
            (Network::Named(name), Some(given)) if !name.is_empty() => Some(given.clone()),
            _ => {
                let message =
                    "a network with a \"topology\" needs \"name\" and \"netAttachDefName\"";
                return Err(Error::new(Code::INVALID_CONFIG, message));
            }
        };
        let attachment = self.attachment()?;
        let netns = self.variable("CNI_NETNS");
        if netns.is_empty() {
            return Err(self.invalid("CNI_NETNS", "a network namespace"));
        }
        let argument = |key: &str| {
            let mut pairs = self.variable("CNI_ARGS").split(';');
            let value = pairs.find_map(|pair| pair.trim().strip_prefix(key)?.strip_prefix('='));
            value.filter(|value| !value.is_empty()).map(str::to_owned)
        };
        let name = |key| {
            let message = format!("CNI_ARGS needs {key} with a Kubernetes name");
            let name = argument(key).filter(|name| is_identifier(name));
            name.ok_or_else(|| Error::new(Code::INVALID_ENVIRONMENT, message))
        };
        let runtime = config.runtime_config.clone().unwrap_or_default();
        let timeout = (config.add_timeout_seconds).unwrap_or(DEFAULT_ADD_TIMEOUT_SECONDS);
        Ok(Sandbox {
            attachment,
            network,
            definition,
            netns: netns.to_owned(),
            namespace: name("K8S_POD_NAMESPACE")?,
            name: name("K8S_POD_NAME")?,
            uid: argument("K8S_POD_UID"),
            bandwidth: runtime.bandwidth.unwrap_or_default(),
            dns: runtime.dns.unwrap_or_default(),
            port_mappings: runtime.port_mappings.unwrap_or_default(),
            timeout: Duration::from_secs(timeout.into()),
        })
    }

    fn invalid(&self, variable: &str, wanted: &str) -> Error {
        let message = format!("{variable} is {:?}, not {wanted}", self.variable(variable));
        Error::new(Code::INVALID_ENVIRONMENT, message)
    }
}

/// The specification's rule for container ids. Every pod and namespace name meets it too, and
/// a name that meets it is safe as one segment of a URL path.
fn is_identifier(text: &str) -> bool {
    text.len() <= 253
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && (text.chars()).all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

impl Previous {
    fn expected_for(self, interface: &str) -> Expected {
        let mut interfaces = self.interfaces.iter().flatten();
        let ours = interfaces.position(|it| it.name == interface && !it.sandbox.is_empty());
        let ips = self.ips.iter().flatten();
        let ips = ips.filter(|ip| ours.is_some_and(|ours| ip.interface == Some(ours as i64)));
        Expected {
            addresses: ips.map(|ip| ip.address).collect(),
            routes: self.routes.iter().flatten().map(|it| it.dst).collect(),
        }
    }
}

#[cfg(test)]
mod tests;
