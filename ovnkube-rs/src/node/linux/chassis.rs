//! The settings that ovn-controller reads from Open vSwitch: the southbound database's address, and
//! this chassis's identity.

use ovnkube_ovsdb::Datum;

use super::management;
use super::ovs::{Changes, INTEGRATION_BRIDGE, Interface, Rows, Ssl};
use crate::config::{Config, DatabaseTls};
use crate::networks::prefix_of;

pub(super) const LOCALNET_PATCH_SUFFIX: &str = "ovn_localnet_port-to-br-int";
pub(super) const MAPPINGS: &str = "ovn-bridge-mappings";
/// How long a restarted ovn-controller leaves the old flows in place while it computes new ones.
const DEFAULT_WAIT_BEFORE_CLEAR_MS: u32 = 8000;

/// Plans the settings for ovn-controller that need nothing from the API server.
pub(super) fn plan(node: &str, config: &Config, rows: Rows, changes: &mut Changes) {
    if let Some(tls) = &config.southbound.tls {
        plan_tls(tls, rows, changes);
    }
    changes.set_settings(rows, &settings(node, config));
    // Set `ovn-ofctrl-wait-before-clear` only once the node has flows. ovn-controller also waits at
    // its first start, where that would only delay pods.
    let has_flows = rows
        .interface(management::NAME)
        .is_some_and(Interface::is_installed);
    let default = has_flows.then_some(DEFAULT_WAIT_BEFORE_CLEAR_MS);
    if let Some(wait) = config.node.ovn_controller.wait_before_clear_ms.or(default) {
        changes.set_settings(
            rows,
            &[("ovn-ofctrl-wait-before-clear", Some(wait.to_string()))],
        );
    }
    // ovn-controller would make the same bridge, but ports need not wait for it to start.
    if rows.bridge(INTEGRATION_BRIDGE).is_none() {
        let bridge = vec![
            ("fail_mode", "secure".into()),
            ("datapath_type", rows.datapath_type().into()),
            ("other_config", Datum::map([("disable-in-band", "true")])),
        ];
        changes.add_bridge(INTEGRATION_BRIDGE, bridge, Vec::new());
    }
}

/// Removes our `ovn-*` settings, which disconnects ovn-controller from the southbound database.
pub(super) fn undo(config: &Config, rows: Rows, changes: &mut Changes) {
    let keys = settings("", config).into_iter().map(|(key, _)| key);
    let keys = keys
        .filter(|key| key.starts_with("ovn-"))
        .chain(["ovn-encap-ip"]);
    changes.set_settings(rows, &keys.map(|key| (key, None)).collect::<Vec<_>>());
}

/// Each physical network's name, and its bridge.
pub(super) fn mappings(rows: Rows<'_>) -> impl Iterator<Item = (&str, &str)> {
    let entries = rows.setting(MAPPINGS).unwrap_or_default().split(',');
    entries.filter_map(|entry| entry.trim().split_once(':'))
}

pub(super) fn mapped_bridge<'a>(physical_network: &str, rows: Rows<'a>) -> Option<&'a str> {
    mappings(rows).find_map(|(network, bridge)| (network == physical_network).then_some(bridge))
}

/// The port by which ovn-controller joins a localnet network to its bridge.
pub(super) fn localnet_patch_port(network: &str) -> String {
    format!("patch-{}{LOCALNET_PATCH_SUFFIX}", prefix_of(network))
}

fn settings(node: &str, config: &Config) -> Vec<(&'static str, Option<String>)> {
    let controller = &config.node.ovn_controller;
    let set = |value: &dyn ToString| Some(value.to_string());
    let limit = |limit: Option<u32>| limit.map(|limit| limit.to_string());
    let openflow_probe = controller.openflow_probe_seconds;
    vec![
        ("hostname", set(&node)),
        ("ovn-remote", set(&config.southbound.addresses.join(","))),
        (
            "ovn-remote-probe-interval",
            set(&controller.inactivity_probe_ms),
        ),
        ("ovn-encap-type", set(&config.node.encap_type)),
        ("ovn-is-interconn", set(&config.network.interconnect)),
        ("ovn-set-local-ip", set(&true)),
        // OVN 24.03 replaced the first, in seconds, with the second, in milliseconds.
        ("ovn-openflow-probe-interval", set(&openflow_probe)),
        (
            "ovn-bridge-remote-probe-interval",
            set(&openflow_probe.saturating_mul(1000)),
        ),
        ("ovn-monitor-all", set(&controller.monitor_all)),
        ("ovn-enable-lflow-cache", set(&controller.lflow_cache)),
        ("ovn-limit-lflow-cache", limit(controller.lflow_cache_limit)),
        (
            "ovn-memlimit-lflow-cache-kb",
            limit(controller.lflow_cache_limit_kb),
        ),
    ]
}

fn plan_tls(tls: &DatabaseTls, rows: Rows, changes: &mut Changes) {
    // Paths are made absolute, because ovn-controller has another working directory.
    let text = |path: &std::path::PathBuf| {
        let absolute = std::path::absolute(path).unwrap_or_else(|_| path.clone());
        absolute.to_string_lossy().into_owned()
    };
    let wanted = Ssl {
        private_key: text(&tls.private_key),
        certificate: text(&tls.certificate),
        ca_cert: text(&tls.ca_certificate),
    };
    let current = rows.root().and_then(|root| rows.table().get(root.ssl?));
    if current != Some(&wanted) {
        let row = vec![
            ("private_key", wanted.private_key.into()),
            ("certificate", wanted.certificate.into()),
            ("ca_cert", wanted.ca_cert.into()),
        ];
        let ssl = Datum::from(changes.insert("SSL", row));
        (changes.transaction).update("Open_vSwitch", &[], [("ssl", ssl)]);
    }
}
