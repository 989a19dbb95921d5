//! One run of `ovn-trace` against one zone's databases. From a workstation, this half runs in a pod.

use std::net::{IpAddr, SocketAddr};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use ovnkube_ovsdb::{Condition, Datum, Endpoint, Transaction};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use smol_str::SmolStr;
use tokio::process::Command;

use super::events::{self, AclFlow, Ending, Event};
use super::templates;
use crate::config::Config;
use crate::controller::{northbound, southbound};
use crate::inspect::databases::{first_that_answers, select, with_timeout};
use crate::inspect::output::{self, Findings};
use crate::net::{Family, Mac, Protocol};
use crate::offline::plain;
use crate::topology::acls;

/// For two runs of `ovn-trace`, each of which reads the whole database.
pub(super) const TIMEOUT: Duration = Duration::from_secs(300);
/// More than any path has. Each pass through conntrack uses up one `--ct`.
const CONNTRACK_PASSES: usize = 16;
const SOURCE_PORT: u16 = 40_000;
/// On a switch that tracks connections, this register bit passes the ACLs that follow the load balancers.
const PAST_EGRESS_ACLS: &str = " && reg0[17] == 1";

#[derive(Debug, Args)]
pub(in crate::inspect) struct Arguments {
    /// A `Request`, as JSON
    request: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Request {
    /// The logical port at which the packet enters.
    pub port: SmolStr,
    /// The logical port whose MAC it is sent to.
    pub next_hop: SmolStr,
    pub source: IpAddr,
    pub destination: SocketAddr,
    /// `None` is an ICMP echo request.
    pub protocol: Option<Protocol>,
    /// What a load balancer should choose.
    pub backend: Option<SocketAddr>,
    /// Whether the sender's own zone has applied its egress ACLs. ovn-trace would apply this zone's too.
    pub is_from_other_zone: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Leg {
    pub events: Vec<Event>,
    pub ending: Ending,
}

pub(in crate::inspect) async fn run(arguments: Arguments, config: Config) -> Result<Findings> {
    let leg = trace(&config, &serde_json::from_str(&arguments.request)?).await?;
    Ok(Findings::new(output::json(&leg)?, 0))
}

pub(super) async fn trace(config: &Config, request: &Request) -> Result<Leg> {
    let server = first_that_answers(&southbound::KIND, &config.southbound).await?;
    let mut macs = Vec::new();
    for port in [&request.port, &request.next_hop] {
        let Some(mac) = mac_of(config, &server, port).await? else {
            let (events, ending) = (Vec::new(), Ending::NoPort { port: port.clone() });
            return Ok(Leg { events, ending });
        };
        macs.push(mac);
    }
    let packet = microflow(request, macs[0], macs[1]);
    // `--lb-dst` would translate the packet even if no load balancer had that backend. So the first
    // run finds out which backends there are.
    let mut leg = events::read(&ovn_trace(config, &server, &packet, None).await?)?;
    let is_balancer = |event: &Event| matches!(event, Event::Balanced { .. });
    if let Some(backend) = request.backend
        && let Some(index) = leg.events.iter().position(is_balancer)
        && let Event::Balanced { backends } = leg.events[index].clone()
    {
        if !backends.contains(&backend) {
            leg.events.truncate(index);
            leg.ending = Ending::NoBackend { backend };
        } else if backends.len() > 1 {
            leg = events::read(&ovn_trace(config, &server, &packet, Some(backend)).await?)?;
            if !leg.events.iter().any(is_balancer) {
                (leg.events).insert(index.min(leg.events.len()), Event::Balanced { backends });
            }
        }
    } else if let Some(backend) = request.backend
        && let Some(backends) = templates::backends(config, &server, request).await?
    {
        // The switch balances before its ACLs judge, so the rest is the way of a call to the backend.
        if backends.contains(&backend) {
            let direct = Request {
                destination: backend,
                ..request.clone()
            };
            let packet = microflow(&direct, macs[0], macs[1]);
            leg = events::read(&ovn_trace(config, &server, &packet, None).await?)?;
            leg.events
                .insert(leg.events.len().min(1), Event::Balanced { backends });
        } else {
            leg.events.truncate(1);
            leg.ending = Ending::NoBackend { backend };
        }
    }
    if request.is_from_other_zone
        && matches!(leg.ending, Ending::Dropped { .. })
        && (leg
            .events
            .pop_if(|it| matches!(it, Event::Acl { flow, .. } if !flow.is_to_port)))
        .is_some()
    {
        let why = "ovn-trace cannot begin behind this zone's egress ACLs".to_owned();
        leg.ending = Ending::Unknown { why };
    }
    for event in &mut leg.events {
        if let Event::Acl { flow, row } = event {
            // The verdict stands without the ACL's name.
            let found = northbound_acl(config, flow).await;
            *row = found.unwrap_or_else(|_| json!({}));
        }
    }
    Ok(leg)
}

async fn mac_of(config: &Config, server: &Endpoint, port: &str) -> Result<Option<Mac>> {
    let mut query = Transaction::new(southbound::KIND.name);
    let named = [Condition::equal("logical_port", port)];
    query.select("Port_Binding", &named, &["mac"]);
    let row = select(&config.southbound, server, query)
        .await?
        .concat()
        .pop();
    let addresses = row.as_ref().and_then(|it| it.get("mac")?.as_str());
    Ok(addresses.and_then(|it| it.split(' ').next()?.parse().ok()))
}

fn microflow(request: &Request, source_mac: Mac, next_hop: Mac) -> String {
    let (source, destination) = (request.source, request.destination.ip());
    let (family, port) = (Family::of(destination), request.destination.port());
    let ip = acls::ip(family);
    let transport = match request.protocol.map(Protocol::as_str) {
        Some(name) => format!("{name}.src == {SOURCE_PORT} && {name}.dst == {port}"),
        None => family.pick("icmp4.type == 8", "icmp6.type == 128").into(),
    };
    let passed = if request.is_from_other_zone {
        PAST_EGRESS_ACLS
    } else {
        ""
    };
    // OVN quotes strings as JSON does.
    let inport = json!(request.port);
    format!(
        "inport == {inport} && eth.src == {source_mac} && eth.dst == {next_hop} && ip.ttl == 64 \
         && {ip}.src == {source} && {ip}.dst == {destination} && {transport}{passed}"
    )
}

async fn ovn_trace(
    config: &Config,
    server: &Endpoint,
    packet: &str,
    backend: Option<SocketAddr>,
) -> Result<String> {
    let mut command = Command::new("ovn-trace");
    command.arg(format!("--db={server}"));
    command.args(["--no-leader-only", "--detailed"]);
    command.args(["--ct=new"; CONNTRACK_PASSES]);
    command.args(backend.map(|it| format!("--lb-dst={it}")));
    if let Some(tls) = &config.southbound.tls {
        command.arg("--private-key").arg(&tls.private_key);
        command.arg("--certificate").arg(&tls.certificate);
        command.arg("--ca-cert").arg(&tls.ca_certificate);
    }
    command.arg(packet).stdin(Stdio::null()).kill_on_drop(true);
    let output = with_timeout(command.output()).await?;
    let output = output.context("ovn-trace does not start; it comes with OVN")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let complaint = complaint.lines().last().unwrap_or_default();
    ensure!(output.status.success(), "ovn-trace failed: {complaint}");
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The action and the external ids of the ACL behind a logical flow, or null if there is none.
async fn northbound_acl(config: &Config, flow: &AclFlow) -> Result<Value> {
    let server = first_that_answers(&northbound::KIND, &config.northbound).await?;
    let mut query = Transaction::new(northbound::KIND.name);
    let direction = if flow.is_to_port {
        "to-lport"
    } else {
        "from-lport"
    };
    let alike = [
        Condition::equal("priority", flow.priority),
        Condition::equal("direction", direction),
    ];
    query.select("ACL", &alike, &[]);
    let rows = select(&config.northbound, &server, query).await?.concat();
    let row = rows.iter().find(|row| {
        let r#match = row.get("match").and_then(Datum::as_str).unwrap_or_default();
        let tier = row.get("tier").map(plain).and_then(|it| it.as_i64());
        flow.comes_from(r#match, tier)
    });
    let column = |name| row.and_then(|it| it.get(name)).map(plain);
    let found = row.map(|_| json!({"action": column("action"), "ids": column("external_ids")}));
    Ok(found.unwrap_or_default())
}
