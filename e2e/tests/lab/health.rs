//! Each daemon fails in turn, and `status`, the probes, `check` and a real Prometheus must tell.

use std::fs;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{Lab, Namespace, OVNKUBE, Options, Role, Uplink};
use ovnkube_e2e::{
    Run, eventually, http_get, members, objects, product, program, scrape, side_by_side,
};
use serde_json::{Value, json};

use crate::cni_runtime::bare_options;

const RULES: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../deploy/monitoring/alerts.yaml"
);
const METRICS_PORT: u16 = 9410;
const OVN_METRICS_PORT: u16 = 9476;
/// Of an exporter with no role, as in the chart's database pods.
const EXPORTER_PORT: u16 = 9412;
const PROMETHEUS: &str = "127.0.0.1:9090";

#[derive(Debug, Clone, Copy)]
enum Damage {
    Pause(&'static str),
    Kill(&'static str),
    /// Drops the packets that match, at this family's hook.
    Block(&'static str, &'static str, &'static str),
    /// Blocks what the host sends, and restarts the daemon so that it need not wait for a time-out.
    RestartBlocked(&'static str, &'static str),
}

#[derive(Debug, Clone, Copy)]
enum Probe {
    /// `/readyz` fails with these words, and `/healthz` passes.
    Unready(&'static str),
    /// Both pass, and `/readyz` warns with these words.
    Warns(&'static str),
    /// `/healthz` gets no answer.
    Dead,
}

#[derive(Debug)]
struct Fault {
    damage: (&'static str, Damage),
    /// Words of a line that `status` prints.
    status: &'static str,
    probe: (&'static str, Probe),
    /// The alert's name, and the value of one of its labels.
    alert: (&'static str, &'static str),
    /// A node, and the check that fails there.
    check: Option<(&'static str, &'static str)>,
    /// Whether a policy is created meanwhile, which `explain` and `diff` must not call applied.
    delays_policy: bool,
}

/// The faults of a lane follow each other, and the lanes overlap.
const LANES: [&[Fault]; 3] = [
    &[
        Fault {
            damage: ("cp", Damage::Pause("ovn-northd")),
            status: "controller cp: NorthdBehind",
            probe: ("cp", Probe::Unready("ovn-northd")),
            alert: ("OvnkubeNorthdBehind", "cp"),
            check: Some(("n2", "changes reach this node")),
            delays_policy: true,
        },
        Fault {
            damage: ("n1", Damage::Block("inet", "output", "tcp dport 6642")),
            status: "Node n1: NodeBehind",
            probe: ("cp", Probe::Warns("ovn-controller of n1")),
            alert: ("OvnkubeNodeBehind", "n1"),
            check: None,
            delays_policy: true,
        },
        Fault {
            damage: ("cp", Damage::Pause("sb")),
            status: "controller cp: SouthboundUnreachable",
            probe: ("cp", Probe::Unready("southbound database does not")),
            alert: ("OvnkubeDatabaseUnreachable", "southbound"),
            check: None,
            delays_policy: false,
        },
        Fault {
            damage: ("cp", Damage::Kill("nb")),
            status: "ControllerNotReady: no connection to the northbound database",
            probe: ("cp", Probe::Unready("northbound database")),
            alert: ("OvnkubeDatabaseUnreachable", "northbound"),
            check: None,
            delays_policy: false,
        },
        Fault {
            damage: ("cp", Damage::Pause(OVNKUBE)),
            status: "it has not renewed its lease",
            probe: ("cp", Probe::Dead),
            alert: ("OvnkubeNoLeader", "critical"),
            check: None,
            delays_policy: false,
        },
    ],
    &[
        Fault {
            damage: ("n1", Damage::Pause(OVNKUBE)),
            status: "Node n1: AgentSilent",
            probe: ("n1", Probe::Dead),
            alert: ("OvnkubeAgentDown", "n1"),
            check: Some(("n1", "agent")),
            delays_policy: false,
        },
        Fault {
            damage: (
                "underlay",
                Damage::Block("bridge", "forward", "udp dport 6081"),
            ),
            status: "Node n1: TunnelDown",
            probe: ("n1", Probe::Warns("Node n2 does not answer")),
            alert: ("OvnkubeTunnelDown", "n2"),
            check: Some(("n1", "tunnels")),
            delays_policy: false,
        },
    ],
    &[
        Fault {
            damage: ("n2", Damage::Pause("ovs-vswitchd")),
            status: "Node n2: OvsVswitchdDown",
            probe: ("n2", Probe::Unready("ovs-vswitchd")),
            alert: ("OvnkubeNodeDaemonDown", "OvsVswitchdDown"),
            check: Some(("n2", "ovs-vswitchd")),
            delays_policy: false,
        },
        Fault {
            damage: ("n2", Damage::Kill("ovn-controller")),
            status: "Node n2: OvnControllerDown",
            probe: ("n2", Probe::Unready("ovn-controller")),
            alert: ("OvnkubeNodeDaemonDown", "OvnControllerDown"),
            check: Some(("n2", "ovn-controller")),
            delays_policy: false,
        },
        Fault {
            damage: ("n2", Damage::Pause("ovsdb-server")),
            status: "Node n2: OvsdbServerDown",
            probe: ("n2", Probe::Unready("ovsdb-server")),
            alert: ("OvnkubeNodeDaemonDown", "OvsdbServerDown"),
            check: Some(("n2", "Open vSwitch database")),
            delays_policy: false,
        },
        Fault {
            damage: (
                "n2",
                Damage::RestartBlocked("ovn-controller", "tcp dport 6642"),
            ),
            status: "Node n2: OvnControllerDisconnected",
            probe: ("n2", Probe::Warns("not connected to the southbound")),
            alert: ("OvnkubeOvnControllerDisconnected", "n2"),
            check: None,
            delays_policy: false,
        },
    ],
];

#[test]
fn every_outage_is_named_fails_its_probe_and_fires_an_alert_central_only() -> Result<()> {
    let flags = [
        format!("--metrics-bind-address=:{METRICS_PORT}"),
        format!("--ovn-metrics-bind-address=:{OVN_METRICS_PORT}"),
        "--export-ovs-metrics".to_owned(),
    ];
    // Only the tunnels use Open vSwitch, so a node can report while ovs-vswitchd is paused.
    let lab = Lab::start(Options {
        uplink: Uplink::Nic,
        second_nic: true,
        tunnel_bridge: true,
        flags: flags.into(),
        ..bare_options(2)
    })?;
    let namespace = lab.namespace("health")?;
    let scene = Scene {
        lab: &lab,
        namespace: &namespace,
    };
    scene.run().inspect_err(|_| lab.show_logs())
}

struct Scene<'a> {
    lab: &'a Lab,
    namespace: &'a Namespace<'a>,
}

impl Scene<'_> {
    fn run(&self) -> Result<()> {
        self.start_prometheus()?;
        let namespace = self.namespace;
        let _pods = namespace.run([namespace.pod("a", "n1")])?;
        self.wait_until_healthy()?;
        self.ensure_daemons_export_their_metrics()?;
        side_by_side(LANES, |lane| {
            (lane.iter()).try_for_each(|it| self.suffer(it).with_context(|| format!("{it:?}")))
        })?;
        self.wait_until_healthy()
    }

    fn suffer(&self, fault: &Fault) -> Result<()> {
        let is_named = || anyhow::Ok(self.status()?.1.contains(fault.status));
        let fires = || self.fires(fault.alert);
        wait_for("no sign before the fault", || Ok(!is_named()? && !fires()?))?;
        let started = Instant::now();
        self.set_damage(fault.damage, true)?;
        if fault.delays_policy {
            // Each has a peer of its own, so that it needs new rows.
            let name = fault.alert.0.to_lowercase();
            let nobody = json!({"from": [{"podSelector": objects::app(&name)}]});
            let spec = json!({"podSelector": {}, "ingress": [nobody]});
            (self.lab.api()?).create(&objects::network_policy(&self.namespace.key(&name), spec))?;
        }
        wait_for("status to name it", || {
            let (code, text) = self.status()?;
            Ok(code == Some(1) && text.contains(fault.status))
        })?;
        println!("{:?}: named after {:.0?}", fault.damage, started.elapsed());
        wait_for("the alert", fires)?;
        eventually("the probe", || self.ensure_probe(fault.probe))?;
        if let Some((node, check)) = fault.check {
            let (_, text) = self.ask(node, "check -ojson", Some(Role::Node))?;
            let report: Value = serde_json::from_str(&text)?;
            let mut checks = members(&report["checks"]).iter();
            ensure!(
                checks.any(|it| it["check"] == check && it["result"] == "failed"),
                "{text}"
            );
        }
        if fault.delays_policy {
            let words = format!("explain 198.51.100.1 {} -p80", self.namespace.key("a"));
            let (_, explained) = self.ask("ext", &words, None)?;
            ensure!(explained.contains("may not be in force yet"), "{explained}");
            let (_, diff) = self.ask("cp", "diff", Some(Role::Master))?;
            ensure!(diff.contains(fault.status), "{diff}");
        }
        self.set_damage(fault.damage, false)
    }

    fn set_damage(&self, (host, damage): (&str, Damage), is_damaged: bool) -> Result<()> {
        let host = self.lab.host(host);
        let nft = |script: String| host.sh(&format!("nft '{script}'")).map(drop);
        match (damage, is_damaged) {
            (Damage::Pause(daemon), true) => host.daemon(daemon).pause(),
            (Damage::Pause(daemon), false) => host.daemon(daemon).resume(),
            (Damage::Kill(daemon), true) => host.daemon(daemon).kill(),
            (Damage::Kill(daemon), false) => host.daemon(daemon).restart(),
            (Damage::Block(family, hook, packets), true) => nft(format!(
                "add table {family} cut
                 add chain {family} cut cut {{ type filter hook {hook} priority 0; }}
                 add rule {family} cut cut {packets} drop"
            )),
            (Damage::RestartBlocked(daemon, packets), _) => {
                let block = Damage::Block("inet", "output", packets);
                self.set_damage((host.name(), block), is_damaged)?;
                host.daemon(daemon).stop()?;
                host.daemon(daemon).restart()
            }
            (Damage::Block(family, ..), false) => nft(format!("delete table {family} cut")),
        }
    }

    fn wait_until_healthy(&self) -> Result<()> {
        wait_for("each agent to reach the other", || {
            let tunnel = |node, peer| {
                let series = format!("ovnkube_node_tunnel_up{{peer=\"{peer}\"}}");
                anyhow::Ok(self.get(node, METRICS_PORT, scrape)?.get(&series) == Some(&1.0))
            };
            Ok(tunnel("n1", "n2")? && tunnel("n2", "n1")?)
        })?;
        eventually("all to be well", || {
            for fault in LANES.iter().copied().flatten() {
                ensure!(!self.fires(fault.alert)?, "{:?} fires", fault.alert);
            }
            let (code, text) = self.status()?;
            ensure!(
                code == Some(0) && !text.contains("lack of health reports"),
                "{text}"
            );
            Ok(())
        })
    }

    /// As on a workstation: `ext` has only a kubeconfig.
    fn status(&self) -> Result<(Option<i32>, String)> {
        self.ask("ext", "status", None)
    }

    fn ask(&self, host: &str, words: &str, role: Option<Role>) -> Result<(Option<i32>, String)> {
        let host = self.lab.host(host);
        let mut command = host.command(product("ovnkube-rs")?)?;
        command.args(words.split(' '));
        match role {
            Some(role) => command.args(self.lab.product_flags(&host, role, &[])?),
            None => command.env("KUBECONFIG", self.lab.kubeconfig()),
        };
        let output = command.output()?;
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        Ok((output.status.code(), text))
    }

    fn address(&self, host: &str, port: u16) -> Result<SocketAddr> {
        Ok((self.lab.addresses(&self.lab.host(host))?[0], port).into())
    }

    fn get<T: Send>(
        &self,
        host: &str,
        port: u16,
        request: impl FnOnce(SocketAddr) -> Result<T> + Send,
    ) -> Result<T> {
        let address = self.address(host, port)?;
        self.lab.host("ext").netns()?.enter(|| request(address))
    }

    fn ensure_probe(&self, (host, probe): (&str, Probe)) -> Result<()> {
        let (wanted, words) = match probe {
            Probe::Unready(words) => (503, words),
            Probe::Warns(words) => (200, words),
            Probe::Dead => return self.get(host, METRICS_PORT, ensure_no_answer),
        };
        let get = |path| self.get(host, METRICS_PORT, |address| http_get(address, path));
        let (status, text) = get("/readyz")?;
        ensure!(status == wanted && text.contains(words), "{status} {text}");
        ensure!(get("/healthz")?.0 == 200);
        Ok(())
    }

    /// It runs the real rules, but for how long each must hold.
    fn start_prometheus(&self) -> Result<()> {
        let mut promtool = Command::new(program("promtool")?);
        promtool.args(["check", "rules", RULES]).run()?;
        let ext = self.lab.host("ext");
        let file = |name| ext.dir().join(name).display().to_string();
        let mut rules: Value = serde_saphyr::from_str(&fs::read_to_string(RULES)?)?;
        for rule in rules["groups"][0]["rules"]
            .as_array_mut()
            .context("no rules")?
        {
            rule["for"] = "0s".into();
        }
        fs::write(file("rules.yaml"), rules.to_string())?;
        let mut targets = Vec::new();
        for host in ["cp", "n1", "n2"] {
            let address = self.address(host, METRICS_PORT)?;
            targets.push(json!({"targets": [address], "labels": {"host": host}}));
        }
        let config = json!({
            "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
            "rule_files": [file("rules.yaml")],
            "scrape_configs": [{"job_name": "any", "static_configs": targets}],
        });
        fs::write(file("prometheus.yaml"), config.to_string())?;
        ext.daemon("prometheus").create([
            "prometheus".to_owned(),
            format!("--config.file={}", file("prometheus.yaml")),
            format!("--storage.tsdb.path={}", file("prometheus")),
            format!("--web.listen-address={PROMETHEUS}"),
        ])
    }

    fn fires(&self, (name, label): (&str, &str)) -> Result<bool> {
        let ext = self.lab.host("ext").netns()?;
        let (_, text) = ext.enter(|| http_get(PROMETHEUS.parse()?, "/api/v1/alerts"))?;
        let reply: Value = serde_json::from_str(&text)?;
        Ok(members(&reply["data"]["alerts"]).iter().any(|alert| {
            let mut labels = alert["labels"].as_object().into_iter().flatten();
            alert["state"] == "firing"
                && alert["labels"]["alertname"] == name
                && labels.any(|(_, value)| value == label)
        }))
    }

    fn ensure_daemons_export_their_metrics(&self) -> Result<()> {
        let of_a_node = r#"ovn_controller_southbound_database_connected ovn_controller_txn_success
            ovn_controller_build_info{ ovn_controller_flow_generation_total_samples
            ovn_controller_integration_bridge_geneve_ports_total ovs_build_info{version="3.
            ovn_controller_integration_bridge_openflow_total ovs_vswitchd_dp_if_total{
            ovs_vswitchd_bridge_flows_total{bridge="br-int"} ovs_vswitchd_vconn_received
            ovs_vswitchd_interface_rx_bytes{bridge="br-tunnel",interface="eth1"}
            ovs_vswitchd_process_resident_memory_bytes ovs_db_process_open_fds"#;
        let of_the_databases = r#"ovn_northd_status ovn_northd_sb_connection_status
            ovn_northd_ovn_northd_loop_total_samples ovn_northd_txn_success ovn_db_build_info{
            ovn_db_db_size_bytes{db_name="OVN_Northbound"} ovn_db_util_xalloc{
            ovn_db_jsonrpc_server_sessions{db_name="OVN_Southbound"}"#;
        let of_the_process = "process_cpu_seconds_total process_start_time_seconds process_max_fds";
        self.lab.host("cp").daemon("exporter").create([
            product("ovnkube-rs")?.display().to_string(),
            "export-metrics".to_owned(),
            format!("--ovn-metrics-bind-address=:{EXPORTER_PORT}"),
        ])?;
        for (host, port, wanted) in [
            ("cp", EXPORTER_PORT, of_the_databases),
            ("n1", OVN_METRICS_PORT, of_a_node),
            ("cp", OVN_METRICS_PORT, of_the_databases),
            ("n1", METRICS_PORT, of_the_process),
        ] {
            eventually("the daemons' metrics", || {
                let samples = self.get(host, port, scrape)?;
                for start in wanted.split_whitespace() {
                    let mut found = samples.iter().filter(|(name, _)| name.starts_with(start));
                    ensure!(
                        found.any(|(_, &value)| value > 0.0),
                        "{start}: {samples:#?}"
                    );
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}

/// Asks about once a second, since each question starts a process.
fn wait_for(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    eventually(what, || {
        let outcome = holds()?;
        if !outcome {
            sleep(Duration::from_millis(700));
        }
        ensure!(outcome, "it is not so");
        Ok(())
    })
}

fn ensure_no_answer(address: SocketAddr) -> Result<()> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(1)))?;
    stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n")?;
    let answer = io::read_to_string(stream);
    let is_silent = (answer.as_ref()).is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock);
    ensure!(is_silent, "{answer:?}");
    Ok(())
}
