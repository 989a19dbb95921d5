//! Removes the chains and maps that Go ovnkube made for the features that we now serve.

use std::io;

use serde_json::{Value, json};
use tracing::info;

use crate::config::Config;
use crate::node::linux::firewall::{list, nft_json};
use crate::node::linux::netlink::{ActionContext, KernelError};
use crate::node::linux::program;

const NFT_TABLE: &str = "ovn-kubernetes";
/// In the `nat` tables of iptables, with a jump from `POSTROUTING`.
const IPTABLES_CHAIN: &str = "OVN-KUBE-EGRESS-IP-MULTI-NIC";
const OF_EGRESS_IP: [&str; 6] = [
    IPTABLES_CHAIN,
    "egress-ip-snat",
    "egress-ip-connmark",
    "egress-ip-sec-filter",
    "egress-ip-snat-v4",
    "egress-ip-snat-v6",
];
const OF_EGRESS_SERVICE: [&str; 3] = [
    "egress-services",
    "egress-service-snat-v4",
    "egress-service-snat-v6",
];

pub(super) async fn remove(config: &Config) -> Result<(), KernelError> {
    let mut names = Vec::new();
    if config.features.egress_service {
        names.extend(OF_EGRESS_SERVICE);
    }
    let action = || "remove the egress rules of Go ovnkube".to_owned();
    if config.features.egress_ip {
        names.extend(OF_EGRESS_IP);
        remove_from_legacy_iptables().await.attempt(action)?;
    }
    remove_from_nftables(&names).await.attempt(action)
}

async fn remove_from_nftables(names: &[&str]) -> io::Result<()> {
    let is_named = |name: &Value| names.iter().any(|it| name == it);
    let is_gos = |item: &&Value| {
        is_named(&item["name"]) && (item["table"] == NFT_TABLE || item["name"] == IPTABLES_CHAIN)
    };
    let named =
        |it: &Value| json!({"family": it["family"], "table": it["table"], "name": it["name"]});
    let chains = list(json!({"chains": null}), "chain").await?;
    let mut commands = Vec::new();
    for chain in chains.iter().filter(is_gos) {
        // A chain cannot be deleted while a rule jumps to it.
        let table = json!({"family": chain["family"], "name": chain["table"]});
        for rule in list(json!({"table": table}), "rule").await? {
            let mut statements = rule["expr"].as_array().into_iter().flatten();
            if statements.any(|it| it["jump"]["target"] == chain["name"]) {
                let [family, table, chain, handle] =
                    ["family", "table", "chain", "handle"].map(|key| &rule[key]);
                let rule =
                    json!({"family": family, "table": table, "chain": chain, "handle": handle});
                commands.push(json!({"delete": {"rule": rule}}));
            }
        }
        commands.push(json!({"flush": {"chain": named(chain)}}));
        commands.push(json!({"delete": {"chain": named(chain)}}));
    }
    if chains.iter().any(|it| it["table"] == NFT_TABLE) {
        let maps = list(json!({"maps": {"family": "inet"}}), "map").await?;
        commands.extend(
            maps.iter()
                .filter(is_gos)
                .map(|it| json!({"delete": {"map": named(it)}})),
        );
    }
    if !commands.is_empty() {
        nft_json(commands).await?;
        info!("removed the egress rules of Go ovnkube from nftables");
    }
    Ok(())
}

async fn remove_from_legacy_iptables() -> io::Result<()> {
    for (tool, family) in [("iptables-legacy", "ip"), ("ip6tables-legacy", "ip6")] {
        // Running the tool would create a table that does not exist.
        let tables = std::fs::read_to_string(format!("/proc/net/{family}_tables_names"));
        if !tables.is_ok_and(|tables| tables.lines().any(|table| table == "nat")) {
            continue;
        }
        let run = |command: &[&'static str]| {
            let arguments = [&["--wait", "5", "--table", "nat"], command].concat();
            async move { program::run(tool, &arguments, "").await }
        };
        // This fails if there is no such chain, or no such tool.
        if run(&["--flush", IPTABLES_CHAIN]).await.is_ok() {
            while run(&["--delete", "POSTROUTING", "--jump", IPTABLES_CHAIN])
                .await
                .is_ok()
            {}
            run(&["--delete-chain", IPTABLES_CHAIN]).await?;
        }
    }
    Ok(())
}
