//! A new pod's latency under a large firewall and under many admin policies, beside that under neither.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::app;
use ovnkube_e2e::{Kind, eventually};
use serde_json::{Value, json};

use crate::controller::Controller;
use crate::figures::{Column, latency_under};

pub fn measure(controller: &mut Controller, column: &mut Column) -> Result<()> {
    let api = controller.cluster.server.api.clone();
    api.install_crds(&[Kind::ADMIN_POLICY, Kind::EGRESS_FIREWALL])?;
    let key = controller.cluster.workload.pod_key(0);
    let namespace = key.split('/').next().unwrap_or_default();
    let mut record =
        |names| controller.record_latency(column, names, |it| it.add_pod_in(namespace));
    let wait_for_status = |kind, key: &str| {
        eventually("a status", || {
            ensure!(!api.get(kind, key)?["status"].is_null(), "{key} has none");
            Ok(())
        })
    };
    record(latency_under!("neither"))?;

    let rules = (0..8000).map(|index| {
        let cidr = format!("{}/32", Ipv4Addr::from_bits(0xc612_0000 + 2 * index));
        json!({"type": "Deny", "to": {"cidrSelector": cidr}})
    });
    let firewall = format!("{namespace}/default");
    api.put_spec(
        Kind::EGRESS_FIREWALL,
        &firewall,
        json!({"egress": Value::from_iter(rules)}),
    )?;
    wait_for_status(Kind::EGRESS_FIREWALL, &firewall)?;
    record(latency_under!("a firewall of 8,000 rules"))?;
    api.delete(Kind::EGRESS_FIREWALL, &firewall)?;

    // Every pod is a subject of every policy, and a peer of one rule in each.
    for priority in 0..100 {
        let rules = (0..25).map(|index| {
            let pods = match index {
                0 => json!({}),
                _ => app(&format!("peer-{priority}-{index}")),
            };
            let port =
                json!({"portNumber": {"protocol": "TCP", "port": 1 + priority * 25 + index}});
            json!({"action": "Deny", "from": [{"pods": {"podSelector": pods}}], "ports": [port]})
        });
        let spec = json!({"priority": priority, "subject": {"namespaces": {}}, "ingress": Value::from_iter(rules)});
        api.put_spec(Kind::ADMIN_POLICY, &format!("p{priority}"), spec)?;
    }
    wait_for_status(Kind::ADMIN_POLICY, "p99")?;
    record(latency_under!("100 admin policies of 25 rules"))
}
