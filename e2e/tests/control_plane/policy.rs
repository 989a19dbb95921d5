//! Policies, judged by what `ovn-trace` does with a packet and by each commit to the database.

mod admin_statuses;
mod admin_transitions;
mod cases;
pub mod explain;
mod transitions;
mod truth_tables;

use ovnkube_e2e::Kind;

const ADMIN_FLAGS: [&str; 2] = ["--enable-admin-network-policy", "--enable-egress-firewall"];
const ADMIN_KINDS: [Kind; 4] = [
    Kind::ADMIN_POLICY,
    Kind::BASELINE_POLICY,
    Kind::CLUSTER_POLICY,
    Kind::EGRESS_FIREWALL,
];
