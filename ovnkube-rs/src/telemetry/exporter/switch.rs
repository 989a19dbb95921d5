//! The metrics that come from Open vSwitch's database and from its bridges' flow tables.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use futures::future::join_all;
use ovnkube_ovsdb::{Atom, Client, Datum, Endpoint, Options, Outcome, Transaction, Uuid};
use smol_str::SmolStr;
use tokio::process::Command;

use super::{Samples, text};

const INTEGRATION_BRIDGE: &str = "br-int";
const SUMMED_STATISTICS: [&str; 5] = [
    "rx_dropped",
    "tx_dropped",
    "rx_errors",
    "tx_errors",
    "collisions",
];
const OTHER_STATISTICS: [&str; 7] = [
    "rx_bytes",
    "tx_bytes",
    "rx_packets",
    "tx_packets",
    "rx_crc_err",
    "rx_frame_err",
    "rx_over_err",
];

struct Row(BTreeMap<SmolStr, Datum>);

impl Row {
    fn text(&self, column: &str) -> &str {
        (self.0.get(column).and_then(Datum::as_str)).unwrap_or_default()
    }

    fn entry(&self, column: &str, key: &str) -> Option<&Atom> {
        self.0.get(column)?.get(key)
    }

    fn setting(&self, column: &str, key: &str) -> &str {
        (self.entry(column, key).and_then(Atom::as_str)).unwrap_or_default()
    }

    fn uuids(&self, column: &str) -> impl Iterator<Item = Uuid> {
        let atoms = self.0.get(column).into_iter().flat_map(Datum::atoms);
        atoms.filter_map(Atom::as_uuid)
    }

    fn statistic(&self, name: &str) -> Option<f64> {
        let atom = match name {
            "link_resets" => self.0.get(name)?.as_atom(),
            _ => self.entry("statistics", name),
        };
        Some(atom?.as_integer()? as f64)
    }
}

pub(super) async fn gather(
    samples: &Samples,
    run_dir: &Path,
    includes_ovs: bool,
) -> anyhow::Result<()> {
    let mut query = Transaction::new("Open_vSwitch");
    for (table, columns) in [
        ("Open_vSwitch", "external_ids other_config"),
        ("Bridge", "name ports"),
        ("Port", "_uuid interfaces"),
        (
            "Interface",
            "_uuid name type external_ids statistics link_resets",
        ),
    ] {
        query.select(table, &[], &Vec::from_iter(columns.split(' ')));
    }
    let endpoint = Endpoint::Unix(run_dir.join("db.sock"));
    let (client, _) = Client::connect(&endpoint, &Options::default()).await?;
    let mut outcomes = client.transact(query).await?.into_iter();
    let [roots, bridges, ports, interfaces] = [(); 4].map(|()| match outcomes.next() {
        Some(Outcome::Rows(rows)) => Vec::from_iter(rows.into_iter().map(Row)),
        _ => Vec::new(),
    });
    let (ports, interfaces) = (by_uuid(ports), by_uuid(interfaces));
    for root in &roots {
        add_settings(samples, root, includes_ovs);
    }
    if includes_ovs {
        samples.add("ovs_vswitchd_bridge_total", &[], bridges.len() as f64);
        add_interface_totals(samples, &interfaces);
    }
    let bridges = bridges.iter().map(|bridge| {
        let ports = bridge.uuids("ports").filter_map(|port| ports.get(&port));
        let members = ports.flat_map(|port| port.uuids("interfaces"));
        let members = Vec::from_iter(members.filter_map(|it| interfaces.get(&it)));
        add_bridge(samples, run_dir, bridge, members, includes_ovs)
    });
    join_all(Vec::from_iter(bridges)).await;
    Ok(())
}

fn by_uuid(rows: Vec<Row>) -> HashMap<Uuid, Row> {
    let keyed = rows.into_iter().filter_map(|row| {
        let uuid = row.uuids("_uuid").next()?;
        Some((uuid, row))
    });
    keyed.collect()
}

fn add_settings(samples: &Samples, root: &Row, includes_ovs: bool) {
    let setting = |key| root.setting("external_ids", key);
    for (name, label, key) in [
        ("encap_ip", "ipaddress", "ovn-encap-ip"),
        ("encap_type", "type", "ovn-encap-type"),
        ("sb_connection_method", "connection_method", "ovn-remote"),
        ("bridge_mappings", "mapping", "ovn-bridge-mappings"),
    ] {
        samples.add(
            &format!("ovn_controller_{name}"),
            &[(label, setting(key))],
            1.0,
        );
    }
    for (name, key) in [
        ("remote", "ovn-remote-probe-interval"),
        ("openflow", "ovn-bridge-remote-probe-interval"),
    ] {
        if let Some(milliseconds) = text::number(setting(key)) {
            let name = format!("ovn_controller_{name}_probe_interval_seconds");
            samples.add(&name, &[], milliseconds / 1000.0);
        }
    }
    let monitors_all = setting("ovn-monitor-all") == "true";
    samples.add("ovn_controller_monitor_all", &[], monitors_all.into());
    if includes_ovs {
        let offloads = root.setting("other_config", "hw-offload") == "true";
        samples.add("ovs_vswitchd_hw_offload", &[], offloads.into());
    }
}

fn add_interface_totals(samples: &Samples, interfaces: &HashMap<Uuid, Row>) {
    samples.add(
        "ovs_vswitchd_interfaces_total",
        &[],
        interfaces.len() as f64,
    );
    for statistic in SUMMED_STATISTICS.into_iter().chain(["link_resets"]) {
        let values = interfaces.values().filter_map(|it| it.statistic(statistic));
        let name = statistic.trim_start_matches("link_");
        let name = format!("ovs_vswitchd_interface_{name}_total");
        samples.add(&name, &[], values.fold(0.0, |sum, it| sum + it));
    }
}

async fn add_bridge(
    samples: &Samples,
    run_dir: &Path,
    bridge: &Row,
    interfaces: Vec<&Row>,
    includes_ovs: bool,
) {
    let name = bridge.text("name");
    let (labels, is_integration) = ([("bridge", name)], name == INTEGRATION_BRIDGE);
    if is_integration {
        for kind in ["geneve", "patch"] {
            let count = interfaces
                .iter()
                .filter(|it| it.text("type") == kind)
                .count() as f64;
            // Go ovnkube exports the first name, and its dashboards and alerts use the second.
            for suffix in ["ports", "ports_total"] {
                let name = format!("ovn_controller_integration_bridge_{kind}_{suffix}");
                samples.add(&name, &[], count);
            }
        }
    } else if !includes_ovs {
        return;
    }
    if includes_ovs {
        samples.add("ovs_vswitchd_bridge", &labels, 1.0);
        let ports = bridge.uuids("ports").count() as f64;
        samples.add("ovs_vswitchd_bridge_ports_total", &labels, ports);
        for interface in interfaces {
            add_interface(samples, name, interface);
        }
    }
    let Some(flows) = count_flows(run_dir, name).await else {
        return;
    };
    if is_integration {
        samples.add(
            "ovn_controller_integration_bridge_openflow_total",
            &[],
            flows,
        );
    }
    if includes_ovs {
        samples.add("ovs_vswitchd_bridge_flows_total", &labels, flows);
    }
}

/// Pods and tunnels are left out, since their series would grow with the cluster.
fn add_interface(samples: &Samples, bridge: &str, interface: &Row) {
    let is_tunnel = matches!(interface.text("type"), "geneve" | "vxlan");
    if is_tunnel || interface.entry("external_ids", "sandbox").is_some() {
        return;
    }
    let labels = [("bridge", bridge), ("interface", interface.text("name"))];
    for statistic in [&SUMMED_STATISTICS[..], &OTHER_STATISTICS, &["link_resets"]].concat() {
        if let Some(value) = interface.statistic(statistic) {
            samples.add(
                &format!("ovs_vswitchd_interface_{statistic}"),
                &labels,
                value,
            );
        }
    }
}

async fn count_flows(run_dir: &Path, bridge: &str) -> Option<f64> {
    let socket = format!("unix:{}/{bridge}.mgmt", run_dir.display());
    let mut command = Command::new("ovs-ofctl");
    command.args(["dump-aggregate", &socket]).kill_on_drop(true);
    let output = command.output().await.ok()?;
    let summary = String::from_utf8_lossy(&output.stdout);
    text::number(summary.split_once("flow_count=")?.1)
}
