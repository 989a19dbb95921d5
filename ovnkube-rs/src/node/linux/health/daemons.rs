//! Asks ovsdb-server, ovs-vswitchd and ovn-controller whether they are working.

use std::path::Path;

use ovnkube_ovsdb::{Client, Endpoint, Options};
use tokio::time::timeout;

use super::{Misses, PROBE_TIMEOUT};
use crate::config::Config;
use crate::telemetry::{ControlSocket, Problem};

#[derive(Default)]
pub(super) struct Daemons {
    database: Misses,
    vswitchd: Misses,
    ovn_controller: Misses,
    southbound: Misses,
}

impl Daemons {
    pub async fn probe(&mut self, config: &Config) {
        let (database, vswitchd, is_connected) = tokio::join!(
            database_answers(config),
            vswitchd_answers(config),
            ovn_controller_is_connected(config),
        );
        self.database.record(database);
        self.vswitchd.record(vswitchd);
        self.ovn_controller.record(is_connected.is_some());
        self.southbound.record(is_connected != Some(false));
    }

    pub fn is_failing(&self) -> bool {
        let all = [
            self.database,
            self.vswitchd,
            self.ovn_controller,
            self.southbound,
        ];
        all.into_iter().any(Misses::any)
    }

    pub fn problems(&self, config: &Config) -> Vec<Problem> {
        let (ovs, ovn) = (&*config.node.ovs_run_dir, config.southbound.run_dir());
        let mut problems = Vec::new();
        for (misses, reason, daemon, run_dir) in [
            (self.database, "OvsdbServerDown", "ovsdb-server", ovs),
            (self.vswitchd, "OvsVswitchdDown", "ovs-vswitchd", ovs),
            (
                self.ovn_controller,
                "OvnControllerDown",
                "ovn-controller",
                ovn,
            ),
        ] {
            let problem = || Problem::new(reason, silent(daemon, run_dir)).failing_readiness();
            problems.extend(misses.is_outage().then(problem));
        }
        // This leaves the agent ready, because a dead database would make every agent unready.
        let disconnected = || Problem::new("OvnControllerDisconnected", disconnected(config));
        problems.extend(self.southbound.is_outage().then(disconnected));
        problems
    }
}

pub(in crate::node::linux) fn silent(daemon: &str, run_dir: &Path) -> String {
    let run_dir = run_dir.display();
    format!("{daemon} does not answer on its socket in {run_dir}; it is stopped, paused or stuck")
}

pub(in crate::node::linux) fn disconnected(config: &Config) -> String {
    let addresses = config.southbound.addresses.join(",");
    format!("ovn-controller is not connected to the southbound database at {addresses}")
}

/// The agent's own connection sends no probes, and so cannot tell that the server is paused.
async fn database_answers(config: &Config) -> bool {
    let endpoint = Endpoint::Unix(config.node.ovs_run_dir.join("db.sock"));
    let echo = async {
        let (client, _) = Client::connect(&endpoint, &Options::default()).await?;
        client.echo().await
    };
    matches!(timeout(PROBE_TIMEOUT, echo).await, Ok(Ok(())))
}

pub(in crate::node::linux) async fn vswitchd_answers(config: &Config) -> bool {
    (ask(&config.node.ovs_run_dir, "ovs-vswitchd", "version").await).is_some()
}

/// Whether ovn-controller is connected to the southbound database. `None` if it does not answer.
pub(in crate::node::linux) async fn ovn_controller_is_connected(config: &Config) -> Option<bool> {
    let run_dir = config.southbound.run_dir();
    let status = ask(run_dir, "ovn-controller", "connection-status").await?;
    Some(status.trim() == "connected")
}

async fn ask(run_dir: &Path, daemon: &str, command: &str) -> Option<String> {
    let answer = async {
        let mut socket = ControlSocket::connect(run_dir, daemon).await?;
        socket.call(command, &[]).await
    };
    timeout(PROBE_TIMEOUT, answer).await.ok()?.ok()
}
