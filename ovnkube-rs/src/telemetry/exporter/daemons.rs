//! The metrics that come from each daemon's control socket.

use std::io;
use std::path::Path;

use ovnkube_ovsdb::{Client, Endpoint, Options};

use super::{Labels, Samples, process, text};
use crate::telemetry::ControlSocket;

/// The coverage counters that Go ovnkube exports, or that its dashboards show.
const COMMON_COUNTERS: &str = "stream_open pstream_open txn_success txn_error txn_uncommitted \
    txn_unchanged txn_incomplete txn_aborted txn_try_again";
const OPENFLOW_COUNTERS: &str = "rconn_sent rconn_queued rconn_discarded rconn_overflow \
    vconn_open vconn_sent vconn_received netlink_sent netlink_received netlink_recv_jumbo \
    netlink_overflow packet_in=flow_extract";
const CONTROLLER_COUNTERS: &str = "lflow_run packet_in_drop=pinctrl_drop_put_mac_binding\
    +pinctrl_drop_buffered_packets_map+pinctrl_drop_controller_event+pinctrl_drop_put_vport_binding";
const VSWITCHD_COUNTERS: &str = "dpif_port_add dpif_port_del dpif_flow_flush dpif_flow_get \
    dpif_flow_put dpif_flow_del dpif_execute=dpif_execute+dpif_execute_with_help \
    bridge_reconfigure xlate_actions xlate_actions_oversize xlate_actions_too_many_output \
    packet_in_drop=packet_in_overflow ofproto_dpif_expired ofproto_flush ofproto_packet_out \
    ofproto_recv_openflow ofproto_reinit_ports upcall_flow_limit_kill upcall_flow_limit_hit \
    revalidate_missed_dp_flow upcall_flow_del_rev upcall_flow_del_no_rev \
    upcall_flow_del_idle_or_limit";
const DATABASE_COUNTERS: &str = "hmap_expand hmap_pathological lockfile_lock poll_create_node \
    poll_zero_timeout pstream_open seq_change stream_open unixctl_received unixctl_replied \
    util_xalloc";

struct Daemon<'a> {
    socket: ControlSocket,
    samples: &'a Samples,
    prefix: &'static str,
}

impl<'a> Daemon<'a> {
    async fn connect(
        samples: &'a Samples,
        run_dir: &Path,
        name: &str,
        prefix: &'static str,
    ) -> io::Result<Self> {
        let socket = ControlSocket::connect(run_dir, name).await?;
        Ok(Self {
            socket,
            samples,
            prefix,
        })
    }

    async fn ask(&mut self, command: &str) -> io::Result<String> {
        self.socket.call(command, &[]).await
    }

    fn add(&self, name: &str, labels: &Labels, value: f64) {
        (self.samples).add(&format!("{}_{name}", self.prefix), labels, value);
    }

    fn add_process(&self) {
        if let Some(pid) = self.socket.pid() {
            let prefix = format!("{}_process", self.prefix);
            process::add(self.samples, &prefix, &pid.to_string());
        }
    }

    async fn add_counters(&mut self, labels: &Labels<'_>, counters: &[&str]) -> io::Result<()> {
        let shown = self.ask("coverage/show").await?;
        for counters in counters {
            text::coverage(self.samples, self.prefix, labels, counters, &shown);
        }
        Ok(())
    }

    async fn add_connection(&mut self, name: &str, command: &str) -> io::Result<()> {
        let is_connected = self.ask(command).await?.trim() == "connected";
        self.add(name, &[], is_connected.into());
        Ok(())
    }

    /// What ovn-controller and ovn-northd have in common.
    async fn add_ovn_basics(&mut self) -> io::Result<()> {
        self.add_process();
        let shown = self.ask("version").await?;
        let versions = [
            ("version", text::version(&shown, 0)),
            ("ovs_lib_version", text::version(&shown, 1)),
        ];
        self.add("build_info", &versions, 1.0);
        let shown = self.ask("stopwatch/show").await?;
        text::stopwatches(self.samples, self.prefix, &shown);
        Ok(())
    }
}

pub(super) async fn ovn_controller(samples: &Samples, run_dir: &Path) -> io::Result<()> {
    let mut daemon = Daemon::connect(samples, run_dir, "ovn-controller", "ovn_controller").await?;
    daemon.add_ovn_basics().await?;
    (daemon.add_connection("southbound_database_connected", "connection-status")).await?;
    let counters = [COMMON_COUNTERS, OPENFLOW_COUNTERS, CONTROLLER_COUNTERS];
    daemon.add_counters(&[], &counters).await
}

pub(super) async fn northd(samples: &Samples, run_dir: &Path) -> io::Result<()> {
    let mut daemon = Daemon::connect(samples, run_dir, "ovn-northd", "ovn_northd").await?;
    daemon.add_ovn_basics().await?;
    let status = match text::field(&daemon.ask("status").await?, "Status") {
        Some("standby") => 0.0,
        Some("active") => 1.0,
        Some("paused") => 2.0,
        _ => -1.0,
    };
    daemon.add("status", &[], status);
    (daemon.add_connection("nb_connection_status", "nb-connection-status")).await?;
    (daemon.add_connection("sb_connection_status", "sb-connection-status")).await?;
    daemon.add_counters(&[], &[COMMON_COUNTERS]).await
}

pub(super) async fn vswitchd(samples: &Samples, run_dir: &Path) -> io::Result<()> {
    let mut daemon = Daemon::connect(samples, run_dir, "ovs-vswitchd", "ovs_vswitchd").await?;
    daemon.add_process();
    // The database's `ovs_version` is empty unless ovs-ctl has started the daemons.
    let shown = daemon.ask("version").await?;
    samples.add(
        "ovs_build_info",
        &[("version", text::version(&shown, 0))],
        1.0,
    );
    let counters = [COMMON_COUNTERS, OPENFLOW_COUNTERS, VSWITCHD_COUNTERS];
    daemon.add_counters(&[], &counters).await?;
    let memory = daemon.ask("memory/show").await?;
    for threads in ["handlers", "revalidators"] {
        let name = format!("ovs_vswitchd_{threads}_total");
        samples.add_text(&name, &[], text::word(&memory, threads));
    }
    text::datapaths(samples, &daemon.ask("dpctl/show").await?);
    Ok(())
}

pub(super) async fn ovs_database(samples: &Samples, run_dir: &Path) -> io::Result<()> {
    let daemon = Daemon::connect(samples, run_dir, "ovsdb-server", "ovs_db").await?;
    daemon.add_process();
    Ok(())
}

pub(super) async fn databases(samples: &Samples, northbound_dir: &Path, southbound_dir: &Path) {
    let (north, south) = tokio::join!(
        database(samples, northbound_dir, "ovnnb_db", "OVN_Northbound"),
        database(samples, southbound_dir, "ovnsb_db", "OVN_Southbound"),
    );
    if north.is_ok() || south.is_ok() {
        let (north, south) = (north.unwrap_or_default(), south.unwrap_or_default());
        let versions = [
            ("version", north.server.as_str().max(&south.server)),
            ("nb_schema_version", &north.schema),
            ("sb_schema_version", &south.schema),
        ];
        samples.add("ovn_db_build_info", &versions, 1.0);
    }
}

#[derive(Default)]
struct Versions {
    server: String,
    schema: String,
}

async fn database(
    samples: &Samples,
    run_dir: &Path,
    file_stem: &str,
    name: &str,
) -> anyhow::Result<Versions> {
    let mut daemon = Daemon::connect(samples, run_dir, file_stem, "ovn_db").await?;
    let labels = [("db_name", name)];
    daemon.add_counters(&labels, &[DATABASE_COUNTERS]).await?;
    let memory = daemon.ask("memory/show").await?;
    for (metric, key) in [
        ("jsonrpc_server_sessions", "sessions"),
        ("ovsdb_monitors", "monitors"),
    ] {
        let count = text::word(&memory, key).and_then(text::number);
        daemon.add(metric, &labels, count.unwrap_or(0.0));
    }
    let (pid, file_name) = (daemon.socket.pid(), format!("{file_stem}.db"));
    if let Some(size) = pid.and_then(|pid| process::database_size(pid, &file_name)) {
        daemon.add("db_size_bytes", &labels, size as f64);
    }
    // A standalone server logs a warning for a command that it lacks.
    if text::word(&memory, "raft-log").is_some() {
        let shown = daemon.socket.call("cluster/status", &[name]).await?;
        text::cluster(samples, name, &shown);
    }
    let endpoint = Endpoint::Unix(run_dir.join(format!("{file_stem}.sock")));
    let (client, _) = Client::connect(&endpoint, &Options::default()).await?;
    Ok(Versions {
        server: text::version(&daemon.ask("version").await?, 0).to_owned(),
        schema: client.get_schema(name).await?.version.to_string(),
    })
}
