//! What a lab can have besides the default: a second NIC, DHCP, cluster DNS, flags for one host, and
//! reboots. One lab has them all, since booting one is what costs time.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use clap::Parser;
use ovnkube_e2e::lab::{DIR_VARIABLE, Host, Lab, OVNKUBE, Options, PORT, Protocol};
use ovnkube_e2e::{Kind, Run, eventually, eventually_eq};

use crate::crashes::{failure_on_drop, wait_for_end};

/// The `lab` command, on this lab.
fn cli(lab: &Lab, line: &str) -> Result<String> {
    Command::new(env!("CARGO_BIN_EXE_lab"))
        .env(DIR_VARIABLE, lab.host("cp").dir().with_file_name(""))
        .args(line.split(' '))
        .run()
}

fn command_line(host: &Host) -> Result<String> {
    Ok(fs::read_to_string(
        host.daemon(OVNKUBE).proc_dir()?.join("cmdline"),
    )?)
}

fn assert_second_network(lab: &Lab, node: &Host) -> Result<()> {
    let own = lab.second_addresses(node)?;
    assert_eq!(format!("{own:?}"), "[172.19.0.11, fd00:19::11]");
    for (ext, own) in lab.second_addresses(&lab.host("ext"))?.into_iter().zip(own) {
        assert!(
            node.sh(&format!("ip route get {ext}"))?
                .contains("dev eth1")
        );
        let answer = node.netns()?.reach(Protocol::Tcp, (ext, PORT))?;
        assert_eq!((&*answer.server, answer.client), ("ext", own));
    }
    Ok(())
}

fn assert_leases(node: &Host, wanted: [&str; 2]) -> Result<()> {
    let list = "ip -oneline address show br-ex scope global dynamic | awk '{print $4}' | xargs";
    eventually_eq("the leases", wanted.join(" "), || node.sh(list))
}

#[test]
fn a_node_with_two_nics_and_a_lease_is_renumbered_and_rebooted_central_only() -> Result<()> {
    let flags = "lab --nodes=1 --second-nic --dhcp=dual --dhcp-lease=6 --anti-spoofing \
        --flag=n1:--gateway-mode=local --flag=--loglevel=4";
    let options = Options::parse_from(flags.split_whitespace());
    let lab = Lab::start(Options {
        zones: false,
        ..options
    })?;
    check_everything(&lab).inspect_err(|_| lab.show_logs())?;

    // The crash is on record when the lab goes, though the host has been rebooted since.
    let ext = lab.host("ext");
    let daemon = ext.daemon("aborts");
    daemon.create(["sh", "-c", "kill -ABRT $$"])?;
    wait_for_end(&daemon)?;
    daemon.remove()?;
    lab.reboot(&ext)?;
    assert_second_network(&lab, &lab.host("n1"))?;
    let failure = failure_on_drop(lab);
    assert!(
        failure.starts_with("aborts on ext ended unexpectedly"),
        "{failure}"
    );
    assert_eq!(
        failure.matches("ended unexpectedly").count(),
        1,
        "{failure}"
    );
    Ok(())
}

fn check_everything(lab: &Lab) -> Result<()> {
    let (node, ext, cp) = (lab.host("n1"), lab.host("ext"), lab.host("cp"));
    lab.serve_at(&ext, "everywhere", &[format!("[::]:{PORT}").parse()?])?;
    let ns = lab.namespace("equipment")?;
    let cluster_ips = ns.expose(&ns.service("web"))?;
    ns.run([ns.pod("web-1", "n1")])?;

    assert_second_network(lab, &node)?;
    assert_leases(&node, ["172.18.0.11/24", "fd00:18::11/128"])?;
    eventually("a renewal", || {
        let log = ext.daemon("dnsmasq").log()?;
        ensure!(
            log.matches("DHCPACK(eth0) 172.18.0.11").count() > 1,
            "{log}"
        );
        Ok(())
    })?;

    assert!(command_line(&node)?.contains("--gateway-mode=local"));
    assert!(!command_line(&cp)?.contains("--gateway-mode=local"));
    assert!(command_line(&cp)?.contains("--loglevel=4"));

    assert!(cli(lab, "renumber cp 50").is_err());
    cli(lab, "renumber n1 50")?;
    let renumbered = ["172.18.0.50/24", "fd00:18::50/128"];
    assert_leases(&node, renumbered)?;
    eventually_eq("the Node's address", "172.18.0.50", || {
        Ok(lab.api()?.get(Kind::NODE, "n1")?["status"]["addresses"][0]["address"].take())
    })?;

    cli(lab, "restart n1 ovnkube -- --mtu=1300")?;
    assert!(command_line(&node)?.contains("--mtu=1300"));

    let identity = node.sh("cat /etc/machine-id")?;
    node.sh("touch /run/mark /etc/mark /var/lib/mark; rm /etc/os-release
        ip link add extra type bridge; nft add table inet extra; ip rule add table 77")?;
    let old_agent = node.daemon(OVNKUBE).proc_dir()?;
    cli(lab, "reboot n1")?;
    assert!(!old_agent.exists());
    assert!(!command_line(&node)?.contains("--mtu=1300"));
    assert_eq!(node.sh("cat /etc/machine-id")?, identity);
    node.sh("test -e /etc/mark -a -e /var/lib/mark -a ! -e /run/mark -a ! -e /etc/os-release")?;
    let network = node.sh("ip link; nft list tables; ip rule")?;
    assert!(
        !network.contains(" extra") && !network.contains("lookup 77"),
        "{network}"
    );
    assert_leases(&node, renumbered)?;
    assert_second_network(lab, &node)?;

    // Only in local mode does a pod follow its host's routes to the second network.
    let web = lab.wait_for_pod(&ns.key("web-1"))?;
    assert_eq!(
        web.object["status"]["containerStatuses"][0]["restartCount"],
        1
    );
    for (ext, own) in (lab.second_addresses(&ext)?.into_iter()).zip(lab.second_addresses(&node)?) {
        assert_eq!(web.netns.reach(Protocol::Tcp, (ext, PORT))?.client, own);
    }
    let in_pod = |line: &str| cli(lab, &format!("kubectl exec -n {} web-1 -- {line}", ns.name));
    eventually("the Service by its short name", || {
        ensure!(in_pod("timeout 2 wget -qO- http://web")?.starts_with("web-1 saw"));
        Ok(())
    })?;
    let found = in_pod(&format!("nslookup web.{}.svc.cluster.local", ns.name))?;
    for ip in cluster_ips {
        assert!(found.contains(&format!("Address: {ip}")), "{found}");
    }
    let missing = in_pod("nslookup web.default.svc.cluster.local").err();
    assert!(format!("{missing:?}").contains("NXDOMAIN"), "{missing:?}");
    Ok(())
}
