//! Both databases on RAFT, behind mutual TLS with certificates from `ovs-pki`.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use ovnkube_e2e::{
    ControlPlane, Daemon, Kind, ReservedPort, Run, eventually, objects, program, scratch_dir,
};

use crate::expect::{add_pod, addresses_of};
use crate::observer::Observer;
use crate::raft::Raft;
use crate::sample_cluster::{self, converge};

/// One test, because the keys and the seven servers take most of the time.
#[test]
fn work_completes_over_tls_through_renewals_and_changes_of_leader() -> Result<()> {
    let folder = scratch_dir()?;
    let file = |name: &str| format!("{}/{name}", folder.path().display());
    for words in ["init", "req+sign db switch", "req+sign stranger controller"] {
        let mut pki = Command::new(program("ovs-pki")?);
        pki.args([
            &format!("--dir={}", file("pki")),
            "--log=pki.log",
            "--batch",
        ]);
        pki.args(words.split(' ')).current_dir(&folder).run()?;
    }
    let (ca, other_ca) = ("pki/switchca/cacert.pem", "pki/controllerca/cacert.pem");
    let server_files = [
        format!("--private-key={}", file("db-privkey.pem")),
        format!("--certificate={}", file("db-cert.pem")),
        format!("--ca-cert={}", file(ca)),
    ];
    let ports = (0..7)
        .map(|_| ReservedPort::reserve())
        .collect::<Result<Vec<_>>>()?;
    let listening = |port: &ReservedPort| {
        let remote = format!("--remote=pssl:{}:127.0.0.1", port.address().port());
        [&server_files[..], &[remote]].concat()
    };
    let serve = |database, ports: &[ReservedPort]| {
        Raft::start(database, &Vec::from_iter(ports.iter().map(listening)))
    };
    let addresses = |ports: &[ReservedPort]| {
        Vec::from_iter(ports.iter().map(|port| format!("ssl:{}", port.address()))).join(",")
    };
    let mut nb = serve("OVN_Northbound", &ports[..3])?;
    let foreign = serve("OVN_Northbound", &ports[3..4])?;
    let mut sb = serve("OVN_Southbound", &ports[4..])?;
    let databases = [
        format!("--ovnnb-db={}", addresses(&ports[..3])),
        format!("--ovnsb-db={}", addresses(&ports[4..])),
    ];
    let northd_flags = server_files.iter().chain(&databases);
    let mut northd = Daemon::spawn(
        file("northd.log").into(),
        &program("ovn-northd")?,
        northd_flags,
    )?;

    let mut plane = ControlPlane::start()?;
    plane.add_node(0)?;
    let install = |from: &str, to: &str| fs::copy(file(from), file(to));
    let start = |ports: &[ReservedPort], name: &str| {
        sample_cluster::start(
            &plane,
            &[
                &format!("--nb-address={}", addresses(ports)),
                &format!("--nb-client-privkey={}", file("key")),
                &format!("--nb-client-cert={}", file("certificate")),
                &format!("--nb-client-cacert={}", file("ca")),
                &format!("--nb-cert-common-name={name}"),
                "--db-txn-timeout=5s",
            ],
        )
    };
    install("stranger-privkey.pem", "key")?;
    install("stranger-cert.pem", "certificate")?;
    install(other_ca, "ca")?;
    let mut controller = start(&ports[..3], "db")?;
    controller.wait_for_log(&format!("not signed by the CA in {}", file("ca")))?;
    install(ca, "ca")?;
    controller.wait_for_log("server refused the certificate")?;
    start(&ports[..3], "impostor")?.wait_for_log("not for the expected name \"impostor\"")?;
    let lease = plane.api.find(Kind::LEASE, crate::election::LEASE)?;
    assert_eq!(lease, None, "a controller with no database took the lease");
    install("db-privkey.pem", "key")?;
    install("db-cert.pem", "certificate")?;
    add_pod(&plane, "default/first", "node0")?;
    controller.stop()?;

    // The list of servers now ends with one of another RAFT cluster, which is always its own
    // leader.
    nb.leader()?;
    let mut untouched = Observer::connect(&foreign.address(0))?;
    let controller = start(&ports[..4], "db")?;
    add_pod(&plane, "default/second", "node0")?;
    let mut pods = 2;
    eventually("the foreign server to have its turn", || {
        let keys = [0, 1].map(|number| format!("default/churn-{}", pods + number));
        plane.api.create(&objects::pod(&keys[0], "node0"))?;
        nb.move_leadership()?;
        add_pod(&plane, &keys[1], "node0")?;
        addresses_of(&plane, &keys[0])?;
        pods += 2;
        ensure!(pods >= 10 && controller.log()?.contains("not a member of cluster"));
        Ok(())
    })?;

    let (frozen, killed) = (nb.leader()?, sb.leader()?);
    nb.members[frozen].pause()?;
    sb.members[killed].kill()?;
    add_pod(&plane, "default/last", "node0")?;
    nb.members[frozen].resume()?;
    plane.ovn.sb = sb.address((killed + 1) % 3);
    eventually("ovn-northd to pass every port on", || {
        let ports = plane.ovn.sbctl(&[
            "--no-leader-only",
            "--bare",
            "--columns=logical_port",
            "list",
            "Port_Binding",
        ])?;
        ensure!(ports.matches("default_").count() == pods + 1, "{ports}");
        Ok(())
    })?;
    assert_eq!(untouched.commits()?.len(), 0);

    northd.kill()?;
    plane.ovn.nb = nb.address(nb.leader()?);
    eventually("a leader", || {
        Observer::connect(&plane.ovn.nb)?.forget_port_states()
    })?;
    converge(&plane).map(drop)
}
