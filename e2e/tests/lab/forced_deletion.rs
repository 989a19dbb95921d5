//! Deletes a running pod by force, with the datapath in the worst order that it may take.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::Lab;
use ovnkube_e2e::{Kind, eventually, eventually_eq};

/// Long enough for a few of a `Chatter`'s packets.
const PAUSE: Duration = Duration::from_millis(120);

/// The pod `key` must be sending. A packet passes several cached flows, which Open vSwitch renews in
/// any order. Here the first stays, while the others go one by one from the last.
pub fn delete_by_force(lab: &Lab, node: &str, key: &str) -> Result<()> {
    delete_sender_by_force(lab, node, key, &key.replace('/', "_"))
}

/// The same for a pod that sends from this logical port.
pub fn delete_sender_by_force(lab: &Lab, node: &str, key: &str, port: &str) -> Result<()> {
    let (host, ovn) = (lab.host(node), lab.ovn_of(node));
    let find =
        format!("ovs-vsctl --bare --columns=name find Interface external_ids:iface-id={port}");
    let list = format!("ovs-appctl dpctl/dump-flows -m | grep \"in_port($({find}))\"");
    let later_flows = || {
        let mut by_recirculation = BTreeMap::<u32, String>::new();
        for line in host.sh(&list)?.lines() {
            let id = line
                .split_once("recirc_id(0x")
                .and_then(|it| it.1.split_once(')'));
            if let Some((id, _)) = id {
                let (ufid, _) = line.split_once(',').context("no ufid")?;
                let script = by_recirculation.entry(u32::from_str_radix(id, 16)?);
                *script.or_default() += &format!("ovs-appctl dpctl/del-flow {ufid}\n");
            }
        }
        ensure!(!by_recirculation.is_empty(), "{key} has none");
        Ok(by_recirculation)
    };
    eventually("the pod's flows to be cached", later_flows)?;

    host.sh("ovs-appctl revalidator/pause")?;
    let delete = || {
        lab.api()?.delete(Kind::POD, key)?;
        let name = format!("name={port}");
        eventually_eq("the port to go", true, || {
            Ok(ovn
                .nbctl(&["find", "Logical_Switch_Port", &name])?
                .trim()
                .is_empty())
        })?;
        ovn.nbctl(&["--wait=hv", "sync"])?;
        for script in later_flows()?.values().rev() {
            host.sh(script)?;
            sleep(PAUSE);
        }
        anyhow::Ok(())
    };
    let outcome = delete();
    host.sh("ovs-appctl revalidator/resume")?;
    outcome
}
