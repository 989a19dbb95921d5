//! Builds a `Config` in code, with no command line.

use std::fmt::{self, Display};

use ipnetwork::IpNetwork;

use super::setting::Setting;
use super::sources::{Flags, Host, Sources};
use super::{Config, ConfigError, GatewayMode, read, table};

/// Collects settings for a [`Config`]. Each method stands for a flag of the `ovnkube-rs` program, and
/// has that flag's default and checks. [`ConfigBuilder::set`] reaches the flags without a method.
///
/// It reads no environment variable and no file unless you ask it to.
///
/// ```
/// use ovnkube_rs::{Config, GatewayMode};
///
/// let config = Config::builder()
///     .controller("one")
///     .cluster_subnet("10.244.0.0/16".parse()?, 24)
///     .service_cidr("10.96.0.0/16".parse()?)
///     .gateway_mode(GatewayMode::Shared)
///     .northbound("tcp:192.0.2.1:6641")
///     .set("nodeport", true)
///     .build()?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct ConfigBuilder {
    flags: Flags,
    reads_host: bool,
}

impl ConfigBuilder {
    /// Runs the controller, under this name in the leader election: `--init-master`.
    pub fn controller(self, name: &str) -> Self {
        self.set(table::INIT_MASTER.flag, name)
    }

    /// Runs the agent of the Node with this name: `--init-node`.
    pub fn node(self, name: &str) -> Self {
        self.set(table::INIT_NODE.flag, name)
    }

    /// Adds a pod range, of which each node gets a subnet of length `node_prefix`: `--cluster-subnets`.
    pub fn cluster_subnet(self, range: IpNetwork, node_prefix: u8) -> Self {
        self.append(table::CLUSTER_SUBNETS, format!("{range}/{node_prefix}"))
    }

    /// Adds the Service range of one address family: `--k8s-service-cidrs`.
    pub fn service_cidr(self, range: IpNetwork) -> Self {
        self.append(table::SERVICE_CIDRS, range)
    }

    /// Gives each node a gateway: `--gateway-mode`.
    pub fn gateway_mode(self, mode: GatewayMode) -> Self {
        let mode = match mode {
            GatewayMode::Shared => "shared",
            GatewayMode::Local => "local",
        };
        self.set(table::GATEWAY_MODE.flag, mode)
    }

    /// Adds a northbound server, as `tcp:HOST:PORT`, `ssl:HOST:PORT` or `unix:PATH`: `--nb-address`.
    pub fn northbound(self, address: impl Display) -> Self {
        self.append(table::NB_ADDRESS, address)
    }

    /// Adds a southbound server, in the same forms: `--sb-address`.
    pub fn southbound(self, address: impl Display) -> Self {
        self.append(table::SB_ADDRESS, address)
    }

    /// Sets any flag, named without its dashes, in place of an earlier value. `config-file` names a
    /// file to read.
    pub fn set(mut self, flag: &str, value: impl Display) -> Self {
        self.flags.insert(flag.to_owned(), value.to_string());
        self
    }

    /// Takes whatever is not set here from where the program does: the default config file, the
    /// environment, and the pod's service account.
    pub fn with_host_settings(mut self) -> Self {
        self.reads_host = true;
        self
    }

    /// Checks the settings, each by itself and against the others.
    pub fn build(&self) -> Result<Config, ConfigError> {
        let is_known = |flag: &str| table::all().flat_map(Setting::flags).any(|it| it == flag);
        if let Some(unknown) = self.flags.keys().find(|flag| !is_known(flag)) {
            return Err(ConfigError::new(unknown, "no such setting"));
        }
        let host = match self.reads_host {
            true => Host::current(),
            false => Host::default(),
        };
        read::config(Sources::gather(&self.flags, &host)?, &host)
    }

    fn append(self, setting: &Setting, item: impl Display) -> Self {
        let list = match self.flags.get(setting.flag) {
            Some(earlier) => format!("{earlier},{item}"),
            None => item.to_string(),
        };
        self.set(setting.flag, list)
    }
}

/// Shows no values, since one may be a token.
impl fmt::Debug for ConfigBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConfigBuilder")
            .field("flags", &self.flags.keys())
            .field("reads_host", &self.reads_host)
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_what_the_same_flags_give_on_a_bare_host() {
        let built = Config::builder()
            .node("a")
            .cluster_subnet("10.244.0.0/16".parse().unwrap(), 25)
            .cluster_subnet("fd01::/48".parse().unwrap(), 64)
            .service_cidr("10.96.0.0/16".parse().unwrap())
            .service_cidr("fd02::/112".parse().unwrap())
            .gateway_mode(GatewayMode::Local)
            .northbound("tcp:192.0.2.1:6641")
            .southbound("tcp:192.0.2.1:6642")
            .set("mtu", 9000)
            .set("mtu", 1300);
        let parsed = Config::for_test(
            "--init-node=a --cluster-subnets=10.244.0.0/16/25,fd01::/48/64 --mtu=1300 \
             --k8s-service-cidrs=10.96.0.0/16,fd02::/112 --gateway-mode=local \
             --nb-address=tcp:192.0.2.1:6641 --sb-address=tcp:192.0.2.1:6642",
        );
        assert_eq!(
            format!("{:?}", built.build().unwrap()),
            format!("{parsed:?}")
        );
    }

    #[test]
    fn an_error_names_its_setting() {
        let error = |flag, value| Config::builder().set(flag, value).build().unwrap_err();
        assert_eq!(error("mut", "1300").setting(), Some("mut"));
        assert_eq!(error("mtu", "3").setting(), Some("--mtu"));
    }

    #[test]
    fn debug_output_hides_a_token() {
        let builder = Config::builder().set("k8s-token", "secret");
        assert!(!format!("{builder:?} {:?}", builder.build()).contains("secret"));
    }
}
