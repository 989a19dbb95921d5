//! Gateways and Services. These tests change how nodes are wired, so each starts a lab of its own,
//! without kubelets, and runs many checks on it.
//!
//! `make test-kernel` runs `essentials_in_both_modes` with `OVNKUBE_DATAPATH=kernel`.

mod changes;
mod datapath;
mod host_ports;
mod network_policy;
mod outside;
mod policies;
mod reach;
mod scene;
mod sctp;
mod take_over;
mod udp;

use anyhow::{Context, Result};
use ovnkube_e2e::lab::{Datapath, Lab, Options, PORT, Uplink};
use ovnkube_e2e::{Families, side_by_side};

use self::scene::Scene;

type Check = (&'static str, fn(&Scene) -> Result<()>);

macro_rules! checks {
    ($($check:path),* $(,)?) => { &[$((stringify!($check), $check)),*] };
}

const ESSENTIALS: &[Check] = checks![
    outside::pods_leave_with_their_nodes_address,
    outside::oversized_packets_get_an_icmp_answer,
    reach::pods_reach_each_other_in_the_clusters_families,
    reach::every_client_reaches_every_kind_of_backend,
    reach::the_api_server_is_reached_through_its_service,
    policies::external_local_keeps_the_client_and_the_node,
    network_policy::guards_a_backend_behind_its_services,
    udp::flows_follow_a_replaced_backend,
    udp::flows_that_began_before_their_service_are_served,
    host_ports::lead_to_the_pod_until_it_goes,
];

const THE_REST: &[Check] = checks![
    outside::a_route_through_a_node_does_not_lead_to_its_pods,
    reach::a_named_target_port_is_found_through_the_selector,
    reach::a_service_without_backends_refuses,
    reach::source_ranges_admit_only_their_clients,
    reach::what_is_not_ours_is_left_alone,
    reach::an_unusable_address_gets_an_event,
    policies::health_checks_count_ready_local_endpoints,
    policies::internal_local_stays_on_the_node,
    policies::affinity_holds,
    policies::hints_keep_traffic_near,
    policies::draining_endpoints_are_the_last_resort,
    udp::flows_follow_local_backends,
];

const KERNEL_ONLY: &[Check] = checks![
    policies::affinity_holds,
    policies::affinity_ends_after_its_timeout,
    reach::a_service_without_backends_refuses,
    sctp::is_balanced_and_policed,
];

fn options(families: Families, mode: &str) -> Options {
    Options {
        families,
        gateway_mode: mode.to_owned(),
        kubelets: false,
        ..Options::default()
    }
}

/// As on OpenStack or Azure.
fn cloud(options: Options) -> Options {
    Options {
        uplink: Uplink::Nic,
        mtu: 1450,
        anti_spoofing: true,
        ..options
    }
}

/// Runs `work` on a new lab, and shows the product's logs if it fails.
fn on_lab(options: Options, work: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
    let lab = Lab::start(options)?;
    work(&lab).inspect_err(|_| lab.show_logs())
}

fn run(scene: &Scene, checks: &[Check]) -> Result<()> {
    side_by_side(checks, |(name, check)| check(scene).context(*name))
}

#[test]
fn shared_mode_in_a_cloud() -> Result<()> {
    on_lab(cloud(options(Families::Dual, "shared")), |lab| {
        let scene = Scene::set_up(lab)?;
        run(&scene, &[ESSENTIALS, THE_REST].concat())?;
        changes::the_first_connection_needs_no_known_neighbour(&scene)?;
        changes::flows_and_rules_return(&scene)?;
        changes::a_late_node_serves_what_was_there_before(&scene)
    })
}

#[test]
fn local_mode_on_an_existing_bridge() -> Result<()> {
    on_lab(options(Families::Dual, "local"), |lab| {
        let scene = Scene::set_up(lab)?;
        run(&scene, &[ESSENTIALS, THE_REST].concat())?;
        changes::clean_up_leaves_the_operators_bridge(&scene)
    })
}

#[test]
fn ipv4_alone_and_as_the_network_changes() -> Result<()> {
    let mut options = options(Families::V4, "shared");
    // That is how ovn-controller learns that its connection went with the node's old address.
    options.flags.push("--inactivity-probe=5000".into());
    on_lab(options, |lab| {
        let scene = Scene::set_up(lab)?;
        run(&scene, ESSENTIALS)?;
        datapath::the_first_connection_of_an_affinity_session_fails(&scene)?;
        changes::a_restarted_agent_drops_nothing(&scene)?;
        changes::the_next_hops_new_mac_is_learnt(&scene)?;
        changes::a_given_next_hop_and_vlan_are_used(&scene)?;
        changes::a_new_address_is_followed(&scene)
    })
}

/// With IPv6 alone on the userspace datapath. On the kernel's this is the only test, so it has more.
#[test]
fn essentials_in_both_modes() -> Result<()> {
    let mut options = cloud(options(Families::V6, "shared"));
    let mut checks = ESSENTIALS.to_vec();
    if options.datapath == Datapath::Kernel {
        options.families = Families::Dual;
        checks.extend(KERNEL_ONLY);
    }
    on_lab(options, |lab| {
        let scene = Scene::set_up(lab)?;
        run(&scene, &checks).context("in shared mode")?;
        scene.clear()?;
        changes::switch_to_local_mode(&scene)?;
        run(&scene, &checks).context("in local mode")?;
        changes::flows_and_rules_return(&scene)?;
        take_over::clean_up(lab, &scene.host(&scene.n1))?;
        scene.ext.reaches(&scene.n1, &scene.n1.at(PORT))
    })
}

#[test]
fn a_nic_is_taken_over_from_any_state_and_given_back_central_only() -> Result<()> {
    let options = Options {
        nodes: 1,
        uplink: Uplink::Nic,
        ..options(Families::Dual, "shared")
    };
    on_lab(options, take_over::from_every_state)
}
