//! Go ovnkube's chains and rules in both back ends of iptables.
//!
//! Rules that only accept the pod and Service ranges or the management port stay. Nothing tells them
//! from an operator's own, and a host firewall may depend on them.

use std::io;

use serde_json::Value;
use tracing::info;

use crate::config::Network;
use crate::net::{Family, Masquerade};
use crate::node::linux::firewall::legacy_tables;
use crate::node::linux::program;

const CHAINS: [&str; 8] = [
    "OVN-KUBE-NODEPORT",
    "OVN-KUBE-EXTERNALIP",
    "OVN-KUBE-ETP",
    "OVN-KUBE-ITP",
    "OVN-KUBE-SNAT-MGMTPORT",
    "OVN-KUBE-EGRESS-IP-MULTI-NIC",
    "OVN-KUBE-EGRESS-SVC",
    "OVN-KUBE-UDN-MASQUERADE",
];
const SAVE_MARK: &str = "PREROUTING -m mark --mark 0x3f0 -j CONNMARK --save-mark";
/// Other programs have such a rule too, so it is Go ovnkube's only beside [`SAVE_MARK`].
const RESTORE_MARK: &str = "PREROUTING -m mark --mark 0x0 -j CONNMARK --restore-mark";
/// iptables adds this when it prints either rule.
const WHOLE_MARK: &str = " --nfmask 0xffffffff --ctmask 0xffffffff";

/// `nft_chains` are all the host's nftables chains. A host without Go ovnkube's need not have iptables.
pub(super) async fn remove(network: &Network, nft_chains: &[Value]) -> io::Result<()> {
    for family in Family::ALL {
        let (tool, nft_family) = family.pick(("iptables", "ip"), ("ip6tables", "ip6"));
        let is_gos =
            |it: &Value| it["family"] == nft_family && CHAINS.iter().any(|c| it["name"] == *c);
        let router = network.masquerade_address(family, Masquerade::Ovn);
        let router = format!("{router}/{}", family.bits());
        if nft_chains.iter().any(is_gos) {
            let tool = format!("{tool}-nft");
            remove_listed(&tool, &save(&tool).await?, &router).await?;
        }
        // Whoever has no tool for this back end has put nothing of Go ovnkube's there.
        let tool = format!("{tool}-legacy");
        if !legacy_tables(nft_family).is_empty()
            && let Ok(listing) = save(&tool).await
        {
            remove_listed(&tool, &listing, &router).await?;
        }
    }
    Ok(())
}

async fn save(tool: &str) -> io::Result<String> {
    let listing = program::run(&format!("{tool}-save"), &[], "").await?;
    Ok(String::from_utf8_lossy(&listing).into_owned())
}

async fn remove_listed(tool: &str, listing: &str, router: &str) -> io::Result<()> {
    let script = removal_script(listing, router);
    if !script.is_empty() {
        let arguments = ["--noflush", "--wait", "5"];
        program::run(&format!("{tool}-restore"), &arguments, &script).await?;
        info!("removed the rules of Go ovnkube with {tool}");
    }
    Ok(())
}

/// The input for `iptables-restore --noflush`, given the output of `iptables-save`. `router` is the
/// gateway router's masquerade address, with its prefix length.
fn removal_script(listing: &str, router: &str) -> String {
    let mut script = String::new();
    for table in listing.split("\nCOMMIT") {
        let lines = |prefix| table.lines().filter_map(move |it| it.strip_prefix(prefix));
        let Some(name) = lines("*").next() else {
            continue;
        };
        let is = |rule: &str, text: &str| rule.strip_suffix(WHOLE_MARK).unwrap_or(rule) == text;
        let saves_marks = lines("-A ").any(|rule| is(rule, SAVE_MARK));
        let is_gos = |rule: &&str| {
            let target = rule.rsplit_once(" -j ").map_or("", |(_, target)| target);
            CHAINS.contains(&target)
                || saves_marks && (is(rule, SAVE_MARK) || is(rule, RESTORE_MARK))
                || *rule == format!("POSTROUTING -s {router} -j MASQUERADE")
                || *rule == format!("FORWARD -s {router} -j ACCEPT")
                || *rule == format!("FORWARD -d {router} -j ACCEPT")
        };
        let chains = lines(":").filter_map(|line| line.split(' ').next());
        let chains = chains.filter(|chain| CHAINS.contains(chain));
        let rules = lines("-A ").filter(is_gos).map(|it| format!("-D {it}\n"));
        let commands =
            String::from_iter(rules.chain(chains.map(|it| format!("-F {it}\n-X {it}\n"))));
        if !commands.is_empty() {
            script += &format!("*{name}\n{commands}COMMIT\n");
        }
    }
    script
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_only_resembles_gos_rules_stays() {
        let listing = format!(
            "# Generated\n*mangle\n:PREROUTING ACCEPT [0:0]\n-A {RESTORE_MARK}{WHOLE_MARK}\nCOMMIT\n\
             *nat\n:OVN-KUBE-MINE - [0:0]\n-A OUTPUT -j OVN-KUBE-MINE\n\
             -A OUTPUT -m comment --comment \"was -j OVN-KUBE-ITP\"\n\
             -A POSTROUTING -s 169.254.169.9/32 -j MASQUERADE\nCOMMIT\n"
        );
        assert_eq!(removal_script(&listing, "169.254.169.1/32"), "");
    }
}
