//! Primary user-defined networks, with real packets: three tenants whose ranges overlap.

mod commands;
mod egress;
mod isolation;
mod many;
mod names;
mod open_ports;
mod policies;
mod scene;
mod traffic;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{Lab, OVNKUBE, Options, TENANT_FLAGS, Uplink};
use ovnkube_e2e::{Kind, eventually, side_by_side};

use self::egress::Egress;
use self::scene::Scene;

type Check = (&'static str, fn(&Scene) -> Result<()>);

const IN_EACH_MODE: [Check; 5] = [
    ("egress", traffic::pods_reach_each_other_and_the_outside),
    ("Services", traffic::services_of_every_kind_answer),
    ("default Services", traffic::dns_and_the_api_server_answer),
    ("isolation", isolation::nothing_crosses_between_networks),
    ("open ports", open_ports::a_cluster_ip_leads_to_them),
];

#[test]
fn tenants_have_gateways_and_are_isolated_in_both_modes() -> Result<()> {
    let features = [
        "--enable-admin-network-policy",
        "--enable-egress-firewall",
        "--enable-egress-ip",
        "--enable-egress-service",
        "--enable-multi-external-gateway",
        "--egressip-reachability-total-timeout=6",
    ];
    let flags = TENANT_FLAGS.into_iter().chain(features);
    // Local mode starts with no uplink in its bridge, as the chart installs it.
    let lab = Lab::start(Options {
        gateway_mode: "local".into(),
        uplink: Uplink::Nic,
        second_nic: true,
        tunnel_bridge: true,
        dns: true,
        flags: flags.map(str::to_owned).collect(),
        ..Options::default()
    })?;
    run(&lab).inspect_err(|_| lab.show_logs())
}

fn run(lab: &Lab) -> Result<()> {
    lab.api()?.install_crds(&[
        Kind::ADMIN_POLICY,
        Kind::DNS_ANSWERS,
        Kind::EGRESS_FIREWALL,
        Kind::EGRESS_IP,
        Kind::EGRESS_SERVICE,
        Kind::EXTERNAL_ROUTE,
    ])?;
    let scene = Scene::new(lab)?;
    let in_mode = |mode: &'static str| {
        side_by_side(IN_EACH_MODE, |(name, check)| check(&scene).context(name)).context(mode)
    };
    // The EgressIPs select pods of their own, and stay in force through all other checks.
    let egress = Egress::new(&scene)?;
    at_once(&|| in_mode("local mode"), &|| egress.in_local_mode())?;
    traffic::a_layer_2_router_advertises_itself(&scene)?;
    policies::each_kind_applies_on_its_tenants_network(&scene)?;
    commands::each_knows_the_tenants(&scene)?;
    at_once(
        &|| isolation::no_default_pod_reaches_a_tunnel_endpoint(&scene),
        &|| egress.a_service_gives_its_address(),
    )?;
    let chatter = egress.chatter()?;
    for node in lab.nodes() {
        node.daemon(OVNKUBE).stop()?;
    }
    egress.ensure_answered().context("no agent")?;
    at_once(
        &|| isolation::it_holds_with_no_agent_and_no_rules(&scene),
        &|| egress.nothing_leaves_without_the_hosts_rules(),
    )?;

    for node in lab.nodes() {
        let agent = node.daemon(OVNKUBE);
        agent.restart_with(&["--gateway-mode=shared"])?;
    }
    for node in lab.nodes() {
        let node_has_rules = || node.sh("nft list table inet ovnkube-rs-tenants").map(drop);
        eventually("shared mode", || {
            ensure!(scene.is_in_shared_mode(node.name())?, "it is in local mode");
            node_has_rules()
        })?;
    }
    egress.ensure_answered().context("after a restart")?;
    drop(chatter);
    at_once(&|| in_mode("shared mode"), &|| egress.in_shared_mode())?;
    names::each_pod_reaches_only_what_it_was_told(&scene)?;
    egress::default_pods_leave_once_go_has_deleted_our_groups(&scene)
}

type Stage<'a> = &'a (dyn Fn() -> Result<()> + Sync);

fn at_once(one: Stage, other: Stage) -> Result<()> {
    side_by_side([one, other], |stage| stage())
}
