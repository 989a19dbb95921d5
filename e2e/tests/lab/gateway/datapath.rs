//! The kernel's rows that the userspace datapath cannot use. Each check fails once it can, and the
//! controller should then plan the same rows for both.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::{PORT, Protocol};

use super::scene::Scene;

/// With a load balancer that is not the controller's, so that it can have a session.
pub fn the_first_connection_of_an_affinity_session_fails(scene: &Scene) -> Result<()> {
    let Scene {
        lab, client, near, ..
    } = scene;
    let (ovn, vip) = (lab.ovn_of("n1"), "192.0.2.80:80");
    let to: SocketAddr = vip.parse()?;
    let backend = near.at(PORT)[0].to_string();
    let add = [
        "lb-add",
        "session",
        vip,
        &backend,
        "--",
        "ls-lb-add",
        "n1",
        "session",
    ];
    ovn.nbctl(&add)?;
    client.netns.reach(Protocol::Tcp, to)?;

    let remember = "options:affinity_timeout=600";
    ovn.nbctl(&["--wait=hv", "set", "Load_Balancer", "session", remember])?;
    // That waits for the OpenFlow tables, and the datapath's cached flows follow later.
    lab.host("n1").sh("ovs-appctl revalidator/purge")?;
    let ask = || client.netns.ask(Protocol::Tcp, to);
    let first = ask();
    ensure!(first.is_err(), "it was answered: {first:?}");
    ask()?;
    ovn.nbctl(&["lb-del", "session"]).map(drop)
}
